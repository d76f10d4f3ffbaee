#include "common/log.h"

#include <stdarg.h>

#include "common/text.h"

_printf_(3, 0) static void write_log_line(const char *level, int error, const char *format,
					  va_list args)
{
	char message[4096];
	vsnprintf(message, sizeof(message), format, args);

	_cleanup_(buffer_deinit) struct buffer line = {};
	buffer_printf(&line, "bobbin: %s", level);
	text_append_printable(&line, message, strlen(message));
	if (error)
		buffer_printf(&line, ": %s", strerror(-error));
	buffer_append(&line, "\n", 1);
	if (line.data)
		fwrite(line.data, 1, line.size, stderr);
}

void log_line(const char *level, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	write_log_line(level, 0, format, args);
	va_end(args);
}

int log_errno(int error, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	write_log_line("error: ", error, format, args);
	va_end(args);
	return error;
}

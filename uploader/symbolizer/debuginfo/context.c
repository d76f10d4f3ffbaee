#include "uploader/symbolizer/debuginfo/context.h"

#include <stdarg.h>
#include <sys/stat.h>

#include "common/log.h"

#define WARNINGS_MEMORY_MAX MIB

void symbol_context_deinit(struct symbol_context *c)
{
	interner_deinit(&c->warnings);
	cache_directory_deinit(&c->cache);
}

int symbol_context_check(struct symbol_context *c)
{
	for (size_t i = 0; i < c->options.debug_dir_count; i++) {
		struct stat st;
		int r = stat(c->options.debug_dirs[i], &st) < 0 ? -errno : 0;
		if (r < 0 || !S_ISDIR(st.st_mode))
			return log_errno(r ?: -ENOTDIR, "--debug-dir %s", c->options.debug_dirs[i]);
	}
	return cache_directory_read_limit(&c->cache);
}

void symbol_context_warn(struct symbol_context *c, const char *format, ...)
{
	char text[4096];
	va_list args;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);

	if (interner_memory(&c->warnings) > WARNINGS_MEMORY_MAX)
		interner_clear(&c->warnings);
	uint32_t id;
	if (interner_add(&c->warnings, text, strlen(text), &id) != 0)
		log_warning("%s", text);
}

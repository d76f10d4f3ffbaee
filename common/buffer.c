#include "common/buffer.h"

#include <stdarg.h>

#include "common/vec.h"

void buffer_deinit(struct buffer *b)
{
	free(b->data);
	*b = (struct buffer){};
}

bool buffer_grow(struct buffer *b, size_t extra_bytes)
{
	// The extra byte holds a NUL, and makes `data` non-NULL even when `more` is 0.
	if (extra_bytes == SIZE_MAX ||
	    vec_grow(&b->data, &b->capacity, b->size, extra_bytes + 1, 1) < 0)
		b->failed = true;
	return !b->failed;
}

void buffer_printf(struct buffer *b, const char *format, ...)
{
	for (size_t capacity = 128;;) {
		char *text = (char *)buffer_reserve(b, capacity);
		if (!text)
			return;

		va_list args;
		va_start(args, format);
		int n = vsnprintf(text, capacity + 1, format, args);
		va_end(args);
		if (n < 0) {
			b->failed = true;
			return;
		}
		if ((size_t)n <= capacity) {
			b->size += n;
			return;
		}
		capacity = n;
	}
}

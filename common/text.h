// Conversion of arbitrary bytes to text that is safe to display or transmit.
#pragma once

#include "common/buffer.h"

// Returns whether all bytes are printable ASCII other than a quote or a backslash, which no format
// escapes.
bool text_is_plain(const void *bytes, size_t size);

// These functions append to `out`, and add a terminating NUL that `size` does not include.

// Each byte that is not part of valid UTF-8 becomes U+FFFD.
void text_append_utf8(struct buffer *out, const void *bytes, size_t size);

// For terminals: invalid bytes, control characters and bidirectional overrides become \xNN.
void text_append_printable(struct buffer *out, const void *bytes, size_t size);

// The contents of a JSON string: valid UTF-8, with terminal control characters escaped.
void text_append_json(struct buffer *out, const void *bytes, size_t size);

// Appends one code point as UTF-8, with no NUL after it.
void text_append_character(struct buffer *out, uint32_t c);

// Writes 2 * size lower-case digits and a NUL, and returns `ret`.
char *hex_encode(const void *bytes, size_t size, char *ret);

// Reads digits of either case. Returns the number of bytes, or -EINVAL.
int hex_decode(const char *text, size_t capacity, uint8_t *ret);

// Copies at most `size` bytes of `text` and a NUL to `*end`, which it advances. Returns the copy.
static inline const char *text_copy_to(char **end, const char *text, size_t size)
{
	char *start = *end, *terminator = mempcpy(start, text, strnlen(text, size));
	*terminator = 0;
	*end = terminator + 1;
	return start;
}

// Decodes each %XX in place. Returns false if an invalid escape was left undecoded.
bool percent_decode(char *text);

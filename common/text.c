#include "common/text.h"

#include <ctype.h>

// Returns the length of the UTF-8 sequence at `p`, or 0 if it is invalid (RFC 3629, section 4).
static size_t utf8_decode(const uint8_t *p, size_t left, uint32_t *ret)
{
	static const uint32_t smallest[] = { [2] = 0x80, [3] = 0x800, [4] = 0x10000 };

	*ret = p[0];
	if (p[0] < 0x80)
		return 1;
	size_t n = p[0] >= 0xf8 ? 0 : p[0] >= 0xf0 ? 4 : p[0] >= 0xe0 ? 3 : p[0] >= 0xc0 ? 2 : 0;
	if (!n || n > left)
		return 0;

	uint32_t c = p[0] & (0x7f >> n);
	for (size_t i = 1; i < n; i++) {
		if ((p[i] & 0xc0) != 0x80)
			return 0;
		c = c << 6 | (p[i] & 0x3f);
	}
	*ret = c;
	return c < smallest[n] || c > 0x10ffff || (c >= 0xd800 && c < 0xe000) ? 0 : n;
}

static bool is_terminal_control(uint32_t c)
{
	return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
	       (c >= 0x2066 && c <= 0x2069);
}

enum style {
	STYLE_UTF8,
	STYLE_PRINTABLE,
	STYLE_JSON,
};

static bool needs_escape(uint32_t c, enum style style)
{
	return (style != STYLE_UTF8 && is_terminal_control(c)) ||
	       (style == STYLE_JSON && (c == '"' || c == '\\'));
}

// Returns whether the eight bytes at `p` are printable ASCII, without a quote or a backslash.
static bool is_plain_word(const uint8_t *p)
{
	const uint64_t ones = 0x0101010101010101;
	uint64_t w;
	memcpy(&w, p, sizeof(w));
	// Sets a byte's top bit if it is 0x7f or above, below ' ', a quote or a backslash.
	uint64_t special_bits = w | (w + ones) | (w - ones * ' ') | ((w ^ ones * '"') - ones) |
				((w ^ ones * '\\') - ones);
	return !(special_bits & ones * 0x80);
}

bool text_is_plain(const void *bytes, size_t size)
{
	const uint8_t *p = bytes;
	for (; size >= 8; p += 8, size -= 8)
		if (!is_plain_word(p))
			return false;
	uint8_t last[8] = { 'a', 'a', 'a', 'a', 'a', 'a', 'a', 'a' };
	for (size_t i = 0; i < size; i++)
		last[i] = p[i];
	return is_plain_word(last);
}

static void append_escaped(struct buffer *out, const uint8_t *bytes, size_t size, enum style style)
{
	size_t unescaped_start = 0;
	for (size_t i = text_is_plain(bytes, size) ? size : 0; i < size;) {
		uint32_t c;
		size_t n = utf8_decode(bytes + i, size - i, &c);
		if (n && !needs_escape(c, style)) {
			i += n;
			continue;
		}
		buffer_append(out, bytes + unescaped_start, i - unescaped_start);
		if (style == STYLE_PRINTABLE)
			buffer_printf(out, "\\x%02x", bytes[i]);
		else if (!n)
			buffer_append(out, "\xef\xbf\xbd", 3);
		else if (is_terminal_control(c))
			buffer_printf(out, "\\u%04x", c);
		else
			buffer_printf(out, "\\%c", bytes[i]);
		unescaped_start = i += style == STYLE_JSON && n ? n : 1;
	}
	if (size)
		buffer_append(out, bytes + unescaped_start, size - unescaped_start);

	uint8_t *end = buffer_reserve(out, 0);
	if (end)
		*end = 0;
}

void text_append_utf8(struct buffer *out, const void *bytes, size_t size)
{
	append_escaped(out, bytes, size, STYLE_UTF8);
}

void text_append_printable(struct buffer *out, const void *bytes, size_t size)
{
	append_escaped(out, bytes, size, STYLE_PRINTABLE);
}

void text_append_json(struct buffer *out, const void *bytes, size_t size)
{
	append_escaped(out, bytes, size, STYLE_JSON);
}

static const char DIGITS[] = "0123456789abcdef";

void text_append_character(struct buffer *out, uint32_t c)
{
	int continuation_count = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
	buffer_le(out,
		  continuation_count ? 0xff80 >> continuation_count | c >> 6 * continuation_count
				     : c,
		  1);
	while (continuation_count--)
		buffer_le(out, 0x80 | (c >> 6 * continuation_count & 63), 1);
}

char *hex_encode(const void *bytes, size_t size, char *ret)
{
	const uint8_t *p = bytes;
	for (size_t i = 0; i < size; i++) {
		ret[2 * i] = DIGITS[p[i] >> 4];
		ret[2 * i + 1] = DIGITS[p[i] & 15];
	}
	ret[2 * size] = 0;
	return ret;
}

int hex_decode(const char *text, size_t capacity, uint8_t *ret)
{
	size_t n = strlen(text);
	if (n % 2 || n / 2 > capacity)
		return -EINVAL;
	for (size_t i = 0; i < n; i++) {
		unsigned char digit = text[i];
		if (!isxdigit(digit))
			return -EINVAL;
		unsigned value = (digit & 15) + 9 * (digit >> 6); // Bit 6 is set in letters.
		ret[i / 2] = (i % 2 ? ret[i / 2] << 4 : 0) | value;
	}
	return n / 2;
}

bool percent_decode(char *text)
{
	bool is_valid = true;
	char *output = text;
	for (const char *input = text; *input;) {
		uint8_t byte = 0;
		if (input[0] == '%' && input[1] && input[2] &&
		    hex_decode((char[]){ input[1], input[2], 0 }, 1, &byte) == 1 && byte) {
			*output++ = (char)byte;
			input += 3;
		} else {
			is_valid &= *input != '%';
			*output++ = *input++;
		}
	}
	*output = 0;
	return is_valid;
}

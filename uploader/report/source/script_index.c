#include "uploader/report/source/script_index.h"

#include "uploader/report/frames/short_name.h"

#define NON_ASCII_UNIT 'x'

static bool starts_with(struct cursor text, const char *prefix)
{
	return text.left >= strlen(prefix) && memcmp(text.pos, prefix, strlen(prefix)) == 0;
}

// ECMAScript's line terminators are LF, CR, CR LF, U+2028 and U+2029.
static bool starts_with_line_end(struct cursor text)
{
	if (*text.pos == 0xe2)
		return starts_with(text, "\u2028") || starts_with(text, "\u2029");
	return *text.pos == '\n' || (*text.pos == '\r' && !starts_with(text, "\r\n"));
}

int script_index_init(struct script_index *index, struct cursor utf8_text)
{
	uint8_t *units = buffer_reserve(&index->units, 2 * utf8_text.left + 1);
	int r = units ? vec_push(&index->line_starts, 0) : -ENOMEM;
	size_t count = 0;
	while (r == 0 && utf8_text.left) {
		bool is_line_end = starts_with_line_end(utf8_text);
		uint8_t byte = cursor_u8(&utf8_text);
		if (byte >> 6 != 2) // not a continuation byte
			units[count++] = byte < 0x80 ? byte : NON_ASCII_UNIT;
		if (byte >= 0xf0) // a surrogate pair
			units[count++] = NON_ASCII_UNIT;
		if (is_line_end)
			r = vec_push(&index->line_starts, count);
	}
	index->units.size = count;
	return r ?: vec_push(&index->line_starts, count);
}

void script_index_deinit(struct script_index *index)
{
	buffer_deinit(&index->units);
	vec_deinit(&index->line_starts);
}

static bool is_identifier_unit(uint8_t unit)
{
	return unit == '$' || name_is_identifier_character((char)unit);
}

// Parameters start with a parenthesis, or are the single one of an arrow function. An asynchronous
// arrow function starts at its keyword.
static bool starts_with_parameters(struct cursor text)
{
	if (starts_with(text, "(") || starts_with(text, "async"))
		return true;
	while (text.left && (is_identifier_unit(*text.pos) || *text.pos == ' '))
		cursor_u8(&text);
	return starts_with(text, "=>");
}

// Returns the column of `name` if only a keyword or an assignment is between it and `end`, or 0.
static uint32_t find_name_column(const uint8_t *line, size_t end, const char *name)
{
	for (;;) {
		while (end && strchr(" *=:", line[end - 1]))
			end--;
		size_t start = end;
		while (start && is_identifier_unit(line[start - 1]))
			start--;
		struct cursor word = cursor_of(line + start, end - start);
		if (word.left && word.left == strlen(name) && starts_with(word, name))
			return start + 1;
		if (!starts_with(word, "function") && !starts_with(word, "async"))
			return 0;
		end = start;
	}
}

const char *script_get_last_identifier(const char *name)
{
	const char *word = name + strlen(name);
	while (word > name && is_identifier_unit(word[-1]))
		word--;
	return word;
}

struct function_columns script_index_find_function(const struct script_index *index, uint32_t line,
						   uint32_t offset, const char *name)
{
	if (!line || line >= index->line_starts.count)
		return (struct function_columns){};
	uint32_t start = index->line_starts.items[line - 1], end = index->line_starts.items[line];
	if (offset < start || offset >= end ||
	    !starts_with_parameters(cursor_of(index->units.data + offset, end - offset)))
		return (struct function_columns){};
	uint32_t name_column = find_name_column(index->units.data + start, offset - start,
						script_get_last_identifier(name));
	return (struct function_columns){ offset - start + 1, name_column };
}

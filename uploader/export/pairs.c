#include "uploader/export/pairs.h"

#include <ctype.h>

#include "common/text.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static void truncate_list(struct string_list *pairs, size_t count)
{
	while (pairs->count > count)
		free((char *)pairs->items[--pairs->count]);
}

void pairs_deinit(struct string_list *pairs)
{
	truncate_list(pairs, 0);
	vec_deinit(pairs);
}

static char *trim_whitespace(char *text)
{
	for (size_t n = strlen(text); n && isspace((unsigned char)text[n - 1]);)
		text[--n] = 0;
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

const char *get_environment_value(const char *name)
{
	char *value = getenv(name);
	return value && *(value = trim_whitespace(value)) ? value : NULL;
}

int pairs_add(struct string_list *pairs, const char *name, const char *value)
{
	_cleanup_free_ char *name_copy = strdup(name);
	_cleanup_free_ char *value_copy = strdup(value);
	if (!name_copy || !value_copy || vec_reserve(pairs, 2) < 0)
		return -ENOMEM;
	pairs->items[pairs->count++] = take_ptr(&name_copy);
	pairs->items[pairs->count++] = take_ptr(&value_copy);
	return 0;
}

static int add_item(struct string_list *pairs, char *item, const char *separators, bool encoded)
{
	char *name = trim_whitespace(strsep(&item, separators));
	if (!item || !*name)
		return -EINVAL;
	char *value = trim_whitespace(item);
	if (encoded && !(percent_decode(name) && percent_decode(value)))
		return -EINVAL;
	return pairs_add(pairs, name, value);
}

int pairs_add_split(struct string_list *pairs, const char *text, const char *separators)
{
	_cleanup_free_ char *copy = strdup(text);
	return copy ? add_item(pairs, copy, separators, false) : -ENOMEM;
}

int pairs_add_encoded(struct string_list *pairs, const char *text, size_t *ret_position)
{
	_cleanup_free_ char *copy = strdup(text);
	size_t initial_count = pairs->count;
	int r = copy ? 0 : -ENOMEM;
	*ret_position = 0;
	for (char *remainder = copy; remainder && r == 0; ++*ret_position) {
		char *item = trim_whitespace(strsep(&remainder, ","));
		if (*item)
			r = add_item(pairs, item, "=", true);
	}
	if (r < 0)
		truncate_list(pairs, initial_count);
	return r;
}

int pairs_add_lines(struct string_list *pairs, const char *text, size_t *ret_line)
{
	_cleanup_free_ char *copy = strdup(skip_prefix(text, BYTE_ORDER_MARK) ?: text);
	int r = copy ? 0 : -ENOMEM;
	*ret_line = 0;
	for (char *remainder = copy; remainder && r == 0; ++*ret_line) {
		char *end = remainder + strcspn(remainder, "\r\n");
		if (end[0] == '\r' && end[1] == '\n')
			*end = ' ';
		char *line = trim_whitespace(strsep(&remainder, "\r\n"));
		if (*line && *line != '#')
			r = add_item(pairs, line, ":=", false);
	}
	return r;
}

// Parses name-value pairs from OTEL_* variables, options and header files.
//
// A list holds name, value, name, value..., and owns the strings. Surrounding whitespace is
// trimmed. Values can be secrets, so these functions never log.
#pragma once

#include "common/options.h"

void pairs_deinit(struct string_list *pairs);

// Copies `name` and `value`.
int pairs_add(struct string_list *pairs, const char *name, const char *value);

// Adds one pair, split at the first of `separators`. -EINVAL: no separator, or an empty name.
int pairs_add_split(struct string_list *pairs, const char *text, const char *separators);

// Parses "a=1,b=x%20y". On -EINVAL nothing is added, and *ret_position is the 1-based index of the
// invalid item.
int pairs_add_encoded(struct string_list *pairs, const char *text, size_t *ret_position);

// Parses lines of "name: value" or "name=value", and skips blank lines and # comments. On -EINVAL,
// *ret_line is the number of the invalid line.
int pairs_add_lines(struct string_list *pairs, const char *text, size_t *ret_line);

// Returns the environment variable `name` without surrounding whitespace, or NULL if it is unset or
// blank. The result stays valid until exit.
const char *get_environment_value(const char *name);

// Parsing and formatting of counts, sizes and durations.
//
// The parsers ignore letter case and surrounding whitespace, and return -EINVAL or -ERANGE.
#pragma once

#include "common/base.h"

int parse_count(const char *text, uint64_t *ret);

// "4096", "64M", "1.5 GiB", "2gb". Every unit is a power of 1,024.
int parse_size(const char *text, uint64_t *ret_bytes);

// "500ms", "30s", "1.5h", "1h30m", "7d". A bare number is seconds.
int parse_duration(const char *text, uint64_t *ret_ns);

// A short string returned by value, for use in an expression: printf("%s", format_size(n).text).
struct quantity {
	char text[32];
};

struct quantity format_size(uint64_t bytes);  // "1.5 MiB"
struct quantity format_duration(uint64_t ns); // "250 ms", "3.2 s", "2.0 h"

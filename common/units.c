#include "common/units.h"

#include <ctype.h>
#include <inttypes.h>

#define WHITESPACE " \t\r\n"

struct unit {
	const char *names; // comma-delimited; ",," accepts a number with no unit
	uint64_t scale;
};

// Reads one number and its unit, and moves *text past them.
static int parse_term(const char **text, const struct unit *units, uint64_t *ret)
{
	const char *p = *text + strspn(*text, WHITESPACE);
	size_t integer_digits = strspn(p, "0123456789");
	size_t length =
		integer_digits +
		(p[integer_digits] == '.' ? 1 + strspn(p + integer_digits + 1, "0123456789") : 0);
	char number[40], name[16] = ",";
	if (length == 0 || length >= sizeof(number) || (length == 1 && !integer_digits))
		return -EINVAL;
	snprintf(number, sizeof(number), "%.*s", (int)length, p);

	p += length + strspn(p + length, WHITESPACE);
	size_t n = 1;
	while (isalpha((unsigned char)*p) && n < sizeof(name) - 2)
		name[n++] = tolower((unsigned char)*p++);
	name[n] = ',';
	*text = p + strspn(p, WHITESPACE);

	for (; units->names; units++) {
		if (!strstr(units->names, name))
			continue;
		long double value = strtold(number, NULL) * units->scale + 0.5L;
		if (value >= 0x1p63L)
			return -ERANGE;
		*ret = value;
		return 0;
	}
	return -EINVAL;
}

static int parse_single(const char *text, const struct unit *units, uint64_t *ret)
{
	int r = parse_term(&text, units, ret);
	return r == 0 && *text ? -EINVAL : r;
}

int parse_count(const char *text, uint64_t *ret)
{
	static const struct unit units[] = { { ",,", 1 }, {} };
	return strchr(text, '.') ? -EINVAL : parse_single(text, units, ret);
}

int parse_size(const char *text, uint64_t *ret_bytes)
{
	static const struct unit units[] = {
		{ ",,b,", 1 },	       { ",k,kb,kib,", KIB },	     { ",m,mb,mib,", MIB },
		{ ",g,gb,gib,", GIB }, { ",t,tb,tib,", 1024 * GIB }, {},
	};
	return parse_single(text, units, ret_bytes);
}

int parse_duration(const char *text, uint64_t *ret_ns)
{
	static const struct unit units[] = {
		{ ",ms,msec,", NS_PER_MS },
		{ ",,s,sec,secs,second,seconds,", NS_PER_S },
		{ ",m,min,mins,minute,minutes,", 60 * NS_PER_S },
		{ ",h,hr,hour,hours,", 3600 * NS_PER_S },
		{ ",d,day,days,", 86400 * NS_PER_S },
		{},
	};

	uint64_t total = 0;
	do {
		uint64_t term;
		int r = parse_term(&text, units, &term);
		if (r < 0)
			return r;
		// In "1h30" or "1 500ms" the number with no unit is ambiguous.
		const char *last = text - 1;
		while (strchr(WHITESPACE, *last))
			last--;
		if (!isalpha((unsigned char)*last) && (*text || total))
			return -EINVAL;
		total += term;
		if (total > INT64_MAX)
			return -ERANGE;
	} while (*text);
	*ret_ns = total;
	return 0;
}

struct quantity format_size(uint64_t bytes)
{
	struct quantity q;
	int power = bytes ? (63 - __builtin_clzll(bytes)) / 10 : 0;
	if (power == 0)
		snprintf(q.text, sizeof(q.text), "%" PRIu64 " B", bytes);
	else
		snprintf(q.text, sizeof(q.text), "%.1f %ciB",
			 (double)bytes / (double)(UINT64_C(1) << 10 * power), "KMGTPE"[power - 1]);
	return q;
}

struct quantity format_duration(uint64_t ns)
{
	struct quantity q;
	double seconds = (double)ns / 1e9;
	if (seconds < 1)
		snprintf(q.text, sizeof(q.text), "%.0f ms", seconds * 1e3);
	else if (seconds < 120)
		snprintf(q.text, sizeof(q.text), "%.1f s", seconds);
	else if (seconds < 7200)
		snprintf(q.text, sizeof(q.text), "%.1f min", seconds / 60);
	else
		snprintf(q.text, sizeof(q.text), "%.1f h", seconds / 3600);
	return q;
}

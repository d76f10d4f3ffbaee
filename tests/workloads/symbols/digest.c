#include "mix.h"

volatile unsigned sink;

// With LTO, this is inlined into the other file.
unsigned digest(unsigned seed)
{
	return mix(seed, seed & 7) + 1;
}

__attribute__((noinline)) unsigned checksum(const char *text)
{
	unsigned sum = 0;
	for (; *text; text++) {
		if (*text == '!')
			__builtin_abort(); // cold, so the function has two ranges
		sum = mix(sum, *text);
	}
	return sum;
}

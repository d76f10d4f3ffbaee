// Inlined to a depth of two into both of the files that include it.
#pragma once

#define INLINED static inline __attribute__((always_inline))

extern volatile unsigned sink;

INLINED unsigned scramble(unsigned x)
{
	sink = x * 2654435761U;
	return x ^ sink >> 7;
}

INLINED unsigned mix(unsigned x, unsigned rounds)
{
	for (unsigned i = 0; i < rounds; i++)
		x = scramble(x + i);
	return x;
}

unsigned digest(unsigned seed);
unsigned checksum(const char *text);

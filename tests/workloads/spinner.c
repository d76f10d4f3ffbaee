// spinner MS [PROGRAM ARGS...]: spins in a function called NAME, then executes PROGRAM, if any.
#include <stdlib.h>
#include <unistd.h>

#include "spin.h"

#ifndef NAME
#define NAME spin
#endif

#ifdef BSS_BYTES
char large_bss[BSS_BYTES];
#endif

#ifdef SECTION
__attribute__((section(SECTION)))
#endif
FRAME void
NAME(long ms)
{
	burn(ms);
}

FRAME void caller(long ms)
{
	NAME(ms);
}

int main(int argc, char **argv)
{
	caller(strtol(argv[1], NULL, 10));
	return argc > 2 ? execv(argv[2], argv + 2) : 0;
}

// deep MS: spins 32 frames deep, each frame in a different function of a different size.
#include <stdlib.h>

#include "spin.h"

FRAME void level_0(long ms)
{
	burn(ms);
}

#define LEVEL(n, below)                                          \
	FRAME void level_##n(long ms)                            \
	{                                                        \
		char buffer[16 + 16 * (n % 8)];                  \
		__asm__ volatile("" : : "r"(buffer) : "memory"); \
		level_##below(ms);                               \
		__asm__ volatile(".fill 200, 1, 0x90");          \
	}

// With main and libc's three, these make 32.
// clang-format off
LEVEL(1, 0) LEVEL(2, 1) LEVEL(3, 2) LEVEL(4, 3) LEVEL(5, 4) LEVEL(6, 5) LEVEL(7, 6) LEVEL(8, 7)
LEVEL(9, 8) LEVEL(10, 9) LEVEL(11, 10) LEVEL(12, 11) LEVEL(13, 12) LEVEL(14, 13) LEVEL(15, 14)
LEVEL(16, 15) LEVEL(17, 16) LEVEL(18, 17) LEVEL(19, 18) LEVEL(20, 19) LEVEL(21, 20) LEVEL(22, 21)
LEVEL(23, 22) LEVEL(24, 23) LEVEL(25, 24) LEVEL(26, 25) LEVEL(27, 26)

int main(int argc, char **argv)
{
	level_27(argc > 1 ? strtol(argv[1], NULL, 10) : 1000);
	return 0;
}
// clang-format on

#include "mix.h"

static __attribute__((noinline)) unsigned serve(unsigned orders)
{
	unsigned total = 0;
	for (unsigned i = 0; i < orders; i++)
		total += digest(i) + mix(total, orders);
	return total;
}

int main(int argc, char **argv)
{
	__builtin_printf("%u\n", serve(argc) + checksum(argv[0]));
	return 0;
}

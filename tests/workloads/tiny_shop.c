// Burns CPU for ever in two functions, with no library. Build it with -static -nostdlib.
static volatile unsigned long sink;

static inline __attribute__((always_inline)) void burn(unsigned long rounds)
{
	while (rounds--)
		sink++;
}

static __attribute__((noinline)) void checkout(void)
{
	burn(300000);
}

static __attribute__((noinline)) void search(void)
{
	burn(100000);
}

static __attribute__((noinline)) void serve(void)
{
	checkout();
	search();
	sink = 0;
}

void _start(void)
{
	__asm__(".cfi_undefined rip");
	for (;;)
		serve();
}

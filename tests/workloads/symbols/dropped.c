// The linker discards the first function. Its DWARF range then starts at 0 and overlaps the others.
void dropped(void)
{
	__asm__(".fill 0x4000, 1, 0");
}

int main(void)
{
	return 0;
}

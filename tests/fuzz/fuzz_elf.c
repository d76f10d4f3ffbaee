// Fuzzes an entire ELF file: headers, notes, symbol tables, PLT, debug links, compressed sections
// and demangling. Good seeds are small programs with code at 0x1000.
#include "tests/fuzz/symbols.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	symbolize_addresses(data, size, false);
	return 0;
}

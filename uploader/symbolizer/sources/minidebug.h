// Opens the ELF file in a program's .gnu_debugdata as a symbol file.
#pragma once

#include "uploader/symbolizer/core/symbol_file.h"

// Fails like minidebug_decompress().
int minidebug_open(const struct symbol_file *program, struct symbol_file **ret);

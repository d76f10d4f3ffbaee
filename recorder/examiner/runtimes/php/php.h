// Detects PHP in an ELF file, and fills in the struct php_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int php_describe(struct table *t);

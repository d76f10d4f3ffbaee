// Detects the Perl interpreter in an ELF file (perl, libperl, or a program that embeds it), and
// fills in the struct perl_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int perl_describe(struct table *t);

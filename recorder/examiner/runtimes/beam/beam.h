// Detects the Erlang VM, and computes its struct beam_layout for BPF.
#pragma once

#include "recorder/examiner/unwind/table.h"

int beam_describe(struct table *t);

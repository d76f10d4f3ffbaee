// Serializes an unwind table in the format that BPF reads (bpf/abi/unwind_table.h).
#pragma once

#include "common/buffer.h"
#include "recorder/examiner/unwind/table.h"

// `t` must have been filled by table_build().
int table_encode(const struct table *t, struct table_header *ret_header, struct buffer *ret);

union short_rule rule_encode_short(const struct unwind_rule *rule, enum runtime runtime);

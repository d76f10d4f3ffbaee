// The file offset range of a runtime's function, or of part of one, as stored in a layout.
#pragma once

#include <linux/types.h>

struct function_range {
	__u32 file_off, size;
};

static inline _Bool function_range_contains(const struct function_range *range, __u64 file_off)
{
	return file_off - range->file_off < range->size;
}

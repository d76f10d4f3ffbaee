// Distinguishes aliases of one function from functions merged by identical code folding (ICF).
//
// Both appear as symbols with the same address and size, so only their names distinguish them.
#pragma once

#include "common/buffer.h"

// Appended to the name of a function that was folded with another.
#define ICF_SUFFIX " [or an identical function]"

// Accumulates the symbols of one address range. A zero-initialized detector is empty.
struct icf_detector {
	struct buffer first, first_stem, other, other_stem;
	bool has_distinct_names; // two names have different stems
	bool has_mangled;	 // C++ and Rust code defines no explicit aliases
	bool has_c_alias;
};

void icf_detector_deinit(struct icf_detector *detector);
void icf_detector_reset(struct icf_detector *detector);

// `is_alias`: the symbol is weak, or is an STT_GNU_IFUNC at the address of its resolver.
void icf_detector_add_symbol(struct icf_detector *detector, const char *name, size_t size,
			     bool is_alias);

static inline bool icf_detector_is_folded(const struct icf_detector *detector)
{
	return detector->has_distinct_names && (detector->has_mangled || !detector->has_c_alias);
}

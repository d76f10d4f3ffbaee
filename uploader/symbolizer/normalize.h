// Normalizes imported function names, so that a function has the same name in every input.
#pragma once

#include "uploader/profile/profile.h"

// Demangles the imported function names of the locations from index `first` on, or with
// `no_demangle` restores their system names. An allocation failure sets `p->failed`.
void normalize_imported_names(struct profile *p, size_t first, bool no_demangle);

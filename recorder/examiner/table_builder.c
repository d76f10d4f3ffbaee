#include "recorder/examiner/table_builder.h"

#include "common/binary/elf/identify.h"
#include "recorder/examiner/runtimes/runtimes.h"
#include "recorder/examiner/unwind/cfi/cfi.h"
#include "recorder/examiner/unwind/uncovered_code.h"

int table_build(const struct elf *elf, struct table *t)
{
	static int (*const sources[])(struct table *) = {
		runtimes_add_rules,
		cfi_add_eh_frame,
		cfi_add_debug_frame,
		uncovered_code_add_rules,
	};

	t->elf = elf;
	int r = elf_identify(elf, &t->identity);
	if (r < 0)
		return r;
	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		r = sources[i](t);
		// After bad or unsupported input, a later source may still cover the code.
		if (r < 0 && r != -EBADMSG && r != -EFBIG && r != -ENOTSUP)
			return r;
	}
	return table_generate_rows(t);
}

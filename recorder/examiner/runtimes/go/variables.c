#include "recorder/examiner/runtimes/go/variables.h"

#include "recorder/examiner/runtimes/go/cpu.h"

#define FUNCTION_BYTES_MAX (8 * KIB)

static bool segment_contains(const struct elf_segment *segment, uint64_t elf_vaddr)
{
	return segment && elf_vaddr - segment->elf_vaddr < segment->memory_size;
}

static bool is_variable(const struct elf *elf, uint64_t elf_vaddr)
{
	const struct elf_section *got = elf_find_section_by_name(elf, ".got");
	if ((got && elf_vaddr - got->elf_vaddr < got->size) ||
	    segment_contains(elf_find_segment_by_type(elf, PT_GNU_RELRO), elf_vaddr))
		return false;
	for (size_t i = 0; i < MIN(elf->segment_count, GO_SEGMENTS_MAX); i++) {
		const struct elf_segment *load = &elf->segments[i];
		if (load->type == PT_LOAD && load->flags & PF_W &&
		    segment_contains(load, elf_vaddr))
			return true;
	}
	return false;
}

int go_collect_variable_references(struct go_table *t, const char *function, struct references *out)
{
	struct go_function f;
	uint8_t code[FUNCTION_BYTES_MAX];
	if (!go_table_find_function_by_name(t, function, &f))
		return 0;
	_cleanup_vec_ struct references all = {};
	int r = code_collect_references(go_read_code(t, &f, code, sizeof(code)), f.elf_vaddr, &all);
	vec_foreach(reference, &all)
		if (r == 0 && reference->kind == REFERENCE_ADDRESS &&
		    is_variable(t->elf, reference->value))
			r = vec_push(out, *reference);
	return r;
}

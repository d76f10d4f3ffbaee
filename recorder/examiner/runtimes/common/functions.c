#include "recorder/examiner/runtimes/common/functions.h"

#include "recorder/examiner/unwind/cfi/entries.h"

static int compare_functions(const void *a, const void *b)
{
	const struct function *f = a, *g = b;
	return (f->elf_vaddr > g->elf_vaddr) - (f->elf_vaddr < g->elf_vaddr);
}

int functions_read(const struct elf *elf, struct functions *out)
{
	const struct elf_section *section = elf_find_section_by_name(elf, ".eh_frame");
	if (!section)
		return -ENOENT;
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = elf_read_section(elf, section, &bytes);
	struct cfi_section entries = { buffer_cursor(&bytes), section->elf_vaddr, true };
	struct cie cie = {};
	struct fde fde;
	for (uint64_t next = 0; r >= 0;) {
		r = cfi_read_entry(&entries, &next, &cie, &fde);
		if (r > 0)
			r = vec_push(out, (struct function){ fde.elf_vaddr, fde.size });
	}
	if (r == -ENOMEM || !out->count)
		return r;
	vec_sort(out, compare_functions);
	return 0;
}

static int compare_address(const void *address, const void *function)
{
	const struct function *f = function;
	uint64_t elf_vaddr = *(const uint64_t *)address;
	return elf_vaddr < f->elf_vaddr ? -1 : elf_vaddr - f->elf_vaddr >= f->size;
}

const struct function *functions_find(const struct functions *functions, uint64_t elf_vaddr)
{
	return bsearch(&elf_vaddr, functions->items, functions->count, sizeof(struct function),
		       compare_address);
}

const struct function *functions_find_callee(const struct functions *functions,
					     const struct reference *reference)
{
	const struct function *f = reference->kind == REFERENCE_BRANCH
					   ? functions_find(functions, reference->value)
					   : NULL;
	return f && f->elf_vaddr == (uint64_t)reference->value ? f : NULL;
}

int function_collect_references(const struct elf *elf, const struct function *f, size_t max_size,
				struct references *out)
{
	size_t size = MIN(f->size, max_size);
	_cleanup_free_ uint8_t *code = malloc(size + 1);
	if (!code)
		return -ENOMEM;
	return elf_read_vaddr(elf, f->elf_vaddr, size, code)
		       ?: code_collect_references(cursor_of(code, size), f->elf_vaddr, out);
}

#include "common/binary/go/frames.h"

void go_resolver_deinit(struct go_resolver *r)
{
	go_values_deinit(&r->files);
	go_values_deinit(&r->lines);
	go_values_deinit(&r->inlines);
}

static bool select_function(struct go_resolver *r, uint64_t elf_vaddr)
{
	struct go_function *f = &r->function;
	if (elf_vaddr - f->elf_vaddr < f->size)
		return true;
	uint32_t index;
	if (!go_table_find_function_index(r->table, elf_vaddr, &index) ||
	    !go_table_read_function(r->table, index, f)) {
		*f = (struct go_function){};
		return false;
	}
	go_values_start(&r->files, r->table, f, f->file_values);
	go_values_start(&r->lines, r->table, f, f->line_values);
	go_values_start(&r->inlines, r->table, f, f->tree_vaddr ? f->inline_values : 0);
	return true;
}

static bool fill_frame(struct go_resolver *r, uint32_t offset, const struct go_inlined_call *call,
		       struct go_frame *ret)
{
	int32_t line = go_values_get(&r->lines, offset);
	int32_t file = go_values_get(&r->files, offset);
	if (line < 0 || file < 0)
		return false;
	*ret = (struct go_frame){
		.function = go_table_get_name(r->table, call->name),
		.file = go_table_get_file(r->table, &r->function, file),
		.line = line,
		.start_line = call->start_line,
		.kind = call->kind,
	};
	return ret->function && ret->file;
}

size_t go_resolve(struct go_resolver *r, uint64_t elf_vaddr,
		  struct go_frame ret[static GO_FRAMES_MAX])
{
	if (!select_function(r, elf_vaddr))
		return 0;

	const struct go_function *f = &r->function;
	uint32_t offset = elf_vaddr - f->elf_vaddr;
	for (size_t count = 0; count < GO_FRAMES_MAX; count++) {
		struct go_inlined_call call = { f->name, f->start_line, .kind = f->kind };
		int32_t index = go_values_get(&r->inlines, offset);
		if ((index >= 0 && !go_table_read_inlined_call(r->table, f, index, &call)) ||
		    !fill_frame(r, offset, &call, &ret[count]))
			return 0;
		if (index < 0)
			return count + 1;
		offset = call.caller_offset;
	}
	r->table->damaged = true;
	return 0;
}

// The value of the wrapper FuncID varies between releases, but runtime.deferreturn has it in all of
// them.
int go_find_wrapper_kind(struct go_table *t)
{
	struct go_function f;
	return go_table_find_function_by_name(t, "runtime.deferreturn", &f) && f.kind ? f.kind : -1;
}

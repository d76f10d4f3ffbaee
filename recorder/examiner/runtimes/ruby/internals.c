#include "recorder/examiner/runtimes/ruby/internals.h"

#include "common/binary/elf/relocations.h"
#include "recorder/examiner/runtimes/common/functions.h"
#include "recorder/examiner/runtimes/common/tls.h"

#define LOOP_LABELS_MIN 150 // the VM has over 200 opcodes, the regex engine about 100
#define FUNCTION_BYTES_MAX 512
#define FUNCTIONS_FOLLOWED_MAX 4
#define SYMBOLS_IDS_OFFSET 16 // in rb_symbols_t, which starts with a 4-byte count

struct function_usage {
	uint32_t label_count, caller_count;
	bool calls_loop;
};

struct image {
	const struct table *table;
	struct functions functions;
	struct function_usage *usages; // one for each function
};

static struct function_usage *get_usage(const struct image *image, const struct function *f)
{
	return &image->usages[f - image->functions.items];
}

static int read_section_by_name(const struct elf *elf, const char *name, struct buffer *out,
				uint64_t *ret_vaddr)
{
	const struct elf_section *section = elf_find_section_by_name(elf, name);
	if (!section)
		return -ENOENT;
	*ret_vaddr = section->elf_vaddr;
	return elf_read_section(elf, section, out);
}

// ---- Interpreter loop

// vm_exec_core() is direct-threaded: its dispatch table has one pointer into the function's body
// for each opcode.
static int find_loop(const struct image *image, const struct function **ret)
{
	_cleanup_(buffer_deinit) struct buffer data = {};
	_cleanup_(elf_relocations_deinit) struct elf_relocations relocations = {};
	uint64_t elf_vaddr = 0;
	int r = read_section_by_name(image->table->elf, ".data.rel.ro", &data, &elf_vaddr)
			?: elf_relocations_init(&relocations, image->table->elf);
	if (r < 0)
		return r;
	elf_relocations_apply(&relocations, elf_vaddr, data.data, data.size);

	for (struct cursor c = buffer_cursor(&data); c.left >= 8;) {
		uint64_t pointer = cursor_le64(&c);
		const struct function *f = functions_find(&image->functions, pointer);
		if (f && pointer != f->elf_vaddr &&
		    ++get_usage(image, f)->label_count == LOOP_LABELS_MIN) {
			*ret = f;
			return 0;
		}
	}
	return -ENOENT;
}

// Finds vm_exec(): the most frequently called of the callers of `loop`. The others call it only to
// get the dispatch table, and have few callers themselves.
static int find_exec(const struct image *image, const struct function *loop,
		     const struct function **ret)
{
	_cleanup_(buffer_deinit) struct buffer text = {};
	uint64_t text_vaddr = 0;
	int r = read_section_by_name(image->table->elf, ".text", &text, &text_vaddr);
	if (r < 0)
		return r;
	int64_t target_offset;
	for (struct cursor c = buffer_cursor(&text); code_find_next_call(&c, &target_offset);) {
		uint64_t call_vaddr = text_vaddr + text.size - c.left,
			 target = call_vaddr + target_offset;
		const struct function *f = functions_find(&image->functions, target);
		if (!f || f->elf_vaddr != target)
			continue;
		get_usage(image, f)->caller_count++;
		const struct function *caller =
			f == loop ? functions_find(&image->functions, call_vaddr) : NULL;
		if (caller)
			get_usage(image, caller)->calls_loop = true;
	}

	*ret = NULL;
	vec_foreach(f, &image->functions)
		if (get_usage(image, f)->calls_loop &&
		    (!*ret ||
		     get_usage(image, f)->caller_count > get_usage(image, *ret)->caller_count))
			*ret = f;
	return *ret ? 0 : -ENOENT;
}

// ---- Variables

// Collects the references at the start of the function at `elf_vaddr`, and of the first functions
// that it calls or jumps to.
static int collect_references_transitively(const struct image *image, uint64_t elf_vaddr,
					   struct references *out)
{
	int r = vec_push(out, (struct reference){ REFERENCE_BRANCH, 0, elf_vaddr });
	for (size_t i = 0, function_count = 0;
	     r == 0 && i < out->count && function_count < FUNCTIONS_FOLLOWED_MAX; i++) {
		const struct function *f = functions_find_callee(&image->functions, &out->items[i]);
		if (f) {
			r = function_collect_references(image->table->elf, f, FUNCTION_BYTES_MAX,
							out);
			function_count++;
		}
	}
	return r;
}

// rb_id2str() compares an ID with the symbol count, and then loads the pointer to the ID table.
static int find_ids(const struct table *t, const struct references *references,
		    struct ruby_layout *l)
{
	vec_foreach(ids, references) {
		if (ids->kind != REFERENCE_ADDRESS || ids->size != 8)
			continue;
		vec_foreach(count, references) {
			if (count->kind == REFERENCE_ADDRESS && count->size == 4 &&
			    count->value + SYMBOLS_IDS_OFFSET == ids->value) {
				l->ids = table_get_mapping_offset(t, ids->value);
				return 0;
			}
		}
	}
	return -ENOENT;
}

// The execution context (ruby_current_ec) is the first thread-local variable that
// rb_profile_frames() reads. In the local-dynamic TLS model the GOT slot refers to the module's TLS
// block, and the variable's offset follows the call that resolves the slot.
static int find_execution_context(const struct table *t, const struct references *references,
				  struct ruby_layout *l)
{
	const struct elf_segment *tls = elf_find_segment_by_type(t->elf, PT_TLS);
	for (size_t i = 0; tls && i < references->count; i++) {
		const struct reference *reference = &references->items[i];
		if (reference->kind == REFERENCE_TP_OFFSET && reference->value % 8 == 0 &&
		    -(uint64_t)reference->value < tls->memory_size + tls->alignment) {
			l->context = (struct tls_variable){ reference->value, TLS_LOCAL_EXEC };
			return 0;
		}
		int r = reference->kind == REFERENCE_ADDRESS
				? tls_find_by_slot(t, reference->value, &l->context)
				: -ENOENT;
		if (r == -ENOENT)
			continue;
		if (i + 2 < references->count && reference[2].kind == REFERENCE_TLS_BLOCK_OFFSET)
			l->context_offset = reference[2].value;
		return r;
	}
	return -ENOENT;
}

static int find_variables(const struct image *image, const struct ruby_exports *exports,
			  struct ruby_layout *l)
{
	const struct table *t = image->table;
	struct references references = {};
	int r = collect_references_transitively(image, exports->id_to_string.elf_vaddr, &references)
			?: find_ids(t, &references, l);
	references.count = 0;
	if (r == 0 && exports->context.size)
		r = tls_find(t, &exports->context, &l->context);
	else if (r == 0)
		r = collect_references_transitively(image, exports->profile_frames.elf_vaddr,
						    &references)
			    ?: find_execution_context(t, &references, l);
	vec_deinit(&references);
	return r;
}

static int find_internals(struct image *image, const struct ruby_exports *exports,
			  struct ruby_layout *l)
{
	const struct function *loop = NULL;
	int r = functions_read(image->table->elf, &image->functions);
	if (r < 0)
		return r;
	image->usages = calloc(image->functions.count, sizeof(*image->usages));
	r = image->usages ? find_loop(image, &loop) : -ENOMEM;
	if (r < 0)
		return r;
	const struct function *exec =
		&(struct function){ exports->exec.elf_vaddr, exports->exec.size };
	r = exec->size ? 0 : find_exec(image, loop, &exec);
	if (r < 0)
		return r;
	l->loop = (struct function_range){ table_get_mapping_offset(image->table, loop->elf_vaddr),
					   loop->size };
	l->exec = (struct function_range){ table_get_mapping_offset(image->table, exec->elf_vaddr),
					   exec->size };
	return find_variables(image, exports, l);
}

int ruby_find_internals(const struct table *t, const struct ruby_exports *exports,
			struct ruby_layout *layout)
{
	struct image image = { t };
	int r = find_internals(&image, exports, layout);
	vec_deinit(&image.functions);
	free(image.usages);
	return r;
}

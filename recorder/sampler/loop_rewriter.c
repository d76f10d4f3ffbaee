#include "recorder/sampler/loop_rewriter.h"

#include <assert.h>
#include <elf.h>
#include <linux/bpf.h>
#include <linux/btf.h>

// The context of bpf_for_each_map_elem() for a loop with a variable count. It is at the top of the
// calling function's stack frame, whose other contents are moved down by its size. Stack space is
// scarce, so a constant count is instead an immediate operand in the callback.
struct loop_state {
	uint64_t count, callback_context;
};

#define STATE_BYTES ((int)sizeof(struct loop_state))
#define COUNT_OFFSET ((int)offsetof(struct loop_state, count))
#define CONTEXT_OFFSET ((int)offsetof(struct loop_state, callback_context))
#define INSTRUCTION_BYTES ((int)sizeof(struct bpf_insn))
#define PROLOGUE_BYTES (6 * INSTRUCTION_BYTES) // emitted by emit_callback_prologue()

// Describes one original instruction.
struct instruction_info {
	uint32_t new_index;
	bool is_jump_target, has_relocation;
	bool needs_loop_state; // its function has a loop with a variable count

	// For a load of a callback's address, and for a bpf_loop() call with a constant count: the
	// callback's first instruction.
	struct instruction_info *callback;

	// For a callback's first instruction. Of the `reference_count` loads of its address,
	// `constant_count_references` are for a loop of `constant_count` iterations.
	uint16_t reference_count, constant_count_references;
	int32_t constant_count;
};

// A section of code. All members are zero for other sections.
struct code_section {
	const struct bpf_insn *original;
	size_t count;
	struct instruction_info *infos; // count + 1 entries
	Elf64_Shdr *relocation_header;	// can be NULL
	struct buffer code, relocations;
};

struct rewriter {
	uint8_t *object;
	Elf64_Shdr *headers;
	struct code_section *sections; // parallel to `headers`
	size_t section_count;
	Elf64_Sym *symbols;
	size_t symbol_count, map_symbol_index;
	const char *section_names;
};

static void rewriter_deinit(struct rewriter *w)
{
	for (size_t i = 0; w->sections && i < w->section_count; i++) {
		free(w->sections[i].infos);
		buffer_deinit(&w->sections[i].code);
		buffer_deinit(&w->sections[i].relocations);
	}
	free(w->sections);
}

static size_t find_section(const struct rewriter *w, const char *name)
{
	size_t index = 0;
	while (!streq(w->section_names + w->headers[index].sh_name, name))
		index++;
	return index;
}

static int rewriter_init(struct rewriter *w, uint8_t *object)
{
	const Elf64_Ehdr *header = (void *)object;
	*w = (struct rewriter){ object, (void *)(object + header->e_shoff),
				calloc(header->e_shnum, sizeof(*w->sections)), header->e_shnum };
	if (!w->sections)
		return -ENOMEM;
	w->section_names = (char *)object + w->headers[header->e_shstrndx].sh_offset;

	const Elf64_Shdr *table = &w->headers[find_section(w, ".symtab")];
	const char *names = (char *)object + w->headers[table->sh_link].sh_offset;
	w->symbols = (void *)(object + table->sh_offset);
	w->symbol_count = table->sh_size / sizeof(Elf64_Sym);
	while (!streq(names + w->symbols[w->map_symbol_index].st_name, "loop_indexes"))
		w->map_symbol_index++;

	for (size_t i = 0; i < w->section_count; i++) {
		struct code_section *s = &w->sections[i];
		if (w->headers[i].sh_type == SHT_REL)
			w->sections[w->headers[i].sh_info].relocation_header = &w->headers[i];
		if (!(w->headers[i].sh_flags & SHF_EXECINSTR))
			continue;
		s->original = (void *)(object + w->headers[i].sh_offset);
		s->count = w->headers[i].sh_size / INSTRUCTION_BYTES;
		s->infos = calloc(s->count + 1, sizeof(*s->infos));
		if (!s->infos)
			return -ENOMEM;
	}
	return 0;
}

#define FOR_EACH_CODE_SECTION(s, w)                                                               \
	for (struct code_section *s = (w)->sections; s < (w)->sections + (w)->section_count; s++) \
		if (s->infos)

// Returns the code section that defines `symbol`, or NULL.
static struct code_section *get_code_section(const struct rewriter *w, const Elf64_Sym *symbol)
{
	size_t index = symbol->st_shndx;
	return index < w->section_count && w->sections[index].infos ? &w->sections[index] : NULL;
}

static Elf64_Rel *get_relocations(const struct rewriter *w, const struct code_section *s,
				  size_t *ret_count)
{
	const Elf64_Shdr *header = s->relocation_header;
	*ret_count = header ? header->sh_size / sizeof(Elf64_Rel) : 0;
	return header ? (void *)(w->object + header->sh_offset) : NULL;
}

static bool is_loop_call(const struct bpf_insn *instruction)
{
	return instruction->code == (BPF_JMP | BPF_CALL) && !instruction->src_reg &&
	       instruction->imm == BPF_FUNC_loop;
}

static bool is_jump(const struct bpf_insn *instruction)
{
	int class = BPF_CLASS(instruction->code), operation = BPF_OP(instruction->code);
	return (class == BPF_JMP || class == BPF_JMP32) && operation != BPF_CALL &&
	       operation != BPF_EXIT;
}

// ---- Analysis

// Only a callback's address is ever loaded, so R_BPF_64_64 relocations to code identify them.
static void mark_callbacks(const struct rewriter *w, struct code_section *s)
{
	size_t count;
	const Elf64_Rel *relocations = get_relocations(w, s, &count);
	for (size_t i = 0; i < count; i++) {
		size_t index = relocations[i].r_offset / INSTRUCTION_BYTES;
		const Elf64_Sym *symbol = &w->symbols[ELF64_R_SYM(relocations[i].r_info)];
		struct code_section *target = get_code_section(w, symbol);
		s->infos[index].has_relocation = true;
		if (target && ELF64_R_TYPE(relocations[i].r_info) == R_BPF_64_64) {
			size_t offset = symbol->st_value + s->original[index].imm;
			s->infos[index].callback = &target->infos[offset / INSTRUCTION_BYTES];
			s->infos[index].callback->reference_count++;
		}
	}
}

// Returns the index of the instruction that sets `reg` for the one at `index`, or -1 if it is not
// in the same basic block.
static ssize_t find_definition(const struct code_section *s, size_t index, int reg)
{
	while (index > 0 && !s->infos[index].is_jump_target) {
		const struct bpf_insn *instruction = &s->original[--index];
		int class = BPF_CLASS(instruction->code);
		if (class == BPF_JMP || class == BPF_JMP32 ||
		    instruction->code == (BPF_STX | BPF_ATOMIC | BPF_W) ||
		    instruction->code == (BPF_STX | BPF_ATOMIC | BPF_DW))
			break;
		if (class != BPF_ST && class != BPF_STX && instruction->dst_reg == reg)
			return (ssize_t)index;
	}
	return -1;
}

static void mark_constant_count(struct code_section *s, size_t call_index)
{
	ssize_t count_index = find_definition(s, call_index, BPF_REG_1);
	ssize_t callback_index = find_definition(s, call_index, BPF_REG_2);
	if (count_index < 0 || callback_index < 0 || !s->infos[callback_index].callback ||
	    s->original[count_index].code != (BPF_ALU | BPF_MOV | BPF_K))
		return;
	struct instruction_info *callback = s->infos[callback_index].callback;
	s->infos[call_index].callback = callback;
	if (!callback->constant_count_references)
		callback->constant_count = s->original[count_index].imm;
	callback->constant_count_references +=
		callback->constant_count == s->original[count_index].imm;
}

static void mark_constant_counts(struct code_section *s)
{
	for (size_t i = 0; i < s->count; i++)
		if (is_jump(&s->original[i]))
			s->infos[i + 1 + s->original[i].off].is_jump_target = true;
	for (size_t i = 0; i < s->count; i++)
		if (is_loop_call(&s->original[i]))
			mark_constant_count(s, i);
}

// Returns whether all loops with `callback`, which can be NULL, have the same constant count.
static bool has_constant_count(const struct instruction_info *callback)
{
	return callback && callback->constant_count_references == callback->reference_count;
}

static void mark_functions_with_loop_state(const struct rewriter *w)
{
	for (const Elf64_Sym *symbol = w->symbols; symbol < w->symbols + w->symbol_count;
	     symbol++) {
		struct code_section *s = get_code_section(w, symbol);
		size_t start = symbol->st_value / INSTRUCTION_BYTES;
		size_t end = s ? start + symbol->st_size / INSTRUCTION_BYTES : start;
		bool needs_state = false;
		for (size_t i = start; i < end; i++)
			needs_state |= is_loop_call(&s->original[i]) &&
				       !has_constant_count(s->infos[i].callback);
		for (size_t i = start; needs_state && i < end; i++)
			s->infos[i].needs_loop_state = true;
	}
}

// ---- Code generation

static void emit(struct code_section *s, int code, int destination, int source, int offset, int imm)
{
	struct bpf_insn instruction = { code, destination, source, (int16_t)offset, imm };
	buffer_append(&s->code, &instruction, sizeof(instruction));
}

// Emits `instruction`, with any stack address in it lowered by STATE_BYTES.
static void emit_with_moved_frame(struct code_section *s, struct bpf_insn instruction)
{
	int class = BPF_CLASS(instruction.code);
	if (class == BPF_LDX ? instruction.src_reg == BPF_REG_10
			     : instruction.dst_reg == BPF_REG_10)
		instruction.off -= STATE_BYTES;
	buffer_append(&s->code, &instruction, sizeof(instruction));
	if (class == BPF_LDX || instruction.src_reg != BPF_REG_10)
		return;
	assert(instruction.code == (BPF_ALU64 | BPF_MOV | BPF_X));
	emit(s, BPF_ALU64 | BPF_ADD, instruction.dst_reg, 0, 0, -STATE_BYTES);
}

// Replaces bpf_loop(r1 = count, r2 = callback, r3 = context, r4 = 0).
static void emit_loop_call(const struct rewriter *w, struct code_section *s,
			   const struct instruction_info *callback)
{
	int count_offset = COUNT_OFFSET - STATE_BYTES,
	    context_offset = CONTEXT_OFFSET - STATE_BYTES;
	if (!has_constant_count(callback)) {
		emit(s, BPF_STX | BPF_MEM | BPF_W, BPF_REG_10, BPF_REG_1, count_offset, 0);
		emit(s, BPF_STX | BPF_MEM | BPF_DW, BPF_REG_10, BPF_REG_3, context_offset, 0);
		emit(s, BPF_ALU64 | BPF_MOV | BPF_X, BPF_REG_3, BPF_REG_10, 0, 0);
		emit(s, BPF_ALU64 | BPF_ADD, BPF_REG_3, 0, 0, -STATE_BYTES);
	}
	Elf64_Rel relocation = { s->code.size, ELF64_R_INFO(w->map_symbol_index, R_BPF_64_64) };
	buffer_append(&s->relocations, &relocation, sizeof(relocation));
	emit(s, BPF_LD | BPF_IMM | BPF_DW, BPF_REG_1, 0, 0, 0);
	emit(s, 0, 0, 0, 0, 0); // the second half of that load
	emit(s, BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_for_each_map_elem);

	// The result is count + 1 if the prologue ended the loop: r0 += (count - r0) >> 63.
	if (has_constant_count(callback))
		emit(s, BPF_ALU | BPF_MOV | BPF_K, BPF_REG_1, 0, 0, callback->constant_count);
	else
		emit(s, BPF_LDX | BPF_MEM | BPF_W, BPF_REG_1, BPF_REG_10, count_offset, 0);
	emit(s, BPF_ALU64 | BPF_SUB | BPF_X, BPF_REG_1, BPF_REG_0, 0, 0);
	emit(s, BPF_ALU64 | BPF_ARSH | BPF_K, BPF_REG_1, 0, 0, 63);
	emit(s, BPF_ALU64 | BPF_ADD | BPF_X, BPF_REG_0, BPF_REG_1, 0, 0);
}

// Converts the arguments (r1 = map, r2 = &index, r3 = &value, r4 = context or &loop_state) to (r1 =
// index, r2 = context), or ends the loop if the index has reached the count.
static void emit_callback_prologue(struct code_section *s, const struct instruction_info *callback)
{
	emit(s, BPF_LDX | BPF_MEM | BPF_W, BPF_REG_1, BPF_REG_2, 0, 0);
	if (has_constant_count(callback)) {
		emit(s, BPF_ALU64 | BPF_MOV | BPF_X, BPF_REG_2, BPF_REG_4, 0, 0);
		emit(s, BPF_ALU | BPF_MOV | BPF_K, BPF_REG_0, 0, 0, callback->constant_count);
	} else {
		emit(s, BPF_LDX | BPF_MEM | BPF_DW, BPF_REG_2, BPF_REG_4, CONTEXT_OFFSET, 0);
		emit(s, BPF_LDX | BPF_MEM | BPF_W, BPF_REG_0, BPF_REG_4, COUNT_OFFSET, 0);
	}
	emit(s, BPF_JMP | BPF_JLT | BPF_X, BPF_REG_1, BPF_REG_0, 2, 0);
	emit(s, BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_0, 0, 0, 1);
	emit(s, BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
}

static int emit_section(const struct rewriter *w, struct code_section *s)
{
	for (size_t i = 0; i < s->count; i++) {
		if (s->infos[i].reference_count)
			emit_callback_prologue(s, &s->infos[i]);
		s->infos[i].new_index = s->code.size / INSTRUCTION_BYTES;
		if (is_loop_call(&s->original[i]))
			emit_loop_call(w, s, s->infos[i].callback);
		else if (s->infos[i].needs_loop_state)
			emit_with_moved_frame(s, s->original[i]);
		else
			buffer_append(&s->code, &s->original[i], INSTRUCTION_BYTES);
	}
	s->infos[s->count].new_index = s->code.size / INSTRUCTION_BYTES;
	return s->code.failed ? -ENOMEM : 0;
}

// ---- References to moved instructions

// Translates a byte offset in `s`. For the start of a callback, the result is its prologue.
static int32_t translate_offset(const struct code_section *s, size_t offset)
{
	const struct instruction_info *info = &s->infos[offset / INSTRUCTION_BYTES];
	return (int32_t)info->new_index * INSTRUCTION_BYTES -
	       (info->reference_count ? PROLOGUE_BYTES : 0);
}

static struct bpf_insn *get_new_instruction(const struct code_section *s, size_t original_index)
{
	return (struct bpf_insn *)s->code.data + s->infos[original_index].new_index;
}

static void update_branches(struct code_section *s)
{
	for (size_t i = 0; i < s->count; i++) {
		const struct bpf_insn *original = &s->original[i];
		struct bpf_insn *branch = get_new_instruction(s, i);
		if (is_jump(original))
			branch->off = get_new_instruction(s, i + 1 + original->off) - branch - 1;
		else if (original->code == (BPF_JMP | BPF_CALL) &&
			 original->src_reg == BPF_PSEUDO_CALL && !s->infos[i].has_relocation)
			branch->imm = get_new_instruction(s, i + 1 + original->imm) - branch - 1;
	}
}

// The addend of a relocation to code is in `imm`: in bytes for a callback's address, and in
// instructions minus one for a call.
static void update_relocations(const struct rewriter *w, struct code_section *s)
{
	size_t count;
	Elf64_Rel *relocations = get_relocations(w, s, &count);
	for (size_t i = 0; i < count; i++) {
		size_t index = relocations[i].r_offset / INSTRUCTION_BYTES;
		relocations[i].r_offset = s->infos[index].new_index * sizeof(struct bpf_insn);
		const Elf64_Sym *symbol = &w->symbols[ELF64_R_SYM(relocations[i].r_info)];
		const struct code_section *target = get_code_section(w, symbol);
		if (!target)
			continue;
		struct bpf_insn *instruction = get_new_instruction(s, index);
		bool is_call = ELF64_R_TYPE(relocations[i].r_info) == R_BPF_64_32;
		int32_t addend =
			is_call ? (instruction->imm + 1) * INSTRUCTION_BYTES : instruction->imm;
		addend = translate_offset(target, symbol->st_value + addend) -
			 translate_offset(target, symbol->st_value);
		instruction->imm = is_call ? addend / INSTRUCTION_BYTES - 1 : addend;
	}
	buffer_append(&s->relocations, relocations, count * sizeof(*relocations));
}

static void update_symbols(const struct rewriter *w)
{
	for (Elf64_Sym *symbol = w->symbols; symbol < w->symbols + w->symbol_count; symbol++) {
		const struct code_section *s = get_code_section(w, symbol);
		if (!s)
			continue;
		size_t end = translate_offset(s, symbol->st_value + symbol->st_size);
		symbol->st_value = translate_offset(s, symbol->st_value);
		symbol->st_size = end - symbol->st_value;
	}
}

// The header of .BTF.ext (Documentation/bpf/btf.rst).
struct btf_ext_header {
	uint32_t magic_and_version, size;
	struct {
		uint32_t offset, size;
	} tables[3]; // functions, lines and CO-RE relocations
};
#define CORE_TABLE_INDEX 2

// A table is a record size, and then for each section its name, its record count and its records.
// A record starts with the byte offset of an instruction.
static void update_btf_table(const struct rewriter *w, size_t table_index)
{
	const struct btf_header *btf =
		(void *)(w->object + w->headers[find_section(w, ".BTF")].sh_offset);
	const char *strings = (const char *)btf + btf->hdr_len + btf->str_off;
	struct btf_ext_header *header =
		(void *)(w->object + w->headers[find_section(w, ".BTF.ext")].sh_offset);
	uint32_t *word =
		(void *)((char *)header + header->size + header->tables[table_index].offset);
	const uint32_t *end = word + header->tables[table_index].size / sizeof(*word);

	for (size_t record_words = *word++ / sizeof(*word); word < end;) {
		const struct code_section *s = &w->sections[find_section(w, strings + *word++)];
		for (uint32_t count = *word++; count > 0; count--, word += record_words)
			*word = table_index == CORE_TABLE_INDEX
					? s->infos[*word / INSTRUCTION_BYTES].new_index *
						  INSTRUCTION_BYTES
					: (uint32_t)translate_offset(s, *word);
	}
}

// Makes `header` refer to a copy of `contents` in `appendix`, which will follow `base_offset`
// bytes.
static void move_section(Elf64_Shdr *header, const struct buffer *contents, size_t base_offset,
			 struct buffer *appendix)
{
	header->sh_offset = base_offset + appendix->size;
	header->sh_size = contents->size;
	buffer_append(appendix, contents->data, contents->size);
	appendix->failed |= contents->failed;
}

int rewrite_loops(struct buffer *object)
{
	_cleanup_(rewriter_deinit) struct rewriter w = {};
	int r = rewriter_init(&w, object->data);
	if (r < 0)
		return r;
	FOR_EACH_CODE_SECTION(s, &w) {
		mark_callbacks(&w, s);
		mark_constant_counts(s);
	}
	mark_functions_with_loop_state(&w);
	FOR_EACH_CODE_SECTION(s, &w)
		r = r ?: emit_section(&w, s);
	if (r < 0)
		return r;

	// The object ends with its section headers, so the appendix is aligned.
	_cleanup_(buffer_deinit) struct buffer appendix = {};
	FOR_EACH_CODE_SECTION(s, &w) {
		update_branches(s);
		update_relocations(&w, s);
		move_section(&w.headers[s - w.sections], &s->code, object->size, &appendix);
		if (s->relocation_header)
			move_section(s->relocation_header, &s->relocations, object->size,
				     &appendix);
	}
	update_symbols(&w);
	for (size_t i = 0; i <= CORE_TABLE_INDEX; i++)
		update_btf_table(&w, i);
	buffer_append(object, appendix.data, appendix.size);
	return appendix.failed || object->failed ? -ENOMEM : 0;
}

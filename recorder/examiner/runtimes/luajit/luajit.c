// The interpreter is assembled from vm_x64.dasc, so its code does not depend on a compiler, and the
// offsets that vary between builds can be read from its instructions.
#include "recorder/examiner/runtimes/luajit/luajit.h"

#include "bpf/abi/runtimes/luajit.h"
#include "recorder/examiner/unwind/cfi/entries.h"

#define INTERPRETER_BYTES_MAX (64 * 1024)

// The CFI of the whole interpreter: a frame of 80 bytes that has saved rbp, rbx, r15 and r14.
static const char INTERPRETER_CFI[] = "\x0e\x50\x86\x02\x83\x03\x8f\x04\x8e\x05";

// Instruction sequences, in which ANY matches every byte.
#define ANY "\xf4"
#define ANY_32 ANY ANY ANY ANY

// push rbp; push rbx; push r15; push r14; sub rsp, 40
#define PROLOGUE "\x55\x53\x41\x57\x41\x56\x48\x83\xec\x28"
// add rsp, 40; pop r14; pop r15; pop rbx; pop rbp; ret
#define EPILOGUE "\x48\x83\xc4\x28\x41\x5e\x41\x5f\x5b\x5d\xc3"

enum {
	CODE_PROLOGUE,
	CODE_EPILOGUE,
	CODE_DISPATCH,
	CODE_VM_STATE,
	CODE_TRACE_ENTRY,
	CODE_HEADER_TEST,
	CODE_POPPED,
	CODE_ENTRY_END,
	CODE_TRACE_EXIT,
	CODE_TRACE_EXIT_END,
	CODE_COUNT,
};

static const char *const patterns[CODE_COUNT] = {
	[CODE_PROLOGUE] = PROLOGUE,
	[CODE_EPILOGUE] = EPILOGUE,
	// mov r14, [rbp + glref]; add r14, GG_G2DISP
	[CODE_DISPATCH] = "\x4c\x8b\x75\x10\x49\x81\xc6" ANY_32,
	// mov dword [r14 + vmstate], ~LJ_VMST_INTERP
	[CODE_VM_STATE] = "\x41\xc7\x86" ANY_32 "\xff\xff\xff\xff",
	// mov rcx, [r14 + J.trace]; mov rax, [rcx + rax * 8]; mov rax, [rax + mcode];
	// mov rbp, SAVE_L; mov [r14 + jit_base], rdx
	[CODE_TRACE_ENTRY] =
		"\x49\x8b\x8e" ANY_32
		"\x48\x8b\x04\xc1\x48\x8b\x40\x58\x48\x8b\x6c\x24\x10\x49\x89\x96" ANY_32,
	// add rbx, 4; shr eax, 16; cmp ebp, BC_FUNCF
	[CODE_HEADER_TEST] = ("\x48\x83\xc3\x04\xc1\xe8\x10\x83\xfd" ANY),
	// In vm_return: and rbx, -8; sub rbx, rdx; neg rbx
	[CODE_POPPED] = "\x48\x83\xe3\xf8\x48\x29\xd3\x48\xf7\xdb",
	// In vm_cpcall: mov rcx, rax; mov ebx, FRAME_CP
	[CODE_ENTRY_END] = "\x48\x89\xc1\xbb\x05",
	// push r13; push r12; push r11; push r10
	[CODE_TRACE_EXIT] = "\x41\x55\x41\x54\x41\x53\x41\x52",
	// mov r12, [rcx]; mov rsp, rcx
	[CODE_TRACE_EXIT_END] = "\x4c\x8b\x21\x48\x89\xcc",
};

struct interpreter {
	struct rule_source source;
	uint64_t elf_vaddr;
	size_t size;
	uint8_t code[INTERPRETER_BYTES_MAX];
};

static bool match_code(const struct interpreter *vm, size_t offset, const char *pattern)
{
	while (*pattern && offset < vm->size &&
	       (*pattern == ANY[0] || (uint8_t)*pattern == vm->code[offset])) {
		pattern++;
		offset++;
	}
	return !*pattern;
}

// ---- Unwind rules

// Adds the rule for a frame of `word_count` words, whose second and third are rbp and rbx.
static void add_rule(struct table *t, uint64_t elf_vaddr, int word_count)
{
	struct unwind_rule rule = { RULE_CFA, REG_SP, NO_REGISTER, .cfa_off = 8 * word_count };
	rule_set_location(&rule, SAVED_RA, LOCATION_AT_CFA, -1);
	if (word_count >= 2)
		rule_set_location(&rule, SAVED_FP, LOCATION_AT_CFA, -2);
	if (word_count >= 3)
		rule_set_location(&rule, SAVED_BASE_REGISTER, LOCATION_AT_CFA, -3);
	table_add_row(t, elf_vaddr, &rule);
}

// The interpreter's own CFI ignores its prologues and its epilogue.
static void add_rows(struct rule_source *source, const struct span *span, struct table *t)
{
	// Offsets of the instructions at which the frame has 1 to 5 words.
	static const uint8_t pushes[] = { 0, 1, 2, 4, 6 }, pops[] = { 10, 9, 8, 6, 4 };
	const struct interpreter *vm = (void *)source;
	add_rule(t, vm->elf_vaddr, LUAJIT_CFRAME_BYTES / 8);
	for (size_t offset = 1; offset < vm->size; offset++) {
		bool is_prologue = match_code(vm, offset, PROLOGUE);
		if (!is_prologue && !match_code(vm, offset, EPILOGUE))
			continue;
		for (size_t i = 0; i < ARRAY_SIZE(pushes); i++) {
			size_t index = is_prologue ? i : ARRAY_SIZE(pops) - 1 - i;
			add_rule(t, vm->elf_vaddr + offset + (is_prologue ? pushes : pops)[index],
				 index + 1);
		}
		offset += strlen(is_prologue ? PROLOGUE : EPILOGUE);
		add_rule(t, vm->elf_vaddr + offset, LUAJIT_CFRAME_BYTES / 8);
	}
}

static void free_interpreter(struct rule_source *source)
{
	free(source);
}

// ---- Layout

// Leaves ret->size 0 if there is no FDE of an interpreter.
static int read_interpreter(const struct elf *elf, struct interpreter *ret)
{
	const struct elf_section *section = elf_find_section_by_name(elf, ".eh_frame");
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = section ? elf_read_section(elf, section, &bytes) : -ENOENT;
	struct cfi_section entries = { buffer_cursor(&bytes), section ? section->elf_vaddr : 0,
				       true };
	struct cie cie = {};
	struct fde fde;
	for (uint64_t next = 0; r >= 0;) {
		r = cfi_read_entry(&entries, &next, &cie, &fde);
		if (r > 0 && fde.size <= sizeof(ret->code) &&
		    fde.instructions.left >= strlen(INTERPRETER_CFI) &&
		    !memcmp(fde.instructions.pos, INTERPRETER_CFI, strlen(INTERPRETER_CFI))) {
			ret->elf_vaddr = fde.elf_vaddr;
			ret->size = fde.size;
			return elf_read_vaddr(elf, ret->elf_vaddr, ret->size, ret->code);
		}
	}
	return r == -ENOMEM ? r : 0;
}

static uint32_t read_operand(const struct interpreter *vm, size_t offset)
{
	struct cursor c = cursor_of(vm->code + offset, 4);
	return cursor_le32(&c);
}

static struct function_range make_range(const struct table *t, const struct interpreter *vm,
					size_t start, size_t end)
{
	return (struct function_range){ table_get_mapping_offset(t, vm->elf_vaddr + start),
					end - start };
}

// Returns false if an instruction sequence is missing, as in a build without GC64.
static bool fill_layout(struct table *t, const struct interpreter *vm)
{
	size_t starts[CODE_COUNT] = {}, ends[CODE_COUNT];
	for (size_t i = 0; i < CODE_COUNT; i++) {
		while (starts[i] < vm->size && !match_code(vm, starts[i], patterns[i]))
			starts[i]++;
		ends[i] = starts[i] + strlen(patterns[i]);
		if (ends[i] > vm->size)
			return false;
	}
	uint32_t dispatch = read_operand(vm, ends[CODE_DISPATCH] - 4);
	struct luajit_layout l = {
		.interpreter = make_range(t, vm, 0, vm->size),
		.entry = make_range(t, vm, starts[CODE_PROLOGUE], ends[CODE_ENTRY_END] + 8),
		.exit = make_range(t, vm, ends[CODE_POPPED], ends[CODE_EPILOGUE]),
		.trace_exit = make_range(t, vm, starts[CODE_TRACE_EXIT], ends[CODE_TRACE_EXIT_END]),
		.dispatch = dispatch,
		.vm_state = dispatch + read_operand(vm, starts[CODE_VM_STATE] + 3),
		.trace_base = dispatch + read_operand(vm, ends[CODE_TRACE_ENTRY] - 4),
		.traces = dispatch + read_operand(vm, starts[CODE_TRACE_ENTRY] + 3),
		.first_header_opcode = vm->code[ends[CODE_HEADER_TEST] - 1],
	};
	memcpy(t->layout, &l, sizeof(l));
	t->runtime = RUNTIME_LUAJIT;
	return true;
}

int luajit_describe(struct table *t)
{
	struct elf_symbol symbol;
	runtime_symbols_find(&t->exports, (const char *[]){ "luaJIT_setmode" }, 1, &symbol);
	if (!symbol.size)
		return 0;
	if (t->elf->machine != EM_X86_64) {
		table_set_unsupported(t, "LuaJIT on this CPU");
		return 0;
	}
	struct interpreter *vm = calloc(1, sizeof(*vm));
	if (!vm)
		return -ENOMEM;
	vm->source = (struct rule_source){ add_rows, free_interpreter };
	int r = table_add_source(t, &vm->source) ?: read_interpreter(t->elf, vm);
	if (r == 0 && fill_layout(t, vm))
		table_add_span(t, vm->elf_vaddr, vm->size, 0);
	else if (r == 0)
		table_set_unsupported(t, "LuaJIT 2.0, or 2.1 without GC64 or its JIT,");
	return r;
}

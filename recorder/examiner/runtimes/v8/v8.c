// V8 exports most of its object layouts as postmortem debugging metadata, in integers named
// v8dbg_*. The other offsets come from a table of versions.
#include "recorder/examiner/runtimes/v8/v8.h"

#include "bpf/abi/runtimes/v8.h"
#include "recorder/examiner/runtimes/common/symbols.h"
#include "recorder/examiner/runtimes/common/tls.h"

#define OPERAND_SCALES 3

enum {
	SYMBOL_MAJOR,
	SYMBOL_MINOR,
	SYMBOL_POINTER_BYTES,
	SYMBOL_BYTECODE_SIZES, // this and the following may be only in .symtab
	SYMBOL_BUILTINS,
	SYMBOL_BUILTINS_SIZE,
	SYMBOL_ISOLATE,
	SYMBOL_COUNT,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	"_ZN2v88internal7Version6major_E",
	"_ZN2v88internal7Version6minor_E",
	"v8dbg_TaggedSize",
	"_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE",
	"v8_Default_embedded_blob_code_",
	"v8_Default_embedded_blob_code_size_",
	"_ZN2v88internal18g_current_isolate_E",
};

struct version {
	int major, minor;
	struct v8_layout layout;
};

// clang-format off
static const struct version versions[] = {
	{ 11, 3, { .scope_flags = 12, .scope_locals = 32, .scope_module = UINT8_MAX,
		   .code_data = 16, .code_positions = 24, .code_flags = 48, .code_size = 56,
		   .bytecode_positions = 32, .position_flag_bits = 1, .isolate_exit_fp = 384 } },
	{ 12, 4, { .scope_flags = 12, .scope_locals = 32, .scope_module = 3,
		   .code_data = 8, .code_positions = 16,
		   .bytecode_positions = 24, .position_flag_bits = 1, .isolate_exit_fp = 272 } },
	{ 13, 6, { .scope_flags = 8, .scope_locals = 48, .scope_start = 32, .scope_module = 5,
		   .code_data = 8, .code_positions = 16, .maglev_translated = true,
		   .bytecode_positions = 24, .position_flag_bits = 1, .maglev_safepoints = true,
		   .isolate_exit_fp = 320 } },
	{ 14, 6, { .scope_flags = 8, .scope_locals = 48, .scope_start = 32, .scope_module = 5,
		   .code_data = 8, .code_positions = 16,
		   .bytecode_positions = 24, .position_flag_bits = 2, .maglev_safepoints = true,
		   .isolate_exit_fp = 328 } },
};
// clang-format on

#define FIELD(member, prefix) \
	{ prefix, offsetof(struct v8_layout, member), sizeof(((struct v8_layout *)0)->member) }

// Symbols are matched by prefix: a name ends with the field's type, which differs between versions.
static const struct field {
	const char *prefix;
	size_t offset, size;
} fields[] = {
	FIELD(type_shared, "type_SharedFunctionInfo__"),
	FIELD(type_scope, "type_ScopeInfo__"),
	FIELD(type_script, "type_Script__"),
	FIELD(type_debug_info, "type_DebugInfo__"),
	FIELD(function_shared, "class_JSFunction__shared__"),
	FIELD(shared_name, "class_SharedFunctionInfo__name_or_scope_info__"),
	FIELD(shared_script, "class_SharedFunctionInfo__script_"),
	FIELD(shared_flags, "class_SharedFunctionInfo__flags__"),
	FIELD(bytecode_data, "class_BytecodeArray__data__"),
	FIELD(code_flags, "class_Code__flags__"),
	FIELD(code_size, "class_Code__instruction_size__"),
	FIELD(code_header, "class_InstructionStream__instruction_start__"),
	FIELD(kind_baseline, "CodeKindBaseline"),
	FIELD(deopt_literals, "DeoptimizationDataLiteralArrayIndex"),
	FIELD(deopt_id, "DeoptimizationDataOptimizationIdIndex"),
};

static int32_t read_int32(const struct elf *elf, const struct elf_symbol *symbol)
{
	int32_t value;
	return elf_read_vaddr(elf, symbol->elf_vaddr, sizeof(value), &value) < 0 ? 0 : value;
}

struct layout_reader {
	const struct elf *elf;
	struct v8_layout layout;
};

static void read_field(struct layout_reader *r, const char *name, const struct elf_symbol *symbol)
{
	if (strncmp(name, "v8dbg_", 6) != 0)
		return;
	for (const struct field *f = fields; f < fields + ARRAY_SIZE(fields); f++) {
		if (strncmp(name + 6, f->prefix, strlen(f->prefix)) != 0)
			continue;
		int32_t value = read_int32(r->elf, symbol);
		memcpy((uint8_t *)&r->layout + f->offset, &value, f->size);
	}
}

static bool is_complete(const struct v8_layout *layout)
{
	for (const struct field *f = fields; f < fields + ARRAY_SIZE(fields); f++)
		if (memcmp((const uint8_t *)layout + f->offset, &(uint32_t){ 0 }, f->size) == 0)
			return false;
	return true;
}

// Without the bytecode sizes, baseline frames have no line numbers.
static void read_bytecode_sizes(const struct elf *elf, const struct elf_symbol *table, uint8_t *ret)
{
	uint8_t sizes[OPERAND_SCALES * V8_BYTECODES_MAX];
	if (table->size > sizeof(sizes) ||
	    elf_read_vaddr(elf, table->elf_vaddr, table->size, sizes) < 0)
		return;
	size_t count = table->size / OPERAND_SCALES;
	for (size_t i = 0; i < count; i++)
		ret[i] = sizes[i] | (uint8_t)(sizes[count + i] - sizes[i]) << 4;
}

// Without the isolate, a stack that fails in native code has no JavaScript frames.
static void find_isolate(const struct table *t, const struct elf_symbol *exported,
			 const struct elf_symbol *local, struct v8_layout *layout)
{
	struct tls_variable variable;
	uint64_t addend = exported->size ? 0 : local->elf_vaddr;
	int r = exported->size ? tls_find(t, exported, &variable) : tls_find_block(t, &variable);
	if (r < 0 || local->type != STT_TLS || addend > UINT16_MAX) {
		layout->isolate_exit_fp = 0;
		return;
	}
	layout->isolate_offset = variable.offset;
	layout->isolate_addend = addend;
	layout->isolate_model = variable.model;
	layout->isolate_musl = variable.musl;
}

static void noop_add_rows(struct rule_source *source, const struct span *span, struct table *t)
{
}

static void noop_free(struct rule_source *source)
{
}

// BPF identifies builtins as code without unwind rules. This span prevents stack-depth analysis
// from deriving rules for them, as it would if they have symbols: builtins move return addresses in
// ways that no rule describes.
static int exclude_builtins_from_analysis(struct table *t, const struct elf_symbol *symbols)
{
	static struct rule_source source = { noop_add_rows, noop_free };
	int r = table_add_source(t, &source);
	if (r >= 0 && symbols[SYMBOL_BUILTINS_SIZE].elf_vaddr)
		table_add_span(t, symbols[SYMBOL_BUILTINS].elf_vaddr,
			       (uint32_t)read_int32(t->elf, &symbols[SYMBOL_BUILTINS_SIZE]), 0);
	return r;
}

static const struct version *find_version(int major, int minor)
{
	for (size_t i = 0; i < ARRAY_SIZE(versions); i++)
		if (versions[i].major == major && versions[i].minor == minor)
			return &versions[i];
	return NULL;
}

static int fill_layout(struct table *t, struct elf_symbol *symbols, const struct version *version)
{
	struct layout_reader layout_reader = { t->elf, version->layout };
	vec_foreach(s, &t->exports.defined)
		read_field(&layout_reader, runtime_symbol_get_name(&t->exports, s), &s->symbol);
	if (read_int32(t->elf, &symbols[SYMBOL_POINTER_BYTES]) != 8 ||
	    !is_complete(&layout_reader.layout)) {
		table_set_unsupported(t, "V8 %d.%d with a nonstandard object layout",
				      version->major, version->minor);
		return 0;
	}

	size_t first = SYMBOL_BYTECODE_SIZES;
	const struct elf_symbol exported_isolate = symbols[SYMBOL_ISOLATE];
	int r = runtime_local_symbols_find(t->elf, symbol_names + first, SYMBOL_COUNT - first,
					   symbols + first);
	if (r < 0)
		return r;
	read_bytecode_sizes(t->elf, &symbols[SYMBOL_BYTECODE_SIZES],
			    layout_reader.layout.bytecode_sizes);
	find_isolate(t, &exported_isolate, &symbols[SYMBOL_ISOLATE], &layout_reader.layout);
	memcpy(t->layout, &layout_reader.layout, sizeof(layout_reader.layout));
	t->runtime = RUNTIME_V8;
	return exclude_builtins_from_analysis(t, symbols);
}

int v8_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	if (!symbols[SYMBOL_MAJOR].size)
		return 0;

	int major = read_int32(t->elf, &symbols[SYMBOL_MAJOR]);
	int minor = read_int32(t->elf, &symbols[SYMBOL_MINOR]);
	const struct version *version = find_version(major, minor);
	if (version)
		return fill_layout(t, symbols, version);
	table_set_unsupported(t, "V8 %d.%d", major, minor);
	return 0;
}

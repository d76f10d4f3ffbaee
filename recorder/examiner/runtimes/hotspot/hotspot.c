#include "recorder/examiner/runtimes/hotspot/hotspot.h"

#include <limits.h>

#include "bpf/abi/runtimes/hotspot.h"
#include "common/binary/elf/relocations.h"
#include "recorder/examiner/runtimes/common/symbols.h"

// Member offsets and sizes of VMStructEntry and VMTypeEntry
// (src/hotspot/share/runtime/vmStructs.hpp). Each entry starts with a pointer to the type name.
enum {
	FIELD_ENTRY_NAME = 8,
	FIELD_ENTRY_OFFSET = 32,
	FIELD_ENTRY_ADDRESS = 40,
	FIELD_ENTRY_BYTES = 48,
	TYPE_ENTRY_SIZE = 32,
	TYPE_ENTRY_BYTES = 40,
};

#define ENTRIES_MAX 4096
#define NAME_BYTES 32

static const struct vmstruct_field {
	enum hotspot_vmstruct_field id;
	uint32_t first_version, last_version;
	const char *type, *field;
} vmstruct_fields[] = {
#define COMMON(id, type, field) { id, 0, UINT32_MAX, type, field },
#define VERSIONED(...) { __VA_ARGS__ },
	HOTSPOT_COMMON_FIELDS(COMMON) HOTSPOT_VERSIONED_FIELDS(VERSIONED)
};

// A variable has one row for each name that it has had.
static const struct variable_symbol {
	enum hotspot_variable id;
	uint32_t offset; // in the symbol
	const char *name;
} variable_symbols[] = {
	{ HS_DEBUG_NON_SAFEPOINTS, 0, "DebugNonSafepoints" },
	{ HS_STUB_LIST, 0, "_ZN12StubCodeDesc5_listE" },
	{ HS_COMPRESSED_OOPS, 0, "UseCompressedOops" },
	{ HS_OOP_BASE, 0, "_ZN8Universe11_narrow_oopE" },
	{ HS_OOP_SHIFT, 8, "_ZN8Universe11_narrow_oopE" },
	{ HS_OOP_BASE, 0, "_ZN14CompressedOops11_narrow_oopE" },
	{ HS_OOP_SHIFT, 8, "_ZN14CompressedOops11_narrow_oopE" },
	{ HS_OOP_BASE, 0, "_ZN14CompressedOops5_baseE" },
	{ HS_OOP_SHIFT, 0, "_ZN14CompressedOops6_shiftE" },
	{ HS_COMPRESSED_CLASSES, 0, "UseCompressedClassPointers" },
	{ HS_COMPACT_HEADERS, 0, "UseCompactObjectHeaders" },
	{ HS_USES_ZGC, 0, "UseZGC" },
	{ HS_Z_BAD_MASK, 0, "ZPointerLoadBadMask" },
	{ HS_X_BAD_MASK, 0, "XAddressBadMask" },
	{ HS_RETURN_BARRIER, 0, "_ZN12StubRoutines19_cont_returnBarrierE" },
	{ HS_ENTRY_RETURN, 0, "_ZN17ContinuationEntry10_return_pcE" },
	{ HS_THREAD_NAME, 0, "_ZN16java_lang_Thread12_name_offsetE" },
	{ HS_THREAD_ADDRESS, 0, "_ZN16java_lang_Thread13_eetop_offsetE" },
	{ HS_STRING_VALUE, 0, "_ZN16java_lang_String12value_offsetE" },
	{ HS_STRING_VALUE, 0, "_ZN16java_lang_String13_value_offsetE" },
	{ HS_STRING_CODER, 0, "_ZN16java_lang_String12coder_offsetE" },
	{ HS_STRING_CODER, 0, "_ZN16java_lang_String13_coder_offsetE" },
	{ HS_CONTINUATION_TAIL, 0, "_ZN28jdk_internal_vm_Continuation12_tail_offsetE" },
	{ HS_CHUNK_PARENT, 0, "_ZN26jdk_internal_vm_StackChunk14_parent_offsetE" },
	{ HS_CHUNK_SP, 0, "_ZN26jdk_internal_vm_StackChunk10_sp_offsetE" },
	{ HS_CHUNK_BOTTOM, 0, "_ZN26jdk_internal_vm_StackChunk14_bottom_offsetE" },
	{ HS_CHUNK_SIZE, 0, "_ZN26jdk_internal_vm_StackChunk12_size_offsetE" },
	{ HS_CHUNK_ARGUMENTS, 0, "_ZN26jdk_internal_vm_StackChunk15_argsize_offsetE" },
	{ HS_CHUNK_STACK, 0, "_ZN23InstanceStackChunkKlass16_offset_of_stackE" },
};

struct vmstructs_scan {
	const struct elf *elf;
	struct elf_relocations relocations;
	uint64_t entries[ARRAY_SIZE(vmstruct_fields)]; // ELF address of each entry, or 0
	uint64_t tables[2]; // ELF addresses of the field table and the type table
	struct elf_symbol variables[ARRAY_SIZE(variable_symbols)];
	uint32_t version; // 0: not initialized in the file, as before JDK 11
};

static uint64_t get_word(struct cursor bytes, size_t offset)
{
	bytes = cursor_at(bytes, offset);
	return cursor_le64(&bytes);
}

// Sets `ret` to "?", which matches no field, if the name is unreadable or exceeds NAME_BYTES.
static void name_read(const struct elf *elf, uint64_t elf_vaddr, char ret[NAME_BYTES])
{
	if (elf_read_vaddr(elf, elf_vaddr, NAME_BYTES, ret) < 0 || !memchr(ret, 0, NAME_BYTES))
		strcpy(ret, "?");
}

static void scan_entry(struct vmstructs_scan *scan, struct cursor entry, uint64_t elf_vaddr)
{
	char type[NAME_BYTES], field[NAME_BYTES] = "";
	name_read(scan->elf, get_word(entry, 0), type);
	if (entry.left == FIELD_ENTRY_BYTES)
		name_read(scan->elf, get_word(entry, FIELD_ENTRY_NAME), field);

	for (size_t i = 0; i < ARRAY_SIZE(vmstruct_fields); i++)
		if (streq(type, vmstruct_fields[i].type) && streq(field, vmstruct_fields[i].field))
			scan->entries[i] = elf_vaddr;
	uint32_t version;
	if (streq(type, "Abstract_VM_Version") && streq(field, "_vm_major_version") &&
	    elf_read_vaddr(scan->elf, get_word(entry, FIELD_ENTRY_ADDRESS), sizeof(version),
			   &version) >= 0)
		scan->version = le32toh(version);
}

// Reads `size` bytes at `elf_vaddr`, or fewer at the end of the segment, and applies relocations.
static int read_relocated(const struct vmstructs_scan *scan, uint64_t elf_vaddr, uint64_t size,
			  struct buffer *out)
{
	const struct elf_segment *load = elf_find_load_segment(scan->elf, elf_vaddr);
	if (!load)
		return -EBADMSG;
	uint64_t skipped = elf_vaddr - load->elf_vaddr;
	int r = elf_read(scan->elf, load->file_off + skipped, MIN(size, load->file_size - skipped),
			 out);
	if (r >= 0)
		elf_relocations_apply(&scan->relocations, elf_vaddr, out->data, out->size);
	return r;
}

static int scan_table(struct vmstructs_scan *scan, const struct elf_symbol *pointer,
		      size_t entry_bytes)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	int r = read_relocated(scan, pointer->elf_vaddr, sizeof(uint64_t), &bytes);
	uint64_t elf_vaddr = get_word(buffer_cursor(&bytes), 0);
	scan->tables[entry_bytes == TYPE_ENTRY_BYTES] = elf_vaddr;
	r = r ?: read_relocated(scan, elf_vaddr, ENTRIES_MAX * entry_bytes, &bytes);
	if (r < 0)
		return r;
	for (struct cursor c = buffer_cursor(&bytes); get_word(c, 0) && c.left >= entry_bytes;
	     elf_vaddr += entry_bytes)
		scan_entry(scan, cursor_split(&c, entry_bytes), elf_vaddr);
	return 0;
}

static uint64_t get_value_offset(const struct vmstruct_field *field)
{
	if (!field->field[0])
		return TYPE_ENTRY_SIZE;
	return field->id < HS_FIRST_OFFSET ? FIELD_ENTRY_ADDRESS : FIELD_ENTRY_OFFSET;
}

// Returns the first field that this version requires and the tables lack, or NULL.
static const struct vmstruct_field *
layout_fill(const struct table *t, const struct vmstructs_scan *scan, struct hotspot_layout *ret)
{
	const struct code_range *code = &t->identity.code[0];
	*ret = (struct hotspot_layout){ scan->version, code->file_off + code->size };
	for (size_t i = 0; i < ARRAY_SIZE(ret->tables); i++)
		ret->tables[i] = table_get_mapping_offset(t, scan->tables[i]);
	for (size_t i = 0; i < ARRAY_SIZE(variable_symbols); i++)
		if (scan->variables[i].elf_vaddr)
			ret->symbol_offsets[variable_symbols[i].id] = table_get_mapping_offset(
				t, scan->variables[i].elf_vaddr + variable_symbols[i].offset);
	for (size_t i = 0; i < ARRAY_SIZE(vmstruct_fields); i++) {
		if (scan->version < vmstruct_fields[i].first_version ||
		    scan->version > vmstruct_fields[i].last_version)
			continue;
		if (!scan->entries[i])
			return &vmstruct_fields[i];
		bool is_type = !vmstruct_fields[i].field[0];
		uint64_t offset = scan->entries[i] + get_value_offset(&vmstruct_fields[i]) -
				  scan->tables[is_type];
		ret->value_indexes[vmstruct_fields[i].id] = 2 * (offset / 8) + is_type;
	}
	return NULL;
}

static void apply_scan(struct table *t, const struct vmstructs_scan *scan)
{
	struct hotspot_layout layout;
	_Static_assert(sizeof(layout) <= sizeof(t->layout), "the layout fits");
	const struct vmstruct_field *missing = layout_fill(t, scan, &layout);
	uint32_t version = scan->version;
	if (!version) {
		table_set_unsupported(t, "HotSpot of an unknown version");
	} else if (version != 11 && version != 17 && version != 21 && version != 25 &&
		   version != 26) {
		table_set_unsupported(t, "HotSpot %u", version);
	} else if (missing) {
		table_set_unsupported(t, "HotSpot %u without %s::%s", version, missing->type,
				      missing->field);
	} else {
		t->runtime = RUNTIME_JVM;
		memcpy(t->layout, &layout, sizeof(layout));
	}
}

int hotspot_describe(struct table *t)
{
	static const char *const names[] = { "gHotSpotVMStructs", "gHotSpotVMTypes" };
	struct elf_symbol tables[ARRAY_SIZE(names)];
	runtime_symbols_find(&t->exports, names, ARRAY_SIZE(names), tables);
	if (!tables[0].elf_vaddr || !tables[1].elf_vaddr)
		return 0;

	struct vmstructs_scan scan = { .elf = t->elf };
	const char *variables[ARRAY_SIZE(variable_symbols)];
	for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
		variables[i] = variable_symbols[i].name;
	int r = runtime_local_symbols_find(t->elf, variables, ARRAY_SIZE(variables), scan.variables)
		?: elf_relocations_init(&scan.relocations, t->elf)
		?: scan_table(&scan, &tables[0], FIELD_ENTRY_BYTES)
		?: scan_table(&scan, &tables[1], TYPE_ENTRY_BYTES);
	elf_relocations_deinit(&scan.relocations);
	if (r != -ENOMEM)
		apply_scan(t, &scan);
	return r;
}

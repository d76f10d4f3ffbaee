// Detects the .NET runtime, in libcoreclr.so or in the host of a single-file app.
#include "recorder/examiner/runtimes/dotnet/dotnet.h"

#include "bpf/abi/runtimes/dotnet.h"
#include "recorder/examiner/runtimes/common/symbols.h"
#include "recorder/examiner/runtimes/common/tls.h"
#include "recorder/examiner/runtimes/dotnet/precompiled.h"

#define VERSION_PREFIX "@(#)Version "
#define DESCRIPTOR_PREFIX "{\"version\":0,\"baseline\":"
#define FIRST_VERSION 8
#define SECTION_MAX (8 * MIB)
#define TLS_WORDS_MAX 256U

// Indexed by version - FIRST_VERSION. In .NET 8, Module has no pointer to its image, so the chain
// is Module, PEAssembly, PEImage, PEImageLayout.
static const struct dotnet_layout LAYOUTS[] = {
	{ .dynamic_name_offset = 24,
	  .thread_frame_offset = 16,
	  .call_site_offset = 32,
	  .image_chain = { 272, 8, 120, 8 } },
	{ .dynamic_name_offset = 32,
	  .thread_frame_offset = 8,
	  .call_site_offset = 24,
	  .image_chain = { 288 } },
	{ .dynamic_name_offset = 32,
	  .thread_frame_offset = 8,
	  .call_site_offset = 24,
	  .image_chain = { 224 } },
};

static const struct expected_offset {
	const char *type, *field;
	uint32_t value;
} EXPECTED_OFFSETS[] = {
	{ "RangeSection", "Flags", DOTNET_RANGE_FLAGS_OFFSET },
	{ "RangeSection", "HeapList", DOTNET_RANGE_HEAP_OFFSET },
	{ "CodeHeapListNode", "MapBase", DOTNET_HEAP_BASE_OFFSET },
	{ "CodeHeapListNode", "HeaderMap", DOTNET_HEAP_BASE_OFFSET + 8 },
	{ "RealCodeHeader", "MethodDesc", DOTNET_HEADER_METHOD_OFFSET },
	{ "RealCodeHeader", "UnwindInfos", DOTNET_HEADER_FUNCTIONS_OFFSET },
	{ "MethodDescChunk", "!", DOTNET_CHUNK_BYTES },
	{ "MethodTable", "Module", DOTNET_TYPE_MODULE_OFFSET },
};

// Returns the remainder of the string in `section` that starts with `prefix`, or "". The result
// points into `bytes`.
static const char *find_string_after(const struct elf *elf, const char *section, const char *prefix,
				     struct buffer *bytes)
{
	const struct elf_section *s = elf_find_section_by_name(elf, section);
	if (!s || !s->size || elf_read(elf, s->file_off, MIN(s->size, SECTION_MAX), bytes) < 0)
		return "";
	const uint8_t *found = memmem(bytes->data, bytes->size, prefix, strlen(prefix));
	struct cursor c = cursor_at(buffer_cursor(bytes),
				    found ? found - bytes->data + strlen(prefix) : SIZE_MAX);
	return cursor_string(&c);
}

// From .NET 9 on, most builds have a contract descriptor that lists some field offsets as JSON
// without whitespace: "TYPE":{"FIELD":OFFSET,...}
static uint32_t get_descriptor_offset(const char *json, const char *type, const char *field,
				      uint32_t default_value)
{
	char key[64];
	snprintf(key, sizeof(key), "\"%s\":{", type);
	const char *fields = strstr(json, key);
	snprintf(key, sizeof(key), "\"%s\":", field);
	const char *found = fields ? strstr(fields, key) : NULL;
	return found && found < strchrnul(fields, '}') ? strtoul(found + strlen(key), NULL, 10)
						       : default_value;
}

static void layout_fill(struct table *t, unsigned version, uint64_t dac_table_vaddr)
{
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	const char *json = find_string_after(t->elf, ".rodata", DESCRIPTOR_PREFIX, &bytes);
	for (const struct expected_offset *expected = EXPECTED_OFFSETS;
	     expected < EXPECTED_OFFSETS + ARRAY_SIZE(EXPECTED_OFFSETS); expected++)
		if (get_descriptor_offset(json, expected->type, expected->field, expected->value) !=
		    expected->value) {
			table_set_unsupported(t, ".NET %u with another %s", version,
					      expected->type);
			return;
		}

	struct dotnet_layout layout = LAYOUTS[version - FIRST_VERSION];
	layout.image_chain[0] =
		get_descriptor_offset(json, "Module", "Base", layout.image_chain[0]);
	layout.dynamic_name_offset = get_descriptor_offset(json, "DynamicMethodDesc", "MethodName",
							   layout.dynamic_name_offset);
	layout.thread_frame_offset =
		get_descriptor_offset(json, "Thread", "Frame", layout.thread_frame_offset);
	layout.call_site_offset = get_descriptor_offset(json, "InlinedCallFrame", "CallSiteSP",
							layout.call_site_offset);
	const struct elf_segment *tls = elf_find_segment_by_type(t->elf, PT_TLS);
	if (tls_find_block(t, &layout.tls_block) >= 0)
		layout.tls_word_count = MIN(tls->memory_size / 8, (uint64_t)TLS_WORDS_MAX);
	layout.code_end = t->identity.code[0].file_off + t->identity.code[0].size;
	layout.dac_table = table_get_mapping_offset(t, dac_table_vaddr);
	memcpy(t->layout, &layout, sizeof(layout));
	t->runtime = RUNTIME_DOTNET;
}

static int detect_runtime(struct table *t)
{
	static const char *const names[] = { "g_dacTable" };
	struct elf_symbol dac_table;
	runtime_symbols_find(&t->exports, names, 1, &dac_table);
	if (!dac_table.elf_vaddr)
		return 0;

	_cleanup_(buffer_deinit) struct buffer bytes = {};
	unsigned version =
		strtoul(find_string_after(t->elf, ".data", VERSION_PREFIX, &bytes), NULL, 10);
	if (!version)
		table_set_unsupported(t, ".NET of an unknown version");
	else if (version - FIRST_VERSION >= ARRAY_SIZE(LAYOUTS))
		table_set_unsupported(t, ".NET %u", version);
	else if (t->elf->machine != EM_X86_64)
		table_set_unsupported(t, ".NET %u on this CPU", version);
	else
		layout_fill(t, version, dac_table.elf_vaddr);
	return 0;
}

int dotnet_describe(struct table *t)
{
	return detect_runtime(t) ?: precompiled_add_rules(t);
}

// Writes the method names of a bundle (format/runtimes/dotnet.h). No other part of an assembly is
// copied to the bundle.
#include "format/runtimes/dotnet.h"
#include "recorder/examiner/runtimes/dotnet/dotnet.h"
#include "recorder/examiner/runtimes/dotnet/metadata.h"
#include "recorder/examiner/runtimes/dotnet/precompiled.h"

#define IDENTIFIER_MAX 1024 // bytes; the C# compiler's limit
#define STUB_NAME_INDEX 1

struct name_table {
	struct buffer code_ranges, method_ranges, names, text;
};

// The names of one assembly are stored in this order: each type's namespace, the types, the
// methods. A name's index is its `*_base` plus its metadata row.
struct assembly {
	struct metadata metadata;
	precompiled_vec functions;
	uint32_t *text_offsets; // indexed by #Strings offset; 0 until the string is copied
	uint32_t namespace_base, type_base, method_base;
};

static void name_table_deinit(struct name_table *table)
{
	buffer_deinit(&table->code_ranges);
	buffer_deinit(&table->method_ranges);
	buffer_deinit(&table->names);
	buffer_deinit(&table->text);
}

static void assembly_deinit(struct assembly *assembly)
{
	metadata_deinit(&assembly->metadata);
	vec_deinit(&assembly->functions);
	free(assembly->text_offsets);
}

static void pair_append(struct buffer *out, uint32_t first, uint32_t second)
{
	buffer_le(out, (uint64_t)second << 32 | first, 8);
}

static void add_name(struct name_table *table, struct assembly *assembly, uint32_t parent,
		     uint32_t string_offset)
{
	const struct buffer *strings = &assembly->metadata.strings;
	if (string_offset >= strings->size) {
		pair_append(&table->names, parent, 0);
		return;
	}
	if (!assembly->text_offsets[string_offset]) {
		const char *text = (const char *)strings->data + string_offset;
		size_t size = strnlen(text, MIN(strings->size - string_offset, IDENTIFIER_MAX + 1));
		assembly->text_offsets[string_offset] = table->text.size;
		buffer_append(&table->text, text, MIN(size, IDENTIFIER_MAX));
		if (size > IDENTIFIER_MAX)
			buffer_printf(&table->text, "…");
		buffer_le(&table->text, 0, 1);
	}
	pair_append(&table->names, parent, assembly->text_offsets[string_offset]);
}

static void add_types(struct name_table *table, struct assembly *assembly)
{
	const struct metadata *m = &assembly->metadata;
	uint32_t count = m->rows[TYPE_DEF];
	for (uint32_t type = 1; type <= count; type++)
		add_name(table, assembly, 0, metadata_get_cell(m, TYPE_DEF, type, TYPE_NAMESPACE));

	uint32_t nested = 1; // NESTED_CLASS is sorted by the inner type
	for (uint32_t type = 1; type <= count; type++) {
		uint32_t parent = assembly->namespace_base + type;
		if (metadata_get_cell(m, NESTED_CLASS, nested, NESTED_INNER) == type) {
			uint32_t row = metadata_get_cell(m, NESTED_CLASS, nested++, NESTED_OUTER);
			parent = row - 1 < count ? assembly->type_base + row : 0;
		}
		add_name(table, assembly, parent, metadata_get_cell(m, TYPE_DEF, type, TYPE_NAME));
	}
}

static void add_methods(struct name_table *table, struct assembly *assembly, uint32_t file_off)
{
	const struct metadata *m = &assembly->metadata;
	uint32_t type = 0, method = 1;
	for (; method <= m->rows[METHOD_DEF]; method++) {
		while (type < m->rows[TYPE_DEF] &&
		       metadata_get_cell(m, TYPE_DEF, type + 1, TYPE_FIRST_METHOD) <= method)
			type++;
		add_name(table, assembly, type ? assembly->type_base + type : 0,
			 metadata_get_cell(m, METHOD_DEF, method, METHOD_NAME));
		pair_append(&table->method_ranges, DOTNET_METHODS + file_off + method,
			    assembly->method_base + method);
	}
	pair_append(&table->method_ranges, DOTNET_METHODS + file_off + method, 0);
}

static void add_code(struct name_table *table, const struct assembly *assembly, uint32_t file_off)
{
	pair_append(&table->code_ranges, file_off, assembly->functions.count ? STUB_NAME_INDEX : 0);
	vec_foreach(f, &assembly->functions) {
		bool is_known = f->method - 1 < assembly->metadata.rows[METHOD_DEF];
		pair_append(&table->code_ranges, f->file_off,
			    is_known ? assembly->method_base + f->method : 0);
		if (precompiled_precedes_stubs(&assembly->functions, f))
			pair_append(&table->code_ranges, f->file_off + f->size, STUB_NAME_INDEX);
	}
}

static int add_assembly(struct name_table *table, const struct image *image)
{
	_cleanup_(assembly_deinit) struct assembly assembly = {};
	int r = metadata_read(image, &assembly.metadata)
			?: precompiled_read(image, &assembly.functions);
	if (r == 0 &&
	    !(assembly.text_offsets = calloc(assembly.metadata.strings.size + 1, sizeof(uint32_t))))
		r = -ENOMEM;
	if (r == 0) {
		assembly.namespace_base = table->names.size / 8 - 1;
		assembly.type_base = assembly.namespace_base + assembly.metadata.rows[TYPE_DEF];
		assembly.method_base = assembly.type_base + assembly.metadata.rows[TYPE_DEF];
		add_types(table, &assembly);
		add_methods(table, &assembly, image->file_off);
	}
	add_code(table, &assembly, image->file_off);
	return r == -EBADMSG ? 0 : r;
}

static int add_section(struct elf_writer *w, const struct name_table *table)
{
	_cleanup_(buffer_deinit) struct buffer contents = {};
	const struct buffer *parts[] = { &table->code_ranges, &table->method_ranges, &table->names,
					 &table->text };
	pair_append(&contents, (table->code_ranges.size + table->method_ranges.size) / 8,
		    table->names.size / 8);
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		buffer_append(&contents, parts[i]->data, parts[i]->size);
		contents.failed |= parts[i]->failed;
	}
	struct elf_section header = { DOTNET_NAMES_SECTION, SHT_PROGBITS,
				      .elf_vaddr = images_get_base_vaddr(w->header_template),
				      .alignment = 8 };
	int r = elf_writer_add_bytes(w, header, &contents);
	return MIN(r, 0);
}

int dotnet_add_to_bundle(const struct elf *elf, struct elf_writer *w)
{
	_cleanup_vec_ image_vec images = {};
	_cleanup_(name_table_deinit) struct name_table table = {};
	int r = images_find(elf, &images);
	if (r < 0 || !images.count)
		return r;

	buffer_append(&table.text, "\0" DOTNET_STUB_NAME, 1 + sizeof(DOTNET_STUB_NAME));
	pair_append(&table.names, 0, 0);
	pair_append(&table.names, 0, 1);
	vec_foreach(image, &images)
		r = r ?: add_assembly(&table, image);
	return r ?: add_section(w, &table);
}

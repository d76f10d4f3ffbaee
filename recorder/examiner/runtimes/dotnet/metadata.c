#include "recorder/examiner/runtimes/dotnet/metadata.h"

#define SIGNATURE 0x424a5342
#define ROOT_BYTES 1024
#define HAS_EXTRA_WORD 0x40 // in HeapSizes

// The tables that other tables refer to. The values from 59 on are pseudo-tables that represent
// constants and heaps.
enum {
	MODULE = 0x00,
	TYPE_REF = 0x01,
	FIELD = 0x04,
	METHOD_POINTER = 0x05,
	PARAM = 0x08,
	INTERFACE_IMPL = 0x09,
	MEMBER_REF = 0x0a,
	DECL_SECURITY = 0x0e,
	STAND_ALONE_SIG = 0x11,
	EVENT = 0x14,
	PROPERTY = 0x17,
	MODULE_REF = 0x1a,
	TYPE_SPEC = 0x1b,
	ASSEMBLY = 0x20,
	ASSEMBLY_REF = 0x23,
	FILE_TABLE = 0x26,
	EXPORTED_TYPE = 0x27,
	RESOURCE = 0x28,
	GENERIC_PARAM = 0x2a,
	METHOD_SPEC = 0x2b,
	CONSTRAINT = 0x2c,
	TABLE_COUNT_MAX = 56,
	CONSTANT_16 = 59,
	CONSTANT_32,
	STRINGS,
	GUIDS,
	BLOBS,
};

// A column is described by the set of tables that it can refer to and the number of tag bits that
// select one. A cell has 2 bytes if that suffices for every row of those tables, and otherwise 4.
#define T(table) (UINT64_C(1) << (table))
#define TAG(bits) ((uint64_t)(bits) << TABLE_COUNT_MAX)
#define U16 T(CONSTANT_16)
#define U32 T(CONSTANT_32)
#define TEXT T(STRINGS)
#define BLOB T(BLOBS)
#define ANY_TYPE (TAG(2) | T(TYPE_DEF) | T(TYPE_REF) | T(TYPE_SPEC))
#define ANY_METHOD (T(METHOD_DEF) | T(MEMBER_REF))
#define IMPLEMENTATION (TAG(2) | T(FILE_TABLE) | T(ASSEMBLY_REF) | T(EXPORTED_TYPE))
#define ATTRIBUTE_OWNER                                                                       \
	(TAG(5) | ANY_METHOD | T(FIELD) | T(TYPE_REF) | T(TYPE_DEF) | T(PARAM) |              \
	 T(INTERFACE_IMPL) | T(MODULE) | T(DECL_SECURITY) | T(PROPERTY) | T(EVENT) |          \
	 T(STAND_ALONE_SIG) | T(MODULE_REF) | T(TYPE_SPEC) | T(ASSEMBLY) | T(ASSEMBLY_REF) |  \
	 T(FILE_TABLE) | T(EXPORTED_TYPE) | T(RESOURCE) | T(GENERIC_PARAM) | T(METHOD_SPEC) | \
	 T(CONSTRAINT))

// Tables are contiguous, so locating the last requires the sizes of all the others.
static const uint64_t COLUMNS[METADATA_TABLES][METADATA_COLUMNS_MAX] = {
	[MODULE] = { U16, TEXT, T(GUIDS), T(GUIDS), T(GUIDS) },
	[TYPE_REF] = { TAG(2) | T(MODULE) | T(MODULE_REF) | T(ASSEMBLY_REF) | T(TYPE_REF), TEXT,
		       TEXT },
	[TYPE_DEF] = { U32, TEXT, TEXT, ANY_TYPE, T(FIELD), T(METHOD_DEF) },
	[0x03] = { T(FIELD) },
	[FIELD] = { U16, TEXT, BLOB },
	[METHOD_POINTER] = { T(METHOD_DEF) },
	[METHOD_DEF] = { U32, U16, U16, TEXT, BLOB, T(PARAM) },
	[0x07] = { T(PARAM) },
	[PARAM] = { U16, U16, TEXT },
	[INTERFACE_IMPL] = { T(TYPE_DEF), ANY_TYPE },
	[MEMBER_REF] = { TAG(3) | T(TYPE_DEF) | T(TYPE_REF) | T(MODULE_REF) | T(METHOD_DEF) |
				 T(TYPE_SPEC),
			 TEXT, BLOB },
	[0x0b] = { U16, TAG(2) | T(FIELD) | T(PARAM) | T(PROPERTY), BLOB },
	[0x0c] = { ATTRIBUTE_OWNER, TAG(3) | ANY_METHOD, BLOB },
	[0x0d] = { TAG(1) | T(FIELD) | T(PARAM), BLOB },
	[DECL_SECURITY] = { U16, TAG(2) | T(TYPE_DEF) | T(METHOD_DEF) | T(ASSEMBLY), BLOB },
	[0x0f] = { U16, U32, T(TYPE_DEF) },
	[0x10] = { U32, T(FIELD) },
	[STAND_ALONE_SIG] = { BLOB },
	[0x12] = { T(TYPE_DEF), T(EVENT) },
	[0x13] = { T(EVENT) },
	[EVENT] = { U16, TEXT, ANY_TYPE },
	[0x15] = { T(TYPE_DEF), T(PROPERTY) },
	[0x16] = { T(PROPERTY) },
	[PROPERTY] = { U16, TEXT, BLOB },
	[0x18] = { U16, T(METHOD_DEF), TAG(1) | T(EVENT) | T(PROPERTY) },
	[0x19] = { T(TYPE_DEF), TAG(1) | ANY_METHOD, TAG(1) | ANY_METHOD },
	[MODULE_REF] = { TEXT },
	[TYPE_SPEC] = { BLOB },
	[0x1c] = { U16, TAG(1) | T(FIELD) | T(METHOD_DEF), TEXT, T(MODULE_REF) },
	[0x1d] = { U32, T(FIELD) },
	[0x1e] = { U32, U32 },
	[0x1f] = { U32 },
	[ASSEMBLY] = { U32, U16, U16, U16, U16, U32, BLOB, TEXT, TEXT },
	[0x21] = { U32 },
	[0x22] = { U32, U32, U32 },
	[ASSEMBLY_REF] = { U16, U16, U16, U16, U32, BLOB, TEXT, TEXT, BLOB },
	[0x24] = { U32, T(ASSEMBLY_REF) },
	[0x25] = { U32, U32, U32, T(ASSEMBLY_REF) },
	[FILE_TABLE] = { U32, TEXT, BLOB },
	[EXPORTED_TYPE] = { U32, U32, TEXT, TEXT, IMPLEMENTATION },
	[RESOURCE] = { U32, U32, TEXT, IMPLEMENTATION },
	[NESTED_CLASS] = { T(TYPE_DEF), T(TYPE_DEF) },
};

void metadata_deinit(struct metadata *m)
{
	buffer_deinit(&m->tables);
	buffer_deinit(&m->strings);
}

static unsigned get_column_size(const struct metadata *m, uint64_t column)
{
	unsigned tag_bits = column >> TABLE_COUNT_MAX & 7;
	for (uint64_t remaining = column & ~TAG(7); remaining; remaining &= remaining - 1)
		if (m->rows[__builtin_ctzll(remaining)] >> (16 - tag_bits))
			return 4;
	return column ? 2 : 0;
}

static int find_tables(struct metadata *m)
{
	struct cursor c = cursor_at(buffer_cursor(&m->tables), 6);
	uint8_t heap_sizes = cursor_le16(&c);
	uint64_t present = cursor_le64(&c);
	cursor_take(&c, 8); // the mask of sorted tables
	for (unsigned table = 0; table < TABLE_COUNT_MAX; table++)
		m->rows[table] = present & T(table) ? cursor_le32(&c) : 0;
	cursor_take(&c, heap_sizes & HAS_EXTRA_WORD ? 4 : 0);
	m->rows[CONSTANT_32] = UINT32_MAX;
	for (unsigned heap = STRINGS; heap <= BLOBS; heap++)
		m->rows[heap] = heap_sizes >> (heap - STRINGS) & 1 ? UINT32_MAX : 0;

	for (unsigned table = 0; table < METADATA_TABLES; table++) {
		uint8_t *offsets = m->layouts[table].column_offsets;
		for (unsigned i = 0; i < METADATA_COLUMNS_MAX; i++)
			offsets[i + 1] = offsets[i] + get_column_size(m, COLUMNS[table][i]);
		m->layouts[table].bytes =
			cursor_split(&c, (uint64_t)m->rows[table] * offsets[METADATA_COLUMNS_MAX]);
	}
	return c.failed || present >> TABLE_COUNT_MAX || m->rows[METHOD_POINTER] ? -EBADMSG : 0;
}

int metadata_read(const struct image *image, struct metadata *m)
{
	_cleanup_(buffer_deinit) struct buffer root = {};
	int r = image_read(image, (struct image_directory){ image->metadata.rva, ROOT_BYTES },
			   &root);
	struct cursor c = buffer_cursor(&root);
	if (r < 0 || cursor_le32(&c) != SIGNATURE)
		return r ?: -EBADMSG;
	cursor_take(&c, 8);
	cursor_take(&c, cursor_le32(&c)); // the version string
	for (uint32_t count = cursor_le32(&c) >> 16; r == 0 && count-- && !c.failed;) {
		struct image_directory stream = { image->metadata.rva + cursor_le32(&c) };
		stream.size = cursor_le32(&c);
		const char *name = cursor_string(&c);
		cursor_take(&c, -(strlen(name) + 1) % 4);
		if (streq(name, "#~"))
			r = image_read(image, stream, &m->tables);
		else if (streq(name, "#Strings"))
			r = image_read(image, stream, &m->strings);
	}
	return r ?: find_tables(m);
}

uint32_t metadata_get_cell(const struct metadata *m, enum metadata_table table, uint32_t row,
			   unsigned column)
{
	const uint8_t *offsets = m->layouts[table].column_offsets;
	uint64_t offset = (uint64_t)(row - 1) * offsets[METADATA_COLUMNS_MAX] + offsets[column];
	struct cursor c = cursor_at(m->layouts[table].bytes, offset);
	return offsets[column + 1] - offsets[column] == 2 ? cursor_le16(&c) : cursor_le32(&c);
}

// The format is specified in coreclr's docs/design/coreclr/botr/readytorun-format.md, and its
// arrays and hash tables in vm/nativeformatreader.h.
#include "recorder/examiner/runtimes/dotnet/precompiled.h"

#define SIGNATURE 0x525452
#define FIRST_VERSION 9 // of .NET 8
#define LAST_VERSION 16 // of .NET 10
#define LINUX_X86_64 0xfd1d
#define HEADER_BYTES 1024
#define FUNCTION_BYTES 12
#define BLOCK_ITEMS 16
#define TYPE_DEPTH_MAX 64

enum {
	SECTION_FUNCTIONS = 102,
	SECTION_METHODS = 103,
	SECTION_INSTANCES = 109,
	SECTION_HOT_COLD_MAP = 120,
};

enum {
	METHOD_HAS_ARGUMENTS = 0x04,
	METHOD_HAS_OTHER_TOKEN = 0x18,
	METHOD_HAS_OWNER = 0x40,
	METHOD_HAS_MODULE = 0x80,
};

// Element types that have operands (ECMA-335, II.23.1.16). Those from 0x3b on are internal to the
// runtime.
enum {
	ELEMENT_POINTER = 0x0f,
	ELEMENT_BY_REFERENCE = 0x10,
	ELEMENT_VALUE_TYPE = 0x11,
	ELEMENT_CLASS = 0x12,
	ELEMENT_TYPE_VARIABLE = 0x13,
	ELEMENT_ARRAY = 0x14,
	ELEMENT_INSTANCE = 0x15,
	ELEMENT_FUNCTION = 0x1b,
	ELEMENT_VECTOR = 0x1d,
	ELEMENT_METHOD_VARIABLE = 0x1e,
	ELEMENT_REQUIRED_MODIFIER = 0x1f,
	ELEMENT_OPTIONAL_MODIFIER = 0x20,
	ELEMENT_VARIABLE_BY_TOKEN = 0x3b,
	ELEMENT_NATIVE_VALUE_TYPE = 0x3d,
	ELEMENT_IN_MODULE = 0x3f,
};

// The number of trailing 1 bits in the first byte is the number of bytes that follow it.
static uint32_t read_native_unsigned(struct cursor *c)
{
	uint64_t first = cursor_u8(c);
	unsigned extra_bytes = __builtin_ctzll(~first);
	return extra_bytes >= 4 ? cursor_le32(c)
				: (first | cursor_le(c, extra_bytes) << 8) >> (extra_bytes + 1);
}

static uint32_t read_compressed_unsigned(struct cursor *c)
{
	uint32_t value = cursor_u8(c);
	unsigned extra_bytes = value < 0x80 ? 0 : value < 0xc0 ? 1 : 3;
	for (value &= extra_bytes ? 0x3f : 0x7f; extra_bytes--;)
		value = value << 8 | cursor_u8(c);
	return value;
}

static void skip_integer_list(struct cursor *c)
{
	for (uint32_t count = read_compressed_unsigned(c); count-- && !c->failed;)
		read_compressed_unsigned(c);
}

static void skip_types(struct cursor *c, uint64_t count, unsigned depth)
{
	if (depth > TYPE_DEPTH_MAX)
		cursor_fail(c);
	while (count-- && !c->failed) {
		switch (cursor_u8(c)) {
		case ELEMENT_REQUIRED_MODIFIER:
		case ELEMENT_OPTIONAL_MODIFIER:
		case ELEMENT_IN_MODULE:
			count++;
			__attribute__((fallthrough));
		case ELEMENT_VALUE_TYPE:
		case ELEMENT_CLASS:
		case ELEMENT_TYPE_VARIABLE:
		case ELEMENT_METHOD_VARIABLE:
		case ELEMENT_VARIABLE_BY_TOKEN:
			read_compressed_unsigned(c);
			break;
		case ELEMENT_POINTER:
		case ELEMENT_BY_REFERENCE:
		case ELEMENT_VECTOR:
		case ELEMENT_NATIVE_VALUE_TYPE:
			count++;
			break;
		case ELEMENT_INSTANCE:
			skip_types(c, 1, depth + 1);
			count += read_compressed_unsigned(c);
			break;
		case ELEMENT_ARRAY: // element type, rank, sizes and lower bounds
			skip_types(c, 1, depth + 1);
			read_compressed_unsigned(c);
			skip_integer_list(c);
			skip_integer_list(c);
			break;
		case ELEMENT_FUNCTION: // calling convention, return type and parameters
			cursor_u8(c);
			count += 1 + (uint64_t)read_compressed_unsigned(c);
			break;
		}
	}
}

// An image can contain code for another assembly's generic method, whose row does not refer to this
// assembly's metadata.
static bool type_is_foreign(struct cursor type)
{
	uint8_t element = cursor_u8(&type);
	if (element == ELEMENT_INSTANCE)
		element = cursor_u8(&type);
	if (element == ELEMENT_CLASS || element == ELEMENT_VALUE_TYPE)
		return read_compressed_unsigned(&type) & 3;
	return element == ELEMENT_IN_MODULE;
}

static uint32_t read_instance_method(struct cursor *c)
{
	uint32_t flags = read_compressed_unsigned(c);
	bool is_foreign = flags & (METHOD_HAS_OTHER_TOKEN | METHOD_HAS_MODULE);
	if (flags & METHOD_HAS_MODULE)
		read_compressed_unsigned(c);
	if (flags & METHOD_HAS_OWNER) {
		is_foreign |= type_is_foreign(*c);
		skip_types(c, 1, 0);
	}
	uint32_t method = read_compressed_unsigned(c);
	if (flags & METHOD_HAS_ARGUMENTS)
		skip_types(c, read_compressed_unsigned(c), 0);
	return is_foreign ? 0 : method;
}

// Returns false for malformed input, as mark_methods() and mark_instances() do.
static bool mark_entry(precompiled_vec *functions, struct cursor entry, uint32_t method)
{
	uint32_t number = read_native_unsigned(&entry), index = number >> (number & 1 ? 2 : 1);
	if (entry.failed || index >= functions->count)
		return false;
	struct precompiled *f = &functions->items[index];
	f->method = f->is_entry && f->method != method ? 0 : method;
	f->is_entry = true;
	return true;
}

// A block is a binary tree with one level for each bit of `item`, or a leaf that stores the item
// number.
static bool block_find(struct cursor *node, uint32_t item)
{
	for (uint32_t bit = BLOCK_ITEMS / 2; bit; bit /= 2) {
		struct cursor start = *node;
		uint32_t value = read_native_unsigned(node);
		if (!(value & (item & bit ? 2 : 1)))
			return value == item << 2;
		if (item & bit)
			*node = cursor_at(start, value >> 2);
	}
	return true;
}

static uint32_t get_index_entry(struct cursor index, unsigned size_shift, uint64_t position)
{
	struct cursor c = cursor_at(index, position << size_shift);
	return cursor_le(&c, 1 << size_shift);
}

static bool mark_methods(precompiled_vec *functions, struct cursor array)
{
	uint32_t header = read_native_unsigned(&array), count = header >> 2;
	if (count / BLOCK_ITEMS > array.left)
		return false;
	for (uint32_t i = 0; i < count; i++) {
		struct cursor c =
			cursor_at(array, get_index_entry(array, header & 3, i / BLOCK_ITEMS));
		if (block_find(&c, i % BLOCK_ITEMS) && !mark_entry(functions, c, i + 1))
			return false;
	}
	return true;
}

// The buckets are contiguous. An entry is one byte of its hash and a signed offset to its data.
static bool mark_instances(precompiled_vec *functions, struct cursor table)
{
	uint8_t header = cursor_u8(&table);
	uint32_t end = get_index_entry(table, header & 3, UINT64_C(1) << (header >> 2 & 31));
	struct cursor c = cursor_at(table, get_index_entry(table, header & 3, 0));
	while (!c.failed && table.left - c.left < end) {
		cursor_u8(&c);
		size_t left_before = c.left;
		uint32_t distance = read_native_unsigned(&c);
		unsigned unused_bits =
			left_before - c.left > 4 ? 0 : 32 - 7 * (left_before - c.left);
		if (c.failed)
			return false;
		int32_t signed_distance = (int32_t)(distance << unused_bits) >> unused_bits;
		struct cursor data = cursor_at(table, table.left - left_before + signed_distance);
		uint32_t method = read_instance_method(&data);
		if (!mark_entry(functions, data, method))
			return false;
	}
	return true;
}

static int section_read(const struct image *image, struct cursor sections, uint32_t type,
			struct buffer *out)
{
	struct image_directory found = {};
	while (sections.left) {
		uint32_t this_type = cursor_le32(&sections), rva = cursor_le32(&sections);
		uint32_t size = cursor_le32(&sections);
		if (this_type == type)
			found = (struct image_directory){ rva, size };
	}
	return image_read(image, found, out);
}

static int read_functions(const struct image *image, struct cursor c, precompiled_vec *out)
{
	if (vec_reserve(out, c.left / FUNCTION_BYTES) < 0)
		return -ENOMEM;
	for (uint32_t previous_end = 0; c.left >= FUNCTION_BYTES;) {
		uint32_t start = cursor_le32(&c), end = cursor_le32(&c);
		const struct image_section *s = image_find_section(image, start);
		if (!s || end <= start || end - s->rva > s->size ||
		    start - s->rva + s->file_off < previous_end)
			return -EBADMSG;
		previous_end = end - s->rva + s->file_off;
		out->items[out->count++] = (struct precompiled){ previous_end - (end - start),
								 end - start, cursor_le32(&c) };
	}
	return 0;
}

// A function that is not a method's entry point is a funclet of the preceding method, unless the
// image has hot/cold splitting.
static int find_methods(const struct image *image, struct cursor sections,
			precompiled_vec *functions)
{
	_cleanup_(buffer_deinit) struct buffer methods = {}, instances = {}, cold = {};
	int r = section_read(image, sections, SECTION_METHODS, &methods)
			?: section_read(image, sections, SECTION_INSTANCES, &instances)
			?: section_read(image, sections, SECTION_HOT_COLD_MAP, &cold);
	if (r < 0)
		return r;
	if (!mark_methods(functions, buffer_cursor(&methods)) ||
	    !mark_instances(functions, buffer_cursor(&instances)))
		return -EBADMSG;
	for (size_t i = 1; i < functions->count && !cold.size; i++) {
		struct precompiled *f = &functions->items[i];
		f->is_handler = !f->is_entry;
		f->method = f->is_entry ? f->method : f[-1].method;
	}
	return 0;
}

int precompiled_read(const struct image *image, precompiled_vec *out)
{
	_cleanup_(buffer_deinit) struct buffer header = {}, functions = {};
	out->count = 0;
	if (!image->ready_to_run.size || image->machine != LINUX_X86_64 ||
	    image->elf->machine != EM_X86_64)
		return 0;
	int r = image_read(image, (struct image_directory){ image->ready_to_run.rva, HEADER_BYTES },
			   &header);
	struct cursor c = buffer_cursor(&header);
	bool has_signature = cursor_le32(&c) == SIGNATURE;
	uint16_t version = cursor_le64(&c); // skips the minor version and the flags
	struct cursor sections = cursor_split(&c, cursor_le32(&c) * UINT64_C(12));
	if (r == 0 && has_signature && version >= FIRST_VERSION && version <= LAST_VERSION)
		r = section_read(image, sections, SECTION_FUNCTIONS, &functions)
			    ?: read_functions(image, buffer_cursor(&functions), out)
			    ?: find_methods(image, sections, out);
	if (r < 0)
		out->count = 0;
	return r == -EBADMSG ? 0 : r;
}

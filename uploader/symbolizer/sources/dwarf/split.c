#include "uploader/symbolizer/sources/dwarf/split.h"

#define INDEX_HEADER_SIZE 16
#define INDEX_COLUMNS_MAX 16

// Columns of a package's index. The last has this meaning only from DWARF 5.
enum {
	DW_SECT_INFO = 1,
	DW_SECT_ABBREV = 3,
	DW_SECT_STR_OFFSETS = 6,
	DW_SECT_RNGLISTS = 8,
};

// The offset of one unit's contribution to each section. All zero in a .dwo file.
struct contributions {
	uint64_t offsets[DW_SECT_RNGLISTS + 1];
};

void split_file_deinit(struct split_file *s)
{
	dwarf_file_deinit(&s->dwarf);
	symbol_file_free(take_ptr(&s->file));
}

// Probes the index's hash table (DWARF 5, section 7.3.5.3). Rows are numbered from 1.
static int find_row(struct section *index, uint64_t slots, uint64_t id, uint64_t *ret_row)
{
	uint64_t slot = id, stride = id >> 32 | 1;
	for (uint64_t attempt = 0; attempt < MIN(slots, 4096); attempt++, slot += stride) {
		uint64_t position = slot & (slots - 1), slot_id;
		int r = section_read_table_entry(index, INDEX_HEADER_SIZE, position, 8, &slot_id)
				?: section_read_table_entry(index, INDEX_HEADER_SIZE + 8 * slots,
							    position, 4, ret_row);
		if (r < 0 || !*ret_row || slot_id == id)
			return r ?: *ret_row ? 0 : -ENOENT;
	}
	return -ENOENT;
}

static int find_contributions(struct section *index, uint64_t id, struct contributions *ret)
{
	struct cursor c = cursor_at(section_view(index, 0, INDEX_HEADER_SIZE), 4);
	uint64_t columns = cursor_le32(&c);
	cursor_take(&c, 4); // the number of units
	uint64_t slots = cursor_le32(&c), table = INDEX_HEADER_SIZE + 12 * slots, row;
	int r = c.failed || columns > INDEX_COLUMNS_MAX ? -EBADMSG
							: find_row(index, slots, id, &row);
	for (uint64_t i = 0; r == 0 && i < columns; i++) {
		uint64_t section;
		r = section_read_table_entry(index, table, i, 4, &section);
		if (r == 0 && section < ARRAY_SIZE(ret->offsets))
			r = section_read_table_entry(index, table, row * columns + i, 4,
						     &ret->offsets[section]);
	}
	return r;
}

struct unit_request {
	struct split_file *split;
	const struct unit *skeleton;
	uint64_t gnu_ranges_base;
	struct unit *ret;
};

// A split unit has no base attributes: its tables start directly after their section headers.
static void join_skeleton(const struct unit_request *request, const struct contributions *bases)
{
	struct unit *u = request->ret;
	uint64_t length_size = u->format.offset_size == 8 ? 12 : 4;
	bool is_before_dwarf5 = u->format.version < 5;
	u->is_split = true;
	u->program = request->skeleton->file;
	u->base_address = request->skeleton->base_address;
	u->addr_base = request->skeleton->addr_base;
	u->str_offsets_base =
		bases->offsets[DW_SECT_STR_OFFSETS] + (is_before_dwarf5 ? 0 : length_size + 4);
	u->ranges_base = is_before_dwarf5 ? request->gnu_ranges_base
					  : bases->offsets[DW_SECT_RNGLISTS] + length_size + 8;
}

static bool find_unit(const struct unit_request *request)
{
	struct dwarf_file *f = &request->split->dwarf;
	struct section *index = &f->sections[DEBUG_CU_INDEX];
	struct contributions bases = {};
	dwarf_file_begin_batch(f, 0);
	if (dwarf_file_end_batch(f) < 0 ||
	    (index->size && find_contributions(index, request->skeleton->dwo_id, &bases) < 0))
		return false;

	struct die root;
	uint64_t offset = bases.offsets[DW_SECT_INFO];
	while (unit_read(f, offset, bases.offsets[DW_SECT_ABBREV], request->ret, &root) == 0) {
		if (root.kind == DIE_UNIT && request->ret->dwo_id == request->skeleton->dwo_id) {
			join_skeleton(request, &bases);
			return true;
		}
		if (index->size)
			break;
		offset = request->ret->end;
	}
	return false;
}

// Leaves the candidate's sections open if it has the unit.
static bool accept_candidate(void *context, const struct symbol_file *candidate)
{
	const struct unit_request *request = context;
	dwarf_file_init(&request->split->dwarf, candidate->elf, ".dwo");
	if (find_unit(request))
		return true;
	dwarf_file_deinit(&request->split->dwarf);
	return false;
}

int split_find(struct split_file *s, struct debug_search *search, const struct unit *skeleton,
	       const struct die *root, struct unit *ret)
{
	struct unit_request request = { s, skeleton, die_get_number(root, AT_GNU_RANGES_BASE),
					ret };
	if (s->file && find_unit(&request))
		return 0;
	split_file_deinit(s);

	_cleanup_(buffer_deinit) struct buffer comp_dir = {}, name = {};
	int r = unit_append_string(skeleton, die_get_value(root, AT_COMP_DIR), DEBUG_INFO,
				   &comp_dir)
			?: unit_append_string(skeleton, die_get_value(root, AT_DWO_NAME),
					      DEBUG_INFO, &name);
	if (r < 0)
		return r;
	struct split_unit_id unit_name = { (char *)comp_dir.data, (char *)name.data,
					   skeleton->dwo_id };
	return debug_find_split(search, &unit_name, (struct verifier){ accept_candidate, &request },
				&s->file);
}

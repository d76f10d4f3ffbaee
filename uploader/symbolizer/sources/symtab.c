// The symbol tables are not retained in memory. Each batch reads only the chunks that are relevant
// to its addresses, and sorts only the relevant symbols.
//
// In a table that is not in address order, as .dynsym and the global part of .symtab are not,
// nearly every chunk is relevant. The second batch therefore replaces such a table with a sorted
// copy in a temporary file.
#include "uploader/symbolizer/sources/symtab.h"

#include "common/sorted.h"
#include "uploader/symbolizer/core/open_file.h"
#include "uploader/symbolizer/sources/icf.h"
#include "uploader/symbolizer/sources/plt.h"

#define SYMBOLS_MAX (8u << 20)
#define ALIASES_MAX 64
#define NESTING_MAX 256
#define CHUNK_ENTRIES 64
#define UNORDERED_CHUNKS_MAX 32 // up to here, reading them again is cheaper than sorting
#define SORTED_COPY_BYTES_MAX (16 * MIB)
#define BUCKET_SIZE (4 * KIB)
#define BUCKET_COUNT 16384
#define FILTER_ADDRESSES_MAX 8192 // from here on, sorting a symbol is cheaper than filtering it

struct symbol {
	uint64_t start;
	uint32_t size;
	uint32_t name;
	uint8_t table; // index into `tables`
	uint8_t binding;
	bool is_stub;
	bool is_unsized; // st_size is 0; `size` extends to the end of its section
	bool is_resolver;
	uint16_t overlap_count; // distance to the first earlier symbol that may overlap
};

enum {
	TABLE_DYNAMIC,
	TABLE_PROGRAM,
	TABLE_DEBUG,
	TABLE_COUNT,
};

struct symbols {
	struct symbol *items;
	size_t count, capacity;
};

// For a chunk of CHUNK_ENTRIES entries: the range of its symbols' start addresses, and the highest
// end address of a sized symbol.
struct chunk_bounds {
	uint64_t first_start, last_start, max_end;
};

struct table {
	const struct elf *elf;
	struct section entries, names;
	VEC(struct chunk_bounds) chunks;
	bool is_sort_attempted;
};

struct symtab {
	const struct elf *program;
	struct table tables[TABLE_COUNT];
	struct symbols stubs;
	bool is_indexed; // the first batch reads every entry, for `chunks` and `stubs`
	bool has_locals, is_damaged;
};

// Selects the symbols that contain one of a batch's addresses, or are the last to start before one.
struct symbol_filter {
	VEC(uint64_t) addresses;  // ascending
	uint64_t *nearest_starts; // per address: the highest since the previous one
	struct symbols selected, resolvers;
	bool selects_all;

	// .dynsym is in hash order, so chunk bounds do not help there. This table rejects most of
	// its symbols with one load: it marks the bucket of each address and the preceding bucket.
	bool is_near[BUCKET_COUNT];
};

// Returns the distance from `s` to the end of its section, or 0 if that is not executable.
static uint64_t get_remaining_code_size(const struct elf *elf, const struct elf_symbol *s)
{
	if (s->section >= elf->section_count || s->section >= SHN_LORESERVE)
		return 0;
	const struct elf_section *section = &elf->sections[s->section];
	uint64_t offset = s->elf_vaddr - section->elf_vaddr;
	return (section->flags & SHF_EXECINSTR) && offset < section->size ? section->size - offset
									  : 0;
}

// Returns the number of bytes that may be attributed to `s`.
static uint64_t get_symbol_extent(const struct elf *elf, const struct elf_symbol *s,
				  bool allow_unsized)
{
	bool is_function = s->type == STT_FUNC || s->type == STT_GNU_IFUNC;
	if (!s->name || s->section == SHN_UNDEF || !(is_function || s->type == STT_NOTYPE))
		return 0;
	if (s->size)
		return is_function || get_remaining_code_size(elf, s) ? s->size : 0;
	return allow_unsized ? get_remaining_code_size(elf, s) : 0;
}

static size_t get_entry_size(const struct elf *elf)
{
	return elf->word_size == 8 ? sizeof(Elf64_Sym) : sizeof(Elf32_Sym);
}

static void table_init(struct table *t, const struct elf *elf, uint32_t type)
{
	const struct elf_section *header = elf ? elf_find_section_by_type(elf, type) : NULL;
	if (!header)
		return;
	t->elf = elf;
	section_init(&t->entries, elf, header);
	section_init(&t->names, elf, elf_get_linked_section(elf, header));
	if (t->entries.size / get_entry_size(elf) > SYMBOLS_MAX || !t->names.size)
		t->entries.error = -EBADMSG;
}

int symtab_new(const struct elf *program, const struct elf *debug, struct symtab **ret)
{
	struct symtab *t = *ret = calloc(1, sizeof(*t));
	if (!t)
		return -ENOMEM;
	t->program = program;
	table_init(&t->tables[TABLE_DYNAMIC], program, SHT_DYNSYM);
	table_init(&t->tables[TABLE_PROGRAM], program, SHT_SYMTAB);
	table_init(&t->tables[TABLE_DEBUG], debug, SHT_SYMTAB);
	return 0;
}

void symtab_free(struct symtab *t)
{
	if (!t)
		return;
	for (struct table *table = t->tables; table < t->tables + TABLE_COUNT; table++) {
		section_deinit(&table->entries);
		section_deinit(&table->names);
		vec_deinit(&table->chunks);
	}
	vec_deinit(&t->stubs);
	free(t);
}

static void filter_deinit(struct symbol_filter *s)
{
	vec_deinit(&s->addresses);
	free(s->nearest_starts);
	vec_deinit(&s->selected);
	vec_deinit(&s->resolvers);
}

static int filter_init(struct symbol_filter *s, const struct lookup *l)
{
	s->nearest_starts = calloc(l->count + 1, sizeof(*s->nearest_starts));
	if (!s->nearest_starts || vec_reserve(&s->addresses, l->count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < l->count; i++) {
		if (lookup_is_resolved(l, i))
			continue;
		uint64_t bucket = l->addresses[i] / BUCKET_SIZE;
		s->is_near[bucket % BUCKET_COUNT] = s->is_near[(bucket - 1) % BUCKET_COUNT] = true;
		s->addresses.items[s->addresses.count++] = l->addresses[i];
	}
	s->selects_all = s->addresses.count >= FILTER_ADDRESSES_MAX;
	return 0;
}

static bool symbol_contains(const struct symbol *s, uint64_t address)
{
	return address - s->start < s->size;
}

static inline bool is_symbol_relevant(struct symbol_filter *filter, const struct symbol *s)
{
	size_t position = vec_lower_bound(&filter->addresses, s->start);
	if (position == filter->addresses.count)
		return false;
	filter->nearest_starts[position] = MAX(filter->nearest_starts[position], s->start);
	return s->start == filter->nearest_starts[position] ||
	       (!s->is_unsized && symbol_contains(s, filter->addresses.items[position]));
}

// `selected` must have capacity for one more symbol.
static inline void filter_symbol(struct symbol_filter *filter, const struct symbol *s)
{
	if (filter->selects_all || is_symbol_relevant(filter, s))
		filter->selected.items[filter->selected.count++] = *s;
}

static void update_nearest_start(struct symbol_filter *filter, const struct chunk_bounds *bounds)
{
	uint64_t *nearest_start =
		&filter->nearest_starts[vec_lower_bound(&filter->addresses, bounds->last_start)];
	*nearest_start = MAX(*nearest_start, bounds->last_start);
}

static bool is_chunk_relevant(const struct symbol_filter *filter, const struct chunk_bounds *bounds)
{
	size_t position = vec_lower_bound(&filter->addresses, bounds->first_start);
	return position < filter->addresses.count &&
	       (filter->addresses.items[position] <= bounds->max_end ||
		filter->nearest_starts[position] == bounds->last_start);
}

// Returns whether `s` can describe code.
static inline bool convert_symbol(const struct elf *elf, uint8_t table, const struct elf_symbol *s,
				  struct symbol *ret)
{
	// On 32-bit Arm, the lowest bit marks Thumb code.
	ret->start = s->elf_vaddr & ~(elf->machine == EM_ARM ? UINT64_C(1) : 0);
	ret->size = MIN(get_symbol_extent(elf, s, table != TABLE_DYNAMIC), UINT32_MAX);
	ret->name = s->name;
	ret->table = table;
	ret->binding = s->binding;
	ret->is_stub = false;
	ret->is_resolver = s->type == STT_GNU_IFUNC;
	ret->is_unsized = !s->size;
	return ret->size;
}

static int index_chunk(struct symtab *t, uint8_t table, struct cursor c,
		       struct symbol_filter *filter)
{
	const struct elf *elf = t->tables[table].elf;
	struct chunk_bounds bounds = { .first_start = UINT64_MAX };
	bool has_locals = false;
	while (c.left >= get_entry_size(elf)) {
		struct elf_symbol entry = elf_parse_symbol(elf, &c);
		struct symbol s;
		has_locals |= entry.binding == STB_LOCAL && entry.type == STT_FUNC;
		if (!convert_symbol(elf, table, &entry, &s))
			continue;
		if (s.is_resolver && vec_push(&filter->resolvers, s) < 0)
			return -ENOMEM;
		bounds.first_start = MIN(bounds.first_start, s.start);
		bounds.last_start = MAX(bounds.last_start, s.start);
		bounds.max_end =
			MAX(bounds.max_end, s.start + MIN(s.is_unsized ? 0 : s.size, ~s.start));
	}
	t->has_locals |= has_locals;
	update_nearest_start(filter, &bounds);
	return vec_push(&t->tables[table].chunks, bounds);
}

static int filter_chunk(const struct elf *elf, uint8_t table, struct cursor c,
			struct symbol_filter *filter)
{
	if (vec_reserve(&filter->selected, CHUNK_ENTRIES) < 0)
		return -ENOMEM;
	while (c.left >= get_entry_size(elf)) {
		struct elf_symbol entry = elf_parse_symbol(elf, &c);
		bool may_be_relevant =
			filter->selects_all || !entry.size || entry.size > BUCKET_SIZE ||
			filter->is_near[entry.elf_vaddr / BUCKET_SIZE % BUCKET_COUNT];
		struct symbol s;
		if (may_be_relevant && convert_symbol(elf, table, &entry, &s))
			filter_symbol(filter, &s);
	}
	return 0;
}

static struct cursor read_chunk(struct table *t, size_t index)
{
	size_t size = CHUNK_ENTRIES * get_entry_size(t->elf);
	struct cursor c = section_view(&t->entries, index * size, size);
	c.left = MIN(c.left, size);
	return c;
}

static size_t count_unordered_chunks(const struct table *table)
{
	size_t count = 0;
	for (size_t i = 1; i < table->chunks.count; i++)
		count += table->chunks.items[i].first_start < table->chunks.items[i - 1].last_start;
	return count;
}

// Writes the entries that can describe code to `fd`, by address. Aliases keep their order.
static int write_sorted_entries(struct table *table, uint8_t index, int fd)
{
	struct sort_item {
		uint64_t start;
		const uint8_t *entry;
	};
	_cleanup_vec_ VEC(struct sort_item) items = {};
	size_t entry_size = get_entry_size(table->elf);
	struct cursor c = section_view(&table->entries, 0, table->entries.size);
	int r = table->entries.error ?: vec_reserve(&items, c.left / entry_size);
	while (r == 0 && c.left >= entry_size) {
		const uint8_t *position = c.pos;
		struct elf_symbol entry = elf_parse_symbol(table->elf, &c);
		struct symbol s;
		if (convert_symbol(table->elf, index, &entry, &s))
			items.items[items.count++] = (struct sort_item){ s.start, position };
	}
	r = r ?: vec_sort_by_key(&items);

	uint8_t output[1024 * sizeof(Elf64_Sym)];
	for (size_t next = 0; r == 0 && next < items.count;) {
		size_t size = 0;
		for (; next < items.count && size < sizeof(output); size += entry_size)
			memcpy(output + size, items.items[next++].entry, entry_size);
		r = write_all(fd, output, size);
	}
	return r;
}

// After a failure, the table is still read in its original order.
static void sort_table(struct table *table, uint8_t index)
{
	table->is_sort_attempted = true;
	if (table->entries.size > SORTED_COPY_BYTES_MAX ||
	    count_unordered_chunks(table) <= UNORDERED_CHUNKS_MAX)
		return;
	_cleanup_close_ int fd = open_temporary_file();
	struct file_range copy;
	if (fd < 0 || write_sorted_entries(table, index, fd) < 0 || file_range_of(fd, &copy) < 0)
		return;
	section_replace_contents(&table->entries, &fd, copy.size);
	table->chunks.count = 0;
}

static int filter_table(struct symtab *t, uint8_t index, struct symbol_filter *filter)
{
	struct table *table = &t->tables[index];
	if (t->is_indexed && !table->is_sort_attempted)
		sort_table(table, index);
	size_t count = howmany(table->entries.size, CHUNK_ENTRIES * get_entry_size(table->elf));
	vec_foreach(bounds, &table->chunks)
		update_nearest_start(filter, bounds);
	int r = 0;
	for (size_t i = 0; r == 0 && i < count && !table->entries.error; i++) {
		if (i == table->chunks.count)
			r = index_chunk(t, index, read_chunk(table, i), filter);
		if (r == 0 && is_chunk_relevant(filter, &table->chunks.items[i]))
			r = filter_chunk(table->elf, index, read_chunk(table, i), filter);
	}
	section_release_memory(&table->entries);
	t->is_damaged |= table->entries.error || table->names.error;
	return table->entries.error == -ENOMEM ? -ENOMEM : r;
}

static int read_stubs(struct symtab *t, struct symbols *resolvers)
{
	_cleanup_vec_ struct plt_stubs stubs = {};
	if (vec_sort_by_key(resolvers) < 0 || plt_read(t->program, &stubs) < 0 ||
	    vec_reserve(&t->stubs, stubs.count) < 0)
		return -ENOMEM;
	vec_foreach(stub, &stubs) {
		struct symbol target = { .name = stub->name, .table = TABLE_DYNAMIC };
		size_t first = vec_lower_bound(resolvers, stub->resolver);
		size_t end = stub->name ? 0 : MIN(resolvers->count, first + ALIASES_MAX);
		for (size_t i = first; i < end && resolvers->items[i].start == stub->resolver; i++)
			if (!target.name || resolvers->items[i].binding != STB_LOCAL)
				target = resolvers->items[i];
		if (target.name)
			t->stubs.items[t->stubs.count++] =
				(struct symbol){ stub->start,  PLT_STUB_SIZE, target.name,
						 target.table, STB_GLOBAL,    true };
	}
	return 0;
}

static void count_overlaps(struct symbols *symbols)
{
	struct symbol *s = symbols->items;
	for (size_t i = 0, first = 0; i < symbols->count; i++) {
		while (first < i && s[first].start != s[i].start &&
		       (s[first].is_unsized || !symbol_contains(&s[first], s[i].start)))
			first++;
		s[i].overlap_count = MIN(i - first, NESTING_MAX);
	}
}

// Leaves `selected` sorted by address.
static int filter_all_tables(struct symtab *t, struct symbol_filter *filter)
{
	int r = 0;
	filter->selected.count = 0;
	for (size_t i = 0; r == 0 && i < TABLE_COUNT; i++)
		r = t->tables[i].elf ? filter_table(t, i, filter) : 0;
	if (r == 0 && !t->is_indexed)
		r = read_stubs(t, &filter->resolvers);
	t->is_indexed = true;
	r = r ?: vec_reserve(&filter->selected, t->stubs.count);
	for (size_t i = 0; r == 0 && i < t->stubs.count; i++)
		filter_symbol(filter, &t->stubs.items[i]);
	r = r ?: vec_sort_by_key(&filter->selected);
	count_overlaps(&filter->selected);
	return r;
}

// The candidate symbols for an address: those from `first` to `last` that contain it and have the
// same `is_unsized` as `last`.
struct aliases {
	const struct symbol *first, *last;
};

// Prefers the innermost symbol that has a size.
static struct aliases find_aliases(const struct symbols *symbols, uint64_t address)
{
	size_t position = vec_upper_bound(symbols, address);
	if (!position)
		return (struct aliases){};
	const struct symbol *nearest = &symbols->items[position - 1], *found = NULL;
	bool allow_unsized = true;
	for (size_t i = 0; i <= nearest->overlap_count; i++) {
		const struct symbol *s = nearest - i;
		bool is_nearest = s->start == nearest->start;
		if (!s->is_unsized && symbol_contains(s, address))
			return (struct aliases){ s - s->overlap_count, s };
		allow_unsized &= s->is_unsized || !is_nearest;
		if (!found && is_nearest && symbol_contains(s, address))
			found = s;
	}
	return found && allow_unsized ? (struct aliases){ found - found->overlap_count, found }
				      : (struct aliases){};
}

// An unsized symbol ends at the next symbol, which `is_near` may have rejected. In that case the
// pass is repeated without filtering.
static int collect_symbols(struct symtab *t, struct symbol_filter *filter)
{
	int r = filter_all_tables(t, filter);
	for (size_t i = 0; r == 0 && !filter->selects_all && i < filter->addresses.count; i++) {
		uint64_t address = filter->addresses.items[i];
		const struct symbol *s = find_aliases(&filter->selected, address).last;
		if (s && s->is_unsized && address - s->start > BUCKET_SIZE) {
			filter->selects_all = true;
			return filter_all_tables(t, filter);
		}
	}
	return r;
}

// Lower is better. Of a function's aliases, users recognize the global one with the fewest leading
// underscores and the shortest name.
static uint64_t rank_alias(const struct symbol *s, const char *name, size_t size)
{
	return (uint64_t)(s->binding == STB_LOCAL) << 48 | MIN(strspn(name, "_"), 255) << 32 | size;
}

static uint32_t choose_name(struct symtab *t, struct aliases aliases, uint64_t address,
			    struct buffer *best, struct icf_detector *icf, struct lookup *l)
{
	uint64_t best_rank = UINT64_MAX;
	best->size = 0;
	for (const struct symbol *s = aliases.first; s <= aliases.last; s++) {
		if (s->start != aliases.last->start || !symbol_contains(s, address) ||
		    s->is_unsized != aliases.last->is_unsized)
			continue;
		size_t size;
		const char *name = section_read_string(&t->tables[s->table].names, s->name, &size);
		// Arm's mapping symbols, and an assembler's local labels.
		if (!name || (s->is_unsized && (name[0] == '$' || skip_prefix(name, ".L"))))
			continue;
		const char *version = strchr(name, '@');
		if (version && version != name)
			size = version - name;
		if (!s->is_unsized && aliases.first != aliases.last)
			icf_detector_add_symbol(icf, name, size,
						s->binding == STB_WEAK || s->is_resolver);
		if (rank_alias(s, name, size) >= best_rank)
			continue;
		best_rank = rank_alias(s, name, size);
		best->size = 0;
		buffer_append(best, name, size);
		if (s->is_stub)
			buffer_printf(best, "@plt");
	}
	return best->size ? lookup_add_string(l, (const char *)best->data, best->size) : 0;
}

int symtab_lookup(struct symtab *t, struct lookup *l, uint32_t *ret_names, bool *ret_is_folded)
{
	_cleanup_(filter_deinit) struct symbol_filter filter = {};
	if (filter_init(&filter, l) < 0 ||
	    (filter.addresses.count && collect_symbols(t, &filter) < 0))
		return -ENOMEM;

	_cleanup_(buffer_deinit) struct buffer scratch = {};
	_cleanup_(icf_detector_deinit) struct icf_detector icf = {};
	const struct symbol *previous = NULL;
	uint32_t name = 0;
	for (size_t i = 0; i < l->count; i++) {
		if (lookup_is_resolved(l, i))
			continue;
		struct aliases aliases = find_aliases(&filter.selected, l->addresses[i]);
		if (aliases.last != previous) {
			icf_detector_reset(&icf);
			name = aliases.last
				       ? choose_name(t, aliases, l->addresses[i], &scratch, &icf, l)
				       : 0;
		}
		previous = aliases.last;
		ret_names[i] = name;
		ret_is_folded[i] = icf_detector_is_folded(&icf);
	}
	for (size_t i = 0; i < TABLE_COUNT; i++)
		section_release_memory(&t->tables[i].names);
	return scratch.failed || l->failed ? -ENOMEM : 0;
}

bool symtab_has_locals(const struct symtab *t)
{
	return t->has_locals;
}

bool symtab_is_damaged(const struct symtab *t)
{
	return t->is_damaged;
}

size_t symtab_get_memory_usage(const struct symtab *t)
{
	size_t total = t->stubs.count * sizeof(struct symbol);
	for (const struct table *table = t->tables; table < t->tables + TABLE_COUNT; table++)
		total += section_get_memory_usage(&table->entries) +
			 section_get_memory_usage(&table->names) +
			 table->chunks.count * sizeof(struct chunk_bounds);
	return total;
}

#include "uploader/symbolizer/sources/dwarf/dwarf.h"

#include "common/sorted.h"
#include "uploader/symbolizer/sources/dwarf/scopes.h"
#include "uploader/symbolizer/sources/dwarf/split.h"

struct dwarf {
	struct debug_search *search;
	const char *path;
	struct dwarf_file main, alt;
	struct symbol_file *alt_file;
	struct split_file split;

	struct ranges code;
	struct ranges unit_ranges;
	VEC(uint32_t) range_ends; // per indexed unit: its end index in `unit_ranges`
};

// The scope and source position that a unit provides for an address.
struct address_match {
	uint32_t scope;
	struct position position;
	bool is_done;
};

struct pass {
	struct dwarf *dwarf;
	struct batch batch;
	struct line_table lines;
	struct functions functions;
	struct address_match *matches; // one for each address
	size_t pending_count;
};

int dwarf_new(const struct symbol_file *file, struct debug_search *search, struct dwarf **ret)
{
	_cleanup_(dwarf_freep) struct dwarf *d = calloc(1, sizeof(*d));
	if (!d)
		return -ENOMEM;
	d->search = search;
	d->path = file->path;
	dwarf_file_init(&d->main, file->elf, "");
	int r = code_ranges_read(file->elf, &d->code) ?: debug_find_alt(search, file, &d->alt_file);
	if (r < 0 && r != -ENOENT)
		return r;
	if (d->alt_file) {
		dwarf_file_init(&d->alt, d->alt_file->elf, "");
		d->main.alt = &d->alt;
	}
	for (size_t i = 0; search->context->options.is_long_lived && i < DEBUG_SECTION_COUNT; i++)
		d->main.sections[i].spill_on_first_read = d->alt.sections[i].spill_on_first_read =
			true;
	*ret = take_ptr(&d);
	return 0;
}

void dwarf_free(struct dwarf *d)
{
	if (!d)
		return;
	dwarf_file_deinit(&d->main);
	dwarf_file_deinit(&d->alt);
	symbol_file_free(d->alt_file);
	split_file_deinit(&d->split);
	vec_deinit(&d->code);
	vec_deinit(&d->unit_ranges);
	vec_deinit(&d->range_ends);
	free(d);
}

static int read_root(const struct unit *u, struct die *ret)
{
	*ret = (struct die){};
	unit_enter(u);
	return u->root_off < u->end ? die_read(u, u->root_off, ret) : 0;
}

// Reads the header and address ranges of unit `index`. Returns 1, or 0 if there is no such unit.
static int index_unit(struct dwarf *d, size_t index)
{
	if (index < d->range_ends.count)
		return 1;
	// Resolving a reference may already have read the unit's header.
	struct die root;
	int r = index < d->main.units.count ? read_root(&d->main.units.items[index], &root) ?: 1
					    : dwarf_file_next_unit(&d->main, &root);
	if (r <= 0)
		return r;
	const struct unit *u = &d->main.units.items[index];
	if (u->is_unreadable) {
		d->search->is_incomplete = true;
		symbol_context_warn(
			d->search->context,
			"%s: some of its debug data is damaged or not DWARF 2 to 5, so some "
			"frames have no lines",
			d->path);
	}
	r = root.kind == DIE_UNIT ? die_read_ranges(u, &root, &d->code, &d->unit_ranges) : 0;
	return r ?: vec_push(&d->range_ends, d->unit_ranges.count) ?: 1;
}

// A function that several units define is in the ranges of each. The linker retained the first
// unit's copy.
static int collect_targets(struct pass *p, size_t index)
{
	struct dwarf *d = p->dwarf;
	const struct lookup *l = p->batch.lookup;
	p->batch.targets.count = 0;
	for (size_t i = index ? d->range_ends.items[index - 1] : 0; i < d->range_ends.items[index];
	     i++) {
		struct range range = d->unit_ranges.items[i];
		size_t first = sorted_lower_bound(l->addresses, l->count, sizeof(*l->addresses),
						  range.start);
		size_t next = first;
		for (; next < l->count && l->addresses[next] < range.end; next++) {
			if (p->matches[next].is_done)
				continue;
			p->matches[next].is_done = true;
			if (vec_push(&p->batch.targets,
				     (struct target){ l->addresses[next], next }) < 0)
				return -ENOMEM;
		}
		if (!dwarf_file_charge_steps(&d->main, next - first))
			return -ETIME;
	}
	return vec_sort_by_key(&p->batch.targets);
}

static int read_unit(struct pass *p, const struct unit *u)
{
	struct die root;
	unit_load(u);
	int r = read_root(u, &root) ?: line_table_open(&p->lines, u, &root, &p->batch);
	if (r < 0)
		return r;

	// If the split unit is missing, the skeleton unit may still contain some of the DIEs.
	struct unit split;
	r = root.classes[AT_DWO_NAME]
		    ? split_find(&p->dwarf->split, p->dwarf->search, u, &root, &split)
		    : -ENOENT;
	if (r == 0 || r == -ENOENT)
		r = scopes_find(r == 0 ? &split : u, &p->batch, &p->lines, &p->functions);
	r = r ?: line_table_run(&p->lines, &p->batch);

	vec_foreach(t, &p->batch.targets) {
		bool is_done = t->scope || t->has_position;
		p->matches[t->index] = (struct address_match){ t->scope, t->position, is_done };
		p->pending_count -= is_done;
	}
	return r;
}

static int read_units(struct pass *p)
{
	struct dwarf *d = p->dwarf;
	for (size_t index = 0; p->pending_count; index++) {
		int r = index_unit(d, index);
		if (r <= 0)
			return r;
		const struct unit *u = &d->main.units.items[index];
		r = collect_targets(p, index);
		if (r == 0 && p->batch.targets.count)
			r = read_unit(p, u);
		r = r ?: functions_resolve_unit(&p->functions, u);
		if (r < 0)
			return r;
	}
	return 0;
}

static void emit_frames(struct pass *p, size_t index)
{
	struct source_frame frames[INLINE_DEPTH_MAX];
	size_t count = 0;
	struct position position = p->matches[index].position;
	const struct scope *scope = &p->batch.scopes.items[p->matches[index].scope];
	if (!p->matches[index].scope && !position.file)
		return;
	for (;; scope = &p->batch.scopes.items[scope->parent]) {
		const struct dwarf_function *f = &p->functions.list.items[scope->function];
		frames[count++] = (struct source_frame){ f->name,	position.file,
							 position.line, position.column,
							 f->start_line, position.discriminator };
		if (!scope->parent)
			break;
		position = scope->call;
	}
	lookup_set_result(p->batch.lookup, index, frames, count);
}

static int pass_init(struct pass *p, struct dwarf *d, struct lookup *l, const uint32_t *symbols)
{
	*p = (struct pass){ d,
			    { l, &d->code, symbols },
			    .matches = calloc(l->count, sizeof(*p->matches)) };
	if (!p->matches)
		return -ENOMEM;
	for (size_t i = 0; i < l->count; i++) {
		p->matches[i].is_done =
			lookup_is_resolved(l, i) || !code_ranges_contain(&d->code, l->addresses[i]);
		p->pending_count += !p->matches[i].is_done;
	}
	dwarf_file_begin_batch(&d->main, l->count);
	dwarf_file_begin_batch(&d->alt, l->count);
	return vec_push(&p->batch.scopes, (struct scope){})
		       ?: functions_init(&p->functions, &p->batch, &d->main);
}

static void pass_deinit(struct pass *p)
{
	vec_deinit(&p->batch.targets);
	vec_deinit(&p->batch.scopes);
	vec_deinit(&p->batch.scratch);
	line_table_deinit(&p->lines);
	functions_deinit(&p->functions);
	free(p->matches);
}

int dwarf_lookup(struct dwarf *d, struct lookup *l, const uint32_t *symbols)
{
	_cleanup_(pass_deinit) struct pass p = {};
	int r = pass_init(&p, d, l, symbols) ?: read_units(&p) ?: functions_finish(&p.functions);
	// A section's error is more specific than the parse error that it causes.
	r = dwarf_file_end_batch(&d->main) ?: dwarf_file_end_batch(&d->alt) ?: r;
	for (size_t i = 0; r == 0 && i < l->count; i++)
		emit_frames(&p, i);
	return r;
}

int dwarf_find_all_files(struct dwarf *d)
{
	// Skeleton units require .debug_addr, so a file without it has none.
	if (!d->main.sections[DEBUG_ADDR].size)
		return 0;
	struct die root;
	int r;
	while ((r = dwarf_file_next_unit(&d->main, &root)) > 0) {
		struct unit split, *u = &d->main.units.items[d->main.units.count - 1];
		r = root.classes[AT_DWO_NAME] ? split_find(&d->split, d->search, u, &root, &split)
					      : 0;
		if (r < 0 && r != -ENOENT)
			break;
	}
	return r;
}

size_t dwarf_get_memory_usage(const struct dwarf *d)
{
	return dwarf_file_get_memory_usage(&d->main) + dwarf_file_get_memory_usage(&d->alt) +
	       dwarf_file_get_memory_usage(&d->split.dwarf) +
	       d->unit_ranges.count * sizeof(struct range);
}

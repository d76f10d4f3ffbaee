#include "uploader/symbolizer/symbolizer.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/sorted.h"
#include "uploader/profile/function_addresses.h"
#include "uploader/symbolizer/binary_match.h"
#include "uploader/symbolizer/file_cache.h"
#include "uploader/symbolizer/normalize.h"
#include "uploader/symbolizer/sources/dwarf/dwarf.h"
#include "uploader/symbolizer/sources/function_bounds.h"

struct symbolizer {
	struct symbol_context context;
	struct symbol_file_cache files;
	VEC(struct binary) binaries;
};

// The locations of one mapping that need symbolization.
struct mapping_task {
	struct profile *profile;
	struct mapping mapping;
	const struct binary *binary; // replaces the mapping's file; may be NULL
	bool is_kernel;
	VEC(uint32_t) locations;
	struct query query; // one address for each location
};

int symbolizer_new(const struct symbolizer_options *options, struct symbolizer **ret)
{
	_cleanup_(symbolizer_freep) struct symbolizer *s = calloc(1, sizeof(*s));
	if (!s || vec_reserve(&s->binaries, options->binary_count) < 0)
		return log_errno(-ENOMEM, "cannot symbolize frames");
	s->context.options = *options;
	int r = symbol_context_check(&s->context);
	for (size_t i = 0; r == 0 && i < options->binary_count; i++) {
		struct binary *b = &s->binaries.items[s->binaries.count++];
		*b = (struct binary){};
		r = symbol_file_open_program(options->binaries[i], &b->file);
	}
	if (r == 0)
		*ret = take_ptr(&s);
	return r;
}

void symbolizer_free(struct symbolizer *s)
{
	if (!s)
		return;
	symbol_file_cache_deinit(&s->files);
	vec_foreach(b, &s->binaries)
		symbol_file_free(b->file);
	vec_deinit(&s->binaries);
	symbol_context_deinit(&s->context);
	free(s);
}

static int rank_debug_file(const struct symbol_file *f)
{
	if (!f)
		return 0;
	int rank = !!elf_find_section_by_type(f->elf, SHT_SYMTAB) + 2 * elf_has_dwarf(f->elf);
	return rank ? 2 + rank : 1 + elf_has_function_bounds(f->elf);
}

// Returns the highest-ranked bundle: two spools can contain the same file, with and without DWARF.
static struct symbol_file *open_bundle(struct symbolizer *s, const struct mapping_task *t)
{
	const char *path = profile_get_string(t->profile, t->mapping.path);
	struct symbol_file *best = NULL;
	for (size_t i = 0; content_id_known(&t->mapping.content_id) && i < s->context.input_count;
	     i++) {
		struct file_range range;
		_cleanup_(symbol_file_freep) struct symbol_file *f = NULL;
		int r = input_open_bundle(s->context.inputs[i], &t->mapping.content_id, &range)
				?: symbol_file_adopt(&range, path, &f);
		if (r < 0 && r != -ENOENT)
			symbol_context_warn(&s->context,
					    "%s: cannot read its symbols in the spool: %s", path,
					    r == -EBADMSG ? "they are damaged" : strerror(-r));
		if (rank_debug_file(f) > rank_debug_file(best)) {
			symbol_file_free(best);
			best = take_ptr(&f);
		}
	}
	return best;
}

// Leaves *ret NULL unless a file is verified to match the mapping.
static int open_object(struct symbolizer *s, const struct mapping_task *t, struct object **ret)
{
	const struct profile *p = t->profile;
	const struct mapping *m = &t->mapping;
	_cleanup_(symbol_file_freep) struct symbol_file *f = open_bundle(s, t);
	struct object_origin origin = { f ? &m->content_id : NULL, t->is_kernel };
	if (t->binary && rank_debug_file(t->binary->file) >= rank_debug_file(f)) {
		symbol_file_free(take_ptr(&f));
		origin.bundle_id = NULL;
		int r = symbol_file_duplicate(&t->binary->file->elf->file, t->binary->file->path,
					      &f);
		if (r < 0)
			return r;
	}
	if (!f && !t->is_kernel && mapping_open_original(p, m, &f) < 0)
		debug_find_by_build_id(&s->context, profile_get_string(p, m->gnu_build_id),
				       profile_get_string(p, m->path), &f);
	return f && (origin.bundle_id || t->binary || mapping_matches_layout(m, f))
		       ? object_new(&s->context, &f, origin, ret)
		       : 0;
}

static void set_lines(struct profile *p, uint32_t location, struct query_result a)
{
	// Go's runtime elides generated wrappers from tracebacks, unless no other frame remains.
	bool has_non_wrapper = false;
	for (size_t i = 0; i < a.frame_count; i++)
		has_non_wrapper |= !a.frames[i].is_wrapper;

	struct line lines[INLINE_DEPTH_MAX];
	size_t count = 0;
	size_t count_max = p->locations.items[location].type == FRAME_GO_LOGICAL ? 1 : SIZE_MAX;
	for (size_t i = 0; i < a.frame_count && count < count_max; i++) {
		const struct source_frame *f = &a.frames[i];
		if (!f->function || (f->is_wrapper && has_non_wrapper))
			continue;
		struct function function = {
			.name = profile_add_string(
				p, result_block_get_display_string(a.block, f->function)),
			.system_name = profile_add_string(
				p, result_block_get_string(a.block, f->function)),
			.file = profile_add_string(p, result_block_get_string(a.block, f->file)),
			.start_line = f->start_line,
		};
		lines[count++] = (struct line){ profile_add_function(p, &function), f->line,
						f->column, f->discriminator };
	}
	if (count)
		profile_set_lines(p, location, lines, count);
	else if (a.function_offset_plus_one)
		profile_set_function_address(p, &p->locations.items[location],
					     p->locations.items[location].address -
						     (a.function_offset_plus_one - 1));
	if (a.is_go || a.is_dotnet)
		p->locations.items[location].type = a.is_go ? FRAME_GO : FRAME_DOTNET;
}

// Hashes everything that determines which file the mapping is symbolized from.
static int compute_mapping_key(const struct mapping_task *t, struct cache_key *ret)
{
	const struct mapping *m = &t->mapping;
	const string_id ids[] = { m->gnu_build_id, m->go_build_id, m->htlhash, m->path };
	_cleanup_(buffer_deinit) struct buffer text = {};
	buffer_append(&text, &m->content_id, sizeof(m->content_id));
	buffer_le(&text, m->bundle, 4);
	buffer_le(&text, (uintptr_t)t->binary, 8);
	for (size_t i = 0; !content_id_known(&m->content_id) && i < ARRAY_SIZE(ids); i++)
		buffer_printf(&text, "%s\n", profile_get_string(t->profile, ids[i]));
	return cache_key_compute(&text, ret);
}

static int resolve_missing(struct symbolizer *s, struct mapping_task *t,
			   struct symbol_file_cache_entry *e)
{
	int r = e->object ? 0 : open_object(s, t, &e->object);
	e->has_no_file = !e->object;
	if (!e->object)
		return r;
	vec_foreach(q, &t->query.addresses)
		q->address = mapping_translate_address(&t->mapping, object_get_file(e->object),
						       q->address);
	return object_resolve_query(e->object, &e->store, &t->query);
}

// Returns NULL when out of memory.
static struct symbol_file_cache_entry *get_cache_entry(struct symbolizer *s,
						       const struct mapping_task *t)
{
	struct cache_key key;
	return compute_mapping_key(t, &key) < 0 ? NULL : symbol_file_cache_get(&s->files, &key);
}

static int run_task(struct symbolizer *s, struct mapping_task *t)
{
	struct symbol_file_cache_entry *e = get_cache_entry(s, t);
	if (!e)
		return -ENOMEM;
	bool is_direct = t->mapping.space == ADDRESS_ELF;
	int r = is_direct ? result_store_query(&e->store, &t->query) : 0;
	bool has_misses = r == 0 && !e->has_no_file && (!is_direct || t->query.missing.count);
	if (has_misses)
		r = resolve_missing(s, t, e);
	for (size_t i = 0; r == 0 && i < t->query.results.count; i++)
		set_lines(t->profile, t->locations.items[i], t->query.results.items[i]);
	if (has_misses)
		symbol_file_cache_trim(&s->files, e);
	return r;
}

// Imported frames are left unchanged, unless they have only a function name without a line number.
static bool needs_symbolization(const struct profile *p, const struct location *l)
{
	const struct mapping *m = &p->mappings.items[l->mapping];
	const struct line *line = &p->lines.items[l->first_line];
	bool is_machine_code = l->type == FRAME_UNKNOWN || l->type == FRAME_NATIVE ||
			       l->type == FRAME_KERNEL || l->type == FRAME_GO ||
			       l->type == FRAME_GO_LOGICAL;
	if (!l->mapping || m->space == ADDRESS_OFFSET || !is_machine_code)
		return false;
	return !l->line_count || (m->space == ADDRESS_FOREIGN && l->line_count == 1 && !line->line);
}

// Returns the matching --binary with the most debug information, or NULL.
static const struct binary *choose_binary(struct symbolizer *s, const struct profile *p,
					  uint32_t mapping)
{
	const struct binary *best = NULL;
	vec_foreach(b, &s->binaries) {
		if (!binary_matches_mapping(b, p, mapping))
			continue;
		b->is_used = true;
		best = best && rank_debug_file(best->file) >= rank_debug_file(b->file) ? best : b;
	}
	return best;
}

int symbolizer_check_binaries(struct symbolizer *s, struct profile *p)
{
	if (p->locations.count <= 1)
		return 0;
	if (s->binaries.count > 1 && p->mappings.count == 1) {
		log_error("the profile has no mappings, so it accepts only one --binary");
		return -EINVAL;
	}
	if (s->binaries.count && p->mappings.count == 1 &&
	    binary_synthesize_mapping(s->binaries.items, p) < 0)
		return -ENOEXEC;
	vec_foreach(b, &s->binaries) {
		for (uint32_t mapping = 1; !b->is_used && mapping < p->mappings.count; mapping++)
			b->is_used = binary_matches_mapping(b, p, mapping);
		if (!b->is_used) {
			binary_log_mismatch(b, p);
			return -ENOEXEC;
		}
	}
	return 0;
}

static void task_deinit(struct mapping_task *t)
{
	vec_deinit(&t->locations);
	query_deinit(&t->query);
}

static int symbolize_new_locations(struct symbolizer *s, struct profile *p)
{
	_cleanup_vec_ VEC(uint64_t) pending = {}; // the mapping, then the location
	for (size_t i = p->symbolized_location_count; i < p->locations.count; i++)
		if (needs_symbolization(p, &p->locations.items[i]) &&
		    vec_push(&pending, (uint64_t)p->locations.items[i].mapping << 32 | i) < 0)
			return -ENOMEM;
	p->symbolized_location_count = p->locations.count;

	int r = vec_sort_by_key(&pending);
	for (size_t next = 0; r == 0 && next < pending.count;) {
		uint32_t mapping = pending.items[next] >> 32;
		_cleanup_(task_deinit) struct mapping_task t = { p, p->mappings.items[mapping] };
		for (; r == 0 && next < pending.count && pending.items[next] >> 32 == mapping;
		     next++) {
			const struct location *l =
				&p->locations.items[(uint32_t)pending.items[next]];
			t.is_kernel |= l->type == FRAME_KERNEL;
			r = vec_push(&t.locations, pending.items[next])
				    ?: query_add(&t.query, l->address);
		}
		t.binary = choose_binary(s, p, mapping);
		r = r ?: run_task(s, &t);
	}
	return r ?: p->failed ? -ENOMEM : 0;
}

int symbolizer_symbolize_profile(struct symbolizer *s, struct profile *p,
				 struct input *const *inputs, size_t input_count)
{
	int r = symbolizer_check_binaries(s, p);
	if (r < 0)
		return r;
	symbol_file_cache_expire(&s->files, clock_ns(CLOCK_MONOTONIC));
	s->context.inputs = inputs;
	s->context.input_count = input_count;
	normalize_imported_names(p, p->symbolized_location_count, s->context.options.no_demangle);
	for (size_t i = p->symbolized_location_count;
	     s->context.options.elf_symbols && i < p->locations.count; i++)
		profile_set_lines(p, i, NULL, 0); // imported frames have source positions
	r = symbolize_new_locations(s, p);
	s->context.input_count = 0;
	return r < 0 ? log_errno(r, "cannot symbolize frames") : 0;
}

int symbolizer_find_source_checksum(struct symbolizer *s, struct profile *p, uint32_t location,
				    struct input *const *inputs, size_t input_count,
				    struct source_checksum *checksum)
{
	const struct location *l = &p->locations.items[location];
	struct mapping_task t = { p, p->mappings.items[l->mapping],
				  choose_binary(s, p, l->mapping) };
	struct symbol_file_cache_entry *e = get_cache_entry(s, &t);
	if (!e)
		return -ENOMEM;
	s->context.inputs = inputs;
	s->context.input_count = input_count;
	int r = e->object || e->has_no_file ? 0 : open_object(s, &t, &e->object);
	if (e->object) {
		uint64_t address = mapping_translate_address(&t.mapping, object_get_file(e->object),
							     l->address);
		r = object_find_source_checksum(e->object, address, checksum);
	}
	s->context.input_count = 0;
	symbol_file_cache_trim(&s->files, e);
	return r == -ENOMEM ? r : 0;
}

void symbolizer_release_memory(struct symbolizer *s)
{
	symbol_file_cache_release_memory(&s->files);
}

struct debug_file_collector {
	int (*callback)(void *context, const char *name, const struct file_range *file);
	void *context;
	int error;
};

static void collect_debug_file(void *context, const char *name, const struct symbol_file *file)
{
	struct debug_file_collector *c = context;
	c->error = c->error ?: c->callback(c->context, name, &file->elf->file);
}

int symbolizer_find_debug_files(struct symbolizer *s, const struct file_range *bundle,
				const char *original_path,
				int (*callback)(void *context, const char *name,
						const struct file_range *file),
				void *context)
{
	// A corrupt bundle has no debug files to find. Symbolization reports the error later.
	_cleanup_(symbol_file_freep) struct symbol_file *program = NULL, *separate = NULL;
	if (symbol_file_duplicate(bundle, original_path, &program) < 0 ||
	    !program->elf->segment_count || streq(original_path, "[kernel]"))
		return 0;
	struct debug_file_collector c = { callback, context };
	struct debug_search search = { &s->context, program, .on_found = collect_debug_file,
				       .on_found_context = &c };
	if (!elf_has_dwarf(program->elf))
		debug_find_separate(&search, &separate);

	const struct symbol_file *dwarf_source = separate ?: program;
	_cleanup_(dwarf_freep) struct dwarf *dwarf = NULL;
	if (elf_has_dwarf(dwarf_source->elf) && dwarf_new(dwarf_source, &search, &dwarf) == 0)
		dwarf_find_all_files(dwarf);
	return c.error;
}

#include "uploader/symbolizer/object.h"

#include <ctype.h>
#include <sys/stat.h>

#include "uploader/symbolizer/cache/disk_cache.h"
#include "uploader/symbolizer/core/demangle.h"
#include "uploader/symbolizer/sources/dotnet.h"
#include "uploader/symbolizer/sources/dwarf/dwarf.h"
#include "uploader/symbolizer/sources/function_bounds.h"
#include "uploader/symbolizer/sources/go.h"
#include "uploader/symbolizer/sources/icf.h"
#include "uploader/symbolizer/sources/minidebug.h"
#include "uploader/symbolizer/sources/symbol_offsets.h"
#include "uploader/symbolizer/sources/symtab.h"

// Increment the number when the block layout or the result for any address changes.
#define RESULTS_VERSION BOBBIN_VERSION " 6"

#define UNSYMBOLIZED_FRAMES "some frames have no names"

struct object {
	struct debug_search search;
	struct symbol_file *file, *separate, *minidebug;
	const struct symbol_file *dwarf_source; // `file`, `separate` or NULL
	struct cache_key key;

	struct symtab *symtab; // NULL until the sources are opened
	struct go_symbols *go;
	struct dwarf *dwarf;
};

// Hashing an entire file would cost more than a warm lookup, so without `id` the inode and ctime
// identify the contents.
static void append_file_identity(const struct symbol_file *f, const struct content_id *id,
				 struct buffer *out)
{
	struct stat st = {};
	if (id)
		buffer_append(out, id, sizeof(*id));
	else
		fstat(f->elf->file.fd, &st);
	uint64_t inode_fields[] = { st.st_dev, st.st_ino, st.st_ctim.tv_sec, st.st_ctim.tv_nsec,
				    id ? 0 : f->elf->file.offset };
	buffer_append(out, inode_fields, sizeof(inode_fields));
	buffer_append(out, f->identity.htlhash, HTLHASH_SIZE);
	buffer_append(out, f->identity.gnu_build_id, GNU_BUILD_ID_MAX);
}

// The key omits the files that the DWARF refers to, because it refers to them by ID.
static int compute_key(struct object *o, const struct content_id *bundle_id)
{
	const struct symbolizer_options *options = &o->search.context->options;
	_cleanup_(buffer_deinit) struct buffer text = {};
	buffer_printf(&text, RESULTS_VERSION " %d %d", options->no_inlines, options->no_demangle);
	append_file_identity(o->file, bundle_id, &text);
	if (o->separate)
		append_file_identity(o->separate, NULL, &text);
	return cache_key_compute(&text, &o->key);
}

int object_new(struct symbol_context *context, struct symbol_file **file,
	       struct object_origin origin, struct object **ret)
{
	_cleanup_(object_freep) struct object *o = calloc(1, sizeof(*o));
	if (!o)
		return -ENOMEM;
	o->file = take_ptr(file);
	o->search = (struct debug_search){ context, o->file };
	if (elf_has_dwarf(o->file->elf))
		o->dwarf_source = o->file;
	else if (!origin.is_kernel && debug_find_separate(&o->search, &o->separate) == 0 &&
		 elf_has_dwarf(o->separate->elf))
		o->dwarf_source = o->separate;
	int r = compute_key(o, origin.bundle_id);
	if (r == 0)
		*ret = take_ptr(&o);
	return r;
}

void object_free(struct object *o)
{
	if (!o)
		return;
	dwarf_free(o->dwarf);
	go_symbols_free(o->go);
	symtab_free(o->symtab);
	symbol_file_free(o->minidebug);
	symbol_file_free(o->separate);
	symbol_file_free(o->file);
	free(o);
}

const struct symbol_file *object_get_file(const struct object *o)
{
	return o->file;
}

bool object_has_dwarf(const struct object *o)
{
	return o->dwarf;
}

bool object_is_complete(const struct object *o)
{
	return o->dwarf_source && !o->search.is_incomplete;
}

static const char *describe_error(int error)
{
	switch (error) {
	case -EBADMSG:
		return "is damaged";
	case -EFBIG:
	case -ETIME:
		return "is damaged or exceeds the size limits";
	case -ENOMEM:
		return "exceeds the available memory";
	case -ENOTSUP:
		return "is in an unknown format";
	}
	return "cannot be read";
}

// Does nothing unless `error` is negative. -ENOENT, an absent source, is not an error.
static void warn_on_error(struct object *o, const struct symbol_file *f, int error,
			  const char *source, const char *consequence)
{
	if (error >= 0 || error == -ENOENT)
		return;
	o->search.is_incomplete = true;
	symbol_context_warn(o->search.context, "%s: its %s %s, so %s", f->path, source,
			    describe_error(error), consequence);
}

static void handle_dwarf_error(struct object *o, int error)
{
	warn_on_error(o, o->dwarf_source, error, "debug data", "its frames have no lines");
	if (error < 0)
		dwarf_free(take_ptr(&o->dwarf));
}

static int open_sources(struct object *o)
{
	warn_on_error(o, o->file, go_symbols_new(o->file->elf, &o->go), "Go table",
		      UNSYMBOLIZED_FRAMES);
	if (o->dwarf_source)
		handle_dwarf_error(o, dwarf_new(o->dwarf_source, &o->search, &o->dwarf));
	if (!o->separate)
		warn_on_error(o, o->file, minidebug_open(o->file, &o->minidebug), ".gnu_debugdata",
			      UNSYMBOLIZED_FRAMES);

	const struct symbol_file *other = o->separate ?: o->minidebug;
	return symtab_new(o->file->elf, other ? other->elf : NULL, &o->symtab);
}

// Returns the offset of the suffix that marks a compiler-generated clone or split-off part of a
// function, or the length of `name`.
static size_t get_length_without_clone_suffix(const char *name)
{
	static const char *const suffixes[] = { ".constprop.", ".isra.", ".part.",
						".lto_priv.",  ".llvm.", ".cold." };
	for (const char *dot = name; (dot = strchr(dot, '.')); dot++)
		for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++) {
			const char *number = skip_prefix(dot, suffixes[i]);
			if ((number && isdigit((unsigned char)*number)) || streq(dot, ".cold"))
				return dot - name;
		}
	return strlen(name);
}

static uint32_t strip_clone_suffix(struct lookup *l, uint32_t symbol)
{
	const char *text = interner_key(&l->strings, symbol);
	size_t length = get_length_without_clone_suffix(text);
	if (!text[length])
		return symbol;
	_cleanup_free_ char *copy = strdup(text); // interning may reallocate `text`
	return copy ? lookup_add_string(l, copy, length) : symbol;
}

// DWARF's name for a C function is often an internal alias, and for a static C++ function it lacks
// the scope and parameters. So `dwarf_name` is preferred only if it is mangled, or if `symbol` is a
// clone of it such as f.part.0.
static uint32_t choose_outermost_name(struct lookup *l, uint32_t dwarf_name, uint32_t symbol)
{
	if (!symbol || !dwarf_name || symbol == dwarf_name)
		return symbol ?: dwarf_name;
	const char *name = interner_key(&l->strings, dwarf_name);
	const char *suffix = skip_prefix(interner_key(&l->strings, symbol), name);
	return is_mangled(name) || (suffix && *suffix == '.') ? dwarf_name
							      : strip_clone_suffix(l, symbol);
}

// The line numbers belong to the folded function that DWARF describes, so its name is preferred.
static uint32_t make_folded_name(struct lookup *l, uint32_t dwarf_name, uint32_t symbol)
{
	bool is_c = !is_mangled(interner_key(&l->strings, symbol));
	uint32_t name =
		is_c && dwarf_name ? dwarf_name : choose_outermost_name(l, dwarf_name, symbol);
	_cleanup_(buffer_deinit) struct buffer folded_name = {};
	buffer_printf(&folded_name, "%s" ICF_SUFFIX, (const char *)interner_key(&l->strings, name));
	l->failed |= folded_name.failed;
	return folded_name.failed
		       ? 0
		       : lookup_add_string(l, (const char *)folded_name.data, folded_name.size);
}

static int query_sources(struct object *o, struct lookup *l)
{
	if (o->search.context->options.elf_symbols) {
		const struct symbol_file *f = o->separate ?: o->file;
		warn_on_error(o, f, symbol_offsets_lookup(f->elf, l), "symbol table",
			      UNSYMBOLIZED_FRAMES);
		return 0;
	}
	if (o->go)
		warn_on_error(o, o->file, go_symbols_lookup(o->go, l), "Go table",
			      UNSYMBOLIZED_FRAMES);
	for (size_t i = 0; i < l->count; i++)
		l->results[i].is_go = lookup_is_resolved(l, i);
	warn_on_error(o, o->file, dotnet_symbols_lookup(o->file->elf, l), "list of .NET methods",
		      UNSYMBOLIZED_FRAMES);

	_cleanup_free_ uint32_t *symbols = calloc(l->count, sizeof(*symbols));
	_cleanup_free_ bool *is_folded = calloc(l->count, sizeof(*is_folded));
	if (!symbols || !is_folded || symtab_lookup(o->symtab, l, symbols, is_folded) < 0)
		return -ENOMEM;
	if (symtab_is_damaged(o->symtab))
		warn_on_error(o, o->file, -EBADMSG, "symbol table", UNSYMBOLIZED_FRAMES);
	if (o->dwarf)
		handle_dwarf_error(o, dwarf_lookup(o->dwarf, l,
						   symtab_has_locals(o->symtab) ? symbols : NULL));
	for (size_t i = 0; i < l->count; i++) {
		struct lookup_result a = l->results[i];
		if (a.frame_count) {
			struct source_frame *f =
				&l->frames.items[a.first_frame + a.frame_count - 1];
			f->function = (is_folded[i] ? make_folded_name : choose_outermost_name)(
				l, f->function, symbols[i]);
		} else if (symbols[i]) {
			uint32_t name =
				is_folded[i] ? make_folded_name(l, 0, symbols[i]) : symbols[i];
			lookup_set_result(l, i, &(struct source_frame){ name }, 1);
		}
	}
	function_bounds_lookup(o->file->elf, l);
	return 0;
}

// Lookups in symbol tables and in the pclntab are about as fast as the disk cache.
static bool uses_cache(const struct object *o)
{
	const struct symbolizer_options *options = &o->search.context->options;
	return o->dwarf_source && !options->no_cache && !options->elf_symbols;
}

static int resolve_addresses(struct object *o, const uint64_t *addresses, size_t count,
			     struct result_store *store)
{
	struct symbol_context *c = o->search.context;
	_cleanup_(lookup_deinit) struct lookup l = { addresses, count, c->options.no_inlines };
	_cleanup_(result_block_deinit) struct result_block block = {};
	int r = (o->symtab ? 0 : open_sources(o))
			?: lookup_init(&l)
			?: query_sources(o, &l) ?: result_block_finalize(&l, c->options.no_demangle, &block);
	if (r < 0)
		return r;
	// Results that a missing file would improve are not persisted, because it may be installed
	// later.
	if (uses_cache(o) && !o->search.is_incomplete)
		disk_cache_append(&c->cache, &o->key, &block);
	return result_store_add(store, &block);
}

int object_resolve_query(struct object *o, struct result_store *store, struct query *q)
{
	if (memcmp(&store->key, &o->key, sizeof(o->key)) != 0) {
		result_store_deinit(store);
		store->key = o->key;
		if (uses_cache(o) && disk_cache_load(&o->search.context->cache, &o->key, store) < 0)
			return -ENOMEM;
	}
	int r = result_store_query(store, q);
	if (r < 0 || !q->missing.count)
		return r;
	return resolve_addresses(o, q->missing.items, q->missing.count, store)
		       ?: result_store_query(store, q);
}

int object_find_source_checksum(struct object *o, uint64_t address,
				struct source_checksum *checksum)
{
	if (!o->dwarf_source)
		return 0;
	_cleanup_(lookup_deinit) struct lookup l = { &address, 1,
						     o->search.context->options.no_inlines,
						     checksum };
	return (o->symtab ? 0 : open_sources(o)) ?: lookup_init(&l) ?: query_sources(o, &l);
}

bool object_release_memory(struct object *o)
{
	if (o->go)
		go_symbols_release_memory(o->go);
	return o->go;
}

size_t object_get_memory_usage(const struct object *o)
{
	return (o->symtab ? symtab_get_memory_usage(o->symtab) : 0) +
	       (o->go ? go_symbols_get_memory_usage(o->go) : 0) +
	       (o->dwarf ? dwarf_get_memory_usage(o->dwarf) : 0) +
	       (o->minidebug ? o->minidebug->elf->file.size : 0);
}

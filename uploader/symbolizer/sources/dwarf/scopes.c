#include "uploader/symbolizer/sources/dwarf/scopes.h"

#include "common/sorted.h"

#define NESTING_MAX 4096

// One ancestor DIE on the traversal stack. `scope` is 0 outside the code that contains targets.
struct level {
	uint32_t scope;
	uint16_t inline_depth;
	bool is_in_function;
};

struct walk {
	const struct unit *unit;
	struct batch *batch;
	struct line_table *lines;
	struct functions *functions;
	bool is_loaded;
	size_t unassigned_count; // targets without a function
};

// Assigns the targets within the ranges of `die` to a new scope. A subprogram receives those
// without a scope. An inlined subroutine receives those within `parent`: scopes are numbered in
// traversal order, so these have the scope `parent` or a higher one. Returns 1 if any was assigned.
static int assign_targets(struct walk *w, const struct die *die, uint32_t parent)
{
	struct batch *b = w->batch;
	b->scratch.count = 0;
	int r = die_read_ranges(w->unit, die, b->code, &b->scratch);
	if (r < 0)
		return r;

	struct target *end = b->targets.items + b->targets.count;
	vec_foreach(range, &b->scratch) {
		struct target *first =
				      b->targets.items + vec_lower_bound(&b->targets, range->start),
			      *t;
		for (t = first; t < end && t->address < range->end; t++) {
			if (parent ? t->scope < parent : t->scope != 0)
				continue;
			w->unassigned_count -= !t->scope;
			t->scope = b->scopes.count;
			r = 1;
		}
		if (!dwarf_file_charge_steps(w->unit->program, t - first))
			return -ETIME;
	}
	return r;
}

// Leaves *ret unchanged unless `die` contains targets.
static int enter_scope(struct walk *w, const struct die *die, struct level parent,
		       struct level *ret)
{
	struct batch *b = w->batch;
	int r = assign_targets(w, die, parent.scope);
	if (r <= 0)
		return r;
	if (parent.inline_depth == INLINE_DEPTH_MAX ||
	    b->scopes.count > 64 * (b->lookup->count + INLINE_DEPTH_MAX))
		return -EFBIG;

	struct scope scope = { .parent = parent.scope };
	r = 0;
	if (parent.scope) {
		scope.call.line = die_get_number(die, AT_CALL_LINE);
		scope.call.column = die_get_number(die, AT_CALL_COLUMN);
		scope.call.discriminator = die_get_number(die, AT_CALL_DISCRIMINATOR);
		if (die->classes[AT_CALL_FILE])
			r = line_table_get_path(w->lines, die->numbers[AT_CALL_FILE], b,
						&scope.call.file);
	}
	if (r == 0 && !(parent.scope && b->lookup->no_inlines))
		r = functions_add(w->functions, w->unit, w->is_loaded, die, &scope.function);
	*ret = (struct level){ b->scopes.count, parent.inline_depth + 1 };
	return r ?: vec_push(&b->scopes, scope);
}

// Sets *ret to the level for the children of `die`.
static inline int visit_die(struct walk *w, const struct die *die, struct level parent,
			    struct level *ret)
{
	*ret = die->kind == DIE_BLOCK ? parent : (struct level){};
	if (!die->has_code)
		return 0;
	if (die->kind == DIE_SUBPROGRAM)
		return enter_scope(w, die, (struct level){}, ret);
	if (die->kind != DIE_INLINED || !parent.scope)
		return 0;
	int r = enter_scope(w, die, parent, ret);
	if (w->batch->lookup->no_inlines)
		*ret = (struct level){}; // only this call site is needed
	return r;
}

// Which DIEs' children a traversal reads, in addition to those of namespaces and of scopes with
// targets. It skips the others where DW_AT_sibling allows.
enum search_extent {
	SEARCH_TOP_LEVEL,
	SEARCH_FUNCTIONS, // GCC nests lambdas, local classes and nested functions here
	SEARCH_ALL,
};

static bool should_visit_children(enum search_extent extent, const struct die *die,
				  struct level level)
{
	return level.scope || die->kind == DIE_NAMESPACE || die->kind == DIE_UNIT ||
	       extent == SEARCH_ALL ||
	       (extent == SEARCH_FUNCTIONS && level.is_in_function && die->kind != DIE_INLINED);
}

static int walk_unit(struct walk *w, enum search_extent extent)
{
	const struct unit *u = w->unit;
	struct level levels[NESTING_MAX];
	size_t depth = 0, open_scopes = 0;
	levels[0] = (struct level){};
	for (uint64_t offset = u->root_off;
	     offset < u->end && (w->unassigned_count || open_scopes);) {
		struct die die;
		struct level level;
		int r = die_read_partial(u, offset, levels[depth].scope, &die)
				?: visit_die(w, &die, levels[depth], &level);
		if (r < 0)
			return r;
		offset = die.next_off;
		level.is_in_function = levels[depth].is_in_function || die.kind == DIE_SUBPROGRAM;
		if (die.kind == DIE_UNDEFINED) {
			if (depth <= 1)
				break;
			open_scopes -= levels[depth--].scope != 0;
		} else if (!die.has_children) {
			continue;
		} else if (die.sibling_off >= offset &&
			   !should_visit_children(extent, &die, level)) {
			offset = die.sibling_off;
		} else if (depth + 1 < NESTING_MAX) {
			levels[++depth] = level;
			open_scopes += level.scope != 0;
		} else {
			return -EFBIG;
		}
	}
	return 0;
}

// False for padding, and for a C++ thunk, which has a top-level DIE or none.
static bool may_be_nested(const struct batch *b, const struct target *t)
{
	if (!b->symbols)
		return true;
	const char *symbol = interner_key(&b->lookup->strings, b->symbols[t->index]);
	return *symbol && !skip_prefix(symbol, "_ZT");
}

static bool has_unassigned_target(const struct batch *b)
{
	for (const struct target *t = b->targets.items; t < b->targets.items + b->targets.count;
	     t++)
		if (!t->scope && may_be_nested(b, t))
			return true;
	return false;
}

int scopes_find(const struct unit *u, struct batch *b, struct line_table *lines,
		struct functions *functions)
{
	unit_enter(u);
	struct walk w = { u, b, lines, functions, unit_load(u), b->targets.count };
	int r = walk_unit(&w, SEARCH_TOP_LEVEL);
	for (enum search_extent extent = SEARCH_FUNCTIONS;
	     r == 0 && extent <= SEARCH_ALL && has_unassigned_target(b); extent++)
		r = walk_unit(&w, extent);
	return r;
}

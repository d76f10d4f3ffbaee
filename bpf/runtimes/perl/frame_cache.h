// Records one Perl frame, and caches its code record and line.
//
// A cache entry is keyed by a sub and one of its statements (COP). cop_seq is never the same in two
// compilations by one interpreter, so reading the COP validates an entry's location. A sub can be
// renamed at any time, so the CV is read too.
#pragma once

#include "bpf/runtimes/perl/code_record.h"

#define PERL_FRAME_CACHE_ENTRIES 8192
#define PERL_OPS_PER_SEARCH 1024
#define PERL_OPS_PER_SAMPLE 4096
#define PERL_OP_HAS_CHILDREN 4
#define PERL_SLAB_HEAD_OFFSET 8

// Results in addition to STEP_* and enum truncation.
enum {
	PERL_CACHE_MISS = STEP_NATIVE + 16,
	PERL_HIDDEN, // the frame is being entered or left, and is omitted
};

DEFINE_CACHE(perl_frame_cache, struct perl_cache_entry, PERL_FRAME_CACHE_ENTRIES)

struct perl_callback_context {
	struct walk *walk;
	const struct perl_layout *layout;
};

// ---- Lines

static long perl_search_callback(__u32 index, struct perl_callback_context *c)
{
	struct perl_walk *p = &c->walk->perl;
	struct perl_op_search *s = &p->search;
	const struct perl_op *op = (void *)c->walk->vma.words;
	p->ops_read++;
	if (user_read(c->walk->vma.words, offsetof(struct perl_op, file), s->op))
		return 1;
	if (!op->type && op->target == c->layout->op_nextstate)
		s->line = op->line;
	if (op->next == p->return_op && op->type != c->layout->op_scope) {
		p->cop.line = s->line;
		return 1;
	}

	__u64 depth = s->branch_count;
	if (index && op->has_sibling) {
		if (depth >= PERL_BRANCHES_MAX)
			return 1;
		s->branches[depth++] = (typeof(s->branches[0])){ op->sibling, s->line };
	}
	s->op = op->first_child;
	if (!(op->flags & PERL_OP_HAS_CHILDREN)) {
		depth--;
		barrier_var(depth);
		if (depth >= PERL_BRANCHES_MAX)
			return 1;
		s->op = s->branches[depth].op;
		s->line = s->branches[depth].line;
	}
	s->branch_count = depth;
	return 0;
}

// The only statement of a block has its COP optimized away: it never becomes PL_curcop, but stays
// in the op tree. Like caller(), this uses the line of the last such COP before the call. Returns
// false if the sample's budget of ops is exhausted, so that a later sample retries.
static __always_inline bool perl_refine_line(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	if (!p->return_op || !p->cop.has_sibling)
		return true;
	if (p->ops_read > PERL_OPS_PER_SAMPLE)
		return false;
	p->search.op = p->cop.sibling;
	p->search.line = p->cop.line;
	p->search.branch_count = 0;
	bpf_loop(PERL_OPS_PER_SEARCH, perl_search_callback, &(struct perl_callback_context){ w, l },
		 0);
	return true;
}

// OPSLOT
struct perl_slot {
	__u16 size, offset; // in words
	struct perl_op op;
};

// Returns the head of the slab list that contains `op`, or 0. All ops of one sub, file or eval
// string share a list.
static __always_inline __u64 perl_get_head_slab(struct walk *w, const struct perl_layout *l,
						__u64 op)
{
	__u64 slot_address = op - offsetof(struct perl_slot, op);
	const struct perl_slot *slot = perl_load(w, struct perl_slot, slot_address);
	if (!slot->op.in_slab)
		return 0;
	return user_read_word(slot_address - 8 * slot->offset - l->slab_slots +
			      PERL_SLAB_HEAD_OFFSET);
}

// Returns whether the current COP belongs to the frame. The innermost frame may not have reached
// its first statement, may still have the COP of a sub that died, or may be an eval that is freeing
// its COPs.
static __always_inline bool perl_frame_owns_cop(struct walk *w, const struct perl_layout *l)
{
	const struct perl_walk *p = &w->perl;
	const struct perl_op *op = &p->cop;
	if (!op->function) // PL_compiling, valid only for the innermost compilation
		return !p->sub && !p->outside_compilation && !p->in_leave_scope;
	if (op->type && (__u32)(op->type - l->op_nextstate) > 1) // the next type is OP_DBSTATE
		return false;
	if (!p->innermost)
		return true;
	if (p->in_leave_scope && p->kind == PERL_CODE_EVAL && p->call.type & PERL_EVAL_IS_REAL)
		return false;
	__u64 slab = p->frame_op ? perl_get_head_slab(w, l, p->frame_op) : 0;
	return slab ? slab == perl_get_head_slab(w, l, p->cop_address) : !p->sub;
}

// ---- Frame cache

// Renaming a sub gives it a new GV, which it then owns.
static __always_inline __u64 perl_get_name_key(const struct perl_cv_body *sub)
{
	return hash_word(sub->glob, sub->flags & (PERL_CVF_CVGV_RC | PERL_CVF_NAMED));
}

// Records the frame from the cache, or returns PERL_CACHE_MISS.
static __always_inline int perl_record_cached_frame(struct walk *w)
{
	struct perl_cache_entry *entry = &w->perl.cache_entry;
	const struct perl_cache_entry *slot = perl_frame_cache_at(w->perl.cache_key);
	if (!slot)
		return TRUNCATED_RUNTIME;
	cache_copy(entry, slot, sizeof(*entry));
	if (entry->key != w->perl.cache_key || !code_is_cached(entry->serial) ||
	    (entry->body &&
	     perl_get_name_key(perl_load(w, struct perl_cv_body, entry->body)) != entry->name_key))
		return PERL_CACHE_MISS;
	return code_frame_push(w, entry->serial, entry->line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

// Reads the CV of a frame that missed the cache, and retries with the key of a closure if it is
// one. Returns the same values as perl_record_cached_frame().
static __always_inline int perl_record_cached_sub(struct walk *w, const struct perl_layout *l)
{
	struct perl_walk *p = &w->perl;
	const struct perl_sv *value = perl_load(w, struct perl_sv, p->sub);
	__u8 type = value->flags & PERL_TYPE_MASK;
	if (type != PERL_TYPE_CV && type != PERL_TYPE_FORMAT) // partly initialized context
		return p->innermost ? PERL_HIDDEN : TRUNCATED_RUNTIME;
	p->body = value->body;
	const struct perl_cv_body *sub = perl_load(w, struct perl_cv_body, p->body);
	p->name_key = perl_get_name_key(sub);
	__u64 flags = sub->flags, cv_glob = sub->glob;
	p->frame_op = sub->root;
	p->glob = p->name = p->package = 0;
	if (flags & PERL_CVF_LEXICAL)
		p->kind = PERL_CODE_LEXICAL_SUB;
	if (flags & PERL_CVF_NAMED) {
		p->name = cv_glob;
		p->package = perl_get_package_name(w, l, sub->package);
		return PERL_CACHE_MISS;
	}
	p->glob = perl_get_effective_glob(w, cv_glob);
	if (!(flags & PERL_CVF_CVGV_RC))
		return PERL_CACHE_MISS;

	// Closures share COPs and reuse each other's addresses, and each can be renamed. They use a
	// separate key, which includes the name unless that is the original __ANON__.
	p->body = 0;
	if (p->glob != cv_glob || !(flags & PERL_CVF_ANON))
		perl_read_names_from_glob(w, l);
	p->cache_key = hash_word(p->cache_key, perl_get_name_hash(p->name));
	p->cache_key = hash_word(p->cache_key, perl_get_name_hash(p->package));
	return perl_record_cached_frame(w);
}

// Sends the code record that was built, caches it if `is_cacheable`, and records its frame.
static __always_inline int perl_send_and_record_frame(struct walk *w, bool is_cacheable)
{
	__u64 content_hash = code_record_hash(w),
	      serial = code_record_lookup(content_hash) ?: code_send(w, content_hash);
	struct perl_cache_entry *entry = &w->perl.cache_entry,
				*slot = perl_frame_cache_at(w->perl.cache_key);
	if (!serial || !slot)
		return TRUNCATED_RUNTIME;
	*entry = (struct perl_cache_entry){ w->perl.cache_key, serial, w->perl.cop.line,
					    w->perl.body, w->perl.name_key };
	if (is_cacheable && !has_pending_page_copies())
		cache_copy(slot, entry, sizeof(*entry));
	return code_frame_push(w, serial, entry->line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

// Records a frame that missed the cache. Returns the same values as perl_record_frame().
BPF_GLOBAL_FUNC int perl_resolve_frame(struct walk *w, const struct perl_layout *l)
{
	if (!w || !l)
		return TRUNCATED_RUNTIME;
	struct perl_walk *p = &w->perl;
	int r = p->sub ? perl_record_cached_sub(w, l) : PERL_CACHE_MISS;
	if (r != PERL_CACHE_MISS)
		return r;
	int is_cacheable = p->cop.function != 0;
	if (perl_frame_owns_cop(w, l)) {
		is_cacheable &= perl_refine_line(w, l);
	} else {
		if (p->innermost && p->cop_address == p->call.cop_address)
			return PERL_HIDDEN;
		p->cop.file = p->cop.line = is_cacheable = 0;
	}
	is_cacheable &= perl_fill_code_record(w, l);
	return perl_send_and_record_frame(w, is_cacheable);
}

// Records a frame at w->perl.cop_address. Returns STEP_CALLER, PERL_HIDDEN or an enum truncation.
static __always_inline int perl_record_frame(struct walk *w, const struct perl_layout *l,
					     enum perl_code kind)
{
	struct perl_walk *p = &w->perl;
	const struct perl_op *op = &p->cop;
	p->kind = kind;
	p->body = 0;
	p->sub = kind == PERL_CODE_SUB ? p->call.sub : 0;
	if (user_read(&p->cop, sizeof(p->cop), p->cop_address) && p->cop_address)
		return TRUNCATED_RUNTIME;
	__u64 key = hash_word(p->key + p->cop_address, (__u64)op->sequence << 32 | op->line);
	p->cache_key = hash_word(hash_word(key + op->file, p->sub ?: p->kind), p->return_op);
	int r = perl_record_cached_frame(w);
	return r == PERL_CACHE_MISS ? perl_resolve_frame(w, l) : r;
}

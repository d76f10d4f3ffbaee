// Resolves a control frame to a code record and a line. docs/spool-format.md specifies the record.
#pragma once

#include "bpf/runtimes/ruby/objects.h"

#define RUBY_BODY_WORDS 24
#define RUBY_NESTING_MAX 16
#define RUBY_FRAME_CACHE_ENTRIES 8192

// Word indexes in rb_iseq_constant_body.
enum {
	RUBY_BODY_TYPE_AND_SIZE = 0,
	RUBY_BODY_INSTRUCTIONS = 1,
	RUBY_BODY_PATH = 8,
	RUBY_BODY_BASE_LABEL = 9,
	RUBY_BODY_LABEL = 10,
	RUBY_BODY_FIRST_LINE = 11,
};

enum {
	RUBY_ISEQ_METHOD = 1,
	RUBY_ISEQ_RESCUE = 4, // ISEQ_TYPE_ENSURE follows
	RUBY_ISEQ_EVAL = 6,
	RUBY_ISEQ_MAIN = 7,
};

struct ruby_method {
	__u64 address; // of the method entry; 0 if the frame has none
	__u64 owner, id;
	__u64 serial; // method_serial of the definition, which is never reused
};

// Frame cache entry: the code record and line of one pc.
struct ruby_cache_entry {
	__u64 key, serial, line;
};

DEFINE_CACHE(ruby_frame_cache, struct ruby_cache_entry, RUBY_FRAME_CACHE_ENTRIES)

struct ruby_code {
	__u64 iseq, pc; // 0 for a C method
	struct ruby_method method;
	__u64 in_eval; // the method entry does not keep `iseq` alive
	__u64 body[RUBY_BODY_WORDS];
	__u64 path, path_key; // last path and its hash: adjacent frames often share them
	struct ruby_ivar_search search;
	struct ruby_cache_entry cache_entry;
};

static __always_inline __u64 ruby_get_body_member(const struct ruby_code *c, __u64 offset)
{
	__u64 index = offset / 8;
	barrier_var(index);
	return index < RUBY_BODY_WORDS ? c->body[index] : 0;
}

static __always_inline int ruby_load_body(struct ruby_code *c, __u64 iseq)
{
	__u64 words[3];
	user_read(words, sizeof(words), (void *)iseq);
	return (words[0] & RUBY_IMEMO_MASK) == RUBY_IMEMO_ISEQ &&
	       !user_read(c->body, sizeof(c->body), (void *)words[2]);
}

// ---- Lines

// `table` is a succinct bit vector (succ_index_table in iseq.c) with one bit for each instruction
// word, set where an insns_info entry starts. Returns the number of set bits up to and including
// `position`.
static __always_inline __u64 ruby_get_bit_rank(__u64 table, __u64 position)
{
	if (position < 54)
		return user_read_word(table + position / 9 * 8) >> position % 9 * 7 & 0x7f;
	position -= 54;
	__u64 block = table + 48 + position / 512 * 80, word = position % 512 / 64, ranks[2];
	user_read(ranks, sizeof(ranks), (void *)block);
	__u64 bits = user_read_word(block + 16 + 8 * word) << (63 - position % 64);
	return (__u32)ranks[0] + (word ? ranks[1] >> 9 * (word - 1) & 0x1ff : 0) +
	       __builtin_popcountll(bits);
}

// Returns the line of c->pc in the loaded iseq body, or 0. In JIT code, a frame's pc is arbitrary
// until the frame makes a call.
static __always_inline __u32 ruby_get_line(struct walk *w, struct ruby_code *c)
{
	__u64 offset = w->ruby.layout.body_lines,
	      count = (__u32)ruby_get_body_member(c, offset + 16);
	__u64 position = (c->pc - c->body[RUBY_BODY_INSTRUCTIONS]) / 8;
	if (position > c->body[RUBY_BODY_TYPE_AND_SIZE] >> 32)
		return 0;
	// The pc points past the executing instruction.
	__u64 rank = count > 1 ? ruby_get_bit_rank(ruby_get_body_member(c, offset + 24),
						   position - !!position)
			       : 1;
	if (rank - 1 >= count)
		return 0;
	__s32 line;
	user_read(&line, sizeof(line), (void *)(ruby_get_body_member(c, offset) + 12 * (rank - 1)));
	return line > 0 ? line : 0;
}

// ---- Code records

static __always_inline __u32 ruby_get_first_line(const struct walk *w, const struct ruby_code *c)
{
	__s32 line = c->body[RUBY_BODY_FIRST_LINE];
	return line < 0 ? 0 : line >> (w->ruby.layout.version == 31); // a Fixnum in 3.1
}

// Appends the singleton flag and the name of `owner` to the code record.
static __always_inline bool ruby_put_owner(struct walk *w, struct ruby_code *c, __u64 owner)
{
	__u64 flags = user_read_word(owner), type = flags & RUBY_TYPE_MASK;
	if (owner && type != RUBY_TYPE_CLASS && type != RUBY_TYPE_MODULE)
		return false; // GC compaction is moving it
	bool singleton = type == RUBY_TYPE_CLASS && flags & w->ruby.layout.singleton_flag;
	if (singleton)
		owner = ruby_get_attached_object(w, &c->search, owner);
	code_put(w, singleton, 1);
	return ruby_put_string(w, ruby_get_class_name(w, &c->search, owner));
}

// From 3.4, a rescue or ensure clause or an eval has the label of the enclosing iseq. Loads that
// iseq's body.
static __always_inline bool ruby_load_label_iseq(const struct walk *w, struct ruby_code *c)
{
	for (int i = 0; i < RUBY_NESTING_MAX && w->ruby.layout.version >= 34; i++) {
		__u32 type = c->body[RUBY_BODY_TYPE_AND_SIZE];
		__u64 parent = ruby_get_body_member(c, w->ruby.layout.body_parent);
		if (type < RUBY_ISEQ_RESCUE || type > RUBY_ISEQ_EVAL || !parent)
			break;
		if (!ruby_load_body(c, parent))
			return false;
	}
	return true;
}

// Appends the path, first line and labels of the loaded iseq body, and then loads its local_iseq.
static __always_inline bool ruby_put_iseq(struct walk *w, struct ruby_code *c)
{
	bool is_eval = (__u32)c->body[RUBY_BODY_TYPE_AND_SIZE] == RUBY_ISEQ_EVAL;
	__u32 eval_line = ruby_get_first_line(w, c);
	if (!ruby_put_string(w, ruby_get_array_element(w, c->body[RUBY_BODY_PATH], 0)) ||
	    !ruby_load_label_iseq(w, c))
		return false;
	code_put(w, is_eval ? eval_line : ruby_get_first_line(w, c), 4);
	return ruby_put_string(w, c->body[RUBY_BODY_LABEL]) &&
	       ruby_put_string(w, c->body[RUBY_BODY_BASE_LABEL]) &&
	       ruby_load_body(
		       c, ruby_get_body_member(c, w->ruby.layout.body_parent + 8)); // local_iseq
}

static __always_inline bool ruby_put_c_method(struct walk *w, __u64 id)
{
	__u64 name = ruby_get_id_name(w, id);
	code_put(w, 0, 6); // empty path, and line 0
	return name && ruby_put_string(w, name) && ruby_put_string(w, name);
}

static __always_inline bool ruby_fill_code_record(struct walk *w, struct ruby_code *c)
{
	code_begin(w, FRAME_RUBY);
	if (!(c->iseq ? ruby_put_iseq(w, c) : ruby_put_c_method(w, c->method.id)))
		return false;
	bool in_method = !c->iseq || (__u32)c->body[RUBY_BODY_TYPE_AND_SIZE] == RUBY_ISEQ_METHOD;
	return ruby_put_owner(w, c, in_method ? c->method.owner : 0);
}

// ---- Frame cache

// Code outside methods has no serial number. Once it is freed, new code and strings soon reuse the
// same addresses, so this mixes the iseq's contents into `key`.
static __always_inline __u64 ruby_hash_iseq_contents(struct walk *w, struct ruby_code *c, __u64 key)
{
	if (!ruby_load_body(c, c->iseq))
		return 0;
	key = hash_word(key, c->body[RUBY_BODY_TYPE_AND_SIZE]);
	for (int i = RUBY_BODY_FIRST_LINE; i < RUBY_BODY_FIRST_LINE + 3; i++)
		key = hash_word(key, c->body[i]); // source range
	if ((__u32)c->body[RUBY_BODY_TYPE_AND_SIZE] == RUBY_ISEQ_MAIN)
		return key; // a process has one main iseq
	if (c->path != c->body[RUBY_BODY_PATH])
		c->path_key = ruby_hash_string(
			w, 0, ruby_get_array_element(w, c->body[RUBY_BODY_PATH], 0));
	c->path = c->body[RUBY_BODY_PATH];
	return ruby_hash_string(w, hash_word(key, c->path_key), c->body[RUBY_BODY_LABEL]);
}

static __always_inline __u64 ruby_get_cache_key(const struct ruby_code *c, __u64 key)
{
	return hash_word(hash_word(key, c->iseq), c->pc);
}

// Handles a cache miss: resolves the frame, stores it in `slot`, and records it.
BPF_GLOBAL_FUNC int ruby_resolve_frame(struct walk *w, struct ruby_code *c, __u64 key,
				       struct ruby_cache_entry *slot)
{
	if (!w || !c || !slot)
		return TRUNCATED_RUNTIME;
	c->cache_entry.key = ruby_get_cache_key(c, key);
	__u32 line = 0;
	if (c->iseq) {
		if (!ruby_load_body(c, c->iseq))
			return TRUNCATED_RUNTIME;
		line = ruby_get_line(w, c);
		key = hash_word(key, c->body[RUBY_BODY_INSTRUCTIONS]); // GC never moves these
	}
	__u64 serial = code_record_lookup(key);
	if (!serial && ruby_fill_code_record(w, c))
		serial = code_send(w, key);
	if (!serial)
		return TRUNCATED_RUNTIME;
	c->cache_entry.serial = serial;
	c->cache_entry.line = line;
	if (!has_pending_page_copies())
		cache_copy(slot, &c->cache_entry, sizeof(*slot));
	return code_frame_push(w, serial, line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

static __always_inline int ruby_record_frame(struct walk *w, struct ruby_code *c)
{
	__u64 key = hash_word(hash_word(w->process_key, c->method.serial), c->method.owner);
	if (!c->method.address || c->in_eval)
		key = ruby_hash_iseq_contents(w, c, key);
	__u64 cache_key = ruby_get_cache_key(c, key);
	struct ruby_cache_entry *slot = ruby_frame_cache_at(cache_key), *entry = &c->cache_entry;
	if (!slot)
		return TRUNCATED_RUNTIME;
	cache_copy(entry, slot, sizeof(*entry));
	if (entry->key != cache_key || !code_is_cached(entry->serial))
		return ruby_resolve_frame(w, c, key, slot);
	return code_frame_push(w, entry->serial, entry->line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

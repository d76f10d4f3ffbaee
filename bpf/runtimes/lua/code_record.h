// Names and code records of Lua functions, for both Lua and LuaJIT. The global functions have the
// prefix of neither runtime, so they are loaded with either.
//
// A Lua function has no name. Like debug.traceback(), this uses the variable or field from which
// the caller loaded it. A record's key is a hash of its contents, so it cannot become stale.
#pragma once

#include "bpf/runtimes/common/code_records.h"
#include "format/runtimes/lua.h"

#define CHUNK_BUFFER_BYTES 512
#define CHUNK_STRING_HEADER_BYTES 24 // in every version; the text ends with a NUL
#define CHUNK_WINDOW_INSTRUCTIONS (CHUNK_BUFFER_BYTES / 4)
#define CHUNK_JUMP_SEARCH_INSTRUCTIONS 12
#define CHUNK_OP_MOVE_5_1 0
#define CHUNK_OP_GETUPVAL_5_1 4

struct chunk_scratch {
	// The frame that chunk_push_frame() records. `name` and `source` are addresses of text, or
	// 0.
	__u64 name, source;
	__u32 first_line, line;

	__u64 hashed_source, source_hash; // the hash is 0 for source text
	__u32 text_size;		  // in the buffer

	// State of chunk_find_loader(). The indexes are those of instructions in the buffer.
	struct lua_instruction_set instructions;
	__u32 function_register, call_index;
	__u32 loader, loader_index;
	bool has_loader, may_be_pseudo;

	union {
		__u8 bytes[CHUNK_BUFFER_BYTES + 8];
		__u32 code[CHUNK_WINDOW_INSTRUCTIONS];
		__u64 words[CHUNK_BUFFER_BYTES / 8 + 1];
	};
};

static __always_inline __u64 chunk_get_text(__u64 string)
{
	return string ? string + CHUNK_STRING_HEADER_BYTES : 0;
}

// Copies at most CHUNK_BUFFER_BYTES of the `size` bytes at `address` to the buffer, and appends 8
// zeros.
static __always_inline bool chunk_copy(struct chunk_scratch *c, __u64 address, __u64 size)
{
	barrier_var(size);
	if (size > CHUNK_BUFFER_BYTES)
		size = CHUNK_BUFFER_BYTES;
	*(__u64 *)(c->bytes + size) = 0;
	return !user_read(c->bytes, size, (void *)address);
}

// Returns the element of the buffer at `index`, modulo its capacity.
#define chunk_get_element(c, type, index)                                                  \
	({                                                                                 \
		__u64 index_ = (index);                                                    \
		barrier_var(index_);                                                       \
		&((const type *)(c)->bytes)[index_ % (CHUNK_BUFFER_BYTES / sizeof(type))]; \
	})

// ---- The instruction that loads a call's function

// Visits the instructions before the call, backwards.
static long chunk_loader_callback(__u32 iteration, struct chunk_scratch **context)
{
	struct chunk_scratch *c = *context;
	const struct lua_instruction_set *set = &c->instructions;
	__u32 index = c->call_index - 1 - iteration;
	__u32 instruction = *chunk_get_element(c, __u32, index);
	__u8 opcode = instruction & set->opcode_mask, a = instruction >> set->a_shift;
	// Lua 5.1 encodes the upvalues of a closure as instructions that appear to set register 0.
	bool may_be_pseudo = set->closure != LUA_NO_OPCODE && !a &&
			     (opcode == CHUNK_OP_MOVE_5_1 || opcode == CHUNK_OP_GETUPVAL_5_1);
	if (!c->has_loader) {
		c->has_loader = a == c->function_register && opcode != set->extra_argument &&
				(__u8)(opcode - set->jump) >= set->jump_count;
		c->loader = instruction;
		c->loader_index = index;
		c->may_be_pseudo = may_be_pseudo;
		return 0;
	}
	if (c->may_be_pseudo && opcode == set->closure && a) {
		c->has_loader = false;
		return 0;
	}
	c->may_be_pseudo &= may_be_pseudo;

	// A jump past the loader, as in `(f or g)()`, means that another one may have run.
	__u32 target = index + 1 + (instruction >> set->jump_shift) - set->jump_bias;
	if (opcode == set->jump && target > c->loader_index && target <= c->call_index) {
		c->has_loader = false;
		return 1;
	}
	return !c->may_be_pseudo && c->loader_index - index >= CHUNK_JUMP_SEARCH_INSTRUCTIONS;
}

// Returns whether instruction `index` of `code` is a call. If c->has_loader is then set, c->loader
// has loaded its function, and c->loader_index is that instruction's index in `code`.
BPF_GLOBAL_FUNC int chunk_find_loader(struct chunk_scratch *c, __u64 code, __u32 index)
{
	if (!c)
		return false;
	__u32 first = index < CHUNK_WINDOW_INSTRUCTIONS ? 0 : index + 1 - CHUNK_WINDOW_INSTRUCTIONS;
	c->call_index = index - first;
	c->has_loader = false;
	chunk_copy(c, code + 4ULL * first, 4ULL * READ_ONCE(c->call_index) + 4);
	__u32 call = *chunk_get_element(c, __u32, c->call_index);
	if ((__u8)((call & c->instructions.opcode_mask) - c->instructions.call) > 1)
		return false;
	c->function_register = (__u8)(call >> c->instructions.a_shift);
	struct chunk_scratch *context = c;
	bpf_loop(c->call_index, chunk_loader_callback, &context, 0);
	c->loader_index += first;
	return true;
}

// ---- Records

// Copies the start of the text at `address` to the buffer. Returns its hash, or 0 on failure.
BPF_GLOBAL_FUNC __u64 chunk_hash_text(struct chunk_scratch *c, __u64 address)
{
	__u64 size = c && address ? user_read_string(c->bytes, CHUNK_BUFFER_BYTES, address) : 0;
	barrier_var(size);
	if (!c || size > CHUNK_BUFFER_BYTES)
		return 0;
	*(__u64 *)(c->bytes + size) = 0;
	c->text_size = size;
	__u64 hash = settings.hash_seed;
	for (__u32 i = 0; i < CHUNK_BUFFER_BYTES / 8 && 8 * i < READ_ONCE(c->text_size); i++)
		hash = hash_word(hash, c->words[i]);
	return c->text_size ? hash | 1 : 0;
}

// Records the frame that `c` describes. Returns STEP_CALLER or an enum truncation.
BPF_GLOBAL_FUNC int chunk_push_frame(struct walk *w, struct chunk_scratch *c, enum frame_type type)
{
	if (!w || !c)
		return TRUNCATED_RUNTIME;
	bool is_c_function = c->first_line == LUA_C_FUNCTION;
	if (is_c_function && !c->name) // its native frame has as much information
		return STEP_CALLER;
	if (!is_c_function && c->source != c->hashed_source) {
		__u64 hash = chunk_hash_text(c, c->source);
		c->source_hash = lua_is_chunk_name_prefix(c->bytes[0]) ? hash : 0;
		c->hashed_source = c->source;
	}
	__u64 source_hash = is_c_function ? 0 : c->source_hash;
	__u64 key = hash_word(source_hash, (__u64)type << 32 | c->first_line);
	key = hash_word(key, chunk_hash_text(c, c->name));
	__u64 serial = code_record_lookup(key);
	if (!serial) {
		code_begin(w, type);
		code_put(w, c->first_line, 4);
		if (!code_copy_string(w, c->name))
			code_put(w, 0, 1);
		code_copy_string(w, source_hash ? c->source : 0);
		serial = code_send(w, key);
	}
	if (!serial)
		return will_retry_after_copy() ? STEP_CALLER : TRUNCATED_RUNTIME;
	return code_frame_push(w, serial, c->line) ? STEP_CALLER : TRUNCATED_DEPTH;
}

// Unwinds V8 frames: those of JIT code, and those of builtins, which are the code without
// CFI in V8's ELF file.
//
// V8 maintains a frame pointer chain, and a JavaScript frame contains its JSFunction. However, many
// builtins are frameless, as is any function in its prologue and epilogue. The frame pointer is
// then the caller's, so each step first checks whether the frame belongs to the current code.
#pragma once

#include "bpf/runtimes/v8/cpu.h"
#include "bpf/runtimes/v8/frame_cache.h"
#include "bpf/runtimes/v8/resume.h"

// Bytes below the frame pointer.
#define V8_FRAME_FUNCTION 16
#define V8_FRAME_BYTECODE 32

// Maximum distance of the backward search for a code header. WebAssembly code has neither a header
// nor a JavaScript frame.
#define V8_CODE_SEARCH_BYTES (512 * 1024)
#define V8_FRAMELESS_CODE_SEARCH_BYTES 4096

static __always_inline void v8_begin(struct walk *w)
{
	struct v8_walk *v = &w->v8;
	v->thread_key = v8_get_thread_key(w);
	v->iteration_count = v->interpreter_pc = v->last_fp = 0;
	v->function.shared = v->inlined.shared = v->code.size = 0;
	v->recent = (struct v8_recent){};
}

// Reads the frame's fixed slots into v->slots. Returns false if the frame pointer is implausible.
BPF_GLOBAL_FUNC int v8_slots_read(struct walk *w)
{
	if (!w || check_frame_pointer(&w->regs, &w->stack, false))
		return false;
	__u64 *slots = (void *)&w->v8.slots, slot = w->regs.values[REG_FP] - sizeof(w->v8.slots);
	for (__u64 i = 0; i < sizeof(w->v8.slots) / 8; i++, slot += 8)
		if (slot < w->regs.values[REG_SP] || !stack_read(&w->stack, slot, &slots[i]))
			slots[i] = 0;
	return true;
}

// Returns the SharedFunctionInfo of the frame's JSFunction, or 0.
static __always_inline __u64 v8_get_frame_shared_info(const struct v8_walk *v,
						      const struct v8_layout *l)
{
	if (!v8_is_pointer(v->slots.context) || !v8_is_pointer(v->slots.function))
		return 0;
	return v8_read_field(v->slots.function, l->function_shared);
}

// Loads the frame's function into v->function. Returns false unless it is a function of a script.
static __always_inline bool v8_frame_load(struct walk *w, const struct v8_layout *l)
{
	return v8_function_load(w, l, v8_get_frame_shared_info(&w->v8, l), &w->v8.function);
}

// Returns whether the frame has the bytecode of v->function, as an interpreter or baseline frame
// does.
static __always_inline bool v8_frame_has_bytecode(const struct v8_walk *v,
						  const struct v8_layout *l)
{
	// Once the function has baseline code, its data field points to that, which has the
	// bytecode.
	__u64 bytecode = v->slots.bytecode, data = v->function.data;
	return v8_is_pointer(bytecode) &&
	       (bytecode == data || bytecode == v8_read_field(data, l->code_data));
}

// Sets v->tier, v->offset and v->bytecode. Returns false unless the frame is an interpreter frame.
static __always_inline bool v8_match_interpreted_frame(struct walk *w, const struct v8_layout *l)
{
	struct v8_walk *v = &w->v8;
	__u64 bytecode = v->slots.bytecode, offset = v->slots.offset;
	if ((__u32)offset || !v8_frame_has_bytecode(v, l))
		return false;

	// The interpreter spills the bytecode offset only before a call. -1 is the function entry.
	offset >>= 32;
	if (w->regs.interrupted)
		offset = w->regs.values[V8_REG_BYTECODE] == bytecode ? w->regs.values[V8_REG_OFFSET]
								     : 0;
	offset -= l->bytecode_data - 1;
	bool known = (offset + 1) >> 31 == 0;
	v->tier = known ? V8_TIER_INTERPRETED : V8_TIER_UNKNOWN;
	v->offset = known ? offset : 0;
	v->bytecode = bytecode;
	return true;
}

static __always_inline int v8_step_frame_pointer(struct walk *w)
{
	w->chained = false;
	return step_by_rule(&w->regs, &w->stack, &RULE_FRAME_POINTER);
}

// Sets v->tier, v->offset and v->bytecode. Returns false unless v->code belongs to v->function.
BPF_GLOBAL_FUNC int v8_match_compiled_frame(struct walk *w, const struct v8_layout *l,
					    __u64 address)
{
	if (!w || !l)
		return false;
	struct v8_walk *v = &w->v8;
	__u64 expected = v->code.optimized ? v->function.shared : v->function.data;
	__u64 actual = v->code.optimized ? v8_get_optimized_function(v, l) : v->code.object;
	if (expected != actual && v8_follow_forwarding(expected) != v8_follow_forwarding(actual))
		return false;
	v->tier = v->code.optimized ? V8_TIER_OPTIMIZED : V8_TIER_BASELINE;
	v->offset = address - v->code.start;
	v->bytecode = v->code.data;
	return true;
}

static __always_inline bool v8_push_native(struct walk *w, __u64 address)
{
	struct user_frame frame = { w->mapping.file, address - mapping_get_base(&w->mapping) };
	if (frame.file == FILE_ANONYMOUS)
		frame = make_anonymous_frame(address);
	return frame_push(w, frame.file, frame.file_off);
}

// Actions for the current frame, in addition to STEP_* and enum truncation.
enum {
	V8_RECORD_FRAMED = STEP_NATIVE + 1, // the frame belongs to v->function
	V8_RECORD_FRAMELESS,		    // v->function has no frame
	V8_STEP_FRAME_POINTER,		    // the frame has been recorded
};

// Records a gap frame for callers that may be missing, and returns `action` or a truncation.
static __always_inline int v8_push_gap(struct walk *w, int action)
{
	w->result = TRUNCATED_RUNTIME;
	return gap_push(w) ? action : TRUNCATED_RUNTIME;
}

// Returns whether the code in v->code has yet to build its frame at `address`, or has removed it.
// In a recursion, the frame's function does not show that.
static __always_inline bool v8_is_frameless_code(struct walk *w, __u64 address)
{
	__u64 offset = address - w->v8.code.start;
	if (!w->v8.code.optimized) // a baseline frame has only tagged values
		return offset < V8_BASELINE_PROLOGUE_BYTES && v8_may_be_frameless(w);
	return w->regs.interrupted &&
	       v8_find_frame_owner(w, offset < V8_PROLOGUE_BYTES
					      ? V8_FRAMELESS_INSTRUCTIONS
					      : V8_EPILOGUE_INSTRUCTIONS) == V8_OWNER_CALLER;
}

// Selects the action for an `address` in the compiled code v->code.
static __always_inline int v8_select_compiled_action(struct walk *w, const struct v8_layout *l,
						     __u64 address, bool has_frame)
{
	struct v8_walk *v = &w->v8;
	bool is_frameless = v8_is_frameless_code(w, address);
	if (has_frame && v8_match_compiled_frame(w, l, address) && !is_frameless)
		return V8_RECORD_FRAMED;
	if (!w->regs.interrupted) { // baseline code is calling the builtin that builds its frame
		if (v8_step_frameless(w, false))
			return STEP_CALLER;
		return has_frame ? V8_RECORD_FRAMED : TRUNCATED_RUNTIME;
	}

	// Baseline code has no pointer to its function, but receives it in a register.
	__u64 shared_info = v->code.optimized ? v8_get_optimized_function(v, l)
					      : v8_read_field(w->regs.values[V8_REG_FUNCTION],
							      l->function_shared);
	if (!v8_function_load(w, l, shared_info, &v->function) ||
	    !v8_match_compiled_frame(w, l, address))
		return TRUNCATED_RUNTIME;
	bool is_partial_frame = w->regs.values[REG_FP] - w->regs.values[REG_SP] < V8_FRAME_FUNCTION;
	return is_partial_frame && !is_frameless ? V8_RECORD_FRAMED : V8_RECORD_FRAMELESS;
}

// Selects the action for a builtin or other stub if the frame is not that of a script's function.
static __always_inline int v8_select_stub_action(struct walk *w, __u64 address)
{
	if (!w->regs.interrupted)
		return STEP_NATIVE;
	bool is_builtin = w->mapping.file != FILE_ANONYMOUS;
	int owner = v8_find_frame_owner(w, is_builtin ? V8_FRAMELESS_INSTRUCTIONS
						      : V8_EPILOGUE_INSTRUCTIONS);
	if (owner != V8_OWNER_CALLER &&
	    (owner == V8_OWNER_LEAF || !is_builtin || !v8_may_be_frameless(w)))
		return STEP_NATIVE;
	if (!v8_push_native(w, address))
		return TRUNCATED_DEPTH;
	if (owner == V8_OWNER_CALLER && v8_step_frameless(w, false))
		return STEP_CALLER;
	return v8_push_gap(w, V8_STEP_FRAME_POINTER);
}

// Selects the action for a frameless builtin that compiled code has called, and whose return
// address is not at the top of the stack. Only that address identifies the caller's inlined
// functions.
static __always_inline int v8_select_caller_action(struct walk *w, const struct v8_layout *l)
{
	if (w->regs.interrupted &&
	    v8_find_frame_owner(w, V8_FRAMELESS_INSTRUCTIONS) == V8_OWNER_CALLER &&
	    v8_step_frameless(w, true))
		return STEP_CALLER;
	// A builtin that builds an unoptimized frame pushes the bytecode last.
	bool is_partial_frame = w->regs.values[REG_FP] - w->regs.values[REG_SP] < V8_FRAME_BYTECODE;
	return is_partial_frame || v8_frame_has_bytecode(&w->v8, l)
		       ? V8_RECORD_FRAMED
		       : v8_push_gap(w, V8_RECORD_FRAMED);
}

static __always_inline int v8_select_action(struct walk *w, const struct v8_layout *l,
					    __u64 address)
{
	w->v8.tier = V8_TIER_UNKNOWN;
	w->v8.offset = w->v8.return_address = 0;
	bool has_frame = v8_frame_load(w, l);
	if (w->mapping.file == FILE_ANONYMOUS && w->v8.code.size)
		return v8_select_compiled_action(w, l, address, has_frame);
	if (!has_frame)
		return v8_select_stub_action(w, address);

	// The frame belongs to the interpreter, or to compiled code that called this builtin.
	bool is_interpreted = v8_match_interpreted_frame(w, l);
	if (is_interpreted && !w->regs.interrupted) {
		w->v8.interpreter_pc = w->regs.pc;
		return V8_RECORD_FRAMED;
	}
	if (!v8_push_native(w, address))
		return TRUNCATED_DEPTH;
	if (v8_step_frameless(w, true))
		return STEP_CALLER;
	return is_interpreted ? V8_RECORD_FRAMED : v8_select_caller_action(w, l);
}

BPF_GLOBAL_FUNC int v8_step(struct walk *w, const struct v8_layout *l, __u64 address)
{
	if (!w || !l || !v8_slots_read(w))
		return STEP_NATIVE;
	w->v8.last_fp = w->regs.values[REG_FP];
	if (w->mapping.file == FILE_ANONYMOUS) {
		bool has_frame = v8_is_pointer(w->v8.slots.context);
		if (!v8_code_find(w, l, address,
				  has_frame ? V8_CODE_SEARCH_BYTES
					    : V8_FRAMELESS_CODE_SEARCH_BYTES))
			w->v8.code.size = 0;
	}

	int action = v8_select_action(w, l, address);
	if (action == TRUNCATED_RUNTIME && will_retry_after_copy())
		return STEP_NATIVE;
	if (action <= STEP_NATIVE)
		return action;
	int r = action == V8_STEP_FRAME_POINTER ? STEP_CALLER : v8_record_frames(w, l);
	if (r != STEP_CALLER && !will_retry_after_copy())
		return r;
	w->chained = false;
	if (action == V8_RECORD_FRAMELESS)
		return v8_step_frameless(w, false) ? STEP_CALLER : TRUNCATED_RUNTIME;
	w->rule = RULE_FRAME_POINTER;
	return unwind_by_rule(w);
}

// ---- Fast path for cached caller frames

// Returns whether the code at the address of v->cache_entry is unchanged, and the frame belongs to
// it.
//
// Freed objects retain their contents, so each check starts from a live object: the frame's
// JSFunction, which references its baseline code, or the InstructionStream header.
static __always_inline bool v8_validate_cache_entry(struct walk *w, const struct v8_layout *l)
{
	struct v8_walk *v = &w->v8;
	const struct v8_cache_entry *entry = &v->cache_entry;
	__u64 start = entry->address - entry->offset;
	if (entry->optimized) {
		if ((v->slots.function != entry->function &&
		     v8_get_frame_shared_info(v, l) != entry->shared) ||
		    v8_read_word(v8_get_code_pointer_address(l, start)) != entry->code)
			return false;
	} else if (!v8_frame_load(w, l) || v->function.data != entry->code) {
		return false;
	}
	v->tier = entry->optimized ? V8_TIER_OPTIMIZED : V8_TIER_BASELINE;
	v->offset = entry->offset;
	return v8_code_load(v, l, entry->code, start) && v8_get_cache_key(v, l) == entry->key;
}

// Records the current frame from the cache, or returns STEP_NATIVE on a cache miss.
static __always_inline int v8_record_cached_caller(struct walk *w, const struct v8_layout *l)
{
	struct v8_walk *v = &w->v8;
	if (w->regs.pc == v->interpreter_pc)
		return v8_slots_read(w) && v8_frame_load(w, l) && v8_match_interpreted_frame(w, l)
			       ? v8_record_cached_frames(w, v8_get_cache_key(v, l))
			       : STEP_NATIVE;

	const struct v8_cache_entry *slot = v8_get_cache_slot_by_address(v, w->regs.pc - 1);
	if (!slot || slot->address != w->regs.pc - 1 || !v8_load_cache_entry(w, slot) ||
	    v->cache_entry.address != w->regs.pc - 1 || !v8_slots_read(w) ||
	    !v8_is_pointer(v->slots.function))
		return STEP_NATIVE;
	__u64 *validated = &v->recent.validated[hash_pointer_to_index(v->cache_entry.key,
								      2 * V8_SAMPLE_CACHE_ENTRIES)];
	if (*validated != (v->cache_entry.key ^ v->slots.function) &&
	    !v8_validate_cache_entry(w, l))
		return STEP_NATIVE;
	*validated = v->cache_entry.key ^ v->slots.function;
	return v8_push_cached_frames(w);
}

static long v8_caller_callback(__u32 index, struct v8_context *c)
{
	struct walk *w = c->walk;
	int r = v8_record_cached_caller(w, c->layout);
	if (r == STEP_NATIVE)
		return 1;
	w->v8.result = r ?: v8_step_frame_pointer(w);
	return w->v8.result != STEP_CALLER;
}

// Unwinds consecutive cached caller frames, without mapping or rule lookups. Returns the result of
// the last step, or `default_result` if there was none.
static __always_inline int v8_unwind_cached_callers(struct walk *w, const struct v8_layout *l,
						    int default_result)
{
	if (w->regs.interrupted)
		return default_result;
	w->v8.result = default_result;
	bpf_loop(USER_FRAMES_MAX, v8_caller_callback, &(struct v8_context){ w, .layout = l }, 0);
	return w->v8.result;
}

// Inlined, because BPF allows only eight nested calls.
static __always_inline int v8_frame(struct walk *w, __u64 address)
{
	const struct v8_layout *l = w->rule.kind == RULE_NONE ? mapping_get_layout(&w->jit) : NULL;
	if (!l)
		return STEP_NATIVE;
	int r = w->mapping.file == FILE_ANONYMOUS ? v8_unwind_cached_callers(w, l, STEP_NATIVE)
						  : STEP_NATIVE;
	if (r != STEP_NATIVE)
		return r;
	r = v8_step(w, l, address);
	return r == STEP_CALLER ? v8_unwind_cached_callers(w, l, r) : r;
}

// Unwinds LuaJIT 2.1 on x86-64: its interpreter, which is written in assembly, and its traces.
//
// Each entry into the VM pushes a C frame, which holds the lua_State and is linked from it. The
// interpreter runs in that frame, and a trace extends it. Either is replaced by the Lua frames up
// to the next one that C code has called.
#pragma once

#include "bpf/unwind/context.h"

static __always_inline void luajit_begin(struct walk *w)
{
	const struct luajit_layout *layout = mapping_get_layout(&w->jit);
	w->luajit = (struct luajit_walk){ .file = w->jit.file };
	if (layout)
		w->luajit.layout = *layout;
}

#ifdef __TARGET_ARCH_x86
#include "bpf/runtimes/luajit/frames.h"

#define LUAJIT_CFRAME_FLAGS 3 // in a pointer to a C frame
#define LUAJIT_CFRAME_IS_RESUME 1

#define LUAJIT_REG_BASE REG_DX
#define LUAJIT_REG_DISPATCH (REG_8 + 6)

// A trace has at most 256 spill slots of 4 bytes, and its exit handler saves 32 registers.
#define LUAJIT_TRACE_FRAME_BYTES_MAX 1536
#define LUAJIT_SUBROUTINE_FRAME_BYTES 16
#define LUAJIT_SNAPSHOT_SEARCH_STEPS 16

// GCtrace
struct luajit_trace {
	__u8 header[10];
	__u16 snapshot_count;
	__u64 unused[2], instructions, unused_counts, snapshots, snapshot_entries, unused_start[2];
	__u32 unused_instruction, code_size;
	__u64 code;
};

// SnapShot
struct luajit_snapshot {
	__u32 first_entry;
	__u16 unused_reference, code_offset;
	__u8 unused_slots[2], entry_count, unused_count;
};

// ---- C frames

// Returns the cursor for `cframe`, or NULL. That of 0 is an unused one.
static __always_inline struct luajit_cursor *luajit_find_cursor(struct walk *w, __u64 cframe)
{
	__u64 index = 0;
	while (index < LUAJIT_CURSORS && w->luajit.cursors[index].cframe != cframe)
		index++;
	// Via memory, so that the verifier has one state for every index.
	READ_ONCE(w->search_result) = index;
	index = READ_ONCE(w->search_result);
	return index < LUAJIT_CURSORS ? &w->luajit.cursors[index] : NULL;
}

// Tests the aligned addresses from the stack pointer on. Sets s->cframe, and loads its state.
static long luajit_cframe_callback(__u32 index, struct luajit_context *c)
{
	struct walk *w = c->walk;
	struct luajit_scratch *s = c->scratch;
	__u64 cframe = ((w->regs.values[REG_SP] + 15) & ~15ULL) + 16 * index;
	if (!stack_read(&w->stack, cframe + offsetof(struct luajit_cframe, state),
			&s->state_address))
		return 1;
	if (s->state_address % 8 || s->state_address < PAGE_BYTES_MIN ||
	    user_read(&s->state, sizeof(s->state), s->state_address) ||
	    s->state.type != LUAJIT_TYPE_THREAD)
		return 0;
	s->cursor_base = 0;
	if ((s->state.cframe & ~LUAJIT_CFRAME_FLAGS) != cframe) {
		struct luajit_cursor *cursor = luajit_find_cursor(w, cframe);
		if (!cursor)
			return 0;
		s->cursor_base = cursor->base;
		cursor->cframe = 0;
	}
	s->cframe = cframe;
	return 1;
}

// Returns the base of the running trace's first frame, or 0 if the state runs no trace.
static __always_inline __u64 luajit_get_trace_base(struct walk *w, const struct luajit_scratch *s)
{
	__u64 base = user_read_word(s->state.global + w->luajit.layout.trace_base);
	return luajit_stack_contains(s, base) ? base : 0;
}

// Finds the C frame that the current frame runs in, and returns whether there is one. The first
// valid one may instead belong to a caller, if the current one is not linked or the code is not
// LuaJIT's.
static __always_inline bool luajit_find_cframe(struct walk *w, struct luajit_scratch *s,
					       __u64 address)
{
	const struct luajit_layout *l = &w->luajit.layout;
	s->cframe = 0;
	bpf_loop(LUAJIT_TRACE_FRAME_BYTES_MAX / 16, luajit_cframe_callback,
		 &(struct luajit_context){ w, s }, 0);
	if (!s->cframe)
		return false;
	s->running_trace_base = luajit_get_trace_base(w, s);
	__u64 distance = s->cframe - w->regs.values[REG_SP];
	if (w->mapping.file == FILE_ANONYMOUS)
		return s->running_trace_base != 0;
	__u32 file_off = address - mapping_get_base(&w->mapping);
	if (s->is_in_transition)
		return !distance;
	return distance <= LUAJIT_SUBROUTINE_FRAME_BYTES || s->running_trace_base ||
	       function_range_contains(&l->trace_exit, file_off);
}

// ---- The innermost frame of a state

// Sets s->value to the index of the last snapshot that starts at or before the code offset
// s->code_offset.
static long luajit_snapshot_callback(__u32 index, struct luajit_scratch **context)
{
	struct luajit_scratch *s = *context;
	struct luajit_snapshot *snapshot = (void *)s->chunk.bytes;
	__u32 middle = (s->value + s->end_index) / 2;
	user_read(snapshot, sizeof(*snapshot), s->address + middle * sizeof(*snapshot));
	if (snapshot->code_offset <= s->code_offset)
		s->value = middle;
	else
		s->end_index = middle;
	return s->end_index - s->value <= 1;
}

// Loads the innermost frame of the snapshot to which an exit at `address` would return. Returns
// false if `address` is not in the current trace.
BPF_GLOBAL_FUNC int luajit_load_snapshot(struct walk *w, struct luajit_scratch *s, __u64 address,
					 __u32 trace_number)
{
	if (!w || !s)
		return false;
	struct luajit_trace *trace = (void *)s->chunk.bytes + CHUNK_BUFFER_BYTES / 2;
	__u64 traces = user_read_word(s->state.global + w->luajit.layout.traces);
	if (user_read(trace, sizeof(*trace), user_read_word(traces + 8ULL * trace_number)) ||
	    address - trace->code >= trace->code_size)
		return false;

	// The first snapshot's offset is 0, except in releases before 2021, which have no offsets.
	struct luajit_snapshot *snapshot = (void *)s->chunk.bytes;
	if (trace->code_size >> 16 || user_read(snapshot, sizeof(*snapshot), trace->snapshots) ||
	    snapshot->code_offset)
		return true;
	struct luajit_scratch *context = s;
	s->address = trace->snapshots;
	s->code_offset = address - trace->code;
	s->value = 0;
	s->end_index = trace->snapshot_count;
	bpf_loop(LUAJIT_SNAPSHOT_SEARCH_STEPS, luajit_snapshot_callback, &context, 0);
	user_read(snapshot, sizeof(*snapshot), trace->snapshots + s->value * sizeof(*snapshot));

	// The entries are followed by the pc, above a byte with the frame's distance in slots.
	__u64 count = s->snapshot_entry_count = snapshot->entry_count;
	if (user_read(s->snapshot_entries, 4 * count + 8,
		      trace->snapshot_entries + 4ULL * snapshot->first_entry))
		return true;
	__u64 position = *(__u64 *)&s->snapshot_entries[count];
	s->trace_constants = trace->instructions;
	s->trace_base = s->running_trace_base;
	luajit_load_frame(w, s, s->trace_base + 8 * (__u8)position, (position >> 8) + 4);
	return true;
}

// Returns false if the current frame is anonymous code that is not LuaJIT's.
static __always_inline bool luajit_load_trace_frame(struct walk *w, struct luajit_scratch *s,
						    __u64 address)
{
	const struct luajit_layout *l = &w->luajit.layout;
	// The VM's state is a trace's number, or else negative, as during garbage collection.
	__s32 vm_state = user_read_word(s->state.global + l->vm_state);
	if (w->mapping.file != FILE_ANONYMOUS) // a subroutine that the trace may have called
		address = user_read_word(w->regs.values[REG_SP]) - 1;
	s->kind = LUAJIT_FRAME_INVALID;
	s->is_in_trace = vm_state > 0 && luajit_load_snapshot(w, s, address, vm_state);
	if (s->kind < LUAJIT_FRAME_C) {
		s->trace_base = 0;
		luajit_load_frame(w, s, s->running_trace_base, 0);
	}
	// The code of exits, and that before a trace stores its number, is outside the trace.
	return s->is_in_trace || w->mapping.file != FILE_ANONYMOUS ||
	       (w->regs.interrupted
			? w->regs.values[LUAJIT_REG_DISPATCH] == s->state.global + l->dispatch
			: vm_state < 0);
}

// Loads a frame that is being pushed or popped as an invalid one. The pc is then often its link.
static __always_inline void luajit_load_partial_frame(struct walk *w, struct luajit_scratch *s,
						      __u64 base, __u64 pc)
{
	__u8 opcode = pc % 4 ? 0 : user_read_word(pc - 4);
	s->link = opcode >= LUAJIT_OP_CALLM && opcode <= LUAJIT_OP_ITERN ? pc
									 : user_read_word(base - 8);
	s->base = base;
	s->kind = LUAJIT_FRAME_INVALID;
}

// The interpreter keeps the base in a register. During a call of C code, it is either in rbp or in
// the lua_State.
static __always_inline void luajit_load_interpreted_frame(struct walk *w, struct luajit_scratch *s)
{
	if (s->is_in_transition) {
		bool is_exit = s->is_in_exit && luajit_stack_contains(s, s->rbx);
		luajit_load_frame(w, s, is_exit ? s->rbx : s->state.base, 0);
		return;
	}
	__u64 base = w->regs.interrupted ? w->regs.values[LUAJIT_REG_BASE] : 0;
	if (luajit_load_frame(w, s, base, s->rbx) >= LUAJIT_FRAME_C ||
	    luajit_load_frame(w, s, s->rbp, s->rbx) >= LUAJIT_FRAME_C ||
	    luajit_load_frame(w, s, s->state.base, s->rbx) == LUAJIT_FRAME_LUA)
		return;
	if (luajit_stack_contains(s, base))
		luajit_load_partial_frame(w, s, base, s->rbx);
	else if (s->kind == LUAJIT_FRAME_LUA_WITHOUT_PC)
		luajit_load_frame(w, s, s->base, s->members.pc);
}

// ---- Steps

// Returns whether no Lua frame belongs to the C frame, given that the innermost one is loaded.
static __always_inline bool luajit_cframe_is_empty(const struct luajit_scratch *s)
{
	if (s->kind == LUAJIT_FRAME_BOTTOM ||
	    (s->is_in_transition && !(s->state.cframe & LUAJIT_CFRAME_IS_RESUME)))
		return true;
	// The negated count is the offset of the stack's top when the C function was called.
	return s->members.result_count < 0 &&
	       s->base - 8 < s->state.stack - s->members.result_count;
}

// Records the Lua frames of s->cframe, from the loaded one on, and steps to its caller.
static __always_inline int luajit_unwind_cframe(struct walk *w, struct luajit_scratch *s,
						__u64 address)
{
	s->result = STEP_ROOT;
	if (!luajit_cframe_is_empty(s))
		bpf_loop(4 * USER_FRAMES_MAX, luajit_frame_callback,
			 &(struct luajit_context){ w, s }, 0);
	else if (w->mapping.file != FILE_ANONYMOUS &&
		 !frame_push(w, w->mapping.file, address - mapping_get_base(&w->mapping)))
		return TRUNCATED_DEPTH;
	if (s->result != STEP_ROOT)
		return s->result ?: TRUNCATED_DEPTH;

	struct luajit_cursor *cursor = luajit_find_cursor(w, 0);
	if (!cursor || (!s->members.previous && s->base > s->state.stack + 16))
		return TRUNCATED_RUNTIME;
	*cursor = (struct luajit_cursor){ s->members.previous & ~LUAJIT_CFRAME_FLAGS, s->base };

	w->rule = RULE_FRAME_POINTER;
	w->rule.cfa_reg = REG_SP;
	w->rule.cfa_off = s->cframe + LUAJIT_CFRAME_BYTES - w->regs.values[REG_SP];
	rule_set_location(&w->rule, SAVED_BASE_REGISTER, LOCATION_AT_CFA, -3);
	w->chained = false;
	return unwind_by_rule(w);
}

// Copies the members of the C frame, and the registers in which the interpreter has its state.
static __always_inline void luajit_read_cframe(struct walk *w, struct luajit_scratch *s)
{
	user_read(&s->members, sizeof(s->members), s->cframe);
	s->rbx = s->rbp = 0;
	read_saved_register(&w->regs, &w->stack, SAVED_BASE_REGISTER, &s->rbx);
	read_saved_register(&w->regs, &w->stack, SAVED_FP, &s->rbp);
}

BPF_GLOBAL_FUNC int luajit_unwind(struct walk *w, __u64 address)
{
	struct luajit_scratch *s = w ? luajit_scratch_get(w->context) : NULL;
	if (!s)
		return STEP_NATIVE;
	const struct luajit_layout *l = &w->luajit.layout;
	__u32 file_off = w->mapping.file != FILE_ANONYMOUS && w->regs.interrupted
				 ? address - mapping_get_base(&w->mapping)
				 : 0;
	s->is_in_exit = function_range_contains(&l->exit, file_off);
	s->is_in_transition = s->is_in_exit || function_range_contains(&l->entry, file_off);
	if (!luajit_find_cframe(w, s, address))
		return STEP_NATIVE;
	luajit_read_cframe(w, s);

	s->chunk.instructions = (struct lua_instruction_set){
		.jump_bias = 0x8000,
		.opcode_mask = 0xff,
		.a_shift = 8,
		.jump_shift = 16,
		.call = LUAJIT_OP_CALLM,
		.jump = LUAJIT_OP_JMP,
		.jump_count = 1,
		.extra_argument = LUA_NO_OPCODE,
		.closure = LUA_NO_OPCODE,
	};
	s->trace_base = s->chunk.hashed_source = s->chunk.source_hash = 0;
	if (s->cursor_base)
		luajit_load_frame(w, s, s->cursor_base, s->members.pc);
	else if (!s->running_trace_base)
		luajit_load_interpreted_frame(w, s);
	else if (!luajit_load_trace_frame(w, s, address))
		return STEP_NATIVE;
	return luajit_unwind_cframe(w, s, address);
}

static __always_inline int luajit_frame(struct walk *w, __u64 address)
{
	bool is_interpreter = w->mapping.file == w->luajit.file &&
			      function_range_contains(&w->luajit.layout.interpreter,
						      address - mapping_get_base(&w->mapping));
	return is_interpreter || w->mapping.file == FILE_ANONYMOUS ? luajit_unwind(w, address)
								   : STEP_NATIVE;
}
#else
// The examiner supports LuaJIT only on x86-64.
static __always_inline int luajit_frame(struct walk *w, __u64 address)
{
	return STEP_NATIVE;
}
#endif

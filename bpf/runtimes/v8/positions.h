// Converts a frame's code offset to source positions.
//
// A position has the script offset plus 1 from bit 1, and the inlining ID plus 1 from bit 31
// (src/codegen/source-position.h). 0 means no position.
#pragma once

#include "bpf/runtimes/v8/maglev.h"

#define V8_POSITION_EXTERNAL 1 // not in any script
#define V8_INLINING_SHIFT 31
#define V8_DEOPT_EXIT_BYTES 4
#define V8_BYTECODE_BYTES_MAX 32
#define V8_ITERATION_ENTRIES 16 // amortizes the cost of a bpf_loop() iteration
#define V8_TABLE_ITERATIONS (V8_TABLE_ENTRIES_MAX / V8_ITERATION_ENTRIES)

static __always_inline __u64 v8_get_script_offset(__u64 position)
{
	return position & V8_POSITION_EXTERNAL ? ~0ULL : (position >> 1 & 0x3fffffff) - 1;
}

static __always_inline __u64 v8_get_inlining_id(__u64 position)
{
	return position >> V8_INLINING_SHIFT & 0xffff;
}

// A table entry is a code offset delta and a signed position delta.
static long v8_position_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	v->iteration_count++;
	if (!v8_stream_fill(&v->table, 2 * V8_VARINT_BYTES * V8_ITERATION_ENTRIES))
		return 1;
#pragma nounroll
	for (int i = 0; i < V8_ITERATION_ENTRIES; i++) {
		v->found = v->table.address <= v->table.end;
		if (v->table.address >= v->table.end)
			return 1;
		v->table_offset +=
			v8_stream_decode_varint(&v->table) >> c->layout->position_flag_bits % 8;
		if (v->table_offset > v->target)
			return 1;
		__u64 delta = v8_stream_decode_varint(&v->table);
		v->position += delta >> 1 ^ -(delta & 1);
	}
	v->found = false;
	return 0;
}

BPF_GLOBAL_FUNC __u64 v8_lookup_position(struct walk *w, const struct v8_layout *l, __u64 table,
					 __s64 offset)
{
	if (!w || !l)
		return 0;
	struct v8_walk *v = &w->v8;
	v8_stream_open(&v->table, table, V8_ARRAY_DATA);
	v->table_offset = -1; // offset of the function entry
	v->target = offset;
	v->position = v->found = 0;
	bpf_loop(V8_TABLE_ITERATIONS, v8_position_callback, &(struct v8_context){ w, .layout = l },
		 0);
	return v->found ? v->position : 0;
}

// Returns the size of the bytecode at `bytes`, or 0 if it is unknown. Opcodes 0 to 3 are prefixes,
// which widen the next bytecode's operands to two or four bytes.
static __always_inline __u64 v8_get_bytecode_size(const struct v8_layout *l, const __u8 *bytes)
{
	__u64 prefixed = bytes[0] - 4ULL;
	barrier_var(prefixed); // avoids branches for the verifier to explore
	prefixed >>= 63;
	barrier_var(prefixed);
	__u64 bytecode = bytes[prefixed & 1];
	barrier_var(bytecode);
	__u64 sizes = bytecode < V8_BYTECODES_MAX ? l->bytecode_sizes[bytecode] : 0;
	return sizes ? (sizes & 15) + prefixed * (1 + (sizes >> 4) * (1 + 2 * (bytes[0] & 1))) : 0;
}

// The bytecode offset table of baseline code has the prologue's size, and then the machine code
// size of each bytecode.
static long v8_baseline_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	v->iteration_count++;
	if (!v8_stream_fill(&v->table, V8_VARINT_BYTES * V8_ITERATION_ENTRIES) ||
	    !v8_stream_fill(&v->bytecodes, V8_BYTECODE_BYTES_MAX * V8_ITERATION_ENTRIES))
		return 1;
#pragma nounroll
	for (int i = 0; i < V8_ITERATION_ENTRIES; i++) {
		v->table_offset += v8_stream_decode_varint(&v->table);
		if (v->table.address > v->table.end || v->bytecodes.address >= v->bytecodes.end)
			return 1;
		v->found = v->table_offset > v->target;
		__u64 size = v8_get_bytecode_size(c->layout, v8_stream_get_bytes(&v->bytecodes));
		if (v->found || !size)
			return 1;
		v->bytecodes.address += size;
	}
	return 0;
}

// Converts *offset from a baseline code offset to a bytecode offset. Returns false on failure.
static __always_inline bool v8_convert_baseline_offset(struct walk *w, const struct v8_layout *l,
						       __s64 *offset)
{
	struct v8_walk *v = &w->v8;
	v8_stream_open(&v->table, v8_read_field(v->code.object, l->code_positions), V8_ARRAY_DATA);
	v8_stream_open(&v->bytecodes, v->bytecode, l->bytecode_data);
	v->table_offset = v8_stream_read_varint(&v->table);
	v->target = *offset;
	v->found = false;
	*offset = -1;
	if (v->table_offset > v->target)
		return true;
	bpf_loop(V8_TABLE_ITERATIONS, v8_baseline_callback, &(struct v8_context){ w, .layout = l },
		 0);
	*offset = v->bytecodes.address - (v->bytecode - 1 + l->bytecode_data);
	return v->found;
}

// Lazy deoptimization redirects return addresses to deoptimization exits at the end of the code,
// which have no source positions. Restores the original *offset from TurboFan's DeoptimizationData
// or from Maglev's safepoints. Returns false if it is unknown.
static __always_inline bool v8_restore_optimized_offset(struct walk *w, const struct v8_layout *l,
							__s64 *offset)
{
	const struct v8_walk *v = &w->v8;
	__s64 first = (__s64)v8_read_deopt_field(v, l, V8_DEOPT_FIRST_EXIT) >> 32;
	__s64 exit_distance = *offset + !w->regs.interrupted - first;
	if (first <= 0 || exit_distance < 0)
		return true;
	__u64 exit = (__u64)exit_distance / V8_DEOPT_EXIT_BYTES;
	__u64 eager = v8_read_deopt_field(v, l, V8_DEOPT_EAGER_EXITS) >> 32;
	if (!exit_distance && eager && !w->regs.interrupted)
		return true; // the last instruction before the exits is a call
	if (v->code.maglev) {
		if (w->regs.interrupted || !l->maglev_safepoints || !v8_find_safepoint(w))
			return false;
		*offset = v->target - 1;
		return true;
	}
	if (exit - eager >= v8_read_deopt_field(v, l, V8_DEOPT_LAZY_EXITS) >> 32)
		return false;
	*offset = ((__s64)v8_read_deopt_field(v, l, V8_DEOPT_ENTRIES + 3 * exit + 2) >> 32) - 1;
	return *offset >= 0 && *offset + 1 < first;
}

// Returns the source position in translated frame `number`, with `number` as the inlining ID.
static __always_inline __u64 v8_get_translated_position(struct walk *w, const struct v8_layout *l,
							__u64 number)
{
	const struct v8_translated *frame = v8_get_translated_frame(&w->v8, number);
	__u64 bytecodes = v8_read_field(w->v8.code.data, v8_get_element_offset(V8_DEOPT_BYTECODES));
	__u64 bytecode = v8_read_field(bytecodes, v8_get_element_offset(frame->bytecode));
	__u64 position = v8_lookup_position(w, l, v8_read_field(bytecode, l->bytecode_positions),
					    frame->offset);
	return ((__u32)position ?: V8_POSITION_EXTERNAL) | number << V8_INLINING_SHIFT;
}

// Returns the source position of the current frame, or 0.
BPF_GLOBAL_FUNC __u64 v8_get_frame_position(struct walk *w, const struct v8_layout *l)
{
	if (!w || !l || w->v8.tier == V8_TIER_UNKNOWN)
		return 0;
	struct v8_walk *v = &w->v8;
	if (v->iteration_count >= V8_ITERATIONS_PER_SAMPLE) {
		v->is_uncacheable = true;
		return 0;
	}

	__s64 offset = v->offset;
	bool optimized = v->tier == V8_TIER_OPTIMIZED;
	v->translated_count = 0;
	if (optimized && v->code.maglev && l->maglev_translated && !w->regs.interrupted)
		return v8_decode_translation(w, l, v8_find_safepoint(w))
			       ? v8_get_translated_position(w, l, v->translated_count - 1)
			       : 0;
	if (v->tier == V8_TIER_INTERPRETED && offset >= v8_read_smi(v->bytecode, V8_ARRAY_LENGTH))
		return 0;
	if (optimized ? !v8_restore_optimized_offset(w, l, &offset)
		      : v->tier == V8_TIER_BASELINE && !v8_convert_baseline_offset(w, l, &offset))
		return 0;
	__u64 table = optimized ? v8_read_field(v->code.object, l->code_positions)
				: v8_read_field(v->bytecode, l->bytecode_positions);
	return v8_lookup_position(w, l, table, offset);
}

static __always_inline bool v8_literal_load(struct walk *w, const struct v8_layout *l, __s32 index)
{
	struct v8_walk *v = &w->v8;
	__u64 literals = v8_read_field(v->code.data, v8_get_element_offset(l->deopt_literals));
	__u64 object = index < 0 ? v->function.shared
				 : v8_read_field(literals, v8_get_element_offset(index)) &
					   ~2ULL; // weak reference
	return v8_function_load(w, l, object, &v->inlined);
}

// Loads the function with the ID `inlining` into v->inlined. Returns the source position of its
// call, or 0 on failure.
BPF_GLOBAL_FUNC __u64 v8_inlining_load(struct walk *w, const struct v8_layout *l, __u64 inlining)
{
	if (!w || !l)
		return 0;
	struct v8_walk *v = &w->v8;
	if (v->translated_count)
		return v8_literal_load(w, l, v8_get_translated_frame(v, inlining)->function)
			       ? v8_get_translated_position(w, l, inlining - 1)
			       : 0;

	// Each InliningPosition is a source position and a literal index.
	__u64 inlinings = v8_read_deopt_field(v, l, V8_DEOPT_INLININGS),
	      offset = 16 * (inlining - 1);
	if ((__s64)offset >= v8_read_smi(inlinings, V8_ARRAY_LENGTH) ||
	    !v8_literal_load(w, l, v8_read_field(inlinings, V8_ARRAY_DATA + offset + 8)))
		return 0;
	return v8_read_field(inlinings, V8_ARRAY_DATA + offset);
}

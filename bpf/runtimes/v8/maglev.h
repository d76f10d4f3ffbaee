// In V8 13.6, Maglev code has no source position table. Each call has a safepoint, however, which
// refers to a deoptimization translation: a description of the interpreter frames at that call
// (src/codegen/maglev-safepoint-table.h, src/deoptimizer/translation-opcode.h).
#pragma once

#include "bpf/runtimes/v8/code_object.h"

// Indexes in DeoptimizationData.
#define V8_DEOPT_TRANSLATIONS 0
#define V8_DEOPT_BYTECODES 2

#define V8_SAFEPOINTS_HEADER 16

enum {
	V8_OP_LAST_INTERPRETED = 1,
	V8_OP_LAST_JAVASCRIPT = 3, // 2 and 3 are frames of inlined builtins
	// MATCH_PREVIOUS_TRANSLATION: the operand is the number of instructions to take from the
	// basis.
	V8_OP_REPEAT = 44,
	V8_OP_REPEAT_SHORT, // the count is added to the opcode
	V8_OPERANDS_MAX = 6,
};

static __always_inline __u64 v8_get_operand_count(__u64 opcode)
{
	if (opcode < 16)
		return 0x3300133343123346 >> 4 * opcode & 15;
	if (opcode == 19 || opcode == 37 || opcode >= V8_OP_REPEAT_SHORT)
		return 0;
	return opcode == 43 ? 2 : 1;
}

static __always_inline struct v8_translated *v8_get_translated_frame(struct v8_walk *v, __u64 index)
{
	barrier_var(index);
	return &v->translated[index % V8_TRANSLATED_MAX];
}

// Removes and returns the lowest field of *word. The field's size in bytes is the 3-bit value at
// bit `shift` of `sizes`.
static __always_inline __u64 v8_unpack_field(__u64 *word, __u64 sizes, int shift)
{
	__u64 bits = 8 * (sizes >> shift & 7), value = *word & ((1ULL << bits) - 1);
	*word >>= bits;
	return value;
}

// A safepoint entry has a pc offset, the deoptimization index plus 1, the trampoline pc plus 1, one
// more byte, and a register set.
static long v8_safepoint_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	const __u8 *bytes = v8_stream_peek(&v->table);
	if (!bytes)
		return 1;
	__u64 word = *(const __u64 *)bytes, sizes = v->safepoint_sizes;
	__u64 pc_offset = v8_unpack_field(&word, sizes, 4),
	      number = v8_unpack_field(&word, sizes, 7);
	v->iteration_count += index % 8 == 0;
	v->table.address += v->table_offset;
	if (pc_offset != v->offset + 1ULL && v8_unpack_field(&word, sizes, 4) != v->offset + 2ULL)
		return 0;
	v->found = number;
	v->target = pc_offset;
	return 1;
}

// Returns the current frame's deoptimization index plus 1, or 0. Sets v->target to the pc offset at
// which the frame's call ends.
static __always_inline __u64 v8_find_safepoint(struct walk *w)
{
	struct v8_walk *v = &w->v8;
	__u64 table = v->code.start + v->code.size, word = v8_read_word(table + 4);
	__u64 count = (__u32)word, sizes = word >> 32;
	__u64 packed = 2 * (sizes >> 4 & 7) + (sizes >> 7 & 7);
	if (!(sizes & 1) || packed > 8 || count > V8_TABLE_ENTRIES_MAX)
		return 0;

	v->safepoint_sizes = sizes;
	v->table_offset = packed + 1 + (sizes >> 1 & 7);
	v->table.address = table + V8_SAFEPOINTS_HEADER;
	v->table.end = v->table.address + count * v->table_offset;
	v->table.window_start = v->found = 0;
	barrier_var(count); // the verifier checks all 64 bits
	bpf_loop(count, v8_safepoint_callback, &(struct v8_context){ w }, 0);
	return v->found;
}

static __always_inline void v8_skip_varints(struct v8_stream *s, __u64 count)
{
	for (__u64 i = 0; i < V8_OPERANDS_MAX && i < count; i++)
		v8_stream_read_varint(s);
}

static __always_inline __u64 v8_read_opcode(struct v8_stream *s)
{
	const __u8 *bytes = v8_stream_peek(s);
	s->address++;
	return bytes ? *bytes : V8_OP_REPEAT_SHORT;
}

// Decodes one translation instruction, and advances the basis (an earlier translation) in parallel.
static long v8_translation_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	struct v8_stream *stream = &v->table, *basis = &v->bytecodes;
	v->iteration_count += index % 8 == 0;
	__u64 opcode = v->repeats ? 0 : v8_read_opcode(stream);
	if (opcode >= V8_OP_REPEAT) {
		v->repeats = opcode == V8_OP_REPEAT ? v8_stream_read_varint(stream)
						    : opcode - V8_OP_REPEAT_SHORT;
		return stream->address > stream->end;
	}
	__u64 basis_opcode = v8_read_opcode(basis);
	if (v->repeats) {
		v->repeats--;
		opcode = basis_opcode;
		stream = basis;
	} else {
		v8_skip_varints(basis, v8_get_operand_count(basis_opcode));
	}

	__u64 operands = v8_get_operand_count(opcode);
	if (opcode <= V8_OP_LAST_INTERPRETED) {
		struct v8_translated *frame = v8_get_translated_frame(v, v->translated_count++);
		__u64 offset = v8_stream_read_varint(stream); // bit 0 is the sign
		frame->offset = offset & 1 ? -1 : offset >> 1;
		frame->function = v8_stream_read_varint(stream) >> 1;
		frame->bytecode = v8_stream_read_varint(stream) >> 1;
		operands -= 3;
	}
	v8_skip_varints(stream, operands);
	if (stream->address > stream->end)
		return 1;
	v->remaining_frames -= opcode <= V8_OP_LAST_JAVASCRIPT;
	return !v->remaining_frames;
}

// Fills in v->translated for `number`, the result of v8_find_safepoint(). Returns false on failure.
static __always_inline bool v8_decode_translation(struct walk *w, const struct v8_layout *l,
						  __u64 number)
{
	if (!number)
		return false;
	struct v8_walk *v = &w->v8;
	__u64 translations =
		v8_read_field(v->code.data, v8_get_element_offset(V8_DEOPT_TRANSLATIONS));
	__u64 start = v8_read_deopt_field(v, l, V8_DEOPT_ENTRIES + 3 * (number - 1) + 1) >> 32;
	v8_stream_open(&v->table, translations, V8_ARRAY_DATA);
	v8_stream_open(&v->bytecodes, translations, V8_ARRAY_DATA);

	// The first instruction has the distance back to the basis, and two frame counts.
	v->table.address += start + 1;
	v->bytecodes.address += start + 1 - v8_stream_read_varint(&v->table);
	v8_stream_read_varint(&v->table);
	v->remaining_frames = v8_stream_read_varint(&v->table) >> 1;
	v8_skip_varints(&v->bytecodes, 3);
	if (v->remaining_frames - 1 >= V8_TRANSLATED_MAX)
		return false;
	v->repeats = 0;
	bpf_loop(V8_TABLE_ENTRIES_MAX, v8_translation_callback, &(struct v8_context){ w }, 0);
	return !v->remaining_frames && v->translated_count;
}

// Converts a source position in a script to a line number.
//
// V8 computes a script's line ends only when it formats a stack trace, so this counts the line
// breaks in the source. For a long script, the count before each chunk is cached. Only the line
// number leaves the kernel.
#pragma once

#include "bpf/runtimes/v8/heap.h"
#include "format/runtimes/v8.h"

#define V8_CHUNK_BYTES 2048
#define V8_ITERATION_BYTES 256
#define V8_LINE_CACHE_ENTRIES 16384
#define V8_LINE_BREAKS_MASK ((1ULL << 24) - 1)

// Per-sample budget in bpf_loop() iterations. A later sample continues the remaining work.
#define V8_ITERATIONS_PER_SAMPLE 1024
#define V8_CHUNKS_PER_SAMPLE (V8_ITERATIONS_PER_SAMPLE / (V8_CHUNK_BYTES / V8_ITERATION_BYTES))

// Each entry has the high bits of a script's key, and the number of line breaks before one chunk.
DEFINE_CACHE(v8_line_cache, __u64, V8_LINE_CACHE_ENTRIES)

// bpf_loop() context.
struct v8_context {
	struct walk *walk;
	union {
		const struct v8_layout *layout;
		const struct v8_function *function;
		const __u64 *text;
	};
};

// Returns a word with 1 in each `bits`-wide lane in which `word` equals `character`.
static __always_inline __u64 v8_match_characters(__u64 word, __u64 character, int bits)
{
	__u64 ones = ~0ULL / ((1 << bits) - 1), low = ones * ((1 << (bits - 1)) - 1);
	word ^= ones * character;
	return ~(((word & low) + low) | word) >> (bits - 1) & ones;
}

// ECMAScript's line terminators are LF, CR, CR LF, U+2028 and U+2029.
static __always_inline void v8_count_line_breaks(struct v8_walk *v, const __u64 *words, int bits)
{
	__u64 ones = ~0ULL / ((1 << bits) - 1), sums = 0, carry = v->after_cr;
#pragma nounroll // unrolling exceeds the stack limit of Linux 6.1
	for (int i = 0; i < V8_ITERATION_BYTES / 8; i++) {
		__u64 cr_matches = v8_match_characters(words[i], '\r', bits);
		sums += cr_matches +
			(v8_match_characters(words[i], '\n', bits) & ~(cr_matches << bits | carry));
		if (bits == 16)
			sums += v8_match_characters(words[i] & ~ones, 0x2028, bits);
		carry = cr_matches >> (64 - bits);
	}
	v->after_cr = carry;
	if (bits == 8) // the total may overflow a byte
		sums = (sums + (sums >> 8)) & 0x00ff00ff00ff00ff;
	v->line_breaks += sums * 0x0001000100010001 >> 48;
}

static long v8_count_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	__u64 iteration = index;
	barrier_var(iteration);
	const __u64 *words = c->text + iteration % (V8_CHUNK_BYTES / V8_ITERATION_BYTES) *
					       V8_ITERATION_BYTES / 8;
	if (v->character_shift)
		v8_count_line_breaks(v, words, 16);
	else
		v8_count_line_breaks(v, words, 8);
	return 0;
}

// Adds the line breaks in the first `size` bytes of the current chunk to v->line_breaks. Returns
// false if the chunk is unreadable.
static __always_inline bool v8_count_chunk(struct walk *w, __u64 size)
{
	struct code_scratch *s = walk_get_code_scratch(w);
	barrier_var(size);
	if (!s || size > V8_CHUNK_BYTES)
		return false;
	struct v8_walk *v = &w->v8;
	__u64 start = v->characters + v->chunk * V8_CHUNK_BYTES;
	if (user_read(s->slack, size, (void *)start)) {
		v->read_failed = true;
		return false;
	}
	for (int i = 0; i < V8_ITERATION_BYTES / 8; i++)
		READ_ONCE(((__u64 *)(s->slack + size))[i]) = 0;

	__u64 previous_character =
		v->chunk ? v8_read_word(start - 8) >> (v->character_shift ? 48 : 56) : 0;
	v->after_cr = previous_character == '\r';
	__u32 iterations = (size + V8_ITERATION_BYTES - 1) / V8_ITERATION_BYTES;
	v->iteration_count += iterations;
	bpf_loop(iterations, v8_count_callback, &(struct v8_context){ w, .text = (void *)s->slack },
		 0);
	return true;
}

// Counts the current chunk, up to the byte offset `end` in the script. If that is in a later chunk,
// caches the count and advances. Returns STEP_CALLER then, STEP_ROOT at `end`, or else a failure.
BPF_GLOBAL_FUNC int v8_advance_chunk(struct walk *w, __u64 script_key, __u64 end)
{
	if (!w)
		return TRUNCATED_RUNTIME;
	struct v8_walk *v = &w->v8;
	__u64 size = end - v->chunk * V8_CHUNK_BYTES;
	bool is_last = size < V8_CHUNK_BYTES;
	if (!is_last && (v->iteration_count >= V8_ITERATIONS_PER_SAMPLE || page_copies_are_low())) {
		v->is_uncacheable = true;
		return TRUNCATED_RUNTIME;
	}
	if (!v8_count_chunk(w, is_last ? size : V8_CHUNK_BYTES))
		return TRUNCATED_RUNTIME;
	if (is_last)
		return STEP_ROOT;
	__u64 *slot = v8_line_cache_at(script_key + ++v->chunk);
	if (!slot || v->line_breaks > V8_LINE_BREAKS_MASK || has_pending_page_copies())
		return TRUNCATED_RUNTIME;
	*slot = (script_key & ~V8_LINE_BREAKS_MASK) | v->line_breaks;
	return STEP_CALLER;
}

// Searches backward for the nearest chunk whose count is cached.
static long v8_line_cache_callback(__u32 index, struct v8_context *c)
{
	struct v8_walk *v = &c->walk->v8;
	if (!v->chunk)
		return 1;
	const __u64 *slot = v8_line_cache_at(c->function->script_key + v->chunk);
	__u64 cached = slot ? READ_ONCE(*slot) : 0;
	if ((cached ^ c->function->script_key) <= V8_LINE_BREAKS_MASK) {
		v->line_breaks = cached & V8_LINE_BREAKS_MASK;
		return 1;
	}
	v->chunk--;
	return 0;
}

// Returns the line of the source position `character` in the script of `f`, or 0.
BPF_GLOBAL_FUNC __u64 v8_get_line(struct walk *w, const struct v8_function *f, __u64 character)
{
	if (!w || !f || !v8_string_open(&w->v8, v8_read_field(f->script, V8_SCRIPT_SOURCE)))
		return 0;
	struct v8_walk *v = &w->v8;
	__u64 size = character << v->character_shift, last = size / V8_CHUNK_BYTES;
	if (character > v->length || last >= V8_LINE_CACHE_ENTRIES)
		return 0;

	v->chunk = last;
	v->line_breaks = 0;
	bpf_loop(V8_LINE_CACHE_ENTRIES, v8_line_cache_callback,
		 &(struct v8_context){ w, .function = f }, 0);
	int r = STEP_CALLER;
	for (int i = 0; i <= V8_CHUNKS_PER_SAMPLE && r == STEP_CALLER; i++)
		r = v8_advance_chunk(w, f->script_key, size);
	if (r != STEP_ROOT)
		return 0;
	__s64 line = v->line_breaks + 1 + v8_read_smi(f->script, V8_SCRIPT_FIRST_LINE);
	return line > 0 && line < V8_INLINED ? line : 0;
}

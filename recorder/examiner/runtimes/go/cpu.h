// The architecture-specific part of Go support, implemented in x86_64.c and aarch64.c.
#pragma once

#include "bpf/abi/runtimes/go.h"
#include "common/binary/go/table.h"

// Returns the rule for a pc at which the stack pointer is `sp_delta` bytes below its entry value.
struct unwind_rule go_cpu_make_sp_rule(int32_t sp_delta);

// Returns the rule based on a frame pointer that the function set up at `sp_delta`.
struct unwind_rule go_cpu_make_fp_rule(int32_t sp_delta);

// Returns the rule for a pc in crosscall2, through which C calls Go.
struct unwind_rule go_cpu_make_crosscall_rule(int32_t sp_delta, unsigned release);

enum go_effect {
	GO_EFFECT_NONE,
	GO_EFFECT_SETS_FP,     // to this function's frame
	GO_EFFECT_CLOBBERS_FP, // writes any other value to it
	GO_EFFECT_RETURNS,
};

// Consumes one instruction. An unknown one fails the cursor.
enum go_effect go_cpu_take_instruction(struct cursor *code);

// Sets the location and offset of g (for a GOT slot, its ELF address), `cgo_frame_size` and
// `cgo_saved_sp`.
bool go_cpu_fill_layout(struct go_table *t, unsigned release, struct go_layout *layout);

// Reads up to `capacity` bytes of the code of `f`. Returns an empty cursor on failure.
static inline struct cursor go_read_code(const struct go_table *t, const struct go_function *f,
					 uint8_t *buffer, size_t capacity)
{
	size_t size = MIN(f->size, capacity);
	return cursor_of(buffer, elf_read_vaddr(t->elf, f->elf_vaddr, size, buffer) ? 0 : size);
}

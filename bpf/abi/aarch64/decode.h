// Fields and classes of arm64 instructions (Arm Architecture Reference Manual, chapter C4).
#pragma once

#include <linux/types.h>
#include <stdbool.h>

#define A64_ZERO_REGISTER 31
#define A64_RET 0xd65f03c0

#define A64_MATCHES(code, mask, pattern) (((code) & (mask)) == (pattern))
#define A64_FIELD(code, shift, bits) ((__u64)(code) >> (shift) & ((1ULL << (bits)) - 1))
#define A64_SIGNED_FIELD(code, shift, bits) \
	((__s64)((__u64)(code) << (64 - (shift) - (bits))) >> (64 - (bits)))
#define A64_RD(code) A64_FIELD(code, 0, 5)
#define A64_RN(code) A64_FIELD(code, 5, 5)
#define A64_RM(code) A64_FIELD(code, 16, 5)
#define A64_BIT(reg) (1ULL << (reg))

static inline bool a64_is_call(__u32 code)
{
	return A64_MATCHES(code, 0xfc000000, 0x94000000) || // bl
	       A64_MATCHES(code, 0xfeff0000, 0xd63f0000);   // blr, and its authenticating forms
}

static inline bool a64_is_jump(__u32 code)
{
	return A64_MATCHES(code, 0xfc000000, 0x14000000); // b
}

static inline bool a64_is_indirect_jump(__u32 code)
{
	return A64_MATCHES(code, 0xfebf0000, 0xd61f0000); // br, ret, and their authenticating forms
}

// Returns the byte offset of the target of a jump or a conditional branch, or else 0.
static inline __s64 a64_get_branch_offset(__u32 code)
{
	if (a64_is_jump(code))
		return 4 * A64_SIGNED_FIELD(code, 0, 26);
	if (A64_MATCHES(code, 0x7e000000, 0x36000000)) // tbz, tbnz
		return 4 * A64_SIGNED_FIELD(code, 5, 14);
	bool is_conditional = A64_MATCHES(code, 0xff000000, 0x54000000) || // b.cond
			      A64_MATCHES(code, 0x7e000000, 0x34000000);   // cbz, cbnz
	return is_conditional ? 4 * A64_SIGNED_FIELD(code, 5, 19) : 0;
}

static inline bool a64_is_adrp(__u32 code)
{
	return A64_MATCHES(code, 0x9f000000, 0x90000000);
}

// Returns the result of the adrp instruction `code` at `address`.
static inline __u64 a64_get_adrp_page(__u32 code, __u64 address)
{
	return (address / 4096 + 4 * A64_SIGNED_FIELD(code, 5, 19) + A64_FIELD(code, 29, 2)) * 4096;
}

static inline bool a64_is_add_immediate(__u32 code)
{
	return A64_MATCHES(code, 0xffc00000, 0x91000000);
}

// Returns 4 or 8 for an ldr of that many bytes with an unsigned offset, or else 0.
static inline unsigned a64_get_load_bytes(__u32 code)
{
	return A64_MATCHES(code, 0xbfc00000, 0xb9400000) ? 1 << (code >> 30) : 0;
}

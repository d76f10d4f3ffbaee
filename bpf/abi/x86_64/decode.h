// Decodes the length and main fields of the x86-64 instructions that a JIT emits: integer, SSE and
// AVX.
//
// Compiles for BPF and for the host. The opcode maps are in Intel's SDM, volume 2, appendix A.
#pragma once

#include <linux/types.h>
#include <stdbool.h>

// The decoder may read this many bytes, which is more than the maximum instruction length.
#define DECODE_READ_BYTES 32

#define DECODE_NO_BASE 16
#define OPCODE_0F 0x100 // then 0x200 for 0f 38, and 0x300 for 0f 3a

struct decoded {
	__s32 displacement; // in bytes
	__s32 immediate;    // its first 4 bytes at most, or a branch's distance
	__u16 opcode;
	__u8 size;
	__u8 modrm;
	__u8 vector_bytes;
	__u8 at_stack_pointer; // its memory operand is rsp + displacement
	__u8 base; // of a memory operand without an index, as encoded; or DECODE_NO_BASE
	__u8 rex;
};

#define DECODE_INLINE static inline __attribute__((always_inline))

// Returns whether `opcode` is in a 256-bit set, given as the four words `a` to `d`.
DECODE_INLINE __u64 opcode_is_in_set(__u64 opcode, __u64 a, __u64 b, __u64 c, __u64 d)
{
	__u64 high = -(opcode >> 7 & 1), odd = -(opcode >> 6 & 1);
	__u64 even_word = a ^ ((a ^ c) & high), odd_word = b ^ ((b ^ d) & high);
	return (even_word ^ ((even_word ^ odd_word) & odd)) >> opcode % 64 & 1;
}

// Decodes the prefixes and the opcode, and returns their size.
DECODE_INLINE __u64 decode_opcode(const __u8 *code, struct decoded *ret, __u64 *ret_rex)
{
	__u64 bytes, size = 0;
	__builtin_memcpy(&bytes, code, sizeof(bytes));
	for (int i = 0; i < 2 && ((__u8)bytes == 0x66 || (bytes & 0xfe) == 0xf2); i++) {
		bytes >>= 8;
		size++;
	}
	__u64 first = (__u8)bytes, map = 0, escape = 0;
	ret->vector_bytes = 16;
	*ret_rex = 0;
	if (first == 0xc5) {
		ret->vector_bytes = 16 << (bytes >> 10 & 1);
		map = 1;
		escape = 2;
	} else if (first == 0xc4 || first == 0x62) {
		ret->vector_bytes = 16 << (first == 0xc4 ? bytes >> 18 & 1 : bytes >> 29 & 3);
		*ret_rex = ~bytes >> 13 & 7;
		map = bytes >> 8 & 3;
		escape = first == 0xc4 ? 3 : 4;
	} else {
		if (first >> 4 == 4) {
			*ret_rex = first;
			bytes >>= 8;
			size++;
		}
		if ((__u8)bytes == 0x0f)
			map = (bytes & 0xfd00) == 0x3800 ? 2 + (bytes >> 9 & 1) : 1;
		escape = map - (map == 3);
	}
	ret->opcode = map << 8 | (__u8)(bytes >> 8 * escape);
	return size + escape + 1;
}

DECODE_INLINE __s32 decode_signed(const __u8 *code, __u64 size)
{
	__s32 value;
	__builtin_memcpy(&value, code, sizeof(value));
	return size >= 4 ? value : size == 2 ? (__s16)value : size ? (__s8)value : 0;
}

// Decodes the ModRM byte, SIB byte and displacement, and returns their size.
DECODE_INLINE __u64 decode_operand(const __u8 *code, __u64 rex, struct decoded *ret)
{
	__u64 mod = code[0] >> 6, has_index = mod != 3 && code[0] % 8 == 4;
	__u64 base = (has_index ? code[1] : code[0]) % 8;
	__u64 size = mod == 1 ? 1 : mod == 2 || (mod == 0 && base == 5) ? 4 : 0;
	ret->modrm = code[0];
	bool uses_index = has_index && ((code[1] & 0x38) != 0x20 || rex & 2);
	bool has_base = mod != 3 && !(mod == 0 && base == 5);
	ret->base = has_base && !uses_index ? base | (rex & 1) << 3 : DECODE_NO_BASE;
	ret->at_stack_pointer = ret->base == 4;
	ret->displacement = decode_signed(code + 1 + has_index, size);
	return 1 + has_index + size;
}

DECODE_INLINE __u64 get_immediate_size(const struct decoded *in, __u64 first, __u64 rex)
{
	__u64 opcode = in->opcode, word = first == 0x66 && !(rex & 8) ? 2 : 4;
	if (opcode >= 2 * OPCODE_0F)
		return opcode >= 3 * OPCODE_0F;
	if (opcode >= OPCODE_0F)
		return 4 * opcode_is_in_set(opcode, 0, 0, 0xffff, 0) +
		       opcode_is_in_set(opcode, 0, 0xfULL << 48, 0x0400101000000000, 0x74);
	if (opcode >> 1 == 0xf6 >> 1) // only TEST has an immediate
		return in->modrm & 0x30 ? 0 : opcode & 1 ? word : 1;
	if (opcode == 0xc2) // RET
		return 2;
	if (opcode >> 2 == 0xa0 >> 2 || (opcode >> 3 == 0xb8 >> 3 && rex & 8))
		return 8;
	return word * opcode_is_in_set(opcode, 0x2020202020202020, 0x3ULL << 40, 0xff00020000000002,
				       0x30000000080) +
	       opcode_is_in_set(opcode, 0x1010101010101010, 0xffff0c0000000000, 0x00ff010000000009,
				0x80f00002043);
}

DECODE_INLINE __u64 opcode_has_modrm(__u64 opcode)
{
	if (opcode < OPCODE_0F)
		return opcode_is_in_set(opcode, 0x0f0f0f0f0f0f0f0f, 0xa0800000000, 0xffff,
					0xc0c00000ff0f00c3);
	return opcode >= 2 * OPCODE_0F ||
	       !opcode_is_in_set(opcode, 0x00ff000000004be0, 1ULL << 55, 0x7070000ffff, 0xff00);
}

// Makes the next phase reload its inputs from memory. The verifier then has the same state after
// every path through the previous phase, and explores the next one only once.
#define DECODE_END_PHASE() __asm__ volatile("" : : : "memory")

DECODE_INLINE void decode_instruction(const __u8 *code, struct decoded *ret)
{
	*ret = (struct decoded){};
	__u64 rex;
	ret->size = decode_opcode(code, ret, &rex);
	ret->rex = rex;
	DECODE_END_PHASE();
	if (opcode_has_modrm(ret->opcode))
		ret->size += decode_operand(code + ret->size % 8, ret->rex, ret);
	DECODE_END_PHASE();
	if (code[0] == 0x62 && ret->modrm >> 6 == 1) // disp8*N, with the N of full-vector moves
		ret->displacement *= ret->vector_bytes;
	__u64 immediate_size = get_immediate_size(ret, code[0], ret->rex);
	ret->immediate = decode_signed(code + ret->size % 16, immediate_size);
	ret->size += immediate_size;
}

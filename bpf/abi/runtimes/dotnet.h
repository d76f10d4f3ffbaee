// The .NET runtime's layout, which the examiner passes to BPF, and the per-sample unwinder state.
#pragma once

#include "bpf/abi/runtimes/tls.h"
#include "bpf/abi/unwind_table.h"

// Rule kinds in the unwind tables of ReadyToRun code. Outside an epilogue, the first two are
// evaluated like RULE_CFA.
enum {
	DOTNET_RULE_METHOD = RULE_RUNTIME,
	DOTNET_RULE_HANDLER, // a funclet (catch, filter or finally block), with its own frame
	DOTNET_RULE_STUB,
};

// Offsets and sizes that are equal in all supported versions.
enum {
	DOTNET_RANGE_FLAGS_OFFSET = 16,
	DOTNET_RANGE_HEAP_OFFSET = 40,
	DOTNET_HEAP_BASE_OFFSET = 32, // the pointer to the nibble map follows
	DOTNET_HEADER_METHOD_OFFSET = 24,
	DOTNET_HEADER_FUNCTIONS_OFFSET = 36,
	DOTNET_CHUNK_BYTES = 24,
	DOTNET_TYPE_MODULE_OFFSET = 24,
};

#define DOTNET_IMAGE_CHAIN_MAX 4

struct dotnet_layout {
	__u32 code_end;	 // file offset at which the runtime's code ends; assemblies may follow
	__s32 dac_table; // from mapping_get_base() to g_dacTable
	__u32 dynamic_name_offset;
	// Offsets of the pointers that lead from a Module to its PE image. 0 ends the chain early.
	__u16 image_chain[DOTNET_IMAGE_CHAIN_MAX];
	__u16 thread_frame_offset; // of Thread::m_pFrame
	__u16 call_site_offset;	   // of InlinedCallFrame::m_pCallSiteSP
	__u16 tls_word_count;
	struct tls_variable tls_block;
};

// State after applying some unwind codes. Offsets are relative to the frame pointer if
// `is_fp_based`, and otherwise to the stack pointer.
struct dotnet_prologue {
	__u32 header;	 // of the UNWIND_INFO
	__u32 pc_offset; // from the start of the function
	__s32 stack_offset, saved_fp_offset;
	__u8 is_fp_based, fp_saved, is_unsupported;
};

#define DOTNET_CODES_MAX 30

// The cached data for an address: its frame and unwind rule, or the code heap that contains it.
struct dotnet_cache_entry {
	__u64 key;
	union {
		struct {
			__u64 frame;
			struct unwind_rule rule;
		};
		struct {
			__u64 start, end, nibble_map;
		} heap;
	};
};

struct dotnet_walk {
	struct dotnet_layout layout;
	__u64 range_map;      // 0 until first use, which also sets `layout`
	__u64 last_cfa;	      // the stack pointer after popping the last managed frame
	__u64 last_rule_kind; // of that frame's rule
	struct dotnet_cache_entry entry;

	// The search for the InlinedCallFrame after a gap.
	__u64 unwound_sp; // the stack below it has been unwound, or 0
	__u64 tls_block, call_frame;

	// The JIT-compiled method that is being resolved.
	__u64 method, method_start, function_start, function_end;
	__u64 search_low,
		search_high; // in memory, so that the verifier does not track their values
	__u8 is_permanent;   // the runtime never frees this code
	struct dotnet_prologue prologue;
	union {
		__u8 bytes[4 + 2 * DOTNET_CODES_MAX + 8];
		__u64 words[9];
	};
};

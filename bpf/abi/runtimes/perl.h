// The Perl layout that the examiner passes to BPF, the members of Perl's structs that BPF reads,
// and the per-sample state.
#pragma once

#include "bpf/abi/runtimes/range.h"
#include "bpf/abi/runtimes/tls.h"
#include "bpf/abi/unwind_table.h"

enum perl_variable {
	PERL_OP,	   // PL_op
	PERL_CURCOP,	   // PL_curcop
	PERL_CURSTACKINFO, // PL_curstackinfo
	PERL_TOP_ENV,	   // PL_top_env
	PERL_RANDOM_STATE, // PL_internal_random_state
	PERL_VARIABLES,
};

struct perl_layout {
	// Offsets in the interpreter struct, or from the load base in a build without one.
	__s64 variables[PERL_VARIABLES];
	__s64 first_interpreter; // offset of PL_curinterp; 0 if the next member is set
	struct tls_variable current_interpreter; // PL_current_context, from 5.36

	__u16 got_variable_mask; // bit set: the variable's offset is that of its GOT slot
	__u16 sv_undef_offset;	 // offset of PL_sv_undef in the interpreter struct, or 0

	__u16 op_nextstate, op_scope; // op types
	__u16 glob_package;	      // offset of xgv_stash, which depends on NV's alignment
	__u8 file_is_glob;	      // a COP points to its file's GV, not to the file name
	__u8 aux_follows_buckets;     // xpvhv_aux follows the buckets, not the body
	__u32 slab_slots;	      // offset in OPSLAB to which slot offsets are relative

	struct function_range runloops[2]; // Perl_runops_standard() and Perl_runops_debug()
	struct function_range perl_run, call_sv, amagic_call, eval_sv, leave_scope;
};

_Static_assert(sizeof(struct perl_layout) <= 4 * RUNTIME_LAYOUT_WORDS, "layout exceeds its slot");

// PERL_SI: a context stack. Sorting, magic, destructors and similar operations push a new one.
struct perl_stack {
	__u64 values, contexts, previous, next;
	__s32 top, max_index;
	__s32 top_call; // si_cxsubix: innermost sub, format or eval context, or -1
	__s32 type;
};

// Bits of cx_type.
#define PERL_CONTEXT_MASK 0xf
#define PERL_CONTEXT_BLOCK 2
#define PERL_CONTEXT_SUB 9
#define PERL_CONTEXT_EVAL 11
#define PERL_CONTEXT_SUBSTITUTION 12 // the only type without a COP
#define PERL_CONTEXT_DEFER 13
#define PERL_SUB_IS_MULTICALL 0x10 // one runloop invocation for each call
#define PERL_SUB_IS_FAKE 0x80	   // CXp_SUB_RE_FAKE: pushed for a regex code block
#define PERL_EVAL_IS_REAL 0x20	   // CXp_REAL: eval of a string or a file

// PERL_CONTEXT: an active block. The members from `return_op` on are valid only for calls.
struct perl_context {
	__u8 type, unused_1[15];
	__u64 cop_address; // blk_oldcop
	__u64 unused_2[3];
	__u64 return_op;
	__s32 previous_call, unused_3;
	__u64 unused_4;
	__u64 sub;
	__u64 unused_5[3];
};

// OP, followed by the additional members of COP and UNOP.
struct perl_op {
	__u64 next, sibling, function, target;
	__u16 type : 9, optimized : 1, in_slab : 1, unused_1 : 3, has_sibling : 1, unused_2 : 1;
	__u8 flags, unused_3;
	__u32 line;
	__u64 first_child, file;
	__u32 hints, sequence;
};

#define PERL_CONTEXT_WINDOW_SIZE 16
#define PERL_BRANCHES_MAX 32

// Classifies a runloop invocation by its caller, which determines where its contexts start.
enum perl_runloop_kind {
	PERL_RUNLOOP_MAIN,
	PERL_RUNLOOP_SUB,
	PERL_RUNLOOP_EVAL,
	PERL_RUNLOOP_BLOCK,	 // of sort, List::Util, a regex or defer
	PERL_RUNLOOP_NO_CONTEXT, // continues an outer runloop, or folds a constant
};

// State of the depth-first search for a call in a statement's op tree.
struct perl_op_search {
	__u64 op;
	__u32 line, branch_count;
	struct {
		__u64 op, line;
	} branches[PERL_BRANCHES_MAX];
};

struct perl_cache_entry {
	__u64 key, serial, line;
	__u64 body, name_key; // of a named sub's CV, to detect that it was renamed; or 0
};

// The members of a call context that BPF uses.
struct perl_call {
	__u64 type, cop_address, return_op, sub;
};

// The unwinder's position in the thread's context stacks.
struct perl_walk {
	__u64 interpreter, first_interpreter; // 0 until one is found
	__u64 key;			      // identifies this interpreter instance
	__u64 op;			      // PL_op
	__u64 jmpenv;			      // innermost JMPENV not yet unwound
	__u64 stack_address;
	struct perl_stack stack; // `top` and `top_call` index the next contexts to read

	// Position of the next frame: its COP, and the op at which it resumes, or 0.
	__u64 cop_address, return_op;

	// The next frame's call context, its CV or 0, that CV's GV, and the HEKs of its names.
	struct perl_call call;
	__u64 sub, glob, name, package;
	__u64 body, name_key; // for its cache entry
	__u64 frame_op;	      // an op known to belong to the frame's code, or 0
	__u64 cache_key;
	struct perl_cache_entry cache_entry;

	__s32 window_start; // stack index of contexts[0]; above the top if empty
	__u32 result;	    // of the last bpf_loop() iteration
	__u32 ops_read;
	__u32 last_thread;	  // for interpreter_cache_mapping()
	__u32 docatch_start;	  // 1 + frame count before a PERL_RUNLOOP_NO_CONTEXT loop, or 0
	__u32 first_frame_index;  // in the sample, of the innermost runloop
	__u8 is_misaligned;	  // a range of contexts does not match its runloop
	__u8 runloop_kind;	  // enum perl_runloop_kind
	__u8 kind;		  // enum perl_code of the next frame
	__u8 innermost;		  // no call context has been read yet
	__u8 entering;		  // C code is calling a sub whose runloop has not started
	__u8 entry_call_seen;	  // the sub for which this runloop was invoked has been read
	__u8 in_leave_scope;	  // the sample is in leave_scope()
	__u8 is_synced;		  // perl_sync_innermost_runloop() has run
	__u8 outside_compilation; // an eval that may have changed PL_compiling has been read
	__u8 interpreter_missing; // a runloop's interpreter was not found

	struct perl_op cop; // copy of the COP at `cop_address`
	struct perl_context contexts[PERL_CONTEXT_WINDOW_SIZE];
	struct perl_op_search search;
};

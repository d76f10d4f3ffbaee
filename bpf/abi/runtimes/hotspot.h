// The layout of a libjvm.so, which the examiner passes to BPF.
//
// The VM describes its structures in the VMStructs tables, gHotSpotVMStructs and gHotSpotVMTypes.
// The file contains the type and field names, but most values are initialized at load time. The
// layout therefore has the location of each value, and BPF reads the value from the process.
#pragma once

#include <linux/types.h>

// X(id, type, field). The value is the address of a static field, the offset of any other field, or
// the size of the type if `field` is "". Static fields come first.
#define HOTSPOT_COMMON_FIELDS(X)                                            \
	X(HS_HEAPS, "CodeCache", "_heaps")                                  \
	X(HS_INTERPRETER, "AbstractInterpreter", "_code")                   \
	X(HS_CALL_STUB_RETURN, "StubRoutines", "_call_stub_return_address") \
	X(HS_COUNTERS, "PerfMemory", "_prologue")                           \
	X(HS_ARRAY_DATA, "GrowableArray<int>", "_data")                     \
	X(HS_HEAP_MEMORY, "CodeHeap", "_memory")                            \
	X(HS_HEAP_MAP, "CodeHeap", "_segmap")                               \
	X(HS_HEAP_SHIFT, "CodeHeap", "_log2_segment_size")                  \
	X(HS_SPACE_LOW, "VirtualSpace", "_low_boundary")                    \
	X(HS_SPACE_HIGH, "VirtualSpace", "_high_boundary")                  \
	X(HS_BLOCK_BYTES, "HeapBlock", "")                                  \
	X(HS_BLOCK_USED, "HeapBlock::Header", "_used")                      \
	X(HS_QUEUE_START, "StubQueue", "_stub_buffer")                      \
	X(HS_QUEUE_LIMIT, "StubQueue", "_buffer_limit")                     \
	X(HS_QUEUE_END, "StubQueue", "_queue_end")                          \
	X(HS_BLOB_NAME, "CodeBlob", "_name")                                \
	X(HS_BLOB_SIZE, "CodeBlob", "_size")                                \
	X(HS_BLOB_FRAME_COMPLETE, "CodeBlob", "_frame_complete_offset")     \
	X(HS_BLOB_FRAME_WORDS, "CodeBlob", "_frame_size")                   \
	X(HS_BLOB_HEADER_BYTES, "CodeBlob", "_header_size")                 \
	X(HS_NMETHOD_BYTES, "nmethod", "")                                  \
	X(HS_COMPILE_ID, "nmethod", "_compile_id")                          \
	X(HS_ORIGINAL_PC, "nmethod", "_orig_pc_offset")                     \
	X(HS_PCS, "nmethod", "_scopes_pcs_offset")                          \
	X(HS_METHOD_CONST, "Method", "_constMethod")                        \
	X(HS_CONST_BYTES, "ConstMethod", "")                                \
	X(HS_CONST_POOL, "ConstMethod", "_constants")                       \
	X(HS_CONST_WORDS, "ConstMethod", "_constMethod_size")               \
	X(HS_CONST_CODE_SIZE, "ConstMethod", "_code_size")                  \
	X(HS_CONST_NAME, "ConstMethod", "_name_index")                      \
	X(HS_POOL_BYTES, "ConstantPool", "")                                \
	X(HS_POOL_CLASS, "ConstantPool", "_pool_holder")                    \
	X(HS_CLASS_NAME, "Klass", "_name")                                  \
	X(HS_THREAD_OBJECT, "JavaThread", "_threadObj")                     \
	X(HS_THREAD_ANCHOR, "JavaThread", "_anchor")                        \
	X(HS_STACK_BASE, "JavaThread", "_stack_base")                       \
	X(HS_VM_THREAD_NAME, "NamedThread", "_name")                        \
	X(HS_WRAPPER_ANCHOR, "JavaCallWrapper", "_anchor")                  \
	X(HS_SYMBOL_LENGTH, "Symbol", "_length")                            \
	X(HS_SYMBOL_BODY, "Symbol", "_body")

// X(id, first version, last version, type, field)
#define HOTSPOT_VERSIONED_FIELDS(X)                                             \
	X(HS_ARRAY_LENGTH, 11, 11, "GenericGrowableArray", "_len")              \
	X(HS_ARRAY_LENGTH, 17, 26, "GrowableArrayBase", "_len")                 \
	X(HS_SOURCE_FILE, 11, 11, "InstanceKlass", "_source_file_name_index")   \
	X(HS_SOURCE_FILE, 17, 26, "ConstantPool", "_source_file_name_index")    \
	X(HS_METHOD_FLAGS, 11, 17, "Method", "_flags")                          \
	X(HS_CONST_FLAGS, 11, 17, "ConstMethod", "_flags")                      \
	X(HS_CONST_FLAGS, 21, 26, "ConstMethod", "_flags._flags")               \
	X(HS_BLOB_CODE, 11, 21, "CodeBlob", "_code_begin")                      \
	X(HS_BLOB_CODE, 25, 26, "CodeBlob", "_code_offset")                     \
	X(HS_METHOD, 11, 21, "CompiledMethod", "_method")                       \
	X(HS_METHOD, 25, 26, "nmethod", "_method")                              \
	X(HS_DEOPT, 11, 21, "CompiledMethod", "_deopt_handler_begin")           \
	X(HS_DEOPT, 25, 25, "nmethod", "_deopt_handler_offset")                 \
	X(HS_DEOPT, 26, 26, "nmethod", "_deopt_handler_entry_offset")           \
	X(HS_DEOPT_HANDLE, 26, 26, "nmethod", "_deopt_handler_entry_offset")    \
	X(HS_DEOPT_HANDLE, 11, 21, "CompiledMethod", "_deopt_mh_handler_begin") \
	X(HS_DEOPT_HANDLE, 25, 25, "nmethod", "_deopt_mh_handler_offset")       \
	X(HS_SCOPES, 11, 21, "CompiledMethod", "_scopes_data_begin")            \
	X(HS_SCOPES, 25, 26, "nmethod", "_scopes_data_offset")                  \
	X(HS_PCS_END, 11, 21, "nmethod", "_dependencies_offset")                \
	X(HS_PCS_END, 25, 26, "nmethod", "_scopes_data_offset")                 \
	X(HS_METADATA, 11, 21, "nmethod", "_metadata_offset")                   \
	X(HS_METADATA, 25, 26, "CodeBlob", "_relocation_size")                  \
	X(HS_MUTABLE_DATA, 25, 26, "CodeBlob", "_mutable_data")                 \
	X(HS_IMMUTABLE_DATA, 25, 26, "nmethod", "_immutable_data")

#define HOTSPOT_FIELD_ENUMERATOR(id, type, field) id,

enum hotspot_vmstruct_field {
	HOTSPOT_COMMON_FIELDS(HOTSPOT_FIELD_ENUMERATOR) HS_ARRAY_LENGTH,
	HS_SOURCE_FILE,
	HS_METHOD_FLAGS,
	HS_CONST_FLAGS,
	HS_BLOB_CODE,
	HS_METHOD,
	HS_DEOPT,
	HS_DEOPT_HANDLE,
	HS_SCOPES,
	HS_PCS_END,
	HS_METADATA,
	HS_MUTABLE_DATA,
	HS_IMMUTABLE_DATA,
	HS_FIELD_COUNT,
	HS_FIRST_OFFSET = HS_ARRAY_DATA,
};

// Variables that only .symtab describes. Without one, the feature that needs it is unavailable.
enum hotspot_variable {
	HS_DEBUG_NON_SAFEPOINTS,
	HS_STUB_LIST,

	// The encoding of objects and references.
	HS_COMPRESSED_OOPS,
	HS_OOP_BASE,
	HS_OOP_SHIFT,
	HS_COMPRESSED_CLASSES,
	HS_COMPACT_HEADERS,
	HS_USES_ZGC,
	HS_Z_BAD_MASK, // of generational ZGC
	HS_X_BAD_MASK, // of non-generational ZGC, in JDK 21

	// Code addresses of continuations.
	HS_RETURN_BARRIER,
	HS_ENTRY_RETURN,

	// Offsets of the fields of Java objects.
	HS_THREAD_NAME,
	HS_THREAD_ADDRESS,
	HS_STRING_VALUE,
	HS_STRING_CODER,
	HS_CONTINUATION_TAIL,
	HS_CHUNK_PARENT,
	HS_CHUNK_SP,
	HS_CHUNK_BOTTOM, // early releases of JDK 21 have only the next two
	HS_CHUNK_SIZE,
	HS_CHUNK_ARGUMENTS,
	HS_CHUNK_STACK,
	HS_VARIABLE_COUNT,
};

// All offsets are from mapping_get_base().
struct hotspot_layout {
	__u32 version;
	__u32 image_size;			 // the end of the file's code
	__s32 tables[2];			 // the field table and the type table
	__s32 symbol_offsets[HS_VARIABLE_COUNT]; // 0: the file has no such symbol

	// Of each value: twice its word index in its table, plus the index of that table.
	__u16 value_indexes[HS_FIELD_COUNT];
};

// The offsets were computed with offsetof() from each release's headers. They are the same on
// x86-64 and arm64.
#include "recorder/examiner/runtimes/cpython/layouts.h"

#define DEBUG_OFFSETS_WORDS 96

#define COMMON_BEFORE_3_13                                                              \
	.thread_next = 8, .thread_interpreter = 16, .object_type = 8, .bytes_data = 32, \
	.string_state = 32, .string_kind_shift = 2

#define COMMON_BEFORE_3_11                                                                     \
	COMMON_BEFORE_3_13, .interpreters = 32, .interpreter_threads = 8, .thread_id = 176,    \
		.thread_frame = 24, .frame_size = 112, .frame_previous = 24, .frame_code = 32, \
		.code_size = 176, .code_name = 112, .code_file = 104, .code_lines = 120,       \
		.code_first_line = 40, .string_ascii_data = 48, .string_compact_data = 72

#define COMMON_3_11_AND_3_12                                                                     \
	COMMON_BEFORE_3_13, .interpreters = 40, .thread_frame = 56, .frame_size = 72,            \
		.frame_instruction = 56, .frame_locals = 72, .code_name = 128, .code_file = 112, \
		.code_lines = 136

static const struct cpython_layout fixed_layouts[] = {
	{ .minor = 9, COMMON_BEFORE_3_11, .frame_instruction = 104, .frame_locals = 360 },
	{ .minor = 10,
	  COMMON_BEFORE_3_11,
	  .frame_instruction = 96,
	  .frame_locals = 352,
	  .thread_cframe = 48 },
	{
		.minor = 11,
		COMMON_3_11_AND_3_12,
		.interpreter_threads = 16,
		.thread_id = 152,
		.frame_previous = 48,
		.frame_code = 32,
		.frame_owner = 69,
		.type_keys = 872,
		.code_size = 184,
		.code_first_line = 72,
		.code_first_traceable = 168,
		.string_ascii_data = 48,
		.string_compact_data = 72,
	},
	{
		.minor = 12,
		COMMON_3_11_AND_3_12,
		.interpreter_threads = 72,
		.thread_id = 136,
		.frame_previous = 8,
		.frame_code = 0,
		.frame_owner = 70,
		.type_keys = 880,
		.code_size = 192,
		.code_first_line = 68,
		.code_version = 92,
		.code_first_traceable = 176,
		.string_ascii_data = 40,
		.string_compact_data = 56,
	},
};

// Byte offsets of the sub-structs of _Py_DebugOffsets, and of two members. These differ between
// releases, whereas the leading members of each sub-struct do not.
static const struct debug_sections {
	unsigned minor;
	size_t thread, thread_id, frame, code, bytecode, object, bytes, string;
} debug_sections[] = {
	{ 13, 152, 192, 224, 272, 344, 352, 512, 536 },
	{ 14, 176, 216, 248, 312, 384, 400, 592, 616 },
	{ 15, 176, 240, 312, 376, 448, 464, 688, 712 },
};

static uint16_t read_offset(struct cursor offsets, size_t section, size_t member)
{
	struct cursor c = cursor_at(offsets, section + 8 * member);
	return cursor_le64(&c);
}

// Member indexes are relative to the `size` member that starts each sub-struct.
static void read_debug_offsets(struct cursor d, const struct debug_sections *sections,
			       struct cpython_layout *ret)
{
	*ret = (struct cpython_layout){
		.minor = sections->minor,
		.interpreters = read_offset(d, 24, 2),
		.interpreter_next = read_offset(d, 48, 2),
		.interpreter_threads = read_offset(d, 48, 3),
		.thread_next = read_offset(d, sections->thread, 2),
		.thread_interpreter = read_offset(d, sections->thread, 3),
		.thread_frame = read_offset(d, sections->thread, 4),
		.thread_id = read_offset(d, sections->thread_id, 0),
		.thread_base_frame =
			sections->minor >= 15 ? read_offset(d, sections->thread, 5) : 0,
		.frame_size = read_offset(d, sections->frame, 0),
		.frame_previous = read_offset(d, sections->frame, 1),
		.frame_code = read_offset(d, sections->frame, 2),
		.frame_instruction = read_offset(d, sections->frame, 3),
		.frame_locals = read_offset(d, sections->frame, 4),
		.frame_owner = read_offset(d, sections->frame, 5),
		.object_type = read_offset(d, sections->object, 1),
		.code_file = read_offset(d, sections->code, 1),
		.code_name = read_offset(d, sections->code, 3),
		.code_lines = read_offset(d, sections->code, 4),
		.code_first_line = read_offset(d, sections->code, 5),
		.code_size = read_offset(d, sections->bytecode, 0),
		.bytes_data = read_offset(d, sections->bytes, 2),
		.string_state = read_offset(d, sections->string, 1),
		.string_ascii_data = read_offset(d, sections->string, 3),
	};

	// Members that _Py_DebugOffsets omits are at fixed distances from members that it lists.
	bool has_thread_local_bytecode =
		sections->minor >= 14 && read_offset(d, 16, 0); // free-threaded
	ret->frame_bytecode_copy =
		has_thread_local_bytecode ? read_offset(d, sections->frame, 7) : 0;
	ret->code_bytecode_copies =
		has_thread_local_bytecode ? read_offset(d, sections->bytecode, 1) : 0;
	ret->type_keys = ret->object_type + (sections->minor >= 15 ? 880 : 872);
	ret->code_version = ret->code_first_line + 24;
	ret->code_first_traceable = ret->code_size - (has_thread_local_bytecode ? 24 : 16);
	ret->string_kind_shift = has_thread_local_bytecode ? 8 : 2;
	ret->string_compact_data = ret->string_ascii_data + 16;
}

bool cpython_get_layout(const struct elf *elf, unsigned minor, uint64_t runtime_vaddr,
			struct cpython_layout *ret)
{
	for (size_t i = 0; i < ARRAY_SIZE(fixed_layouts); i++) {
		if (fixed_layouts[i].minor == minor) {
			*ret = fixed_layouts[i];
			return true;
		}
	}

	uint64_t words[DEBUG_OFFSETS_WORDS];
	if (elf_read_vaddr(elf, runtime_vaddr, sizeof(words), words) < 0 ||
	    memcmp(words, "xdebugpy", 8) != 0)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(debug_sections); i++) {
		if (debug_sections[i].minor == minor) {
			read_debug_offsets(cursor_of(words, sizeof(words)), &debug_sections[i],
					   ret);
			return true;
		}
	}
	return false;
}

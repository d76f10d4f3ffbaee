#include "recorder/examiner/runtimes/ruby/ruby.h"

#include "recorder/examiner/runtimes/common/symbols.h"
#include "recorder/examiner/runtimes/ruby/internals.h"

enum {
	SYMBOL_VERSION,
	SYMBOL_PROFILE_FRAMES,
	SYMBOL_ID_TO_STRING,
	SYMBOL_EXEC, // this and the next two are exported only before 3.3
	SYMBOL_CONTEXT,
	SYMBOL_VM,
	SYMBOL_COUNT,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	"ruby_api_version", "rb_profile_frames", "rb_id2str",
	"rb_vm_exec",	    "ruby_current_ec",	 "ruby_current_vm_ptr",
};

#define COMMON_FROM_3_3                                                 \
	.control_frame_size = 56, .body_lines = 112, .class_path = 152, \
	.class_path_is_permanent = 149

// Computed with offsetof() from each release's headers. They are the same on x86-64 and arm64.
static const struct ruby_layout layouts[] = {
	{ .version = 31,
	  .control_frame_size = 64,
	  .body_lines = 120,
	  .body_parent = 168,
	  .singleton_flag = 0x1000 },
	{ .version = 32,
	  .control_frame_size = 64,
	  .body_lines = 112,
	  .body_parent = 160,
	  .singleton_flag = 0x1000 },
	{ .version = 33,
	  COMMON_FROM_3_3,
	  .body_parent = 160,
	  .singleton_flag = 0x1000,
	  .class_attached = 128 },
	{ .version = 34,
	  COMMON_FROM_3_3,
	  .body_parent = 160,
	  .singleton_flag = 0x2000,
	  .class_attached = 128 },
	{ .version = 40,
	  COMMON_FROM_3_3,
	  .body_parent = 168,
	  .singleton_flag = 0x2000,
	  .class_attached = 136 },
};

static int fill_layout(struct table *t, const struct elf_symbol *symbols, struct ruby_layout layout)
{
	const struct ruby_exports exports = { symbols[SYMBOL_PROFILE_FRAMES],
					      symbols[SYMBOL_ID_TO_STRING], symbols[SYMBOL_EXEC],
					      symbols[SYMBOL_CONTEXT] };
	int r = ruby_find_internals(t, &exports, &layout);
	if (r == -ENOENT)
		table_set_unsupported(t, "This build of Ruby %u.%u", layout.version / 10,
				      layout.version % 10);
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	layout.vm = table_get_mapping_offset(t, symbols[SYMBOL_VM].elf_vaddr);
	memcpy(t->layout, &layout, sizeof(layout));
	t->runtime = RUNTIME_RUBY;
	return 0;
}

int ruby_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	if (!symbols[SYMBOL_VERSION].size || !symbols[SYMBOL_PROFILE_FRAMES].size)
		return 0;

	uint32_t version[2];
	int r = elf_read_vaddr(t->elf, symbols[SYMBOL_VERSION].elf_vaddr, sizeof(version), version);
	if (r < 0)
		return r;
	for (size_t i = 0; i < ARRAY_SIZE(layouts); i++)
		if (layouts[i].version / 10U == version[0] &&
		    layouts[i].version % 10U == version[1])
			return fill_layout(t, symbols, layouts[i]);
	table_set_unsupported(t, "Ruby %u.%u", version[0], version[1]);
	return 0;
}

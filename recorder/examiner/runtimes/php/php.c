#include "recorder/examiner/runtimes/php/php.h"

#include <sys/stat.h>

#include "bpf/abi/runtimes/php.h"
#include "recorder/examiner/runtimes/common/ranges.h"
#include "recorder/examiner/runtimes/common/symbols.h"

// Every build contains this HTTP response header, whereas no build before 8.3 exports its version.
#define VERSION_PREFIX "X-Powered-By: PHP/"
#define VERSION_BYTES (sizeof(VERSION_PREFIX) + 8)
#define SEARCH_BYTES (256 * KIB)

#define REQUEST_TIME_OFFSET (296 + sizeof(struct stat)) // in sapi_globals

enum {
	SYMBOL_LOOP,
	SYMBOL_GLOBALS,
	SYMBOL_THREAD_GLOBALS,
	SYMBOL_SERVER_GLOBALS,
	SYMBOL_FRAMELESS,
	SYMBOL_FIBER_START,
	SYMBOL_FIBER_SWITCH,
	SYMBOL_LOOP_CALLERS,
	SYMBOL_RELEASE_FUNCTIONS = SYMBOL_LOOP_CALLERS + PHP_LOOP_CALLERS,
	SYMBOL_COUNT = SYMBOL_RELEASE_FUNCTIONS + PHP_RELEASE_FUNCTIONS,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	[SYMBOL_LOOP] = "execute_ex",
	[SYMBOL_GLOBALS] = "executor_globals",
	[SYMBOL_THREAD_GLOBALS] = "executor_globals_offset",
	[SYMBOL_SERVER_GLOBALS] = "sapi_globals",
	[SYMBOL_FRAMELESS] = "zend_flf_functions",
	[SYMBOL_FIBER_START] = "make_fcontext",
	[SYMBOL_FIBER_SWITCH] = "zend_fiber_switch_context",
	[SYMBOL_LOOP_CALLERS] = "zend_call_function",
	"zend_execute",
	"zend_generator_resume",
	[SYMBOL_RELEASE_FUNCTIONS] = "zend_objects_store_del",
	"zend_gc_collect_cycles",
	"_php_stream_free",
};

static const struct version {
	unsigned major, minor;
	struct php_offsets offsets;
} versions[] = {
	// clang-format off
	//          globals     code           generator     fiber
	{ 7, 4, { 488,    0,  60,  64, 136,  64, 160, 200,   0,   0 } },
	{ 8, 0, { 488,    0,  68,  72, 144,  56, 152, 192,   0,   0 } },
	{ 8, 1, { 488, 1664,  68,  72, 144,  56, 152, 184,  24,  88 } },
	{ 8, 2, { 488, 1672,  80,  88, 152,  56, 152, 184,  32, 104 } },
	{ 8, 3, { 488, 1656,  76,  80, 144,  56, 152, 184,  32, 104 } },
	{ 8, 4, { 488, 1744,  96, 104, 168,  56, 152, 184,  32, 104 } },
	{ 8, 5, { 512, 1768,  96, 104, 168,  56, 152, 184,  32, 104 } },
	// clang-format on
};

// Searches .rodata for the version. Returns -ENOENT if it is absent.
static int read_version(const struct elf *elf, struct version *ret)
{
	const struct elf_section *data = elf_find_section_by_name(elf, ".rodata");
	_cleanup_(buffer_deinit) struct buffer bytes = {};
	for (uint64_t offset = 0; data && offset < data->size;
	     offset += SEARCH_BYTES - VERSION_BYTES) {
		int r = elf_read(elf, data->file_off + offset,
				 MIN(data->size - offset, SEARCH_BYTES), &bytes);
		if (r < 0)
			return r;
		const uint8_t *match =
			memmem(bytes.data, bytes.size, VERSION_PREFIX, strlen(VERSION_PREFIX));
		if (!match || (size_t)(bytes.data + bytes.size - match) < VERSION_BYTES)
			continue;
		char *end, text[VERSION_BYTES + 1] = {};
		memcpy(text, match, VERSION_BYTES);
		ret->major = strtoul(text + strlen(VERSION_PREFIX), &end, 10);
		ret->minor = strtoul(end + (*end == '.'), NULL, 10);
		return 0;
	}
	return -ENOENT;
}

static bool find_offsets(struct version *version)
{
	for (size_t i = 0; i < ARRAY_SIZE(versions); i++) {
		if (versions[i].major == version->major && versions[i].minor == version->minor) {
			*version = versions[i];
			return true;
		}
	}
	return false;
}

static int fill_layout(struct table *t, const struct elf_symbol *symbols,
		       const struct php_offsets *offsets)
{
	struct php_layout layout = {
		.fiber_start = get_symbol_range(t, &symbols[SYMBOL_FIBER_START]),
		.fiber_switch = get_symbol_range(t, &symbols[SYMBOL_FIBER_SWITCH]),
		.offsets = *offsets,
	};
	for (int i = 0; i < PHP_LOOP_CALLERS; i++)
		layout.loop_callers[i] = get_symbol_range(t, &symbols[SYMBOL_LOOP_CALLERS + i]);
	for (int i = 0; i < PHP_RELEASE_FUNCTIONS; i++)
		layout.release_functions[i] =
			get_symbol_range(t, &symbols[SYMBOL_RELEASE_FUNCTIONS + i]);

	if (symbols[SYMBOL_FRAMELESS].size)
		layout.frameless = table_get_mapping_offset(t, symbols[SYMBOL_FRAMELESS].elf_vaddr);

	// A server that loads PHP as a library, such as Apache, can assign the same start time to
	// two requests. It may also have moved the library's variables through copy relocations.
	uint64_t slot = 0;
	int r = 0;
	const struct elf_symbol *server = &symbols[SYMBOL_SERVER_GLOBALS];
	if (!elf_find_segment_by_type(t->elf, PT_INTERP))
		r = runtime_symbols_find_got_slots(t->elf, &symbols[SYMBOL_GLOBALS], 1, &slot);
	else if (server->size)
		layout.request_time =
			table_get_mapping_offset(t, server->elf_vaddr + REQUEST_TIME_OFFSET);
	layout.globals = table_get_mapping_offset(t, slot ?: symbols[SYMBOL_GLOBALS].elf_vaddr);
	layout.globals_in_got = slot != 0;

	r = r ?: find_interpreter_loop_ranges(t, &symbols[SYMBOL_LOOP], layout.loop);
	if (r < 0)
		return r;
	memcpy(t->layout, &layout, sizeof(layout));
	t->runtime = RUNTIME_PHP;
	return 0;
}

int php_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	bool is_threaded = symbols[SYMBOL_THREAD_GLOBALS].size;
	if (!symbols[SYMBOL_LOOP].size || !(symbols[SYMBOL_GLOBALS].size || is_threaded))
		return 0;

	struct version version = {};
	int r = read_version(t->elf, &version);
	if (r == -ENOENT)
		table_set_unsupported(t, "PHP of an unknown version");
	else if (r < 0)
		return r;
	else if (!find_offsets(&version))
		table_set_unsupported(t, "PHP %u.%u", version.major, version.minor);
	else if (is_threaded)
		table_set_unsupported(t, "Thread-safe PHP %u.%u", version.major, version.minor);
	else if (t->elf->word_size != 8)
		table_set_unsupported(t, "32-bit PHP");
	else
		return fill_layout(t, symbols, &version.offsets);
	return 0;
}

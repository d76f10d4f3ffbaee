#include "recorder/examiner/runtimes/beam/beam.h"

#include "bpf/abi/runtimes/beam.h"
#include "recorder/examiner/runtimes/beam/stripped.h"
#include "recorder/examiner/runtimes/common/ranges.h"
#include "recorder/examiner/runtimes/common/symbols.h"

#define RELEASE_MIN 27
#define RELEASE_MAX 29
#define RANGES_BYTES 96
#define BANNER_PREFIX "Erlang/OTP "

enum {
	SYMBOL_ATOM_READER, // exported for NIFs; from OTP 29 on, the others are local
	SYMBOL_RANGES,
	SYMBOL_CODE_INDEX,
	SYMBOL_ATOMS,
	SYMBOL_DIRTY_MAIN,
	SYMBOL_COUNT,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	"enif_get_atom_length",	   "r", "the_active_code_index", "erts_atom_table",
	"erts_dirty_process_main",
};

// Finds the format string of the shell's banner, which lists the VM's build options. Returns the
// text after BANNER_PREFIX, or "".
static const char *find_banner(const struct buffer *data)
{
	for (struct cursor c = buffer_cursor(data); c.left;) {
		const char *text = strstr(cursor_string(&c), BANNER_PREFIX);
		if (text && strstr(text, " [erts-"))
			return text + strlen(BANNER_PREFIX);
	}
	return "";
}

// Returns the OTP release, or 0 if this build is unsupported.
static unsigned check_banner(struct table *t, const char *banner)
{
	unsigned release = strtoul(banner, NULL, 10);
	if (!release)
		table_set_unsupported(t, "Erlang/OTP of an unknown version");
	else if (release < RELEASE_MIN || release > RELEASE_MAX)
		table_set_unsupported(t, "Erlang/OTP %u", release);
	else if (!strstr(banner, " [jit"))
		table_set_unsupported(t, "Erlang/OTP %u without the JIT", release);
	else if (t->elf->machine == EM_X86_64 && !strstr(banner, " [jit:ns"))
		table_set_unsupported(t, "Erlang/OTP %u without the JIT's native stack", release);
	else if (strstr(banner, " [debug-compiled]") || strstr(banner, " [lock-"))
		table_set_unsupported(t, "Erlang/OTP %u built for debugging", release);
	else
		return release;
	return 0;
}

static int find_addresses(const struct elf *elf, struct elf_symbol *symbols,
			  struct beam_addresses *ret)
{
	int r = runtime_local_symbols_find(elf, symbol_names, SYMBOL_COUNT, symbols);
	if (r < 0 || symbols[SYMBOL_RANGES].size != RANGES_BYTES ||
	    !symbols[SYMBOL_CODE_INDEX].size || !symbols[SYMBOL_ATOMS].size)
		return r ?: beam_search_code(elf, &symbols[SYMBOL_ATOM_READER], ret);
	*ret = (struct beam_addresses){ symbols[SYMBOL_RANGES].elf_vaddr,
					symbols[SYMBOL_CODE_INDEX].elf_vaddr,
					symbols[SYMBOL_ATOMS].elf_vaddr + BEAM_ATOM_SEGMENTS_OFFSET,
					symbols[SYMBOL_DIRTY_MAIN] };
	return 0;
}

static int fill_layout(struct table *t, struct elf_symbol *symbols, unsigned release)
{
	struct beam_addresses addresses;
	int r = find_addresses(t->elf, symbols, &addresses);
	if (r < 0)
		return r;
	if (!addresses.ranges || !addresses.atom_segments) {
		table_set_unsupported(t, "This stripped build of Erlang/OTP %u", release);
		return 0;
	}
	struct beam_layout layout = {
		.ranges = table_get_mapping_offset(t, addresses.ranges),
		.code_index = table_get_mapping_offset(t, addresses.code_index),
		.atom_segments = table_get_mapping_offset(t, addresses.atom_segments),
		.dirty_main = get_symbol_range(t, &addresses.dirty_main),
		.functions_offset = release >= 28 ? 152 : 136,
		.atoms_are_binaries = release >= 28,
	};
	memcpy(t->layout, &layout, sizeof(layout));
	t->runtime = RUNTIME_BEAM;
	if (t->elf->machine == EM_AARCH64)
		t->base_register = BEAM_REG_STACK;
	return 0;
}

int beam_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	if (!symbols[SYMBOL_ATOM_READER].size)
		return 0;

	// The banner is a variable, but some compilers place it in .rodata.
	static const char *const sections[] = { ".data", ".rodata" };
	_cleanup_(buffer_deinit) struct buffer data = {};
	const char *banner = "";
	for (size_t i = 0; i < ARRAY_SIZE(sections) && !*banner; i++) {
		const struct elf_section *section = elf_find_section_by_name(t->elf, sections[i]);
		int r = section ? elf_read_section(t->elf, section, &data) : 0;
		if (r < 0)
			return r;
		banner = find_banner(&data);
	}
	unsigned release = check_banner(t, banner);
	return release ? fill_layout(t, symbols, release) : 0;
}

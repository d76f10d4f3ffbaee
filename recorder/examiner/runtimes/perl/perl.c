#include "recorder/examiner/runtimes/perl/perl.h"

#include "bpf/abi/runtimes/perl.h"
#include "recorder/examiner/runtimes/common/ranges.h"
#include "recorder/examiner/runtimes/common/symbols.h"
#include "recorder/examiner/runtimes/common/tls.h"

#define OP_OFFSET 8
#define CURCOP_TO_CURSTACKINFO 16
#define CURCOP_TO_SV_UNDEF 112
#define NEXTSTATE_TO_SCOPE 5
#define AARCH64_STAT_SIZE_DELTA 16 // struct stat precedes PL_top_env, and is smaller on arm64
#define OPTIONS_BYTES_MAX 1024

// The first indexes are those of enum perl_variable. Only unthreaded builds have those symbols.
enum {
	SYMBOL_RUNLOOP = PERL_VARIABLES,
	SYMBOL_DEBUG_RUNLOOP,
	SYMBOL_RUN,
	SYMBOL_CALL,
	SYMBOL_OVERLOAD,
	SYMBOL_EVAL,
	SYMBOL_LEAVE,
	SYMBOL_REVISION,
	SYMBOL_VERSION,
	SYMBOL_OPTIONS,
	SYMBOL_INTERPRETER_SIZE,
	SYMBOL_FIRST_INTERPRETER,
	SYMBOL_CURRENT_INTERPRETER,
	SYMBOL_COUNT,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	[PERL_OP] = "PL_op",
	[PERL_CURCOP] = "PL_curcop",
	[PERL_CURSTACKINFO] = "PL_curstackinfo",
	[PERL_TOP_ENV] = "PL_top_env",
	[PERL_RANDOM_STATE] = "PL_internal_random_state",
	[SYMBOL_RUNLOOP] = "Perl_runops_standard",
	[SYMBOL_DEBUG_RUNLOOP] = "Perl_runops_debug",
	[SYMBOL_RUN] = "perl_run",
	[SYMBOL_CALL] = "Perl_call_sv",
	[SYMBOL_OVERLOAD] = "Perl_amagic_call",
	[SYMBOL_EVAL] = "Perl_eval_sv",
	[SYMBOL_LEAVE] = "Perl_leave_scope",
	[SYMBOL_REVISION] = "PL_revision",
	[SYMBOL_VERSION] = "PL_version",
	[SYMBOL_OPTIONS] = "PL_bincompat_options",
	[SYMBOL_INTERPRETER_SIZE] = "PL_interp_size",
	[SYMBOL_FIRST_INTERPRETER] = "PL_curinterp",
	[SYMBOL_CURRENT_INTERPRETER] = "PL_current_context",
};

// From intrpvar.h and opnames.h, on x86-64. The offset of the random state is relative to the end
// of the interpreter struct, because the members before it depend on the build options.
static const struct release {
	uint16_t version, curcop, top_env, random_state_from_end, op_nextstate;
} releases[] = {
	{ 32, 224, 776, 544, 195 }, { 34, 208, 760, 544, 195 }, { 36, 208, 760, 552, 195 },
	{ 38, 208, 776, 808, 198 }, { 40, 208, 776, 808, 198 }, { 42, 208, 776, 808, 202 },
	{ 44, 208, 776, 816, 202 },
};

// Returns the value of a constant of up to 16 bits, or 0 if it is unreadable.
static uint16_t read_u16_constant(const struct elf *elf, const struct elf_symbol *symbol)
{
	uint16_t value = 0;
	size_t size = MIN(symbol->size, sizeof(value));
	return elf_read_vaddr(elf, symbol->elf_vaddr, size, &value) < 0 ? 0 : value;
}

static int locate_interpreter_members(const struct table *t, const struct elf_symbol *symbols,
				      const struct release *release, struct perl_layout *l)
{
	const struct elf *elf = t->elf;
	uint16_t size = read_u16_constant(elf, &symbols[SYMBOL_INTERPRETER_SIZE]);
	l->variables[PERL_OP] = OP_OFFSET;
	l->variables[PERL_CURCOP] = release->curcop;
	l->variables[PERL_CURSTACKINFO] = release->curcop + CURCOP_TO_CURSTACKINFO;
	l->variables[PERL_TOP_ENV] =
		release->top_env - (elf->machine == EM_AARCH64 ? AARCH64_STAT_SIZE_DELTA : 0);
	l->variables[PERL_RANDOM_STATE] = size - release->random_state_from_end;
	l->sv_undef_offset = release->curcop + CURCOP_TO_SV_UNDEF;
	if (symbols[SYMBOL_CURRENT_INTERPRETER].type == STT_TLS)
		return tls_find(t, &symbols[SYMBOL_CURRENT_INTERPRETER], &l->current_interpreter);
	l->first_interpreter =
		table_get_mapping_offset(t, symbols[SYMBOL_FIRST_INTERPRETER].elf_vaddr);
	return 0;
}

static int locate_globals(const struct table *t, const struct elf_symbol *symbols,
			  struct perl_layout *l)
{
	uint64_t slots[PERL_VARIABLES];
	int r = runtime_symbols_find_got_slots(t->elf, symbols, PERL_VARIABLES, slots);
	for (int i = 0; r == 0 && i < PERL_VARIABLES; i++) {
		l->variables[i] = table_get_mapping_offset(t, slots[i] ?: symbols[i].elf_vaddr);
		l->got_variable_mask |= (slots[i] != 0) << i;
	}
	return r;
}

static int fill_layout(struct table *t, const struct elf_symbol *symbols,
		       const struct release *release)
{
	char options[OPTIONS_BYTES_MAX] = "";
	int r = elf_read_vaddr(t->elf, symbols[SYMBOL_OPTIONS].elf_vaddr,
			       MIN(symbols[SYMBOL_OPTIONS].size, sizeof(options) - 1), options);
	bool long_floats = strstr(options, "USE_LONG_DOUBLE") || strstr(options, "USE_QUADMATH");
	struct perl_layout l = {
		.op_nextstate = release->op_nextstate,
		.op_scope = release->op_nextstate + NEXTSTATE_TO_SCOPE,
		.glob_package = long_floats ? 48 : 40,
		.file_is_glob = !strstr(options, "USE_ITHREADS"),
		.aux_follows_buckets = release->version < 36,
		.slab_slots = release->version < 34 ? 0 : 40,
		.runloops = { get_symbol_range(t, &symbols[SYMBOL_RUNLOOP]),
			      get_symbol_range(t, &symbols[SYMBOL_DEBUG_RUNLOOP]) },
		.perl_run = get_symbol_range(t, &symbols[SYMBOL_RUN]),
		.call_sv = get_symbol_range(t, &symbols[SYMBOL_CALL]),
		.amagic_call = get_symbol_range(t, &symbols[SYMBOL_OVERLOAD]),
		.eval_sv = get_symbol_range(t, &symbols[SYMBOL_EVAL]),
		.leave_scope = get_symbol_range(t, &symbols[SYMBOL_LEAVE]),
	};
	if (symbols[PERL_CURSTACKINFO].size)
		r = r ?: locate_globals(t, symbols, &l);
	else
		r = r ?: locate_interpreter_members(t, symbols, release, &l);
	if (r < 0)
		return r;
	memcpy(t->layout, &l, sizeof(l));
	t->runtime = RUNTIME_PERL;
	return 0;
}

int perl_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	if (!symbols[SYMBOL_RUNLOOP].size || t->elf->word_size != 8)
		return 0;

	unsigned revision = read_u16_constant(t->elf, &symbols[SYMBOL_REVISION]);
	unsigned version = read_u16_constant(t->elf, &symbols[SYMBOL_VERSION]);
	for (size_t i = 0; revision == 5 && i < ARRAY_SIZE(releases); i++)
		if (releases[i].version == version)
			return fill_layout(t, symbols, &releases[i]);
	table_set_unsupported(t, "Perl %u.%u", revision, version);
	return 0;
}

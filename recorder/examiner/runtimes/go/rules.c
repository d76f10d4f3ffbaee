// Unwind rules from Go's pcsp tables, which are exact at every instruction.
#include "common/binary/go/frames.h"
#include "recorder/examiner/runtimes/go/cpu.h"
#include "recorder/examiner/runtimes/go/go.h"
#include "recorder/examiner/runtimes/go/layout.h"

#define ASSEMBLY_SIZE_MAX (16 * KIB)

// A function's role is its rule kind, or one of these values for functions that need special
// handling.
enum {
	ROLE_MOVES_SP = 0x100, // writes SP, and maintains a frame pointer while it does
	ROLE_CROSSCALL,
};

static const struct {
	const char *name;
	unsigned role;
} ROLES[] = {
	{ "runtime.goexit", RULE_ROOT },
	{ "runtime.mstart", RULE_ROOT },
	{ "runtime.rt0_go", RULE_ROOT },
	{ "_rt0_amd64", RULE_ROOT },
	{ "_rt0_amd64_linux", RULE_ROOT },
	{ "_rt0_arm64", RULE_ROOT },
	{ "_rt0_arm64_linux", RULE_ROOT },
	{ "runtime.sigreturn", RULE_SIGNAL },
	{ "runtime.sigreturn__sigaction", RULE_SIGNAL },
	{ "runtime.asyncPreempt", GO_RULE_INJECTED },
	{ "runtime.sigpanic", GO_RULE_INJECTED },
	{ "runtime.systemstack", GO_RULE_SYSTEMSTACK },
	{ "runtime.morestack", GO_RULE_MORESTACK },
	{ "runtime.mcall", GO_RULE_MCALL },
	{ "runtime.gogo", GO_RULE_GOGO },
	{ "gogo", GO_RULE_GOGO },
	{ "runtime.schedule", GO_RULE_SCHEDULE },
	{ "runtime.clone", GO_RULE_CLONE },
	{ "runtime.asmcgocall", GO_RULE_ASMCGOCALL },
	{ "runtime.cgocallback", GO_RULE_CGOCALLBACK },
	{ "crosscall2", ROLE_CROSSCALL },

	// Go 1.16 marks none of these as writing SP, and on arm64 no release marks the last three.
	{ "runtime.nanotime1", ROLE_MOVES_SP },
	{ "runtime.walltime1", ROLE_MOVES_SP },
	{ "runtime.sigfwd", ROLE_MOVES_SP },
	{ "runtime.callCgoMmap", ROLE_MOVES_SP },
	{ "runtime.callCgoMunmap", ROLE_MOVES_SP },
	{ "runtime.callCgoSigaction", ROLE_MOVES_SP },
};

struct go_rule_source {
	struct rule_source source;
	struct go_table *table;
	unsigned release;
	int wrapper_kind;
	uint64_t cgo_call_vaddr; // of runtime.asmcgocall
	struct go_function function;
	struct go_values sp_deltas, inlines;
};

static void go_rule_source_free(struct rule_source *source)
{
	struct go_rule_source *s = (struct go_rule_source *)source;
	go_values_deinit(&s->sp_deltas);
	go_values_deinit(&s->inlines);
	go_table_free(s->table);
	free(s);
}

static unsigned get_function_role(const struct go_rule_source *s)
{
	const struct go_function *f = &s->function;
	if (f->kind == s->wrapper_kind && !f->writes_sp)
		return GO_RULE_WRAPPER; // even if it has the name of the wrapped function
	const char *name = go_table_get_name(s->table, f->name) ?: "";
	if (skip_prefix(name, "runtime.") || !strchr(name, '.'))
		for (size_t i = 0; i < ARRAY_SIZE(ROLES); i++)
			if (streq(name, ROLES[i].name))
				return ROLES[i].role;
	return f->writes_sp ? ROLE_MOVES_SP : RULE_CFA;
}

static void add_row(const struct go_rule_source *s, struct table *t, uint32_t offset,
		    struct unwind_rule rule)
{
	table_add_row(t, s->function.elf_vaddr + offset, &rule);
}

// Go's compiler rejects a frame of 1 GiB, so only a damaged table has a larger value.
static int32_t get_sp_delta(struct go_rule_source *s, uint32_t offset)
{
	int32_t sp_delta = go_values_get(&s->sp_deltas, offset);
	return MIN(sp_delta, (int32_t)GIB);
}

static struct unwind_rule make_rule(struct go_rule_source *s, unsigned role, uint32_t offset)
{
	int32_t sp_delta = get_sp_delta(s, offset);
	if (role == ROLE_CROSSCALL)
		return go_cpu_make_crosscall_rule(sp_delta, s->release);

	// The frame must stay visible while the pc is in a function that was inlined into the
	// wrapper.
	struct unwind_rule rule = go_cpu_make_sp_rule(sp_delta);
	bool is_visible = role == GO_RULE_WRAPPER && go_values_get(&s->inlines, offset) >= 0;
	if (rule.kind == RULE_CFA && !is_visible)
		rule.kind = role;
	return rule;
}

static void add_pcsp_rows(struct go_rule_source *s, struct table *t, unsigned role)
{
	const struct go_function *f = &s->function;
	go_values_start(&s->inlines, s->table, f, f->tree_vaddr ? f->inline_values : 0);
	for (uint32_t offset = 0;;) {
		struct unwind_rule rule = make_rule(s, role, offset);
		uint32_t next = s->sp_deltas.last.end;
		if (offset >= next)
			return;
		add_row(s, t, offset, rule);
		offset = offset < s->inlines.last.end ? MIN(next, s->inlines.last.end) : next;
	}
}

// For ROLE_MOVES_SP functions, which call the vDSO or C. They are unwound by frame pointer from the
// end of the prologue to the epilogue. Code after a return instruction is part of the body again.
static void add_frame_pointer_rows(struct go_rule_source *s, struct table *t)
{
	uint8_t bytes[ASSEMBLY_SIZE_MAX];
	struct cursor code = go_read_code(s->table, &s->function, bytes, sizeof(bytes));
	struct unwind_rule fp_rule = { RULE_UNSUPPORTED };
	bool has_frame_pointer = false;
	for (size_t size = code.left; code.left;) {
		uint32_t offset = size - code.left;
		int32_t sp_delta = get_sp_delta(s, offset);
		if (offset >= s->sp_deltas.last.end)
			return;

		// Without a frame pointer, the stack pointer's offset is unknown.
		bool use_pcsp = sp_delta ? !has_frame_pointer : !offset || fp_rule.kind == RULE_CFA;
		add_row(s, t, offset, use_pcsp ? go_cpu_make_sp_rule(sp_delta) : fp_rule);
		enum go_effect effect = go_cpu_take_instruction(&code);
		if (effect == GO_EFFECT_SETS_FP)
			fp_rule = go_cpu_make_fp_rule(sp_delta);
		if (effect != GO_EFFECT_NONE)
			has_frame_pointer = effect != GO_EFFECT_CLOBBERS_FP;
	}
}

static void add_rows(struct rule_source *source, const struct span *span, struct table *t)
{
	struct go_rule_source *s = (struct go_rule_source *)source;
	if (!go_table_read_function(s->table, span->cookie, &s->function))
		return;
	go_values_start(&s->sp_deltas, s->table, &s->function, s->function.sp_values);
	unsigned role = get_function_role(s);
	if (role == RULE_SIGNAL || role == RULE_ROOT)
		table_add_row(t, span->elf_vaddr, &(struct unwind_rule){ role });
	else if (role == ROLE_MOVES_SP)
		add_frame_pointer_rows(s, t);
	else
		add_pcsp_rows(s, t, role);
	t->failed |= s->table->out_of_memory;
}

// The linker retains runtime_setProfLabel only if the program sets pprof labels. A plugin may set
// them too.
static bool allows_labels(const char *function)
{
	return function && (streq(function, "runtime/pprof.runtime_setProfLabel") ||
			    streq(function, "plugin.open"));
}

// Returns whether goroutines can have labels.
static bool add_spans(struct go_rule_source *s, struct table *t)
{
	struct go_function *f = &s->function;
	bool has_labels = false;
	for (uint32_t i = 0; i < s->table->function_count; i++) {
		if (!go_table_read_function(s->table, i, f) || !f->sp_values)
			continue;
		// A signal handler returns to the trampoline's first byte, and the unwinder looks
		// up the return address minus 1.
		unsigned role = get_function_role(s);
		uint64_t prefix_size = role == RULE_SIGNAL;
		if (role == GO_RULE_ASMCGOCALL)
			s->cgo_call_vaddr = f->elf_vaddr;
		table_add_span(t, f->elf_vaddr - prefix_size, f->size + prefix_size, i);
		has_labels = has_labels || allows_labels(go_table_get_name(s->table, f->name));
	}
	return has_labels;
}

int go_describe(struct table *t)
{
	_cleanup_(go_table_freep) struct go_table *table = NULL;
	int r = go_table_new(t->elf, &table);
	if (r == -ENOTSUP)
		table_set_unsupported(t, "Go with an unknown table format");
	if (r < 0)
		return r == -ENOENT ? 0 : r;
	struct go_rule_source *s = calloc(1, sizeof(*s));
	if (!s)
		return -ENOMEM;
	s->source = (struct rule_source){ add_rows, go_rule_source_free };
	s->release = go_detect_release(t->elf);
	s->wrapper_kind = go_find_wrapper_kind(table);
	s->table = take_ptr(&table);
	r = table_add_source(t, &s->source);
	if (r < 0)
		return r;

	bool has_labels = add_spans(s, t);
	go_set_layout(s->table, s->release, has_labels, s->cgo_call_vaddr, t);
	return 0;
}

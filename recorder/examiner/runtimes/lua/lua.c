#include "recorder/examiner/runtimes/lua/lua.h"

#include "bpf/abi/runtimes/lua.h"
#include "recorder/examiner/runtimes/common/functions.h"
#include "recorder/examiner/runtimes/common/ranges.h"

#define IDENT_BYTES 32
#define FUNCTION_BYTES_MAX 4096
#define LOOP_CALL_DEPTH 3 // lua_callk(), luaD_callnoyield(), luaD_call(), luaV_execute()
#define LOOP_BYTES_MIN 3000
#define REFERENCES_MAX 65536

enum {
	SYMBOL_IDENT,
	SYMBOL_RESUME,
	SYMBOL_NEW_STATE,
	SYMBOL_CALL,
	SYMBOL_CALL_5_1,
	SYMBOL_LOOP, // this and the next are only in .symtab
	SYMBOL_PROTECTED_CALL,
	SYMBOL_COUNT,
};

static const char *const symbol_names[SYMBOL_COUNT] = {
	"lua_ident", "lua_resume",   "lua_newstate",	     "lua_callk",
	"lua_call",  "luaV_execute", "luaD_rawrunprotected",
};

#define ENCODING_BEFORE_5_4 \
	.opcode_mask = 0x3f, .a_shift = 6, .jump_shift = 14, .jump_bias = 0x1ffff, .jump_count = 4

// From lstate.h, lobject.h and lopcodes.h. They are the same on x86-64 and arm64. Earlier patch
// releases than `first_patch` differ.
static const struct release {
	unsigned first_patch;
	struct lua_layout layout;
} releases[] = {
	{ 0,
	  { .version = 51,
	    .instructions = { ENCODING_BEFORE_5_4, .call = 28, .jump = 22,
			      .extra_argument = LUA_NO_OPCODE, .closure = 36 },
	    .opcodes = { .get_upvalue = 4, .get_global = 5, .get_field = 6, .self = 11 },
	    .closure_proto = 32,
	    .upvalue_size = 8,
	    .state = { .call = 40, .error_jump = 168 },
	    .call = { .size = 40, .function = 8, .saved_pc = 24 },
	    .proto = { .constants = 16,
		       .code = 24,
		       .lines = 40,
		       .locals = 48,
		       .upvalues = 56,
		       .source = 64,
		       .upvalue_count = 72,
		       .code_count = 80,
		       .line_count = 84,
		       .local_count = 92,
		       .first_line = 96 } } },
	{ 2,
	  { .version = 52,
	    .instructions = { ENCODING_BEFORE_5_4, .call = 29, .jump = 23, .extra_argument = 39,
			      .closure = LUA_NO_OPCODE },
	    .opcodes = { .get_upvalue = 5, .get_global = 6, .get_field = 7, .self = 12 },
	    .closure_proto = 24,
	    .upvalue_size = 16,
	    .state = { .call = 32, .error_jump = 112 },
	    .call = { .size = 64,
		      .status = 34,
		      .saved_pc = 56,
		      .fresh_mask = 0x04,
		      .tail_mask = 0x40,
		      .interrupted_mask = 0x02 },
	    .proto = { .constants = 16,
		       .code = 24,
		       .lines = 40,
		       .locals = 48,
		       .upvalues = 56,
		       .source = 72,
		       .upvalue_count = 80,
		       .code_count = 88,
		       .line_count = 92,
		       .local_count = 100,
		       .first_line = 104 } } },
	{ 2,
	  { .version = 53,
	    .instructions = { ENCODING_BEFORE_5_4, .call = 36, .jump = 30, .extra_argument = 46,
			      .closure = LUA_NO_OPCODE },
	    .opcodes = { .get_upvalue = 5, .get_global = 6, .get_field = 7, .self = 12 },
	    .closure_proto = 24,
	    .upvalue_size = 16,
	    .state = { .call = 32, .error_jump = 88 },
	    .call = { .size = 72,
		      .saved_pc = 40,
		      .status = 66,
		      .fresh_mask = 0x08,
		      .fresh_value = 0x08,
		      .tail_mask = 0x20,
		      .interrupted_mask = 0x104 },
	    .proto = { .upvalue_count = 16,
		       .code_count = 24,
		       .line_count = 28,
		       .local_count = 36,
		       .first_line = 40,
		       .constants = 48,
		       .code = 56,
		       .lines = 72,
		       .locals = 80,
		       .upvalues = 88,
		       .source = 104 } } },
	{ 3,
	  { .version = 54,
	    .instructions = { .opcode_mask = 0x7f,
			      .a_shift = 7,
			      .jump_shift = 7,
			      .jump_bias = 0xffffff,
			      .jump_count = 1,
			      .call = 68,
			      .jump = 56,
			      .extra_argument = 82,
			      .closure = LUA_NO_OPCODE },
	    .opcodes = { .get_upvalue = 9, .get_global = 11, .get_field = 14, .self = 20 },
	    .closure_proto = 24,
	    .upvalue_size = 16,
	    .state = { .call = 32, .error_jump = 88 },
	    .call = { .size = 64,
		      .saved_pc = 32,
		      .status = 62,
		      .fresh_mask = 0x04,
		      .fresh_value = 0x04,
		      .tail_mask = 0x20,
		      .interrupted_mask = 0x88 },
	    .proto = { .upvalue_count = 16,
		       .code_count = 24,
		       .line_count = 28,
		       .local_count = 36,
		       .first_line = 44,
		       .constants = 56,
		       .code = 64,
		       .upvalues = 80,
		       .lines = 88,
		       .locals = 104,
		       .source = 112 } } },
};

// ---- The internal functions of a stripped file

static int add_references(const struct elf *elf, const struct elf_symbol *function,
			  struct references *out)
{
	return function_collect_references(
		elf, &(struct function){ function->elf_vaddr, function->size }, FUNCTION_BYTES_MAX,
		out);
}

static struct elf_symbol make_symbol(const struct function *f)
{
	return (struct elf_symbol){ .elf_vaddr = f->elf_vaddr, .size = f->size };
}

// luaV_execute() is by far the largest function that `call` reaches in a few direct calls.
static int find_loop(const struct elf *elf, const struct functions *functions,
		     const struct elf_symbol *call, struct elf_symbol *ret)
{
	struct references references = {};
	int r = add_references(elf, call, &references);
	for (size_t depth = 1, i = 0; depth <= LOOP_CALL_DEPTH && !ret->size; depth++) {
		for (size_t end = MIN(references.count, REFERENCES_MAX); r == 0 && i < end; i++) {
			const struct function *f =
				functions_find_callee(functions, &references.items[i]);
			if (f && f->size >= LOOP_BYTES_MIN && f->size > ret->size)
				*ret = make_symbol(f);
			else if (f && depth < LOOP_CALL_DEPTH && references.count < REFERENCES_MAX)
				r = function_collect_references(elf, f, FUNCTION_BYTES_MAX,
								&references);
		}
	}
	vec_deinit(&references);
	return r;
}

// luaD_rawrunprotected() is the first function that lua_newstate() has in common with lua_resume().
// It cannot be inlined, because it calls setjmp().
static int find_protected_call(const struct elf *elf, const struct functions *functions,
			       const struct elf_symbol *symbols, struct elf_symbol *ret)
{
	struct references first = {}, second = {};
	int r = add_references(elf, &symbols[SYMBOL_NEW_STATE], &first)
			?: add_references(elf, &symbols[SYMBOL_RESUME], &second);
	vec_foreach(reference, &first) {
		const struct function *f = functions_find_callee(functions, reference);
		for (size_t i = 0; f && !ret->size && i < second.count; i++)
			if (functions_find_callee(functions, &second.items[i]) == f)
				*ret = make_symbol(f);
	}
	vec_deinit(&first);
	vec_deinit(&second);
	return r;
}

static int find_internals(const struct elf *elf, struct elf_symbol *symbols)
{
	struct elf_symbol *loop = &symbols[SYMBOL_LOOP],
			  *protected_call = &symbols[SYMBOL_PROTECTED_CALL];
	int r = runtime_local_symbols_find(elf, symbol_names, SYMBOL_COUNT, symbols);
	if (r < 0 || (loop->size && protected_call->size))
		return r;
	struct functions functions = {};
	r = functions_read(elf, &functions);
	if (r == 0 && !loop->size)
		r = find_loop(elf, &functions,
			      &symbols[symbols[SYMBOL_CALL].size ? SYMBOL_CALL : SYMBOL_CALL_5_1],
			      loop);
	if (r == 0 && !protected_call->size)
		r = find_protected_call(elf, &functions, symbols, protected_call);
	vec_deinit(&functions);
	return r == -ENOENT ? 0 : r;
}

// ---- Detection

static int fill_layout(struct table *t, struct elf_symbol *symbols, struct lua_layout l)
{
	int r = find_internals(t->elf, symbols);
	if (r < 0)
		return r;
	if (!symbols[SYMBOL_LOOP].size || !symbols[SYMBOL_PROTECTED_CALL].size) {
		table_set_unsupported(t, "This stripped build of Lua 5.%u", l.version % 10);
		return 0;
	}
	r = find_interpreter_loop_ranges(t, &symbols[SYMBOL_LOOP], l.loop);
	if (r < 0)
		return r;
	l.protected_call = get_symbol_range(t, &symbols[SYMBOL_PROTECTED_CALL]);
	l.resume = get_symbol_range(t, &symbols[SYMBOL_RESUME]);
	memcpy(t->layout, &l, sizeof(l));
	t->runtime = RUNTIME_LUA;
	return 0;
}

int lua_describe(struct table *t)
{
	struct elf_symbol symbols[SYMBOL_COUNT];
	runtime_symbols_find(&t->exports, symbol_names, SYMBOL_COUNT, symbols);
	if (!symbols[SYMBOL_RESUME].size || !symbols[SYMBOL_NEW_STATE].size ||
	    t->elf->word_size != 8)
		return 0;

	// "$Lua: Lua 5.1.5 ...", or "$LuaVersion: Lua 5.4.4 ...". 5.1.0 has no third number.
	char ident[IDENT_BYTES + 1] = "";
	int r = symbols[SYMBOL_IDENT].size ? elf_read_vaddr(t->elf, symbols[SYMBOL_IDENT].elf_vaddr,
							    IDENT_BYTES, ident)
					   : 0;
	if (r < 0)
		return r;
	char *end = strstr(ident, " Lua 5.");
	if (!end) {
		table_set_unsupported(t, "Lua of an unknown version");
		return 0;
	}
	unsigned minor = strtoul(end + strlen(" Lua 5."), &end, 10);
	unsigned patch = *end == '.' ? strtoul(end + 1, NULL, 10) : 0;
	if (minor - 1 < ARRAY_SIZE(releases) && patch >= releases[minor - 1].first_patch)
		return fill_layout(t, symbols, releases[minor - 1].layout);
	table_set_unsupported(t, "Lua 5.%u.%u", minor, patch);
	return 0;
}

#include "recorder/examiner/runtimes/unsupported.h"

// A row without `symbol` and `section` is for the unsupported builds of a supported runtime, and
// applies if their description contains `name`. Each option writes a perf map or a jitdump file.
static const struct known_runtime {
	const char *name, *advice, *symbol, *section;
} known_runtimes[] = {
	{ "V8", "run it with --perf-basic-prof" },
	{ "HotSpot", "run `jcmd PID Compiler.perfmap` (JDK 17 and later)" },
	{ ".NET", "set DOTNET_PerfMapEnabled=1" },
	{ "Erlang/OTP", "run it with +JPperf true" },
	{ "CPython 3.1", "run it with -X perf (3.12 and later)" },
	{ "Bun", "set BUN_JSC_useJITDump=1", .section = ".bun" },
	{ "GraalVM Native Image", .section = ".svm_heap" },
	{ "Guile", "set GUILE_JIT_LOG=1", "scm_init_guile" },
	{ "JavaScriptCore", "set JSC_useJITDump=1", "JSGlobalContextCreate" },
	{ "Julia", "set ENABLE_JITPROFILING=1", "jl_eval_string" },
	{ "Mono", "run it with --jitmap", "mono_jit_init" },
	{ "OpenJ9", "run it with -XX:+PerfTool", "J9_CreateJavaVM" },
	{ "PyPy", .symbol = "pypy_main_startup" },
	{ "SpiderMonkey", .symbol = "_Z11JS_ShutDownv" },
};

static bool has_export(const struct table *t, const char *name)
{
	struct elf_symbol symbol;
	runtime_symbols_find(&t->exports, &name, 1, &symbol);
	return symbol.size;
}

static bool match_runtime(const struct table *t, const struct known_runtime *runtime)
{
	if (t->unsupported.name[0])
		return strstr(t->unsupported.name, runtime->name);
	if (runtime->symbol)
		return has_export(t, runtime->symbol);
	// HotSpot loads the Graal compiler as a native image.
	return runtime->section && elf_find_section_by_name(t->elf, runtime->section) &&
	       !has_export(t, "JNI_CreateJavaVM");
}

void unsupported_runtime_describe(struct table *t)
{
	for (size_t i = 0; i < ARRAY_SIZE(known_runtimes); i++) {
		const struct known_runtime *runtime = &known_runtimes[i];
		if (!match_runtime(t, runtime))
			continue;
		if (!t->unsupported.name[0])
			table_set_unsupported(t, "%s", runtime->name);
		snprintf(t->unsupported.advice, sizeof(t->unsupported.advice), "%s",
			 runtime->advice ?: "");
		return;
	}
}

// The table of runtimes, one row each. BPF, the recorder and the examiner generate code from it.
//
// - id: the runtime's value in `enum runtime`.
// - name: its directory name, and the prefix of its BPF functions and maps.
// - on_demand: if 1, it is loaded only when a process needs it, and defines struct NAME_walk,
//   NAME_frame() and NAME_begin(), which runs before its first frame in a sample. If 0, it is part
//   of every load, and runtimes/dispatch.h calls it directly.
// - has_jit: 1 if it executes code in anonymous memory.
// - has_end_hook: 1 if NAME_end() runs after the last frame of a sample that entered it.
// - can_resume: 1 if NAME_resume() runs when native unwinding fails (runtimes/common/gap.h).
// - Last, for an on-demand runtime, up to two usual names of its executables or libraries
//   (recorder/sampler/runtime_hints.h).
//
// The examiner tests a file against the runtimes in row order, and the end hooks run in row order.
#pragma once

// clang-format off
#define EACH_RUNTIME(X) \
	/* id              name     on_demand  has_jit  has_end_hook  can_resume */ \
	X(RUNTIME_DOTNET,  dotnet,  1,         1,       0,            1, "dotnet", "coreclr") \
	X(RUNTIME_GO,      go,      0,         0,       0,            0) \
	X(RUNTIME_JVM,     hotspot, 1,         1,       1,            1, "java", "jvm") \
	X(RUNTIME_V8,      v8,      1,         1,       0,            1, "node", "nodejs") \
	X(RUNTIME_CPYTHON, cpython, 1,         0,       1,            1, "python") \
	X(RUNTIME_PERL,    perl,    1,         0,       1,            1, "perl") \
	X(RUNTIME_PHP,     php,     1,         1,       1,            1, "php") \
	X(RUNTIME_BEAM,    beam,    1,         1,       0,            1, "beam") \
	X(RUNTIME_RUBY,    ruby,    1,         1,       1,            1, "ruby") \
	X(RUNTIME_LUAJIT,  luajit,  1,         1,       0,            0, "luajit") \
	X(RUNTIME_LUA,     lua,     1,         0,       1,            0, "lua", "redis") \
	/* Not a language: a file that exports OpenTelemetry's thread context. */ \
	X(RUNTIME_OTEL,    otel,    0,         0,       0,            0) \
	// clang-format on

// Expands to the remaining arguments if `flag`, a column of the table, is 1, and to nothing if 0.
#define RUNTIME_IF(flag, ...) RUNTIME_IF_##flag(__VA_ARGS__)
#define RUNTIME_IF_0(...)
#define RUNTIME_IF_1(...) __VA_ARGS__

#define RUNTIME_ENUMERATOR(id, ...) id,

enum runtime {
	RUNTIME_NONE,
	EACH_RUNTIME(RUNTIME_ENUMERATOR) // one value for each row
	RUNTIME_READY_TO_RUN, // precompiled .NET code, in a file other than the runtime's
	RUNTIME_COUNT,
};

// Limited by table_descriptor.runtime and walk.runtimes_entered.
#define RUNTIME_ID_BITS 4
_Static_assert(RUNTIME_COUNT <= 1 << RUNTIME_ID_BITS, "there are at most 16 runtime ids");

#define RUNTIME_BIT(id) (1u << (id))
#define RUNTIME_ON_DEMAND_BIT(id, name, on_demand, ...) | (on_demand) * RUNTIME_BIT(id)
#define RUNTIME_JIT_BIT(id, name, on_demand, has_jit, ...) | (has_jit) * RUNTIME_BIT(id)

// Bit mask of the on-demand runtimes.
#define RUNTIMES_ALL (0 EACH_RUNTIME(RUNTIME_ON_DEMAND_BIT))

#define RUNTIMES_WITH_JIT (0 EACH_RUNTIME(RUNTIME_JIT_BIT))

// Returns the key under which the address of `runtime` in the process `pid` is cached. The JITs
// share one key, because a frame in anonymous code does not indicate its runtime. A pid has at most
// 22 bits.
static inline unsigned make_runtime_key(unsigned pid, enum runtime runtime)
{
	return RUNTIMES_WITH_JIT >> runtime & 1 ? pid : pid | runtime << 24;
}

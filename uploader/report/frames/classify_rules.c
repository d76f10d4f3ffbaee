#include "uploader/report/frames/classify_rules.h"

#include <fnmatch.h>

bool pattern_list_matches(pattern_list patterns, const char *text)
{
	// Comparing the first characters avoids most calls.
	for (; patterns && *patterns; patterns++)
		if ((**patterns == *text || strchr("*[\\", **patterns)) &&
		    fnmatch(*patterns, text, 0) == 0)
			return true;
	return false;
}

#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })

// clang-format off
const pattern_list SYSTEM_OBJECTS = LIST(
	"libc.so*", "libc-[0-9]*", "libc.musl*", "ld-linux*", "ld-musl*", "ld-[0-9]*", "libpthread*",
	"librt.so*", "libdl.so*", "libm.so*", "libstdc++*", "libc++*", "libgcc_s*", "libgomp*",
	"libomp*", "libstd-*.so", "\\[vdso]", "\\[vsyscall]");

const pattern_list DEPENDENCY_PATHS = LIST(
	"/lib*.so*", "/usr/lib*.so*", "/usr/local/lib*.so*", "/nix/store/*.so*", "*/site-packages/*",
	"*/lib-dynload/*", "*/node_modules/*", "*/gems/*", "*/Microsoft.*.App/*",
	"*/lib/libjava.so", "*/lib/libnio.so", "*/lib/libnet.so", "*/lib/libzip.so");

const struct language_rules LANGUAGE_RULES[FRAME_TYPE_COUNT] = {
	[FRAME_KERNEL] = {
		.wait_primitives = LIST("schedule", "__schedule", "schedule_*timeout*", "io_schedule*",
					"preempt_schedule*", "__cond_resched"),
	},
	[FRAME_NATIVE] = {
		// The names of libc recognize it in a statically linked program.
		.system.names = LIST(
			"std::*", "__gnu_cxx::*", "*@plt", "\\[unwinding gap]", "_start", "__libc_*",
			"__GI_*", "_IO_*", "pthread_*", "_*_pthread_*", "__pthread_*", "__gthread_*",
			"__futex_*", "__lll_*", "__timedwait*", "__syscall*", "__internal_syscall*",
			"__cp_*", "__new_sem_*", "sem_wait", "sem_timedwait", "syscall", "read", "write",
			"readv", "writev", "pread64", "pwrite64", "fsync", "fdatasync", "poll", "ppoll",
			"select", "pselect", "epoll_wait", "epoll_pwait", "accept", "accept4", "connect",
			"recv", "recvfrom", "recvmsg", "send", "sendto", "sendmsg", "sleep", "usleep",
			"nanosleep", "clock_nanosleep", "__nanosleep", "__clock_nanosleep", "pause",
			"waitpid", "wait4", "sched_yield",
			// Rust. C++ programs also have namespaces named core and alloc.
			"core::cmp::*", "core::fmt::*", "core::hash::*", "core::iter::*", "core::ops::*",
			"core::ptr::*", "core::slice::*", "core::str::*", "alloc::collections::*",
			"alloc::fmt::*", "alloc::*vec::*", "alloc::string::*", "alloc::sync::*",
			"hashbrown::*", "__rustc::*"),
		.system.files = LIST("*/include/c++/*", "/usr/include/*bits/*", "/rustc/*",
				     "*/sysdeps/*"),
		.dependency.names = LIST("boost::*", "absl::*", "folly::*", "grpc*::*", "tbb::*",
					 "tokio::*", "mio::*", "parking_lot*::*", "crossbeam*::*",
					 "rayon*::*", "uv_*"),
		.dependency.files = LIST("/usr/include/*", "/usr/local/include/*", "*/third_party/*",
					 "*/.cargo/registry/*", "*/cargo/registry/*"),
		.allocators = LIST("malloc", "calloc", "realloc", "reallocarray", "aligned_alloc",
				   "posix_memalign", "memalign", "valloc", "operator new*",
				   "__rust_*alloc*", "__rustc::__rust_*alloc*"),
		.wait_primitives = LIST(
			// PostgreSQL
			"WaitEventSetWait", "WaitLatch", "WaitLatchOrSocket", "PGSemaphoreLock",
			"pg_usleep", "ConditionVariableSleep", "ConditionVariableTimedSleep", "ProcSleep",
			"LockAcquire", "LockAcquireExtended", "LWLockAcquire", "LWLockAcquireOrWait",
			// HotSpot
			"*PlatformMonitor::wait", "*PlatformEvent::park", "Monitor::wait*",
			"PosixSemaphore::*wait",
			// libuv
			"uv_cond_wait", "uv_cond_timedwait", "uv_sem_wait", "uv_mutex_lock"),
	},
	[FRAME_GO] = {
		.system.names = LIST(
			"runtime[./]*", "internal/*", "syscall.*", "sync[./]*", "os[./]*", "io[./]*",
			"net[./]*", "time.*", "context.*", "bufio.*", "bytes.*", "strings.*", "strconv.*",
			"fmt.*", "log[./]*", "sort.*", "slices.*", "maps.*", "reflect.*", "regexp[./]*",
			"math[./]*", "unicode[./]*", "hash[./]*", "crypto/*", "compress/*", "container/*",
			"database/*", "encoding/*", "text/*", "html/*", "path[./]*", "vendor/*",
			"archive/*", "errors.*", "go/*", "image[./]*", "iter.*", "mime[./]*", "testing.*"),
		.dependency.files = LIST("*@v[0-9]*", "*/vendor/*"),
		.allocators = LIST("runtime.*", "internal/runtime/*"), // as in Go's heap profile
		.wait_primitives = LIST("runtime.futex*", "runtime.note*sleep*", "runtime.usleep*",
					"runtime.mPark", "runtime.gopark*"),
	},
	[FRAME_CPYTHON] = {
		.name = "Python",
		.system.files = LIST("*/lib/python[23]*", "*/lib64/python[23]*", "<frozen *"),
		// Installers generate launcher scripts in bin/.
		.dependency.files = LIST("*/site-packages/*", "*/dist-packages/*", "/usr/bin/*",
					 "/usr/local/bin/*", "*env/bin/*"),
		.runtime_objects = LIST("python", "python[23]*", "libpython[23]*"),
		.internals = LIST("_PyEval_*", "PyEval_Eval*", "_PyFunction_Vectorcall", "_TAIL_CALL_*",
				  "*PyObject_*Call*", "*PyObject_Vectorcall*", "*PyVectorcall_Call",
				  "method_vectorcall*", "cfunction_call", "cfunction_vectorcall*"),
		.services = LIST("gc_collect_main", "_PyGC_Collect", "take_gil"),
	},
	[FRAME_JVM] = {
		.name = "Java",
		.system.names = LIST("java.*", "javax.*", "jdk.*", "sun.*", "com.sun.*", "kotlin.*",
				     "scala.*", "clojure.*"),
		.dependency.names = LIST(
			"org.springframework.*", "org.apache.*", "org.eclipse.*", "org.hibernate.*",
			"org.jboss.*", "org.glassfish.*", "org.postgresql.*", "org.slf4j.*", "io.netty.*",
			"io.grpc.*", "io.vertx.*", "io.undertow.*", "io.quarkus.*", "io.micronaut.*",
			"io.opentelemetry.*", "com.fasterxml.*", "com.google.common.*", "com.google.gson.*",
			"com.google.protobuf.*", "com.mysql.*", "com.zaxxer.*", "ch.qos.logback.*",
			"jakarta.*", "kotlinx.*", "reactor.*", "akka.*", "okhttp3.*", "okio.*"),
		.wait_primitives = LIST("jdk.internal.misc.Unsafe.park", "java.lang.Object.wait*",
					"java.lang.Thread.sleep*", "java.util.concurrent.locks.*"),
		.stubs = LIST("Interpreter", "call_stub", "vtable chunks", "I2C/C2I*", "*$$Lambda*",
			      "java.lang.invoke.*$Holder.*", "java.lang.invoke.LambdaForm$*"),
		.runtime_objects = LIST("libjvm.so", "libjli.so", "java"),
		.services = LIST("VMThread::execute", "SafepointSynchronize::block",
				 "ObjectMonitor::enter", "Deoptimization::uncommon_trap"),
	},
	[FRAME_V8JS] = {
		.name = "JavaScript",
		.system = { .files = LIST("node:*"), .includes_no_file = true },
		.dependency.files = LIST("*/node_modules/*"),
		.runtime_objects = LIST("node", "nodejs", "libnode.so*"),
		.bundles_libraries = true,
		.internals = LIST("Builtins_*", "v8::*", "node::*MakeCallback",
				  "node::InternalCallbackScope::*"),
		.services = LIST("v8::internal::Heap::CollectGarbage", "v8::internal::Builtin_Json*",
				 "v8::internal::Compiler::Compile"),
	},
	[FRAME_RUBY] = {
		.name = "Ruby",
		.system = { .files = LIST("*/lib/ruby/*", "<internal:*"), .includes_no_file = true },
		.dependency.files = LIST("*/gems/*"),
		.runtime_objects = LIST("ruby", "ruby[0-9]*", "libruby*"),
		.internals = LIST("vm_exec*", "rb_vm_exec", "vm_call_*", "vm_sendish", "rb_yield*"),
		.services = LIST("gc_start", "gc_continue"),
	},
	[FRAME_PHP] = {
		.name = "PHP",
		.system.includes_no_file = true,
		.dependency.files = LIST("*/vendor/*", "/usr/share/php/*"),
		.runtime_objects = LIST("php", "php[0-9]*", "php-fpm*", "php-cgi*", "libphp*",
					"opcache.so"),
		.internals = LIST("execute_ex", "zend_execute*", "zend_call_function", "ZEND_*_HANDLER"),
		.services = LIST("zend_gc_collect_cycles", "compile_file"),
	},
	[FRAME_PERL] = {
		.name = "Perl",
		.system = { .files = LIST("/usr/*/perl/*", "*/perl-base/*"), .includes_no_file = true },
		.dependency.files = LIST("*/perl5/*"),
		.runtime_objects = LIST("perl", "perl5*", "libperl*"),
		.internals = LIST("Perl_runops_*", "Perl_pp_*", "Perl_call_sv", "perl_run"),
		.services = LIST("Perl_regexec_flags"),
	},
	[FRAME_LUA] = {
		.name = "Lua",
		.system.files = LIST("\\[C]"),
		.dependency.files = LIST("*/share/lua/*"),
		.runtime_objects = LIST("lua", "lua5*", "liblua.so*", "liblua5*", "liblua-*"),
		.internals = LIST("luaV_*", "luaD_*", "lua_call*", "lua_pcall*", "lua_resume"),
		.services = LIST("luaC_step", "luaC_fullgc"),
	},
	[FRAME_LUAJIT] = {
		.name = "LuaJIT",
		.system.files = LIST("\\[C]"),
		.dependency.files = LIST("*/share/lua/*", "*/lualib/*"),
		.runtime_objects = LIST("luajit*", "libluajit*"),
		.internals = LIST("lj_vm_*", "lj_BC_*"),
		.services = LIST("lj_gc_step", "lj_gc_fullgc", "lj_trace_ins"),
	},
	[FRAME_DOTNET] = {
		.name = ".NET",
		.system.names = LIST("System.*", "Interop*", "Internal.*", "*\\[System.*] *"),
		.dependency.names = LIST("Microsoft.*", "Newtonsoft.*", "Npgsql.*"),
		.stubs = LIST("*IL_STUB_*", "\\[stub]"),
		.runtime_objects = LIST("libcoreclr.so", "libhostfxr.so", "libhostpolicy.so", "dotnet"),
		.services = LIST("*::GCHeap::GarbageCollectGeneration"),
	},
	[FRAME_BEAM] = {
		.name = "Erlang",
		.system.names = LIST(
			"erlang:*", "erts_*", "erl_*", "prim_*", "init:*", "proc_lib:*", "gen:*", "gen_*",
			"lists:*", "maps:*", "ets:*", "timer:*", "file:*", "io:*", "io_lib*", "string:*",
			"binary:*", "re:*", "Enum.*", "Map.*", "String.*", "Kernel.*", "GenServer.*"),
		.dependency.files = LIST("*/deps/*", "deps/*"),
		.stubs = LIST("process_main"),
		.runtime_objects = LIST("beam.smp", "beam.*.smp"),
		.services = LIST("erts_garbage_collect*"),
	},
};
// clang-format on

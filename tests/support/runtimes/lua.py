"""The adapter of Lua and LuaJIT. An interpreter is identified by the name of Debian's program, or
by `luajit2` for OpenResty's LuaJIT."""

import functools
import re
import struct
from itertools import pairwise
from pathlib import Path

from support.base import WORKLOADS, bobbin, compile_workload, require_program, run
from support.recording import count_samples, get_function_names, is_complete
from support.runtimes.adapter import (
    CONTAINER,
    ONE_SLOW_CASE,
    UNSYMBOLIZED,
    Application,
    BlockedThread,
    Calls,
    Churn,
    CodeRecords,
    Contract,
    FrameOrder,
    GeneratedFrame,
    RunningProcess,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    create_cases,
    create_deep_stack,
    create_directory,
    create_frame_accessors,
    implements,
    record_command,
    record_deleted_script,
    record_running_process,
    select_samples,
    write_executable,
)
from support.toolchains import unpack_debian_packages

OLDER = ["lua5.1", "lua5.2", "lua5.3"]
ENGINES = create_cases(["lua5.4", "luajit"], slow=[*OLDER, "luajit2"])
SLOW_ENGINES = create_cases([], slow=["lua5.4", "luajit"])
SOURCES = WORKLOADS / "lua"
SCENARIOS = SOURCES / "scenarios.lua"
BACKTRACE_COUNT = 22  # Lua 5.1 cannot yield across pcall(), so the others have one more.

get_frames, get_names = create_frame_accessors("lua", "luajit")


def get_interpreter(engine):
    if engine == "luajit2":
        return unpack_debian_packages(engine, engine) / "usr/bin/luajit"
    return Path(require_program(engine))


def list_libraries(program):
    return re.findall(r"(/\S+) \(", run("ldd", program).stdout)


def record_script(engine, *arguments, launcher=(), **kwargs):
    interpreter = get_interpreter(engine)
    preload = [interpreter, *list_libraries(interpreter)]
    return record_command(*launcher, interpreter, *arguments, preload=preload, **kwargs)


# ---- debug.traceback() as the oracle

TRACEBACK_LINE = re.compile(
    r"^\t(\[C\]|\[string|[^:\n]+)[^:\n]*(?::(\d+))?: in (.*)$", re.MULTILINE
)
# No variable refers to these functions.
UNNAMED = re.compile(r"function <|metamethod|.*for (iterator|generator)|function '__|\?")


def parse_traceback(text):
    """Returns (name or None, base name of the file, line) for each frame except unnamed C ones."""
    frames = []
    for file, line, description in TRACEBACK_LINE.findall(text):
        name = (
            None if UNNAMED.match(description) else re.split(r"['.]", description.rstrip("'"))[-1]
        )
        if name or file != "[C]":
            frames.append(
                (name, file.replace("[string", "[string]").split("/")[-1], int(line or 0))
            )
    return tuple(frames)


def get_callers(sample):
    return tuple(
        (None if name.startswith("function <") else name, file.split("/")[-1], line or 0)
        for name, file, line in get_frames(sample)[1:]
    )


def parse_scenarios(recording, orders=()):
    backtraces = set(map(parse_traceback, recording.stdout.strip().split("\n\n\n")))
    assert len(backtraces) >= BACKTRACE_COUNT
    samples = [s for s in recording.samples if get_names(s)[:1] == ["spin"]]
    complete = list(filter(is_complete, samples))
    return Scenarios(
        recording=recording,
        samples=samples,
        backtraces=backtraces,
        get_callers=get_callers,
        depth_above=12,
        frame_orders=[FrameOrder(select_samples(complete, order[0]), order) for order in orders],
    )


@implements(Contract.BACKTRACES, cases=create_cases([*OLDER, "lua5.4", "luajit"], slow=["luajit2"]))
def record_scenarios(engine, launcher=()):
    recording = record_script(engine, SCENARIOS, 0.02, launcher=launcher, frequency=1999)
    records = bobbin("inspect", "--records", recording.spool).stdout
    assert b"local_function".hex() in records and b"secret".hex() not in records
    return parse_scenarios(recording)


@implements(Contract.BACKTRACES, cases=ONE_SLOW_CASE)
def record_luajit_interpreter():
    return parse_scenarios(record_script("luajit", "-joff", SCENARIOS, 0.02, frequency=1999))


@implements(
    Contract.BACKTRACES,
    Contract.NATIVE_FRAMES,
    cases=create_cases(["lua5.4", "luajit-5.1"], slow=OLDER),
)
@functools.cache
def record_embedded(library):
    headers = f"-I/usr/include/{library.replace('-5.1', '-2.1')}"
    program = compile_workload(
        create_directory() / "service", "lua/embed.c", headers, f"-l{library}"
    )
    preload = [program, *list_libraries(program)]
    recording = record_command(program, SCENARIOS, 0.02, preload=preload, frequency=1999)
    order = ["native_inner", "native_outer", "call_native", "calls_out", "main chunk", "main"]
    return parse_scenarios(recording, [order])


@implements(Contract.CONTAINER, cases=SLOW_ENGINES)
def record_container(engine):
    return record_scenarios(engine, CONTAINER)


# ---- Other workloads


@implements(Contract.DELETED_FILES, cases=create_cases(["lua5.4"], slow=["luajit"]))
def record_short_script(engine):
    loop = "repeat for i = 1, 1e5 do n = i % 7 end until os.clock() > 0.2"
    source = f"local function work()\n{loop} end\nwork()"
    samples, script = record_deleted_script(get_interpreter(engine), source)
    stack = [("work", script, 2), ("main chunk", script, 3)]
    return SampleFraction(samples, lambda s: get_frames(s) == stack and is_complete(s), above=0.7)


@implements(
    Contract.CALLS,
    cases=create_cases(["lua5.4", ("luajit", "-joff"), "luajit"], slow=[*OLDER, "luajit2"]),
)
def record_calls(engine, *options):
    recording = record_script(engine, *options, SOURCES / "calls.lua", 0.5, frequency=4999)
    # Only start-up has no Lua frame.
    samples = [s for s in recording.samples if get_frames(s) or s["truncated"]]
    compare, protected, generate, index = (f"function <calls.lua:{n}>" for n in (4, 5, 6, 8))
    callers = {
        "leaf": {"middle", "variadic", compare, protected, generate, index},
        "select": {"variadic"},
        "yield": {generate},
        compare: {"sort"},
        protected: {"pcall"},
        generate: {"resume"},
        **{name: {"middle"} for name in ("sort", "pcall", "resume", "variadic", index)},
        "middle": {"outer"},
        **{name: {"main chunk"} for name in ("outer", "clock", "tonumber", "wrap", "setmetatable")},
    }
    return Calls(
        samples=samples,
        sample_count_above=1000,
        get_calls=lambda sample: pairwise(get_names(sample)),
        callers=callers,
        fractions=[
            SampleFraction(samples, is_complete, above=0.98),
            SampleFraction(samples, lambda s: get_names(s)[-1:] == ["main chunk"], above=0.98),
        ],
    )


@implements(Contract.CALLS, cases=create_cases(["luajit"], slow=["luajit2"]))
def record_traces(engine):
    recording = record_script(engine, SOURCES / "traces.lua", 0.4, frequency=2999)
    samples = select_samples(recording.samples, "direct") + select_samples(
        recording.samples, "protected"
    )
    unnamed = "function <traces.lua:9>"
    return Calls(
        samples=samples,
        sample_count_above=600,
        get_calls=lambda sample: pairwise(get_names(sample)),
        callers={
            "sin": {"inner"},
            "cos": {"inner"},
            "inner": {"middle", unnamed},
            "middle": {"direct"},
            unnamed: {"pcall"},
            "pcall": {"protected"},
            "direct": {"main chunk"},
            "protected": {"main chunk"},
        },
        fractions=[
            SampleFraction(samples, is_complete, above=0.98),
            SampleFraction(samples, lambda s: get_names(s)[0] == "inner", above=0.7),
        ],
    )


@implements(Contract.CHURN, cases=ENGINES)
def record_churn(engine):
    env = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}  # reuses memory sooner
    recording = record_script(engine, SOURCES / "churn.lua", frequency=1999, env=env)
    addresses = recording.stdout.splitlines()
    assert len(set(addresses)) < 0.8 * len(addresses), "the workload did not reuse addresses"
    frames = []
    for sample in recording.samples:
        for frame, caller in pairwise(get_frames(sample)):
            if frame.function.startswith("generated_"):
                name = f"generated_{1000 + caller.line}"
                actual = frame.function, Path(frame.file).stem, Path(caller.file).stem
                frames.append(GeneratedFrame(caller.line, actual, [(name, name, name)]))
    return Churn(frames=frames, generation_count_above=60)


@implements(Contract.DEEP_STACK, cases=SLOW_ENGINES)
def record_recursion(engine):
    script = """
local function spin() repeat for i = 1, 1e5 do n = i % 7 end until os.clock() > 0.5 end
local function recurse(depth) if depth > 0 then recurse(depth - 1) else spin() end end
recurse(5000)
"""
    return create_deep_stack(record_script(engine, "-e", script, frequency=99), get_names)


def get_luacheck_command(engine, file_count):
    """Returns the command with which luacheck checks its own files, and its environment."""
    version = engine.removeprefix("lua") if "." in engine else "5.1"
    script, modules = require_program("luacheck"), Path("/usr/share/lua/5.1")
    [extension] = Path("/usr/lib").glob(f"*-linux-gnu/lua/{version}/lfs.so")
    env = {"LUA_PATH": f"{modules}/?.lua;{modules}/?/init.lua", "LUA_CPATH": extension}
    files = sorted(modules.glob("luacheck/**/*.lua"))[:file_count]
    return [get_interpreter(engine), script, "--only", "none", "--", *files], env


def get_nginx_command(directory):
    """Returns the command of an nginx with OpenResty's LuaJIT, and its environment."""
    modules = "libnginx-mod-http-lua", "libnginx-mod-http-ndk"
    libraries = "libluajit2-5.1-2", "libpcre3", "lua-resty-core", "lua-resty-lrucache"
    root = unpack_debian_packages("nginx-lua", "nginx", *modules, *libraries)
    (directory / "modules").symlink_to(root / "usr/lib/nginx/modules")
    env = {"LD_LIBRARY_PATH": get_library_path(root), "LUA_PATH": root / "usr/share/lua/5.1/?.lua"}
    options = "-p", directory, "-e", "stderr", "-c", SOURCES / "nginx.conf"
    return [root / "usr/sbin/nginx", *options], env


def get_library_path(root):
    return ":".join(map(str, root.glob("**/lib/*-linux-gnu")))


def create_application(recording, min_lua_fraction, *expected_functions):
    # Samples without Lua frames, as at start-up, count only if the VM is on their stack.
    def is_in_lua(sample):
        return get_frames(sample) or {"lua_pcall", "lua_pcallk"} & set(get_function_names(sample))

    samples = [s for s in recording.samples if is_in_lua(s) or s["truncated"]]
    return Application(
        samples=samples,
        sample_count_above=min_lua_fraction * count_samples(recording.samples),
        is_symbolized=lambda s: get_names(s) and all(get_names(s)),
        expected_functions=expected_functions,
        fractions=[
            SampleFraction(
                samples, lambda s: all(f.line or f.file == "[C]" for f in get_frames(s)), above=0.85
            )
        ],
    )


@implements(Contract.APPLICATION, cases=ENGINES)
def record_luacheck(engine):
    (_, *arguments), env = get_luacheck_command(engine, 20)
    recording = record_script(engine, *arguments, frequency=2999, env=env)
    return create_application(recording, 0.8, "parse_block")


@implements(Contract.APPLICATION, cases=ONE_SLOW_CASE)
def record_nginx():
    directory = create_directory()
    command, env = get_nginx_command(directory)
    libraries = [*directory.glob("modules/*.so"), *command[0].parents[2].glob("**/lib*.so.?")]
    recording = record_command(*command, preload=libraries, env=env, cwd=directory)
    return create_application(recording, 0.5, "render", "sort", "gsub")


@implements(Contract.APPLICATION, cases=ONE_SLOW_CASE)
def record_redis():
    """Redis has its own copy of Lua 5.1."""
    root = unpack_debian_packages("redis", "redis-tools", "libjemalloc2", "liblzf1", "libatomic1")
    directory = create_directory()
    (directory / "redis-server").symlink_to(root / "usr/bin/redis-check-rdb")
    script = "local function add(n) redis.call('zadd', 'z', n, n) end for n = 1, 2e5 do add(n) end"
    client = f"{root}/usr/bin/redis-cli -s socket"
    commands = f"""./redis-server --port 0 --unixsocket socket --save '' &
        until {client} ping; do sleep 0.1; done
        {client} eval "{script}" 0; {client} shutdown; wait"""
    env = {"LD_LIBRARY_PATH": get_library_path(root)}
    server = directory / "redis-server"
    preload = [server, *root.glob("**/lib*.so.?"), *list_libraries(server)]
    recording = record_command("sh", "-c", commands, preload=preload, env=env, cwd=directory)
    recording.samples = [
        s
        for s in recording.samples
        if "evalGenericCommand" in get_function_names(s)
        or (s["process"] == "redis-server" and s["truncated"])
    ]
    return create_application(recording, 0.8, "add", "zaddGenericCommand")


@implements(Contract.ATTACH, cases=SLOW_ENGINES)
def record_loop(engine):
    script = "local function work() while true do n = 1 end end print() io.flush() work()"
    recording = record_running_process(get_interpreter(engine), "-e", script, options=["-F", 999])
    return RunningProcess(recording, lambda s: get_names(s) == ["work", "main chunk"], 0.9)


@implements(Contract.OFF_CPU, cases=SLOW_ENGINES)
def record_subprocess_wait(engine):
    script = "local function block() os.execute('sleep 0.05') end\nfor _ = 1, 5 do block() end"
    recording = record_script(engine, "-e", script, options=["--off-cpu"])
    stack = [("execute", "[C]", None), ("block", "(command line)", 1)]
    stack.append(("main chunk", "(command line)", 2))
    return [BlockedThread(recording.off_cpu_samples, lambda s: get_frames(s) == stack)]


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    image = get_interpreter("lua5.4").read_bytes().replace(b"Version: Lua 5.4", b"Version: Lua 5.9")
    program = write_executable(create_directory() / "service", image)
    recording = record_command(program, "-e", "repeat until os.clock() > 0.2")
    in_interpreter = SampleFraction(
        recording.samples, lambda s: "lua_pcallk" in get_function_names(s), above=0.5
    )
    return UnsupportedVersion(recording, "Lua 5.9.", get_frames, in_interpreter)


@implements(Contract.CODE_RECORDS, cases=create_cases(["lua", "luajit"]))
def create_code_records(frame_type):
    def encode(first_line, strings):
        return struct.pack("<i", first_line) + strings

    expected = {
        encode(3, b"total\0@lib/shop.lua\0"): ("total", "lib/shop.lua", 7),
        encode(3, b"\0@lib/shop.lua\0"): ("function <shop.lua:3>", "lib/shop.lua", 7),
        encode(0, b"\0=stdin\0"): ("main chunk", "stdin", 7),
        encode(5, b"\0"): ("function <[string]:5>", "[string]", 7),
        encode(-1, b"sort\0"): ("sort", "[C]", 7),
        encode(-1, b"\0"): UNSYMBOLIZED,
        encode(3, b"unterminated"): UNSYMBOLIZED,
        b"\1": UNSYMBOLIZED,
    }
    return CodeRecords(
        frame_type, [(code, 7, frame) for code, frame in expected.items()], get_frames
    )

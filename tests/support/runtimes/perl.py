"""The Perl adapter. Builds other than Debian's are installed under TOOLS on first use."""

import collections
import functools
import struct
from itertools import pairwise
from pathlib import Path
from unittest.mock import ANY

from vm import cross
from vm.guest import boot

from support.base import (
    TOOLS,
    WORKLOADS,
    compile_workload,
    run,
    skip_or_fail,
)
from support.recording import (
    count_samples,
    get_function_names,
    is_complete,
)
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
    record_guest_command,
    record_running_process,
    select_samples,
    write_executable,
)
from support.toolchains import (
    get_debian_command,
    install_conda_packages,
    install_debian_root,
)

DEBIAN_VERSION = "5.36"
DEBIAN_SUITES = {"5.32": "bullseye", "5.40": "trixie", "5.42": "forky"}
VERSIONS = create_cases([DEBIAN_VERSION], slow=[*DEBIAN_SUITES, "5.44"])
BUILDS = VERSIONS + create_cases([], slow=["debugging"])
SOURCES = WORKLOADS / "perl"
SCENARIOS = SOURCES / "scenarios.pl"
LIBPERL = "/usr/lib/x86_64-linux-gnu/libperl.so"
BACKTRACE_COUNT = 39
EMBEDDED_BACKTRACE_COUNT = 34  # An embedded interpreter cannot load XS modules.

get_frames, get_names = create_frame_accessors("perl")


def get_include_options(root):
    """Returns the -I options for the modules of a Perl that is unpacked under `root`."""
    patterns = ["usr/lib/*-linux-gnu/perl/5.*.*", "usr/share/perl/5.*.*"]
    return [f"-I{next(root.glob(pattern))}" for pattern in patterns]


def get_perl_command(build=DEBIAN_VERSION):
    """Debian links libperl statically into the executable, and conda-forge does not."""
    if build in DEBIAN_SUITES:
        root = install_debian_root(DEBIAN_SUITES[build], "perl", "libperl-dev")
        return [*get_debian_command(root, "usr/bin/perl"), *get_include_options(root)]
    if build == "5.44":
        return [install_conda_packages(TOOLS / "perl" / build, f"perl={build}") / "bin" / "perl"]
    path = Path("/usr/bin/debugperl" if build == "debugging" else "/usr/bin/perl")
    return [path] if path.exists() else skip_or_fail(f"needs {path}")


def find_header_directory(command):
    return Path(run(*command, "-e", 'print((grep { -d } map { "$_/CORE" } @INC)[0])').stdout)


def compile_native(output, header_directory, *flags, **kwargs):
    return compile_workload(output, "perl/native.c", f"-I{header_directory}", *flags, **kwargs)


@functools.cache
def get_extension(build):
    headers = find_header_directory(get_perl_command(build))
    return compile_native(create_directory() / "native.so", headers, "-shared", "-fPIC")


@functools.cache
def get_embedder():
    headers = find_header_directory(get_perl_command())
    return compile_native(create_directory() / "service", headers, "-DEMBED", LIBPERL)


def list_mapped_files(command, env=None, runner=run):
    script = 'open my $maps, "/proc/self/maps"; m{ r-x.* (/.*)} and print "$1\n" for <$maps>'
    modules = "-mList::Util", "-mthreads", "-mTime::HiRes"
    return runner(*command, *modules, "-e", script, env=env).stdout.split()


def parse_backtrace(line):
    """Parses a line of spin.pl. That always ends with the main program, because caller() does not
    report whether it is running. It is not during BEGIN and END blocks, or in a thread."""
    fields = line.split("\t")
    lines = [int(field) or None for field in fields[2::3]]
    stack = list(zip(fields[::3], fields[1::3], lines, strict=True))
    outermost = [name for name, _, _ in stack[-3:-1]]
    is_called_from_c = outermost in (["main::BEGIN", "(eval)"], ["main::END", "(eval)"])
    return tuple(stack[:-1] if is_called_from_c or "main::in_thread" in outermost else stack)


def get_callers(sample):
    return tuple(get_frames(sample)[1:])


def has_caller_locations(sample):
    """Perl has a single PL_compiling. A frame has no location while that may describe another
    compilation, and then caller() itself can be wrong."""
    return all(frame.file for frame in get_callers(sample))


def is_in_call_transition(sample):
    """While spin() enters or leaves a call, a frame can lack its file and line."""
    names = get_function_names(sample)
    return bool({"Perl_pp_entersub", "Perl_pp_leavesub"} & set(names[: names.index("main::spin")]))


def parse_scenarios(recording, min_backtrace_count):
    backtraces = set(map(parse_backtrace, recording.stdout.splitlines()))
    assert len(backtraces) >= min_backtrace_count
    samples = [s for s in recording.samples if get_names(s)[:1] == ["main::spin"]]
    native = ["Perl_call_sv", "native_inner", "native_call"]
    orders = [
        ["main::called_back", *native, "main::between", *native, "main::calls_out", "perl_run"],
        ["main::from_string", "(eval)", "Perl_eval_sv", "native_evaluate", "(main)"],
        ["main::by_spinning", "Perl_sortsv_flags", "main::sorts"],
        ["Shop::Doomed::DESTROY", "(eval)", "Perl_call_sv", "(main)"],
    ]
    complete = list(filter(is_complete, samples))
    return Scenarios(
        recording=recording,
        samples=samples,
        backtraces=backtraces,
        get_callers=get_callers,
        is_comparable=lambda s: has_caller_locations(s) and not is_in_call_transition(s),
        depth_above=500,
        frame_orders=[FrameOrder(select_samples(complete, order[0]), order) for order in orders],
    )


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=BUILDS)
@functools.cache
def record_scenarios(build, launcher=()):
    interpreter, extension = get_perl_command(build), get_extension(build)
    command = *launcher, *interpreter, SCENARIOS, extension, 0.03
    recording = record_command(*command, preload=[*list_mapped_files(interpreter), extension])
    return parse_scenarios(recording, BACKTRACE_COUNT)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES)
@functools.cache
def record_embedded():
    assert "Perl_runops_standard" not in run("nm", "-D", get_embedder()).stdout
    preload = [*list_mapped_files(get_perl_command()), LIBPERL]
    recording = record_command(get_embedder(), SCENARIOS, "", 0.03, preload=preload)
    return parse_scenarios(recording, EMBEDDED_BACKTRACE_COUNT)


@implements(
    Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([DEBIAN_VERSION], slow=["5.32"])
)
@functools.cache
def record_custom_runloop(build):
    """A static libperl, with a run loop that keeps the interpreter in neither rbx nor rbp."""
    interpreter = get_perl_command(build)
    headers = find_header_directory(interpreter)
    flags = ["-DEMBED", "-DOWN_LOOP", "-fno-omit-frame-pointer", "-rdynamic"]
    libraries = [headers.parents[2] / "libperl.a", "-lm", "-lcrypt"]
    program = compile_native(create_directory() / "service", headers, *flags, *libraries)
    include_options = [word for word in interpreter if str(word).startswith("-I")]
    recording = record_command(program, *include_options, SCENARIOS, "", 0.03)
    return parse_scenarios(recording, EMBEDDED_BACKTRACE_COUNT)


@implements(
    Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([], slow=["6.1", "6.1-arm64"])
)
@functools.cache
def record_guest(kernel):
    with boot(kernel) as guest:
        interpreter, env, compiler = get_perl_command(), {}, "gcc"
        headers = find_header_directory(interpreter)
        if guest.arch == "arm64":
            root = install_debian_root("bookworm", "perl", arch="arm64")
            libraries = root / "usr/lib/aarch64-linux-gnu"
            interpreter = [root / "usr/bin/perl", *get_include_options(root)]
            env, compiler = {"LD_LIBRARY_PATH": libraries}, cross.COMPILER
            headers = libraries / "perl" / DEBIAN_VERSION / "CORE"
        flags = "-shared", "-fPIC", "-idirafter", "/usr/include"  # for crypt.h
        extension = compile_native(guest.shared / "native.so", headers, *flags, compiler=compiler)
        preload = [*list_mapped_files(interpreter, env, guest.run), extension]
        command = *interpreter, SCENARIOS, extension, 0.2
        recording = record_guest_command(guest, *command, frequency=99, preload=preload, env=env)
    return parse_scenarios(recording, BACKTRACE_COUNT)


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    return record_scenarios(DEBIAN_VERSION, CONTAINER)


@implements(Contract.DELETED_FILES)
def record_short_script():
    source = "sub work {\n$n = 'x' x 99_999 while (times)[0] < 0.2 }\nwork()"
    samples, script = record_deleted_script(*get_perl_command(), source)
    stack = [("main::work", script, 2), ("(main)", script, 3)]
    return SampleFraction(samples, lambda s: get_frames(s) == stack and is_complete(s), above=0.7)


@implements(Contract.CALLS, cases=BUILDS)
@functools.cache
def record_calls(build):
    interpreter, extension = get_perl_command(build), get_extension(build)
    command = *interpreter, SOURCES / "calls.pl", extension, 0.8
    preload = [*list_mapped_files(interpreter), extension]
    recording = record_command(*command, preload=preload, frequency=4999)
    samples = select_samples(recording.samples, "main::middle")

    def is_interleaved(sample):
        order = ["main::middle", "native_inner", "main::outer", "perl_run"]
        actual = [name for name in get_function_names(sample) if name in order]
        is_in_callback = "main::inner" in get_function_names(sample)
        return (
            is_complete(sample)
            and actual[-4:] == order
            and (len(actual) == 5 or not is_in_callback)
        )

    def get_calls(sample):
        return pairwise(
            name.removeprefix("main::") for name in get_names(sample) if name != "(eval)"
        )

    # An exception unwinds the Perl frames before the native ones.
    outside_die = [s for s in samples if "Perl_die_sv" not in get_function_names(s)]
    callers = {"leaf": {"middle", "predicate", "inner"}, "middle": {"outer"}, "outer": {"(main)"}}
    complete = list(filter(is_complete, samples))
    callback, outer = ["Perl_call_sv", "native_inner"], ["main::outer", "perl_run"]
    middle = ["main::middle", *callback, *outer]
    return Calls(
        samples=samples,
        sample_count_above=500,
        get_calls=get_calls,
        callers=collections.defaultdict(lambda: {"middle"}, callers),
        fractions=[
            SampleFraction(outside_die, is_interleaved, above=0.98),
            SampleFraction(samples, lambda s: get_frames(s)[0].line, above=0.85),
        ],
        frame_orders=[
            FrameOrder(complete, middle, callback + middle, callback[1:] + middle),
            FrameOrder(
                select_samples(complete, "main::inner"), ["main::inner", *callback, *middle]
            ),
            FrameOrder(
                select_samples(complete, "main::order"),
                ["main::order", "Perl_sortsv_flags", *middle],
            ),
        ],
    )


@implements(Contract.CHURN, cases=BUILDS)
def record_churn(build):
    interpreter = get_perl_command(build)
    command = *interpreter, SOURCES / "churn.pl", 500
    recording = record_command(*command, preload=list_mapped_files(interpreter))
    addresses = recording.stdout.split()
    assert len(set(addresses)) < 0.8 * len(addresses), "the workload did not reuse addresses"

    frames = []
    for sample in recording.samples:
        for frame, caller in pairwise(get_frames(sample)):
            if caller.function.startswith("main::caller_"):
                n = int(caller.function.removeprefix("main::caller_"))
                allowed = [
                    (f"Generated::generated_{n}", f"generated_{n}.pl", 1 + n % 5),
                    (f"Generated::renamed_{n}", ANY, ANY),
                    (ANY, None, ANY),
                ]
                frames.append(GeneratedFrame(frame.function, frame, allowed))
    return Churn(frames=frames, generation_count_above=60)


@implements(Contract.CHURN, cases=BUILDS)
def record_renamed_sub(build):
    """The caller's line indicates which name the sub has."""
    script = """use Sub::Util 'set_subname';
sub original { my $n; $n += $_ for 1 .. 1_000_000 }
original();
set_subname 'Other::second', \\&original; original();
set_subname 'Other::third', \\&original; original();
"""
    names = {3: "main::original", 4: "Other::second", 5: "Other::third"}
    interpreter = get_perl_command(build)
    recording = record_command(*interpreter, "-e", script, preload=list_mapped_files(interpreter))
    stacks = [stack for stack in map(get_frames, recording.samples) if len(stack) == 2]
    frames = [
        GeneratedFrame(caller.line, frame.function, [names[caller.line]])
        for frame, caller in stacks
        if caller.function == "(main)" and caller.line in names
    ]
    return Churn(frames=frames, generation_count_above=2)


@implements(Contract.DEEP_STACK, cases=ONE_SLOW_CASE)
def record_recursion():
    script = """
sub spin { $n += $_ for 1 .. 5_000_000 }
sub recurse { $_[0] ? recurse($_[0] - 1) : spin() }
recurse(5000)
"""
    interpreter = get_perl_command()
    recording = record_command(*interpreter, "-e", script, preload=list_mapped_files(interpreter))
    return create_deep_stack(recording, get_names, prefix="main::")


@implements(Contract.APPLICATION)
def record_perldoc():
    if run("perldoc", "-l", "perlfunc", status=None).returncode:
        skip_or_fail("needs perl-doc")
    command = "perldoc", "-U", "-T", "-oman", "perlfunc"
    preload = list_mapped_files(get_perl_command())
    recording = record_command(*command, preload=preload, frequency=2999)
    in_process = [s for s in recording.samples if s["process"] == "perldoc"]
    samples = [
        s for s in in_process if get_frames(s) or "Perl_runops_standard" in get_function_names(s)
    ]
    return Application(
        samples=samples,
        sample_count_above=0.6 * count_samples(in_process),
        is_symbolized=lambda s: get_names(s) and all(get_names(s)),
        fractions=[
            SampleFraction(
                samples, lambda s: all(f.file and f.line for f in get_frames(s)), above=0.95
            )
        ],
    )


@implements(Contract.ATTACH, cases=ONE_SLOW_CASE)
def record_loop():
    script = 'sub work { $n++ while 1 } $| = 1; print "\\n"; work()'
    interpreter = get_perl_command()
    preload = list_mapped_files(interpreter)
    recording = record_running_process(
        *interpreter, "-e", script, preload=preload, options=["-F", 999]
    )
    return RunningProcess(recording, lambda s: get_names(s) == ["main::work", "(main)"], 0.9)


@implements(Contract.OFF_CPU)
def record_select():
    script = "sub block { select undef, undef, undef, 0.02 }\nblock() for 1 .. 20"
    recording = record_command(*get_perl_command(), "-e", script, options=["--off-cpu"])
    stack = [("main::block", "-e", 1), ("(main)", "-e", 2)]
    return [BlockedThread(recording.off_cpu_samples, lambda s: get_frames(s) == stack)]


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    [interpreter] = get_perl_command()
    image = bytearray(interpreter.read_bytes())
    symbols = run("nm", "-D", interpreter).stdout.split("\n")
    [address] = [int(line.split()[0], 16) for line in symbols if line.endswith(" PL_version")]
    assert image[address] == 36
    image[address] = 99
    program = write_executable(create_directory() / "service", image)

    recording = record_command(program, "-e", "$n += $_ for 1 .. 5_000_000")
    in_interpreter = SampleFraction(
        recording.samples, lambda s: "Perl_runops_standard" in get_function_names(s), above=0.5
    )
    return UnsupportedVersion(recording, "Perl 5.99 is not supported", get_frames, in_interpreter)


@implements(Contract.CODE_RECORDS)
def create_code_records():
    def encode(name, flags=0):
        return struct.pack("<H", len(name)) + name + bytes([0, flags])

    expected = {
        b"\0a.pl\0": ("(main)", "a.pl", 7),
        b"\1": ("(eval)", None, 7),
        b"\2" + encode(b"caf\xe9") + encode("店".encode(), 1) + b"b\0": ("店::café", "b", 7),
        b"\2" + encode(b"orphan") + encode(b""): ("__ANON__::orphan", None, 7),
        b"\3" + encode(b"lexical") + encode(b"main"): ("lexical", None, 7),
        b"": UNSYMBOLIZED,
        b"\2" + encode(b"truncated")[:4]: UNSYMBOLIZED,
        b"\4" + encode(b"a") + encode(b"b"): UNSYMBOLIZED,
    }
    return CodeRecords("perl", [(code, 7, frame) for code, frame in expected.items()], get_frames)

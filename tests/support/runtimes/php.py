"""The PHP adapter. Versions other than Debian 12's are installed under TOOLS on first use."""

import functools
import json
import random
import re
import socket
import struct
from itertools import pairwise
from pathlib import Path

from vm.guest import boot

from support.base import (
    BOBBIN,
    TOOLS,
    WORKLOADS,
    compile_workload,
    require_program,
    require_root,
    run,
    skip_or_fail,
)
from support.recording import (
    count_samples,
    get_function_names,
    get_physical_frames,
    is_complete,
    read_samples,
    run_in_background,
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
    DeepStack,
    FrameOrder,
    GeneratedFrame,
    RunningProcess,
    SampleFraction,
    Scenarios,
    UnsupportedVersion,
    create_cases,
    create_directory,
    create_frame_accessors,
    format_preload_options,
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
    unpack_debian_packages,
)
from support.wait import wait_until

DEBIAN_VERSION = "8.2"
OTHER_VERSIONS = ["7.4", "8.0", "8.1", "8.4", "8.5"]
JIT_MODES = ["tracing", "function"]
VERSIONS = create_cases([DEBIAN_VERSION], slow=OTHER_VERSIONS)
VERSIONS_AND_JIT_MODES = create_cases(
    [(DEBIAN_VERSION, jit) for jit in [None, *JIT_MODES]],
    slow=[
        (version, jit)
        for version in OTHER_VERSIONS
        for jit in [None, *(JIT_MODES if version != "7.4" else [])]
    ],
)
COMPOSER_EXTENSIONS = [
    f"-dextension={name}" for name in "mbstring intl ctype tokenizer phar".split()
]
SOURCES = WORKLOADS / "php"
SCENARIOS = SOURCES / "scenarios.php"

get_frames, get_names = create_frame_accessors("php", "phpjit")


def _get_opcache_options(extension_directory, jit):
    """Loads opcache from `extension_directory`, unless it is built in. Empty if `jit` is None."""
    if not jit:
        return []
    settings = [f"zend_extension={path}" for path in extension_directory.glob("*/opcache.so")]
    settings += ["opcache.enable_cli=1", "opcache.file_update_protection=0"]
    settings += [f"opcache.jit={jit}", "opcache.jit_buffer_size=32M"]
    return [f"-d{setting}" for setting in settings]


def get_php_command(version=DEBIAN_VERSION, jit=None):
    """Reads no php.ini. A `jit` of "off", "tracing" or "function" also enables opcache."""
    if version == DEBIAN_VERSION:
        command, extensions = [Path(f"/usr/bin/php{DEBIAN_VERSION}")], Path("/usr/lib/php")
        if not command[0].exists():
            skip_or_fail(f"needs {command[0]}")
    elif version == "8.4":
        root = install_debian_root("trixie", "php8.4-cli")
        command, extensions = get_debian_command(root, "usr/bin/php8.4"), root / "usr/lib/php"
    else:
        prefix = install_conda_packages(TOOLS / "php" / version, f"php={version}")
        command, extensions = [prefix / "bin" / "php"], prefix / "lib/php/extensions"
    return [*command, "-n", *_get_opcache_options(extensions, jit)]


def get_arm64_php_command(jit=None):
    root = install_debian_root("bookworm", f"php{DEBIAN_VERSION}-cli", arch="arm64")
    libraries = ":".join(f"{root}/{prefix}/aarch64-linux-gnu" for prefix in ("lib", "usr/lib"))
    command = ["env", f"LD_LIBRARY_PATH={libraries}", root / f"usr/bin/php{DEBIAN_VERSION}", "-n"]
    command += ["-ddisplay_errors=stderr"]  # A guest has no time zone database.
    return command + _get_opcache_options(root / "usr/lib/php", jit)


def get_fpm_command(jit=None):
    """Unpacks php-fpm, because installing it starts a service, with an opcache of its release."""
    name = f"php{DEBIAN_VERSION}"
    root = unpack_debian_packages("php-fpm", f"{name}-fpm", f"{name}-opcache")
    program = root / f"usr/sbin/php-fpm{DEBIAN_VERSION}"
    return [program, "-n", *_get_opcache_options(root / "usr/lib/php", jit)]


def create_composer_command(directory, jit=None, package_count=120):
    """Writes a project to `directory`, for which Composer resolves many versions of synthetic
    packages and then builds a class map of real code."""
    rng = random.Random(1)

    def create_requirements(index):
        dependencies = rng.sample(range(index), min(index, 4))
        return {
            f"shop/p{n}": f"^{rng.randint(1, 3)}.{rng.randint(0, 2)} || ^4" for n in dependencies
        }

    packages = [
        {
            "name": f"shop/p{n}",
            "version": f"{major}.{minor}.0",
            "type": "metapackage",
            "require": create_requirements(n),
        }
        for n in range(package_count)
        for major in range(1, 5)
        for minor in range(5)
    ]
    project = {
        "repositories": [{"packagist.org": False}, {"type": "package", "package": packages}],
        "require": {f"shop/p{n}": "*" for n in range(package_count - 20, package_count)},
        "autoload": {"classmap": ["/usr/share/php/Composer", "/usr/share/php/Symfony"]},
    }
    (directory / "composer.json").write_text(json.dumps(project))
    return [
        *["env", f"COMPOSER_HOME={directory}", "COMPOSER_DISABLE_NETWORK=1"],
        "COMPOSER_ALLOW_SUPERUSER=1",
        *get_php_command(jit=jit),
        *COMPOSER_EXTENSIONS,
        require_program("composer"),
        *["update", "--no-audit", "--quiet", "--no-interaction", f"--working-dir={directory}"],
    ]


def list_mapped_files(interpreter, runner=run):
    return json.loads(runner(*interpreter, SCENARIOS, 0).stdout)["files"]


def record_script(interpreter, *arguments, launcher=(), **kwargs):
    preload = list_mapped_files(interpreter)
    return record_command(*launcher, *interpreter, *arguments, preload=preload, **kwargs)


def parse_scenarios(recording, version=DEBIAN_VERSION):
    samples = [s for s in recording.samples if get_names(s)[:1] == ["Shop\\spin"]]
    complete = list(filter(is_complete, samples))
    order = ["Shop\\called_back", "zend_call_function", "array_map", "Shop\\between"]
    order += ["zend_call_function", "array_filter", "Shop\\calls_out", "zend_execute"]
    return Scenarios(
        recording=recording,
        samples=samples,
        backtraces={tuple(map(tuple, stack)) for stack in json.loads(recording.stdout)["stacks"]},
        get_callers=lambda sample: tuple(get_frames(sample)[1:]),
        backtrace_count=15 if version < "8.1" else 17,
        depth_above=500,
        frame_orders=[
            FrameOrder(select_samples(complete, "Shop\\calls_out"), order),
            FrameOrder(complete, ["__libc_start_main"]),
        ],
    )


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=VERSIONS_AND_JIT_MODES)
@functools.cache
def record_scenarios(version, jit):
    return parse_scenarios(record_script(get_php_command(version, jit), SCENARIOS, 0.025), version)


@implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES)
@functools.cache
def record_embedded():
    """The executable has a copy relocation for the library's executor_globals."""
    library = Path(f"/usr/lib/libphp{DEBIAN_VERSION}.so")
    if not library.exists():
        skip_or_fail(f"needs {library}")
    program = compile_workload(create_directory() / "service", "php/embedder.c", library)
    assert re.search("COPY.* executor_globals", run("readelf", "-rW", program).stdout)
    return parse_scenarios(record_script([program], SCENARIOS, 0.025))


@implements(
    Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=create_cases([], slow=["6.1", "6.1-arm64"])
)
@functools.cache
def record_guest(kernel):
    with boot(kernel) as guest:
        get_command = get_arm64_php_command if guest.arch == "arm64" else get_php_command
        interpreter = get_command(jit="tracing")
        preload = list_mapped_files(interpreter, guest.run)
        command = *interpreter, SCENARIOS, 0.2
        recording = record_guest_command(guest, *command, frequency=99, preload=preload)
    return parse_scenarios(recording)


@implements(Contract.CONTAINER, cases=ONE_SLOW_CASE)
def record_container():
    return parse_scenarios(record_script(get_php_command(), SCENARIOS, 0.025, launcher=CONTAINER))


@implements(Contract.DELETED_FILES)
def record_short_script():
    source = "<?php\nfunction work() { for ($i = 0; $i < 3e7; $i++); }\nwork();"
    samples, script = record_deleted_script(get_php_command()[0], source, flags="-n")
    stack = [("work", script, 2), ("{main}", script, 3)]
    return SampleFraction(samples, lambda s: get_frames(s) == stack and is_complete(s), above=0.6)


@implements(Contract.CALLS, cases=VERSIONS_AND_JIT_MODES)
def record_calls(version, jit):
    interpreter = get_php_command(version, jit)
    recording = record_script(interpreter, SOURCES / "calls.php", 200_000, frequency=4999)
    samples = select_samples(recording.samples, "outer")
    complete = list(filter(is_complete, samples))
    order = ["leaf", "produce", "zend_generator_resume", "middle", "zend_call_function", "outer"]
    return Calls(
        samples=samples,
        sample_count_above=0.5 * count_samples(recording.samples),
        get_calls=lambda sample: pairwise(get_names(sample)),
        callers={
            "leaf": {"produce", "middle"},
            "produce": {"middle"},
            "middle": {"array_map"},
            "array_map": {"outer"},
            "outer": {"{main}"},
        },
        fractions=[SampleFraction(recording.samples, is_complete, above=0.97)],
        frame_orders=[
            FrameOrder(complete, ["outer", "{main}", "zend_execute"]),
            FrameOrder([s for s in complete if get_names(s)[:2] == order[:2]], order),
            FrameOrder(select_samples(complete, "middle"), order[-3:]),
        ],
    )


def parse_churn(samples, directory, get_expected_name):
    """Compares the generated function's frame, and the file of the `require` that calls it."""
    generated = []
    for sample in samples:
        frames = [frame for frame in get_frames(sample) if frame.file]
        if [frame.function for frame in frames[1:]] == ["require", "run", "{main}"]:
            digits = sample["thread"]
            file = f"{directory}/generated_{digits}.php"
            name = get_expected_name(digits, file)
            allowed = [(name, file, line, file) for line in (None, 1, 1 + int(digits) % 5)]
            generated.append(GeneratedFrame(digits, (*frames[0], frames[1].file), allowed))
    return Churn(frames=generated, generation_count_above=30)


@implements(Contract.CHURN, cases=VERSIONS)
def record_closures(version):
    def get_expected_name(digits, file):
        closure = "{closure}" if version < "8.4" else f"{{closure:{file}:1}}"
        return closure if int(digits) % 2 else f"A::{closure}"

    directory = create_directory()
    env = {"CHURN_DIRECTORY": directory}
    recording = record_script(get_php_command(version), SOURCES / "churn.php", 150, env=env)
    return parse_churn(recording.samples, directory, get_expected_name)


def send_fastcgi_request(socket_path, script, query):
    def encode_packet(kind, content=b""):
        return struct.pack(">BBHHxx", 1, kind, 1, len(content)) + content

    pairs = {"REQUEST_METHOD": "GET", "SCRIPT_FILENAME": str(script), "QUERY_STRING": str(query)}
    parameters = b"".join(
        struct.pack(">II", len(key) | 1 << 31, len(value) | 1 << 31) + (key + value).encode()
        for key, value in pairs.items()
    )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(socket_path))
        begin = encode_packet(1, struct.pack(">H6x", 1))
        connection.sendall(
            begin + encode_packet(4, parameters) + encode_packet(4) + encode_packet(5)
        )
        return connection.makefile("rb").read()


@implements(Contract.CHURN, cases=create_cases([None, "off", "tracing"]))
def record_fpm_requests(jit):
    """Without opcache, each request frees its code. With it, each resets the shared memory."""
    require_root()
    directory = create_directory()
    address, config, spool = directory / "socket", directory / "fpm.conf", directory / "spool"
    config.write_text(
        f"error_log={directory}/log\n[www]\nlisten={address}\npm=static\npm.max_children=2\n"
        f"env[CHURN_DIRECTORY]={directory}\n"
    )
    server = (
        *get_fpm_command(jit),
        "--nodaemonize",
        "--allow-to-run-as-root",
        "--fpm-config",
        config,
    )
    options = format_preload_options(list_mapped_files(get_php_command(jit=jit)))
    recorder = BOBBIN, "record", "--spool", spool, "-F", 1999, *options
    with run_in_background(*recorder, "--", *server) as process:
        wait_until(lambda: address.exists() or process.poll() is not None, "the socket of php-fpm")
        assert process.poll() is None
        for generation in range(120):
            assert b"done" in send_fastcgi_request(address, SOURCES / "churn.php", generation)
        process.terminate()
        process.wait()

    samples = read_samples(spool)
    has_jit_leaf = any(
        "phpjit" in get_frame_types(sample, leaf)
        for sample in samples
        for leaf in get_function_names(sample)[:1]
    )
    assert has_jit_leaf == (jit in JIT_MODES)
    return parse_churn(samples, directory, lambda digits, _: f"C{digits}::f{digits}")


def get_frame_types(sample, function):
    return [frame["type"] for frame in sample["frames"] if frame["function"] == function]


def record_nested_calls(depth):
    """Nests `depth` + 1 calls of f(), and spins in the innermost, on line 2."""
    function = "function f($n) { if ($n) f($n - 1); else\nfor ($i = 0; $i < 2e7; $i++);\n}"
    return record_script(get_php_command(), "-r", f"{function} f({depth});").samples


def is_at_full_depth(sample):
    return [frame.line for frame in get_frames(sample)[:1]] == [2]


@implements(Contract.DEEP_STACK)
def record_recursion():
    def has_innermost_frames(sample):
        # Before and after full depth, a stack can overflow in the native frames below {main}.
        *inner, outermost = get_names(sample)
        return (
            set(inner) == {"f"}
            and len(inner) >= 4000
            and (outermost == "f" or outermost == "{main}" and not is_at_full_depth(sample))
            and len(get_physical_frames(sample)) == 4096
        )

    return DeepStack(
        samples=record_nested_calls(5000),
        recursive_function="f",
        has_innermost_frames=has_innermost_frames,
        is_at_full_depth=is_at_full_depth,
    )


@implements(Contract.APPLICATION, cases=create_cases([None, "tracing"], slow=["function"]))
def record_composer(jit):
    directory = create_directory()
    preload = list_mapped_files(get_php_command(jit=jit) + COMPOSER_EXTENSIONS)
    samples = record_command(*create_composer_command(directory, jit), preload=preload).samples
    assert (directory / "composer.lock").exists()
    return Application(
        # A stack that is truncated before its first PHP frame counts as a failure too.
        samples=[
            s for s in samples if s["process"] == "php8.2" and (get_frames(s) or s["truncated"])
        ],
        sample_count_above=0.7 * count_samples(samples),
        is_symbolized=lambda sample: all(get_names(sample)),
        expected_functions=["Composer\\DependencyResolver\\Solver::solve"],
    )


@implements(Contract.ATTACH, cases=ONE_SLOW_CASE)
def record_loop():
    script = 'function work() { for ($i = 0;; $i++); } echo "\\n"; work();'
    interpreter = get_php_command()
    preload = list_mapped_files(interpreter)
    recording = record_running_process(
        *interpreter, "-r", script, preload=preload, options=["-F", 999]
    )
    return RunningProcess(recording, lambda s: get_names(s) == ["work", "{main}"], 0.9)


@implements(Contract.OFF_CPU)
def record_sleep():
    """The thread blocks before the recording starts."""
    script = 'function block() { echo "\\n"; sleep(999); } array_map("block", [1]);'
    recording = record_running_process(*get_php_command(), "-r", script, options=["--off-cpu"])
    stack = ["sleep", "block", "array_map", "{main}"]
    return [BlockedThread(recording.off_cpu_samples, lambda s: get_names(s) == stack)]


@implements(Contract.UNSUPPORTED_VERSION)
def record_future_version():
    image = get_php_command()[0].read_bytes()
    image = image.replace(b"X-Powered-By: PHP/8.2", b"X-Powered-By: PHP/9.7")
    program = write_executable(create_directory() / "future", image)
    recording = record_command(program, "-n", "-r", "for ($i = 0; $i < 3e7; $i++);")
    in_interpreter = SampleFraction(
        recording.samples, lambda s: "execute_ex" in get_function_names(s), above=0.5
    )
    return UnsupportedVersion(recording, "PHP 9.7 is not supported", get_frames, in_interpreter)


@implements(Contract.CODE_RECORDS)
def create_code_records():
    """A string that was truncated or could not be read is omitted."""

    def encode_record(*strings, kind=0):
        return struct.pack("<BI", kind, 1) + b"".join(text + b"\0" for text in strings)

    truncated = b"x" * 4095
    expected = {
        encode_record(b"C", b"f", b"a.php"): ("C::f", "a.php", 7),
        encode_record(b"", b"g", truncated): ("g", None, 7),
        encode_record(b"", b"", b"b", kind=8): ("require", "b", 7),
        encode_record(truncated, b"f", b"a"): UNSYMBOLIZED,
        encode_record(b"C", b"", b"a"): UNSYMBOLIZED,
        encode_record(b"", b"", b"a", kind=3): UNSYMBOLIZED,
        b"\0": UNSYMBOLIZED,
    }
    return CodeRecords("php", [(code, 7, frame) for code, frame in expected.items()], get_frames)

"""Workloads that run until they are killed, for measuring profilers.

To add one, write a function that takes a scratch directory and returns a command, and decorate it
with @register_workload. `./dev bench peer --workloads NAME` then runs it.
"""

import os
import shlex
from pathlib import Path

from support import programs, toolchains
from support.base import WORKLOADS, compile_workload, run
from support.runtimes.dotnet import create_csc_command, get_dotnet_sdk
from support.runtimes.erlang import get_erlang
from support.runtimes.java import DEFAULT_VERSION, create_javac_command, get_jdk_home
from support.runtimes.node import get_node_path, get_typescript_directory
from support.runtimes.perl import get_perl_command
from support.runtimes.php import create_composer_command
from support.runtimes.python import get_python_path
from support.runtimes.ruby import get_ruby_command

WORKLOAD_FACTORIES = {}


def register_workload(function):
    WORKLOAD_FACTORIES[function.__name__] = function
    return function


def join_shell_words(argv):
    return shlex.join(map(str, argv))


def make_parallel_command(scripts):
    return ["sh", "-c", " & ".join([*scripts, "wait"])]


def repeat_forever(script):
    return f"while {script}; do :; done >/dev/null"


def copy_with_unique_content(program, path):
    """Copies `program` to `path` with random trailing bytes, so that its content ID is new."""
    path.write_bytes(program.read_bytes() + os.urandom(16))
    path.chmod(0o755)
    return path


@register_workload
def go(directory):
    """An HTTP service under load."""
    return [toolchains.get_go_toolchain().build(WORKLOADS / "go" / "service")]


@register_workload
def java(directory):
    """The Java compiler, repeatedly in one VM."""
    _, *arguments = create_javac_command(DEFAULT_VERSION, directory)
    return [get_jdk_home() / "bin" / "java", WORKLOADS / "java" / "CompileLoop.java", *arguments]


@register_workload
def build(directory):
    """A C++ compiler on each CPU."""
    return make_parallel_command(
        [repeat_forever(join_shell_words(programs.cxx_compile(directory)))] * os.cpu_count()
    )


@register_workload
def burst(directory):
    """Processes that live for milliseconds."""
    script = "ls -l /usr/include | sort -k5 | sed s/a/b/g | gzip | sha256sum && date"
    return make_parallel_command([repeat_forever(script)])


@register_workload
def idle(directory, copies=4):
    """200 mostly idle processes, of the 50 largest programs in some of Debian's own packages."""
    packages = "apt bash coreutils diffutils dpkg findutils grep gzip perl-base sed tar util-linux"
    paths = map(Path, run("dpkg", "--listfiles", *packages.split()).stdout.splitlines())
    executables = {path.resolve() for path in paths if path.parent.name == "bin" and path.is_file()}
    usable = [p for p in sorted(executables) if b"__libc_start_main" in p.read_bytes()]
    usable = [p for p in usable if not p.stat().st_mode & 0o6000]  # set-ID ignores LD_PRELOAD
    largest = sorted(usable, key=lambda path: -path.stat().st_size)[:50]
    idle_library = compile_workload(
        directory / "idle_process.so", "idle_process.c", "-shared", "-fPIC"
    )
    return make_parallel_command(
        [f"LD_PRELOAD={idle_library} {path} --version" for path in largest] * copies
    )


@register_workload
def python(directory):
    """CPython, busy in its standard library."""
    return [get_python_path(), WORKLOADS / "python" / "service.py"]


@register_workload
def node(directory):
    """Node, running the TypeScript compiler."""
    return [
        get_node_path(),
        WORKLOADS / "node" / "compile.js",
        get_typescript_directory(),
        "Infinity",
    ]


@register_workload
def php(directory):
    """Composer, resolving versions and indexing classes, repeatedly."""
    return make_parallel_command(
        [repeat_forever(join_shell_words(create_composer_command(directory)))]
    )


@register_workload
def beam(directory):
    """The Erlang compiler, repeatedly in one VM."""
    erlang = get_erlang()
    sources = erlang.find_stdlib_sources("lists", "string", "erl_lint", "sofs", "dets_utils")
    return erlang.get_compiler_command(sources, directory, rounds=100000)


@register_workload
def perl(directory):
    """Perl, converting a manual page and JSON."""
    return [*get_perl_command(), WORKLOADS / "perl" / "service.pl"]


@register_workload
def dotnet(directory):
    """The C# compiler, repeatedly in one process."""
    return create_csc_command(get_dotnet_sdk(), directory, 10**9)


@register_workload
def ruby(directory):
    """RDoc, repeatedly in one process."""
    return [*get_ruby_command(), WORKLOADS / "ruby" / "document.rb", directory / "doc", "1e9"]

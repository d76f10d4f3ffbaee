"""Which frames a report shows, and under which names."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest

from support import synthetic
from support.base import bobbin, require_program, run
from support.recording import count_samples, get_function_names, read_samples, record
from support.segments import START_NS, File, Frame, Sample, Segment, elf_file, write_spool
from support.synthetic import Program, make_javascript_frame, spread, svg_titles
from support.top import read_table

SPOOL_NUMBERS = itertools.count()
COLLECT_GARBAGE = "_ZN2v88internal4Heap14CollectGarbageEv"
SCAVENGE = "_ZN2v88internal9Scavenger7ProcessEv"


def write_stacks(directory, stacks, programs=(), **members):
    """`stacks` maps frames, root first, to a number of samples of 10 ms."""
    samples = [s for frames, n in stacks.items() for s in spread(n, 0, 1, frames[::-1], **members)]
    segment = Segment(1, sorted(samples, key=lambda sample: sample.time_ns))
    path = directory / f"spool-{next(SPOOL_NUMBERS)}"
    return write_spool(path, [segment], [program.elf for program in programs])


def read_self_percents(*arguments):
    return {row.name: row.self_percent for row in read_table(*arguments) if row.self_percent}


def read_stacks(*arguments):
    lines = bobbin("report", *arguments, "-f", "folded").stdout.splitlines()
    return {path: int(count) for path, count in (line.rsplit(" ", 1) for line in lines)}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    names = ["Builtins_JSEntry", "Builtins_LoadIC", "sha256_block", COLLECT_GARBAGE, SCAVENGE]
    node = Program(directory, "/usr/bin/node", names)
    entry, load, sha256, collect, scavenge = map(node.frame, names)
    handle = make_javascript_frame("handle", "/srv/node_modules/router/index.js", 3)
    pay = make_javascript_frame("pay", "/srv/app.js", 10)
    stacks = {
        (entry, handle, pay, load): 40,
        (entry, handle, pay, sha256): 25,
        (entry, handle, pay, collect, scavenge): 20,
        (entry, handle): 10,
        (scavenge,): 5,
    }
    return write_stacks(directory, stacks, [node])


def test_runtime_frames_are_folded_only_in_stacks_with_managed_frames(service):
    assert read_table(service) == [
        (40, 85, "pay", "app.js", ""),
        (25, 25, "sha256_block", "node", "from pay"),
        (20, 20, "v8::internal::Heap::CollectGarbage()", "node", "from pay"),
        (10, 95, "handle", "router/index.js", ""),
        (5, 5, "v8::internal::Scavenger::Process()", "node", ""),
    ]
    assert "Builtins_" not in bobbin("report", service, "-f", "svg").stdout
    assert read_self_percents(service, "--all-frames")["Builtins_LoadIC"] == 40
    assert read_self_percents(service, "--by", "object") == {
        "[JavaScript]": 50,
        "/usr/bin/node": 50,
    }
    assert read_self_percents(service, "--focus", "LoadIC") == {"pay": 100}


@pytest.mark.parametrize("extension", ["pprof", "otlp"])
def test_data_formats_keep_every_frame(service, tmp_path, extension):
    assert read_stacks(service)["Builtins_JSEntry;handle;pay;Builtins_LoadIC"] == 40
    bobbin("report", service, "-o", path := tmp_path / f"out.{extension}")
    assert (
        count_samples(read_samples(path), lambda s: "Builtins_LoadIC" in get_function_names(s))
        == 40
    )


INTERPRETERS = {
    "/usr/bin/python3": "import time\ndef work():\n while time.process_time() < .5: "
    "[str(i) for i in range(9999)]\nwork()",
    "ruby": "def work; i = 0; i += 1 while i % 99999 != 0 || Process.times.utime < 0.7; end; work",
    "perl": "sub work { my $n; until ((times)[0] > .5) { $n += $_ % 7 for 1..99999 } } work()",
    "php": "function work() { do { for ($i = 0, $n = 0; $i < 999999; $i++) $n += $i % 7; "
    "$u = getrusage(); } while ($u['ru_utime.tv_sec'] + $u['ru_utime.tv_usec'] / 1e6 < .5); "
    "} work();",
}


@pytest.mark.parametrize("interpreter", INTERPRETERS)
def test_interpreted_function_is_the_first_row(tmp_path, interpreter):
    script = tmp_path / "script"
    script.write_text("<?php " * (interpreter == "php") + INTERPRETERS[interpreter])
    record(tmp_path / "spool", require_program(interpreter), script, frequency=499)
    rows = read_table(tmp_path / "spool", "--focus", "work")
    assert "work" in rows[0].name and rows[0].object == "script"
    all_rows = read_table(tmp_path / "spool", "--focus", "work", "--all-frames")

    def get_interpreter_self_percent(table):
        return sum(row.self_percent for row in table if Path(interpreter).name in row.object)

    assert get_interpreter_self_percent(rows) < 5 < get_interpreter_self_percent(all_rows)
    assert not any("_PyEval_" in row.name for row in rows)


def test_wait_is_charged_to_innermost_user_frame(tmp_path):
    app = Program(tmp_path, "/srv/app", ["main", "load", "flush", "read"])
    libpq = Program(tmp_path, "/usr/lib/libpq.so.5", ["PQexec", "pq_worker"])
    libc = Program(tmp_path, "/opt/libc.so.6", ["start_thread", "poll"])
    kernel = Program(tmp_path, "[kernel]", ["kworker", "schedule", "__schedule"], "kernel")
    main, poll, blocked = (
        app.frame("main"),
        libc.frame("poll"),
        kernel.stack("schedule;__schedule")[::-1],
    )
    stacks = {
        (main, app.frame("load"), libpq.frame("PQexec"), poll, *blocked): 40,
        (main, app.frame("flush"), app.frame("read"), *blocked): 30,  # a statically linked libc
        (libc.frame("start_thread"), libpq.frame("pq_worker"), poll, *blocked): 20,
        (kernel.frame("kworker"), *blocked): 10,
    }
    spool = write_stacks(tmp_path, stacks, [app, libpq, libc, kernel], kind="off_cpu")
    assert [(row.self_percent, row.name, row.context) for row in read_table(spool)[:4]] == [
        (40, "load", "in PQexec"),
        (30, "flush", "in read"),
        (20, "pq_worker", "in poll"),
        (10, "kworker", "in schedule"),
    ]
    assert read_self_percents(spool, "--hide", "^(load|flush)$")["main"] == 70
    assert read_self_percents(spool, "--all-frames") == {"__schedule": 100}
    assert read_self_percents(spool, "--frame-type", "kernel") == {"__schedule": 100}
    assert all(path.endswith(";__schedule") for path in read_stacks(spool))


CXX_SOURCE = """
#include <mutex>
#include <thread>
#include <unistd.h>
static std::timed_mutex mutex;
__attribute__((noipa)) void update_totals() {
    (void)mutex.try_lock_for(std::chrono::milliseconds(700));
    getpid();
}
int main() { usleep(300000); mutex.lock(); std::thread(update_totals).join(); }
"""


def test_wait_skips_standard_library_functions_inlined_into_user_code(tmp_path):
    program = tmp_path / "program"
    run(require_program("g++"), "-O2", "-g", "-xc++", "-", "-o", program, input=CXX_SOURCE)
    libraries = re.findall(r"(/\S+) \(", run("ldd", program).stdout)
    options = ["--off-cpu", *(f"--preload={path}" for path in (program, *libraries))]
    record(tmp_path / "spool", program, options=options)
    rows = read_table(tmp_path / "spool", "--kind", "off-cpu", "--focus", "try_lock_for")
    assert rows[0][:3] == (100, 100, "update_totals()") and "try_lock_for" in rows[0].context


def test_functions_with_one_name_stay_apart(tmp_path):
    positions = {("/a/jobs.js", 4): 50, ("/a/jobs.js", 9): 30, ("/a/mail.js", 4): 20}
    stacks = {(make_javascript_frame("run", *position),): n for position, n in positions.items()}
    spool = write_stacks(tmp_path, stacks)
    expected = {"run (jobs.js:4)": 50, "run (jobs.js:9)": 30, "run (mail.js:4)": 20}
    assert read_self_percents(spool) == read_stacks(spool) == expected
    assert "run (jobs.js:9) (300 ms, 30.0%)" in svg_titles(
        bobbin("report", spool, "-f", "svg").stdout
    )
    assert count_samples(read_samples(spool, "--focus", "run (jobs.js:9)")) == 30
    assert count_samples(read_samples(spool, "--focus", "^run$")) == 100

    stacks = {(make_javascript_frame("run", f"/srv/{d}/index.js", 1),): 1 for d in "ab"}
    assert set(read_stacks(write_stacks(tmp_path, stacks))) == {
        "run (a/index.js:1)",
        "run (b/index.js:1)",
    }


def test_diff_matches_functions_whose_lines_moved(tmp_path):
    def write_release(line, count):
        stacks = {(make_javascript_frame(name, file, line),): count for name, file in functions}
        return write_stacks(tmp_path, stacks)

    functions = ("run", "/a/jobs.js"), ("run", "/a/mail.js"), ("pay", "/a/jobs.js")
    output = bobbin("report", write_release(7, 20), "--diff", write_release(4, 10), "-f", "folded")
    assert output.stdout == "pay 10 20\nrun (jobs.js) 10 20\nrun (mail.js) 10 20\n"


def write_function_samples(directory, program, pattern):
    """Writes one sample at the start of each function whose symbol matches `pattern`."""
    file = elf_file(program, "/srv/program")
    [(offset, start, _)] = file.code
    addresses = re.findall(rf"^(\w+) [tTW] \S*(?:{pattern})", run("nm", program).stdout, re.M)
    samples = [Sample(START_NS, (Frame(file, int(a, 16) - start + offset),)) for a in addresses]
    return write_spool(directory / "spool", [Segment(1, samples)], [program])


def test_static_c_functions_on_one_line_of_two_files_stay_apart(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.c").write_text(
            f"static void work(void) {{}}\nvoid {name}() {{ work(); }}\n"
        )
    run("gcc", "-g", "-shared", "a.c", "b.c", "-o", "library", cwd=tmp_path)
    spool = write_function_samples(tmp_path, tmp_path / "library", "work")
    assert read_self_percents(spool) == {"work (a.c:1)": 50, "work (b.c:1)": 50}


LONG_NAMES_SOURCE = """
namespace company::storage_engine {
template <class K, class V> struct Pair {};
struct Order {};
struct Invoice {};
template <class T> struct Cache {
    Pair<T, const char *> *probe_get(const Pair<T, long> &) const { return 0; }
    template <class U> void probe_put(U) && { [](int) {}(1); }
    bool operator<(const Cache &) const { return 0; }
    operator bool() const { return 0; }
};
namespace {
void probe_flush(Order, void (*)(Pair<int, int>)) {}
void probe_flush(Invoice, void (*)(Pair<int, int>)) {}
}
void use() {
    Cache<Order> orders;
    orders.probe_get({}), Cache<Invoice>().probe_get({}), Cache<Order>().probe_put(1);
    (void)(orders < orders), (void)bool(orders), probe_flush(Order(), 0), probe_flush(Invoice(), 0);
}
}
"""


def test_long_cxx_names_are_shortened_and_stay_distinct(tmp_path):
    program = tmp_path / "library"
    run(
        require_program("g++"),
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-o",
        program,
        input=LONG_NAMES_SOURCE,
    )
    spool = write_function_samples(tmp_path, program, "probe_|Cache")
    assert set(read_self_percents(spool)) == {
        "Cache::probe_get [Invoice]",
        "Cache::probe_get [Order]",
        "Cache::probe_put",
        "Cache::probe_put::{lambda#1}::operator()",
        "Cache::operator<",
        "Cache::operator bool",
        "storage_engine::probe_flush [Invoice]",
        "storage_engine::probe_flush [Order]",
    }
    demangled = re.findall(
        r"^\w+ [tTW] (.*(?:probe_|Cache).*)", run("nm", "-C", program).stdout, re.M
    )
    assert (
        set(read_self_percents(spool, "--full-names")) == set(read_stacks(spool)) == set(demangled)
    )
    assert count_samples(read_samples(spool, "--focus", "Cache::probe_get [Order]")) == 1
    assert count_samples(read_samples(spool, "--focus", "^Cache::probe_get$")) == 2


@pytest.mark.parametrize(
    "options, expected",
    [
        (
            ["--hide", "^(serve|walk)$", "--pid", 41],
            {
                "main;hash": 450,
                "main;parse": 100,
                "main;render": 200,
                "[truncated: too_deep];parse": 50,
            },
        ),
        (["--hide", "/lib/libz", "--pid", 77], {"main;evict": 120, "main": 80}),
        (
            ["--ignore", "serve", "--ignore", "libz", "--ignore", "[truncated: too_deep]"],
            {"main;evict": 120, "main;walk;walk;walk;hash": 150},
        ),
        (["--ignore", "^/srv/shop$", "--focus", "evict", "--hide", "evict"], {"main": 120}),
    ],
    ids=str,
)
def test_hide_and_ignore_apply_to_every_format(shop, tmp_path, options, expected):
    assert read_stacks(shop, *options) == expected
    bobbin("report", shop, *options, "-o", tmp_path / "out.pprof")
    assert read_stacks(tmp_path / "out.pprof") == expected
    leaves = {path.split(";")[-1] for path in expected}
    assert set(read_self_percents(shop, *options)) == leaves


def test_sample_with_every_frame_hidden_still_counts(shop):
    assert read_stacks(shop, "--pid", 77, "--hide", r"program\.c") == {
        "[hidden]": 120,
        "libz.so.1+0x2345": 80,
    }
    assert (
        "every sample matches --ignore" in bobbin("report", shop, "--ignore", ".", status=1).stderr
    )


def test_frame_type_keeps_the_listed_types(service):
    expected = {"handle;pay": 85, "handle": 10, "[hidden]": 5}
    assert read_stacks(service, "--frame-type", "v8js") == expected
    assert read_stacks(service, "--frame-type", "Kernel, JavaScript") == expected
    assert read_self_percents(service, "--frame-type", "native")["Builtins_LoadIC"] == 40
    assert "native, v8js" in bobbin("report", service, "--frame-type", "jvm", status=1).stderr
    assert "cpython, jvm" in bobbin("report", service, "--frame-type", "cobol", status=2).stderr


def test_shown_names_are_not_regular_expressions(tmp_path):
    program = Program(tmp_path, "/srv/any", ["main", "(main)", "Foo", "foo"])
    stacks = {(program.frame(name),): 1 for name in program.index}
    stacks[(Frame(File("[anonymous]", "not_elf"), 0x10),)] = 1
    spool = write_stacks(tmp_path, stacks, [program])
    for pattern in "[anonymous]", "[anonymous]+0x10":
        assert list(read_stacks(spool, "--focus", pattern)) == ["[anonymous]+0x10"]
    assert list(read_stacks(spool, "--focus", "(main)")) == ["(main)"]
    assert list(read_stacks(spool, "--focus", "[Ff]oo")) == ["Foo", "foo"]
    bobbin("report", spool, "--focus", "[vdso]", status=1)


def test_regular_expressions_do_not_backtrack(tmp_path):
    """A backtracking or quadratic matcher would exceed the timeout of run() many times."""
    names = [f"f{i}_" + "map_vector_" * 50_000 for i in range(2)] + ["map_vector_insert"]
    program = Program(tmp_path, "/srv/any", names)
    spool = write_stacks(tmp_path, {(program.frame(name),): 1 for name in names}, [program])
    assert list(read_stacks(spool, "--focus", "(.*)*map.*vector.*insert")) == ["map_vector_insert"]
    assert "backreference" in bobbin("report", spool, "--hide", r"(a)\1", status=2).stderr
    assert "too large" in bobbin("report", spool, "--peek", "((a{99}){99}){99}", status=2).stderr


def test_wall_time_diff_requires_waits_on_both_sides(shop, tmp_path):
    every_kind = synthetic.write_every_kind(tmp_path)
    error = bobbin("report", shop, "--diff", every_kind, "--kind", "wall", status=1).stderr
    assert "--kind off-cpu" in error and "record --off-cpu" in error


@pytest.mark.parametrize(
    "file, executable, expected_advice",
    [
        (File("/usr/lib/libz.so.1", "full"), "/srv/app", "install its debug package"),
        (File("/srv/app", "full"), "/srv/app", "--binary UNSTRIPPED"),
        (File("/usr/bin/python3.99", "full"), "/srv/app", "no Python frames were found"),
        (File("[anonymous]", "not_elf"), "/usr/bin/node", "--perf-basic-prof"),
        (File("[anonymous]", "not_elf"), "/srv/app", "/tmp/perf-PID.map"),
    ],
    ids=["packaged", "built", "interpreter", "node", "jit"],
)
def test_footer_weighs_self_time_and_gives_fitting_advice(
    tmp_path, file, executable, expected_advice
):
    program = Program(tmp_path, "/srv/named", ["work"])
    callers = tuple(Frame(File(f"/srv/caller{i}", "full"), 0x10) for i in range(8))
    stacks = {(*callers, program.frame("work")): 75, (*callers, Frame(file, 0x20)): 25}
    process = dataclasses.replace(synthetic.SHOP, executable=executable)
    thread = dataclasses.replace(synthetic.MAIN, process=process)
    advice, losses = bobbin(
        "report", write_stacks(tmp_path, stacks, [program], thread=thread)
    ).stderr.splitlines()
    assert f"25.0% of self time lacks function names, in {file.path}: " in advice
    assert expected_advice in advice and losses == "bobbin: no samples lost"

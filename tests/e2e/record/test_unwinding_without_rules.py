"""Native stacks through code that has no usable CFI: generated code, assembly and stack roots."""

import os
import random
from pathlib import Path

import pytest

from support.base import compile_workload, require_program, run, skip_or_fail
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    get_physical_frames,
    has_call_chain,
    is_complete,
    read_samples,
    record,
)

x86_64_only = pytest.mark.skipif(os.uname().machine != "x86_64", reason="x86-64 assembly")
CALLERS = ["inner", "middle", "outer", "main"]
UNWINDABLE_FUNCTIONS = [
    "frameless",
    "no_frame_pointer",
    "frame_pointer",
    "sp_in_register",
    "sp_on_stack",
    "subroutine",
    "callee_pops",
    "inline_cache",
    "tail_call",
    "dispatch_with_frame_pointer",
]


def record_samples(tmp_path, *command, **kwargs):
    record(tmp_path / "spool", *command, **kwargs)
    samples = read_samples(tmp_path / "spool", "--no-inlines")
    return [sample for sample in samples if sample["truncated"] != "table_pending"]


def select_samples(samples, function):
    selected = [sample for sample in samples if function in get_function_names(sample)]
    assert count_samples(selected) > 20
    return selected


@pytest.fixture(scope="module")
def no_rules(tmp_path_factory):
    program = compile_workload(
        tmp_path_factory.mktemp("no_rules") / "no_rules", "unwinding/no_rules.c"
    )
    run(require_program("objcopy"), "--strip-symbol=__start_bare", program)
    return program


def record_all_functions(tmp_path, program, location, functions):
    """Returns {function: the samples in it or in its callee}, from one recording."""
    for function in functions:
        (tmp_path / function).symlink_to(program)
    script = "; ".join(f"./{function} {location} {function}" for function in functions)
    options = [f"--preload={program}"]
    samples = record_samples(
        tmp_path, "sh", "-c", script, cwd=tmp_path, frequency=4999, options=options
    )

    def is_in_function(sample):
        frames = get_physical_frames(sample)[:2]
        return any(
            frame["object"] in ("[anonymous]", str(program)) and not frame["function"]
            for frame in frames
        )

    return {
        function: [s for s in samples if s["thread"] == function[:15] and is_in_function(s)]
        for function in functions
    }


def has_exact_callers(sample):
    names = [name for name in get_function_names(sample) if name]
    return names[names[0] == "work" :][: len(CALLERS)] == CALLERS


@x86_64_only
@pytest.mark.parametrize("location", ["generated", "in_place"])
def test_code_without_rules_has_its_exact_callers_or_is_marked(no_rules, tmp_path, location):
    by_function = record_all_functions(
        tmp_path, no_rules, location, [*UNWINDABLE_FUNCTIONS, "dispatch"]
    )
    for function, samples in by_function.items():
        assert count_samples(samples) > 50, function
        for sample in filter(is_complete, samples):
            assert has_exact_callers(sample), (function, get_function_names(sample))
    for function in UNWINDABLE_FUNCTIONS:
        assert get_fraction(by_function[function], is_complete) > 0.9, function
    if location == "generated":
        in_callee = select_samples(by_function["dispatch"], "work")
        assert {sample["truncated"] for sample in in_callee} == {"no_unwind_info"}


@x86_64_only
def test_cfa_of_a_caller_can_be_based_on_any_register(tmp_path):
    program = compile_workload(tmp_path / "odd", "odd_frames.c")
    samples = record_samples(tmp_path, program, "cfa_registers")
    for callee, caller in [("preserves_rax", "cfa_in_rax"), ("overwrites_r12", "cfa_in_r12")]:
        for sample in select_samples(samples, callee):
            assert is_complete(sample) and has_call_chain(sample, callee, caller, "main")


def test_regular_expression_jit_code_is_unwound(tmp_path):
    rng = random.Random(1)
    lines = ("".join(rng.choices("abcdefgh ", k=200)) for _ in range(300))
    (tmp_path / "text").write_text("\n".join(lines))
    pattern = r"(\w+)\s.*\1\s.*\1\s.*z\d|(\w{3}).*\2.*\2.*\2.*\2"
    samples = record_samples(tmp_path, "grep", "-cP", pattern, tmp_path / "text", status=None)
    inside = [s for s in samples if any(f["object"] == "[anonymous]" for f in s["frames"])]
    assert count_samples(inside) > 20

    def is_called_by_pcre2(sample):
        objects = [f["object"] for f in get_physical_frames(sample) if f["object"] != "[anonymous]"]
        return is_complete(sample) and "libpcre2" in objects[0]

    if os.uname().machine == "x86_64":
        assert get_fraction(inside, is_complete) > 0.98
    assert all(map(is_called_by_pcre2, filter(is_complete, inside)))


def record_fibers(tmp_path, *arguments):
    """Returns the samples in spin()."""
    flags = ["-fno-omit-frame-pointer", "-l:libboost_context.so.1.74.0"]
    program = compile_workload(tmp_path / "fibers", "unwinding/fibers.c", *flags)
    return select_samples(record_samples(tmp_path, program, *arguments), "spin")


def test_fiber_root_that_is_not_mapped_gets_no_callers(tmp_path):
    for sample in select_samples(record_fibers(tmp_path, "unmap"), "in_ucontext"):
        assert get_physical_frames(sample)[-2]["function"] == "in_ucontext"


def test_fiber_stacks_are_complete(tmp_path):
    samples = record_fibers(tmp_path)
    for function, library in [("in_ucontext", "libc.so"), ("in_fcontext", "libboost_context")]:
        for sample in select_samples(samples, function):
            *_, entry, root = get_physical_frames(sample)
            assert is_complete(sample), get_function_names(sample)
            assert entry["function"] == function and library in root["object"]


@pytest.mark.parametrize("flags", [[], ["-static"], ["-static", "-s"]], ids=" ".join)
def test_musl_thread_stacks_are_complete(tmp_path, flags):
    program = compile_workload(tmp_path / "stacks", "stacks.c", *flags, compiler="musl-gcc")
    options = [f"--preload={path}" for path in Path("/lib").glob("ld-musl-*")]
    samples = record_samples(tmp_path, program, "in_thread", 100, options=options)
    in_thread = [sample for sample in samples if sample["tid"] != sample["pid"]]
    assert count_samples(in_thread) > 20
    assert get_fraction(in_thread, is_complete) > 0.95
    if "-s" not in flags:
        for sample in select_samples(in_thread, "spin"):
            assert get_function_names(sample)[-3] == "thread_main"  # then start() and __clone()


@pytest.mark.parametrize(
    ("part", "linker", "is_library"),
    [
        ("head", "bfd", False),
        ("tail", "bfd", False),
        ("all", "bfd", False),
        ("all", "lld", False),
        ("middle", "lld", True),
    ],
)
def test_remapped_text_keeps_its_symbols_and_rules(tmp_path, part, linker, is_library):
    if is_library and not Path("/sys/kernel/mm/transparent_hugepage").exists():
        skip_or_fail("needs transparent huge pages")
    flags = [f"-fuse-ld={linker}", "-B/usr/lib/llvm-19/bin", "-fno-toplevel-reorder"]
    flags += ["-Wl,-z,separate-code"] * (linker == "bfd") + ["-shared", "-fPIC"] * is_library
    program = compile_workload(tmp_path / "remapped", "unwinding/remapped_text.c", *flags)
    if is_library:
        run(require_program("gcc"), program, "-o", tmp_path / "launcher")
        program = tmp_path / "launcher"
    samples = record_samples(tmp_path, program, part)
    inside = select_samples(samples, "spin")
    assert count_samples(inside) > 0.8 * count_samples(samples)
    assert all(is_complete(s) and has_call_chain(s, "spin", "caller", "main") for s in inside)

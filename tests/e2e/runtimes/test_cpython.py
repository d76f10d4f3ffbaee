"""Tests specific to CPython. test_contract.py has those common to all runtimes."""

import json

import pytest

from support import segments
from support.base import bobbin, compile_workload, run, skip_or_fail
from support.recording import get_fraction, is_complete, read_samples, record
from support.runtimes.adapter import record_command, select_samples, write_code_record_spool
from support.runtimes.python import (
    DEBIAN_VERSION,
    SOURCES,
    VERSIONS,
    encode_code_record,
    get_extension,
    get_frames,
    get_names,
    get_python_path,
    list_mapped_files,
)


def test_statically_embedded_interpreter_is_detected_without_dynamic_symbols(tmp_path):
    archive = f"-l:libpython{DEBIAN_VERSION}.a"
    flags = ["-no-pie", "-fno-lto", archive, "-lexpat", "-lz", "-lm"]
    program = compile_workload(tmp_path / "service", "python/embedder.c", *flags)
    assert "_PyRuntime" not in run("nm", "-D", program).stdout
    record(tmp_path / "spool", program, "-Sc", "sum(range(10**7))", env={"PYTHONHOME": "/usr"})
    samples = read_samples(tmp_path / "spool")
    assert get_fraction(samples, lambda s: get_frames(s) == [("<module>", "<string>", 1)]) > 0.5


@pytest.mark.parametrize("version", VERSIONS)
def test_subinterpreter_stack_continues_in_calling_interpreter(version, tmp_path):
    record(tmp_path, get_python_path(version), SOURCES / "interpreters.py")
    samples = select_samples(filter(is_complete, read_samples(tmp_path)), "inside")
    assert {tuple(get_names(s)) for s in samples} == {("inside", "<module>", "outside", "<module>")}


@pytest.mark.parametrize("version", VERSIONS)
def test_thread_state_belongs_to_the_thread_that_uses_it(version, tmp_path):
    """The main thread creates the state, as in uWSGI, and runs its own Python code meanwhile."""
    program, extension = get_python_path(version), get_extension()
    command = program, SOURCES / "thread_states.py", extension
    recording = record_command(*command, preload=list_mapped_files(program, extension))
    samples = select_samples(recording.samples, "native_spin")
    for is_main, expected in (True, ["in_main", "<module>"]), (False, ["in_worker"]):
        in_thread = [s for s in samples if (s["tid"] == s["pid"]) == is_main]
        assert {tuple(get_names(s)) for s in in_thread} == {tuple(expected)}
        assert get_fraction(in_thread, is_complete) > 0.95


def test_greenlet_stack_is_complete_at_its_first_frame():
    if run(get_python_path(), "-c", "import greenlet", status=None).returncode:
        skip_or_fail("needs python3-greenlet")
    command = get_python_path(), SOURCES / "greenlets.py"
    recording = record_command(
        *command, 300000, preload=json.loads(run(*command, 0).stdout)["files"]
    )
    samples = [sample for sample in recording.samples if get_names(sample)[:1] == ["spin"]]
    backtraces = set(map(tuple, json.loads(recording.stdout)["stacks"]))
    assert len(backtraces) == 3
    assert {tuple(get_names(s)) for s in samples} == backtraces
    assert get_fraction(samples, is_complete) > 0.98
    for sample in select_samples(samples, "in_greenlet"):
        assert sample["truncated"] or "_greenlet" in sample["frames"][-1]["object"]


def test_code_is_symbolized_after_eviction_from_code_record_cache(tmp_path):
    """The names of these functions alone exceed twice the capacity of the recorder's cache."""
    script = """
def caller(f): f()
for n in range(5000):
    scope = {}
    exec(compile(f"def f{n}_{'x' * 3000}(): sum(range(10000))", f"{n}_{'y' * 3000}", "exec"), scope)
    caller(scope.popitem()[1])
"""
    record(tmp_path, get_python_path(), "-c", script, frequency=9999)
    assert len(segments.read_spool(tmp_path)) > 1
    stacks = [get_frames(sample) for sample in read_samples(tmp_path) if is_complete(sample)]
    generated = [stack for stack in stacks if stack and stack[0].file.endswith("yyy")]
    calls = [stack for stack in generated if stack[0].function != "<module>"]
    assert len({stack[0] for stack in calls}) > 1500
    for leaf, *callers in calls:
        assert leaf.function.split("_")[0] == "f" + leaf.file.split("_")[0]
        assert callers == [("caller", "<string>", 2), ("<module>", "<string>", 6)]


@pytest.mark.parametrize("version", VERSIONS)
def test_line_table_decoding_matches_interpreter(version, tmp_path):
    code_objects = json.loads(run(get_python_path(version), SOURCES / "line_tables.py").stdout)
    minor_version, records, expected = int(version.rstrip("t")[2:]), [], set()
    for index, code in enumerate(code_objects):
        table = bytes.fromhex(code["table"])
        for offset, line in code["lines"][:: 1 + len(code["lines"]) // 300]:
            name = f"{index}@{offset}"
            records.append(
                (encode_code_record(minor_version, code["first_line"], name, table), offset)
            )
            expected.add((name, "file.py", line or None))
    assert len(expected) > 1000
    samples = read_samples(write_code_record_spool(tmp_path, "cpython", records))
    assert {get_frames(sample)[0] for sample in samples} == expected


def test_inspect_lists_code_records(tmp_path):
    code = encode_code_record(11, 7, "f", b"\xd8\0\0")
    spool = write_code_record_spool(tmp_path, "cpython", [(code, 0), (code[:9], 0), (b"", 0)])
    assert f'code id=1 bytes="{code.hex()}"' in bobbin("inspect", "--records", spool).stdout

"""The warning about a runtime that is recognized but not unwound."""

import pytest

from support.base import compile_workload
from support.runtimes.adapter import record_command

GRAAL_HEAP = 'char heap[1] __attribute__((section(".svm_heap"))) = { 1 };'


def record_program(directory, source):
    """Records two copies of a program that exports the symbols of `source`."""
    (directory / "main.c").write_text(f"{source} int main(void) {{ return 0; }}")
    first = compile_workload(directory / "first", directory / "main.c", "-rdynamic")
    second = directory / "second"
    second.write_bytes(first.read_bytes())
    return record_command(first, preload=[first, second]).stderr


@pytest.mark.parametrize(
    ("source", "name", "advice"),
    [
        ("void mono_jit_init(void) {}", "Mono", "run it with --jitmap"),
        ("void pypy_main_startup(void) {}", "PyPy", "a later release"),
        ("void luaJIT_setmode(void) {}", "LuaJIT", "a later release"),
        (GRAAL_HEAP, "GraalVM Native Image", "a later release"),
    ],
    ids=["symbol", "no_advice", "unknown_build", "section"],
)
def test_known_runtime_warns_once_with_its_option(tmp_path, source, name, advice):
    stderr = record_program(tmp_path, source)
    [warning] = [line for line in stderr.splitlines() if "is not supported" in line]
    assert name in warning and advice in warning


def test_graal_compiler_of_hotspot_has_no_warning(tmp_path):
    stderr = record_program(tmp_path, GRAAL_HEAP + "void JNI_CreateJavaVM(void) {}")
    assert "is not supported" not in stderr

"""Paths and subprocess helpers that tests and benchmarks share."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BOBBIN_BUILD", ROOT / "build"))
BOBBIN = BUILD / "bobbin"
WORKLOADS = ROOT / "tests" / "workloads"
TOOLS = Path(os.environ.get("BOBBIN_TOOLS", Path.home() / ".cache" / "bobbin-dev"))
NOBODY = 65534


def skip_or_fail(reason):
    """Skips the test for a user, and fails it in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_root():
    if os.geteuid() != 0:
        skip_or_fail("needs root")


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"needs {name}")


def run(*argv, status=0, env=None, timeout=300, text=True, **kwargs):
    """Runs a program to completion. `env` extends the environment; `status=None` accepts any."""
    result = subprocess.run(
        [arg if isinstance(arg, bytes) else str(arg) for arg in argv],
        capture_output=True,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        timeout=timeout,
        errors="backslashreplace" if text else None,
        **kwargs,
    )
    assert status in (None, result.returncode), (
        f"{argv} exited with {result.returncode}, expected {status}:\n{result.stderr[-4000:]}"
    )
    return result


def bobbin(*argv, **kwargs):
    return run(BOBBIN, *argv, **kwargs)


def compile_workload(output, *sources_and_flags, compiler="gcc"):
    """Compiles files of tests/workloads/, by default optimized and without frame pointers."""
    flags = ["-O2", "-fomit-frame-pointer", "-D_GNU_SOURCE"]
    run(require_program(compiler), *flags, *sources_and_flags, "-o", output, cwd=WORKLOADS)
    return output

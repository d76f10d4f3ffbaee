"""Runs end-to-end tests against a guest's kernel, and for arm64 against its processor:

    ./dev test -p vm.plugin --guest 6.1-arm64 tests/e2e/record/test_unwinding.py

Only `bobbin record -- CMD` happens in the guest. Compiling and reporting stay on this machine,
where they are many times cheaper. A test that records in another way is skipped.
"""

import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import base, toolchains
from vm import cross
from vm.guest import KERNEL_HELP, boot

FREQUENCY_MAX = 999


def pytest_addoption(parser):
    parser.addoption("--guest", help=KERNEL_HELP, required=True)


def redirect_record_to_guest(patch, guest):
    run_on_host = base.run

    def run(*argv, status=0, env=None, **kwargs):
        argv = [str(arg) if isinstance(arg, Path) else arg for arg in argv]
        if guest.arch == "arm64" and Path(argv[0]).name == "gcc":
            argv[:1] = [cross.COMPILER, "-mbranch-protection=standard"]
        if argv[:2] != [str(base.BOBBIN), "record"]:
            return run_on_host(*argv, status=status, env=env, **kwargs)
        if "--" not in argv or set(kwargs) - {"cwd", "timeout"}:
            pytest.skip("records more than a plain command")
        if "--frequency" in argv:  # An emulated processor would do nothing but take samples.
            at = argv.index("--frequency") + 1
            argv[at] = min(int(argv[at]), FREQUENCY_MAX)
        directory = shlex.quote(str(kwargs.get("cwd", ".")))
        command = shlex.join(map(str, [guest.programs / "bobbin", *argv[1:]]))
        return guest.shell(f"cd {directory}; {command}", env, status=status)

    patch.setattr(base, "run", run)


def cross_compile_go(patch):
    build_on_host = toolchains.Go.build

    def build(self, *args, env=None):
        return build_on_host(
            self, *args, env={**(env or {}), "GOARCH": "arm64", "CC": cross.COMPILER}
        )

    patch.setattr(toolchains.Go, "build", build)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    guest = stack.enter_context(boot(config.option.guest))
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    config.option.basetemp = guest.shared / "tests"
    patch.setattr("tempfile.tempdir", str(guest.shared))
    redirect_record_to_guest(patch, guest)
    if guest.arch == "arm64":
        cross_compile_go(patch)

"""The packages, for tests that unpack or install them."""

from functools import cache
from pathlib import Path

from support.base import ROOT, require_program, run


@cache
def build_packages():
    """Returns the paths of the packages by suffix: .deb, .rpm and .gz."""
    require_program("rpmbuild")
    lines = run(ROOT / "packaging" / "build-packages", timeout=1800).stdout.splitlines()
    return {path.suffix: path for path in map(Path, lines)}


def build_deb():
    return build_packages()[".deb"]

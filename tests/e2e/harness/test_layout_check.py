"""The lint rule for include directions and directory sizes."""

import sys

import pytest

from support.base import ROOT, run


def check_layout(directory, files, status):
    """Writes `files`, {path: header or None}, and returns the checker's standard error."""
    for path, header in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(f"#include {header}\n" if header else "")
    script = ROOT / "tests" / "lint" / "check_layout.py"
    return run(sys.executable, script, *files, cwd=directory, status=status).stderr


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("recorder/files/a.c", '"common/binary/elf/elf.h"'),
        ("recorder/files/a.c", '"recorder/examiner/jobs.h"'),
        ("recorder/files/a.c", '"bpf/core/maps.h"'),
        ("recorder/files/a.c", "<gelf.h>"),
        ("recorder/examiner/a.c", '"recorder/spool/writer.h"'),
        ("uploader/cli/a.c", '"bpf/abi/records.h"'),
        ("uploader/cli/a.c", '"uploader/../recorder/recorder.h"'),
        ("uploader/cli/a.c", "<liburing.h>"),
        ("common/a.c", '"format/frame_type.h"'),
        ("bpf/core/a.h", '"format/segment.h"'),
    ],
)
def test_include_across_a_boundary_is_rejected(tmp_path, path, header):
    assert f"may not include {header}" in check_layout(tmp_path, {path: header}, status=1)


def test_directory_cycle_is_rejected(tmp_path):
    files = {"uploader/a/a.c": '"uploader/b/b.h"', "uploader/b/b.c": '"format/frame_type.h"'}
    assert check_layout(tmp_path, files, status=0) == ""
    files["uploader/b/b.c"] = '"uploader/a/a.h"'
    assert "include cycle" in check_layout(tmp_path, files, status=1)


def test_oversized_directory_is_rejected(tmp_path):
    files = dict.fromkeys(f"docs/{index}.md" for index in range(31))
    assert "docs/ has 31 files" in check_layout(tmp_path, files, status=1)

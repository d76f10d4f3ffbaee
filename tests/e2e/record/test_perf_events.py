"""`record --event`. getrusage() is the oracle."""

from pathlib import Path

import pytest

from support.base import bobbin, compile_workload
from support.recording import count_samples, has_functions_in_order, read_samples, record


def test_software_events_are_weighted_by_their_periods(tmp_path):
    program = compile_workload(tmp_path / "leak", "memory/leak.c")
    options = "--event", "Faults:7", "--event=minor-faults", "--event", "cs:1"
    output = record(tmp_path / "spool", program, "leak", frequency=19, options=options).stdout
    samples = read_samples(tmp_path / "spool", "--kind", "event")
    for name, period in ("page-faults", 7), ("minor-faults", 101):
        selected = [sample for sample in samples if sample["labels"] == {"event": name}]
        assert all(sample["count"] % period == 0 for sample in selected)
        assert count_samples(selected) == pytest.approx(int(output.split()[2]), rel=0.1, abs=period)
        heaviest = max(selected, key=lambda sample: sample["count"])
        assert has_functions_in_order(heaviest, "leak", "main") and not heaviest["truncated"]


def test_context_switches_have_kernel_and_user_frames(tmp_path):
    record(tmp_path / "spool", "sleep", "0.1", options=["--event", "context-switches:1"])
    samples = read_samples(tmp_path / "spool", "--kind", "event")
    stacks = [[frame["function"] or "" for frame in sample["frames"]] for sample in samples]
    assert any(
        "do_nanosleep" in stack and "__libc_start_main" in "".join(stack) for stack in stacks
    )


def test_hardware_event_is_recorded_or_explained(tmp_path):
    command = "sh", "-c", "for i in $(seq 100000); do :; done"
    result = record(tmp_path / "spool", *command, options=["--event=cycles:100003"], status=None)
    if result.returncode == 0:
        assert list(Path("/sys/bus/event_source/devices").glob("*/events/cpu[-_]cycles"))
        assert read_samples(tmp_path / "spool", "--kind", "event")
    else:
        assert "no hardware counter that can sample 'cycles'" in result.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["cyclez"], "is unknown; expected cycles, instructions"),
        ([":5"], "is unknown"),
        (["cs:0"], "PERIOD must be a number from 1 to"),
        (["LLC-load-misses:u"], "PERIOD must be"),
        (["cpu-clock:100"], "from 10000"),
        (["cs", "context-switches:5"], "given twice"),
        (["cs"] * 5, "at most 4 events"),
    ],
)
def test_invalid_event(values, message):
    options = [f"--event={value}" for value in values]
    assert message in bobbin("record", *options, "--", "true", status=2).stderr

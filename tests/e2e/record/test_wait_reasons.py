"""--off-cpu: the labels `wait.reason` and `wait.lock`."""

import collections
import re

import pytest

from support.base import BUILD, compile_workload, require_root
from support.recording import (
    get_function_names,
    read_samples,
    record,
    record_off_cpu,
    run_in_background,
    sum_seconds,
)

LOCK_WAITERS = {"lock_first_mutex", "lock_second_mutex", "lock_file"}
REASONS = {
    "lock_first_mutex": "futex",
    "lock_second_mutex": "futex",
    "wait_for_work": "futex",
    "read_pipe": "pipe",
    "read_socket": "network",
    "poll_pipe": "poll",
    "sleep_once": "sleep",
    "wait_for_child": "child",
    "lock_file": "file_lock",
    "touch_missing_page": "page_fault",
    "stop_self": "stopped",
}
Recording = collections.namedtuple("Recording", "spool samples mutex_addresses")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_workload(tmp_path_factory.mktemp("reasons") / "reasons", "waits/reasons.c")


@pytest.fixture(scope="module")
def disk_file(tmp_path_factory):
    """The temporary directory may be in memory."""
    path = BUILD / f"wait-reasons-{tmp_path_factory.mktemp('disk').parent.name}"
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def finished(program, disk_file):
    spool = program.parent / "finished"
    output = record(spool, program, 500, disk_file, options=["--off-cpu"]).stdout
    return Recording(spool, read_samples(spool, "--kind", "off-cpu"), output.split())


@pytest.fixture(scope="module")
def unfinished(program, disk_file):
    require_root()
    spool = program.parent / "unfinished"
    with run_in_background(program, 600_000, disk_file) as process:
        addresses = process.stdout.readline().split()
        return Recording(spool, record_off_cpu(spool, process), addresses)


@pytest.fixture(params=["finished", "unfinished"])
def recording(request):
    return request.getfixturevalue(request.param)


def select_blocked(samples, function):
    return [
        sample
        for sample in samples
        if function in get_function_names(sample) and sample["labels"]["thread.state"] == "blocked"
    ]


def get_main_label(samples, key):
    """Returns the value of `key` that has the most time."""
    seconds = collections.Counter()
    for sample in samples:
        seconds[sample["labels"].get(key)] += sample["nanoseconds"]
    return seconds.most_common(1)[0][0]


def test_each_wait_has_its_reason(recording):
    reasons = {
        function: get_main_label(select_blocked(recording.samples, function), "wait.reason")
        for function in REASONS
    }
    assert reasons == REASONS
    for labels in (sample["labels"] for sample in recording.samples):
        assert (labels["wait.reason"] == "cpu") == (labels["thread.state"] == "runnable")


def test_fsync_waits_for_the_disk(finished):
    assert get_main_label(select_blocked(finished.samples, "sync_file"), "wait.reason") == "disk"


def test_waiters_of_one_lock_share_an_identifier_that_is_no_address(recording):
    waits = {f: select_blocked(recording.samples, f) for f in LOCK_WAITERS}
    identifiers = {f: get_main_label(samples, "wait.lock") for f, samples in waits.items()}
    assert len(set(identifiers.values())) == len(LOCK_WAITERS)
    for identifier in identifiers.values():
        assert re.fullmatch("[0-9a-f]{12}", identifier)
        assert identifier not in recording.mutex_addresses
    first = identifiers["lock_first_mutex"]
    waiters = [sample for sample in recording.samples if sample["labels"].get("wait.lock") == first]
    assert len({sample["tid"] for sample in waiters}) == 2
    assert get_main_label(select_blocked(recording.samples, "read_pipe"), "wait.lock") is None


def test_identifiers_differ_between_recordings(finished, unfinished):
    """The file is the same, so its identifier would otherwise be too."""
    first, second = (
        get_main_label(select_blocked(recording.samples, "lock_file"), "wait.lock")
        for recording in (finished, unfinished)
    )
    assert first != second


def list_waiting_functions(recording, *options):
    samples = read_samples(recording.spool, "--kind", "off-cpu", *options)
    return {f for f in REASONS if sum_seconds(select_blocked(samples, f)) > 0.2}


def test_no_idle_retains_locks_and_input(finished):
    assert list_waiting_functions(finished, "--no-idle") == {
        *LOCK_WAITERS,
        "read_pipe",
        "read_socket",
        "touch_missing_page",
        "stop_self",
    }


def test_label_filter_can_exclude_reasons(finished):
    options = "--label", "wait.reason!=futex", "--label", "wait.reason!=p*"
    excluded = {"futex", "pipe", "poll", "page_fault"}
    assert list_waiting_functions(finished, *options) == {
        function for function, reason in REASONS.items() if reason not in excluded
    }

"""PID and cgroup namespaces of the recorder and its targets, and the attribution of samples."""

import shutil

import pytest

from support.base import BOBBIN, NOBODY, compile_workload, require_root, run
from support.recording import create_cgroups, get_function_names, read_samples

CONTAINER = "3f6c1d0e9b8a7f5e4d3c2b1a09f8e7d6c5b4a39281706f5e4d3c2b1a0f9e8d7c"


@pytest.fixture
def spinner(public_path):
    require_root()
    return compile_workload(public_path / "spinner", "spinner.c")


def record_all(spool, script, *options, prefix=()):
    """Records a new PID namespace while `script` runs in it. Returns the samples in spin()."""
    recorder = [BOBBIN, "record", "--spool", spool, "--all", "-F", 999, *options]
    wrapper_script = (
        f'"$@" & until ls {spool}/open/*; do sleep 0.1; done; {script}; kill $!; wait $!'
    )
    run(
        *prefix,
        "unshare",
        "-pf",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-ec",
        wrapper_script,
        "-",
        *recorder,
    )
    return [sample for sample in read_samples(spool) if "spin" in get_function_names(sample)]


def test_pids_are_those_of_the_recorders_namespace(spinner, tmp_path):
    # The inner namespaces keep the recorder's /proc, which shows the PID at each level from there.
    write_pids = (
        f"while read -r key pids; do [ $key != NSpid: ] || echo $pids >{tmp_path}/pids; done"
    )
    inner = f"{write_pids} </proc/self/status; exec {spinner} 300"
    samples = record_all(tmp_path / "spool", f"unshare -pf unshare -pf sh -c '{inner}'")
    pids = [int(word) for word in (tmp_path / "pids").read_text().split()]
    assert pids[1:] == [2, 1] and {sample["pid"] for sample in samples} == {pids[0]}


def test_a_container_outside_the_recorders_cgroup_namespace(spinner, tmp_path):
    with create_cgroups() as (top, recorder_cgroup, _):
        container_cgroup = top / f"docker-{CONTAINER}.scope"
        container_cgroup.mkdir()
        join = f"echo 0 >{recorder_cgroup}/cgroup.procs"
        enter_namespace = f'exec 9</proc/self/ns/cgroup; {join}; exec unshare -C "$@"'
        inner = f"echo 0 >{container_cgroup}/cgroup.procs; {spinner} 300"
        script = f"nsenter --cgroup=/proc/self/fd/9 sh -c '{inner}'"
        try:
            samples = record_all(
                tmp_path / "spool", script, prefix=["sh", "-c", enter_namespace, "-"]
            )
        finally:
            container_cgroup.rmdir()
    assert {(sample["container"], sample["service"]) for sample in samples} == {
        (CONTAINER, "spinner")
    }


def test_the_service_name_comes_from_the_process(spinner, tmp_path):
    """The variable is found at any offset, and similar names are ignored."""
    decoys = "A=OTEL_SERVICE_NAME=inside MY_OTEL_SERVICE_NAME=other OTEL_SERVICE_NAMES=more O="
    before = ["", *(f"{decoys} B={'x' * size}" for size in [*range(502, 514), 5000])]
    runs = [
        f"env -i {text} OTEL_SERVICE_NAME=shop{n} {spinner} 60" for n, text in enumerate(before)
    ]
    samples = record_all(tmp_path / "spool", "; ".join(runs))
    assert {sample["service"] for sample in samples} == {f"shop{n}" for n in range(len(runs))}


def test_excluded_user_is_absent_from_the_spool(spinner, public_path, tmp_path):
    private = shutil.copy(spinner, public_path / "private")
    script = f"setpriv --reuid={NOBODY} {private} 300; {spinner} 300"
    assert record_all(tmp_path / "spool", script, "--exclude-user", "nobody")
    assert "private" not in run(BOBBIN, "inspect", tmp_path / "spool", "--records").stdout

"""The image, built from the Containerfile by Podman, records another Podman container."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from vm import debian, pod

from support.base import compile_workload, require_program, require_root, run
from support.package import build_deb
from support.wait import wait_until

pytestmark = pytest.mark.slow

POD_UID = "0b9a1f5e-7c2d-4e8f-9a3b-5d6e7f8a9b0c"
POD = "shop-7d4b9c8f6d-x2k9q"
CGROUP = f"bobbin-image-test-{os.getpid()}"
# Podman's default limits can exceed the caller's, which only CAP_SYS_RESOURCE could raise.
LIMITS = "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"


def remove_cgroups():
    """Returns True if there was none left to remove."""
    root = Path("/sys/fs/cgroup")
    tops = [*root.glob(CGROUP), *root.glob(f"*/{CGROUP}")]
    for top in tops:
        for directory, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):  # conmon may still be exiting
                os.rmdir(directory)
    return not tops


@pytest.fixture
def podman(public_path):
    """Runs Podman with private storage, and without a daemon or a registry."""
    require_root()
    command = [require_program("podman"), "--cgroup-manager=cgroupfs", "--events-backend=none"]
    command += ["--runtime", require_program("runc")]  # crun refuses hybrid cgroups
    command += [f"--{name}={public_path / name}" for name in ("root", "runroot", "tmpdir")]
    yield lambda *arguments: run(*command, *arguments, timeout=1800).stdout.strip()
    # A container that shares another's namespace must be removed first.
    for container in run(*command, "ps", "--all", "--quiet", "--sort=created").stdout.split()[::-1]:
        run(*command, "rm", "--force", "--time=0", container)
    run("umount", public_path / "root" / "overlay", status=None)
    wait_until(remove_cgroups, "the cgroups to become empty", interval=0.2)


def build_image(podman, context):
    """A minimal Debian 12 replaces the base image of the FROM line."""

    def make(directory):
        arguments = "--variant=apt", "bookworm", directory / "base.tar"
        run(require_program("mmdebstrap"), *arguments, timeout=1800)

    podman("import", debian.cached("image-base", "apt", make) / "base.tar", "base")
    context.mkdir()
    shutil.copy(build_deb(), context)
    options = ["--from=localhost/base", "--pull=never", "--network=host", *LIMITS]
    podman("build", *options, "-t", "bobbin", "-f", pod.MANIFESTS / "Containerfile", context)


def test_image_records_and_names_a_podman_container(podman, public_path):
    build_image(podman, public_path / "context")
    spool, logs = public_path / "spool", public_path / "log"
    for directory in spool, logs / "containers", logs / "pods" / f"sales_{POD}_{POD_UID}":
        directory.mkdir(parents=True)
    os.chown(spool, 4317, 4318)

    def run_container(cgroup, *arguments):
        options = ["--network=none", f"--cgroup-parent=/{CGROUP}/{cgroup}", *LIMITS]
        return podman("run", *options, *arguments)

    # The recorder shares the PID namespace of this container, which stands in for the node's.
    node = run_container("node", "-d", "bobbin", "sleep", "infinity")
    spec = pod.manifest("daemonset.yaml", "DaemonSet")["spec"]["template"]["spec"]
    manifest = spec["containers"][0]
    capabilities = ",".join(manifest["securityContext"]["capabilities"]["add"])
    options = [f"--pid=container:{node}", f"--volume={spool}:/var/spool/bobbin"]
    recorder = run_container(
        "recorder",
        *["-d", "--read-only", "--cap-drop=ALL", f"--cap-add={capabilities}", *options],
        *[f"--volume={logs / name}:/var/log/{name}:ro" for name in ("pods", "containers")],
        *["bobbin", *manifest["command"], *manifest["args"], "--frequency=499"],
    )

    def is_recording():
        is_running = podman("inspect", "--format={{.State.Running}}", recorder) == "true"
        assert is_running, podman("logs", recorder)
        return any(spool.glob("spool/open/*"))

    wait_until(is_recording, "the recorder to start", interval=1)
    # The program exists only in the container's overlay file system.
    program = compile_workload(public_path / "spinner", "spinner.c")
    app = podman(
        "create",
        *["--network=none", f"--cgroup-parent=/{CGROUP}/kubepods/pod{POD_UID}", *LIMITS],
        *[options[0], "--user=1000", "bobbin", "/opt/spinner", 1500],
    )
    podman("cp", program, f"{app}:/opt/spinner")
    (logs / "containers" / f"{POD}_sales_app-{app}.log").touch()
    podman("start", "--attach", app)
    podman("kill", "--signal=TERM", recorder)
    assert podman("wait", recorder) == "0"

    report = ["bobbin", "report", "/var/spool/bobbin/spool", "--format=json", "--no-cache"]
    output = run_container("report", "--user=4318:4318", options[1], "bobbin", *report)
    samples = [json.loads(line) for line in output.splitlines()]
    samples = [s for s in samples if "spin" in [frame["function"] for frame in s["frames"]]]
    assert sum(s["count"] for s in samples) > 500
    for sample in samples:
        assert (sample["container"], sample["pod"], sample["service"]) == (app, POD_UID, "shop")
        assert sample["executable"] == "/opt/spinner"
        assert sample["resource"] == {
            "k8s.namespace.name": "sales",
            "k8s.pod.name": POD,
            "k8s.container.name": "app",
        }

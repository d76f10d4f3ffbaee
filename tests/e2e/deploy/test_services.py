"""The .deb on a Debian host with systemd, and the DaemonSet's containers on the same host."""

import json
import re
import shutil

import pytest
import yaml
from google.protobuf import json_format
from vm import debian, pod
from vm.guest import boot

from support import otlp
from support.base import compile_workload, run
from support.package import build_deb
from support.receivers import build_collector
from support.wait import wait_until

pytestmark = pytest.mark.slow

UNITS = "bobbin-record bobbin-upload"
ADDRESS = "127.0.0.1:14318"
CONTAINER = "3f6c1d0e9b8a7f5e4d3c2b1a09f8e7d6c5b4a39281706f5e4d3c2b1a0f9e8d7c"
POD = "0b9a1f5e-7c2d-4e8f-9a3b-5d6e7f8a9b0c"
SYS_ADMIN = 1 << 21


def wait_in_guest(guest, condition, description):
    try:
        return wait_until(condition, description, timeout=600, interval=1)
    except AssertionError as error:
        error.add_note(guest.run("journalctl", "-n", 60).stdout)
        raise


@pytest.fixture(scope="module")
def host():
    """A booted host with the package's dependencies, a receiver, and programs to profile."""
    depends = run("dpkg-deb", "--field", build_deb(), "Depends").stdout
    packages = sorted({*re.findall(r"(?:^|, )([^ ,]+)", depends), "crun", "libcurl4", "procps"})
    with boot("6.1", systemd_root=debian.systemd_root(packages)) as guest:
        shutil.copy(build_deb(), guest.shared / "bobbin.deb")
        for name in ("in_service", "in_container"):
            compile_workload(guest.shared / name, "spinner.c", "-static", f"-DNAME={name}")

        # The Collector's own receiver, set up as in the cluster.
        config = pod.manifest("collector.yaml", "ConfigMap")["data"]["config.yaml"]
        receiver = yaml.safe_load(config.replace("${env:LISTEN}", ADDRESS))["receivers"]["otlp"]
        argv = [build_collector(), json.dumps(receiver), guest.shared / "received", "[]"]
        guest.shell("systemctl is-system-running --wait", status=None)
        guest.run("systemd-run", "--unit=receiver", "sh", "-c", 'sleep infinity | "$@"', "-", *argv)
        guest.shell(f"""
            mkdir -p /srv/image /srv/upper /srv/root
            cp {guest.shared}/in_service /srv; cp {guest.shared}/in_container /srv/image/app
            mount -t tmpfs upper /srv/upper; mkdir /srv/upper/files /srv/upper/work
            cd /srv/upper
            mount -t overlay -o lowerdir=/srv/image,upperdir=files,workdir=work image /srv/root
        """)
        yield guest


@pytest.fixture
def installed(host):
    host.shell(f"dpkg -i {host.shared}/bobbin.deb")
    host.previous_request_count = len(read_requests(host))
    yield host
    host.shell("dpkg --purge bobbin; test ! -e /var/spool/bobbin; ! pgrep -x 'bobbin.*'")


def read_requests(guest):
    path = guest.shared / "received"
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def read_received_samples(guest):
    parsed = (
        json_format.Parse(line, otlp.Request())
        for line in read_requests(guest)[guest.previous_request_count :]
    )
    return [sample for request in parsed for sample in otlp.decode_samples(request)]


def profile_programs(guest):
    """Runs a service of another user and a container, and returns the container's resource."""
    container = {
        "command": ["/app", "2000"],
        "env": [{"name": "OTEL_SERVICE_NAME", "value": "checkout"}],
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
    }
    cgroup = f"/kubepods/besteffort/pod{POD}/{CONTAINER}"
    shutil.rmtree(guest.shared / "app", ignore_errors=True)
    bundle = pod.write_bundle(guest.shared / "app", "/srv/root", cgroup, container)
    guest.shell(f"""
        systemd-run --wait --unit=shop --uid=www-data -p PrivateTmp=yes /srv/in_service 2000
        crun run --bundle {bundle} app
    """)

    def get_resources():
        complete_samples = [
            s for s in read_received_samples(guest) if s.names[1:3] == ["caller", "main"]
        ]
        by_function = {sample.names[0]: sample.resource for sample in complete_samples}
        return {"in_service", "in_container"} <= set(by_function) and by_function

    resources = wait_in_guest(guest, get_resources, "samples of both programs")
    assert resources["in_service"]["service.name"] == "shop"
    assert "container.id" not in resources["in_service"]
    keys = ("service.name", "container.id", "k8s.pod.uid")
    assert [resources["in_container"][key] for key in keys] == ["checkout", CONTAINER, POD]
    return resources["in_container"]


def get_credentials(guest, name):
    """Returns the user and the capabilities of the oldest process called `name`."""
    status = guest.shell(f"cat /proc/$(pgrep -xo {name})/status").stdout
    user = guest.shell(f"ps -o user:32= $(pgrep -xo {name})").stdout.strip()
    return user, int(re.search(r"CapPrm:\s+(\w+)", status)[1], 16)


def assert_credentials(guest, recorder, uploader):
    user, capabilities = get_credentials(guest, "bobbin-record")
    assert user == recorder and 0 < capabilities.bit_count() <= 6 and not capabilities & SYS_ADMIN
    assert get_credentials(guest, "bobbin-examine") == (recorder, 0)
    assert get_credentials(guest, "bobbin") == (uploader, 0)


def test_install_set_an_endpoint_and_get_profiles(installed):
    guest = installed
    assert guest.shell(f"systemctl is-active {UNITS}").stdout.split() == ["active"] * 2
    assert guest.shell(f"systemctl is-enabled {UNITS}").stdout.split() == ["enabled"] * 2
    assert_credentials(guest, "bobbin-recorder", "bobbin-uploader")
    guest.shell(f"""
        systemd-analyze security --threshold=25 bobbin-record
        systemd-analyze security --threshold=15 bobbin-upload
        echo OTEL_EXPORTER_OTLP_ENDPOINT=http://{ADDRESS} >>/etc/default/bobbin
        systemctl restart bobbin-upload
    """)
    profile_programs(guest)
    results = guest.shell("bobbin doctor --spool /var/spool/bobbin").stdout
    assert {line.split()[0] for line in results.splitlines()} == {"ok"}

    as_uploader = "setpriv --reuid=bobbin-uploader --regid=bobbin-spool --clear-groups"
    guest.shell(f"{as_uploader} touch /var/spool/bobbin/objects/planted", status=1)
    public = "find /var/spool/bobbin /etc/default/bobbin -perm /o=rwx ! -name uploader.prom"
    assert guest.shell(public).stdout == ""

    # Each service is restarted under load, the second time by an upgrade.
    guest.shell(f"""
        systemd-run --unit=load /srv/in_service 600000
        for unit in {UNITS}; do sleep 3; systemctl restart $unit; done
        dpkg -i {guest.shared}/bobbin.deb
        sleep 3; systemctl stop load bobbin-record
    """)
    wait_in_guest(
        guest, lambda: not guest.shell("ls /var/spool/bobbin/ready").stdout, "an empty queue"
    )
    log = guest.shell("journalctl --sync; journalctl -o cat -u 'bobbin-*'").stdout
    runs = re.findall(r"recorded (\d+) samples .* (\d+) lost", log)
    assert len(runs) == 3 and {lost for _, lost in runs} == {"0"}, log
    assert sum(sample.count for sample in read_received_samples(guest)) == sum(
        int(n) for n, _ in runs
    )
    assert not re.search("error:|Failed (to start|with result)|Watchdog", log), log


def test_the_daemonsets_containers(installed):
    guest = installed
    spec = pod.manifest("daemonset.yaml", "DaemonSet")["spec"]["template"]["spec"]
    guest.shell(f"""
        systemctl stop {UNITS}
        mkdir -p /run/image /var/spool/bobbin-pod /var/log/pods /var/log/containers
        mount --bind / /run/image
    """)

    def start(container):
        name, env = container["name"], {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{ADDRESS}"}
        bundle = pod.write_bundle(
            guest.shared / name, "/run/image", f"/pod/{name}", container, spec, env
        )
        return guest.start(f"crun run --bundle {bundle} {name}")

    for container in spec["initContainers"]:
        start(container).wait()
    jobs = {container["name"]: start(container) for container in spec["containers"][::-1]}
    started = "ls /var/spool/bobbin-pod/spool/open/*"
    wait_in_guest(
        guest,
        lambda: jobs["recorder"].done() or not guest.shell(started, status=None).returncode,
        "the recorder to start",
    )
    assert not any(job.done() for job in jobs.values()), [job.describe() for job in jobs.values()]

    assert_credentials(guest, "4317", "4318")
    resource = profile_programs(guest)
    assert resource["host.name"] == resource["k8s.node.name"] == pod.NODE
    assert resource["host.id"] == guest.run("cat", "/etc/machine-id").stdout.strip()
    for name, job in jobs.items():
        guest.run("crun", "kill", name, "TERM")
        assert "error" not in job.wait().stderr

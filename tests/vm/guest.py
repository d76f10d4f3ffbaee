"""QEMU guests, for tests that must not or cannot run on the host.

A guest mounts the host's root read-only under a writable overlay, so it needs no image. Its only
network is loopback. `shared` is the one directory that both sides can write.
"""

import ctypes
import lzma
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.base import BUILD, ROOT, TOOLS, require_program, require_root, run, skip_or_fail
from support.wait import wait_until
from vm import cross, debian

HERE = Path(__file__).parent
VIRTIOFSD = "/usr/lib/qemu/virtiofsd"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
KERNELS = {
    "6.1": ("linux-image-cloud-amd64", "amd64"),
    "6.12": ("linux-image-6.12-cloud-amd64", "amd64"),
    "6.1-arm64": ("linux-image-cloud-arm64", "arm64"),
}
KERNEL_HELP = f"{', '.join(KERNELS)}, or the path of a kernel image"
ARM64_IMAGE_MAGIC = b"ARM\x64"
# The cheapest processors to emulate that have what we need: on arm64, pointer authentication; on
# x86-64, a source of entropy, without which RHEL 9.6 can oops in try_to_generate_entropy().
MACHINES = {
    "amd64": ("qemu-system-x86_64", "pc", "Nehalem,+rdrand", "ttyS0"),
    "arm64": ("qemu-system-aarch64", "virt", "max,pauth-impdef=on,sve=off,sme=off", "ttyAMA0"),
}


def set_parent_death_signal():
    PR_SET_PDEATHSIG = 1
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass
class Job:
    """A command that runs in a guest."""

    guest: "Guest"
    directory: Path

    def read(self, name):
        path = self.directory / name
        return path.read_text(errors="backslashreplace") if path.exists() else ""

    def done(self):
        assert self.guest.qemu.poll() is None, f"the guest has stopped:\n{self.guest.console()}"
        return self.read("status").endswith("\n")

    def wait(self, status=0, timeout=600):
        try:
            wait_until(self.done, "a job in the guest", timeout, interval=0.05)
        except AssertionError as error:
            error.add_note(self.describe())
            raise
        code = int(self.read("status"))
        assert status in (None, code), f"exited with {code}, expected {status}:\n{self.describe()}"
        return subprocess.CompletedProcess([], code, self.read("stdout"), self.read("stderr"))

    def describe(self):
        parts = [self.read(name) for name in ("script", "stdout", "stderr")]
        return "\n".join(part[-6000:] for part in [*parts, self.guest.console()[-2000:]])


def find_kernel_image(kernel):
    """`kernel` is one of KERNELS, or the path of an image."""
    if kernel in KERNELS:
        return next(debian.kernel(*KERNELS[kernel]).glob("boot/vmlinuz-*"))
    if not Path(kernel).is_file():
        raise ValueError(f"'{kernel}' is neither a kernel image nor one of {', '.join(KERNELS)}")
    return Path(kernel).absolute()


def detect_architecture(image):
    with open(image, "rb") as file:
        return "arm64" if file.read(60)[56:] == ARM64_IMAGE_MAGIC else "amd64"


class Guest:
    def __init__(self, kernel, directory):
        self.image = find_kernel_image(kernel)
        self.arch = detect_architecture(self.image)
        self.directory = directory
        self.shared = directory / "shared"
        self.shared.mkdir()
        self.qemu = self.port = None

    @property
    def programs(self):
        """The build directory of this checkout for the guest's architecture."""
        return cross.build() if self.arch == "arm64" else BUILD

    def console(self):
        return (self.directory / "console").read_text(errors="replace")

    def start(self, script, env=None):
        """Starts a shell script as root, in the checkout. It stops at the first failure."""
        job = Job(self, Path(tempfile.mkdtemp(prefix="job-", dir=self.shared)))
        env = {"PATH": PATH, "HOME": "/root", "TMPDIR": "/run/tmp", **(env or {})}
        exports = shlex.join(f"{key}={value}" for key, value in env.items())
        lines = ["set -e", f"export {exports}", f"cd {shlex.quote(str(ROOT))}", script, ""]
        (job.directory / "script").write_text("\n".join(lines))
        self.port.sendall(f"{job.directory}\n".encode())
        return job

    def shell(self, script, env=None, **kwargs):
        return self.start(script, env).wait(**kwargs)

    def run(self, *argv, **kwargs):
        return self.shell(shlex.join(map(str, argv)), **kwargs)

    def modules(self, *names):
        """Returns the files to load for the modules `names`, in dependency order.

        Only an image at ROOT/boot/vmlinuz-RELEASE has modules, in ROOT/lib/modules/RELEASE.
        """
        root, release = self.image.parent.parent, self.image.name.removeprefix("vmlinuz-")
        if not (root / "lib/modules" / release).is_dir():
            return []
        options = ["-C", os.devnull, "-d", root, "-S", release, "--show-depends"]
        lines = run(require_program("modprobe"), *options, "-a", *names).stdout.splitlines()
        return list(dict.fromkeys(Path(x.split()[1]) for x in lines if x.startswith("insmod")))

    def copy_modules(self, directory, *names):
        directory.mkdir()
        for i, path in enumerate(self.modules(*names)):
            data = path.read_bytes()
            (directory / f"{i:02}.ko").write_bytes(
                lzma.decompress(data) if path.suffix == ".xz" else data
            )

    def load_modules(self, *names):
        directory = Path(tempfile.mkdtemp(dir=self.shared)) / "modules"
        self.copy_modules(directory, *names)
        self.shell(f'for module in {directory}/*; do /run/busybox insmod "$module"; done')

    def write_initramfs(self, root, systemd):
        tree = self.directory / "initramfs"
        (tree / "bin").mkdir(parents=True)
        busybox = root / "bin/busybox" if self.arch == "arm64" else require_program("busybox")
        shutil.copy(busybox, tree / "bin")
        shutil.copy(HERE / "init", tree)
        shutil.copy(HERE / "agent", tree)
        self.copy_modules(tree / "modules", "virtio_pci", "virtiofs", "virtio_console", "overlay")
        settings = {"ROOT": root, "SHARED": self.shared, "SYSTEMD": "yes" if systemd else ""}
        (tree / "settings").write_text(
            "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in settings.items())
        )
        (tree / "visible").write_text("" if root == Path("/") else f"{ROOT}\n{TOOLS}\n")
        run("sh", "-c", "find . | cpio -o -H newc >../initramfs.cpio", cwd=tree)
        return self.directory / "initramfs.cpio"

    def spawn(self, stack, *argv, **kwargs):
        with open(self.directory / "console", "ab") as log:
            process = subprocess.Popen(
                [str(arg) for arg in argv],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=set_parent_death_signal,
                **kwargs,
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    def listen(self, stack, name):
        """Returns a listening socket, and the options that make QEMU connect to it."""
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        path = self.directory / f"{name}.socket"
        listener.bind(str(path))
        listener.listen()
        return listener, ["-chardev", f"socket,id={name},path={path}"]

    def export(self, stack, tag, source, cache, prepare=":"):
        """Serves `source`, from a mount namespace in which `prepare` has run."""
        listener, options = self.listen(stack, tag)
        fd = listener.fileno()
        settings = f"source={source},cache={cache},sandbox=chroot,log_level=err"
        serve = [VIRTIOFSD, f"--fd={fd}", "-o", settings]
        self.spawn(
            stack, "unshare", "-m", "sh", "-ec", f'{prepare}; exec "$@"', "-", *serve, pass_fds=[fd]
        )
        return [*options, "-device", f"vhost-user-fs-pci,chardev={tag},tag={tag}"]

    def boot(self, stack, root, systemd, cpus):
        qemu, machine, cpu, console = MACHINES[self.arch]
        # The guest's clock advances by instruction count, so host load does not affect it.
        clock = ["-icount", "shift=2"] if cpus == 1 else []
        read_only = 'findmnt -lno TARGET | xargs -d "\\n" -n 1 mount -o remount,bind,ro || :'
        listener, port_options = self.listen(stack, "port")
        self.qemu = self.spawn(
            stack,
            require_program(qemu),
            *["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"],
            *["-machine", f"{machine},memory-backend=ram", "-accel", "tcg", *clock, "-cpu", cpu],
            *["-smp", cpus, "-m", "3G", "-object", "memory-backend-memfd,id=ram,size=3G,share=on"],
            *self.export(stack, "host", "/", "always", read_only),
            *self.export(stack, "shared", self.shared, "none"),
            *[*port_options, "-device", "virtio-serial-pci"],
            *["-device", "virtserialport,chardev=port"],
            *["-kernel", self.image],
            *["-initrd", self.write_initramfs(root, systemd)],
            "-append",
            f"console={console} quiet panic=-1 mitigations=off cryptomgr.notests "
            "random.trust_cpu=on "
            "init_on_alloc=0 no_timer_check tsc=reliable systemd.mask=getty.target",
        )
        listener.settimeout(60)
        self.port = stack.enter_context(listener.accept()[0])
        self.shell(":")


@contextmanager
def boot(kernel, cpus=1, systemd_root=None):
    """A running guest with one of KERNELS, or with the kernel image at a path."""
    require_root()
    if not os.path.exists(VIRTIOFSD):
        skip_or_fail("needs QEMU's virtiofsd")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bobbin-guest-")))
        directory.chmod(0o755)
        guest = Guest(kernel, directory)
        root = systemd_root or (debian.arm64_root() if guest.arch == "arm64" else Path("/"))
        guest.boot(stack, root, bool(systemd_root), cpus)
        yield guest

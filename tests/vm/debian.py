"""Debian's kernels and root file systems for guests, unpacked once under TOOLS."""

import fcntl
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.base import ROOT, TOOLS, require_program, run, skip_or_fail

STORE = TOOLS / "guests"


@contextmanager
def locked(name):
    STORE.mkdir(parents=True, exist_ok=True)
    with open(STORE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, recipe, make):
    """STORE/name, which make(directory) repopulates whenever `recipe` changes."""
    directory, stamp = STORE / name, STORE / f"{name}.recipe"
    with locked(name):
        if not stamp.exists() or stamp.read_text() != repr(recipe):
            stamp.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            make(directory)
            stamp.write_text(repr(recipe))
    return directory


def _mirror():
    query = ["--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirrors = run(require_program("apt-get"), "indextargets", *query).stdout.split()
    return mirrors[0] if mirrors else skip_or_fail("needs Debian's package lists")


@contextmanager
def private_apt(arch, suite=None):
    """Runs apt's programs for any architecture and suite, isolated from the host's apt state."""
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        (state / "lists" / "partial").mkdir(parents=True)
        (state / "archives" / "partial").mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "APT::Architecture": arch,
            "APT::Architectures": arch,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",
            "Dir::Cache": state,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::State": state,
            "Dir::State::status": state / "status",
        }
        if suite:
            (state / "sources.list").write_text(f"deb [target=Packages] {_mirror()} {suite} main\n")
            settings["Dir::Etc::SourceList"] = state / "sources.list"
            settings["Dir::Etc::SourceParts"] = "-"
        options = [f"-o{key}={value}" for key, value in settings.items()]

        def apt(program, *argv, **kwargs):
            return run(program, *options, *argv, cwd=state / "archives", timeout=1800, **kwargs)

        apt("apt-get", "update", status=None)  # Other sources than Debian's may lack `arch`.
        yield apt, state / "archives"


def kernel(metapackage, arch):
    """Returns the unpacked kernel that `metapackage` currently depends on."""

    def make(directory):
        with private_apt(arch) as (apt, archives):
            depends = apt("apt-cache", "depends", metapackage).stdout
            apt("apt-get", "download", re.search(r"Depends: (linux-image-\S+)", depends)[1])
            run("dpkg", "-x", next(archives.glob("*.deb")), directory)
        run(require_program("depmod"), "-b", directory, next(directory.glob("lib/modules/*")).name)

    return cached(f"{metapackage}-{arch}", metapackage, make)


def unpack(archives, directory):
    for package in archives.glob("*.deb"):
        script = 'dpkg --fsys-tarfile "$0" | tar -x --keep-directory-symlink'
        run("sh", "-c", script, package, cwd=directory)


def make_root(directory, arch, packages, suite=None):
    """Unpacks the packages and all that they depend on. No package's scripts are run."""
    for name in ("bin", "lib", "sbin"):
        (directory / "usr" / name).mkdir(parents=True)
        (directory / name).symlink_to(f"usr/{name}")
    with private_apt(arch, suite) as (apt, archives):
        apt("apt-get", "install", "--download-only", "-y", *packages)
        unpack(archives, directory)
    # A linker or a loader would follow an absolute link out of this root.
    for link in (directory / "usr" / "lib").rglob("*.so*"):
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            up = "../" * len(link.parent.relative_to(directory).parts)
            link.symlink_to(up + str(target).lstrip("/"))


def arm64_root():
    """Returns a sysroot with the libraries to link and run Bobbin on arm64."""
    listed = re.sub("#.*", "", (ROOT / "packaging/dependencies/build.txt").read_text()).split()
    packages = [name for name in listed if name.endswith("-dev")]
    packages += ["busybox-static", "coreutils", "dash", "libc6-dev", "libstdc++6", "util-linux"]
    return cached("root-arm64", packages, lambda directory: make_root(directory, "arm64", packages))


def systemd_root(packages):
    """A new, small Debian system that boots with systemd."""
    packages = ["systemd", "systemd-sysv", "dbus", *packages]

    def make(directory):
        include = f"--include={','.join(packages)}"
        run(
            require_program("mmdebstrap"),
            "--variant=apt",
            include,
            "bookworm",
            directory,
            timeout=1800,
        )

    return cached("root-systemd", packages, make)

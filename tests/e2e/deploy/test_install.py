"""Bobbin outside its checkout: from a clone, from the packages, and without the recorder."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support.base import ROOT, bobbin, compile_workload, require_program, require_root, run
from support.package import build_deb, build_packages
from support.recording import get_fraction, get_function_names, read_samples
from support.segments import START_NS, File, Frame, Sample, Segment, write_spool

RECORDER_ONLY = ("clang", "bpftool", "libbpf", "liburing", "libseccomp", "libcap")


def install(source, prefix, *options, env=None):
    build = prefix.parent / "build"
    run(
        "meson",
        "setup",
        build,
        source,
        f"--prefix={prefix}",
        "-Dbuildtype=plain",
        *options,
        env=env,
    )
    run("meson", "install", "-C", build, timeout=1800, env=env)
    return build


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    """A prefix installed from a fresh clone, which has since been deleted."""
    directory = tmp_path_factory.mktemp("cloned")
    (directory / "config").write_text("[safe]\ndirectory = *\n")
    run(
        *["git", "clone", "-q", ROOT.as_uri(), directory / "source"],
        env={"GIT_CONFIG_GLOBAL": directory / "config"},
    )
    shutil.rmtree(install(directory / "source", directory / "any prefix"))
    shutil.rmtree(directory / "source")
    return directory / "any prefix"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unpacked")
    run("dpkg", "-x", build_deb(), directory)
    return directory / "usr"


@pytest.mark.parametrize("origin", ["cloned", "unpacked"])
def test_installed_programs_record_and_report(origin, request, tmp_path):
    require_root()
    (tmp_path / "bobbin").symlink_to(request.getfixturevalue(origin) / "bin" / "bobbin")
    compile_workload(tmp_path / "spinner", "spinner.c")
    run("./bobbin", "record", "--spool", "spool", "--", "./spinner", "500", cwd=tmp_path)
    assert (
        "main;caller;spin"
        in run("./bobbin", "report", "spool", "--format=folded", cwd=tmp_path).stdout
    )
    assert (
        get_fraction(
            read_samples(tmp_path / "spool"), lambda s: get_function_names(s)[-1:] == ["_start"]
        )
        > 0.8
    )


def test_every_command_and_option_has_its_manual_page(unpacked):
    commands = re.findall(r"^  (\w+)  ", bobbin("--help").stdout, re.MULTILINE)
    assert len(commands) >= 7
    for command in ["", *commands]:
        page = unpacked / "share/man/man1" / f"bobbin{command and '-'}{command}.1.gz"
        rendered = run(require_program("man"), "--warnings", "-l", page, env={"MANWIDTH": 200})
        assert rendered.stderr == ""
        help_text = bobbin(*command.split(), "--help").stdout
        expected = re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text, re.MULTILINE) or commands
        assert [word for word in expected if word not in rendered.stdout] == []


@pytest.mark.parametrize(
    ("typed", "expected_words"),
    [
        ("re", ["record", "report"]),
        ("record --fr", ["--frequency"]),
        ("record --symbols n", ["names"]),
        ("report --format fo", ["folded"]),
        ("report spo", []),  # falls back to the shell's file name completion
    ],
)
def test_bash_completion(unpacked, typed, expected_words):
    script = """. "$0"; COMP_WORDS=(bobbin "$@"); COMP_CWORD=$#
        _bobbin bobbin "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    completion = unpacked / "share/bash-completion/completions/bobbin"
    assert run("bash", "-c", script, completion, *typed.split()).stdout.split() == expected_words


@pytest.mark.parametrize(("unit", "limit"), [("record", 25), ("upload", 15)])
def test_units_are_hardened(unpacked, unit, limit):
    path = unpacked / f"lib/systemd/system/bobbin-{unit}.service"
    run(
        require_program("systemd-analyze"),
        "security",
        "--offline=true",
        f"--threshold={limit}",
        path,
    )


def test_units_point_into_the_prefix(cloned):
    for unit in ("record", "upload"):
        path = cloned / f"lib/systemd/system/bobbin-{unit}.service"
        assert run(require_program("systemd-analyze"), "verify", "--man=no", path).stderr == ""
    assert (cloned / "etc/default/bobbin").stat().st_mode & 0o777 == 0o600


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The archive's one top directory."""
    directory = tmp_path_factory.mktemp("archive")
    run("tar", "-xf", build_packages()[".gz"], cwd=directory)
    (top,) = directory.iterdir()
    return top


def test_archive_records_packs_and_reports_with_only_glibc(archive, tmp_path):
    require_root()
    root = tmp_path / "root"
    shutil.copytree(archive, root / "any directory")
    (root / "any directory").chmod(0o700)
    shell = require_program("dash")
    glibc = re.findall(r"/\S+", run("ldd", shell).stdout)
    for path in [shell, *glibc, Path(glibc[0]).with_name("libm.so.6")]:
        (root / f".{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / f".{path}")
    compile_workload(root / "spinner", "spinner.c")
    script = """PATH="/any directory/bin"
        bobbin record -F 999 -- /spinner 500 && bobbin pack bobbin.spool -o site.pack &&
        bobbin report site.pack -f folded && ! bobbin upload site.pack"""
    enter = """for name in dev proc sys; do mkdir $name && mount --rbind /$name $name; done
        mkdir tmp && exec chroot . "$@" """
    result = run("unshare", "-mn", "sh", "-ec", enter, "-", shell, "-c", script, cwd=root)
    assert "main;caller;spin" in result.stdout and "libcurl" in result.stderr


def test_archive_needs_only_glibc_2_34_and_has_the_notices(archive):
    binaries = [*archive.glob("bin/*"), *archive.glob("lib/bobbin/*")]
    versions = re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-T", *binaries).stdout)
    assert max(map(int, versions)) <= 34
    licenses = archive / "share/doc/bobbin/licenses"
    assert {"elfutils", "libisal", "libseccomp", "nettle", "zydis"} <= set(os.listdir(licenses))
    assert {"LGPL-2.1", "LGPL-3"} <= set(os.listdir(licenses / "common-licenses"))


def run_on_overlay(directory, script, *arguments):
    """Runs `script` in a copy-on-write view of this system, in which systemd is not running."""
    require_root()
    enter = """mount -t tmpfs layer "$0" && cd "$0" && mkdir upper work root
        mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
        for name in dev proc; do mount --rbind /$name root/$name; done
        mount -t tmpfs run root/run
        mkdir root/run/input && cp -a "$2" root/run/input
        exec chroot root sh -exc "cd /run/input; $1" """
    return run("unshare", "-m", "sh", "-ec", enter, directory, script, *arguments).stdout


CHECK_SERVICES = """
    for unit in bobbin-record.service bobbin-upload.service; do
        systemctl --quiet is-enabled $unit
        test -z "$(systemd-analyze verify --man=no $unit 2>&1)"
    done
    stat -c '%U %G %a' /var/spool/bobbin /etc/default/bobbin
    echo SETTING=kept >/etc/default/bobbin
"""
CHECK_REMOVAL = """
    cat /etc/default/bobbin
    find /usr/bin /usr/lib/systemd /usr/local/bin /usr/local/lib/systemd /etc/systemd \\
        -name 'bobbin*' 2>/dev/null || :
"""
EXPECTED_OUTPUT = "bobbin-recorder bobbin-spool 750\nroot root 600\nSETTING=kept\n"


def test_archive_installs_upgrades_and_removes_the_services(archive, tmp_path):
    command = "./bobbin-*/install-services >&2"
    script = f"{command}; {CHECK_SERVICES} {command}; {command} --remove; {CHECK_REMOVAL}"
    assert run_on_overlay(tmp_path, script, archive) == EXPECTED_OUTPUT


def test_rpm_installs_upgrades_and_is_erased(tmp_path):
    command = "rpm --dbpath /run/rpm --nodeps >&2"  # Debian's packages are not in rpm's database.
    script = f"""{command} -i *.rpm; {CHECK_SERVICES} {command} -U --force *.rpm
        bobbin --version >&2; {command} -e bobbin; {CHECK_REMOVAL}"""
    script = script.replace("cat /etc/default/bobbin", "cat /etc/default/bobbin.rpmsave")
    assert run_on_overlay(tmp_path, script, build_packages()[".rpm"]) == EXPECTED_OUTPUT


@pytest.mark.parametrize(
    ("distribution", "options", "installs"),
    [("debian", [], True), ("debian", ["--no-install"], False), ("almalinux", [], False)],
)
def test_dev_build_lists_packages_before_it_installs_them(
    tmp_path, distribution, options, installs
):
    require_root()
    shutil.copy(ROOT / "dev", tmp_path)
    (tmp_path / "packaging/dependencies").mkdir(parents=True)
    (tmp_path / "packaging/dependencies/build.txt").write_text("dash libabsent-dev\n")
    (tmp_path / "os-release").write_text(f"ID={distribution}\n")
    for name in "apt-get", "meson":
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} was run >&2; exit 9\n")
        (tmp_path / name).chmod(0o755)
    script = 'mount --bind os-release /etc/os-release; PATH=$PWD:$PATH ./dev build "$@"'
    result = run("unshare", "-m", "sh", "-ec", script, "-", *options, cwd=tmp_path, status=None)
    message, following = result.stderr.splitlines()
    assert message.endswith(": libabsent-dev")
    assert following == ("apt-get was run" if installs else "meson was run")


def hide_recorder_tools(directory):
    """Returns an environment whose PATH and pkg-config lack the recorder's dependencies."""
    search = run("pkg-config", "--variable", "pc_path", "pkg-config").stdout.strip()
    for variable, sources in {"PATH": "/usr/bin", "PKG_CONFIG_LIBDIR": search}.items():
        (directory / variable).mkdir()
        entries = {p.name: p for source in sources.split(":") for p in Path(source).glob("*")}
        for name, path in entries.items():
            if not name.startswith(RECORDER_ONLY):
                (directory / variable / name).symlink_to(path)
    return {variable: directory / variable for variable in ("PATH", "PKG_CONFIG_LIBDIR")}


def test_spools_can_be_read_without_the_recorder(tmp_path):
    prefix, env = tmp_path / "prefix", hide_recorder_tools(tmp_path)
    build = install(ROOT, prefix, "-Drecorder=disabled", "--libdir=lib", env=env)
    assert os.listdir(prefix / "bin") == ["bobbin"]
    headers = run("ninja", "-C", build, "-t", "deps").stdout
    assert "stdio.h" in headers
    assert not re.search(r"include/(bpf/|liburing|linux/(bpf|io_uring)|seccomp)", headers)

    stack = (Frame(File("/srv/shop"), 0x1234, "go"),)
    write_spool(tmp_path / "spool", [Segment(1, [Sample(START_NS, stack)] * 3)])
    assert "shop+0x1234" in run(prefix / "bin/bobbin", "report", tmp_path / "spool").stdout

    symbols = run("nm", "-gj", "--defined-only", prefix / "lib/libbobbin-format.a").stdout.split()
    documented = "".join((ROOT / f"format/{name}.h").read_text() for name in ("segment", "spool"))
    assert [name for name in symbols if f"{name}(" not in documented] == ["buffer_deinit"]

    manual = (ROOT / "docs/library.md").read_text()
    (tmp_path / "leaves.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    command = re.search(r"^cc leaves.c .*", manual, re.MULTILINE)[0]
    env["PKG_CONFIG_PATH"] = prefix / "lib/pkgconfig"
    run("sh", "-c", f"{command} -std=c11 -Wall -Wextra -Werror", cwd=tmp_path, env=env)
    assert run(tmp_path / "leaves", tmp_path / "spool").stdout == "41 go /srv/shop+0x1234\n" * 3

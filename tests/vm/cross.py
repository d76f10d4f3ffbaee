"""Building for arm64 on this machine, which is far cheaper than building in a guest."""

from functools import cache

from support.base import BUILD, ROOT, require_program, run
from vm import debian

COMPILER = "aarch64-linux-gnu-gcc"


def write_cross_file():
    """Writes Meson's cross file for arm64, and returns its path. ./dev package uses it too."""
    root, directory = debian.arm64_root(), BUILD / "arm64"
    libraries = root / "usr/lib/aarch64-linux-gnu"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "cross.ini").write_text(f"""
[binaries]
c = '{require_program(COMPILER)}'
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
pkgconfig = 'pkg-config'
[built-in options]
c_args = ['--sysroot={root}']
c_link_args = ['--sysroot={root}', '-L{libraries}', '-Wl,-rpath-link,{libraries}']
[properties]
sys_root = '{root}'
pkg_config_libdir = '{libraries}/pkgconfig'
[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
""")
    return directory / "cross.ini"


@cache
def build():
    """Cross-compiles this checkout for arm64, and returns the build directory."""
    cross_file = write_cross_file()
    directory = cross_file.parent
    is_configured = (directory / "build.ninja").exists()
    setup_options = ["--reconfigure"] if is_configured else ["--cross-file", cross_file]
    run("meson", "setup", directory, "-Dwerror=true", "-Ddebug=false", *setup_options, cwd=ROOT)
    run("sh", "-c", 'ninja -C "$0" --quiet >&2', directory, timeout=1800)
    return directory

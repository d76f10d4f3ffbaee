"""Runs and records the programs of another Debian root in a guest, at their installed paths."""

import shlex
import shutil
import tempfile
from pathlib import Path

from support.base import ROOT, TOOLS
from support.runtimes.adapter import Recording, format_preload_options

LOCALE = Path("/usr/lib/locale/C.utf8")


class Chroot:
    """A writable overlay on `root`, in which the checkout, TOOLS and `guest.shared` are visible."""

    def __init__(self, guest, root):
        self.guest, self.root = guest, root
        self.directory = Path(tempfile.mkdtemp(dir=guest.shared))
        self.mount_point = top = Path("/run") / self.directory.name
        shutil.copytree(LOCALE, self.directory / LOCALE.name)
        visible = shlex.join(map(str, ["/dev", "/proc", guest.shared, ROOT, TOOLS]))
        guest.shell(f"""
mkdir {top} {top}.upper {top}.work
/run/busybox mount -t overlay -o lowerdir={root},upperdir={top}.upper,workdir={top}.work root {top}
mkdir -p {top}/tmp
for path in {visible}; do
    mkdir -p "{top}$path"
    /run/busybox mount -o bind "$path" "{top}$path"
done
""")

    def find_file(self, pattern):
        """Returns the path inside the chroot of the only file that matches `pattern`."""
        [path] = self.root.glob(pattern)
        return "/" / path.relative_to(self.root)

    def record(self, commands, frequency, preload, env=None):
        """Runs the values of `commands` in sequence under one recorder, whose start is expensive.
        Returns a Recording of each command's process, under the same key."""
        spool, lines = self.directory / "spool", []
        for name, command in commands.items():
            output = self.directory / name
            argv = shlex.join(map(str, ["chroot", self.mount_point, *command]))
            lines.append(f"{argv} >{output} & echo $! >{output}.pid; wait $!")
        preload = [*preload, self.find_file("usr/lib/*/libc.so.6")]
        options = ["--spool", spool, "--frequency", frequency, "--symbols", "names"]
        options += format_preload_options(f"{self.mount_point}{path}" for path in preload)
        result = self.guest.run(
            *[self.guest.programs / "bobbin", "record", *options],
            *["--", "sh", "-ec", "\n".join(lines)],
            env={"LOCPATH": self.directory, "LC_ALL": "C.UTF-8", **(env or {})},
            timeout=3000,
        )
        samples, recordings = Recording(spool, "", "").samples, {}
        for name in commands:
            pid = int((self.directory / f"{name}.pid").read_text())
            recordings[name] = Recording(spool, (self.directory / name).read_text(), result.stderr)
            recordings[name].samples = [sample for sample in samples if sample["pid"] == pid]
        return recordings

"""Runs a command as root in a new guest, from the top of this checkout."""

import argparse
import os
import shlex
import shutil
import sys
import time

from support.base import TOOLS
from vm.guest import KERNEL_HELP, boot


def stream_output(job):
    shown = {"stdout": 0, "stderr": 0}
    while True:
        done = job.done()
        for name, size in shown.items():
            text = job.read(name)
            print(text[size:], end="", file=getattr(sys, name), flush=True)
            shown[name] = len(text)
        if done:
            return job.wait(status=None).returncode
        time.sleep(0.2)


def main():
    parser = argparse.ArgumentParser(prog="tests/vm/run", description=__doc__)
    parser.add_argument("--cpus", type=int, default=1)
    parser.add_argument("--out", metavar="DIR", help="copy here what the command leaves in $OUT")
    parser.add_argument("kernel", help=KERNEL_HELP)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    with boot(options.kernel, cpus=options.cpus) as guest:
        out = guest.shared / "out"
        out.mkdir()
        env = {
            "BOBBIN_TOOLS": TOOLS,
            "OUT": out,
            "PATH": f"{guest.programs}:{TOOLS}/venv/bin:{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        status = stream_output(guest.start(shlex.join(options.command), env))
        if options.out:
            shutil.copytree(out, options.out, dirs_exist_ok=True)
        return status


sys.exit(main())

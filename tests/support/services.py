"""The recorder and the uploader as they run on a host, in a private PID namespace."""

import contextlib
import os
import sys

from support.base import BOBBIN, require_program
from support.recording import run_in_background
from support.wait import wait_until


def enter_pid_namespace():
    """Re-executes this script as PID 1 of a new namespace, which hides other processes."""
    if os.getpid() != 1:
        unshare = [require_program("unshare"), "--pid", "--mount-proc", "--kill-child"]
        os.execv(unshare[0], [*unshare, sys.executable, *sys.argv])


@contextlib.contextmanager
def recorder_and_uploader(directory, frequency, upload_options, record_options=(), **kwargs):
    """Yields both processes. The spool and the symbol cache are in `directory`."""
    assert os.getpid() == 1, "--all would see processes that are not ours"
    spool = directory / "spool"
    record = [BOBBIN, "record", "--spool", spool, "--all", "-F", frequency, *record_options]
    upload = [BOBBIN, "upload", "--spool", spool, *upload_options]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "SUDO_", "DEBUGINFO"))}
    env |= {"XDG_CACHE_HOME": str(directory), "no_proxy": "127.0.0.1"}
    with run_in_background(*record, env=env, **kwargs) as recorder:
        wait_until(lambda: (spool / "ready").exists() or recorder.poll() is not None, "the spool")
        assert recorder.poll() is None, f"the recorder exited with {recorder.returncode}"
        with run_in_background(*upload, env=env, **kwargs) as uploader:
            yield recorder, uploader

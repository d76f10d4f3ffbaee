"""Starts Bobbin and its peer, the OpenTelemetry eBPF profiler, and reads what they export.

The peer has no standalone program. --peer PATH, or BOBBIN_PEER, is a program that embeds its
Collector receiver, and that is run as

    PATH -endpoint 127.0.0.1:PORT -frequency HZ

with an empty environment, in a PID namespace in which tracefs is mounted. It must

- run the receiver with samples_per_second set to HZ, pid_namespace_translation_mode set to exact,
  send_error_frames set to true, which marks truncated stacks, and otherwise its defaults;
- export each report to the endpoint by OTLP/gRPC, with gzip and without TLS;
- run until it is killed.

Without CAP_SYS_RESOURCE the receiver cannot raise RLIMIT_MEMLOCK, which it must then tolerate.
"""

import contextlib
import os
import time
from pathlib import Path

from support.base import run
from support.receivers import Collector
from support.recording import run_in_background
from support.services import recorder_and_uploader
from support.wait import wait_until

BOBBIN_NAME, PEER_NAME = "Bobbin", "Peer"
LOADING_S = 4


def add_peer_option(parser):
    def check_program(path):
        if not os.access(path, os.X_OK):
            parser.error(f"{path} is not a program")
        return path

    default = os.environ.get("BOBBIN_PEER") or None
    parser.add_argument("--peer", type=check_program, default=default, metavar="PATH")


@contextlib.contextmanager
def start_bobbin(directory, collector, hz, log):
    options = [*collector.options("grpc"), "--ids"]  # which the peer always sends
    with recorder_and_uploader(directory, hz, options, stderr=log) as (recorder, uploader):
        yield [recorder, uploader]
        recorder.terminate()  # which seals the last segment
        assert recorder.wait() == 0
        wait_until(lambda: not any((directory / "spool" / "ready").iterdir()), "the last upload")


def make_peer_starter(program):
    run("mount", "-t", "tracefs", "tracefs", "/sys/kernel/tracing")  # in our own mount namespace

    @contextlib.contextmanager
    def start_peer(directory, collector, hz, log):
        options = ["-endpoint", f"127.0.0.1:{collector.ports['grpc']}", "-frequency", hz]
        with run_in_background(program, *options, stderr=log, env={}) as peer:
            yield [peer]
            wait_for_report(collector, [peer])

    return start_peer


def get_profiler_starters(peer_path):
    """Returns {name: a context manager factory, which yields the profiler's processes}."""
    if peer_path:
        return {BOBBIN_NAME: start_bobbin, PEER_NAME: make_peer_starter(peer_path)}
    print("\nNo peer was given (--peer PATH or BOBBIN_PEER), so these are Bobbin's figures only.")
    return {BOBBIN_NAME: start_bobbin}


@contextlib.contextmanager
def start_collector_with_log(directory):
    """Yields a Collector and a log file for a profiler. A failure prints the end of the log."""
    with open(directory / "log", "w") as log, Collector(directory) as collector:
        try:
            yield collector, log
        except Exception:
            print(Path(log.name).read_text()[-3000:])
            raise


def wait_for_report(collector, processes):
    size = collector.output.stat().st_size

    def has_new_report():
        assert all(p.poll() is None for p in processes), "a profiler has exited"
        return collector.output.stat().st_size != size

    wait_until(has_new_report, "the next report", interval=0.05)
    time.sleep(0.1)  # for the sender to finish its post-request work


def reap_orphans():
    """As the namespace's first process."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def iterate_stacks(request):
    """Yields (resource, frame types, times) per sample, without support.otlp's validation."""
    tables = request.dictionary

    def get_value(value):
        index = value.string_value_strindex
        return tables.string_table[index] if index else value.string_value or value.int_value

    def attributes(message):
        entries = (tables.attribute_table[index] for index in message.attribute_indices)
        return {
            tables.string_table[entry.key_strindex]: get_value(entry.value) for entry in entries
        }

    kinds = [
        attributes(location).get("profile.frame.type", "") for location in tables.location_table
    ]
    for entry in request.resource_profiles:
        resource = {
            pair.key or tables.string_table[pair.key_strindex]: get_value(pair.value)
            for pair in entry.resource.attributes
        }
        for profile in (profile for scope in entry.scope_profiles for profile in scope.profiles):
            for sample in profile.samples:
                location_indices = tables.stack_table[sample.stack_index].location_indices
                stack = [kinds[location] for location in location_indices]
                yield resource | attributes(sample), stack, sample.timestamps_unix_nano

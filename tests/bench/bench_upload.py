"""Uploading the backlog of a busy 64-CPU host at 19 Hz: `./dev bench upload [SAMPLES]`.

A day of it is 100 million samples. The default is a fifth of that, to keep the run short.
"""

import itertools
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from support import recording, uploading
from support.base import BOBBIN, bobbin
from support.measure import cost_of, print_table
from support.segments import renumbered

SEGMENT_SAMPLES = 64 * 19 * 10
RECORDINGS = 8
FREQUENCY = 9973

# Four programs run round-robin until they have used $0 hundredths of a second.
WORK = r"""
run_slice() {
    timeout 0.15 "$@" >/dev/null 2>&1
    read -ra stat </proc/$$/stat
    ((stat[15] + stat[16] < $0)) || exit 0
}
while :; do
    run_slice g++ -xc++ -O$((RANDOM % 3)) -c -o /dev/null - <<<'#include <map>
int f(std::map<int, long> m) { m.erase(m[1]); return m[2] + m.count(3); }'
    run_slice /usr/bin/python3 -c 'import ast, json, typing
while True: json.dumps(ast.dump(ast.parse(open(typing.__file__).read())))'
    run_slice xz -c /usr/bin/python3
    run_slice openssl speed rsa2048
done
"""


class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


def record_segments(spool):
    """Sampling fast gives a segment as many samples as that host's in little time."""
    ticks = 100 * SEGMENT_SAMPLES // FREQUENCY - 7
    for _ in range(RECORDINGS):
        recording.record(spool, "bash", "-c", WORK, ticks, frequency=FREQUENCY)
    return [
        (int(path.name.split("-")[1]), path.read_bytes())
        for path in uploading.list_segments(spool, "ready")
    ]


def upload(spool, segments, target_count, url):
    """Repeats the segments up to `target_count` samples, and returns a row of the table."""
    total = 0
    for sequence, (samples, data) in enumerate(itertools.cycle(segments), 1):
        path = spool / "ready" / f"{sequence:012}-{samples}-0.seg"
        path.write_bytes(renumbered(data, sequence, sequence * uploading.SEGMENT_NS))
        total += samples
        if total >= target_count:
            break
    cost = cost_of(
        BOBBIN, "upload", "--spool", spool, "--once", "--endpoint", url, env=cache(spool)
    )
    counters = uploading.read_metrics(spool)
    assert counters['bobbin_upload_samples_total{result="delivered"}'] == total
    return [
        f"{total:,}",
        sequence,
        f"{cost.cpu_s:.2f}",
        f"{total / cost.cpu_s / 1e6:.2f}",
        f"{cost.peak_mib:.0f}",
        f"{counters['bobbin_upload_bytes_total'] / total:.0f}",
    ]


def cache(spool):
    return {"XDG_CACHE_HOME": str(spool.parent / "cache")}


def main(target_count=20_000_000):
    server = HTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    with tempfile.TemporaryDirectory() as directory:
        spool = Path(directory) / "spool"
        segments = record_segments(spool)
        bobbin("upload", "--spool", spool, "--once", "--endpoint", url, env=cache(spool))
        sizes = {
            "Each segment once, start-up included": sum(samples for samples, _ in segments),
            "A tenth of the backlog": target_count // 10,
            "The backlog": target_count,
        }
        rows = [[name, *upload(spool, segments, size, url)] for name, size in sizes.items()]
    print_table(
        f"Uploading {len(segments)} real segments, repeated (gzip, warm cache)",
        [
            "",
            "Samples",
            "Segments",
            "CPU s",
            "Million samples per CPU s",
            "Peak MiB",
            "Bytes per sample",
        ],
        [*rows, ["Target for the backlog", "", "", "", "at least 1", "at most 128, and flat", ""]],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

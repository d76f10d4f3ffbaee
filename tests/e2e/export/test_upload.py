"""Recorded samples = delivered + counted as lost, under any failure of the uploader."""

import fcntl
import os
import pty
import random
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from dataclasses import replace

import pytest

from support import otlp, synthetic
from support.base import BOBBIN, NOBODY, bobbin, compile_workload, require_root, run
from support.receivers import PROTOCOLS, Collector, Mock, Reply, find_free_ports
from support.segments import START_NS, Segment, block, encode_blocks, write_spool
from support.uploading import (
    SEGMENT_NS,
    fill_spool,
    get_received_times,
    list_segments,
    make_segment,
    read_metrics,
    read_sample_times,
    run_upload_service,
    snapshot_directory,
    upload_once,
)
from support.wait import wait_until

SMALL_REQUESTS = "--max-request-size", "2K"
DELIVERED = 'bobbin_upload_samples_total{result="delivered"}'
REJECTED = 'bobbin_upload_samples_total{result="rejected"}'


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "crash_shim.so"
    return compile_workload(library, "crash_shim.c", "-shared", "-fPIC")


def get_sequences(exchange):
    return sorted({(t - START_NS) // SEGMENT_NS for t in otlp.count_timestamps(exchange.samples)})


def reject_sequence(sequence):
    return lambda exchange: Reply(400) if sequence in get_sequences(exchange) else None


def test_once_batches_segments_deletes_them_and_updates_metrics(spool):
    recorded = fill_spool(spool, range(10), lost={"ring_full": 2})
    write_spool(spool, [Segment(10, [], lost={"evicted": 5})])
    with Mock() as mock:
        result = upload_once(spool, *mock.options())
        assert "sent nothing" in bobbin("upload", spool, *mock.options()).stderr
    assert len(mock.exchanges) == 1 and get_received_times(mock) == recorded
    assert not list(spool.glob("*/*")) and not result.stdout
    assert "sent 200 samples" in result.stderr and "20 samples had been lost" in result.stderr
    counters = read_metrics(spool)
    assert counters[DELIVERED] == 200 and counters["bobbin_upload_waiting_segments"] == 0
    assert counters['bobbin_upload_lost_samples_total{reason="ring_full"}'] == 20
    assert counters['bobbin_upload_lost_samples_total{reason="evicted"}'] == 5


def test_keep_moves_delivered_segments_to_sent(spool):
    recorded = fill_spool(spool)
    (spool / "sent").rmdir()
    with Mock() as mock:
        for _ in range(2):
            upload_once(spool, *mock.options(), "--keep", *SMALL_REQUESTS)
    assert get_received_times(mock) == read_sample_times(spool, "sent") == recorded


def test_open_segment_of_crashed_recorder_is_sealed_and_sent(spool):
    recorded = fill_spool(spool, [1], area="open")
    with open(spool / "open" / f"{1:012}.seg", "ab") as file:
        file.write(encode_blocks(make_segment(1))[0][:20])
    with Mock() as mock:
        upload_once(spool, *mock.options())
    assert get_received_times(mock) == recorded and not list(spool.glob("*/*.seg"))


def test_damaged_blocks_are_counted_and_intact_blocks_delivered(spool):
    recorded = fill_spool(spool, [1, 2, 3, 4], count=30)
    _, partly_damaged, fully_damaged, newer_format = list_segments(spool, "ready")
    first, second, third = encode_blocks(make_segment(2, count=30), block_samples=10)
    partly_damaged.write_bytes(first + second + third[:-1] + bytes([third[-1] ^ 1]))
    fully_damaged.write_bytes(b"?" * 100)
    newer_format.write_bytes(block(b"", 4, 30, incompatible=0x80))
    with Mock() as mock:
        upload_once(spool, *mock.options(), status=1)
    counters = read_metrics(spool)
    assert get_received_times(mock) == dict.fromkeys(sorted(recorded)[:50], 1)
    assert (counters[DELIVERED], counters[REJECTED]) == (50, 60)
    assert counters['bobbin_upload_lost_samples_total{reason="damaged"}'] == 10
    reasons = [path.read_text() for path in sorted(spool.glob("rejected/*.reason"))]
    assert "damaged" in reasons[0] and "later release" in reasons[1]


def test_rejected_segment_does_not_block_queue_and_can_be_retried(spool):
    recorded = fill_spool(spool, range(5))
    with Mock(respond=reject_sequence(2)) as mock:
        assert "--retry-rejected" in upload_once(spool, *mock.options(), status=1).stderr
        assert len(list_segments(spool, "rejected")) == 1
        assert get_received_times(mock) + read_sample_times(spool, "rejected") == recorded
        mock.respond = lambda exchange: None
        upload_once(spool, *mock.options())
        assert get_received_times(mock) != recorded
        upload_once(spool, *mock.options(), "--retry-rejected")
    assert get_received_times(mock) == recorded and not list(spool.glob("*/*"))


@pytest.mark.parametrize("status", [400, 401])
def test_accepted_prefix_of_segment_is_not_resent(spool, status):
    recorded = fill_spool(spool, [1], count=200)
    with Mock(Reply(), Reply(), Reply(status)) as mock:
        upload_once(spool, *mock.options(), *SMALL_REQUESTS, status=1)
        counters = read_metrics(spool)
        assert counters[DELIVERED] == len(get_received_times(mock)) > 0
        assert (
            counters[DELIVERED] + counters[REJECTED] + counters["bobbin_upload_waiting_samples"]
            == 200
        )
        upload_once(spool, *mock.options(), "--retry-rejected")
    assert get_received_times(mock) == recorded


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_requests_shrink_to_the_collectors_limit(tmp_path, spool, protocol):
    long_name = synthetic.Program(tmp_path, "/bin/x", ["f" * 3000 + str(i) for i in range(900)])
    samples = [
        s
        for i, name in enumerate(long_name.index)
        for s in synthetic.spread(1, i, 1, (long_name.frame(name),))
    ]
    write_spool(spool, [Segment(1, samples)], [long_name.elf])
    limits = {"http": {"max_request_body_size": 1 << 20}, "grpc": {"max_recv_msg_size_mib": 1}}
    with Collector(tmp_path, **limits) as collector:
        upload_once(spool, *collector.options(protocol), "--max-request-size", "8M")
        received = collector.samples()
    assert otlp.count_timestamps(received) == Counter(sample.time_ns for sample in samples)
    assert {sample.names[0] for sample in received} == set(long_name.index)
    assert read_metrics(spool)['bobbin_upload_requests_total{outcome="accepted"}'] >= 3


@pytest.mark.slow
def test_50000_deep_stacks_are_split_to_fit_a_4_mib_limit(spool):
    recorded = fill_spool(spool, [1], count=50_000, depth=48)
    with Mock(
        respond=lambda exchange: Reply(413) if len(exchange.body) > 4 << 20 else None
    ) as mock:
        upload_once(spool, *mock.options(), "--max-request-size", "64M")
    assert len(mock.exchanges) > len(mock.stored()) and get_received_times(mock) == recorded


def test_oversized_sample_is_rejected_and_size_limit_recovers(spool):
    recorded = fill_spool(spool, [1], count=4, depth=1000) + fill_spool(spool, [2, 3])
    with Mock(respond=lambda exchange: Reply(413) if len(exchange.body) > 5000 else None) as mock:
        upload_once(spool, *mock.options(), status=1)
    assert get_received_times(mock) + read_sample_times(spool, "rejected") == recorded
    assert [get_sequences(exchange) for exchange in mock.stored()] == [[2, 3]]


def reject_outside_pyroscope_window(exchange):
    starts = [sample.profile.time_unix_nano / 1e9 for sample in exchange.samples]
    if min(starts) < time.time() - 3600 or max(starts) > time.time() + 600:
        return Reply(400, b"outside of ingestion window", {"Content-Type": "text/plain"})
    return None


def test_rejected_old_data_logs_hint_and_replays_with_shift_to_now(spool):
    now_ns = time.time_ns() // 1000 * 1000
    old = fill_spool(spool, [1, 2], start_ns=now_ns - 7200 * 10**9)
    recent = fill_spool(spool, [3], start_ns=now_ns - 60 * 10**9)
    with Mock(respond=reject_outside_pyroscope_window) as mock:
        log = upload_once(spool, *mock.options(), status=1).stderr
    assert "validation.reject-older-than" in log and "--shift-to-now" in log
    assert (get_received_times(mock), read_sample_times(spool, "rejected")) == (recent, old)
    assert "bobbin.time_shifted" not in mock.samples()[0].resource

    with Mock(respond=reject_outside_pyroscope_window) as mock:
        bobbin("upload", *list_segments(spool, "rejected"), *mock.options(), "--shift-to-now")
    (shift,) = {sample.profile_attributes["bobbin.time_shift_ns"] for sample in mock.samples()}
    assert {sample.resource["bobbin.time_shifted"] for sample in mock.samples()} == {"true"}
    assert get_received_times(mock) == {time_ns + shift: 1 for time_ns in old}
    assert now_ns <= min(old) + 2 * SEGMENT_NS + shift <= time.time_ns()


def check_recovery_after_kills(tmp_path, shim, kill_count):
    """Kills each run at a seeded random step and restarts it, until the spool is empty."""
    rng, template, kills = random.Random(kill_count), tmp_path / "template", 0
    recorded = fill_spool(template, [1, 2], count=150) + fill_spool(template, range(3, 9), count=8)
    recorded += fill_spool(template, [9], area="open")
    while kills < kill_count:
        spool = shutil.copytree(template, tmp_path / f"spool-{kills}")
        options = *SMALL_REQUESTS, "--retry-rejected", *(["--keep"] if kills % 2 else [])
        in_flight = Counter()
        with Mock() as mock:
            while True:
                before = len(mock.exchanges)
                env = {"LD_PRELOAD": shim, "KILL_AT_STEP": rng.randrange(1, 120)}
                status = upload_once(
                    spool, *mock.options(), *options, env=env, status=None
                ).returncode
                mock.wait_until_idle()
                if status == 0:
                    break
                assert status in (
                    -signal.SIGKILL,
                    1,
                )  # 1: repeated kills marked a segment as poison
                kills += status < 0
                for exchange in mock.exchanges[before:][-1:]:
                    in_flight += otlp.count_timestamps(exchange.samples)
        assert not recorded - get_received_times(mock)
        assert not get_received_times(mock) - recorded - in_flight
        assert not list_segments(spool, "ready") and not list_segments(spool, "rejected")


def test_sigkill_duplicates_only_the_request_in_flight(tmp_path, shim):
    check_recovery_after_kills(tmp_path, shim, 25)


@pytest.mark.slow
def test_sigkill_at_200_points_loses_no_samples(tmp_path, shim):
    check_recovery_after_kills(tmp_path, shim, 200)


@pytest.mark.unsanitized
def test_poison_segment_is_moved_to_rejected(spool, shim):
    recorded = fill_spool(spool, range(1, 6))
    env = {"LD_PRELOAD": shim, "POISON": f"ready/{3:012}"}
    with Mock() as mock:
        statuses = [
            upload_once(spool, *mock.options(), env=env, status=None).returncode for _ in range(6)
        ]
    assert statuses == [-signal.SIGSEGV] * 4 + [1, 0]
    (reason,) = spool.glob("rejected/*.reason")
    assert reason.name.startswith(f"{3:012}") and "died" in reason.read_text()
    assert get_received_times(mock) + read_sample_times(spool, "rejected") == recorded


def test_sigkill_during_hung_request_marks_no_segment_as_poison(spool):
    recorded = fill_spool(spool)
    with Mock(*[Reply(delay_s=600, stored=False)] * 6) as mock:
        for attempt in range(6):
            with subprocess.Popen([BOBBIN, "upload", "--spool", spool, *mock.options()]) as process:
                wait_until(lambda attempt=attempt: len(mock.exchanges) > attempt, "a request")
                process.kill()
        upload_once(spool, *mock.options())
    assert get_received_times(mock) == recorded


def test_two_uploaders_share_a_spool(spool):
    recorded = fill_spool(spool, range(200), count=10)
    with Mock(respond=lambda exchange: Reply(delay_s=0.005)) as mock:
        argv = [BOBBIN, "upload", "--spool", spool, "--once", *mock.options(), *SMALL_REQUESTS]
        processes = [subprocess.Popen(argv) for _ in range(2)]
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    assert get_received_times(mock) == recorded and not list_segments(spool, "ready")


def test_once_exits_75_if_another_uploader_holds_a_segment(spool):
    recorded = fill_spool(spool)
    with Mock() as mock, open(list_segments(spool, "ready")[1]) as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        result = upload_once(spool, *mock.options(), "--retry-for", "100ms", status=75)
    assert "another uploader" in result.stderr and len(get_received_times(mock)) == 40
    assert get_received_times(mock) + read_sample_times(spool, "ready") == recorded


def test_service_waits_for_spool_and_uploads_new_segments(tmp_path, spool):
    notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notify_socket.bind(str(tmp_path / "notify"))
    notify_socket.settimeout(120)
    env = os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    recorded = Counter()
    with notify_socket, Mock() as mock, run_upload_service(spool, *mock.options(), env=env):
        assert notify_socket.recv(100) == b"READY=1"
        for sequence in range(1, 4):
            recorded += fill_spool(spool, [sequence])
            wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
        wait_until(
            lambda: (spool / "uploader.prom").exists() and read_metrics(spool)[DELIVERED] == 60,
            "the metrics file to count 60 delivered samples",
        )
    assert get_received_times(mock) == recorded


def test_recent_segments_precede_rate_limited_backlog_after_outage(spool):
    (port,) = find_free_ports(1)
    recorded = fill_spool(spool, range(1, 7), count=100)
    unavailable = 'bobbin_upload_requests_total{outcome="unavailable"}'
    with run_upload_service(
        spool, "--endpoint", f"http://127.0.0.1:{port}", "--backlog-rate", 200
    ) as uploader:
        wait_until(
            lambda: (spool / "uploader.prom").exists() and read_metrics(spool)[unavailable],
            "a failed request",
        )
        recorded += fill_spool(spool, [7], count=100)

        def add_segment_during_backlog(exchange):
            if 1 in get_sequences(exchange):
                recorded.update(fill_spool(spool, [8], count=100))

        start = time.monotonic()
        with Mock(port=port, respond=add_segment_during_backlog) as mock:
            wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
    order = [get_sequences(exchange) for exchange in mock.exchanges]
    assert order in ([[7], [1, 2], [8], [3, 4], [5, 6]], [[6], [7], [1, 2], [8], [3, 4], [5]])
    assert mock.exchanges[-1].time - start >= 2
    assert get_received_times(mock) == recorded
    assert uploader.log.count("cannot send") == 1 and "is reachable again" in uploader.log


def test_service_retries_after_authentication_failure(spool):
    recorded = fill_spool(spool)
    with (
        Mock(Reply(401), Reply(401)) as mock,
        run_upload_service(spool, *mock.options()) as uploader,
    ):
        wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
    assert get_received_times(mock) == recorded and "credentials" in uploader.log


def test_shutdown_waits_for_request_only_for_grace_period(spool):
    recorded = fill_spool(spool, [1])
    for reply, expected_remaining in (
        (Reply(delay_s=600, stored=False), recorded),
        (Reply(delay_s=0.05), {}),
    ):
        with Mock(reply) as mock, run_upload_service(spool, *mock.options(), "--timeout", "1h"):
            wait_until(lambda mock=mock: mock.exchanges, "a request")
        assert read_sample_times(spool, "ready") == expected_remaining


def test_replay_is_read_only_and_deterministic(tmp_path):
    shop = synthetic.write_shop(tmp_path)
    bobbin("pack", "--spool", shop, "-o", tmp_path / "shop.pack")
    before, bodies = snapshot_directory(shop), []
    for source in shop, shop, tmp_path / "shop.pack", *list_segments(shop, "ready"):
        with Mock() as mock:
            bobbin("upload", source, *mock.options(), "--max-request-size", "4K")
        bodies.append([exchange.body for exchange in mock.exchanges])
    assert len(bodies[0]) > 1 and bodies == bodies[:1] * 4
    assert any("render" in sample.names for sample in mock.samples())
    assert snapshot_directory(shop) == before


def test_replay_is_clipped_to_time_range(spool):
    recorded = fill_spool(spool, range(4))
    since, until = (START_NS + seconds * 10**9 for seconds in (15, 22))
    with Mock() as mock:
        options = "--since", f"@{since // 10**9}", "--until", f"@{until // 10**9}"
        bobbin("upload", spool, *mock.options(), *options)
    assert get_received_times(mock) == {
        time_ns: 1 for time_ns in recorded if since <= time_ns < until
    }
    assert (
        sum({s.profile.time_unix_nano: s.profile.duration_nano for s in mock.samples()}.values())
        == until - since
    )


def test_binary_option_must_match_at_least_one_input(tmp_path, spool):
    fill_spool(spool)
    late, other = (synthetic.Program(tmp_path, "/bin/x", [name]) for name in ("late", "other"))
    second = write_spool(
        tmp_path / "second", [Segment(1, synthetic.spread(5, 0, 1, late.stack("late")))]
    )
    with Mock() as mock:
        bobbin("upload", spool, second, *mock.options(), "--binary", other.elf, status=1)
        assert not mock.exchanges
        bobbin("upload", spool, second, *mock.options(), "--binary", late.elf)
    assert mock.samples()[-1].names == ["late"]


def test_replay_continues_after_unreadable_input(tmp_path, spool):
    recorded = fill_spool(spool)
    (tmp_path / "notes.txt").write_text("hello\n")
    with Mock() as mock:
        inputs = tmp_path / "notes.txt", tmp_path / "absent", spool
        log = bobbin("upload", *inputs, *mock.options(), status=1).stderr
        assert (
            "not a spool" in upload_once(tmp_path / "notes.txt", *mock.options(), status=1).stderr
        )
    assert "notes.txt" in log and "absent" in log and get_received_times(mock) == recorded


def test_dry_run_sends_no_request_and_modifies_no_file(spool):
    fill_spool(spool)
    before = snapshot_directory(spool)
    with Mock() as mock:
        for source in [spool], ["--spool", spool]:
            result = bobbin("upload", *source, *mock.options(), "--dry-run")
            assert result.stdout.startswith("would send 60 samples in 1 request")
    assert not mock.exchanges and snapshot_directory(spool) == before


def test_read_only_spool_can_only_be_replayed(public_path):
    require_root()
    spool, program = public_path / "spool", shutil.copy(BOBBIN, public_path)
    recorded = fill_spool(spool)
    with Mock() as mock:
        upload = program, "upload", *mock.options()
        result = run(*upload, "--spool", spool, "--once", user=NOBODY, group=NOBODY, status=1)
        assert "without --spool" in result.stderr and not mock.exchanges
        run(*upload, spool, user=NOBODY, group=NOBODY)
    assert get_received_times(mock) == recorded


def test_progress_is_displayed_on_a_terminal(spool):
    fill_spool(spool, count=100)
    master_fd, slave_fd = pty.openpty()
    with Mock(Reply(delay_s=0.6)) as mock:
        argv = [BOBBIN, "upload", spool, *mock.options(), *SMALL_REQUESTS]
        subprocess.run(argv, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}, check=True)
    output = os.read(master_fd, 65536)
    os.close(master_fd)
    os.close(slave_fd)
    assert b"Uploading" in output and b"%" in output


@pytest.mark.parametrize("mode", ["service", "once", "replay"])
def test_unavailable_off_cpu_requests_do_not_block_cpu_samples(spool, mode):
    segments = [make_segment(sequence, count=4) for sequence in range(1, 71)]  # more than one batch
    for item in segments:
        item.samples[-1] = replace(item.samples[-1], kind="off_cpu")
    write_spool(spool, segments)
    all_times = read_sample_times(spool, "ready")
    on_cpu = Counter(sample.time_ns for item in segments for sample in item.samples[:-1])

    with Mock() as mock:
        mock.respond = lambda exchange: exchange.samples[0].type == "off_cpu" and Reply(503)
        if mode == "service":
            with run_upload_service(spool, *mock.options()):
                wait_until(lambda: get_received_times(mock) == on_cpu, "all CPU samples to arrive")
                mock.respond = lambda exchange: None
                wait_until(lambda: not list_segments(spool, "ready"), "ready/ to be empty")
        else:
            source = ("--spool", spool, "--once") if mode == "once" else (spool,)
            result = bobbin("upload", *source, *mock.options(), "--retry-for", "1ms", status=75)
            assert "non-CPU" in result.stderr and get_received_times(mock) == on_cpu
            mock.respond = lambda exchange: None
            upload_once(spool, *mock.options())
    assert get_received_times(mock) == (all_times + on_cpu if mode == "replay" else all_times)

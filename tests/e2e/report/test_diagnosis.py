"""The first five rows of the default report name the responsible code of real services."""

import itertools
import re
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.base import (
    BOBBIN,
    NOBODY,
    TOOLS,
    WORKLOADS,
    bobbin,
    compile_workload,
    require_root,
    run,
)
from support.recording import (
    get_function_names,
    read_samples,
    record,
    run_in_background,
    sum_seconds,
)
from support.runtimes.java import get_jdk_home
from support.runtimes.node import get_node_path, install_npm_package
from support.toolchains import unpack_debian_packages
from support.top import parse_table
from support.wait import wait_until

pytestmark = pytest.mark.slow

SERVICES = WORKLOADS / "services"
FLASK, EXPRESS = "flask==3.1.3", ("express", "5.3.0")


def read_first_rows(spool, *options):
    result = bobbin("report", spool, "-n", 5, *options)
    print(result.stdout, result.stderr)
    assert len(result.stderr.splitlines()) <= 3
    return parse_table(result.stdout)


def get_record_command(spool, pid, *options):
    """Preloads the process's files, so that a short recording has complete stacks."""
    require_root()
    maps = Path(f"/proc/{pid}/maps").read_text()
    preloads = [f"--preload={path}" for path in set(re.findall(r" r-xp .* (/.*)", maps))]
    options = "--spool", spool, "--pid", pid, "--duration", "2s", *options, *preloads
    return [BOBBIN, "record", *map(str, options)]


def record_service(spool, *command, warm_up_count=50, **kwargs):
    """Records a service of SERVICES while it serves both of its routes alternately."""
    with run_in_background(*command, **kwargs) as service:
        port = int(service.stdout.readline())
        urls = itertools.cycle(f"http://127.0.0.1:{port}/{r}" for r in ("checkout", "products"))

        def send_request():
            with urllib.request.urlopen(next(urls)) as response:
                response.read()

        for _ in range(warm_up_count):
            send_request()
        with subprocess.Popen(
            get_record_command(spool, service.pid, "--frequency", 999)
        ) as recorder:
            while recorder.poll() is None:
                send_request()
        assert recorder.returncode == 0
    return spool


def test_flask_service(tmp_path):
    packages = TOOLS / "python" / FLASK / "site-packages"
    if not (packages / "flask").exists():
        run(TOOLS / "venv/bin/pip", "install", "--quiet", "--target", packages, FLASK)
    command = "/usr/bin/python3", SERVICES / "flask_shop.py"
    rows = read_first_rows(
        record_service(tmp_path / "spool", *command, env={"PYTHONPATH": packages})
    )
    assert rows[0].name == "find_discount" and rows[0].object == "flask_shop.py"
    assert not any(row.object.startswith("python3") for row in rows)


def test_express_service(tmp_path):
    environment = {"NODE_PATH": install_npm_package(*EXPRESS).parent}
    command = get_node_path(), SERVICES / "express_shop.js"
    rows = read_first_rows(record_service(tmp_path / "spool", *command, env=environment))
    assert any(row.context == "from copyCart" for row in rows)
    assert any(row.name == "sortByName" or "express_shop.js:" in row.name for row in rows)
    assert not any(row.name.startswith("Builtins_") for row in rows)


def test_java_service(tmp_path):
    home = get_jdk_home()
    run(home / "bin/javac", "-d", tmp_path, SERVICES / "Shop.java")
    command = home / "bin/java", "-cp", tmp_path, "com.example.shop.Shop"
    spool = record_service(tmp_path / "spool", *command, warm_up_count=300)
    rows = read_first_rows(spool)
    assert any("Shop.isValidSku" in row.name + row.context for row in rows)
    assert "-XX:+DebugNonSafepoints" in bobbin("report", spool).stderr
    objects = [row.name for row in read_first_rows(spool, "--by", "object")]
    assert "[Java]" in objects and "[unknown]" not in objects
    shutil.copytree(SERVICES, tmp_path / "src/main/java/com/example/shop")
    listing = bobbin("report", spool, "--list", "isValidSku", cwd=tmp_path).stdout
    assert re.search(r"% +16 +return sku\.matches", listing)


def test_stripped_c_program(tmp_path):
    unstripped = compile_workload(tmp_path / "unstripped", "services/word_count.c")
    program = tmp_path / "word_count"
    run("strip", unstripped, "-o", program)
    record(tmp_path / "spool", program, options=[f"--preload={program}"])
    # The linker places the code of a PIE at the file offset that equals its address.
    address = int(re.search(r"(\w+) t find_word", run("nm", unstripped).stdout)[1], 16)
    row = read_first_rows(tmp_path / "spool")[0]
    assert row.name == f"word_count+{address:#x}" and row.self_percent > 80
    assert "--binary UNSTRIPPED" in bobbin("report", tmp_path / "spool").stderr


def test_postgresql_lock_convoy(public_path):
    require_root()
    root = public_path / "root"
    packages = "postgresql-15", "postgresql-client-15", "libpq5"
    ignore = shutil.ignore_patterns("bitcode", "locale", "man")
    shutil.copytree(unpack_debian_packages("postgresql", *packages), root, True, ignore)
    programs, data = root / "usr/lib/postgresql/15/bin", public_path / "data"
    data.mkdir(mode=0o700)
    shutil.chown(data, NOBODY, NOBODY)
    env = {"PGHOST": str(data), "PGUSER": "test", "PGDATABASE": "postgres", "LC_ALL": "C"}
    env["LD_LIBRARY_PATH"] = str(next(root.glob("usr/lib/*-linux-gnu")))
    as_nobody = dict(user=NOBODY, group=NOBODY, extra_groups=[], cwd=data, env=env)
    run(programs / "initdb", "--no-sync", "-U", "test", data, **as_nobody)

    # Each transaction holds the lock of one row while its client sleeps.
    script = public_path / "convoy.sql"
    script.write_text("BEGIN;\nUPDATE counter SET n = n + 1;\n\\sleep 20 ms\nCOMMIT;\n")
    options = "-D", data, "-k", data, "-c", "listen_addresses=", "-c", "fsync=off"
    with run_in_background(programs / "postgres", *options, **as_nobody) as server:

        def run_query(query):
            return run(programs / "psql", "-Atc", query, env=env, status=None).stdout.strip()

        wait_until(lambda: run_query("SELECT 1"), "PostgreSQL to start", interval=0.2)
        run_query("CREATE TABLE counter AS SELECT 0 AS n")
        clients = programs / "pgbench", "-n", "-c", 16, "-T", 600, "-f", script
        with run_in_background(*clients, env=env):
            query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
            wait_until(lambda: int(run_query(query)) >= 12, "the lock convoy", interval=0.2)
            run(*get_record_command(public_path / "spool", server.pid, "--wakers"))
        server.send_signal(signal.SIGQUIT)  # it also ends the backends, which leave its group
        server.wait()

    row = read_first_rows(public_path / "spool", "--kind", "off-cpu")[0]
    assert row.name in ("XactLockTableWait", "LockTuple") and row.context.startswith(
        "in LockAcquire"
    )

    # The first waiter in the queue is woken by the commit of the backend that holds the row.
    waits = [
        sample
        for sample in read_samples(public_path / "spool", "--kind", "off-cpu", "--no-idle")
        if "XactLockTableWait" in get_function_names(sample) and sample["waker"]
    ]
    assert sum_seconds(waits) > 0.5

    def is_woken_by_commit(sample):
        is_commit = "CommitTransactionCommand" in get_function_names(sample["waker"])
        return is_commit and sample["waker"]["pid"] != sample["pid"]

    assert sum_seconds(waits, is_woken_by_commit) >= 0.9 * sum_seconds(waits)

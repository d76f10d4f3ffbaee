"""Separate debug files, debuginfod and the disk cache."""

import http.server
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.base import BOBBIN, bobbin, require_program, run
from support.receivers import Mock
from support.symbols import (
    build_shop,
    clear_unsymbolized,
    find_large_binary,
    find_symbol_address,
    format_addresses,
    get_code_addresses,
    get_inline_chains,
    get_system_debug_path,
    has_lines,
    make_stripped_copy,
    parse_frames,
    read_build_id,
    read_report_locations,
    read_sections,
    read_symbol_table,
    symbolize,
    symbolize_text_section,
    to_locations,
    write_address_spool,
)

INLINED = ("scramble", "mix", "serve")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return build_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture
def stripped(tmp_path, shop):
    return make_stripped_copy(shop, tmp_path / "bin/shop")


@pytest.fixture
def cache():
    return Path(os.environ["XDG_CACHE_HOME"]) / "bobbin"


def extract_debug_file(program, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    run("objcopy", "--only-keep-debug", program, path)
    return path


def get_build_id_path(directory, program):
    return (
        directory / ".build-id" / read_build_id(program)[:2] / f"{read_build_id(program)[2:]}.debug"
    )


def symbolize_with_warning(program, *options, **kwargs):
    """Symbolizes all of .text. Returns the results and the single expected warning."""
    result = symbolize(program, get_code_addresses(program), *options, **kwargs)
    assert result.stderr.count("\n") == 1
    return to_locations(parse_frames(result)), result.stderr


@pytest.mark.parametrize("layout", ["build-id", "debuginfod", "name", "unstripped"])
def test_debug_dir(tmp_path, shop, stripped, layout):
    directory = tmp_path / "debug"
    path = {
        "build-id": get_build_id_path(directory, shop),
        "debuginfod": directory / read_build_id(shop) / "debuginfo",
        "name": directory / "shop.debug",
        "unstripped": directory / "shop",
    }[layout]
    extract_debug_file(shop, path)
    assert not has_lines(symbolize_text_section(stripped))
    assert symbolize_text_section(
        stripped, "--debug-dir", tmp_path, "--debug-dir", directory
    ) == symbolize_text_section(shop)


@pytest.mark.parametrize("has_build_id", [True, False])
@pytest.mark.parametrize("directory", ["bin", "bin/.debug", "debug", "debug/{bin}"])
def test_debug_link(tmp_path, shop, stripped, directory, has_build_id):
    debug = extract_debug_file(
        shop, tmp_path / directory.format(bin=stripped.parent) / "other.name"
    )
    remove_options = [] if has_build_id else ["--remove-section=.note.gnu.build-id"]
    run("objcopy", *remove_options, f"--add-gnu-debuglink={debug}", stripped)
    (tmp_path / "link").symlink_to(stripped)
    (tmp_path / "debug").mkdir(exist_ok=True)
    assert symbolize_text_section(
        tmp_path / "link", "--debug-dir", tmp_path / "debug"
    ) == symbolize_text_section(shop)


@pytest.mark.parametrize("mismatch", ["build ID", "checksum", "layout"])
def test_debug_file_of_another_build_is_rejected(tmp_path, shop, stripped, mismatch):
    debug = extract_debug_file(shop, stripped.with_suffix(".debug"))
    remove_options = ["--remove-section=.note.gnu.build-id"] if mismatch == "checksum" else []
    run("objcopy", *remove_options, f"--add-gnu-debuglink={debug}", stripped)
    extract_debug_file(
        build_shop(tmp_path / "other", "-O1" if mismatch == "layout" else "-g3"), debug
    )
    if mismatch == "layout":
        ids = (bytes.fromhex(read_build_id(path)) for path in (debug, shop))
        debug.write_bytes(debug.read_bytes().replace(*ids))
    locations, warning = symbolize_with_warning(stripped)
    assert get_inline_chains(locations) == {(None,)}
    assert str(debug) in warning and "another build" in warning


def test_debug_links_to_self_and_to_fifo_are_ignored(stripped):
    run("objcopy", f"--add-gnu-debuglink={stripped}", stripped)
    (stripped.parent / ".debug").mkdir()
    os.mkfifo(stripped.parent / ".debug" / stripped.name)
    assert get_inline_chains(symbolize_text_section(stripped, timeout=60)) == {(None,)}


def test_debug_file_with_only_symtab_is_used(tmp_path, shop, stripped):
    run("strip", "-g", extract_debug_file(shop, get_build_id_path(tmp_path, shop)))
    assert ("serve",) in get_inline_chains(
        symbolize_text_section(stripped, "--debug-dir", tmp_path)
    )


def test_mini_debug_info(tmp_path, shop, stripped):
    mini = extract_debug_file(shop, tmp_path / "mini")
    run("strip", "-g", mini)
    run("xz", mini)
    run("objcopy", f"--add-section=.gnu_debugdata={mini}.xz", stripped, tmp_path / "intact")
    assert {("serve",), ("checksum",)} <= get_inline_chains(
        symbolize_text_section(tmp_path / "intact")
    )
    os.truncate(f"{mini}.xz", 100)
    run("objcopy", f"--add-section=.gnu_debugdata={mini}.xz", stripped, tmp_path / "truncated")
    assert ".gnu_debugdata is damaged" in symbolize_with_warning(tmp_path / "truncated")[1]


def run_dwz(program, directory, *options):
    """Returns a copy of `program` whose shared DWARF is in `directory`/common.debug."""
    directory.mkdir()
    for name in "shop", "duplicate":
        shutil.copy(program, directory / name)
    run(require_program("dwz"), *options, "-m", "common.debug", "shop", "duplicate", cwd=directory)
    return directory / "shop"


@pytest.mark.parametrize("options", [[], ["--dwarf-5"], ["-M", "/usr/lib/debug/.dwz/common.debug"]])
def test_dwz(tmp_path, shop, options):
    program = run_dwz(shop, tmp_path / "dwz", *options)
    assert symbolize_text_section(program, "--no-cache") == symbolize_text_section(shop)

    moved = (program.parent / "common.debug").rename(tmp_path / "common.debug")
    other = run_dwz(build_shop(tmp_path / "build", "-O1"), tmp_path / "other", *options)
    shutil.copy(other.parent / "common.debug", program.parent)
    locations, warning = symbolize_with_warning(program)
    assert "common.debug" in warning and "--debug-dir" in warning
    assert INLINED not in get_inline_chains(locations) and has_lines(locations)
    assert symbolize_text_section(program, "--debug-dir", moved.parent) == symbolize_text_section(
        shop
    )


@pytest.mark.parametrize(
    ("compiler", "version", "dwp_tool"),
    [
        ("gcc", 5, None),
        ("gcc", 4, "dwp"),
        ("clang-19", 4, "llvm-dwp-19"),
        ("clang-19", 5, "llvm-dwp-19"),
    ],
)
def test_moved_split_units_are_found_in_debug_dir(tmp_path, compiler, version, dwp_tool):
    flags = "-gsplit-dwarf", f"-gdwarf-{version}", "-ffunction-sections"
    program = build_shop(tmp_path / "build", *flags, compiler=compiler)
    expected = symbolize_text_section(program, "--no-cache")
    assert {INLINED, ("scramble", "mix", "checksum")} <= get_inline_chains(expected)
    for name in "shop.dwo", "digest.dwo":
        (program.parent / name).rename(tmp_path / name)
    if dwp_tool:
        run(dwp_tool, "shop.dwo", "digest.dwo", "-o", "shop.dwp", cwd=tmp_path, timeout=60)
        run("rm", "shop.dwo", "digest.dwo", cwd=tmp_path)

    build_shop(tmp_path / "build", *flags, "-O1", compiler=compiler, name="later")
    locations, warning = symbolize_with_warning(program)
    assert ".dwo" in warning and "--debug-dir" in warning
    assert INLINED not in get_inline_chains(locations) and has_lines(locations)
    assert symbolize_text_section(program, "--debug-dir", tmp_path) == expected


@pytest.mark.parametrize("kind", ["dwz", "dwo", "dwp"])
def test_pack_includes_debug_files(tmp_path, kind):
    host = tmp_path / "host"
    full = build_shop(host, "-gdwarf-4", *([] if kind == "dwz" else ["-gsplit-dwarf"]))
    expected = clear_unsymbolized(symbolize_text_section(full, "--no-cache"))
    if kind == "dwz":
        full = run_dwz(full, host / "dwz", "-M", host / "dwz/common.debug")
    stripped = make_stripped_copy(full, host / "bin/shop")
    if kind == "dwp":
        run("dwp", "shop.dwo", "digest.dwo", "-o", "bin/shop.dwp", cwd=host)
    extract_debug_file(full, get_build_id_path(host, full))
    spool = write_address_spool(host / "spool", stripped, get_code_addresses(stripped))
    bobbin("pack", "--spool", spool, "--debug-dir", host, "-o", tmp_path / "pack")
    shutil.rmtree(host)
    assert read_report_locations(tmp_path / "pack") == expected


def test_debuginfod(tmp_path, shop, stripped, cache):
    program = run_dwz(shop, tmp_path / "served", "-M", "/nowhere/common.debug")
    alt_id, port = read_build_id(program.parent / "common.debug"), 8002
    url = f"http://127.0.0.1:{port}"
    # elfutils' server has no option to bind only to loopback, so it runs in a network namespace.
    script = f"""
        ip link set lo up
        DEBUGINFOD_URLS= debuginfod -p {port} -d :memory: -c 1 -F {program.parent} &
        trap "kill $!" EXIT
        for id in {read_build_id(shop)} {alt_id}; do
            until curl -sf -o /dev/null {url}/buildid/$id/debuginfo; do sleep 0.1; done
        done
        "$@"
    """
    require_program("debuginfod")
    command = [BOBBIN, "symbolize", "--exe", stripped, "--json"]
    served = run(
        *[
            "unshare",
            "--map-root-user",
            "--net",
            "timeout",
            "60",
            "sh",
            "-ec",
            script,
            "sh",
            *command,
        ],
        input=format_addresses(get_code_addresses(stripped)),
        env={"DEBUGINFOD_URLS": f"http://127.0.0.1:{port + 1} {url}/", "no_proxy": "*"},
    )
    assert to_locations(parse_frames(served)) == symbolize_text_section(shop)
    assert len(list(cache.glob("*.debug"))) == 2
    assert symbolize_text_section(stripped, env={"DEBUGINFOD_URLS": url}) == symbolize_text_section(
        shop
    )
    assert not has_lines(symbolize_text_section(stripped))


@pytest.fixture
def mock_server():
    """Responds to each request with `reply`, a status and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(server.reply[0])
            self.end_headers()
            self.wfile.write(server.reply[1])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.env = {"DEBUGINFOD_URLS": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_debuginfod_404_is_cached_until_expiry(shop, stripped, cache, mock_server):
    mock_server.reply = 404, b""
    assert not has_lines(symbolize_text_section(stripped, env=mock_server.env))
    mock_server.reply = 200, shop.read_bytes()
    assert not has_lines(symbolize_text_section(stripped, env=mock_server.env))
    assert mock_server.paths == [f"/buildid/{read_build_id(shop)}/debuginfo"]
    for marker in cache.glob("*.absent"):
        os.utime(marker, (0, time.time() - 3600))
    assert symbolize_text_section(stripped, env=mock_server.env) == symbolize_text_section(shop)


def test_sandboxed_uploader_downloads_and_caches(tmp_path, shop, stripped, cache, mock_server):
    mock_server.reply = 200, shop.read_bytes()
    spool = write_address_spool(tmp_path / "spool", stripped, get_code_addresses(stripped))
    with Mock() as receiver:
        bobbin("upload", spool, *receiver.options(), env=mock_server.env)
        assert "scramble" in repr(receiver.samples())
    assert sorted(file.suffix for file in cache.iterdir()) == [".debug", ".names"]


def test_debuginfod_error_and_wrong_build_id_are_not_cached(tmp_path, stripped, cache, mock_server):
    other = build_shop(tmp_path / "other", "-O1").read_bytes()
    for mock_server.reply, message in [((500, b""), "status 500"), ((200, other), "another file")]:
        locations, warning = symbolize_with_warning(stripped, env=mock_server.env)
        assert message in warning and get_inline_chains(locations) == {(None,)}
    assert list(cache.glob("*.debug")) == []


def count_bytes_read(program, addresses, log):
    trace = [require_program("strace"), "-e", "trace=pread64", "-s0", "-o", log]
    run(*trace, BOBBIN, "symbolize", "--exe", program, input=format_addresses(addresses))
    return sum(int(line.split()[-1]) for line in log.read_text().splitlines()[:-1])


@pytest.mark.unsanitized
def test_reading_stops_at_the_last_unit_needed(tmp_path):
    libc = find_large_binary("glibc")
    early, stub = (
        find_symbol_address(get_system_debug_path(libc), "iconv_open"),
        read_sections(libc)[".plt"][0] + 16,
    )
    stored = read_sections(get_system_debug_path(libc))[".debug_info"][2]
    assert count_bytes_read(libc, [early, stub], tmp_path / "log") < stored / 2


@pytest.mark.unsanitized
def test_a_warm_cache_reads_no_dwarf(tmp_path):
    libc = find_large_binary("glibc")
    addresses = get_code_addresses(libc, 200)
    assert count_bytes_read(libc, addresses[:100], tmp_path / "log") > 2_000_000
    assert count_bytes_read(libc, addresses[100:], tmp_path / "log") > 2_000_000
    assert count_bytes_read(libc, addresses, tmp_path / "log") < 100_000
    assert symbolize(libc, addresses).stdout == symbolize(libc, addresses, "--no-cache").stdout


def test_large_string_table_is_compressed_in_cache(tmp_path, cache):
    source = tmp_path / "long.c"
    lines = [f"int f{n}_{'x' * 50_000}(void) {{ return {n}; }}" for n in range(100)]
    source.write_text("\n".join([*lines, "int main(void) {}"]))
    program = build_shop(tmp_path, sources=[source])
    addresses = [address for address, size, _ in read_symbol_table(program) if size]
    cold = symbolize(program, addresses).stdout
    [file] = cache.iterdir()
    written = file.stat()
    assert len(cold) > 5_000_000 and written.st_size < 500_000
    assert symbolize(program, addresses).stdout == cold
    assert file.stat().st_mtime_ns == written.st_mtime_ns


def test_cache_disabled_unusable_or_under_home(tmp_path, shop, cache):
    expected = symbolize_text_section(shop, "--no-cache")
    assert not cache.exists()
    assert symbolize_text_section(shop, env={"XDG_CACHE_HOME": shop}) == expected
    assert symbolize_text_section(shop, env={"XDG_CACHE_HOME": "", "HOME": tmp_path}) == expected
    assert [file.stat().st_mode & 0o77 for file in tmp_path.glob(".cache/bobbin/*")] == [0]


def test_a_stripped_copy_does_not_poison_the_cache(tmp_path, shop, stripped):
    spool = write_address_spool(tmp_path / "spool", stripped, get_code_addresses(stripped))
    expected = clear_unsymbolized(symbolize_text_section(shop, "--no-cache"))
    assert (
        get_inline_chains(read_report_locations(spool))
        == get_inline_chains(symbolize_text_section(stripped))
        == {(None,)}
    )
    assert (
        read_report_locations(
            write_address_spool(tmp_path / "full", shop, get_code_addresses(shop))
        )
        == expected
    )

    debug = extract_debug_file(shop, get_build_id_path(tmp_path, shop))
    run("strip", "-g", debug)
    assert not has_lines(read_report_locations(spool, "--debug-dir", tmp_path))
    extract_debug_file(shop, debug)
    assert read_report_locations(spool, "--debug-dir", tmp_path) == expected


def test_rewriting_a_file_invalidates_cached_results(tmp_path, shop):
    program = Path(shutil.copy2(shop, tmp_path))
    assert INLINED in get_inline_chains(symbolize_text_section(program))
    program.write_bytes(shop.read_bytes().replace(b"scramble", b"shuffled"))
    shutil.copystat(shop, program)
    assert ("shuffled", "mix", "serve") in get_inline_chains(symbolize_text_section(program))


def test_truncated_or_corrupt_cache_file_yields_correct_results(shop, cache):
    addresses = get_code_addresses(shop)
    symbolize(shop, addresses[::2])
    expected = symbolize(shop, addresses).stdout
    [file] = cache.iterdir()
    original = file.read_bytes()
    for offset in range(0, len(original), len(original) // 40):
        for damaged in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 0x41]) + original[offset + 1 :],
        ):
            file.write_bytes(damaged)
            assert symbolize(shop, addresses).stdout == expected


def test_cache_survives_concurrent_and_killed_processes():
    libc = find_large_binary("glibc")
    addresses = get_code_addresses(libc, 3000)
    expected = symbolize(libc, addresses, "--no-cache").stdout.splitlines()

    def run_client(iteration):
        subset = slice(iteration * 100, iteration * 100 + 600)
        if iteration % 3:
            assert symbolize(libc, addresses[subset]).stdout.splitlines() == expected[subset]
            return
        command = [BOBBIN, "symbolize", "--exe", libc, *map(hex, addresses[subset])]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            time.sleep(iteration / 200)
            child.kill()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_client, range(24)))
    assert symbolize(libc, addresses).stdout.splitlines() == expected


def test_cache_evicts_least_recently_used_files_at_size_limit(tmp_path, shop, cache):
    limit = {"BOBBIN_CACHE_SIZE": "200K"}
    symbolize_text_section(shop, env=limit)
    [hot_file] = cache.iterdir()
    written = hot_file.stat().st_mtime_ns
    for number in range(20):
        symbolize_text_section(shutil.copy(shop, tmp_path / str(number)), env=limit)
        symbolize_text_section(shop, env=limit)
        assert sum(file.stat().st_size for file in cache.iterdir()) <= 200 * 1024
    assert 1 < len(list(cache.iterdir())) < 20 and hot_file.stat().st_mtime_ns == written
    result = symbolize(shop, [0], env={"BOBBIN_CACHE_SIZE": "lots"}, status=1)
    assert "BOBBIN_CACHE_SIZE" in result.stderr

"""The programs of `./dev bench stacks`: unmodified releases, each busy for about a CPU-second."""

import contextlib
import http.client
import random
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from stack_inputs import (
    get_server_root,
    install_debian_packages,
    install_maven_artifact,
    install_npm_packages,
    install_python_packages,
    make_text_block,
    write_audio,
    write_file,
    write_image,
    write_text,
    write_video,
)

from support import programs
from support.base import ROOT, WORKLOADS, run
from support.receivers import find_free_ports
from support.runtimes.dotnet import get_dotnet_sdk
from support.runtimes.erlang import get_erlang
from support.runtimes.lua import get_luacheck_command, get_nginx_command
from support.runtimes.node import get_node_path, get_typescript_directory
from support.toolchains import get_go_toolchain

LOOPBACK = "127.0.0.1"
PROGRAMS = {}


@dataclass
class Workload:
    command: list
    env: dict = field(default_factory=dict)
    stdin: str = ""
    # For a server: sends a batch of requests, or raises ConnectionRefusedError.
    send_requests: Callable | None = None


@dataclass
class Program:
    category: str
    packages: list  # Debian's
    create: Callable  # returns a Workload, given its working directory
    is_native: bool  # gdb can unwind most of it

    def prepare(self, directory):
        install_debian_packages(*self.packages)
        workload = self.create(directory)
        return workload if isinstance(workload, Workload) else Workload(workload)


def register_program(category, packages="", is_native=False):
    """Registers a function that returns a Workload or a command, under the function's name."""

    def register(create):
        name = create.__name__.removeprefix("create_").replace("_", "-")
        PROGRAMS[name] = Program(category, packages.split(), create, is_native)
        return create

    return register


def make_python_workload(packages, setup, statement, env=None):
    """Runs `setup`, and repeats `statement` for a CPU-second."""
    loop = "import time\nend = time.process_time() + 1\nwhile time.process_time() < end:"
    env = {"PYTHONPATH": install_python_packages(*packages.split()), **(env or {})}
    return Workload(["/usr/bin/python3", "-c", f"{setup}\n{loop} {statement}"], env)


def make_http_client(port, path, request_count, tls=False):
    def send_requests():
        if tls:
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(LOOPBACK, port, context=context)
        else:
            connection = http.client.HTTPConnection(LOOPBACK, port)
        with contextlib.closing(connection):
            for _ in range(request_count):
                connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
                response = connection.getresponse()
                assert response.read() and response.status == 200, response.status

    return send_requests


def make_pipelining_client(port, commands):
    """The last of `commands` makes the server close the connection."""

    def send_requests():
        with socket.create_connection((LOOPBACK, port)) as connection:
            connection.sendall(commands)
            while connection.recv(1 << 20):
                pass

    return send_requests


# ---- Databases


@register_program("database")
def create_postgresql_jit(directory):
    programs_directory = get_server_root() / "usr/lib/postgresql/15/bin"
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]  # it refuses to run as root
    data = directory / "data"
    run(*as_user, programs_directory / "initdb", "--no-sync", "--no-locale", "-U", "bench", data)
    query = "select sum(n * 3 + n % 7), count(*) from generate_series(1, 1500) n, "
    query += "generate_series(1, 5000) m where (n + m) % 3 <> 1\n"
    server = [programs_directory / "postgres", "--single", "-D", data, "-c", "jit_above_cost=0"]
    return Workload([*as_user, *server, "postgres"], stdin=query)


@register_program("database", "sqlite3", is_native=True)
def create_sqlite(directory):
    query = "select value % 1000 as k, sum(value * 1.5), max(hex(value)) "
    query += "from generate_series(1, 600000) group by k order by 2"
    return ["sqlite3", ":memory:", query]


@register_program("database", "mariadb-server-core", is_native=True)
def create_mariadb(directory):
    (directory / "data").mkdir()
    options = ["--no-defaults", "--bootstrap", "--user=root", f"--datadir={directory}/data"]
    statements = "create database bench;\nuse bench;\n"
    statements += "create table t (n int primary key, s char(40), key(s)) engine=InnoDB;\n"
    statements += "insert into t select seq, sha1(seq) from seq_1_to_100000;\n"
    return Workload(["/usr/sbin/mariadbd", *options], stdin=statements)


@register_program("database", "redis-tools", is_native=True)
def create_redis(directory):
    [port] = find_free_ports(1)
    server = directory / "redis-server"  # the program's name selects its mode
    server.symlink_to("/usr/bin/redis-check-rdb")
    script = "for i = 1, 2000 do redis.call('zadd', 'z', math.random(), i) end"
    commands = "".join(f"SET k{i} {i}\r\nLPUSH l {i}\r\n" for i in range(2000))
    commands += f'EVAL "{script}" 0\r\nSORT l LIMIT 0 1\r\nDEL l\r\nQUIT\r\n'
    command = [server, "--bind", LOOPBACK, "--port", port, "--save", ""]
    return Workload(command, send_requests=make_pipelining_client(port, commands.encode()))


@register_program("database")
def create_memcached(directory):
    [port] = find_free_ports(1)
    commands = "".join(f"set k{i} 0 0 5 noreply\r\nvalue\r\nget k{i}\r\n" for i in range(2000))
    command = [get_server_root() / "usr/bin/memcached", "-u", "root", "-l", LOOPBACK, "-p", port]
    client = make_pipelining_client(port, f"{commands}quit\r\n".encode())
    return Workload(command, send_requests=client)


@register_program("database", "rocksdb-tools", is_native=True)
def create_rocksdb(directory):
    pairs = "".join(
        f"{line[:16]}{i} ==> {line}\n"
        for i, line in enumerate(make_text_block().decode().splitlines() * 20)
    )
    command = ["ldb", f"--db={directory}/db", "--create_if_missing", "load", "--compact"]
    return Workload(command, stdin=pairs)


@register_program("database")
def create_duckdb(directory):
    query = "select n % 1000, sum(n), max(md5(n::text)) from range(300000) t(n) group by 1"
    return make_python_workload(
        "duckdb==1.1.3", "import duckdb", f"duckdb.sql({query!r}).fetchall()"
    )


@register_program("database", "openjdk-17-jdk-headless")
def create_h2(directory):
    jar = install_maven_artifact("com.h2database:h2:2.2.224")
    statements = "create table t as select x, rand() r from system_range(1, 20000); "
    statements += "select max(r) from t group by mod(x, 10)"
    options = ["-url", "jdbc:h2:mem:", "-sql", statements]
    return ["java", "-cp", jar, "org.h2.tools.Shell", *options]


# ---- Servers and frameworks


@register_program("server", "openssl", is_native=True)
def create_nginx(directory):
    [port] = find_free_ports(1)
    write_file(directory / "index.html", make_text_block()[:50_000])
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    run("openssl", *request, "-keyout", "key", "-out", "certificate", cwd=directory)
    paths = "".join(
        f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = f"""daemon off; master_process off; pid pid; events {{}}
        http {{ {paths} access_log log; gzip on; server {{ listen {LOOPBACK}:{port} ssl; root .;
        ssl_certificate certificate; ssl_certificate_key key; }} }}"""
    options = ["-p", directory, "-e", "stderr", "-c", write_file(directory / "config", config)]
    command = [get_server_root() / "usr/sbin/nginx", *options]
    return Workload(command, send_requests=make_http_client(port, "/", 10, tls=True))


@register_program("server")
def create_nginx_lua(directory):
    return Workload(*get_nginx_command(directory))


DJANGO_APPLICATION = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.template import Context, Engine
from django.urls import path
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="bench")
page = Engine().from_string("{% for n in rows %}<p>{{ n|add:1|floatformat }}{% endfor %}")
urlpatterns = [path("", lambda request: HttpResponse(page.render(Context({"rows": range(300)}))))]
application = get_wsgi_application()
"""


@register_program("framework")
def create_django_gunicorn(directory):
    [port] = find_free_ports(1)
    write_file(directory / "site_module.py", DJANGO_APPLICATION)
    env = {"PYTHONPATH": install_python_packages("django==5.1.4", "gunicorn==23.0.0")}
    options = ["--bind", f"{LOOPBACK}:{port}", "--threads", 2, "site_module"]
    command = ["/usr/bin/python3", "-m", "gunicorn", *options]
    return Workload(command, env, send_requests=make_http_client(port, "/", 10))


EXPRESS_APPLICATION = """
const React = require('react'), server = require('react-dom/server');
const Row = ({n}) => React.createElement('p', null, `row ${n}`);
const makeRows = () => Array.from({length: 1000}, (_, n) => React.createElement(Row, {n, key: n}));
require('express')().get('/', (_, response) => response.send(server.renderToString(makeRows())))
  .listen(Number(process.argv[1]), '127.0.0.1');
"""


@register_program("framework")
def create_express_react(directory):
    [port] = find_free_ports(1)
    env = {"NODE_PATH": install_npm_packages("express@4.21.2", "react@18.3.1", "react-dom@18.3.1")}
    command = [get_node_path(), "-e", EXPRESS_APPLICATION, port]
    return Workload(command, env, send_requests=make_http_client(port, "/", 10))


@register_program("framework", "ruby-sinatra")
def create_sinatra(directory):
    script = """require 'sinatra/base'
        app = Sinatra.new { get('/:n') { erb '<% 50.times do |i| %><%= i %><% end %>' } }
        Rack::MockRequest.new(app).get('/1') while Process.times.utime < 1"""
    return ["ruby", "-e", script]


@register_program("framework", "php8.2-cli php-twig")
def create_twig(directory):
    script = """require 'Twig/autoload.php';
        while (getrusage()['ru_utime.tv_sec'] < 1) {
            $text = '{% for n in 1..200 %}{{ n|number_format|upper }}{% endfor %}' . rand();
            (new Twig\\Environment(new Twig\\Loader\\ArrayLoader(['t' => $text])))->render('t');
        }"""
    return ["php", "-r", script]


@register_program("framework", "libmojolicious-perl")
def create_mojolicious(directory):
    [port] = find_free_ports(1)
    script = """use Mojolicious::Lite; app->log->level('error');
        get '/' => {inline => '<%= link_to $_ => "/$_" %>' =~ s/.*/<% for (1..30) { %>$&<% } %>/r};
        app->start"""
    command = ["perl", "-e", script, "daemon", "-l", f"http://{LOOPBACK}:{port}"]
    return Workload(command, send_requests=make_http_client(port, "/", 10))


@register_program("framework")
def create_mnesia(directory):
    script = """mnesia:start(), mnesia:create_table(t, []),
        [mnesia:transaction(fun() -> mnesia:write({t, N, N}) end) || N <- lists:seq(1, 15000)],
        halt()"""
    return [get_erlang().root / "bin" / "erl", "-noshell", "-eval", script]


# ---- Cryptography


@register_program("cryptography", "openssl", is_native=True)
def create_openssl_aes_gcm(directory):
    with open(directory / "zeros", "wb") as zeros:
        zeros.truncate(600 << 20)
    key = ["-secretkey", "11" * 16, "-secretkeyid", "01"]
    options = ["-aes-128-gcm", "-binary", "-stream", "-outform", "DER", "-in", "zeros"]
    return ["openssl", "cms", "-encrypt", *key, *options]


@register_program("cryptography", "openssl")
def create_openssl_rsa(directory):
    return ["openssl", "speed", "-seconds", 1, "rsa2048"]


@register_program("cryptography", "gpg")
def create_gpg(directory):
    options = ["--homedir", directory, "--no-autostart", "--print-mds"]
    return ["gpg", *options, *[write_text(directory, 10)] * 4]


# ---- Compression and search


@register_program("compression", "zstd")
def create_zstd(directory):
    run("zstd", "-1", write_text(directory, 10))
    return ["zstd", "-q", "-t", *[directory / "text.zst"] * 50]


@register_program("compression", "xz-utils", is_native=True)
def create_xz(directory):
    return ["xz", "-k", write_text(directory, 2)]


@register_program("compression", "isal")
def create_igzip(directory):
    return ["igzip", "-3", "-c", *[write_text(directory, 10)] * 10]


@register_program("compression", "brotli", is_native=True)
def create_brotli(directory):
    return ["brotli", "-q", 9, write_text(directory, 2)]


@register_program("compression", "7zip", is_native=True)
def create_7zip(directory):
    return ["7zz", "a", "-pbench", "archive.7z", write_text(directory, 2)]


@register_program("search", "grep")
def create_grep_pcre2(directory):
    rng = random.Random(1)
    lines = ("".join(rng.choices("abcdefgh ", k=200)) for _ in range(10_000))
    text = write_file(directory / "text", "\n".join(lines))
    return ["grep", "-cP", r"(\w+)\s.*\1\s.*\1\s.*z\d|(\w{3}).*\2.*\2.*\2.*\2", text]


@register_program("search", "ripgrep", is_native=True)
def create_ripgrep(directory):
    return ["rg", "-c", r"\b\w+ed \w{7} [a-m]+\b", *[write_text(directory, 10)] * 25]


# ---- Codecs


@register_program("codec", "x264")
def create_x264(directory):
    return ["x264", "--quiet", "-o", "video.264", write_video(directory, 12)]


@register_program("codec", "x265")
def create_x265(directory):
    return ["x265", "--preset", "fast", "-o", "video.265", write_video(directory, 6)]


@register_program("codec", "vpx-tools")
def create_vp9(directory):
    options = ["--codec=vp9", "--good", "--cpu-used=4", "--passes=1"]
    return ["vpxenc", "-q", *options, "-o", "video.webm", write_video(directory, 6)]


def get_av1_encoder_command(directory, frame_count):
    return [
        "SvtAv1EncApp",
        "--preset",
        10,
        "-i",
        write_video(directory, frame_count),
        "-b",
        "video.ivf",
    ]


@register_program("codec", "svt-av1")
def create_svt_av1(directory):
    return get_av1_encoder_command(directory, 15)


@register_program("codec", "dav1d svt-av1")
def create_dav1d(directory):
    run(*get_av1_encoder_command(directory, 10), cwd=directory)
    video, header_size = (directory / "video.ivf").read_bytes(), 32
    frame_count = (10 * 10).to_bytes(4, "little")
    video = video[:24] + frame_count + video[28:header_size] + video[header_size:] * 10
    return ["dav1d", "-q", "--muxer", "null", "-i", write_file(directory / "long.ivf", video)]


@register_program("codec", "x264")
def create_ffmpeg_pyav(directory):
    run(
        "x264", "--preset", "veryfast", "-o", "video.264", write_video(directory, 15), cwd=directory
    )
    statement = "[f.reformat(320, 180, 'rgb24') for f in av.open('video.264').decode()]"
    return make_python_workload("av==13.1.0", "import av", statement)


@register_program("codec", "libjpeg-turbo-progs")
def create_libjpeg_turbo(directory):
    return ["cjpeg", "-progressive", "-outfile", "image.jpg", write_image(directory, 4000, 4000)]


@register_program("codec", "flac", is_native=True)
def create_flac(directory):
    options = ["--endian=little", "--sign=signed", "--channels=1", "--bps=16"]
    return ["flac", "-s", "-8", *options, "--sample-rate=44100", write_audio(directory, 250)]


# ---- Numerical and machine learning libraries

NUMPY = "numpy==2.1.3"
ONE_THREAD = {"OPENBLAS_NUM_THREADS": 1}  # idle threads would spin


@register_program("numerical")
def create_numpy_openblas(directory):
    setup = "import numpy as np\na = np.random.rand(400, 400)"
    env = {"OPENBLAS_CORETYPE": "Haswell", **ONE_THREAD}
    return make_python_workload(NUMPY, setup, "np.linalg.solve(a @ a, np.sort(a))", env)


@register_program("numerical")
def create_numba(directory):
    setup = "import math, numba\n@numba.njit\ndef add_sines(n):\n total = 0.0\n"
    setup += " for i in range(n): total += math.sin(i)\n return total\nadd_sines(1)"
    return make_python_workload(f"numba==0.61.0 {NUMPY}", setup, "add_sines(10**6)", ONE_THREAD)


@register_program("numerical")
def create_scikit_learn(directory):
    setup = "import numpy as np\nfrom sklearn.ensemble import HistGradientBoostingRegressor as M\n"
    setup += "x = np.random.rand(5000, 20)"
    env = {"OMP_NUM_THREADS": 1, **ONE_THREAD}
    statement = "M(max_iter=20).fit(x, x.sum(1))"
    return make_python_workload(f"scikit-learn==1.5.2 {NUMPY}", setup, statement, env)


# ---- Compilers


@register_program("compiler", "g++", is_native=True)
def create_gcc(directory):
    return ["g++", "-O0", *programs.cxx_compile(directory)[2:]]


@register_program("compiler", "clang-19", is_native=True)
def create_clang(directory):
    return ["clang-19", "-O2", "-D_GNU_SOURCE", "-I", ROOT, "-c", ROOT / "format" / "decoder.c"]


@register_program("compiler", "lua5.4 lua-check")
def create_luacheck(directory):
    return Workload(*get_luacheck_command("lua5.4", 60))


@register_program("compiler")
def create_gofmt(directory):
    root = get_go_toolchain().path.resolve().parents[1]
    return [root / "bin" / "gofmt", "-l", root / "src" / "net" / "http"]


@register_program("compiler")
def create_typescript(directory):
    source = write_file(directory / "main.ts", "export const sizes = ['a'].map(s => s.length);")
    compiler = get_typescript_directory() / "lib" / "tsc.js"
    return [get_node_path(), "--use-largepages=silent", compiler, "--lib", "es2020", source]


@register_program("compiler")
def create_roslyn(directory):
    sdk = get_dotnet_sdk()
    sources = ["-t:library", WORKLOADS / "dotnet" / "Scenarios.cs"]
    return sdk.get_command(*sdk.get_compiler_arguments(directory / "out.dll", *sources))


# ---- Browser engines and other JITs

JAVASCRIPT = """
const rows = Array.from({length: 2000}, (_, id) => ({id, name: 'row' + id * 7919 % 1000}));
const fibonacci = n => n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
for (let i = 0; i < 25; i++) {
  const copy = JSON.parse(JSON.stringify(rows)).sort((a, b) => a.name < b.name ? -1 : 1);
  copy.filter(row => /w(\\d)\\1/.test(row.name)).map(row => fibonacci(row.id % 18));
}
"""


@register_program("JIT", "libjavascriptcoregtk-4.0-bin")
def create_javascriptcore(directory):
    return ["jsc", *[write_file(directory / "main.js", f"{{{JAVASCRIPT}}}")] * 5]


@register_program("JIT", "gjs")
def create_spidermonkey(directory):
    return ["gjs", write_file(directory / "main.js", JAVASCRIPT)]


@register_program("JIT", "luajit")
def create_luajit(directory):
    script = """while os.clock() < 1 do
        local rows, sum = {}, 0
        for i = 1, 5000 do rows[i] = tostring(i * 7919 % 1000) end
        table.sort(rows)
        for i = 1, 1e6 do sum = sum + math.sqrt(i) end
    end"""
    return ["luajit", "-e", script]


@register_program("JIT", "luajit lua-check")
def create_luacheck_luajit(directory):
    return Workload(*get_luacheck_command("luajit", 60))


@register_program("JIT", "guile-3.0")
def create_guile(directory):
    script = """(use-modules (system base compile))
        ((compile '(lambda () (let f ((n 36)) (if (< n 2) n (+ (f (- n 1)) (f (- n 2))))))))"""
    return ["guile-3.0", "-c", script]


WASM_MODULE = """(module (func $f (export "f") (param i32) (result i32)
  (if (result i32) (i32.lt_s (local.get 0) (i32.const 2)) (then (local.get 0))
    (else (i32.add (call $f (i32.sub (local.get 0) (i32.const 1)))
                   (call $f (i32.sub (local.get 0) (i32.const 2))))))))"""


@register_program("JIT")
def create_wasmtime(directory):
    setup = "from wasmtime import Instance, Module, Store\nstore = Store()\n"
    setup += f"f = Instance(store, Module(store.engine, {WASM_MODULE!r}), []).exports(store)['f']"
    return make_python_workload("wasmtime==27.0.2", setup, "f(store, 30)")

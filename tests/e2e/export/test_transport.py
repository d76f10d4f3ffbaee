"""The export transport: settings, secrets, TLS, proxies and response handling."""

import email.utils
import select
import socket
import socketserver
import threading
import time

import pytest
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceResponse,
)

from support.base import BOBBIN, bobbin, require_program, require_root, run
from support.receivers import PROTOCOLS, Collector, Mock, Reply, find_free_ports
from support.uploading import (
    fill_spool,
    get_received_times,
    list_segments,
    read_metrics,
    read_sample_times,
    upload_once,
)

PATH = "/v1development/profiles"
OTEL = "OTEL_EXPORTER_OTLP_"
SECRET = "s3cr3t-t0ken"
TEXT = {"Content-Type": "text/plain"}


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def recorded(spool):
    return fill_spool(spool, [1])


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Self-signed certificates and their keys: server, client and untrusted."""
    directory = tmp_path_factory.mktemp("pem")
    for name in "server", "client", "untrusted":
        run(
            *(require_program("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-out", directory / f"{name}.crt", "-keyout", directory / f"{name}.key"),
        )
    return lambda name: str(directory / name)


def make_server_tls(pem, **overrides):
    return {"cert_file": pem("server.crt"), "key_file": pem("server.key"), **overrides}


def check_disposition(disposition, spool, recorded, receiver, options, code):
    """`receiver` fails the first request with `code`, and accepts later ones."""
    result = upload_once(spool, *options, status=0 if disposition == "retried" else 1)
    assert str(code) in result.stderr or not result.returncode
    assert {
        "retried": get_received_times(receiver),
        "rejected": read_sample_times(spool, "rejected"),
        "kept": read_sample_times(spool, "ready"),
    } == {name: recorded if name == disposition else {} for name in ("retried", "rejected", "kept")}
    if disposition == "rejected":
        (reason,) = (spool / "rejected").glob("*.reason")
        assert str(code) in reason.read_text() and "no, thanks" in reason.read_text()


def make_status_cases(**dispositions):
    return [(code, disposition) for disposition, codes in dispositions.items() for code in codes]


@pytest.mark.parametrize(
    ("status", "disposition"),
    make_status_cases(
        retried=[408, 413, 420, 429, 502, 503, 504, 507, 509, 529] + [500, 506, 508, 510, 599],
        kept=[301, 302, 307, 308, 401, 402, 403, 404, 405, 406, 407, 410, 414, 415, 421, 426]
        + [431, 501, 505, 511],
        rejected=[400, 409, 411, 412, 416, 417, 418, 422, 423, 424, 425, 428, 451],
    ),
)
def test_http_status_classification(spool, recorded, status, disposition):
    with Mock(Reply(status, b"no, thanks\n", TEXT)) as mock:
        check_disposition(disposition, spool, recorded, mock, mock.options(), status)


@pytest.mark.parametrize(
    ("code", "disposition"),
    make_status_cases(
        retried=[1, 2, 4, 8, 10, 11, 13, 14, 15], kept=[5, 7, 12, 16], rejected=[3, 6, 9]
    ),
)
def test_grpc_status_classification(tmp_path, spool, recorded, code, disposition):
    with Collector(tmp_path, refusals=[{"code": code, "message": "no, thanks é"}]) as collector:
        check_disposition(
            disposition, spool, recorded, collector, collector.options("grpc"), f"status {code} "
        )


@pytest.mark.parametrize("status", [200, 202, 204])
def test_2xx_status_delivers_request_with_otlp_headers(spool, recorded, status):
    with Mock(Reply(status)) as mock:
        upload_once(spool, *mock.options())
    (exchange,) = mock.exchanges
    assert exchange.path == PATH
    assert exchange.headers["Content-Type"] == "application/x-protobuf"
    assert exchange.headers["Content-Encoding"] == "gzip"
    assert exchange.headers["User-Agent"].startswith("bobbin/")
    assert exchange.headers.get_all("OTLP-Profiles-Development-Version") == ["1"]
    assert get_received_times(mock) == recorded and not list_segments(spool, "ready")


def test_html_reply_with_status_200_is_a_configuration_error(spool, recorded):
    with Mock(Reply(200, b"<h1>Welcome</h1>", {"Content-Type": "text/html"})) as mock:
        assert "--endpoint" in upload_once(spool, *mock.options(), status=1).stderr
    assert read_sample_times(spool, "ready") == recorded


def test_an_oversized_reply_is_not_retried(spool, recorded):
    with Mock(Reply(200, bytes(5 << 20))) as mock:
        assert "reply is too large" in upload_once(spool, *mock.options(), status=1).stderr
    assert len(mock.exchanges) == 1 and read_sample_times(spool, "rejected") == recorded


def test_retry_after_in_seconds_is_honoured(spool, recorded):
    with Mock(Reply(429, headers={"Retry-After": "1"})) as mock:
        upload_once(spool, *mock.options())
    first, second = mock.exchanges
    assert second.time - first.time >= 1 and second.body == first.body


def test_once_exits_if_retry_after_exceeds_retry_timeout(spool, recorded):
    date = email.utils.formatdate(time.time() + 1800, usegmt=True)
    with Mock(Reply(503, headers={"Retry-After": date})) as mock:
        upload_once(spool, *mock.options(), status=75)
    assert len(mock.exchanges) == 1 and read_sample_times(spool, "ready") == recorded


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_collector_retry_info_delay_is_honoured(tmp_path, spool, recorded, protocol):
    with Collector(tmp_path, refusals=[{"code": 8, "retry_ms": 90_000}]) as collector:
        upload_once(spool, *collector.options(protocol), status=75)
        assert not collector.requests() and read_sample_times(spool, "ready") == recorded


def make_partial_success(rejected, message):
    response = {"rejected_profiles": rejected, "error_message": message}
    return Reply(body=ExportProfilesServiceResponse(partial_success=response).SerializeToString())


def test_partial_success_moves_segments_to_rejected_without_retry(spool):
    recorded = fill_spool(spool)
    with Mock(make_partial_success(2, "quota")) as mock:
        log = upload_once(spool, *mock.options(), status=1).stderr
    assert "refused 2 of the profiles" in log and "quota" in log
    assert len(mock.exchanges) == 1 and read_sample_times(spool, "rejected") == recorded
    assert read_metrics(spool)['bobbin_upload_requests_total{outcome="partly_refused"}'] == 1


def test_rate_limit_in_a_partial_success_switches_to_one_profile_per_request(spool):
    fill_spool(spool, range(1, 13), count=100)
    replies = [make_partial_success(1, "quota")] * 2
    with Mock(*replies) as mock:
        upload_once(spool, *mock.options(), "--max-request-size", "24K", status=1)
    first, *others = ({id(s.profile) for s in exchange.samples} for exchange in mock.exchanges)
    assert len(first) > 1 and {len(profiles) for profiles in others} == {1}
    assert len(list_segments(spool, "rejected")) == len(first)


def test_warning_in_success_response_is_logged_escaped(spool, recorded):
    with Mock(make_partial_success(0, "old \x1b[31m schema")) as mock:
        assert r"old \x1b[31m schema" in upload_once(spool, *mock.options()).stderr
    assert not list(spool.glob("*/*.seg"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_unreachable_receiver_leaves_segments_queued(spool, recorded, protocol):
    options = "--endpoint", f"http://127.0.0.1:{find_free_ports(1)[0]}", "--protocol", protocol
    log = upload_once(spool, *options, "--retry-for", "300ms", status=75).stderr
    assert "20 samples stay" in log and read_sample_times(spool, "ready") == recorded


@pytest.mark.parametrize(
    ("reply", "timeout", "copies"),
    [
        pytest.param(Reply(delay_s=0.5), "1m", 1, id="slow"),
        pytest.param(Reply(delay_s=600, stored=False), "1s", 1, id="hangs"),
        pytest.param(Reply(None), "1m", 1, id="drops"),
        pytest.param(Reply(None, stored=True), "1m", 2, id="stores, then drops"),
        pytest.param(
            Reply(headers={"Content-Length": 9, "Connection": "close"}), "1m", 2, id="truncated"
        ),
    ],
)
def test_transport_faults_lose_no_samples(spool, recorded, reply, timeout, copies):
    with Mock(reply) as mock:
        upload_once(spool, *mock.options(), "--timeout", timeout)
    assert get_received_times(mock) == dict.fromkeys(recorded, copies)
    assert not list_segments(spool, "ready")


def test_hung_grpc_request_times_out_and_is_retried(tmp_path, spool, recorded):
    with Collector(tmp_path, refusals=[{"code": 13, "sleep_ms": 600_000}]) as collector:
        upload_once(spool, *collector.options("grpc"), env={OTEL + "TIMEOUT": 1000})
        assert get_received_times(collector) == recorded


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("security", ["cleartext", "tls", "mutual"])
def test_collector_accepts_cleartext_tls_and_mutual_tls(tmp_path, spool, pem, protocol, security):
    recorded = fill_spool(spool, count=200)
    tls, options = None, ["--compression", "none"]
    if security != "cleartext":
        tls, options = make_server_tls(pem), ["--ca-file", pem("server.crt")]
    if security == "mutual":
        tls["client_ca_file"] = pem("client.crt")
        options += "--cert-file", pem("client.crt"), "--key-file", pem("client.key")
    with Collector(tmp_path, tls=tls) as collector:
        upload_once(spool, *collector.options(protocol), *options, "--max-request-size", "8K")
        assert len(collector.requests()) > 3 and get_received_times(collector) == recorded


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_wrong_certificate_or_url_leaves_segments_queued(tmp_path, spool, recorded, pem, protocol):
    trust = {OTEL + "CERTIFICATE": pem("server.crt")}

    def make_client_env(name):
        return {
            OTEL + "CLIENT_CERTIFICATE": pem(f"{name}.crt"),
            OTEL + "CLIENT_KEY": pem(f"{name}.key"),
        }

    with Collector(
        tmp_path, tls=make_server_tls(pem, client_ca_file=pem("client.crt"))
    ) as collector:
        valid_env, url = trust | make_client_env("client"), collector.url(protocol)
        (other,) = set(PROTOCOLS) - {protocol}
        for endpoint, env in [
            (url, make_client_env("client")),
            (url, valid_env | {OTEL + "CERTIFICATE": pem("untrusted.crt")}),
            (url, trust),
            (url, trust | make_client_env("untrusted")),
            (url.replace("127.0.0.1", "localhost"), valid_env),
            (url.replace("https", "http"), {}),
            (url + "/elsewhere", valid_env),
            (collector.url(other), valid_env),
        ]:
            options = "--endpoint", endpoint, "--protocol", protocol, "--retry-for", "1ms"
            result = upload_once(spool, *options, env=env, status=None)
            assert result.returncode in (1, 75) and "check " in result.stderr, result.stderr
            assert read_sample_times(spool, "ready") == recorded, result.stderr
        upload_once(spool, *collector.options(protocol), env=valid_env)
        assert get_received_times(collector) == recorded


@pytest.mark.parametrize(
    ("env", "options", "path"),
    [
        ({"ENDPOINT": "URL/base/"}, [], "/base" + PATH),
        ({"ENDPOINT": " URL\r\n", "PROFILES_ENDPOINT": ""}, [], PATH),
        ({"ENDPOINT": "URL/no", "PROFILES_ENDPOINT": "URL/exact"}, [], "/exact"),
        ({"PROFILES_ENDPOINT": "URL"}, [], "/"),
        ({"PROFILES_ENDPOINT": "URL/no"}, ["--endpoint", "URL/a?key=1"], f"/a{PATH}?key=1"),
        (
            {"PROTOCOL": "grpc", "PROFILES_PROTOCOL": "HTTP/Protobuf"},
            ["--endpoint=URL" + PATH],
            PATH,
        ),
    ],
)
def test_endpoint_precedence_and_path_resolution(spool, recorded, env, options, path):
    with Mock() as mock:
        env = {OTEL + name: value.replace("URL", mock.url) for name, value in env.items()}
        upload_once(spool, *(option.replace("URL", mock.url) for option in options), env=env)
    assert [exchange.path for exchange in mock.exchanges] == [path]


def test_grpc_endpoint_without_scheme_uses_tls_unless_insecure(tmp_path, spool, recorded):
    with Collector(tmp_path) as collector:
        env = {OTEL + "PROTOCOL": "grpc", OTEL + "ENDPOINT": collector.url("grpc")[7:]}
        assert "https://" in upload_once(spool, "--retry-for", "1ms", env=env, status=None).stderr
        upload_once(spool, env=env | {OTEL + "INSECURE": "True"})
        assert get_received_times(collector) == recorded


@pytest.mark.parametrize(("protocol", "port"), [("http/protobuf", 4318), ("grpc", 4317)])
def test_default_endpoints(spool, recorded, protocol, port):
    require_root()
    command = BOBBIN, "upload", spool, "--protocol", protocol, "--retry-for", "1ms"
    log = run(require_program("unshare"), "--net", *command, status=75).stderr
    assert f"cannot send to http://localhost:{port}" in log


def test_header_and_resource_attribute_precedence(tmp_path, spool, recorded):
    file = tmp_path / "headers"
    file.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n Authorization : Basic YQ== \r\nb=2:2\r\nc: file")
    env = {
        OTEL + "HEADERS": "B=env, d = x%2Cy%20z,,otlp-profiles-development-version=2,e=",
        OTEL + "COMPRESSION": "none",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=no,team=a%3Db,zone=no,host.name=alias",
        "OTEL_SERVICE_NAME": "checkout",
    }
    with Mock() as mock:
        options = "--header-file", file, "--header", "C: option", "--resource", "zone=z1"
        upload_once(spool, *mock.options(), *options, env=env)
    headers, resource = mock.exchanges[0].headers, mock.samples()[0].resource
    names = "authorization b c d e otlp-profiles-development-version".split()
    expected = ["Basic YQ==", "2:2", "option", "x,y z", "", "1"]
    assert [headers.get_all(name) for name in names] == [[value] for value in expected]
    assert "Content-Encoding" not in headers
    keys = "service.name", "team", "zone", "host.name"
    assert [resource[key] for key in keys] == ["checkout", "a=b", "z1", "alias"]


def test_invalid_environment_variables_are_ignored_with_a_warning(spool, recorded):
    invalid = {"PROTOCOL": "http/json", "PROFILES_COMPRESSION": "zstd", "TIMEOUT": "-1"}
    env = {OTEL + name: value for name, value in (invalid | {"COMPRESSION": "none"}).items()}
    with Mock() as mock:
        log = upload_once(spool, "--endpoint", mock.url, env=env).stderr
    assert all(f"ignoring {OTEL}{name}:" in log for name in invalid)
    assert (
        get_received_times(mock) == recorded and "Content-Encoding" not in mock.exchanges[0].headers
    )

    env = {OTEL + "PROFILES_INSECURE": "1", OTEL + "INSECURE": "true"}
    options = "--dry-run", "--protocol", "grpc", "--endpoint", "127.0.0.1:1"
    result = upload_once(spool, *options, env=env)
    assert "as false" in result.stderr and "https://127.0.0.1:1" in result.stdout


def test_malformed_resource_attributes_variable_is_ignored_entirely(spool, recorded):
    with Mock() as mock:
        log = upload_once(spool, *mock.options(), env={"OTEL_RESOURCE_ATTRIBUTES": "a=1,b"}).stderr
    assert "item 2" in log and "a" not in mock.samples()[0].resource


@pytest.mark.parametrize("status", [401, 400])
def test_secrets_are_redacted_from_logs_and_reason_files(spool, recorded, status):
    with Mock(Reply(status, f"who is {SECRET}? {'.' * 670}{SECRET}".encode(), TEXT)) as mock:
        url = mock.url.replace("//", f"//me:{SECRET}@") + f"/?key={SECRET}"
        options = "--endpoint", url, "--header", f"Authorization: Bearer {SECRET}"
        log = upload_once(spool, *options, status=1).stderr
    assert "who is" in log
    assert SECRET[:4] not in log + "".join(path.read_text() for path in spool.glob("*/*.reason"))


@pytest.mark.parametrize(
    ("options", "env", "expected_message"),
    [
        (["--header", SECRET], {}, "--header number 1"),
        (["--header", f"Bearer {SECRET}=="], {}, "header number 1"),
        ([], {"HEADERS": f"a=b,{SECRET}"}, "item 2 of " + OTEL + "HEADERS"),
        ([], {"HEADERS": f"a={SECRET}%0D%0Ab: c"}, "line break"),
        (["--endpoint", "localhost:4318"], {}, "http:// or https://"),
        (["--endpoint", "http://"], {}, "must be a URL"),
        (["--endpoint", "file:///etc/passwd"], {}, "http:// or https://"),
        (["--protocol", "http/json"], {}, "http/protobuf or grpc"),
        (["--key-file", "/dev/null"], {}, "--cert-file"),
        (["--max-request-size", "1G"], {}, "1K to 64M"),
        (["--since", "1h"], {}, "for a replay"),
        (["other"], {}, "not both"),
    ],
)
def test_invalid_settings_are_usage_errors(spool, recorded, options, env, expected_message):
    env = {OTEL + name: value for name, value in env.items()}
    log = upload_once(spool, "--dry-run", *options, env=env, status=2).stderr
    assert expected_message in log and SECRET not in log


def test_http_proxy_and_no_proxy_are_honoured(spool, recorded):
    with Mock() as proxy, Mock() as receiver:
        env = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        bobbin("upload", spool, *receiver.options(), env=env)
        bobbin("upload", spool, *receiver.options(), env=env | {"no_proxy": "127.0.0.1"})
    assert [exchange.path for exchange in proxy.exchanges] == [receiver.url + PATH]
    assert get_received_times(proxy) == get_received_times(receiver) == recorded


class Tunnel(socketserver.BaseRequestHandler):
    """An HTTP CONNECT proxy that connects only to loopback."""

    def handle(self):
        method, target, _ = self.request.recv(4096).decode().split(maxsplit=2)
        self.server.requests.append((method, target))
        with socket.create_connection(("127.0.0.1", int(target.split(":")[-1]))) as upstream:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: self.request, self.request: upstream}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@pytest.mark.parametrize(
    ("protocol", "scheme"), [("http/protobuf", "https"), ("grpc", "https"), ("grpc", "http")]
)
def test_tls_and_grpc_are_tunnelled_with_connect(tmp_path, spool, recorded, pem, protocol, scheme):
    with (
        Collector(tmp_path, tls=make_server_tls(pem) if scheme == "https" else None) as collector,
        socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as proxy,
    ):
        proxy.requests = []
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        env = {f"{scheme}_proxy": f"http://127.0.0.1:{proxy.server_address[1]}"}
        env |= {"no_proxy": "", "NO_PROXY": "", OTEL + "CERTIFICATE": pem("server.crt")}
        upload_once(spool, *collector.options(protocol), "--receiver", "otlp", env=env)
        assert proxy.requests == [("CONNECT", f"127.0.0.1:{collector.ports[protocol]}")]
        assert get_received_times(collector) == recorded

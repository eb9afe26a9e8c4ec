"""The HTTP client's address checks, retries and limits, against the test's own loopback server."""

import base64
import gzip
import logging
import socket
import ssl
import threading
import time
from email.utils import formatdate

import httpcore
import pytest
from werkzeug.serving import make_ssl_devcert

from commonsight.errors import CommonsightError
from commonsight.settings import WebAccess
from commonsight.sources import ITEM_COLUMNS, list_sources, read_items, web
from commonsight.sources.reading import PREFETCH_COUNT
from tests.support.samples import make_jpeg, make_tar, make_zip

IMAGE = make_jpeg(0)
MEMBERS = [(f"{number}.jpg", bytes(1200)) for number in range(1000)]
LARGE_FILES = {
    "a.txt": "".join(f"{'x' * 1200}{name}\n" for name, _ in MEMBERS).encode(),
    "a.tar": make_tar(MEMBERS),
    "a.zip": make_zip(MEMBERS, 0),
}


class FakeClock:
    """Replaces the client's `time` module. Time advances only in its sleeps and in throttled reads."""

    time = time.time

    def __init__(self, monkeypatch):
        self.now = 0
        self._monkeypatch = monkeypatch

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def limit_bandwidth(self, size, seconds):
        """Make each socket read return at most `size` bytes, and advance the clock by `seconds`."""
        stream_class = httpcore._backends.sync.SyncStream
        read_stream = stream_class.read

        def read_slowly(stream, *_):
            self.sleep(seconds)
            return read_stream(stream, size, timeout=10)

        self._monkeypatch.setattr(stream_class, "read", read_slowly)


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock(monkeypatch)
    monkeypatch.setattr(web, "time", fake_clock)
    return fake_clock


def fetch_urls(*urls, private=True):
    return list(read_items(list_sources(urls), WebAccess(private)))


def fetch_error(url, private=True):
    (error,) = fetch_urls(url, private=private)
    return str(error), error.is_transient


def create_redirect(location):
    return lambda request: request.send_reply(302, headers={"Location": location})


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
        *("192.0.0.192", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%eth0", "fd00::1", "fec0::1"),
        *("ff02::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_address_is_not_public(address):
    assert not web.is_public(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"])
def test_address_is_public(address):
    assert web.is_public(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"])
def test_private_host_is_blocked_in_every_notation(http_server, host):
    reason, is_transient = fetch_error(f"http://{host}:{http_server.server_port}/a.jpg", private=False)
    assert "--allow-private-hosts" in reason
    assert is_transient
    with pytest.raises(CommonsightError, match="--allow-private-hosts"):
        list_sources([f"http://{host}:{http_server.server_port}/list.txt"])
    assert http_server.requests == []


def test_private_host_is_blocked_after_a_redirect(http_server, monkeypatch):
    is_public_results = iter([True, False])  # The first connection counts as public, the second as private.
    monkeypatch.setattr(web, "is_public", lambda address: next(is_public_results))
    http_server.pages = {"/a": create_redirect(f"http://127.1:{http_server.server_port}/b"), "/b": IMAGE}
    assert "private" in fetch_error(f"{http_server.url}/a", private=False)[0]
    assert [path for path, _ in http_server.requests] == ["/a"]


def test_connection_uses_the_checked_address(http_server, monkeypatch):
    resolved_hosts = []
    resolve = socket.getaddrinfo

    def resolve_to_loopback(host, *args, **options):
        resolved_hosts.append(host)
        return resolve("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    http_server.pages["/a"] = IMAGE
    assert fetch_urls(f"http://images.test:{http_server.server_port}/a") == [IMAGE]
    assert resolved_hosts == ["images.test", "127.0.0.1"]
    assert http_server.requests[0][1]["Host"] == f"images.test:{http_server.server_port}"


def test_https_verifies_the_host_name(http_server, tmp_path, monkeypatch):
    certificate, key = make_ssl_devcert(str(tmp_path / "own"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = http_server.get_request
    http_server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), ("", 0))
    http_server.pages["/a"] = IMAGE
    assert "certificate" in fetch_error(f"https://localhost:{http_server.server_port}/a")[0]
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    assert fetch_urls(f"https://localhost:{http_server.server_port}/a") == [IMAGE]
    assert "certificate" in fetch_error(f"https://127.0.0.1:{http_server.server_port}/a")[0]


def test_redirects_are_followed_to_web_addresses_only(http_server, tmp_path):
    (tmp_path / "a.jpg").write_bytes(IMAGE)
    http_server.pages = {
        "/a": create_redirect("%C3%A9%20b"),
        "/%C3%A9%20b": IMAGE,
        "/loop": create_redirect("/loop"),
    }
    http_server.pages["/file"] = create_redirect(f"file://{tmp_path}/a.jpg")
    assert fetch_urls(f"{http_server.url}/a", f"{http_server.url}/é b") == [IMAGE, IMAGE]
    assert fetch_error(f"{http_server.url}/loop") == ("too many redirects", False)
    assert "not a web address" in fetch_error(f"{http_server.url}/file")[0]


@pytest.mark.parametrize(
    ("status", "is_transient", "attempt_count"), [(404, False, 1), (403, True, 1), (503, True, 3)]
)
def test_only_server_errors_are_retried_in_the_same_run(http_server, status, is_transient, attempt_count):
    http_server.pages["/a"] = lambda request: request.send_reply(status)
    reason, actual_is_transient = fetch_error(f"{http_server.url}/a")
    assert (reason[:8], actual_is_transient, len(http_server.requests)) == (
        f"HTTP {status}",
        is_transient,
        attempt_count,
    )


def test_truncated_body_is_fetched_again(http_server):
    def send_truncated_body(request):
        http_server.pages["/a"] = IMAGE
        request.close_connection = True
        request.send_reply(200, IMAGE[:99], {"Content-Length": len(IMAGE)})

    http_server.pages["/a"] = send_truncated_body
    assert fetch_urls(f"{http_server.url}/a") == [IMAGE]


def test_retry_after_delays_the_retry(http_server, clock):
    request_times = []

    def send_after_one_rejection(request):
        request_times.append(clock.now)
        request.send_reply(*((429, b"", {"Retry-After": 20}) if len(request_times) == 1 else (200, IMAGE)))

    http_server.pages["/a"] = send_after_one_rejection
    assert fetch_urls(f"{http_server.url}/a") == [IMAGE]
    assert request_times == pytest.approx([0, 20])


def test_long_retry_after_stops_requests_to_the_host(http_server):
    retry_time = formatdate(time.time() + 3600, usegmt=True)
    http_server.pages["/a"] = lambda request: request.send_reply(503, headers={"Retry-After": retry_time})
    assert all(
        error.is_transient for error in fetch_urls(*(f"{http_server.url}/a?n={index}" for index in range(40)))
    )
    assert len(http_server.requests) <= web.CONNECTIONS_PER_HOST


def test_unresponsive_host_gets_no_more_requests(http_server):
    http_server.pages["/a"] = lambda request: setattr(request, "close_connection", True)
    assert all(
        error.is_transient
        for error in fetch_urls(*(f"{http_server.url}/a?n={index}" for index in range(100)))
    )
    assert len(http_server.requests) <= web.MAX_CONSECUTIVE_FAILURES + web.CONNECTIONS_PER_HOST


def test_order_is_preserved_and_connections_are_limited(http_server):
    active_requests = set()
    concurrency_samples = []
    barrier = threading.Barrier(web.CONNECTIONS_PER_HOST, timeout=10)

    def send_after_barrier(request):
        active_requests.add(request)
        concurrency_samples.append(len(active_requests))
        barrier.wait()
        active_requests.remove(request)
        request.send_reply(200, request.path.encode())

    http_server.pages["/a"] = send_after_barrier
    paths = [f"/a?n={index}" for index in range(PREFETCH_COUNT)]
    assert fetch_urls(*(http_server.url + path for path in paths)) == [path.encode() for path in paths]
    assert max(concurrency_samples) == web.CONNECTIONS_PER_HOST


@pytest.mark.parametrize("response_prefix", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_slow_image_response_times_out(http_server, clock, response_prefix):
    clock.limit_bandwidth(size=1, seconds=2)
    http_server.pages["/a"] = lambda request: request.wfile.write(response_prefix + b"x" * 1000)
    assert fetch_error(f"{http_server.url}/a") == ("the request timed out", True)
    assert clock.now == pytest.approx(web.MAX_ATTEMPTS * web.DOWNLOAD_TIMEOUT, abs=5)


@pytest.mark.parametrize("supports_ranges", [False, True])
@pytest.mark.parametrize("size", [1, 20, 600])
@pytest.mark.parametrize("name", LARGE_FILES)
def test_slow_list_or_archive_times_out(http_server, clock, name, size, supports_ranges):
    clock.limit_bandwidth(size, seconds=5)
    http_server.pages[f"/{name}"], http_server.supports_ranges = LARGE_FILES[name], supports_ranges
    with pytest.raises(CommonsightError, match="timed out"):
        list_sources([f"{http_server.url}/{name}"], web=WebAccess(True))
    timeout_count = (
        2 if supports_ranges and name == "a.zip" else 1
    )  # Seeking to a zip's directory renews the timeout.
    assert web.DOWNLOAD_TIMEOUT <= clock.now <= timeout_count * web.DOWNLOAD_TIMEOUT + 5


@pytest.mark.parametrize("name", LARGE_FILES)
def test_large_download_with_progress_does_not_time_out(http_server, clock, name):
    clock.limit_bandwidth(size=2**13, seconds=1)
    http_server.pages[f"/{name}"] = LARGE_FILES[name]
    assert len(list_sources([f"{http_server.url}/{name}"], web=WebAccess(True))) == 1000
    assert clock.now > 2 * web.DOWNLOAD_TIMEOUT


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"", {"Content-Length": 2**40}),
        (bytes(2**21), {"Content-Length": None}),
        (gzip.compress(bytes(2**21)), {"Content-Encoding": "gzip"}),
    ],
    ids=["stated", "unstated", "compressed"],
)
def test_download_size_is_limited(http_server, monkeypatch, body, headers):
    monkeypatch.setattr(web, "MAX_DOWNLOAD_SIZE", 2**20)
    http_server.pages["/a"] = lambda request: request.send_reply(200, body, headers)
    assert fetch_error(f"{http_server.url}/a") == ("the file is over the limit of 1 MB", False)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port/a", "http://\0/a"])
def test_malformed_url_is_a_permanent_error(url):
    _, is_transient = fetch_error(url, private=False)
    assert is_transient is False


def test_credentials_go_only_to_their_host_and_are_not_stored(http_server, caplog):
    caplog.set_level(logging.DEBUG)
    http_server.pages = {"/a.jpg": create_redirect(f"http://127.1:{http_server.server_port}/b"), "/b": IMAGE}
    base_url = http_server.url.replace("//", "//me:hush%21@")
    items = list_sources([f"{base_url}/a.jpg?w=2&token=hush", f"{base_url}/gone?X-Amz-Signature=hush"])
    image, missing_error = read_items(items, WebAccess(True))
    assert image == IMAGE
    authorization_headers = {path: headers["Authorization"] for path, headers in http_server.requests}
    assert authorization_headers["/a.jpg?w=2&token=hush"] == "Basic " + base64.b64encode(b"me:hush!").decode()
    assert authorization_headers["/b"] is None
    assert "hush" not in items[list(ITEM_COLUMNS)].to_csv() + str(missing_error) + caplog.text

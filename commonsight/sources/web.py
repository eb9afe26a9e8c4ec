"""The HTTP client for images, lists and archives, with rate and size limits and a private-address guard."""

import base64
import contextlib
import gzip
import io
import ipaddress
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import httpcore
import httpx

from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources.items import OPT_OUT_REASON, check_size

MAX_DOWNLOAD_SIZE = 64 * 2**20
CONNECTIONS_PER_HOST = 4
OPT_OUT_DIRECTIVES = ("noai", "noimageai", "noindex", "noimageindex", "none")
MAX_REDIRECTS = 5
MAX_ATTEMPTS = 3
# In seconds: the timeout of one socket operation, and the total wait for the server in one attempt.
SOCKET_TIMEOUT = 15.0
DOWNLOAD_TIMEOUT = 60.0
# The delay in seconds before the first retry. It doubles for each further retry.
RETRY_DELAY = 0.5
# If a host's Retry-After exceeds this many seconds, its URLs fail now and are retried in the next run.
MAX_RETRY_AFTER = 30.0
# After this many consecutive attempts without a response, a host is considered to be down.
MAX_CONSECUTIVE_FAILURES = 12

CONNECTION_ERRORS = (httpcore.TimeoutException, httpcore.NetworkError, httpcore.ProtocolError)

# IPv4-mapped and NAT64 addresses, whose last 32 bits are an IPv4 address.
_IPV4_EMBEDDING_NETWORKS = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]
_GLOBAL_IPV6_NETWORK = ipaddress.IPv6Network("2000::/3")
# Cloud providers run internal services here, although `is_global` accepts some of these addresses.
_RESERVED_NETWORKS = [ipaddress.ip_network(prefix) for prefix in ("192.0.0.0/24", "168.63.129.16/32")]


@dataclass
class TimeBudget:
    """The time that a download may still spend waiting for its server. Other work does not count."""

    remaining_seconds: float = field(default_factory=lambda: DOWNLOAD_TIMEOUT)


# The budget of the download that this thread is reading. Connections are pooled, so they cannot hold it.
current_time_budget: ContextVar[TimeBudget] = ContextVar("time_budget")


class RangeNotSatisfiableError(UnreadableError):
    """HTTP 416: the requested range starts at or after the end of the file."""


class _RetryableError(UnreadableError):
    """A transient failure, after which `run_with_retries` repeats the request."""


class Response(NamedTuple):
    """A response with status 200 or 206. `url` is the URL after any redirects."""

    status: int
    headers: httpx.Headers
    chunks: Iterator[bytes]
    url: str


def is_public(address: str) -> bool:
    """Return whether an IP address is publicly routable. An embedded IPv4 address takes precedence."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS):
            ip = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
        elif ip.sixtofour:
            ip = ip.sixtofour
        elif ip not in _GLOBAL_IPV6_NETWORK:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _RESERVED_NETWORKS)


class _TimeLimitedStream(httpcore.NetworkStream):
    """A connection that charges each read to `current_time_budget`, so that a slow server times out."""

    def __init__(self, stream: httpcore.NetworkStream) -> None:
        self._stream = stream

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        budget = current_time_budget.get()
        if budget.remaining_seconds <= 0:
            raise httpcore.ReadTimeout
        start_time = time.monotonic()
        try:
            return self._stream.read(max_bytes, min(SOCKET_TIMEOUT, budget.remaining_seconds))
        finally:
            budget.remaining_seconds -= time.monotonic() - start_time

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, SOCKET_TIMEOUT)

    def close(self) -> None:
        self._stream.close()

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore.NetworkStream:
        return _TimeLimitedStream(self._stream.start_tls(ssl_context, server_hostname, SOCKET_TIMEOUT))

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


def _resolve_host(host: str, allow_private: bool) -> list[str]:
    """Return the IP addresses of `host`, if any. Raise UnreadableError for a private one, unless allowed."""
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    addresses = [str(socket_address[0]) for *_, socket_address in records]
    if not (allow_private or all(map(is_public, addresses))):
        raise UnreadableError("the host is private; --allow-private-hosts permits it", is_transient=True)
    return addresses


def _create_proxy(proxy_url: str) -> httpcore.Proxy:
    url = httpx.URL(proxy_url)
    credentials = (url.username, url.password) if url.userinfo else None
    return httpcore.Proxy(f"{url.scheme}://{url.netloc.decode()}", credentials)


class _AddressCheckingBackend(httpcore.SyncBackend):
    """Connects to the IP address that it has checked, so that DNS rebinding cannot bypass the check."""

    def __init__(self, allow_private: bool) -> None:
        self._allow_private = allow_private

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore.NetworkStream:
        addresses = _resolve_host(host, self._allow_private)
        if not addresses:
            raise UnreadableError("the host's name was not found", is_transient=True)
        # At most three addresses are tried. The last is often of another family than the first two.
        *first_addresses, last_address = addresses
        for address in first_addresses[:2]:
            with contextlib.suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return _TimeLimitedStream(super().connect_tcp(address, port, SOCKET_TIMEOUT))
        return _TimeLimitedStream(super().connect_tcp(last_address, port, SOCKET_TIMEOUT))


@dataclass
class _HostState:
    """One host's connection limit, its `Retry-After` time, and its count of consecutive failures."""

    connections: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(CONNECTIONS_PER_HOST)
    )
    retry_time: float = 0.0  # On the clock of `time.monotonic`.
    failure_count: int = 0

    def wait_until_available(self) -> None:
        """Sleep until `retry_time`. Raise UnreadableError if that is too far off, or the host is down."""
        if self.failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise UnreadableError("the host does not answer", is_transient=True)
        while (delay := self.retry_time - time.monotonic()) > 0:
            if delay > MAX_RETRY_AFTER:
                raise UnreadableError("the server asks to be tried again later", is_transient=True)
            time.sleep(delay)


class HttpClient:
    """A connection pool and per-host rate limits, shared by the threads that read one shard.

    Every failure is an UnreadableError whose message contains no part of the URL, which may be secret.
    """

    def __init__(self, web: WebAccess) -> None:
        self._web = web
        self._hosts: dict[str, _HostState] = {}
        self._pool = httpcore.ConnectionPool(
            ssl_context=httpx.create_ssl_context(),
            max_connections=None,
            max_keepalive_connections=32,
            network_backend=_AddressCheckingBackend(web.allow_private_hosts or bool(web.proxy)),
            proxy=_create_proxy(web.proxy) if web.proxy else None,
        )

    def close(self) -> None:
        """Close every connection."""
        self._pool.close()

    def fetch(self, url: str) -> bytes:
        """Return the decoded body at `url`, of at most MAX_DOWNLOAD_SIZE bytes, retrying if necessary."""
        return run_with_retries(lambda: self._download(url))

    def _download(self, url: str) -> bytes:
        current_time_budget.set(TimeBudget())
        with self.get(url, {}) as response:
            directive = None if self._web.ignore_opt_outs else _find_opt_out(response.headers)
            if directive:
                raise UnreadableError(f"{OPT_OUT_REASON} (X-Robots-Tag: {directive})")
            check_size(int(response.headers.get("content-length", 0)), MAX_DOWNLOAD_SIZE)
            body = bytearray()
            for chunk in response.chunks:
                body += chunk
                check_size(len(body), MAX_DOWNLOAD_SIZE)
        return decompress_body(bytes(body), response.headers.get("content-encoding", ""), MAX_DOWNLOAD_SIZE)

    @contextlib.contextmanager
    def get(self, initial_url: str, extra_headers: dict[str, str]) -> Iterator[Response]:
        """Send one GET request, follow redirects, and yield the successful response while it is open."""
        url = httpx.URL(initial_url)
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host:
                raise UnreadableError("the URL, or one that it redirects to, is not a web address")
            if self._web.proxy:
                # The proxy connects to the host, and may resolve names that this machine cannot.
                _resolve_host(url.raw_host.decode(), self._web.allow_private_hosts)
            request_headers = _build_headers(url, self._web.user_agent) | extra_headers
            target = httpcore.URL(
                scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
            )
            host = self._hosts.setdefault(url.host, _HostState())
            with host.connections:
                host.wait_until_available()
                try:
                    with self._pool.stream("GET", target, headers=list(request_headers.items())) as response:
                        headers = httpx.Headers(response.headers)
                        if response.status in (200, 206):
                            yield Response(response.status, headers, response.iter_stream(), str(url))
                            host.failure_count = 0
                            return
                except httpcore.ProxyError:
                    raise UnreadableError("the proxy refused the request", is_transient=True) from None
                except CONNECTION_ERRORS as error:
                    host.failure_count += 1
                    raise translate_connection_error(error) from None
                host.failure_count = 0
                is_redirect = 300 <= response.status < 400 and "location" in headers
                if not is_redirect:
                    if delay := _parse_retry_after(headers.get("retry-after", "")):
                        host.retry_time = max(host.retry_time, time.monotonic() + delay)
                    raise _create_status_error(response.status)
            # `join` keeps the user and password only if the redirect names no host.
            url = url.join(headers["location"])
        raise UnreadableError("too many redirects")


def decompress_body(body: bytes, content_encoding: str, max_size: int) -> bytes:
    """Return `body` decoded from its Content-Encoding. Raise UnreadableError above `max_size` bytes."""
    encoding = content_encoding.strip().lower()
    if encoding in ("br", "zstd", "compress"):
        raise UnreadableError(f"the server sent it compressed as {encoding}, which was not asked for")
    if encoding not in ("gzip", "x-gzip", "deflate"):
        return body
    if body.startswith(b"\x1f\x8b"):
        # A gzip stream may have several members. zlib's decompressor would stop after the first.
        with contextlib.suppress(OSError, EOFError, zlib.error):
            data = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_size + 1)
            check_size(len(data), max_size)
            return data
    else:
        # Servers send `deflate` both with and without zlib's header.
        for window_bits in (zlib.MAX_WBITS, -zlib.MAX_WBITS):
            decompressor = zlib.decompressobj(window_bits)
            with contextlib.suppress(zlib.error):
                data = decompressor.decompress(body, max_size + 1)
                check_size(len(data), max_size)
                if decompressor.eof:
                    return data
    raise UnreadableError(f"the server's {encoding} data are damaged")


def _find_opt_out(headers: httpx.Headers) -> str | None:
    """Return the X-Robots-Tag directive that forbids all robots, or commonsight, to use an image, if any."""
    for header_value in headers.get_list("x-robots-tag"):
        robot_name = ""
        for rule in header_value.lower().split(","):
            directive, colon, argument = (field.strip() for field in rule.partition(":"))
            # The text before a colon names a robot, except in the directives that take an argument.
            if colon and not directive.startswith(("max-", "unavailable_")):
                robot_name = directive
                directive = argument
            if directive in OPT_OUT_DIRECTIVES and robot_name in ("", "*", "commonsight"):
                return directive
    return None


@cache
def _get_default_user_agent() -> str:
    return f"commonsight/{version('commonsight')}"


def _build_headers(url: httpx.URL, user_agent: str | None) -> dict[str, str]:
    headers = {
        "Host": url.netloc.decode(),
        "User-Agent": user_agent or _get_default_user_agent(),
        "Accept": "image/*,*/*;q=0.8",
    }
    if url.userinfo:
        credentials = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["Authorization"] = f"Basic {credentials}"
    return headers | {"Accept-Encoding": "identity"}


def _parse_retry_after(value: str) -> float:
    """Return the delay in seconds from a Retry-After header, which holds seconds or a date. 0 if invalid."""
    try:
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0.0


def _create_status_error(status: int) -> UnreadableError:
    reason = f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
    if status in (408, 425, 429) or status >= 500:
        return _RetryableError(reason, is_transient=True)
    if status == 416:
        return RangeNotSatisfiableError(reason)
    # An authentication failure is retried in the next run, which may have new credentials.
    return UnreadableError(reason, is_transient=status in (401, 403, 407))


def translate_connection_error(error: Exception) -> UnreadableError:
    """Return the UnreadableError for one of `CONNECTION_ERRORS`. All but certificate errors are retryable."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UnreadableError("the host's TLS certificate is not trusted", is_transient=True)
    timed_out = isinstance(error, httpcore.TimeoutException)
    return _RetryableError(
        "the request timed out" if timed_out else "the connection failed", is_transient=True
    )


def run_with_retries[T](request: Callable[[], T]) -> T:
    """Return the result of `request`, calling it up to MAX_ATTEMPTS times with exponential backoff.

    httpcore's own retries cover only connecting, not an error status or a truncated body.
    """
    try:
        for attempt in range(MAX_ATTEMPTS - 1):
            with contextlib.suppress(_RetryableError):
                return request()
            time.sleep(RETRY_DELAY * 2**attempt)
        return request()
    except httpx.InvalidURL, ValueError, OverflowError:
        raise UnreadableError("the URL, or the server's answer, is malformed") from None

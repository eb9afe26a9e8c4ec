"""An HTTP server and an S3 server, both on loopback."""

import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
lazy from moto.server import ThreadedMotoServer
lazy from s3fs import S3FileSystem

from commonsight.sources import web


class LoopbackServer(ThreadingHTTPServer):
    """An HTTP server that records each request's path and headers in `requests`.

    `pages` maps a path to the response body, or to a function that takes the handler and sends a reply.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {}
        self.requests = []
        self.supports_ranges = False

    def handle_error(self, request, client_address):
        """Ignore the error: some tests' clients close the connection early."""


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path.partition("?")[0])
        range_match = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if callable(page):
            page(self)
        elif page is None:
            self.send_reply(404)
        elif self.server.supports_ranges and range_match:
            offset = int(range_match[1])
            content_range = f"bytes {offset}-{len(page) - 1}/{len(page)}"
            self.send_reply(206, page[offset:], {"Content-Range": content_range, "ETag": hash(page)})
        else:
            self.send_reply(200, page, {"ETag": hash(page)})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def send_reply(self, status, body=b"", headers=()):
        """Send a complete response. A header whose value is None is omitted."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server(monkeypatch):
    """A running `LoopbackServer`. Retries in this process have a short backoff."""
    monkeypatch.setattr(web, "RETRY_DELAY", 0.01)
    with LoopbackServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def _s3_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        S3FileSystem.clear_instance_cache()
        yield
    S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(_s3_server):
    """The URL of an empty bucket on an S3 server on loopback."""
    url = f"s3://{uuid.uuid4().hex}"
    S3FileSystem().mkdir(url)
    return url

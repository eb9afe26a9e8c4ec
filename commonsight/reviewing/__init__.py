"""The server behind `commonsight review`: the report's page with editing, on the loopback interface."""

import secrets
import socket
import tempfile
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
lazy from distributed import Client

from commonsight.errors import UsageError
from commonsight.reviewing.app import HOST, create_application
from commonsight.reviewing.session import Session


@dataclass(frozen=True)
class ReviewServer:
    """A server that is listening on its socket. `url` is the page's address, with the access token."""

    url: str
    server: uvicorn.Server
    listener: socket.socket

    def run(self) -> None:
        """Handle requests until `stop` is called or the process is interrupted."""
        self.server.run([self.listener])

    def stop(self) -> None:
        """Make `run` return. Any thread may call this."""
        self.server.should_exit = True


def serve_review(
    store_url: str,
    port: int,
    open_browser: bool,
    overrides: dict[str, Any],
    client: Client | None,
    on_ready: Callable[[str], None],
) -> None:
    """Serve the review of the store at `store_url` until interrupted.

    `overrides` holds the settings that the user gave. `on_ready` is called with the page's URL.
    """
    with (
        suppress(KeyboardInterrupt),
        open_server(store_url, port, overrides, client) as server,
        tempfile.TemporaryDirectory() as private_directory,
    ):
        on_ready(server.url)
        if open_browser:
            # Other users can read a browser's command line, so the token is passed in a private file.
            redirect_page = Path(private_directory, "review.html")
            redirect_page.write_text(f'<meta http-equiv="refresh" content="0; url={server.url}">')
            webbrowser.open(redirect_page.as_uri())
        server.run()


@contextmanager
def open_server(
    store_url: str, port: int, overrides: dict[str, Any], client: Client | None
) -> Iterator[ReviewServer]:
    """Open a session on the store, and yield a server bound to `port`. Port 0 selects a free port."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port} ({error}); choose another --port") from None
    with listener, Session(store_url, overrides, client) as session:
        token = secrets.token_urlsafe(24)
        application = create_application(session, token)
        config = uvicorn.Config(application, log_config=None, access_log=False, timeout_graceful_shutdown=2)
        bound_port = listener.getsockname()[1]
        yield ReviewServer(f"http://{HOST}:{bound_port}/{token}/", uvicorn.Server(config), listener)

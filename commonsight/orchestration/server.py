"""The local Prefect server: on loopback, behind a password that only its owner can read."""

import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
lazy import uvicorn
lazy from prefect.settings import get_current_settings
lazy from starlette.middleware.trustedhost import TrustedHostMiddleware

from commonsight.base.user_directories import create_private_directory
from commonsight.errors import UsageError
from commonsight.execution.services import ParentConnection, Service, start_service
from commonsight.orchestration.prefect_api import (
    ADDRESS_FILE,
    LOCK_FILE,
    PASSWORD_FILE,
    PrefectApi,
    get_server_directory,
    prepare_home_environment,
)
lazy from commonsight.orchestration.prefect_app import create_app
lazy from commonsight.orchestration.report_links import create_store_route

DEFAULT_PORT = 4200
LOOPBACK = "127.0.0.1"
ALLOWED_HOSTS = (LOOPBACK, "localhost")


def run_server(port: int, on_ready: Callable[[str], None]) -> None:
    """Run the local server until interrupted. `on_ready` receives its URL and the password file's path."""
    with suppress(KeyboardInterrupt), start_server(port) as server:
        on_ready(add_password_hint(server.wait_until_ready()))
        server.wait()


def add_password_hint(page_url: str) -> str:
    """Return `page_url` followed by the password file's path. The password itself could end up in a log."""
    return f"{page_url} (sign in with the password in {get_server_directory() / PASSWORD_FILE})"


@contextmanager
def start_server(port: int, allow_other_port: bool = False) -> Iterator[Service]:
    """Start the local server as a service, whose ready line is the UI's URL.

    With `allow_other_port`, any free port is used if `port` is busy. Port 0 means DEFAULT_PORT or any other.
    """
    if not (isinstance(port, int) and 0 <= port <= 65_535):
        raise UsageError(f"--port must be a whole number up to 65535, not {port!r}")
    environment = prepare_home_environment()
    arguments = {
        "port": port or DEFAULT_PORT,
        "allow_other_port": allow_other_port or not port,
        "directory": str(make_server_directory()),
    }
    with start_service(
        "Prefect's server", "commonsight.orchestration.server", arguments, environment
    ) as server:
        yield server


def make_server_directory() -> Path:
    """Create the local server's directory, closed to other users, if it is missing. Return its path."""
    prepare_home_environment()  # creates the substitute for a home that is not writable
    directory = get_server_directory()
    directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    return create_private_directory(directory)


def _acquire_lock(directory: Path) -> FileLock:
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        address_file = directory / ADDRESS_FILE
        location = f" at {address_file.read_text()}" if address_file.exists() else ""
        raise SystemExit(f"`commonsight ui` is already running{location}") from None
    return lock


def _create_listener(port: int, allow_other_port: bool) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        if not allow_other_port:
            raise SystemExit(f"{os.strerror(error.errno or 0)}; choose another --port") from None
        return socket.create_server((LOOPBACK, 0))


def _configure_prefect(address: str, directory: Path) -> None:
    """Write a new password file, and set the environment variables that Prefect reads on import.

    The password changes at each start, because an open browser tab keeps sending the old one to whichever
    process listens on the port next.
    """
    password = f"admin:{secrets.token_urlsafe(24)}"
    (directory / PASSWORD_FILE).write_text(f"{password}\n")
    os.environ.update(
        PrefectApi(f"{address}/api", password).get_client_environment(),
        PREFECT_SERVER_API_AUTH_STRING=password,
        PREFECT_SERVER_UI_API_URL="/api",
        PREFECT_SERVER_CORS_ALLOWED_ORIGINS=address,
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        PREFECT_SERVER_UI_STATIC_DIRECTORY=str(directory / "static"),
    )


def _run_uvicorn(
    listener: socket.socket, directory: Path, parent: ParentConnection, on_started: Callable[[], None]
) -> None:
    """Serve Prefect and the report links on `listener` until `parent` stops this service."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                on_started()

    prefect_home = get_current_settings().home
    # `prefect server start` leaves its database readable by every user.
    for database_file in prefect_home.glob("prefect.db*"):
        database_file.chmod(0o600)
    # Prefect persists the exceptions of scheduled runs in this directory.
    (prefect_home / "storage").mkdir(0o700, exist_ok=True)

    app = create_app()
    app.routes.insert(0, create_store_route(directory))
    guarded_app = TrustedHostMiddleware(app, ALLOWED_HOSTS)
    server = Server(uvicorn.Config(guarded_app, log_level="warning", timeout_graceful_shutdown=2))
    parent.on_stop(lambda: setattr(server, "should_exit", True))
    # uvicorn closes its socket early. The original keeps the port bound until the lock is released, so that
    # no client sends the password to another process.
    server.run([listener.dup()])


def main() -> None:
    """Run as a service, with the arguments that `start_server` passes."""
    os.umask(0o077)
    parent = ParentConnection()
    directory = Path(parent.arguments["directory"])
    lock = _acquire_lock(directory)
    (directory / ADDRESS_FILE).unlink(missing_ok=True)
    listener = _create_listener(parent.arguments["port"], parent.arguments["allow_other_port"])
    address = f"http://{LOOPBACK}:{listener.getsockname()[1]}"

    def publish_address() -> None:
        (directory / ADDRESS_FILE).write_text(address)
        parent.send_ready(address)

    try:
        _configure_prefect(address, directory)
        _run_uvicorn(listener, directory, parent, publish_address)
    finally:
        for file_name in (ADDRESS_FILE, PASSWORD_FILE):
            (directory / file_name).unlink(missing_ok=True)
        lock.release()
    os._exit(0)


if __name__ == "__main__":
    main()

"""Finding the Prefect server on which runs are recorded, and the environment that its clients need.

The "local server" is the one that `commonsight ui` or `commonsight schedule` starts for this user.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

lazy from filelock import FileLock, Timeout
lazy from prefect.settings import get_current_settings

from commonsight.base.telemetry import NO_TELEMETRY
from commonsight.base.user_directories import (
    create_private_directory,
    expand_home,
    get_fallback_home,
    is_private,
    is_writable,
)

# Files in the local server's directory. The first two are valid only while the server holds the lock.
ADDRESS_FILE = "address"
PASSWORD_FILE = "password"
LOCK_FILE = "lock"

# The server stores URLs without credentials. This environment variable holds a JSON map to the full URLs.
SECRET_URLS_VARIABLE = "COMMONSIGHT_SECRET_SOURCES"

_SERVER_SETTING = re.compile(rb"(?i)prefect_(api_url|profiles_path)|tool\.prefect")


@dataclass(frozen=True)
class PrefectApi:
    """The URL of a Prefect server's API. `password` is set only for the local server."""

    url: str
    password: str | None = field(default=None, repr=False)

    def get_client_environment(self) -> dict[str, str]:
        """Return the environment variables that point a Prefect client at this server."""
        variables = {"PREFECT_API_URL": self.url}
        if self.password:
            variables["PREFECT_API_AUTH_STRING"] = self.password
        return variables | self.get_proxy_bypass()

    def get_proxy_bypass(self) -> dict[str, str]:
        """Return the `no_proxy` variable that keeps the password from being sent through an HTTP proxy."""
        bypassed_hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if not self.password or bypassed_hosts == "*":
            return {}
        host_and_port = self.url.split("/")[2]
        return {"no_proxy": f"{bypassed_hosts},{host_and_port}".lstrip(",")}


def find_api() -> PrefectApi | None:
    """Return the API in Prefect's configuration, or else that of the local server, or else None."""
    configured_url = _get_configured_url()
    local_api = find_local_api()
    if not configured_url or _is_url_of(configured_url, local_api):
        return local_api
    return PrefectApi(configured_url)


def find_local_api() -> PrefectApi | None:
    """Return the API of the local server, or None if it is not running."""
    with suppress(OSError):
        directory = get_server_directory()
        if is_private(directory):
            address = (directory / ADDRESS_FILE).read_text()
            password = (directory / PASSWORD_FILE).read_text().strip()
            try:
                FileLock(directory / LOCK_FILE).acquire(blocking=False).lock.release()
            except Timeout:
                return PrefectApi(f"{address}/api", password)
    return None


def export_local_credentials() -> None:
    """Put the local server's password in this process's environment, if Prefect is configured to use it.

    A user's flow contacts the server before it calls commonsight, so this must run on import.
    """
    if "PREFECT_API_AUTH_STRING" in os.environ:
        return
    local_api = find_local_api()
    if local_api and _is_url_of(_get_configured_url(), local_api):
        os.environ.update(local_api.get_client_environment())
        if prefect_context := sys.modules.get("prefect.context"):
            prefect_context.refresh_global_settings_context()


def get_server_directory() -> Path:
    """Return the directory that holds the local server's address, password and lock."""
    return _get_writable_home() / "commonsight"


def prepare_home_environment() -> dict[str, str]:
    """Return the variables that redirect Prefect if its home is not writable, and create the substitute.

    Profiles are still read from the configured home.
    """
    prefect_home = _get_writable_home()
    variables = {}
    if prefect_home != _get_configured_home():
        create_private_directory(prefect_home.parent)
        variables["PREFECT_HOME"] = str(prefect_home)
        if os.access(_get_profiles_path(), os.R_OK):
            variables["PREFECT_PROFILES_PATH"] = str(_get_profiles_path())
    if str(expand_home("~")) == "~":  # Importing Prefect raises an error for a user with no home directory.
        variables["HOME"] = str(create_private_directory(get_fallback_home()))
    return variables


@contextmanager
def use_prefect_environment(api: PrefectApi | None = None) -> Iterator[None]:
    """Set the variables needed to import and run Prefect in this process, and restore them on exit."""
    telemetry_defaults = {name: value for name, value in NO_TELEMETRY.items() if name not in os.environ}
    proxy_bypass = api.get_proxy_bypass() if api else {}
    with _override_environment(telemetry_defaults | prepare_home_environment() | proxy_bypass):
        yield


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous_values.keys():
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def _is_url_of(url: str | None, local_api: PrefectApi | None) -> bool:
    """Return whether `url` refers to `local_api`, perhaps as `localhost`.

    Callers must then connect to `local_api.url`: `localhost` may resolve to another user's port on `[::1]`.
    """
    if not (url and local_api):
        return False
    return url.rstrip("/").replace("//localhost:", "//127.0.0.1:") == local_api.url


def _get_configured_url() -> str | None:
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    if not _may_configure_server():
        return None
    with use_prefect_environment():
        read_settings = get_current_settings  # resolves the lazy import, which reads the environment
    return read_settings().api.url


def _may_configure_server() -> bool:
    """Return whether any of Prefect's settings files could name a server. Asking Prefect takes a second."""
    for file in (_get_profiles_path(), "prefect.toml", "pyproject.toml", ".env"):
        with suppress(OSError):
            content = Path(file).read_bytes()
            if file == "prefect.toml" or _SERVER_SETTING.search(content):
                return True
    return False


def _get_profiles_path() -> Path:
    return Path(os.environ.get("PREFECT_PROFILES_PATH") or _get_configured_home() / "profiles.toml")


def _get_configured_home() -> Path:
    return expand_home(os.environ.get("PREFECT_HOME") or "~/.prefect")


def _get_writable_home() -> Path:
    configured_home = _get_configured_home()
    return configured_home if is_writable(configured_home) else get_fallback_home() / "prefect"

"""Opening a file by its locator: on the local disk, over HTTP, or on an fsspec file system."""

# Paths stay strings here: pathlib would normalise what the user wrote, and is slower for a million files.
# ruff: noqa: PTH111, PTH116, PTH117, PTH118, PTH123

import contextlib
import io
import os
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

lazy import fsspec
lazy from botocore.exceptions import NoCredentialsError

from commonsight.base.hub import configure_hub_client
from commonsight.base.paths import to_forward_slashes
from commonsight.errors import CommonsightError, UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources.items import MAX_FILE_SIZE, Item, check_size, to_valid_unicode
from commonsight.sources.urls import get_scheme, is_web
lazy from commonsight.sources.web import HttpClient, decompress_body
lazy from commonsight.sources.web_file import WebFile

MISSING_FILE_REASON = "the file is missing"
# The read-ahead in bytes for a remote archive: some dozens of images per request.
_READ_AHEAD_SIZE = 4 * 2**20
# The prefix of a percent-encoded locator, used for a local path that is not valid Unicode.
_ESCAPED_PREFIX = "bytes:"
# The keys under which fsspec's file systems report a file's version, in order of preference.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "sha", "mtime", "modify", "last_modified", "created")
# The S3 buckets that this process last read with anonymous requests.
_public_buckets: set[str] = set()


def to_local_locator(path: str) -> str:
    """Return the locator of an absolute path: the path itself, unless it is not valid Unicode."""
    path = to_forward_slashes(path)
    return path if to_valid_unicode(path) == path else _ESCAPED_PREFIX + quote_from_bytes(os.fsencode(path))


def is_local(locator: str) -> bool:
    """Return whether `locator` has no URL scheme, and so is a path on the local disk."""
    return not get_scheme(locator)


def to_local_path(locator: str) -> Path | None:
    """Return the path of the local file that `locator` names, or None for a URL or an archive member."""
    if locator.startswith(_ESCAPED_PREFIX):
        return Path(os.fsdecode(unquote_to_bytes(locator.removeprefix(_ESCAPED_PREFIX))))
    return Path(locator) if os.path.isabs(locator) else None


def format_local_version(status: os.stat_result) -> str:
    """Return the version of a local file: its size and modification time."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def format_remote_version(info: dict[str, Any]) -> str:
    """Return the version of a remote file from its fsspec `info`: its size and ETag, or the equivalent."""
    validator = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return f"{info.get('size')}-{validator}".replace('"', "")


def parse_file_size(version: str) -> int | None:
    """Return the size in bytes from a local or remote file's version, or None if it has none."""
    size = version.partition("-")[0]
    return int(size) if size.isdigit() else None


def create_local_item(display_path: str, path: str, source: str | None = None) -> Item:
    """Return the row for the local file at `path`, which may be missing. `source` defaults to the file."""
    directory, name = os.path.split(os.path.expanduser(path))
    with contextlib.suppress(OSError, ValueError):
        path = os.path.join(os.path.realpath(directory), name)
    return create_resolved_item(to_forward_slashes(display_path), path, source)


def create_resolved_item(display_path: str, path: str, source: str | None) -> Item:
    """Return the row for a local file, as `create_local_item` does, if its directory is already resolved."""
    try:
        version = format_local_version(os.stat(path))
    except OSError, ValueError:
        version = ""
    locator = to_local_locator(path)
    return Item(to_valid_unicode(display_path), source or locator, version, locator)


def get_filesystem_class(scheme: str) -> Any:
    """Return fsspec's class for a URL scheme. For `hf`, configure the hub client first."""
    if scheme == "hf":
        configure_hub_client()
    return fsspec.get_filesystem_class(scheme)


def call_with_filesystem[T](url: str, operation: Callable[[Any, str], T]) -> T:
    """Return `operation(filesystem, path)` for an fsspec URL. Unlike in fsspec, `::` chains nothing.

    If S3 rejects the user's credentials, or there are none, the operation is repeated anonymously.
    """
    scheme = get_scheme(url)
    url = scheme + url[len(scheme) :]  # fsspec requires a lower-case scheme.
    filesystem_class = get_filesystem_class(scheme)
    options = filesystem_class._get_kwargs_from_urls(url) | {"use_listings_cache": False}
    path = filesystem_class._strip_protocol(url)
    if scheme not in ("s3", "s3a"):
        return operation(filesystem_class(**options), path)

    bucket = path.partition("/")[0]
    access_modes = (True, False) if bucket in _public_buckets else (False, True)
    for is_anonymous in access_modes:
        with contextlib.suppress(NoCredentialsError, PermissionError):
            result = operation(filesystem_class(**options, anon=is_anonymous), path)
            if is_anonymous:
                _public_buckets.add(bucket)
            else:
                _public_buckets.discard(bucket)
            return result
    raise UnreadableError(
        "permission was denied: the bucket is not public, and needs other credentials", is_transient=True
    )


@contextlib.contextmanager
def translate_io_errors() -> Iterator[None]:
    """Convert any file system exception to a transient UnreadableError whose message contains no URL."""
    try:
        yield
    except CommonsightError:
        raise
    except FileNotFoundError:
        raise UnreadableError(MISSING_FILE_REASON, is_transient=True) from None
    except PermissionError:
        raise UnreadableError("permission was denied", is_transient=True) from None
    except Exception as error:  # Each fsspec back end has its own exception classes.
        error_number = error.errno if isinstance(error, OSError) else None
        cause = os.strerror(error_number) if error_number else type(error).__name__
        raise UnreadableError(f"reading failed ({cause})", is_transient=True) from None


class SourceFile(io.RawIOBase):
    """A seekable wrapper of a local or remote `handle` that raises UnreadableError in place of OSError.

    tarfile and zipfile would report an OSError, such as a network outage, as a damaged archive.
    """

    def __init__(self, handle: Any, size: int | None, version: str = "") -> None:
        self.handle = handle
        self.size = size
        self.version = version
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            if self.size is None:
                raise UnreadableError("the server does not give the file's length")
            offset += self.size
        self._position = max(0, offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        # One byte more than the limit lets the caller detect an oversized file.
        byte_count = MAX_FILE_SIZE + 1 if size < 0 else min(size, MAX_FILE_SIZE + 1)
        if self.size is not None:
            byte_count = min(byte_count, self.size - self._position)
        if byte_count <= 0:
            return b""
        with translate_io_errors():
            self.handle.seek(self._position)
            data: bytes = self.handle.read(byte_count)
        self._position += len(data)
        return data

    def close(self) -> None:
        self.handle.close()
        super().close()


def _open_remote_file(filesystem: Any, path: str) -> SourceFile:
    info = filesystem.info(path)
    handle = filesystem.open(path, block_size=_READ_AHEAD_SIZE)
    return SourceFile(handle, info["size"], format_remote_version(info))


class FileOpener(contextlib.ExitStack):
    """Opens the files of one listing task or one shard, with a shared HTTP client. It is thread-safe.

    A `location` is a locator, or a URL with credentials. Every method raises UnreadableError.
    """

    def __init__(self, web: WebAccess) -> None:
        super().__init__()
        self._web = web
        self._http_client: HttpClient | None = None
        self._lock = threading.Lock()

    def _get_http_client(self) -> HttpClient:
        with self._lock:
            if self._http_client is None:
                self._http_client = HttpClient(self._web)
                self.callback(self._http_client.close)
            return self._http_client

    def open(self, location: str) -> SourceFile:
        """Open the file at `location` for random access."""
        with translate_io_errors():
            if is_web(location):
                web_file = WebFile(self._get_http_client(), location)
                return SourceFile(web_file, web_file.size, web_file.version)
            if not is_local(location):
                return call_with_filesystem(location, _open_remote_file)
            path = to_local_path(location) or location
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would block indefinitely.
                raise UnreadableError("not a regular file")
            return SourceFile(open(path, "rb"), status.st_size, format_local_version(status))

    def read_list(self, location: str) -> tuple[bytes, str]:
        """Return a list file's bytes, and its location after any redirects."""
        with self.open(location) as file:
            check_size(file.size or 0)
            data = file.read()
        if not is_web(location):
            return data, location
        return decompress_body(data, file.handle.content_encoding, MAX_FILE_SIZE), file.handle.final_url

    def read(self, location: str, size: int | None = None) -> bytes:
        """Return a whole file's bytes. Passing its `size` saves one request to an object store."""
        with translate_io_errors():
            if is_web(location):
                return self._get_http_client().fetch(location)
            if size is not None and not is_local(location):
                check_size(size)
                content = call_with_filesystem(location, lambda filesystem, path: filesystem.cat_file(path))
                return bytes(content)
            with self.open(location) as file:
                check_size(file.size or 0)
                return file.read()

"""File access for a store, on the local disk or on any fsspec file system. Every write is atomic."""

import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from commonsight.base.paths import get_real_path
from commonsight.base.userinfo import strip_userinfo
from commonsight.errors import CommonsightError, UsageError

# The prefix of temporary files and directories, which garbage collection deletes after a crash.
TEMPORARY_PREFIX = ".unfinished-"
# Concurrent requests hide an object store's latency.
MAX_CONCURRENT_REQUESTS = 16
# The bytes of a streamed file that are in memory at once.
CHUNK_SIZE = 8 * 2**20


def _replace_file(source: Path, destination: Path) -> None:
    """Rename `source` over `destination`, retrying on Windows, which refuses while a program has it open."""
    retry_delays = (0.01, 0.1, 0.5) if os.name == "nt" else ()
    for delay in retry_delays:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay)
    source.replace(destination)


class Store:
    """A directory or URL prefix. Each `name` is a path relative to it, with forward slashes."""

    def __init__(self, url: str, option: str = "--store") -> None:
        """Validate `url`, without accessing a remote file system. Errors attribute it to `option`."""
        if not url.strip():
            raise UsageError(f"{option} is empty; name a directory, or a URL such as s3://bucket/prefix")
        if strip_userinfo(url) != url or re.search(r"://.*[*?\[]", url):
            raise UsageError(
                f"a {option} URL cannot hold *, ?, [ or credentials; put credentials in the environment"
            )
        try:
            if "://" in url:
                self.filesystem, root = fsspec.url_to_fs(url)
            else:
                self.filesystem = LocalFileSystem()
                root = self.filesystem._strip_protocol(url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"{option} cannot be used: {str(error).splitlines()[0]}") from None
        self.root: str = root.rstrip("/")
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        self.url: str = self.root if self.is_local else url.rstrip("/")
        if not self.root:
            raise UsageError(f"{option} {url} names no directory")
        if self.is_local and os.path.isfile(self.root):  # noqa: PTH113  (never raises)
            raise UsageError(f"{option} {url} is a file; name a directory")

    @property
    def canonical_location(self) -> str:
        """The store's URL, or its absolute path with symbolic links resolved."""
        return get_real_path(self.root) if self.is_local else self.url

    def __reduce__(self) -> tuple[type[Store], tuple[str]]:
        """Pickle only the URL, so that each worker connects with its own credentials."""
        return Store, (self.url,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other.url == self.url

    def __hash__(self) -> int:
        return hash(self.url)

    @contextmanager
    def translate_errors(self, *expected_errors: type[OSError]) -> Iterator[None]:
        """Convert any exception from a remote file system, except `expected_errors`, to `CommonsightError`.

        Each fsspec backend has its own exception types, so callers cannot list them.
        """
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, (CommonsightError, *expected_errors)):
                raise
            reason = " ".join(str(error).split()) or type(error).__name__
            raise CommonsightError(f"the store {self.url} cannot be used: {reason}") from error

    def map_concurrently[Item, T](self, function: Callable[[Item], T], items: Iterable[Item]) -> Sequence[T]:
        """Return `function(item)` for all `items`, in order. Use threads if the store is remote."""
        if self.is_local:
            return [function(item) for item in items]
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as thread_pool:
            return [*thread_pool.map(function, items)]

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Return the bytes of the file `name`, or those from `start` to `end`. Raise `FileNotFoundError`."""
        if self.is_local and start is None:
            return Path(self.root, name).read_bytes()
        with self.translate_errors(FileNotFoundError):
            return bytes(self.filesystem.cat_file(f"{self.root}/{name}", start=start, end=end))

    def stream(self, name: str) -> Iterator[bytes]:
        """Yield the bytes of the file `name` in chunks. Raise `FileNotFoundError` if it does not exist."""
        self.filesystem.invalidate_cache()
        with self.translate_errors(FileNotFoundError), self.filesystem.open(f"{self.root}/{name}") as file:
            while chunk := file.read(CHUNK_SIZE):
                yield chunk

    def write(self, name: str, data: bytes | Iterable[bytes], durable: bool = False) -> None:
        """Replace the file `name` atomically with `data`, which is bytes or an iterable of chunks.

        With `durable`, a local file is synced to disk first. Blocks omit that, and rely on their checksums.
        """
        if not self.is_local:
            with self.translate_errors():
                self._upload(f"{self.root}/{name}", data)
            return
        path = Path(self.root, name)
        temporary_path = path.with_name(TEMPORARY_PREFIX + uuid.uuid4().hex)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            _replace_file(temporary_path, path)
        except OSError as error:
            # Report the destination's path, not the temporary one.
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            with suppress(OSError):
                temporary_path.unlink()

    def _upload(self, path: str, data: bytes | Iterable[bytes]) -> None:
        if isinstance(data, bytes):
            self.filesystem.pipe_file(path, data)
            return
        # With `autocommit`, closing the file would publish a partial upload after an exception.
        file = self.filesystem.open(path, "wb", block_size=CHUNK_SIZE, autocommit=False)
        try:
            with file:
                for chunk in data:
                    file.write(chunk)
        except BaseException:
            file.discard()
            raise
        file.commit()

    def get_fingerprints(self, name: str) -> dict[str, str]:
        """Return a fingerprint for the file `name`, or for every file under the directory `name`, by name.

        A fingerprint is the size, a space, and the ETag or the modification time.
        """
        if self.is_local:
            return self._get_local_fingerprints(name)
        self.filesystem.invalidate_cache()
        with self.translate_errors():
            file_infos: dict[str, dict[str, Any]] = self.filesystem.find(f"{self.root}/{name}", detail=True)
        return {
            path[len(self.root) + 1 :]: f"{info['size']} {info.get('ETag') or info.get('mtime')}"
            for path, info in file_infos.items()
        }

    def _get_local_fingerprints(self, name: str) -> dict[str, str]:
        """Walk the local directory `name` directly, which is three times as fast as fsspec's `find`."""
        fingerprints = {}
        queue = [name]
        for entry_name in queue:  # The loop also visits the entries that it appends.
            path = f"{self.root}/{entry_name}"
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(path)  # noqa: PTH116
                if stat.S_ISDIR(status.st_mode):
                    queue += [f"{entry_name}/{child}" for child in os.listdir(path)]  # noqa: PTH208
                else:
                    fingerprints[entry_name] = f"{status.st_size} {status.st_mtime}"
        return fingerprints

    def list(self, directory: str = "") -> list[str]:
        """Return the sorted base names of the entries of `directory`, or [] if it does not exist."""
        self.filesystem.invalidate_cache()
        try:
            with self.translate_errors(FileNotFoundError):
                paths = self.filesystem.ls(f"{self.root}/{directory}", detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def delete(self, name: str) -> None:
        """Delete the file or directory tree `name`, if it exists."""
        with self.translate_errors(), suppress(FileNotFoundError):
            self.filesystem.rm(f"{self.root}/{name}", recursive=True)

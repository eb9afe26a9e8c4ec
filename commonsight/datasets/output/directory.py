"""Writing files under a directory, on a local disk or in an object store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xxhash import xxh3_128_hexdigest

from commonsight.errors import CommonsightError
from commonsight.sources.export_manifest import FileFingerprint
from commonsight.storage.store import Store


class OutputDirectory:
    """The directory at `url`. Each `name` is a path relative to it, with `/` as the separator."""

    def __init__(self, url: str) -> None:
        self.url = url
        # Recorded as local files are written, so that the export manifest need not read them again.
        self.fingerprints: dict[str, FileFingerprint] = {}
        self._store = Store(url, "--out")
        self._existing_directories = {""}

    def check_accessible(self) -> None:
        """Raise CommonsightError if the directory is on a disk that this machine does not mount."""
        if self._store.is_local and not Path(self._store.root).is_dir():
            raise CommonsightError("a worker cannot see --out; export to S3 or to a shared disk")

    def write(self, name: str, data: bytes) -> None:
        """Create the file `name` with the content `data`."""
        if not self._store.is_local:
            self._store.write(name, data)
            return
        path = self._prepare_path(name)
        path.write_bytes(data)
        self._record_file(name, path, data)

    def copy(self, name: str, source_file: Path, data: bytes) -> None:
        """Create `name` as an independent copy of `source_file`, whose verified content is `data`.

        `Path.copy` makes a reflink where the file system supports one, so the copy may need no disk space.
        """
        if self._store.is_local:
            path = self._prepare_path(name)
            try:
                source_file.copy(path)
                is_copied = path.read_bytes() == data  # The source may have changed since it was verified.
            except OSError:
                is_copied = False
            if is_copied:
                self._record_file(name, path, data)
                return
        self.write(name, data)

    def link(self, name: str, source_file: Path, data: bytes) -> None:
        """Create `name` as a symbolic link to `source_file`, or where that is impossible write `data`."""
        if not self._store.is_local:
            self.write(name, data)
            return
        path = self._prepare_path(name)
        try:
            path.symlink_to(source_file)
        except OSError:  # Windows and some file systems do not permit symbolic links.
            self.write(name, data)
        else:
            link_target = os.readlink(path)  # noqa: PTH115
            mtime_ns = path.lstat().st_mtime_ns
            self.fingerprints[name] = FileFingerprint(len(data), mtime_ns, link_target=link_target)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Open the file `name` for incremental writing."""
        with (
            self._store.translate_errors(),
            self._store.filesystem.open(f"{self._store.root}/{name}", "wb") as file,
        ):
            yield file

    def _prepare_path(self, name: str) -> Path:
        """Return the local path for `name`, after creating its parent and removing any existing file."""
        path = Path(f"{self._store.root}/{name}")
        directory = name.rpartition("/")[0]
        if directory not in self._existing_directories:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._existing_directories.add(directory)
        path.unlink(missing_ok=True)  # A retried task must not write through the link of its first attempt.
        return path

    def _record_file(self, name: str, path: Path, data: bytes) -> None:
        mtime_ns = path.lstat().st_mtime_ns
        self.fingerprints[name] = FileFingerprint(len(data), mtime_ns, xxh3_128_hexdigest(data))

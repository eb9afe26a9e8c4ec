"""Export manifests: hidden files that list what an export wrote, to distinguish its files from the user's."""

# Paths are strings here, as in a listing, which checks every file and for which pathlib is too slow.
# ruff: noqa: PTH110, PTH113, PTH115, PTH116, PTH123

import hashlib
import json
import os
import stat
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Self

from xxhash import xxh3_128

from commonsight.base.stored_keys import StoredKey, from_stored, to_stored


class FileFingerprint(NamedTuple):
    """The state in which an export left a file. A symbolic link has a `link_target` and no `checksum`."""

    size: int
    mtime_ns: int
    checksum: str = ""
    link_target: str = ""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Return the current fingerprint of `path`. The size of a link is that of its target."""
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            size = os.stat(path).st_size if os.path.exists(path) else 0
            return cls(size, status.st_mtime_ns, link_target=os.readlink(path))
        return cls(status.st_size, status.st_mtime_ns, checksum=_compute_checksum(path))

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        """Return the fingerprint that `to_json` converted to `values`."""
        size, mtime_ns, checksum, link_target = values
        return cls(size=size, mtime_ns=mtime_ns, checksum=checksum, link_target=link_target)

    def to_json(self) -> list[int | str]:
        """Return the stored form. Its order is part of the format, and independent of the fields' order."""
        return [self.size, self.mtime_ns, self.checksum, self.link_target]

    def matches_file(self, path: str | os.PathLike[str], trust_mtime: bool = False) -> bool:
        """Return whether `path` is unchanged. With `trust_mtime`, an equal size and mtime are sufficient."""
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(path) == self.link_target
            if not (self.checksum and stat.S_ISREG(status.st_mode) and status.st_size == self.size):
                return False
            if trust_mtime and status.st_mtime_ns == self.mtime_ns:
                return True
            return _compute_checksum(path) == self.checksum
        except OSError:
            return False


@dataclass(frozen=True)
class ExportManifest:
    """The files that one export wrote. Paths are relative to the directory that contains the manifest."""

    files: Annotated[dict[str, list[FileFingerprint]], StoredKey("files")] = field(default_factory=dict)
    """Each file's fingerprint. A file has two while one export is replacing another."""
    source_directories: Annotated[list[str], StoredKey("shared")] = field(default_factory=list)
    """The directories that contained source files of the exported store at any depth.

    Each ends with a slash, except the manifest's own directory, which is the empty string.
    """
    finished: Annotated[bool, StoredKey("finished")] = True
    """False until all files have been written and moved to their final paths."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialise a manifest file. Raise ValueError if `data` is not in the format of `to_bytes`."""
        try:
            document = json.loads(data)
            files = {
                name: list(map(FileFingerprint.from_json, values))
                for name, values in document["files"].items()
            }
            return from_stored(cls, document | {"files": files, "shared": list(document["shared"])})
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"invalid export manifest: {error}") from error

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Deserialise a manifest file. If `data` is invalid, return a manifest that lists no file."""
        try:
            return cls.from_bytes(data)
        except ValueError:
            return cls()

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self | None:
        """Parse the local file `path`. Return None if it does not exist or is not readable."""
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        with open(path, "rb") as file:
            return cls.parse(file.read())

    def to_bytes(self) -> bytes:
        """Return the content of the manifest file."""
        files = {
            name: list(map(FileFingerprint.to_json, fingerprints))
            for name, fingerprints in self.files.items()
        }
        return json.dumps(to_stored(self) | {"files": files}, sort_keys=True).encode()

    def contains_file(self, name: str, path_or_size: str | int) -> bool:
        """Return whether the export wrote the file `name` and it is unchanged, so that a listing skips it.

        `path_or_size` is the path of a local file, or the size of a remote one.
        """
        fingerprints = self.files.get(name, [])
        if isinstance(path_or_size, int):
            return any(fingerprint.size == path_or_size for fingerprint in fingerprints)
        return any(fingerprint.matches_file(path_or_size, trust_mtime=True) for fingerprint in fingerprints)


def _compute_checksum(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()

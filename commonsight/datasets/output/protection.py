"""Checks that an output replaces no file of any store, and no file that the exported store reads."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from commonsight.base.paths import to_forward_slashes
from commonsight.errors import UsageError
from commonsight.sources import to_local_path
from commonsight.sources.archives import get_archive_locator
from commonsight.sources.directories import is_store
from commonsight.storage.lock import LOCK_NAME
from commonsight.storage.manifest import MANIFEST_FILE, RESERVED_NAMES

# The kernel follows no longer chain of symbolic links.
_MAX_LINKS = 40


def check_outside_stores(out: Path) -> None:
    """Raise UsageError if `out` is a store, or is at or under one of the names that a store reserves."""
    real_path = Path(os.path.realpath(out))
    for path in (real_path, *real_path.parents):
        if path.name.lower() in {*RESERVED_NAMES, MANIFEST_FILE, LOCK_NAME} and is_store(path.parent):
            raise UsageError(f"--out {out} belongs to the store {path.parent}; choose another --out")
    if is_store(real_path):
        raise UsageError(f"--out would mix with the files of the store {real_path}; choose another --out")


class SourceFiles:
    """The local files that a store reads: images, archives, lists, and every symbolic link to one of them."""

    def __init__(self, images: pd.DataFrame) -> None:
        locators = {get_archive_locator(locator) or locator for locator in images.locator.tolist()}
        local_paths = filter(None, map(to_local_path, {*locators, *images.source.unique()}))
        self._real_directories: dict[str, str] = {}
        self._paths = {link for path in local_paths for link in self._follow_links(str(path))}

    def check_disjoint(self, files: Collection[Path]) -> None:
        """Raise UsageError if the store reads any of `files`, which exist and are about to be replaced."""
        if not files:
            return
        # Inodes also match where a path has two spellings, as under a bind mount or in another letter case.
        file_by_id = {_get_entry_id(file): file for file in files}
        for path in filter(os.path.lexists, self._paths):
            if file := file_by_id.get(_get_entry_id(Path(path))):
                raise UsageError(
                    f"the export would replace {file}, which the store reads; choose another --out"
                )

    def list_directories(self, root: Path) -> list[str]:
        """Return the directories at or under `root` that contain a source file at any depth.

        They are in the form of `ExportManifest.source_directories`.
        """
        prefix = os.path.join(root, "")  # noqa: PTH118
        names = (
            to_forward_slashes(path.removeprefix(prefix)) for path in self._paths if path.startswith(prefix)
        )
        parents = {name[: name.rfind("/") + 1] for name in names}
        if not parents:
            return []
        ancestors = {
            parent[: index + 1]
            for parent in parents
            for index, character in enumerate(parent)
            if character == "/"
        }
        return sorted({"", *ancestors})

    def _follow_links(self, path: str) -> Iterator[str]:
        """Yield `path` and each target in its chain of symbolic links, with their directories resolved."""
        with suppress(OSError, ValueError):  # `readlink` raises at the first path that is not a link.
            for _ in range(_MAX_LINKS):
                directory, name = os.path.split(path)
                if directory not in self._real_directories:
                    self._real_directories[directory] = os.path.realpath(directory)
                real_directory = self._real_directories[directory]
                path = os.path.join(real_directory, name)  # noqa: PTH118
                yield path
                path = os.path.join(real_directory, os.readlink(path))  # noqa: PTH115, PTH118


def _get_entry_id(path: Path) -> tuple[int, int, int]:
    """Return the device, inode and parent inode of `path`.

    The parent distinguishes hard links: removing one in another directory does not affect a source.
    """
    status = path.lstat()
    return status.st_dev, status.st_ino, path.parent.stat().st_ino

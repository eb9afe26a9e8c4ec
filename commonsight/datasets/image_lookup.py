"""Resolving the paths in a user's file to the rows of a store's image table."""

import hashlib
import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

import pandas as pd
from xxhash import xxh3_128

from commonsight.base.csv_writer import escape_formula_paths
from commonsight.datasets.file_names import compute_export_stems
from commonsight.sources.files import create_local_item, to_local_path
from commonsight.sources.locators import to_absolute_paths

NOT_FOUND = -1
# Label Studio adds this prefix to the name of each uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")


class ImageLookup:
    """An index of an image table. Its methods return row indices, with `NOT_FOUND` for an unknown image."""

    def __init__(self, images: pd.DataFrame) -> None:
        self._images = images
        self._row_by_locator = {locator: row for row, locator in enumerate(images["locator"].tolist())}
        self._row_by_path = {path: row for row, path in enumerate(images["path"].tolist())}

    def find_by_locator(self, locator: str) -> int:
        """Return the row of the image at `locator`, or of its target if it is a symbolic link."""
        if locator not in self._row_by_locator:
            path = to_local_path(locator)
            if path and path.is_symlink():
                locator = create_local_item("", os.path.realpath(path)).locator
        return self._row_by_locator.get(locator, NOT_FOUND)

    def find_file(self, locator: str) -> int:
        """Return the row of the image at `locator`, or else of an image with the same content.

        The content identifies the copies in an export, even after they have been moved or renamed.
        """
        row = self.find_by_locator(locator)
        path = to_local_path(locator)
        if row != NOT_FOUND or path is None:
            return row
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxh3_128).hexdigest()
        except OSError:
            return NOT_FOUND
        rows = self._rows_by_digest.get(digest, [NOT_FOUND])
        if len(rows) > 1:  # Identical images are exported under different names.
            named_row = self._row_by_export_stem.get(path.stem.casefold(), NOT_FOUND)
            if named_row in rows:
                return named_row
        return rows[0]

    def find_by_paths(self, paths: pd.Series[str], directories: list[Path]) -> list[int]:
        """Return the row of each of `paths`.

        A path is tried relative to each of `directories`, then as a locator, then as a `path` of results.csv.
        """
        paths = escape_formula_paths(paths)
        rows = {path: self._find_by_path(path, directories) for path in paths.unique().tolist()}
        return [rows[path] for path in paths]

    def find_by_name(self, path: str, split: str) -> int:
        """Return the row of the image that has the file name of `path`, or that exports give that name.

        If several images have the file name, all of `path` and then `split` must identify one of them.
        """
        posix_path = PurePosixPath(path.replace("\\", "/"))
        rows = self._rows_by_file_name.get(posix_path.name, [])
        for substring in (f"/{posix_path}", f"/{split}"):
            if len(rows) > 1:
                rows = [row for row in rows if substring in self._full_paths[row]]
        if len(rows) == 1:
            return rows[0]
        stem = posix_path.stem.casefold()
        if stem not in self._row_by_export_stem:
            stem = _UPLOAD_PREFIX.sub("", stem)
        return self._row_by_export_stem.get(stem, NOT_FOUND)

    def _find_by_path(self, path: str, directories: list[Path]) -> int:
        for spelling in (path, path.replace("\\", "/")):
            for directory in directories:
                locator = create_local_item(path, os.fspath(directory / spelling)).locator
                row = self.find_by_locator(locator)
                if row != NOT_FOUND:
                    return row
        return self._row_by_locator.get(path, self._row_by_path.get(path, NOT_FOUND))

    @cached_property
    def _full_paths(self) -> list[str]:
        return to_absolute_paths(self._images["locator"]).tolist()

    @cached_property
    def _rows_by_file_name(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, path in enumerate(self._full_paths):
            rows[path.rpartition("/")[2]].append(row)
        return rows

    @cached_property
    def _rows_by_digest(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, digest in enumerate(self._images["digest"].tolist()):
            rows[digest].append(row)
        return rows

    @cached_property
    def _row_by_export_stem(self) -> dict[str, int]:
        return {stem.casefold(): row for row, stem in enumerate(compute_export_stems(self._images))}

"""Lists of paths or URLs. A list is untrusted, so it may name fewer kinds of source than a command line."""

# Paths stay strings here: pathlib would normalise what the user wrote, and is slower for a million files.
# ruff: noqa: PTH111, PTH113, PTH118, PTH120, PTH208

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from urllib.parse import urljoin

import pandas as pd

from commonsight.arguments import PATH_COLUMNS
from commonsight.base.paths import is_absolute, to_forward_slashes
from commonsight.errors import CommonsightError, UnreadableError, UsageError
from commonsight.sources.archives import get_archive_locator
from commonsight.sources.files import create_local_item, create_resolved_item, to_local_path
from commonsight.sources.items import Item, get_file_kind
from commonsight.sources.list_formats import EXPORT_COLUMNS, ParsedList, parse_list, strip_label
from commonsight.sources.locators import iter_ancestors
from commonsight.sources.urls import (
    create_remote_item,
    format_rejected_entry,
    get_scheme,
    is_web,
    strip_query,
)

# These schemes reach only the endpoint that the user configured. Others name a host, or the local disk.
OBJECT_STORE_SCHEMES = ("s3", "s3a", "gs", "gcs")
# The number of entries sampled to choose the path column, and the base directory of relative paths.
_SAMPLE_SIZE = 200
# The number of a COCO file's images that are looked up in each candidate directory.
_PROBE_COUNT = 3
# A directory and a file name in printable ASCII, with no colon or backslash.
_SIMPLE_PATH = re.compile(r"((?:[ -9;-\[\]-~]*/)?)([ -.0-9;-\[\]-~]+)")
_LABEL_SEPARATOR = re.compile(r"[ \t,;]")
_URL_COLUMN_NAME = re.compile("ur[li]|link")


@dataclass(frozen=True)
class EntryResolver:
    """Converts the entries of one list to rows."""

    source: str
    list_location: str  # The list's path, or its URL after any redirects.
    base_directory: str | None = None  # For relative paths. It is None if the list is remote.
    display_directory: str = ""  # The base directory as it appears in the `path` column.
    requires_urls: bool = False
    is_export: bool = False  # Whether commonsight exported the list, whose entries are then locators.

    def resolve_entries(self, entries: list[str]) -> Iterator[tuple[str, Item, str]]:
        """Yield each entry's file kind, the file's row, and the locator prefix of an archive member or ""."""
        # Most entries are simple local paths, so each of their directories is resolved only once.
        resolve_directory = lru_cache(self._resolve_directory)
        allows_local_paths = self.base_directory is not None and not self.requires_urls
        for entry in entries:
            simple_path = _SIMPLE_PATH.fullmatch(entry) if allows_local_paths else None
            if simple_path:
                directory, name = simple_path.groups()
                display_directory, real_directory = resolve_directory(directory)
                kind = get_file_kind(name)
                item = create_resolved_item(display_directory + name, real_directory + name, self.source)
                member_prefix = ""
            else:
                file_entry = (get_archive_locator(entry) if self.is_export else None) or entry
                kind = get_file_kind(strip_query(file_entry))
                item = self.resolve_entry(file_entry)
                member_prefix = entry.removesuffix(file_entry)
            # Lists are not expanded recursively.
            yield "image" if kind == "list" else kind, item, member_prefix

    def resolve_entry(self, entry: str) -> Item:
        """Return the row for one entry. It is unreadable if this list may not name that kind of location."""
        scheme = get_scheme(entry)
        if (scheme and is_web(entry)) or (scheme in OBJECT_STORE_SCHEMES and not is_web(self.list_location)):
            return create_remote_item(entry, self.source)
        if scheme or "://" in entry or entry.lower().startswith(("file:", "data:")):
            reason = "a list may not name a URL of this kind"
        elif self.base_directory is None and is_web(self.list_location):
            with suppress(ValueError):
                url = urljoin(self.list_location, entry.replace("\\", "/"))
                if is_web(url):
                    return create_remote_item(url, self.source)
            reason = "a list on the web may name only web addresses"
        elif self.requires_urls:
            reason = "not a URL"
        elif self.base_directory is not None:
            path = _normalize_to_disk(entry, self.base_directory)
            display_path = os.path.join(self.display_directory, path)
            return create_local_item(display_path, os.path.join(self.base_directory, path), self.source)
        elif _is_absolute_entry(entry):
            reason = "a remote list may not name a local file"
        else:
            return create_remote_item(_join_object_url(self.list_location, entry), self.source)
        name = format_rejected_entry(entry)
        return Item(name, self.source, "", name).to_unreadable(reason)

    def _resolve_directory(self, directory: str) -> tuple[str, str]:
        """Return the display path and the real path of an entry's `directory`, as prefixes for file names."""
        real_path = os.path.realpath(os.path.expanduser(os.path.join(self.base_directory or "", directory)))
        display_prefix = to_forward_slashes(os.path.join(self.display_directory, directory))
        real_prefix = os.path.join(real_path, "")
        return display_prefix, real_prefix


def parse_entries(
    list_file: Item,
    data: bytes,
    list_location: str,
    previous_locators: list[str],
    check_exists: Callable[[Item], bool],
    working_directory: str,
) -> tuple[list[str], EntryResolver]:
    """Return the entries in a list's `data`, in order, and the resolver that converts them to rows.

    `previous_locators` is a sample of the list's rows in the previous run. `check_exists` raises
    UnreadableError if it cannot determine whether a file exists.
    """
    _index_directory_names.cache_clear()
    list_directory = None if get_scheme(list_location) else os.path.dirname(list_location)
    search_directories = [] if list_directory is None else [list_directory, working_directory]
    parsed = parse_list(data, list_file.path, PATH_COLUMNS)
    is_export = set(parsed.table) >= EXPORT_COLUMNS
    column = "locator" if is_export else _choose_path_column(parsed, list_file.path, search_directories)
    resolver = EntryResolver(
        list_file.source,
        list_location,
        base_directory=list_directory,
        display_directory=os.path.dirname(list_file.path),
        requires_urls=_URL_COLUMN_NAME.search(str(column)) is not None,
        is_export=is_export,
    )
    if column is None:
        return [], resolver

    entries = _get_nonempty_cells(parsed.table, column)
    if parsed.is_plain_text:  # Drop comment lines.
        entries = [
            entry
            for entry in entries
            if not entry.startswith("#") or _is_file_name(entry, search_directories)
        ]
    if not isinstance(column, str):  # The list has no header, so its columns are numbered.
        entries = [_strip_entry_label(entry, list_directory or working_directory) for entry in entries]
        # A title, or an unrecognised header, may precede the first file name.
        start = next(index for index, entry in enumerate(entries) if _is_file_name(entry, search_directories))
        entries = entries[start:]
    if parsed.image_directories and entries and column == "file_name":
        try:
            entries = _locate_coco_images(parsed, entries, resolver, previous_locators, check_exists)
        except UnreadableError as error:
            raise CommonsightError(f"cannot list the images of {list_file.path}: {error}") from None
    if list_directory is not None:
        base_directory = _choose_base_directory(entries, list_directory, previous_locators, working_directory)
        if base_directory != list_directory:
            resolver = replace(resolver, base_directory=base_directory, display_directory="")
    return entries, resolver


def sample_evenly[T](values: list[T]) -> list[T]:
    """Return at most `_SAMPLE_SIZE` of `values`, at a regular stride."""
    return values[:: len(values) // _SAMPLE_SIZE + 1]


def _get_nonempty_cells(table: pd.DataFrame, column: Hashable) -> list[str]:
    return [cell for cell in table[column].tolist() if cell]


def _locate_coco_images(
    parsed: ParsedList,
    file_names: list[str],
    resolver: EntryResolver,
    previous_locators: list[str],
    check_exists: Callable[[Item], bool],
) -> list[str]:
    """Return a COCO file's entries: its `file_names` in the directory that has them, or else its URLs.

    Raise UnreadableError if a lookup failed and the fallback would make stored images count as removed.
    """
    lookup_error = None
    for prefix in ("", *(f"{directory}/" for directory in parsed.image_directories)):
        for file_name in file_names[:_PROBE_COUNT]:
            try:
                if check_exists(resolver.resolve_entry(prefix + file_name)):
                    return [name if _is_absolute_entry(name) else prefix + name for name in file_names]
            except UnreadableError as error:
                # Some servers deny access to any missing file, so a later directory may still succeed.
                lookup_error = error

    has_urls = "coco_url" in parsed.table
    entries = _get_nonempty_cells(parsed.table, "coco_url") if has_urls else file_names
    if lookup_error and previous_locators:
        locators = {resolver.resolve_entry(entry).locator for entry in entries}
        if locators.isdisjoint(previous_locators):
            raise lookup_error
    return entries


def _is_absolute_entry(entry: str) -> bool:
    return is_absolute(entry.replace("\\", "/")) or entry.startswith("~") or "://" in entry


def _join_object_url(list_url: str, entry: str) -> str:
    """Return the URL of an `entry` that is relative to `list_url`. `..` cannot leave the bucket."""
    scheme, _, remainder = list_url.partition("://")
    bucket, _, list_key = remainder.partition("/")
    key = posixpath.join("/", posixpath.dirname(list_key), entry.replace("\\", "/"))
    return f"{scheme}://{bucket}{posixpath.normpath(key)}"


def _choose_base_directory(
    entries: list[str], list_directory: str, previous_locators: list[str], working_directory: str
) -> str:
    """Return the base directory for a local list's relative paths.

    It is the previous run's if any entry exists there, or else the candidate in which most entries exist.
    """
    # The test of characters is a fast path that avoids the regular expression for most entries.
    relative_entries = [
        entry for entry in entries if not ((":" in entry or entry[0] in "/\\~") and _is_absolute_entry(entry))
    ]
    if not relative_entries:
        return list_directory
    candidates = [
        list_directory,
        working_directory,
        *(f"{ancestor}/" for ancestor in iter_ancestors(list_directory)),
    ]
    previous_directory = _infer_previous_base_directory(relative_entries, previous_locators)
    if previous_directory is not None:
        if _count_existing(relative_entries, previous_directory):
            return previous_directory
        candidates.insert(0, previous_directory)
    return max(candidates, key=lambda directory: _count_existing(relative_entries, directory))


def _infer_previous_base_directory(relative_entries: list[str], previous_locators: list[str]) -> str | None:
    """Return the directory that, joined with `relative_entries`, gives the most `previous_locators`."""
    paths = (to_local_path(get_archive_locator(locator) or locator) for locator in previous_locators)
    previous_paths = [to_forward_slashes(str(path)) for path in paths if path]
    if not previous_paths:
        return None
    # Comparing the last few characters first avoids normalising most entries.
    endings = {path[-8:].rpartition("/")[2] for path in previous_paths}
    normalized_entries = {
        posixpath.normpath(entry.replace("\\", "/"))
        for entry in relative_entries
        if "\\" in entry or entry[-8:].rpartition("/")[2] in endings
    }
    directory_counts = Counter(
        ancestor or "/"
        for path in previous_paths
        for ancestor in iter_ancestors(path)
        if path[len(ancestor) + 1 :] in normalized_entries
    )
    return directory_counts.most_common(1)[0][0] if directory_counts else None


def _normalize_to_disk(entry: str, base_directory: str) -> str:
    """Return `entry` if it exists, or else with forward slashes and the disk's Unicode normalisation form."""
    if (entry.isascii() and "\\" not in entry) or os.path.isfile(os.path.join(base_directory, entry)):
        return to_forward_slashes(entry)
    path = ""
    for component in entry.replace("\\", "/").split("/"):
        if not component.isascii():
            disk_names = _index_directory_names(os.path.join(base_directory, path))
            component = disk_names.get(unicodedata.normalize("NFC", component), component)
        path += f"{component}/"
    return path[:-1]


@lru_cache(maxsize=1_024)
def _index_directory_names(directory: str) -> dict[str, str]:
    """Return the names in `directory`, keyed by their NFC forms."""
    with suppress(OSError, ValueError):
        return {unicodedata.normalize("NFC", name): name for name in os.listdir(directory or ".")}
    return {}


def _is_file_name(cell: str, directories: list[str]) -> bool:
    """Return whether `cell` is a URL, has an image or archive suffix, or exists in one of `directories`."""
    if get_scheme(cell) or get_file_kind(strip_label(cell)) in ("image", "tar", "zip"):
        return True
    return any(_count_existing([cell], directory) for directory in directories)


def _strip_entry_label(entry: str, base_directory: str) -> str:
    """Return `entry` without a trailing label, unless the whole entry is a file name."""
    if not _LABEL_SEPARATOR.search(entry):
        return entry
    path = strip_label(entry)
    is_file_name = (
        path == entry or get_file_kind(entry) == "image" or _count_existing([entry], base_directory)
    )
    return entry if is_file_name else path


def _count_existing(entries: list[str], base_directory: str) -> int:
    """Return how many of a sample of `entries` are files under `base_directory`."""
    paths = (_normalize_to_disk(entry, base_directory) for entry in sample_evenly(entries))
    return sum(os.path.isfile(os.path.join(base_directory, path)) for path in paths)


def _choose_path_column(parsed: ParsedList, display_path: str, directories: list[str]) -> Hashable:
    """Return the column that names the images, by its header or else by its cells. None if there is none."""
    table = parsed.table
    nonempty_columns = [column for column in table if (table[column] != "").any()]
    for column in PATH_COLUMNS:
        if column in nonempty_columns:
            return column
    candidates = [
        column
        for column in nonempty_columns
        if any(_is_file_name(cell, directories) for cell in table[column].head(_SAMPLE_SIZE))
    ]
    if len(candidates) == 1:
        return candidates[0]
    if parsed.is_plain_text or not nonempty_columns:
        return None
    raise UsageError(f"cannot tell which column of {display_path} names the images; rename it to path or url")

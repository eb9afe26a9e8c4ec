"""Glob patterns, and listing the files in a local directory or glob."""

# Paths stay strings here: pathlib would normalise what the user wrote, and is slower for a million files.
# ruff: noqa: PTH111, PTH112, PTH113, PTH116, PTH118, PTH123

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from fsspec.utils import glob_translate

from commonsight.base.paths import to_forward_slashes
from commonsight.errors import CommonsightError, UsageError
from commonsight.sources.export_manifest import ExportManifest
from commonsight.sources.files import format_local_version, to_local_locator
from commonsight.sources.items import (
    ARCHIVE_KINDS,
    EXPORT_MANIFEST_NAME,
    FileKind,
    Item,
    get_file_kind,
    get_format_name,
    has_hidden_component,
    is_hidden,
    to_valid_unicode,
)
from commonsight.sources.locators import iter_ancestors
from commonsight.sources.steps import ListingTask, Step, StepOutput
from commonsight.vision.decoding import detect_format

WILDCARD = re.compile(r"[*?]|\[.+\]")
# The number of bytes read from the start of a file to recognise an image or a store's manifest.
HEADER_SIZE = 4096
STORE_MANIFEST_NAME = "manifest.json"
STORE_SIGNATURE = re.compile(rb'"format"\s*:\s*"commonsight"')
# Mount points are detected down to this depth. The cost of `ismount` is quadratic in the depth.
_MAX_MOUNT_DEPTH = 64

# Export manifests, each with the path of its directory, including the trailing slash.
type _ExportManifests = list[tuple[str, ExportManifest]]


class GlobPattern:
    """The components of a glob below its root directory. With no components it matches everything.

    Everything inside a matching directory matches too. `kinds` are the kinds of file that are listed.
    """

    def __init__(self, components: list[str]) -> None:
        self.components = components
        # A text file or table next to images is a sidecar, unless the glob selects such files.
        self.kinds = {"image", *ARCHIVE_KINDS, "unknown"}
        if components and get_file_kind(components[-1]) == "list":
            self.kinds.add("list")
        # fsspec rejects ** inside a name, where a shell treats it as *.
        names = [name if name == "**" else re.sub(r"\*+", "*", name) for name in components]
        prefix_globs = ["/".join(names[: index + 1]) for index in range(len(names))]
        full_globs = [*prefix_globs[-1:], "/".join([*names, "**"])]
        self._full_regex = re.compile("|".join(map(glob_translate, full_globs)))
        self._prefix_regex = re.compile("|".join(map(glob_translate, [*full_globs, *prefix_globs])))

    def can_match_subtree(self, relative_path: str) -> bool:
        """Return whether `relative_path`, or a path below it, can match."""
        return not self.components or bool(self._prefix_regex.match(relative_path))

    def matches(self, relative_path: str) -> bool:
        """Return whether `relative_path`, or one of its ancestors, matches."""
        return not self.components or bool(self._full_regex.match(relative_path))


def split_glob(glob: str) -> tuple[str, GlobPattern]:
    """Return the root directory of `glob`, with a trailing slash, and the pattern below it."""
    components = glob.rstrip("/").split("/")
    for index, component in enumerate(components):
        if WILDCARD.search(component) and not os.path.isdir("/".join(components[: index + 1])):
            root = "".join(f"{name}/" for name in components[:index])
            return root, GlobPattern(components[index:])
    return glob.rstrip("/") + "/", GlobPattern([])


class _Directory(NamedTuple):
    """A directory to be listed."""

    path: str
    relative_path: str  # Below the walk's root, with a trailing slash. It is "" for the root.
    source: str
    export_manifests: _ExportManifests  # Those that may cover files in this directory.


class _DirectoryEntry(NamedTuple):
    name: str
    is_directory: bool
    is_link: bool


class LocalWalk:
    """Lists the files under `root` that match `pattern`, in order of path, as steps of a listing.

    `root` is as the user wrote it, with a trailing slash, and `exclude` is the store being written.
    A symbolic link to a directory is followed, unless the walk also reaches that directory without it.
    """

    def __init__(self, root: str, pattern: GlobPattern, source: str, exclude: str | None) -> None:
        self._root = root
        self._pattern = pattern
        self._source = source
        self._real_root = os.path.realpath(os.path.expanduser(root))
        self._excluded_path = exclude and os.path.realpath(os.path.expanduser(exclude))
        # Maps the real path of the root, and of each followed link's target, to its relative path.
        self._subtree_roots = {to_forward_slashes(self._real_root): ""}

    def create_first_step(self) -> Step:
        """Return the step that lists the root. It yields the steps for the rest of the tree."""
        export_manifests = _find_ancestor_export_manifests(self._real_root)
        return Step(self._scan_directory, (_Directory(self._real_root, "", self._source, export_manifests),))

    def _scan_directory(self, task: ListingTask, directory: _Directory) -> list[Step]:
        """Read the names in `directory`, and return a step for each batch of them."""
        max_entries = task.budget + 1 if task.on_driver else None
        with self._translate_errors(), os.scandir(directory.path) as scan:
            entries = sorted(
                _DirectoryEntry(entry.name, _is_directory(entry), entry.is_symlink())
                for entry in islice(scan, max_entries)
            )
        if len(entries) == max_entries:  # Too large for the driver. This cost defers it to a worker.
            return [Step(self._scan_directory, (directory,), len(entries))]

        path_prefix = os.path.join(directory.path, "")
        export_manifests = list(directory.export_manifests)
        with self._translate_errors():
            if directory.path == self._excluded_path or is_store(directory.path):
                if directory.relative_path:
                    return []
                raise create_store_as_source_error(to_valid_unicode(self._root) or "./")
            for entry in entries:
                if not entry.name.startswith(EXPORT_MANIFEST_NAME):
                    continue
                manifest = ExportManifest.read(path_prefix + entry.name)
                if manifest and should_apply_export_manifest(manifest, directory.relative_path):
                    export_manifests.append((path_prefix, manifest))

        directory = directory._replace(export_manifests=export_manifests)
        batch_size = task.budget // 2 + 1
        batches = (entries[start : start + batch_size] for start in range(0, len(entries), batch_size))
        return [Step(self._list_entries, (directory, batch), len(batch)) for batch in batches]

    def _list_entries(
        self, task: ListingTask, directory: _Directory, entries: list[_DirectoryEntry]
    ) -> Iterator[StepOutput]:
        """Yield the kind and row of each file in `entries`, and a step for each subdirectory."""
        path_prefix = os.path.join(directory.path, "")
        with self._translate_errors():
            for entry in entries:
                relative_path = directory.relative_path + entry.name
                if is_hidden(entry.name) or not self._pattern.can_match_subtree(relative_path):
                    continue
                path = path_prefix + entry.name
                if entry.is_directory:
                    subdirectory = self._enter_subdirectory(directory, entry, path, relative_path)
                    if subdirectory:
                        yield Step(self._scan_directory, (subdirectory,))
                    continue
                if directory.export_manifests and _is_exported(path, directory.export_manifests):
                    continue
                kind = get_file_kind(entry.name)
                is_listed_kind = kind in self._pattern.kinds
                version = self._read_version(entry, path, kind, relative_path) if is_listed_kind else None
                if version is not None:
                    display_path = to_valid_unicode(self._root + relative_path)
                    yield kind, Item(display_path, directory.source, version, to_local_locator(path))
                elif self._pattern.matches(relative_path):
                    task.skipped_counts[get_format_name(relative_path)] += 1

    def _enter_subdirectory(
        self, parent: _Directory, entry: _DirectoryEntry, path: str, relative_path: str
    ) -> _Directory | None:
        """Return the subdirectory or link target to list, or None if the walk reaches it by another path."""
        if entry.is_link:
            target = os.path.realpath(path)
            if self._is_reachable(target):
                return None
            self._subtree_roots[to_forward_slashes(target)] = relative_path + "/"
            return _Directory(target, relative_path + "/", self._source, [])
        if to_forward_slashes(path) in self._subtree_roots:
            return None
        # A mount point is a separate source, so that its images are not removed while it is unmounted.
        is_mount = relative_path.count("/") < _MAX_MOUNT_DEPTH and os.path.ismount(path)
        source = to_local_locator(path) if is_mount else parent.source
        return _Directory(path, relative_path + "/", source, parent.export_manifests)

    def _is_reachable(self, target: str) -> bool:
        """Return whether a link's `target` is listed without that link, or is an ancestor of the root."""
        if self._real_root.startswith(os.path.join(target, "")):
            return True
        target = to_forward_slashes(target)
        if target in self._subtree_roots:
            return True
        for ancestor in iter_ancestors(target):
            if ancestor in self._subtree_roots:
                subpath = target[len(ancestor) + 1 :]
                relative_path = self._subtree_roots[ancestor] + subpath
                if not has_hidden_component(subpath) and self._pattern.can_match_subtree(relative_path):
                    return True
        return False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failed_path = to_valid_unicode(error.filename or self._root)
            raise CommonsightError(f"cannot list {failed_path}: {error.strerror}") from None

    def _read_version(
        self, entry: _DirectoryEntry, path: str, kind: FileKind, relative_path: str
    ) -> str | None:
        """Return a file's version, "" for a broken link to an image, or None if the file gets no row."""
        is_match = self._pattern.matches(relative_path)
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            if kind != "image" and error.errno == errno.ENOENT and entry.is_link:
                # The target may be a directory, whose images would count as removed.
                raise CommonsightError(
                    f"{to_valid_unicode(self._root + relative_path)} is a link to something that is missing; "
                    "restore its target, or remove the link"
                ) from None
            return "" if kind == "image" and entry.is_link and is_match else None
        if not (stat.S_ISREG(status.st_mode) and is_match):
            return None
        if kind == "unknown":
            header = _read_header(path)
            # A file that cannot be opened may be a stored image, which must not count as removed.
            if header is not None and not detect_format(header):
                return None
        return format_local_version(status)


def is_store(directory: str | os.PathLike[str]) -> bool:
    """Return whether a local directory contains a store's manifest."""
    manifest_path = os.path.join(directory, STORE_MANIFEST_NAME)
    return os.path.isfile(manifest_path) and bool(STORE_SIGNATURE.search(_read_header(manifest_path) or b""))


def create_store_as_source_error(directory: str) -> UsageError:
    """Return the error for a source `directory` that is itself a store."""
    return UsageError(f"{directory} is a store; keep the store in a separate directory from the images")


def should_apply_export_manifest(manifest: ExportManifest, relative_directory: str) -> bool:
    """Return whether to omit the files of the export in `relative_directory`, which is "" for the source.

    An export that is itself the source is listed in full, unless it was written into a directory of inputs.
    """
    return bool(relative_directory) or "" in manifest.source_directories


def _find_ancestor_export_manifests(root: str) -> _ExportManifests:
    """Return the manifests above `root` whose exports wrote into `root` while it held a store's inputs."""
    manifests = []
    for ancestor in PurePath(root).parents:
        path_prefix = os.path.join(ancestor, "")
        manifest = ExportManifest.read(path_prefix + EXPORT_MANIFEST_NAME)
        relative_root = to_forward_slashes(root.removeprefix(path_prefix))
        if manifest and f"{relative_root}/" in manifest.source_directories:
            manifests.append((path_prefix, manifest))
    return manifests


def _is_exported(path: str, manifests: _ExportManifests) -> bool:
    return any(
        manifest.contains_file(to_forward_slashes(path.removeprefix(prefix)), path)
        for prefix, manifest in manifests
    )


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return False


def _read_header(path: str) -> bytes | None:
    """Return the first bytes of a file: b"" if it is no longer a file, or None if permission is denied."""
    try:
        with open(path, "rb") as file:
            return file.read(HEADER_SIZE)
    except FileNotFoundError, IsADirectoryError:
        return b""
    except PermissionError:
        return None

"""Listing the files in a directory or a glob on an fsspec file system, such as S3."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from commonsight.errors import CommonsightError, UnreadableError, UsageError
from commonsight.sources.directories import (
    HEADER_SIZE,
    STORE_MANIFEST_NAME,
    STORE_SIGNATURE,
    GlobPattern,
    create_store_as_source_error,
    should_apply_export_manifest,
    split_glob,
)
from commonsight.sources.export_manifest import ExportManifest
from commonsight.sources.files import call_with_filesystem, format_remote_version, translate_io_errors
from commonsight.sources.items import (
    EXPORT_MANIFEST_NAME,
    get_file_kind,
    get_format_name,
    has_hidden_component,
)
from commonsight.sources.steps import ListingTask, Step, StepOutput
from commonsight.sources.urls import create_remote_item, get_scheme, strip_credentials

# For these schemes, `find` without `maxdepth` is one paginated request for the whole tree, and it raises if
# that fails. In all other cases fsspec's `find` omits the directories that it cannot list, whose images
# would then count as removed.
_FLAT_LISTING_SCHEMES = ("s3", "s3a", "gs", "gcs", "hf")

type FileInfo = dict[str, Any]


def resolve_remote_source(
    task: ListingTask, url: str, exclude: str | None, list_on_workers: bool
) -> list[StepOutput]:
    """Return the file at `url`, or the step that lists the directory or glob that `url` names.

    `exclude` is the URL of the store being written. With `list_on_workers`, the step's cost exceeds the
    task's budget, so that the driver leaves it to a worker.
    """
    root, pattern = split_glob(url)
    with _translate_listing_errors(url):
        info = _get_info(url)
        if info and info["type"] == "file" and not url.endswith("/"):
            return [(get_file_kind(url), create_remote_item(url, version=format_remote_version(info)))]
        if info:  # A directory whose name may contain wildcard characters.
            root = url.rstrip("/") + "/"
            pattern = GlobPattern([])
        elif not pattern.components or not _get_info(root):
            raise UsageError(f"{_to_source(url)} does not exist")
    cost = task.budget + 1 if list_on_workers else 1
    return [Step(_list_remote_files, (url, root, pattern, exclude), cost)]


def _to_source(url: str) -> str:
    return strip_credentials(url).rstrip("/")


@contextmanager
def _translate_listing_errors(url: str) -> Iterator[None]:
    try:
        with translate_io_errors():
            yield
    except UnreadableError as error:
        raise CommonsightError(f"cannot list {_to_source(url)}: {error}") from None


def _get_info(url: str) -> FileInfo | None:
    try:
        return dict(call_with_filesystem(url, lambda filesystem, path: filesystem.info(path)))
    except FileNotFoundError:
        return None


def _list_remote_files(
    task: ListingTask, url: str, root: str, pattern: GlobPattern, exclude: str | None
) -> Iterator[StepOutput]:
    """Yield the kind and row of each file under `root` that matches `pattern`, in order of path."""
    # A glob for files, without **, matches nothing deeper than its number of components.
    has_fixed_depth = (
        pattern.components and "**" not in pattern.components and get_file_kind(url) != "unknown"
    )
    max_depth = len(pattern.components) if has_fixed_depth else None
    use_flat_listing = max_depth is None and get_scheme(url) in _FLAT_LISTING_SCHEMES
    with _translate_listing_errors(url):
        scan_tree = partial(_scan_tree, pattern, max_depth, use_flat_listing)
        versions, store_directories = call_with_filesystem(root, scan_tree)

    display_root = strip_credentials(root)
    if exclude:
        excluded_directory = _to_source(exclude) + "/"
        if excluded_directory.startswith(display_root):
            store_directories += (excluded_directory.removeprefix(display_root),)
    if "" in store_directories:
        raise create_store_as_source_error(display_root)

    source = _to_source(url)
    # Sorting with NUL for the slash gives the order of a depth-first walk, as for a local directory.
    for name in sorted(versions, key=lambda name: name.replace("/", "\0")):
        if name.startswith(store_directories) or has_hidden_component(name) or not pattern.matches(name):
            continue
        kind = get_file_kind(name)
        # Checking the content would cost a request, so a file of unknown kind gets a row unless it is empty.
        if kind not in pattern.kinds or (kind == "unknown" and versions[name].startswith("0-")):
            task.skipped_counts[get_format_name(name)] += 1
        else:
            yield kind, create_remote_item(root + name, source, versions[name])


def _scan_tree(
    pattern: GlobPattern, max_depth: int | None, use_flat_listing: bool, filesystem: Any, root_path: str
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the version of each file that no export wrote, and the directories that are stores.

    All paths are relative to `root_path`, and a directory's path ends with a slash unless it is the root.
    """
    if use_flat_listing:
        files = filesystem.find(root_path, detail=True).items()
    else:
        files = _walk_tree(filesystem, root_path, pattern, max_depth)

    versions = {}
    sizes = {}
    store_directories = []
    export_manifests = []
    for path, info in files:
        if info["type"] == "directory" or path.endswith("/"):
            continue
        name = path.removeprefix(root_path).lstrip("/")
        versions[name] = format_remote_version(info)
        sizes[name] = info["size"] or 0
        base_name = name.rpartition("/")[2]
        directory = name.removesuffix(base_name)
        if base_name == STORE_MANIFEST_NAME and sizes[name]:
            header = filesystem.cat_file(path, start=0, end=min(sizes[name], HEADER_SIZE))
            if STORE_SIGNATURE.search(header):
                store_directories.append(directory)
        elif base_name.startswith(EXPORT_MANIFEST_NAME):
            export_manifest = ExportManifest.parse(filesystem.cat_file(path))
            if should_apply_export_manifest(export_manifest, directory):
                export_manifests.append((directory, export_manifest))

    for directory, export_manifest in export_manifests:
        for name in [name for name in versions if name.startswith(directory)]:
            if export_manifest.contains_file(name.removeprefix(directory), sizes[name]):
                del versions[name]
    return versions, tuple(store_directories)


def _walk_tree(
    filesystem: Any, root_path: str, pattern: GlobPattern, max_depth: int | None
) -> Iterator[tuple[str, FileInfo]]:
    """Yield the path and info of each file in the directories where `pattern` can match.

    Each directory is listed with `ls`, which raises on failure. Directories that cannot contain a match
    are not requested, so they need not be readable.
    """
    pending_directories = [(root_path, 1)]
    while pending_directories:
        directory, depth = pending_directories.pop()
        for info in filesystem.ls(directory, detail=True):
            if info["type"] != "directory":
                yield info["name"], info
                continue
            path = info["name"].rstrip("/")
            name = path.removeprefix(root_path).lstrip("/")
            is_self = path == directory.rstrip("/")  # An object store may list the directory's own marker.
            is_skipped = is_self or depth == max_depth or has_hidden_component(name)
            if not is_skipped and pattern.can_match_subtree(name):
                pending_directories.append((path, depth + 1))

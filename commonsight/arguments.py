"""The types of the public functions' arguments, and the checks that they share."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from commonsight.base.paths import to_forward_slashes
from commonsight.errors import UsageError
from commonsight.settings import Device, Model, Quality, Regions

Location = str | os.PathLike[str]
Sources = Location | Iterable[Location]  # or a DataFrame with a column of them
Images = Any  # as Sources, or Pillow images, arrays and the bytes of files
Format = str  # a key of `commonsight.datasets.formats.EXPORT_FORMATS`
Method = Literal["guided", "average"]

# Names of a column of image paths, in order of preference.
PATH_COLUMNS = (
    *("path", "image_path", "file_path", "filepath"),
    *("url", "image_url", "img_url", "imageurl", "uri", "urls", "paths"),
    *("file", "filename", "file_name", "image", "link"),
)


class TablePath(str):
    """A path from a table. As in a list file, a missing file gives an `unreadable` row and not an error."""


class ClusterOptions(TypedDict, total=False):
    """The options that choose a cluster. docs/settings.md describes each."""

    workers: int | Literal["auto"] | None
    scheduler: str | None


class WebOptions(TypedDict, total=False):
    """How URLs are fetched. docs/settings.md describes each."""

    allow_private_hosts: bool | None
    proxy: str | None
    user_agent: str | None
    ignore_opt_outs: bool | None


class RunOptions(WebOptions, total=False):
    """Where and how to run. docs/settings.md describes each."""

    weights: Location | None
    text_weights: Location | None
    mask_weights: Location | None
    device: Device | None
    workers: int | Literal["auto"] | None
    scheduler: str | None
    shard_size: int | Literal["auto"] | None


class Options(RunOptions, total=False):
    """Every option. One that is omitted or None has the store's value, or else the default."""

    features: str | None
    quality: Quality | None
    regions: Regions | None
    categories: int | Literal["auto"] | None
    granularity: float | None
    classes: Location | Iterable[str] | None
    examples: Location | None
    fuse: bool | None
    index: bool | None
    model: Model | None
    words: int | Literal["auto"] | None
    seed: int | None
    refit: bool | None
    parameters: Mapping[str, Any] | None


class ExportOptions(ClusterOptions, WebOptions, total=False):
    """What to export and how. docs/exports.md describes each."""

    only: Any  # paths, a DataFrame with a `path` column, or a file of either
    categories: int | str | Iterable[int | str] | None
    exclude: int | str | Iterable[int | str] | None
    min_score: float
    min_scores: Mapping[int, float] | Mapping[str, float] | None
    top: int | None
    main_only: bool
    masks: bool
    complete_only: bool
    min_confidence: float
    min_object_score: float | None
    duplicates: bool
    off_topic: Literal["groups", "nearest"] | None
    exclude_flags: str | Iterable[str] | None
    validation: float
    images: Literal["link", "copy", "crop"] | None
    overwrite: bool


def normalize_location(location: Location) -> str:
    """Return `location`, a path or a URL, as a string with `~` expanded and forward slashes."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"expected a path or a URL, not {location!r:.60}")
    text = os.path.expanduser(location)  # noqa: PTH111 (Path would turn s3://a into s3:/a)
    return text if "://" in text else to_forward_slashes(text)


def normalize_sources(sources: Sources) -> list[str]:
    """Return `sources`, one or several paths or URLs, as a list of strings."""
    locations = normalize_images(sources)
    if not all(isinstance(location, str) for location in locations):
        raise UsageError("only classify and similar take images in memory; give paths or URLs")
    return locations


def normalize_images(sources: Images) -> list[Any]:
    """Return what `normalize_sources` does, but pass images in memory through unchanged."""
    if hasattr(sources, "columns"):
        sources = _get_path_column(sources)
    if hasattr(sources, "dropna"):
        images = [
            source if _is_image(source) else TablePath(normalize_location(source))
            for source in sources.dropna()
        ]
    else:
        is_collection = isinstance(sources, Iterable) and not (isinstance(sources, str) or _is_image(sources))
        images = [
            source if _is_image(source) or isinstance(source, TablePath) else normalize_location(source)
            for source in (sources if is_collection else [sources])
        ]
    if not images:
        raise UsageError("the list of sources is empty; give at least one directory, archive, list or image")
    return images


def _get_path_column(table: Any) -> Any:
    """Return the column of `table` whose name comes first in `PATH_COLUMNS`, ignoring case."""
    columns = {str(name).lower(): name for name in table.columns}
    for name in PATH_COLUMNS:
        if name in columns:
            return table[columns[name]]
    raise UsageError("the table of images has no column named path or url")


def _is_image(value: object) -> bool:
    """Return whether `value` is one image. A 1-D array holds paths, and a 4-D array holds several images."""
    is_pillow = hasattr(value, "getpixel")
    is_array = getattr(value, "ndim", 0) in (2, 3)
    return is_pillow or is_array or isinstance(value, bytes | bytearray | memoryview)

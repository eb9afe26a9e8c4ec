"""Exporting a store as a data set: select the images, read them from their sources, and write a format."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commonsight.base.formatting import format_count
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.batches import write_samples
from commonsight.datasets.formats import EXPORT_FORMATS, load_writer_class
from commonsight.datasets.formats.writer import DatasetWriter
from commonsight.datasets.output.destination import LocalDestination
from commonsight.datasets.output.remote import RemoteDestination
from commonsight.datasets.selection import Selection, SelectionOptions, select_contents
from commonsight.errors import CommonsightError, UsageError
from commonsight.execution.executor import Executor
from commonsight.settings import WebAccess
from commonsight.storage.masks import MaskReader

# Computing one image's masks takes as long as copying this many images.
COPIES_PER_MASK = 300
# If a larger fraction of the images is unreadable, a source is probably unavailable, and the export fails.
MAX_SKIPPED_FRACTION = 0.5


@dataclass(frozen=True)
class ExportSummary:
    """The summary of an export. `skipped` maps the path of each image that was left out to the reason."""

    out: str
    images: int
    objects: int
    classes: list[str]
    skipped: dict[str, str]
    notes: list[str]


def export_dataset(
    snapshot: Snapshot,
    format: str,
    out: str,
    start_workers: Callable[[int], AbstractContextManager[Executor]],
    web: WebAccess,
    *,
    masks: bool = False,
    images: str | None = None,
    overwrite: bool = False,
    **selection_options: Any,
) -> ExportSummary:
    """Write the images of `snapshot` that pass `selection_options` to `out`, in `format`.

    docs/exports.md describes the options. `start_workers(workload)` provides the executor that runs the
    batches; `workload` is in units of the time that one image's masks take.
    """
    writer_class = load_writer_class(format)
    image_mode = images or writer_class.default_image_mode
    _check_format_options(writer_class, image_mode, masks)
    options = SelectionOptions(**selection_options)
    destination = _create_destination(out, snapshot, writer_class, overwrite)
    selection = select_contents(snapshot, options)
    manifest = snapshot.manifest
    mask_source = MaskReader(snapshot.store, manifest.shards, manifest.instances) if masks else None
    writer = writer_class(selection.class_names, image_mode, mask_source, destination.file_name)

    skipped: dict[str, str] = {}
    workload = _estimate_workload(writer, len(selection.images))
    with destination.open_output() as output, start_workers(workload) as executor:
        records = write_samples(executor, writer, output, selection, web, skipped)
        writer.write_index(output, records)
        _check_skipped_fraction(skipped, len(selection.images))
    return _summarize_export(out, writer, selection, skipped)


def _check_format_options(writer_class: type[DatasetWriter], image_mode: str, masks: bool) -> None:
    """Raise UsageError if `writer_class` does not support the values of `--images` and `--masks`."""
    if image_mode not in ("link", "copy") and not (image_mode == "crop" and writer_class.supports_crops):
        formats = " or ".join(name for name in EXPORT_FORMATS if load_writer_class(name).supports_crops)
        raise UsageError(f"--images must be link, copy, or with --format {formats} crop, not {image_mode!r}")
    if masks and not writer_class.supports_objects:
        *others, last = (name for name in EXPORT_FORMATS if load_writer_class(name).supports_objects)
        raise UsageError(f"--masks needs --format {', '.join(others)} or {last}")


def _create_destination(
    out: str, snapshot: Snapshot, writer_class: type[DatasetWriter], overwrite: bool
) -> LocalDestination | RemoteDestination:
    if "://" in out:
        return RemoteDestination(out)
    return LocalDestination(
        Path(out),
        snapshot,
        overwrite=overwrite,
        file_suffix=writer_class.file_suffix,
        has_image_directory=writer_class.has_image_directory,
    )


def _estimate_workload(writer: DatasetWriter, image_count: int) -> int:
    """Return the cost of writing `image_count` images, in units of the time that one image's masks take."""
    if not writer.reads_images:
        return 0
    return image_count if writer.masks else image_count // COPIES_PER_MASK


def _check_skipped_fraction(skipped: dict[str, str], image_count: int) -> None:
    if len(skipped) > MAX_SKIPPED_FRACTION * image_count:
        path, reason = next(iter(skipped.items()))
        raise CommonsightError(
            f"nothing was exported: {len(skipped)} of {image_count} images could not be "
            f"read from their sources, such as {path}: {reason}"
        )


def _summarize_export(
    out: str, writer: DatasetWriter, selection: Selection, skipped: dict[str, str]
) -> ExportSummary:
    written_images = selection.images[~selection.images.path.isin(skipped)]
    object_count = int((~selection.objects.path.isin(skipped)).sum())
    incomplete_count = int(written_images.incomplete.sum())
    notes = selection.notes
    if writer.supports_objects and incomplete_count:
        written_text = format_count(len(written_images), "image")
        incomplete_note = (
            f"{incomplete_count:,} of {written_text} may hold objects that have no box, "
            "and are marked `incomplete`; --complete-only leaves them out"
        )
        notes = [incomplete_note, *notes]
    return ExportSummary(out, len(written_images), object_count, selection.class_names, skipped, notes)

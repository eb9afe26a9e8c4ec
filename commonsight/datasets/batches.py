"""Writing an export's images in batches, inline or on a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from commonsight.datasets.formats.writer import DatasetWriter, Record
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, group_objects, read_samples
from commonsight.datasets.selection import Selection
from commonsight.execution.executor import Executor
from commonsight.settings import WebAccess
from commonsight.sources.export_manifest import FileFingerprint

# Images in a batch. It is smaller if its result contains the images, and if masks make each image slow.
DEFAULT_BATCH_SIZE = 1_024
EMBEDDED_BATCH_SIZE = 128
MASK_BATCH_SIZE = 16


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of `Selection.images`, with their objects."""

    index: int
    images: pd.DataFrame
    objects: pd.DataFrame

    def __len__(self) -> int:
        return len(self.images)


class _BatchResult(NamedTuple):
    records: list[Record]
    skipped: dict[str, str]
    fingerprints: dict[str, FileFingerprint]


def write_samples(
    executor: Executor,
    writer: DatasetWriter,
    output: OutputDirectory,
    selection: Selection,
    web: WebAccess,
    skipped: dict[str, str],
) -> Iterator[Record]:
    """Call `writer.write_sample` for each image of `selection`, and yield the records in that order.

    The path of each image that cannot be read is added to `skipped`, with the reason.
    """
    batches = _create_batches(selection, _choose_batch_size(writer))
    pending_results: dict[int, _BatchResult] = {}
    next_index = 0
    # A result may hold the images of its batch, so each task runs only one.
    results = executor.map_jobs("Exporting", _write_batch, batches, writer, output.url, web, bundled=False)
    for batch, batch_result in results:
        pending_results[batch.index] = batch_result
        while next_index in pending_results:
            result = pending_results.pop(next_index)
            output.fingerprints |= result.fingerprints
            skipped.update(result.skipped)
            next_index += 1
            yield from result.records


def _choose_batch_size(writer: DatasetWriter) -> int:
    if writer.masks:
        return MASK_BATCH_SIZE
    return EMBEDDED_BATCH_SIZE if writer.returns_images else DEFAULT_BATCH_SIZE


def _create_batches(selection: Selection, batch_size: int) -> list[Batch]:
    images = selection.images
    image_indices = pd.Index(images.path).get_indexer(pd.Index(selection.objects.path))
    objects = selection.objects.iloc[np.argsort(image_indices, kind="stable")]
    image_offsets = range(0, len(images), batch_size)
    object_offsets = np.searchsorted(np.sort(image_indices), [*image_offsets, len(images)])
    return [
        Batch(
            index,
            images.iloc[offset : offset + batch_size],
            objects.iloc[object_offsets[index] : object_offsets[index + 1]],
        )
        for index, offset in enumerate(image_offsets)
    ]


def _write_batch(batch: Batch, writer: DatasetWriter, output_url: str, web: WebAccess) -> _BatchResult:
    """Write the files of each image in `batch` under `output_url`. This runs on a worker."""
    output = OutputDirectory(output_url)
    output.check_accessible()
    skipped: dict[str, str] = {}
    if writer.reads_images:
        samples = read_samples(batch.images, batch.objects, web, skipped)
    else:
        objects_by_path = group_objects(batch.objects)
        samples = (
            Sample(image, objects_by_path[image.path], stem="", data=b"", source_file=None)
            for image in batch.images.itertuples()
        )
    records = [writer.write_sample(output, sample) for sample in samples]
    return _BatchResult(records, skipped, output.fingerprints)

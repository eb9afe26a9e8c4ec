"""Converting a store to a FiftyOne data set."""

import os
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.categories import get_class_names
from commonsight.datasets.output.destination import LocalDestination
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, read_samples
from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import WebAccess

# The default directory for the images, inside the store. It is also the suffix of their export manifest.
FIFTYONE_DIRECTORY = "fiftyone"
_DISPLAYABLE_SUFFIXES = (".jpg", ".jpeg", ".png")


def to_fiftyone(snapshot: Snapshot, name: str | None, directory: str | None, image_mode: str = "copy") -> Any:
    """Return a FiftyOne data set called `name`, with the readable images of `snapshot`.

    The images are copied to `directory`, because FiftyOne's utilities resize, re-encode and move a sample's
    file in place. If `image_mode` is "link", samples refer to the original files that FiftyOne can display.
    """
    if image_mode not in ("copy", "link"):
        raise UsageError(f"`images` must be 'copy' or 'link', not {image_mode!r}")
    fiftyone = _import_fiftyone()
    if directory is None and not snapshot.store.is_local:
        raise UsageError("the store is not local, so to_fiftyone needs `folder`, a directory for the images")
    image_directory = Path(directory or f"{snapshot.store.url}/{FIFTYONE_DIRECTORY}").absolute()
    class_names = get_class_names(snapshot.categories)
    images = snapshot.images[snapshot.images.status != "unreadable"].assign(stem="")

    skipped: dict[str, str] = {}
    with _ImageFiles(snapshot, image_directory, image_mode) as files:
        dataset = fiftyone.Dataset(name)
        fiftyone_samples = (
            _convert_sample(fiftyone, sample, files.ensure_file(sample), class_names)
            for sample in read_samples(images, snapshot.objects, WebAccess(), skipped)
        )
        dataset.add_samples(fiftyone_samples, progress=False)
    dataset.info["skipped"] = list(skipped.items())
    dataset.save()
    return dataset


def _import_fiftyone() -> Any:
    """Import FiftyOne, which reads its usage-tracking setting at import time."""
    os.environ.setdefault("FIFTYONE_DO_NOT_TRACK", "true")
    try:
        import fiftyone
    except ImportError:
        raise CommonsightError(
            "to_fiftyone needs FiftyOne: install commonsight with its fiftyone extra"
        ) from None
    return fiftyone


class _ImageFiles(ExitStack):
    """The files that FiftyOne displays. New ones are staged, and moved to `directory` on exit."""

    def __init__(self, snapshot: Snapshot, directory: Path, image_mode: str) -> None:
        super().__init__()
        self._directory = directory
        self._image_mode = image_mode
        # Earlier data sets still refer to their files, so none is ever removed.
        self._destination = LocalDestination(
            directory, snapshot, overwrite=True, append_as=FIFTYONE_DIRECTORY
        )
        self._output: OutputDirectory | None = None

    def ensure_file(self, sample: Sample) -> Path:
        """Return the path of a displayable file for `sample`, and write that file if it does not exist."""
        data, suffix = sample.normalize_image()
        original = sample.source_file if data is sample.data else None
        if self._image_mode == "link" and original and original.suffix.lower() in _DISPLAYABLE_SUFFIXES:
            return original
        path = self._choose_path(sample.image.digest, suffix, data)
        if not path.exists():
            if self._output is None:  # Opened on demand, since links may need no directory at all.
                self._output = self.enter_context(self._destination.open_output())
            if original:
                self._output.copy(path.name, original, data)
            else:
                self._output.write(path.name, data)
        return path

    def _choose_path(self, stem: str, suffix: str, data: bytes) -> Path:
        """Return the first of `stem`, `stem-2` and so on that is unused or already contains `data`."""
        path = self._directory / f"{stem}{suffix}"
        numbers = count(2)
        while os.path.lexists(path) and not (path.is_file() and path.read_bytes() == data):
            path = self._directory / f"{stem}-{next(numbers)}{suffix}"
        return path


def _convert_sample(fiftyone: Any, sample: Sample, file: Path, class_names: dict[int, str]) -> Any:
    """Return the `fiftyone.Sample` for `sample`, whose image is in `file`."""
    image = sample.image
    detections = [
        fiftyone.Detection(
            label=class_names.get(object_row.category, "unknown"),
            confidence=object_row.score,
            bounding_box=[
                object_row.x0 / image.width,
                object_row.y0 / image.height,
                (object_row.x1 - object_row.x0) / image.width,
                (object_row.y1 - object_row.y0) / image.height,
            ],
        )
        for object_row in sample.objects
    ]
    label = class_names.get(image.category)
    return fiftyone.Sample(
        filepath=str(file),
        tags=[image.status],
        path=image.path,
        score=image.score,
        rank=None if pd.isna(image.rank) else int(image.rank),
        category=fiftyone.Classification(label=label, confidence=image.score) if label else None,
        objects=fiftyone.Detections(detections=detections),
    )

"""The base class of the export formats, and the `images.csv` file that several of them write."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import pandas as pd

from commonsight.base.csv_writer import encode_csv
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import IMAGE_FORMATS, Sample
from commonsight.storage.masks import MaskReader
from commonsight.vision.masks import extract_polygons

# What `write_sample` passes to `write_index` about one image.
type Record = dict[str, Any]

SPLITS = ("train", "val")
_ORIGIN_COLUMNS = ("path", "label", "score", "split", "confidence", "incomplete")


class DatasetWriter(ABC):
    """Writes one export. `write_sample` runs on the workers, and `write_index` in the calling process."""

    file_suffix: ClassVar[str | None] = None
    """If `--out` has this suffix, it names the export's single file instead of a directory."""
    has_image_directory: ClassVar[bool] = False
    """Whether the images of a single-file export go in a sibling directory, `NAME-images`."""
    supports_objects: ClassVar[bool] = True
    """Whether the format stores each object's box, and with `--masks` its mask."""
    supports_crops: ClassVar[bool] = False
    """Whether the format accepts `--images crop`."""
    default_image_mode: ClassVar[str] = "copy"
    """The default of `--images`. It must not write links: editing a linked image overwrites the original."""

    reads_images = True
    """Whether `write_sample` needs `Sample.data`. If not, the sources are not read."""
    returns_images = False
    """Whether a record contains the image's bytes, so that batches must be small."""

    def __init__(
        self, class_names: list[str], image_mode: str, masks: MaskReader | None, file_name: str
    ) -> None:
        """`image_mode` is the value of `--images`. `file_name` is empty if `--out` is a directory."""
        self.class_indices = {name: index for index, name in enumerate(class_names)}
        self.image_mode = image_mode
        self.masks = masks
        self.file_name = file_name

    @abstractmethod
    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        """Write the files that belong to `sample` alone, and return its record."""

    @abstractmethod
    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        """Write the files that describe the whole data set. This must consume all of `records`."""

    def write_image(
        self,
        output: OutputDirectory,
        sample: Sample,
        directory: str,
        image_formats: tuple[str, ...] = IMAGE_FORMATS,
    ) -> str:
        """Put the sample's image in `directory`, in one of `image_formats`, and return its file name."""
        data, suffix = sample.normalize_image(image_formats)
        file_name = sample.stem + suffix
        relative_path = f"{directory}/{file_name}"
        if sample.source_file is None or data is not sample.data:
            output.write(relative_path, data)
        elif self.image_mode == "link":
            output.link(relative_path, sample.source_file, data)
        else:
            output.copy(relative_path, sample.source_file, data)
        return file_name

    def compute_segmentations(self, sample: Sample) -> list[Record]:
        """Return COCO's `segmentation` and `area` for each object, or empty records without `--masks`."""
        if not self.masks:
            return [{} for _ in sample.objects]
        segmentations = []
        for mask in sample.compute_masks(self.masks):
            polygons = [polygon.ravel().tolist() for polygon in extract_polygons(mask)]
            segmentations.append({"segmentation": polygons, "area": int(mask.sum())})
        return segmentations


def build_origin(sample: Sample, relative_path: str) -> Record:
    """Return the row of `images.csv` that maps the exported file `relative_path` to its source image."""
    return {"file": relative_path} | {column: getattr(sample.image, column) for column in _ORIGIN_COLUMNS}


def write_origins(output: OutputDirectory, origins: list[Record]) -> None:
    """Write `images.csv` from the rows that `build_origin` returned."""
    output.write("images.csv", encode_csv(pd.DataFrame(origins)))

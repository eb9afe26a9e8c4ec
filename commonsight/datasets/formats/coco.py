"""COCO JSON: its reader and its writer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from commonsight.datasets.class_names import BACKGROUND
from commonsight.datasets.file_names import get_image_directory
from commonsight.datasets.formats.class_directories import infer_splits
from commonsight.datasets.formats.writer import SPLITS, DatasetWriter, Record
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, get_box
from commonsight.datasets.splits import parse_split_name
from commonsight.errors import UsageError
from commonsight.storage.schema import BOX_COLUMNS


def read_coco(file: str) -> pd.DataFrame:
    """Return a row for each annotation in `file`, and a `background` row for each image that has none.

    The columns are `path`, `origin`, `split`, `name` and the box. `origin` is the source image's path,
    which only commonsight's own exports record.
    """
    try:
        document = json.loads(Path(file).read_bytes())
        class_names = {category["id"]: str(category["name"]) for category in document["categories"]}
        images = _parse_images(document["images"])
        objects = _parse_annotations(document["annotations"], class_names)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"{file} is not COCO JSON: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{file} is not COCO JSON: {error!s:.100}") from None
    # Some tools put the split in the file's name, and some only in its directory's name.
    file_split = parse_split_name(Path(file).name) or parse_split_name(Path(file).absolute().parent.name)
    for fallback in (infer_splits(images["path"]), file_split):
        images["split"] = images["split"].mask(images["split"] == "", fallback)
    labels = images.merge(objects, on="id", how="left").drop(columns="id")
    return labels.assign(name=labels["name"].astype("str").fillna(BACKGROUND))


def _parse_images(images: list[dict[str, Any]]) -> pd.DataFrame:
    """Convert COCO's `images` list to a table of strings."""
    rows = [
        (image["id"], image["file_name"], image.get("path", ""), image.get("split", "")) for image in images
    ]
    return pd.DataFrame(rows, columns=["id", "path", "origin", "split"]).astype("str")


def _parse_annotations(annotations: list[dict[str, Any]], class_names: dict[Any, str]) -> pd.DataFrame:
    """Return the image `id`, `name` and corners of each non-crowd annotation. An empty box becomes NaN."""
    rows = []
    for annotation in annotations:
        if not annotation.get("iscrowd"):
            box = map(float, annotation.get("bbox") or [np.nan] * 4)
            rows.append((annotation["image_id"], class_names[annotation["category_id"]], *box))
    box_dtypes = dict.fromkeys(BOX_COLUMNS, float)
    objects = pd.DataFrame(rows, columns=["id", "name", *BOX_COLUMNS]).astype(box_dtypes)
    objects[BOX_COLUMNS[2:]] += objects[BOX_COLUMNS[:2]].to_numpy()  # COCO gives the width and the height.
    has_area = (objects.x0 < objects.x1) & (objects.y0 < objects.y1)
    objects.loc[~has_area, BOX_COLUMNS] = np.nan
    return objects.astype({"id": "str"})


class CocoWriter(DatasetWriter):
    """Writes `images/`, `annotations.json` and a file for each split, or one JSON file and its images."""

    file_suffix = ".json"
    has_image_directory = True

    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        annotations = []
        for object_row, segmentation in zip(sample.objects, self.compute_segmentations(sample), strict=True):
            x0, y0, x1, y1 = get_box(object_row)
            annotation = {
                "category_id": self.class_indices[object_row.label] + 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": (x1 - x0) * (y1 - y0),
                "iscrowd": 0,
                "score": float(object_row.score),
            }
            annotations.append(annotation | segmentation)
        directory = get_image_directory(Path(self.file_name)).name if self.file_name else "images"
        image = sample.image
        return {
            "file_name": self.write_image(output, sample, directory),
            "width": int(image.width),
            "height": int(image.height),
            "path": image.path,
            "split": image.split,
            "confidence": float(image.confidence),
            "incomplete": bool(image.incomplete),
            "annotations": annotations,
        }

    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        images: list[Record] = []
        annotations: list[Record] = []
        for image_id, record in enumerate(records, 1):
            for annotation in record.pop("annotations"):
                annotations.append({"id": len(annotations) + 1, "image_id": image_id} | annotation)
            images.append({"id": image_id} | record)
        output.write(self.file_name or "annotations.json", self._serialize(images, annotations))
        if not self.file_name:
            for split in SPLITS:
                split_images = [image for image in images if image["split"] == split]
                output.write(f"{split}.json", self._serialize(split_images, annotations))

    def _serialize(self, images: list[Record], annotations: list[Record]) -> bytes:
        """Return a COCO document of `images` and of the `annotations` that belong to them."""
        image_ids = {image["id"] for image in images}
        document = {
            "info": {"description": "Discovered by commonsight"},
            "licenses": [],
            "categories": [{"id": index + 1, "name": name} for name, index in self.class_indices.items()],
            "images": images,
            "annotations": [annotation for annotation in annotations if annotation["image_id"] in image_ids],
        }
        return json.dumps(document).encode()

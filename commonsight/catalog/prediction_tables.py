"""Converting blocks of predictions to table rows, for images and for objects."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Floats, Ints, compute_offsets
from commonsight.base.tables import build_table, pack_binary_column, unpack_binary_column
from commonsight.storage.schema import BOX_COLUMNS, OBJECT_COLUMNS
from commonsight.topics.confidence import compute_box_confidence

# The arrays of predictions that the tables need.
SUMMARY_ARRAYS = ("verdict", "pose", "objects", "objects_per_image")
_OBJECT_FIELD_COUNT = 6  # category, score and four coordinates


class PredictionSummary(NamedTuple):
    """The parts of some images' predictions that the tables need."""

    verdicts: Floats
    angles: Floats
    objects: Floats  # concatenated by image, each image's main object first
    counts: Ints  # of each image's objects

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], rows: Sequence[int]) -> Self:
        """Return the summary of `rows` of a block of predictions."""
        counts = arrays["objects_per_image"][rows].astype(int)
        starts = compute_offsets(arrays["objects_per_image"])[rows] - compute_offsets(counts)[:-1]
        objects = arrays["objects"][np.repeat(starts, counts) + np.arange(counts.sum())]
        return cls(arrays["verdict"][rows], arrays["pose"][rows, 3], objects, counts)


def build_prediction_table(digests: Sequence[str], summaries: Sequence[PredictionSummary]) -> pd.DataFrame:
    """Return a row for each of `digests`, with its main box, and with all its `objects` packed as bytes."""
    empty = PredictionSummary(
        np.zeros((0, 4)), np.zeros(0), np.zeros((0, _OBJECT_FIELD_COUNT), np.float32), np.zeros(0, int)
    )
    verdicts, angles, objects, counts = map(np.concatenate, zip(empty, *summaries, strict=True))
    offsets = compute_offsets(counts)
    table = pd.DataFrame(verdicts, columns=["category", "nearest", "score", "leaf"])
    for column in ("category", "nearest", "leaf"):
        table[column] = table[column].where(table[column] >= 0)
    table[BOX_COLUMNS] = objects[offsets[:-1], 2:].astype(float)
    confidences = compute_box_confidence(objects[:, 1].astype(float), offsets[:-1])
    return table.assign(
        digest=pd.array(digests, "str"),
        angle=angles,
        confidence=confidences,
        objects=pack_binary_column(objects, offsets),
    )


def build_object_table(images: pd.DataFrame) -> pd.DataFrame:
    """Return the table of objects for `images`, which come from `assign_categories`."""
    images = images[images["objects"].notna()]
    data, offsets = unpack_binary_column(images["objects"])
    values = np.frombuffer(data.tobytes(), np.float32).reshape(-1, _OBJECT_FIELD_COUNT).astype(float)
    offsets //= 4 * _OBJECT_FIELD_COUNT
    image_rows = np.repeat(np.arange(len(images)), np.diff(offsets))
    objects = images[["path", "category", "width", "height"]].iloc[image_rows].reset_index(drop=True)
    objects[BOX_COLUMNS] = values[:, 2:]
    objects[BOX_COLUMNS] = convert_boxes_to_pixels(objects)
    objects = objects.assign(object=np.arange(len(values)) - offsets[image_rows], score=values[:, 1].round(6))
    has_own_category = (objects["object"] > 0) & objects["category"].notna()
    object_categories = pd.Series(values[:, 0])
    object_categories = object_categories.where(object_categories >= 0).astype("Int64")
    objects = objects.assign(category=objects["category"].mask(has_own_category, object_categories))
    return build_table(OBJECT_COLUMNS, objects)


def convert_boxes_to_pixels(table: pd.DataFrame) -> Array:
    """Return the boxes of `table`, given in units of the longer side, as non-empty integer pixel boxes."""
    size = table[["width", "height"]].to_numpy(float, na_value=np.nan)
    boxes = np.rint(table[BOX_COLUMNS].to_numpy(float) * size.max(axis=1, keepdims=True))
    starts = boxes[:, :2].clip(0, size - 1)
    return np.hstack([starts, boxes[:, 2:].clip(starts + 1, size)])

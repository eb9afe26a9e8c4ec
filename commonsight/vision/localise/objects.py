"""The objects detected in one image, and the intersection over union (IoU) of boxes."""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Array, Floats, Ints

LIKELY_OBJECT_SCORE = 0.5  # A secondary object with a lower score is more often wrong than right.
MAX_OBJECT_COUNT = 127  # per image, because a store holds each patch's object index in a signed byte


@dataclass(frozen=True)
class Objects:
    """The objects of one image. The main object has index 0."""

    boxes: Floats  # (object_count, 4): x0, y0, x1, y1 in units of the image's longer side
    scores: Floats  # (object_count,), from 0 to 1
    instance: Ints  # (patch_count,): the index of each patch's object, or -1

    def to_rows(self, categories: Ints | int = -1) -> Floats:
        """Return an array of shape (object_count, 6), with columns category, score, x0, y0, x1 and y1."""
        return np.column_stack([np.broadcast_to(categories, len(self.scores)), self.scores, self.boxes])

    def with_main_object(self, main_index: int) -> Objects:
        """Return a copy in which the objects at index 0 and at `main_index` are swapped."""
        order = np.arange(len(self.scores))
        order[[0, main_index]] = main_index, 0
        return Objects(self.boxes[order], self.scores[order], np.append(order, -1)[self.instance])


def compute_iou(boxes: Array, other_boxes: Array) -> Floats:
    """Return the IoU of `boxes` and `other_boxes`: broadcastable arrays (..., 4) of x0, y0, x1, y1."""
    starts = np.maximum(boxes[..., :2], other_boxes[..., :2])
    stops = np.minimum(boxes[..., 2:], other_boxes[..., 2:])
    intersection = np.maximum(stops - starts, 0).prod(axis=-1)
    union = _compute_areas(boxes) + _compute_areas(other_boxes) - intersection
    iou: Floats = intersection / np.maximum(union, 1e-12)
    return iou


def _compute_areas(boxes: Array) -> Array:
    areas: Array = (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)
    return areas

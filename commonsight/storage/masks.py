"""Pixel masks for the boxes of a store's images. They are computed on demand, and are not stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image
lazy import cv2

from commonsight.base.arrays import Array, Bools, Floats, Ints
from commonsight.storage.blocks import read_block
from commonsight.storage.instances import unpack_instances
from commonsight.storage.schema import list_required_arrays, unpack_records
from commonsight.storage.store import Store
from commonsight.vision.localise.cues import CueParameters
from commonsight.vision.localise.objects import compute_iou
from commonsight.vision.masks import compute_patch_logits, refine_mask, resize_map

# The size in pixels at which masks are computed: the shorter side towards which a large image is reduced,
# and the longer side of the prior that is drawn from keypoints.
MASK_SIDE = 768


@dataclass(frozen=True)
class MaskReader:
    """Computes masks from a store's blocks. `predictions` and `instances` map shard keys to block keys."""

    store: Store
    predictions: dict[str, str]
    instances: dict[str, str]

    def compute_masks(
        self, image_row: Any, boxes: Ints, load_image: Callable[[], Image.Image]
    ) -> list[Bools]:
        """Return a mask of shape (height, width) for each of the pixel `boxes` of one image.

        `image_row` is a row of the images table. A box from `refine` gets SAM's mask. Any other mask is
        fitted to the edges in `load_image()`, starting from the patches of the predicted object with that
        box, or from the box alone if the user drew it.
        """
        size = (int(image_row.width), int(image_row.height))
        row = int(image_row.row)
        load_image = cache(load_image)
        instances_key = self.instances.get(image_row.shard)
        refined = None
        if instances_key:
            refined = unpack_instances(_read_arrays(self.store, instances_key, None), row)
        geometry = self._read_record(image_row.shard, row, "frames", "grid")
        prediction = self._read_record(
            self.predictions[image_row.shard], row, "objects", "instance", "posterior"
        )

        masks = []
        for box in boxes:
            mask = np.zeros(size[::-1], bool)
            refined_index = _find_box_index(box, refined.objects.boxes, size) if refined else None
            if refined and refined_index is not None:
                box_slice = np.s_[box[1] : box[3], box[0] : box[2]]
                mask[box_slice] = resize_map(refined.masks[refined_index], size)[box_slice] > 0
            if not mask.any():
                object_index = _find_box_index(box, prediction["objects"][:, 2:], size)
                is_object_patch = prediction["instance"] == object_index
                prior = None
                if is_object_patch.any():
                    prior = _compute_prior(is_object_patch, prediction["posterior"], size, **geometry)
                mask = refine_mask(load_image(), box, prior, size)
            masks.append(mask)
        return masks

    def _read_record(self, key: str, row: int, *names: str) -> dict[str, Array]:
        """Return the variables `names` for the image at `row` of the block at `key`."""
        arrays = _read_arrays(self.store, key, tuple(list_required_arrays(names)))
        return unpack_records(arrays, names, [row])[0]


@lru_cache(maxsize=6)
def _read_arrays(store: Store, key: str, names: tuple[str, ...] | None) -> dict[str, Array]:
    return read_block(store, key, names).arrays


def _find_box_index(box: Ints, stored_boxes: Floats, size: tuple[int, int]) -> int | None:
    """Return the index of the stored box that is within one pixel of the pixel `box`, or None.

    `stored_boxes` are in units of the longer side of `size`, which is (width, height).
    """
    pixel_boxes = (stored_boxes * max(size)).clip(0, np.tile(size, 2))
    index = int(compute_iou(pixel_boxes, box).argmax())
    return index if np.abs(pixel_boxes[index] - box).max() <= 1 else None


def _compute_prior(
    is_object_patch: Bools, posterior: Floats, size: tuple[int, int], frames: Array, grid: Array
) -> Floats:
    """Return a coarse map of the log odds that each location is on the object with the selected patches."""
    if grid[0]:
        tempered_posterior = CueParameters().temper_posterior(posterior)
        return compute_patch_logits(is_object_patch, tempered_posterior).reshape(grid)
    # Keypoints are not on a grid, so rasterise the ellipse of each one.
    coverage = np.zeros(np.ceil(np.array(size[::-1]) * MASK_SIDE / max(size)).astype(int), np.uint8)
    angles = np.linspace(0, 2 * np.pi, 24)
    unit_circle = [np.cos(angles), np.sin(angles), np.ones_like(angles)]
    outlines = frames[is_object_patch] @ unit_circle * MASK_SIDE
    for outline in outlines:
        cv2.fillConvexPoly(coverage, outline.T.round().astype(np.int32), 1)
    return compute_patch_logits(coverage > 0, coverage.astype(np.float32))

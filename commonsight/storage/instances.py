"""Conversion between the instances that `refine` finds in a shard's images and the block that stores them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Array, Floats
from commonsight.storage.schema import pack_records, unpack_records
from commonsight.vision.localise.objects import Objects


class Instances(NamedTuple):
    """An image's refined objects, and a mask for each."""

    objects: Objects
    masks: Floats  # (object_count, side, side): logits, on a square that is resized to the whole image


def pack_instances(image_instances: Sequence[Instances | None], side: int) -> dict[str, Array]:
    """Pack each image's instances, whose masks have `side` rows and columns, into the arrays of a block.

    None, for an image that has not been refined, is stored as zero objects.
    """
    no_objects = Objects(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    no_instances = Instances(no_objects, np.zeros((0, side, side)))
    records = []
    for instances in image_instances:
        objects, masks = instances or no_instances
        records.append({"objects": objects.to_rows(), "instance": objects.instance, "masks": masks})
    return pack_records(records)


def unpack_instances(arrays: Mapping[str, Array], row: int) -> Instances | None:
    """Return the instances of the image at `row` of a block's `arrays`, or None if it was not refined."""
    [stored] = unpack_records(arrays, ("objects", "instance", "masks"), [row])
    object_rows = stored["objects"]  # The columns are category, score, x0, y0, x1, y1.
    if not len(object_rows):
        return None
    return Instances(Objects(object_rows[:, 2:], object_rows[:, 1], stored["instance"]), stored["masks"])

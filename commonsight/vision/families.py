"""Group related images into duplicates and families. A family is a set of images of the same scene.

A copy must match its original directly, and a family member its family's representative. Relations are
therefore not transitive, and a sequence of slowly changing frames does not become one family.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Bools, Ints
from commonsight.vision.previews import decode_thumbnail
lazy from commonsight.vision.alignment import Thumbnail, find_alignment, is_copy, is_same_frame

# The relations between two images, in increasing strength: COPY implies SAME_FRAME, which implies RELATED.
UNRELATED, RELATED, SAME_FRAME, COPY = range(4)
_THUMBNAIL_CACHE_SIZE = 256  # Larger repeats less decoding and keypoint detection, and takes more memory.


class RelationCache:
    """Computes and caches the relation between any two of a sequence of encoded thumbnails."""

    def __init__(self, thumbnails: Sequence[bytes]) -> None:
        @lru_cache(_THUMBNAIL_CACHE_SIZE)
        def load_thumbnail(index: int) -> Thumbnail:
            return Thumbnail(decode_thumbnail(thumbnails[index]))

        self._load_thumbnail = load_thumbnail
        self.cached_relations: dict[tuple[int, int], int] = {}  # keyed by (higher index, lower index)

    def __call__(self, first_index: int, second_index: int) -> int:
        """Return UNRELATED, RELATED, SAME_FRAME or COPY for the thumbnails at these indices."""
        pair = max(first_index, second_index), min(first_index, second_index)
        if pair not in self.cached_relations:
            self.cached_relations[pair] = _classify_relation(*map(self._load_thumbnail, pair))
        return self.cached_relations[pair]


def _classify_relation(source: Thumbnail, target: Thumbnail) -> int:
    if is_copy(source, target):
        return COPY
    affine = find_alignment(source, target)
    if affine is None:
        return UNRELATED
    return SAME_FRAME if is_same_frame(source, target, affine) else RELATED


class Grouping(NamedTuple):
    """The duplicates and families of a set of images. Each array has shape (image_count,)."""

    originals: Ints  # the index of the image that this one copies, or -1
    representatives: Ints  # the index of the representative of its family, or -1
    same_frame: Bools  # whether it has its representative's framing, as the frames of a fixed camera do


def group_related_images(
    get_relation: RelationCache, pairs: Ints, previous: Grouping, may_be_copy: Bools
) -> Grouping:
    """Return the `previous` grouping extended by the related `pairs`. Existing families only grow.

    `pairs` has shape (pair_count, 2), with rows (image, preceding image) in ascending order. Only images
    selected by `may_be_copy`, (image_count,), can become copies. A copy belongs to its original's family.
    """
    originals = previous.originals.copy()
    representatives = previous.representatives.copy()
    same_frame = previous.same_frame.copy()
    for image, neighbour in pairs.tolist():
        original = neighbour if originals[neighbour] < 0 else int(originals[neighbour])
        if may_be_copy[image] and originals[image] < 0 and get_relation(image, neighbour) == COPY:
            originals[image] = original if get_relation(image, original) == COPY else -1

    original_or_self = np.where(originals < 0, np.arange(len(originals)), originals)
    neighbours = defaultdict(list)
    for image, neighbour in original_or_self[pairs].tolist():
        neighbours[image].append(neighbour)
        neighbours[neighbour].append(image)

    def extend_families(members: list[int]) -> None:
        """Search breadth-first from `members`, adding each image that is related to the representative."""
        queue = deque(members)
        while queue:
            member = queue.popleft()
            representative = int(representatives[member])
            for image in neighbours[member]:
                if representatives[image] >= 0:
                    continue
                relation = get_relation(image, representative)
                if relation != UNRELATED:
                    representatives[image] = representative
                    same_frame[image] = relation >= SAME_FRAME
                    queue.append(image)

    extend_families(np.flatnonzero(representatives >= 0).tolist())
    # The image with the most neighbours is the likeliest to be the uncropped source of the others.
    for image in sorted(neighbours, key=lambda image: (-len(set(neighbours[image]) - {image}), image)):
        if representatives[image] < 0 and neighbours[image]:
            representatives[image] = image
            same_frame[image] = True
            extend_families([image])
    return Grouping(originals, representatives[original_or_self], same_frame[original_or_self])

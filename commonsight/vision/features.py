"""The features that an encoder extracts from one image."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from commonsight.base.arrays import Floats
from commonsight.base.stored_keys import StoredKey


@dataclass(frozen=True)
class Features:
    """One image's patches, possibly none, and a vector for the whole image.

    Coordinates are in units of the upright image's longer side, from its top left corner, with y downwards.
    """

    # (patch_count, dimensions), each with norm at most 1
    descriptors: Annotated[Floats, StoredKey("descriptors")]
    # (patch_count, 2, 3): the affine map from the unit circle to the patch
    frames: Annotated[Floats, StoredKey("frames")]
    # (patch_count,): the class token's attention or the detector's response, with mean 1
    saliency: Annotated[Floats, StoredKey("saliency")]
    # (dimensions,), with norm 1
    vector: Annotated[Floats, StoredKey("vector")]
    # rows and columns of a row-major patch grid; (0, 0) for keypoints
    grid: Annotated[tuple[int, int], StoredKey("grid")] = (0, 0)
    # (patch_count, rank), on a grid only: a low-rank factor of the attention affinity. The rows of two
    # patches on the same object have a high cosine similarity.
    affinity: Annotated[Floats, StoredKey("binding")] = field(
        default_factory=lambda: np.zeros((0, 0), np.float32)
    )

    @property
    def positions(self) -> Floats:
        """The patch centres as x and y, with shape (patch_count, 2)."""
        return np.ascontiguousarray(self.frames[:, :, 2], np.float32)


def create_grid_frames(grid: tuple[int, int], size: tuple[int, int]) -> Floats:
    """Return the frames, (patch_count, 2, 3), of a `grid` (rows, columns) over `size` (width, height)."""
    row_count, column_count = grid
    cell_size = np.array([size[0] / column_count, size[1] / row_count]) / max(size)
    frames = np.zeros((row_count, column_count, 2, 3), np.float32)
    frames[..., :2] = np.diag(cell_size / 2)
    frames[..., 0, 2] = (np.arange(column_count) + 0.5) * cell_size[0]
    frames[..., 1, 2] = (np.arange(row_count)[:, None] + 0.5) * cell_size[1]
    return frames.reshape(-1, 2, 3)

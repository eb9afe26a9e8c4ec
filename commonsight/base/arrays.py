"""Array type aliases, and small array operations that several packages use."""

import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy from scipy.cluster.vq import kmeans2

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Pixels = NDArray[np.uint8]


def normalize_vectors(vectors: Array) -> Floats:
    """Scale `vectors` to unit length along the last axis, as float32. A zero vector stays zero."""
    floats = np.asarray(vectors, np.float32)
    lengths = np.sqrt(np.einsum("...i,...i->...", floats, floats))[..., None]
    scaled: Floats = floats / np.maximum(lengths, np.float32(1e-12))
    return scaled


def compute_offsets(lengths: Array | list[int]) -> Ints:
    """Return the start offset of each concatenated segment of the given `lengths`, then the total length."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def fit_kmeans(
    points: Array, initial_centres: int | Array, iteration_count: int = 10, seed: int = 0
) -> Floats:
    """Return the k-means centres of `points`, of shape (cluster_count, dimension_count).

    `initial_centres` is an array of centres, or the number of random points to start from.
    """
    method: Literal["points", "matrix"] = "points" if isinstance(initial_centres, int) else "matrix"
    with warnings.catch_warnings(action="ignore"):  # The centre of an empty cluster does not move.
        centres: Floats = kmeans2(points, initial_centres, iteration_count, minit=method, rng=seed)[0]
    return centres

"""The exact nearest-neighbour graph of a bounded sample of images, computed in blocks of rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from graspologic_native import leiden_csr
lazy from scipy.sparse import csr_array

from commonsight.base.arrays import Floats, Ints

BLOCK_ROW_COUNT = 1_024  # rows of the similarity matrix computed at once. More take more memory
# Neighbours are also found within nested subsamples, each this many times smaller than the previous one.
SUBSAMPLING_FACTOR = 4
MIN_SUBSAMPLE_SIZE = 1_000  # smaller subsamples would hold too few images of a rare category


class Neighbours(NamedTuple):
    """The k nearest neighbours of some images, in no particular order."""

    nearest: Ints  # (image_count, k): the neighbours' indices
    cosines: Floats  # (image_count, k)

    @classmethod
    def from_cosines(cls, cosines: Floats, k: int) -> Neighbours:
        """Return the `k` highest entries of each row of `cosines`, of shape (image_count, candidate_count).

        `k` is reduced when there are few candidates, or every image would be a neighbour of every other.
        """
        candidate_count = cosines.shape[1]
        k = min(k, candidate_count // k + 2, max(candidate_count - 1, 1))
        nearest = np.argpartition(cosines, -k, axis=1)[:, -k:].copy()
        return cls(nearest, np.take_along_axis(cosines, nearest, axis=1))

    @property
    def weights(self) -> Floats:
        """The edge weights, of shape (image_count, k): 1 for the nearest neighbour, then decaying.

        The decay is scaled per image, so that dense and sparse categories get similar weights.
        """
        gaps = self.cosines.max(axis=1, keepdims=True) - self.cosines
        weights: Floats = np.exp(-gaps / np.maximum(gaps.mean(axis=1, keepdims=True), 1e-3))
        return weights

    def average(self, values: Floats) -> Floats:
        """Return each image's mean of `values`, of shape (image_count, k), weighted by `weights`."""
        means: Floats = np.average(values, axis=1, weights=self.weights)
        return means


def split_row_blocks(row_count: int) -> list[range]:
    """Split `range(row_count)` into consecutive ranges of at most BLOCK_ROW_COUNT rows."""
    return [
        range(row_count)[start : start + BLOCK_ROW_COUNT] for start in range(0, row_count, BLOCK_ROW_COUNT)
    ]


def get_subsample_sizes(image_count: int) -> list[int]:
    """Return `image_count`, then the size of each subsample. Each is a prefix of the shuffled sample."""
    sizes = [image_count]
    while sizes[-1] // SUBSAMPLING_FACTOR >= MIN_SUBSAMPLE_SIZE:
        sizes.append(sizes[-1] // SUBSAMPLING_FACTOR)
    return sizes


def find_neighbours(rows: range, vectors: Floats, k: int) -> list[Neighbours]:
    """Return the `k` nearest neighbours of `vectors[rows]` in all of `vectors`, then in each subsample."""
    cosines = vectors[rows.start : rows.stop] @ vectors.T
    np.fill_diagonal(cosines[:, rows.start :], -1)  # An image is not its own neighbour.
    return [Neighbours.from_cosines(cosines[:, :size], k) for size in get_subsample_sizes(len(vectors))]


class Graph:
    """Images' unit vectors, of shape (image_count, dimension_count), and their nearest neighbours."""

    def __init__(self, vectors: Floats, block_neighbours: Sequence[list[Neighbours]]) -> None:
        """`block_neighbours` holds the result of `find_neighbours` for each range of `split_row_blocks`."""
        self.vectors = vectors
        self._neighbours_by_subsample = [
            Neighbours(
                np.concatenate([block.nearest for block in subsample_blocks]),
                np.concatenate([block.cosines for block in subsample_blocks]),
            )
            for subsample_blocks in zip(*block_neighbours, strict=True)
        ]
        self.neighbours = self._neighbours_by_subsample[0]

    @classmethod
    def from_vectors(cls, vectors: Floats, k: int) -> Graph:
        """Return the graph of the `k` nearest neighbours of `vectors`, computed in this process."""
        return cls(vectors, [find_neighbours(rows, vectors, k) for rows in split_row_blocks(len(vectors))])

    @cached_property
    def adjacency_matrices(self) -> list[csr_array]:
        """The symmetric (image_count, image_count) edge weights of the sample, then of each subsample."""
        image_count = len(self.vectors)
        matrices = []
        for neighbours in self._neighbours_by_subsample:
            row_offsets = np.arange(image_count + 1) * neighbours.nearest.shape[1]
            directed = csr_array(
                (neighbours.weights.ravel(), neighbours.nearest.ravel(), row_offsets),
                (image_count, image_count),
            )
            matrices.append(csr_array((directed + directed.T).astype(np.float64)))
        return matrices

    def find_communities(self, resolution: float, seed: int) -> Ints:
        """Return each image's Leiden community, numbered from 0. A higher `resolution` gives smaller ones."""
        adjacency = self.adjacency_matrices[0]
        image_count = len(self.vectors)
        if image_count == 1:
            return np.zeros(1, int)
        _, communities = leiden_csr(
            adjacency.indptr.astype(np.int64),
            adjacency.indices.astype(np.int32),
            adjacency.data,
            image_count,
            resolution=resolution,
            seed=seed,
            iterations=2,
        )
        return renumber_labels(np.array([communities[image] for image in range(image_count)]))


def build_membership_matrix(labels: Ints, label_count: int | None = None) -> csr_array:
    """Return the one-hot matrix of `labels`, of shape (label_count, image_count). Label -1 has no entry.

    `matrix @ values` sums the rows of `values` by label. `label_count` defaults to the highest label + 1.
    """
    labelled_images = np.flatnonzero(labels >= 0)
    shape = (label_count or labels.max() + 1, len(labels))
    ones = np.ones(len(labelled_images), np.float32)
    return csr_array((ones, (labels[labelled_images], labelled_images)), shape)


def renumber_labels(labels: Ints) -> Ints:
    """Return `labels` renumbered consecutively from 0, in the same order. Label -1 is preserved."""
    distinct_labels = np.unique(labels[labels >= 0])
    return np.where(labels >= 0, np.searchsorted(distinct_labels, labels), -1)

"""Selecting images to review: a diverse set that represents the images with the most uncertain categories."""

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Graph

# The uncertainty of an image whose neighbours are all in its group. More favours coverage of the whole
# collection over the boundaries between groups.
MIN_UNCERTAINTY = 0.15


def select_for_review(graph: Graph, groups: Ints, is_reviewed: Bools, count: int) -> Ints:
    """Return the indices of up to `count` images outside `is_reviewed`, the most informative first.

    This is greedy facility location, with each image weighted by its uncertainty: the weighted fraction of
    its neighbours in other `groups`. Memory is quadratic, so `graph` should have at most a few thousand
    images.
    """
    neighbours = graph.neighbours
    disagreement = neighbours.average((groups[neighbours.nearest] != groups[:, None]).astype(float))
    uncertainty = (MIN_UNCERTAINTY + disagreement).astype(np.float32)
    centred = normalize_vectors(graph.vectors - graph.vectors.mean(axis=0))
    similarity: Floats = (centred @ centred.T).clip(0) ** 2
    coverage = similarity[is_reviewed].max(axis=0, initial=0)
    gains = (similarity - coverage).clip(0) @ uncertainty
    is_candidate = ~is_reviewed
    selected: list[int] = []
    while len(selected) < count and is_candidate.any():
        # Gains never increase, so only the best candidate's needs recomputing (lazy greedy).
        best = int(np.where(is_candidate, gains, -1).argmax())
        gains[best] = (similarity[best] - coverage).clip(0) @ uncertainty
        if gains[best] >= gains[is_candidate].max():
            selected.append(best)
            coverage = np.maximum(coverage, similarity[best])
            is_candidate[best] = False
    return np.array(selected, int)

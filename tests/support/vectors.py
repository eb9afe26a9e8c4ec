"""Synthetic vectors for the tests of clustering."""

import numpy as np

from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.categories import Categoriser
from commonsight.clustering.category_model import CategoryModel, References, quantise_vectors
from commonsight.clustering.graph import Graph

DIMENSIONS = 96


def make_blobs(sizes, seed=0, spread=0.7, centres=None):
    """Return unit vectors in clusters of `sizes`, in random order, and each vector's cluster label."""
    rng = np.random.default_rng(seed)
    centres = normalize_vectors(rng.normal(size=(len(sizes), DIMENSIONS))) if centres is None else centres
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    noise = np.broadcast_to(spread, len(sizes))[labels, None] * normalize_vectors(
        rng.normal(size=(len(labels), DIMENSIONS))
    )
    return normalize_vectors(centres[labels] + noise), labels


def fit_category_model(vectors, count=None, granularity=1, rewards=None):
    """Return the `CategoryModel` that the clustering stages learn from `vectors`."""
    categoriser, graph = Categoriser(), Graph.from_vectors(vectors, 10)
    rewards = np.ones(len(vectors)) if rewards is None else rewards
    leaves, first = categoriser.fit_initial_groups(graph, 0)
    taxonomy = categoriser.build_taxonomy(graph, leaves, first.groups, rewards)
    references = References(
        [str(image) for image in range(len(vectors))], quantise_vectors(vectors), rewards, first.groups
    )
    return CategoryModel.from_posterior(
        references, taxonomy, *categoriser.fit(graph, taxonomy, rewards, count, granularity)
    )

"""Labelled collections of stored vectors, and random sub-collections of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

import commonsight
from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.graph import Graph
from commonsight.clustering.merging import TreeParameters
from commonsight.datasets.labels import read_matched_labels
from commonsight.storage.models import read_categories

SETS = [
    "grocery",
    "aerial",
    "trash",
    "scenes",
    "tiny",
    "voc2007",
    "long-tail",
    "half-junk",
    "caltech101",
    "vehicles",
    "raccoon",
    "horses",
]
# Sets that share photographs are left out together.
ORIGINS = {"long-tail": "caltech101", "half-junk": "caltech101", "vehicles": "voc2007"}


@dataclass(frozen=True)
class Collection:
    """The inputs of clustering, and each image's true labels."""

    source: str  # the set that it is from, or "mixed"
    vectors: np.ndarray
    rewards: np.ndarray
    labels: np.ndarray  # (images, classes), boolean. Junk has none

    def __getitem__(self, rows: np.ndarray) -> Collection:
        return replace(self, vectors=self.vectors[rows], rewards=self.rewards[rows], labels=self.labels[rows])

    @property
    def origin(self) -> str:
        """The name of the set that the photographs come from."""
        return ORIGINS.get(self.source, self.source)

    @property
    def is_junk(self) -> np.ndarray:
        """A mask of the images that have no label."""
        return ~self.labels.any(axis=1)

    @cached_property
    def graph(self) -> Graph:
        """The neighbour graph, as a run makes it."""
        return Graph.from_vectors(normalize_vectors(self.vectors), TreeParameters().neighbour_count)

    def split_by_class(self) -> list[Collection]:
        """Return each class's images that have no other label, if there are at least six."""
        single_labels = self.labels & (self.labels.sum(axis=1) == 1)[:, None]
        return [self[column] for column in single_labels.T if column.sum() >= 6]


def load_collection(name: str, store: Path, truth: Path) -> Collection:
    """Return the training sample of `store`, in stored order, with the labels in the file `truth`."""
    snapshot = commonsight.open(store).snapshot
    references = read_categories(snapshot.store, snapshot.manifest.tree_key).references
    table = read_matched_labels(str(truth), snapshot.images).query("image >= 0 and label != 'background'")
    digests = snapshot.images["digest"].to_numpy()[table["image"]]
    labels = [np.isin(references.digests, digests[rows]) for rows in table.groupby("label").indices.values()]
    return Collection(name, references.vectors, references.rewards, np.stack(labels, axis=1))


def sample_collections(sets: list[Collection], count: int, seed: int) -> list[Collection]:
    """Return `count` random collections of 1 to 50 classes and 20 to 3,000 images.

    Two in three take related classes from one set, and the others mix sets. Half are imbalanced, and a third
    are up to 70% junk, limited by the junk that `sets` hold.
    """
    random = np.random.default_rng(seed)
    classes_by_source = {
        dataset.source: dataset.split_by_class() for dataset in sets if not dataset.is_junk.any()
    }
    junk_pools = [dataset[dataset.is_junk] for dataset in sets if dataset.is_junk.any()]
    # These sets have classes in common with the others, which would count as errors.
    mixable_sources = sorted(classes_by_source.keys() - {"voc2007", "tiny", "aerial"})
    mixed_classes = [images for source in mixable_sources for images in classes_by_source[source]]
    samples = []
    while len(samples) < count:
        source = "mixed" if random.random() < 1 / 3 else random.choice(list(classes_by_source))
        subsets = _sample_classes(classes_by_source.get(source, mixed_classes), random)
        class_count = len(subsets)
        if random.random() < 1 / 3:
            subsets += _sample_junk(junk_pools, sum(len(subset.labels) for subset in subsets), random)
        subset_indices = np.repeat(np.arange(len(subsets)), [len(subset.labels) for subset in subsets])
        if len(subset_indices) >= 20:
            vectors = np.concatenate([subset.vectors for subset in subsets])
            rewards = np.concatenate([subset.rewards for subset in subsets])
            labels = subset_indices[:, None] == np.arange(class_count)
            samples.append(_sample_images(Collection(str(source), vectors, rewards, labels), 3_000, random))
    return samples


def _sample_classes(classes: list[Collection], random: np.random.Generator) -> list[Collection]:
    """Choose up to 50 of `classes`, and return at least six images of each."""
    order = random.permutation(len(classes))
    class_count = int(np.exp(random.uniform(0, np.log(min(len(classes), 50) + 1))))
    class_indices = order[:class_count]
    base_fraction = random.choice([1, random.uniform(0.25, 1)])
    imbalance = np.exp(random.uniform(-1.6, 0, len(class_indices)) * random.integers(2))
    return [
        _sample_images(classes[index], max(6, round(fraction * len(classes[index].labels))), random)
        for index, fraction in zip(class_indices, base_fraction * imbalance, strict=True)
    ]


def _sample_junk(
    pools: list[Collection], labelled_count: int, random: np.random.Generator
) -> list[Collection]:
    """Return junk from each of `pools`: in total, up to 70% of a collection with `labelled_count` others."""
    junk_fraction = random.uniform(0, 0.7)
    junk_count = round(labelled_count * junk_fraction / (1 - junk_fraction))
    counts = random.multinomial(junk_count, random.dirichlet(np.ones(len(pools))))
    return [_sample_images(pool, count, random) for pool, count in zip(pools, counts, strict=True)]


def _sample_images(collection: Collection, count: int, random: np.random.Generator) -> Collection:
    return collection[random.permutation(len(collection.labels))[:count]]

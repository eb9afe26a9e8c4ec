"""Sensors that do not depend on a patch's position: its word, and binned continuous values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from commonsight.base.arrays import Floats, fit_kmeans
from commonsight.topics.sensors.base import PatchObservations, Reading, Sensor

_UNIFORM_EDGES = np.linspace(0, 1, 9)[1:-1]  # the inner edges of eight equal bins on [0, 1]


@dataclass(frozen=True)
class Words(Sensor):
    """The visual word, with the table P(w|z). It is the first sensor of every model."""

    name = "words"

    def bins(self, word_count: int) -> int:
        """Return `word_count`: each word is a bin."""
        return word_count

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with each patch's word added."""
        return reading.with_sensor(image.words)


@dataclass(frozen=True)
class Binned(Sensor):
    """A sensor that quantises the continuous values in `PatchObservations.values[name]`."""

    shared = True

    edges: tuple[float, ...] = tuple(_UNIFORM_EDGES.tolist())  # the inner bin edges, in ascending order

    def bins(self, word_count: int) -> int:
        """Return the number of intervals that `edges` defines."""
        return len(self.edges) + 1

    def observe(self, image: PatchObservations, reading: Reading, object_posterior: Floats | None) -> Reading:
        """Return `reading` with the bin of each patch's value added."""
        return reading.with_sensor(np.searchsorted(self.edges, image.values[self.name]))


@dataclass(frozen=True)
class Attention(Binned):
    """The class token's attention to a patch, whose mean is 1. The bins are spaced logarithmically."""

    name = "attention"

    edges: tuple[float, ...] = tuple((2 ** (6 * _UNIFORM_EDGES - 3.5)).tolist())


@dataclass(frozen=True)
class Discriminant(Binned):
    """A patch's score under the collection's object-versus-scenery discriminant."""

    name = "discriminant"


@dataclass(frozen=True)
class Reward(Binned):
    """The reward from correspondences with the exemplars (the reward paper, section 3.2)."""

    name = "reward"

    def fit_edges(self, rewards: Floats, bin_count: int) -> Self:
        """Return a copy with `bin_count` bins, fitted to `rewards` by k-means as in the paper."""
        max_reward = np.quantile(np.append(rewards, 0), 0.995) + 0.01  # ignores outliers, and is never 0
        centres: Floats = np.linspace(0, max_reward, bin_count)
        if len(rewards):
            centres = fit_kmeans(rewards.astype(float), centres)
        return replace(self, edges=tuple(((centres[1:] + centres[:-1]) / 2).tolist()))

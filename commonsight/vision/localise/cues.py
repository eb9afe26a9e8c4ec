"""Cues: measurements that predict whether a region of a patch grid is exactly one complete object."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Bools, Floats, normalize_vectors
from commonsight.vision.features import Features

_POSTERIOR_BOUNDS = (0.002, 0.998)  # keep the odds finite


@dataclass(frozen=True)
class CueParameters:
    """Parameters of `PatchGraph`. After changing one, refit the cue weights in `GridBoxes`."""

    # Divides the posterior's logit. The sensors are not independent, so the raw posterior is overconfident.
    posterior_temperature: float = 3.0
    # An edge's weight is exp((affinity - 1) / temperature). Lower gives a sparser graph.
    affinity_temperature: float = 0.1
    # The same, for the weight that two descriptors show the same object part.
    appearance_temperature: float = 0.07
    # A map's peak is the mean of this fraction of its highest values. Lower is more sensitive to outliers.
    peak_fraction: float = 0.04

    def temper_posterior(self, posterior: Floats) -> Floats:
        """Return `posterior` with its logits divided by `posterior_temperature`."""
        clipped = posterior.clip(*_POSTERIOR_BOUNDS)
        odds = (clipped / (1 - clipped)) ** (1 / self.posterior_temperature)
        return np.asarray(odds / (1 + odds), np.float32)


class Cues[T](NamedTuple):
    """A value or a weight for each cue. The first three are means over the region, divided by the peak."""

    posterior: T  # the tempered P(object|d,w,r)
    similarity: T  # between the region's patches and their matches in the exemplars
    explained: T  # the norm of its descriptors, which measures how much of each token the PCA explains
    smoothness: T  # the mean affinity of its adjacent patches; low if an object boundary crosses the region
    cut: T  # the square root of the fraction of its edge weight that leaves the region
    cut_from_object: T  # that fraction, with each edge weighted by the posterior of the patch that it reaches
    outline: T  # the log of the largest mean edge weight to one outside patch; high for an object's outline
    repeats: T  # 1 - affinity, averaged over pairs of similar appearance; high for two similar objects
    coverage: T  # its fraction of the image's total squared posterior
    border: T  # its fraction of the patches on the image border
    degree: T  # the log of its patches' mean weighted degree; high in sky, walls and other background
    cohesion: T  # the square root of the mean affinity of its patches; low for a group of objects


class PatchGraph:
    """The complete graph of an image's patches, with edges weighted by attention affinity.

    `posterior` (tempered) and `smoothed_posterior` have shape (patch_count,). `affinity`, `appearance` (both
    cosine similarities) and `edge_weights` have shape (patch_count, patch_count).
    """

    def __init__(
        self, features: Features, posterior: Floats, similarity: Floats, parameters: CueParameters
    ) -> None:
        """Build the graph from each patch's `posterior` P(object|d,w,r) and `similarity` to its matches."""
        self.features = features
        self._similarity = similarity
        self._parameters = parameters
        self.posterior = parameters.temper_posterior(posterior)
        self.affinity = _compute_cosine_matrix(features.affinity)
        self.appearance = _compute_cosine_matrix(features.descriptors)
        self.edge_weights = np.exp((self.affinity - 1) / np.float32(parameters.affinity_temperature))
        neighbour_posterior = self.edge_weights @ self.posterior / self.edge_weights.sum(axis=1)
        self.smoothed_posterior = (self.posterior + neighbour_posterior) / 2
        np.fill_diagonal(self.edge_weights, 0)

    def compute_peak(self, values: Floats) -> float:
        """Return a robust maximum of `values`, (patch_count,): the mean of the highest `peak_fraction`."""
        count = max(round(self._parameters.peak_fraction * len(values)), 1)
        return float(np.partition(values, -count)[-count:].mean())

    def compute_cues(self, masks: Bools) -> Cues[Floats]:
        """Return each cue, (region_count,), of the non-empty regions `masks`, (region_count, patch_count)."""
        affinity = self.affinity
        posterior = self.posterior
        adjacency, border_weights = _get_grid_topology(self.features.grid)
        same_part = np.exp((self.appearance - 1) / np.float32(self._parameters.appearance_temperature))
        np.fill_diagonal(same_part, 0)
        inside = masks.astype(np.float32)
        sizes = inside.sum(axis=1)
        weight_to_patch = inside @ self.edge_weights  # (region_count, patch_count)
        weight_to_outside = weight_to_patch * (1 - inside)
        volumes = weight_to_patch.sum(axis=1)

        def compute_relative_mean(values: Floats) -> Floats:
            relative_mean: Floats = inside @ values / sizes / (self.compute_peak(values) + 1e-3)
            return relative_mean

        def sum_within(pair_weights: Floats) -> Floats:
            total: Floats = np.einsum("ij,ij->i", inside @ pair_weights, inside)
            return total

        return Cues(
            posterior=compute_relative_mean(posterior),
            similarity=compute_relative_mean(self._similarity),
            explained=compute_relative_mean(np.linalg.norm(self.features.descriptors, axis=1)),
            smoothness=sum_within(affinity * adjacency) / np.maximum(sum_within(adjacency), 1),
            cut=np.sqrt(weight_to_outside.sum(axis=1) / (volumes + 1e-9)),
            cut_from_object=weight_to_outside @ posterior / (weight_to_patch @ posterior + 1e-9),
            outline=np.log(weight_to_outside.max(axis=1) / sizes + 1e-3),
            repeats=sum_within(same_part * (1 - affinity)) / (sum_within(same_part) + 1e-12),
            coverage=inside @ posterior**2 / (posterior**2).sum(),
            border=inside @ border_weights,
            degree=np.log(volumes / sizes + 1e-3),
            cohesion=np.linalg.norm(inside @ normalize_vectors(self.features.affinity), axis=1) / sizes,
        )


def _compute_cosine_matrix(vectors: Floats) -> Floats:
    unit_vectors = normalize_vectors(vectors)
    # The copy prevents NumPy from selecting BLAS's symmetric routine, which is slower.
    cosines: Floats = unit_vectors @ unit_vectors.T.copy()
    return cosines


@cache
def _get_grid_topology(grid: tuple[int, int]) -> tuple[Floats, Floats]:
    """Return the 8-neighbour adjacency matrix of `grid`, and weights that are uniform over its border."""
    rows, columns = np.indices(grid).reshape(2, -1)
    distances = np.maximum(abs(rows[:, None] - rows), abs(columns[:, None] - columns))
    adjacency = (distances == 1).astype(np.float32)
    on_border = adjacency.sum(axis=1) < 8
    return adjacency, (on_border / on_border.sum()).astype(np.float32)

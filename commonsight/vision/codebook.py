"""The codebook of visual words w: a PCA of the descriptors, followed by k-means."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from commonsight.base.arrays import Floats, Ints, fit_kmeans, normalize_vectors
from commonsight.base.stored_keys import StoredKey


@dataclass(frozen=True)
class CodebookParameters:
    """Parameters of `learn_codebook`."""

    word_count: int = (
        512  # the vocabulary size. More words are more specific, and need more patches to estimate
    )
    dimensions: int | None = None  # of the PCA; None if the encoder has already applied one
    # Each axis is divided by variance**whitening. Full whitening (0.5) helps matching but harms words.
    whitening: float = 0.25
    kmeans_iterations: int = 8


@dataclass(frozen=True)
class Codebook:
    """A linear projection of descriptors, and the centre of each word in the projected space."""

    mean: Annotated[Floats, StoredKey("codebook_mean")]  # (descriptor_dimensions,)
    axes: Annotated[Floats, StoredKey("codebook_axes")]  # (descriptor_dimensions, dimensions)
    centres: Annotated[Floats, StoredKey("codebook_centres")]  # (word_count, dimensions)

    def project(self, descriptors: Floats) -> Floats:
        """Project `descriptors` to centred unit vectors of shape (patch_count, dimensions)."""
        return normalize_vectors((descriptors - self.mean) @ self.axes)

    def assign_words(self, projected: Floats) -> Ints:
        """Return the index of the nearest centre, (patch_count,), for each row of `projected`."""
        scores = projected @ self.centres.T
        scores -= (self.centres**2).sum(axis=1) / 2
        words: Ints = scores.argmax(axis=1).astype(np.uint16)
        return words


def learn_codebook(
    descriptors: Floats, sample_size: int, parameters: CodebookParameters, seed: int
) -> Codebook:
    """Fit a codebook to `sample_size` random rows of `descriptors`, (patch_count, descriptor_dimensions)."""
    sample = descriptors[np.random.default_rng(seed).permutation(len(descriptors))[:sample_size]]
    descriptor_dimensions = sample.shape[1]
    mean = np.zeros(descriptor_dimensions, np.float32)
    axes = np.eye(descriptor_dimensions, dtype=np.float32)
    if parameters.dimensions and len(sample) > 1:
        mean = sample.mean(axis=0)
        variances, axes = np.linalg.eigh(np.cov(sample.T))
        whitened_axes = axes / (np.abs(variances) + 1e-9) ** parameters.whitening
        axes = whitened_axes[:, ::-1][:, : parameters.dimensions].astype(np.float32)
    projected = (
        normalize_vectors((sample - mean) @ axes) if len(sample) else np.zeros((1, axes.shape[1]), np.float32)
    )
    centre_count = min(parameters.word_count, len(projected))
    centres = fit_kmeans(projected, centre_count, parameters.kmeans_iterations, seed)
    return Codebook(mean, axes, centres.astype(np.float32))

"""The reward r on a patch grid: how often a patch's match in an exemplar lies on that exemplar's object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats, Ints
from commonsight.vision.features import Features
from commonsight.vision.matching.exemplars import Exemplar, Rewards
from commonsight.vision.matching.spectral import SpectralParameters, resolve_candidates


@dataclass(frozen=True)
class GridMatchingParameters:
    """Parameters of matching and of the discriminant, on a patch grid."""

    spectral: SpectralParameters = SpectralParameters(
        neighbour_count=1, candidate_count=128, rigidity=1.0, iteration_count=5
    )
    saliency_power: float = 0.25  # Higher excludes patches of low saliency from the candidates more strongly.
    # A match is weighted by exp(sharpness × cosine). Higher lets the most similar exemplar dominate.
    sharpness: float = 5.0
    # The weight of a geometrically inconsistent match. It is above 0 because objects deform and rotate.
    min_match_weight: float = 0.2
    ridge: float = 1.0  # the L2 penalty of the discriminant
    discriminant_threshold: float = 0.45  # Above this, an exemplar's patch is classified as object.


def fit_discriminant(images: Sequence[Features], parameters: GridMatchingParameters) -> Floats:
    """Fit a ridge regression from a patch's descriptor to whether its saliency is above the mean.

    Return the weights followed by the bias, with shape (dimensions + 1,).
    """
    coefficient_count = images[0].descriptors.shape[1] + 1
    gram = parameters.ridge * np.eye(coefficient_count)
    moments = np.zeros(coefficient_count)
    for features in images:
        inputs = np.pad(features.descriptors, ((0, 0), (0, 1)), constant_values=1)
        gram += inputs.T @ inputs
        moments += (features.saliency > 1) @ inputs
    return np.linalg.solve(gram, moments).astype(np.float32)


def apply_discriminant(features: Features, discriminant: Floats) -> Floats:
    """Return each patch's object score under `discriminant`, from 0 to 1, with shape (patch_count,)."""
    scores: Floats = features.descriptors @ discriminant[:-1] + discriminant[-1]
    return scores.clip(0, 1)


def create_exemplar(features: Features, discriminant: Floats, parameters: GridMatchingParameters) -> Exemplar:
    """Return an exemplar of half the patches of `features`, in a checkerboard, since neighbours are similar.

    Its mask is the mean of the thresholded saliency and the thresholded discriminant.
    """
    checkerboard = np.indices(features.grid).sum(axis=0).ravel() % 2 == 0
    is_object = apply_discriminant(features, discriminant) > parameters.discriminant_threshold
    mask = is_object / 2 + (features.saliency > 1) / 2
    return Exemplar(features.descriptors[checkerboard], features.frames[checkerboard], mask[checkerboard])


def compute_rewards(
    nearest_patches: Ints,
    similarity: Floats,
    features: Features,
    exemplars: Sequence[Exemplar],
    parameters: GridMatchingParameters,
) -> Rewards:
    """Return each patch's reward: the mean of the exemplars' masks at its matches, weighted by match quality.

    `nearest_patches` and `similarity` have shape (exemplar_count, patch_count). They hold the index of each
    patch's match in each of `exemplars`, and the cosine similarity of that match.
    """
    # A(a) is high for patches that are both salient and well matched. The highest become the candidates.
    saliency_weights = np.minimum(features.saliency, 1) ** np.float32(parameters.saliency_power)
    appearance = similarity.clip(0) * saliency_weights
    candidates = np.argsort(-appearance, axis=1)[:, : parameters.spectral.candidate_count]
    consistency = np.full(similarity.shape, parameters.min_match_weight, np.float32)
    on_object = np.empty(similarity.shape, np.float32)
    positions = features.positions
    exemplar_matches = []
    for row, (exemplar, patches) in enumerate(zip(exemplars, candidates, strict=True)):
        matches = resolve_candidates(
            patches,
            nearest_patches[row, patches],
            appearance[row, patches],
            positions,
            exemplar.positions,
            parameters.spectral,
        )
        consistency[row, patches] += matches.confidence / matches.confidence.max(initial=1e-9)
        on_object[row] = exemplar.mask[nearest_patches[row]]
        exemplar_matches.append(matches)
    weights = np.exp(parameters.sharpness * similarity) * consistency
    return Rewards(np.average(on_object, axis=0, weights=weights), similarity.mean(axis=0), exemplar_matches)

"""The reward r for detected regions, each of which has its own position, scale and orientation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.spatial.distance import cdist

from commonsight.base.arrays import Floats
from commonsight.vision.matching.exemplars import Exemplar, Rewards
from commonsight.vision.matching.spectral import (
    Matches,
    SpectralParameters,
    compute_complex_axes,
    match_patches,
)


@dataclass(frozen=True)
class KeypointMatchingParameters:
    """Parameters of matching detected regions.

    The chance match count is the expected number of matches between unrelated images. A ratio is a multiple
    of that count.
    """

    spectral: SpectralParameters = SpectralParameters(neighbour_count=2, candidate_count=400, rigidity=5.0)
    min_chance_match_count: float = 7.5  # the typical count for unrelated photographs
    # Exemplars are selected for similarity, so they have this many times the chance matches of a random pair.
    selection_bias: float = 1.5
    chance_sample_size: int = 64  # images on which the count is measured. More are more precise, and slower
    max_match_ratio: int = 8  # per exemplar, so that one near duplicate does not outweigh the other exemplars
    max_instances: int = 3  # of one exemplar in an image. Each costs another spectral matching
    min_instance_ratio: float = 1.5  # With fewer matches, the search for further instances stops.
    smoothing_radius: float = (
        0.02  # half the support radius of the reward's blur, relative to the longer side
    )


def match_regions(
    similarity: Floats, image_frames: Floats, exemplar_frames: Floats, parameters: KeypointMatchingParameters
) -> Matches:
    """Match regions, given `similarity` (n, m), `image_frames` (n, 2, 3) and `exemplar_frames` (m, 2, 3)."""
    axes = compute_complex_axes(image_frames), compute_complex_axes(exemplar_frames)
    return match_patches(
        similarity, image_frames[:, :, 2], exemplar_frames[:, :, 2], parameters.spectral, axes
    )


def estimate_chance_match_count(
    images: Sequence[tuple[Floats, Floats]], parameters: KeypointMatchingParameters
) -> float:
    """Estimate the chance match count from `images`, given as (descriptors, frames) pairs.

    Repeated patterns raise the count in some collections. Each image is matched with the next, whose
    positions are negated so that no true correspondence is geometrically consistent.
    """
    negate_positions = np.array([1, 1, -1], np.float32)
    sample = images[: parameters.chance_sample_size]
    match_counts = []
    for (descriptors, frames), (next_descriptors, next_frames) in itertools.pairwise(sample):
        similarity = descriptors @ next_descriptors.T
        matches = match_regions(similarity, frames, next_frames * negate_positions, parameters)
        match_counts.append(int(matches.is_accepted.sum()))
    median_count = float(np.median(match_counts or [0]))
    return max(parameters.min_chance_match_count, parameters.selection_bias * median_count)


def compute_rewards(
    descriptors: Floats,
    frames: Floats,
    exemplars: Sequence[Exemplar],
    chance_match_count: float,
    parameters: KeypointMatchingParameters,
) -> Rewards:
    """Return each patch's reward and, as its similarity, the fraction of `exemplars` in which it is matched.

    `descriptors` is projected, (patch_count, dimensions), and `frames` has shape (patch_count, 2, 3). A
    match's weight rises from 0, if its two images have `chance_match_count` matches, to 1 at twice that. A
    patch's reward is at least the weighted mean reward of its neighbourhood.
    """
    rewards, matched_fraction = np.zeros((2, len(frames)), np.float32)
    exemplar_matches = []
    for exemplar in exemplars:
        similarity = descriptors @ exemplar.descriptors.T
        for instance_index in range(parameters.max_instances):
            matches = match_regions(similarity, frames, exemplar.frames, parameters)
            matched_patches = matches.image_patches[matches.is_accepted]
            match_count = len(matched_patches)
            if instance_index == 0:
                exemplar_matches.append(matches)
                capped_weight = min(parameters.max_match_ratio * chance_match_count / max(match_count, 1), 1)
                matched_fraction[matched_patches] += capped_weight / len(exemplars)
            match_weight = np.clip(match_count / chance_match_count - 1, 0, 1) / len(exemplars)
            rewards[matched_patches] += (
                match_weight * exemplar.mask[matches.exemplar_patches[matches.is_accepted]]
            )
            if match_count < parameters.min_instance_ratio * chance_match_count:
                break
            similarity[matched_patches] = 0
    squared_distances = cdist(frames[:, :, 2], frames[:, :, 2], "sqeuclidean")
    neighbour_weights = np.maximum(1 - squared_distances / (2 * parameters.smoothing_radius) ** 2, 0)
    smoothed_rewards = neighbour_weights @ rewards / neighbour_weights.sum(axis=1)
    return Rewards(np.maximum(rewards, smoothed_rewards), matched_fraction, exemplar_matches)

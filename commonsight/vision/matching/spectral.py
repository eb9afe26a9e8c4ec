"""Correspondences between two images, by spectral matching (Leordeanu and Hebert, 2005).

A candidate a = ⟨p, p′⟩ pairs a patch of the image with a patch of the exemplar. A(a) is their similarity in
appearance, G(a,b) is the geometric consistency of two candidates (eq. 1), and M(a,b) = G(a,b) A(a) A(b). The
dominant eigenvector of M is large on the largest mutually consistent set of candidates.
"""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Array, Bools, Floats, Ints
lazy from commonsight.vision.matching import spectral_kernels as kernels


@dataclass(frozen=True)
class SpectralParameters:
    """Parameters of matching two images."""

    neighbour_count: int  # k: the candidates that each patch proposes
    candidate_count: int  # the number retained, in descending order of A(a). The cost is quadratic in it
    rigidity: float  # Cd in eq. 1. Higher tolerates less distortion
    iteration_count: int = 8  # iterations of the power method. The cost is linear in it


@dataclass(frozen=True)
class Matches:
    """Candidate matches ⟨p, p′⟩ between an image and an exemplar. Arrays have shape (candidate_count,)."""

    image_patches: Ints  # p: the index of the image's patch
    exemplar_patches: Ints  # p′: the index of the exemplar's patch
    confidence: Floats  # the dominant eigenvector of M, with norm 1
    is_accepted: Bools  # whether the candidate is in the final one-to-one correspondence
    score: float  # the dominant eigenvalue of M, which measures how well the two images agree


def compute_complex_axes(frames: Floats) -> Array:
    """Return one complex number for each of `frames`, (patch_count, 2, 3).

    Its modulus is the patch's scale and its argument the patch's orientation, which is 0 if it is upright.
    """
    direction = frames[:, 1, 1] - 1j * frames[:, 0, 1]
    determinant = frames[:, 0, 0] * frames[:, 1, 1] - frames[:, 0, 1] * frames[:, 1, 0]
    return np.asarray(direction / np.abs(direction) * np.sqrt(determinant), np.complex64)


def match_patches(
    similarity: Floats,
    image_positions: Floats,
    exemplar_positions: Floats,
    parameters: SpectralParameters,
    axes: tuple[Array, Array] | None = None,
) -> Matches:
    """Match patches, given `similarity` (n, m), `image_positions` (n, 2) and `exemplar_positions` (m, 2).

    `axes` holds the result of `compute_complex_axes` for the image and for the exemplar. With it, the two
    objects may differ in scale and rotation by as much as their matched patches do.
    """
    patches, matched_patches, appearance = kernels.select_candidates(
        similarity, parameters.neighbour_count, parameters.candidate_count
    )
    return resolve_candidates(
        patches, matched_patches, appearance, image_positions, exemplar_positions, parameters, axes
    )


def resolve_candidates(
    patches: Ints,
    matched_patches: Ints,
    appearance: Floats,
    image_positions: Floats,
    exemplar_positions: Floats,
    parameters: SpectralParameters,
    axes: tuple[Array, Array] | None = None,
) -> Matches:
    """Score given candidates, and select a one-to-one correspondence among them.

    `patches` (p), `matched_patches` (p′) and `appearance` (A) have shape (candidate_count,). The other
    arguments are those of `match_patches`.
    """
    transforms = axes[1][matched_patches] / axes[0][patches] if axes else np.ones(len(patches), np.complex64)
    affinity = kernels.compute_affinity_matrix(
        image_positions[patches],
        exemplar_positions[matched_patches],
        transforms,
        appearance,
        parameters.rigidity,
    )
    confidence, eigenvalue = kernels.compute_dominant_eigenpair(affinity, parameters.iteration_count)
    order = np.argsort(-confidence, kind="stable")
    is_accepted = kernels.select_one_to_one(patches, matched_patches, confidence, affinity, order)
    return Matches(patches, matched_patches, confidence, is_accepted, float(eigenvalue))

import itertools

import numpy as np
import pytest

from commonsight.base.arrays import normalize_vectors
from commonsight.vision.matching.spectral import SpectralParameters, match_patches


def make_image_pair(seed, object_count=25, clutter_count=20):
    """Return the similarity matrix and the patch positions of two images.

    The first `object_count` patches of both show one object, translated. The clutter patches repeat the
    object's descriptors at random positions.
    """
    rng = np.random.default_rng(seed)
    object_positions = rng.random((object_count, 2)) * 0.4
    object_descriptors = rng.normal(size=(object_count, 16))
    images = []
    for shift in (0.1, 0.5):
        positions = np.concatenate([object_positions + shift, rng.random((clutter_count, 2))]).astype(
            np.float32
        )
        noise = 0.1 * rng.normal(size=(object_count + clutter_count, 16))
        descriptors = np.concatenate([object_descriptors, object_descriptors[:clutter_count]]) + noise
        images.append((normalize_vectors(descriptors), positions))
    (image_descriptors, image_positions), (exemplar_descriptors, exemplar_positions) = images
    return image_descriptors @ exemplar_descriptors.T, image_positions, exemplar_positions


@pytest.mark.parametrize("seed", range(3))
def test_spectral_matching_agrees_with_dense_eigensolver(seed):
    similarity, image_positions, exemplar_positions = make_image_pair(seed)
    parameters = SpectralParameters(neighbour_count=2, candidate_count=70, rigidity=1.5, iteration_count=100)
    matches = match_patches(similarity, image_positions, exemplar_positions, parameters)

    nearest = [(p, q) for p in range(len(image_positions)) for q in np.argsort(-similarity[p])[:2]]
    candidates = sorted(nearest, key=lambda candidate: -similarity[candidate])[:70]
    affinity = np.zeros((70, 70))
    for (a, (p, p2)), (b, (q, q2)) in itertools.permutations(enumerate(candidates), 2):
        if p != q and p2 != q2:
            image_offset = image_positions[q] - image_positions[p]
            exemplar_offset = exemplar_positions[q2] - exemplar_positions[p2]
            mean_length = np.sqrt(np.linalg.norm(image_offset) * np.linalg.norm(exemplar_offset))
            distortion = np.linalg.norm(image_offset - exemplar_offset) / mean_length
            affinity[a, b] = max(0, 1 - 1.5 * distortion) * similarity[p, p2] * similarity[q, q2]
    eigenvalues, eigenvectors = np.linalg.eigh(affinity)

    assert list(zip(matches.image_patches, matches.exemplar_patches, strict=True)) == candidates
    assert matches.score == pytest.approx(eigenvalues[-1], rel=1e-4)
    np.testing.assert_allclose(matches.confidence, np.abs(eigenvectors[:, -1]), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_geometry_rejects_clutter_with_similar_descriptors(seed):
    matches = match_patches(
        *make_image_pair(seed), SpectralParameters(neighbour_count=2, candidate_count=400, rigidity=3)
    )
    accepted_pairs = set(
        zip(
            matches.image_patches[matches.is_accepted],
            matches.exemplar_patches[matches.is_accepted],
            strict=True,
        )
    )
    expected_pairs = {(patch, patch) for patch in range(25)}
    assert accepted_pairs >= expected_pairs
    assert len(accepted_pairs - expected_pairs) <= 4


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (1, 1)])
def test_images_with_fewer_than_two_patches_have_no_matches(sizes):
    image_positions, exemplar_positions = (np.zeros((size, 2), np.float32) for size in sizes)
    matches = match_patches(
        np.ones(sizes, np.float32), image_positions, exemplar_positions, SpectralParameters(2, 10, 1.5)
    )
    assert not matches.is_accepted.any()
    assert matches.score == 0

"""EM over whole images, on synthetic vectors."""

import numpy as np
import pytest

from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.graph import Graph
from commonsight.clustering.mixture import SMOOTHING, Evidence, MixtureParameters, compute_e_step, fit_mixture
from tests.support.vectors import make_blobs


def test_em_corrects_a_poor_initialisation_and_converges_to_a_fixed_point():
    vectors, labels = make_blobs([60] * 4, spread=1.2)
    indices = np.arange(len(vectors))
    initial_groups = np.where(indices % 3, labels, indices % 4)  # Every third image gets an arbitrary group.
    graph = Graph.from_vectors(vectors, 10)
    rewards = np.ones(len(vectors))
    parameters = MixtureParameters()
    mixture, posterior = fit_mixture(graph, initial_groups, rewards, parameters)
    np.testing.assert_array_equal(posterior.groups, labels)

    evidence = Evidence(vectors, graph.neighbours, rewards)
    updated = compute_e_step(
        evidence, posterior.slots, mixture, posterior, parameters, posterior.probabilities
    )
    np.testing.assert_allclose(updated.probabilities, posterior.probabilities, atol=1e-2)


def test_e_step_matches_dense_reference():
    vectors, labels = make_blobs([30, 30, 20], spread=[1.5, 1.5, 5])
    graph = Graph.from_vectors(vectors, 10)
    rewards = np.random.default_rng(0).uniform(0.4, 1, len(vectors))
    parameters = MixtureParameters(concentration=5, steps=2)
    mixture, previous = fit_mixture(graph, labels, rewards, parameters)
    evidence = Evidence(vectors, graph.neighbours, rewards)
    posterior = compute_e_step(
        evidence, previous.slots, mixture, previous, parameters, previous.probabilities
    )

    # With three groups, every group has a slot, so sorting the slots gives the dense P(z|d).
    dense = np.take_along_axis(previous.probabilities, np.argsort(previous.slots), axis=1)
    centres = normalize_vectors(dense.T @ vectors)
    mean_support = np.average(previous.support, weights=1 - previous.background)
    for image, (nearest, cosines) in enumerate(zip(*graph.neighbours, strict=True)):
        weights = np.exp((cosines - cosines.max()) / (cosines.max() - cosines.mean()))
        weights /= weights.sum()
        expected = np.exp(5 * centres @ vectors[image]) * (weights @ dense[nearest] + SMOOTHING) ** 2
        expected /= expected.sum()
        np.testing.assert_allclose(posterior.probabilities[image], expected[previous.slots[image]], atol=1e-4)

        other_probabilities = np.delete(dense, image, axis=0)
        other_cosines = np.delete(vectors, image, axis=0) @ vectors[image]
        group_cosine = expected @ (other_cosines @ other_probabilities / other_probabilities.sum(axis=0))
        support = (max(group_cosine, 1e-3) * (weights @ cosines) * rewards[image]) ** (1 / 3)
        odds = np.exp(15 * (0.75 - support / mean_support))
        for probability in (previous.background.mean(), weights @ previous.background[nearest]):
            odds *= (probability + SMOOTHING) / (1 - probability + SMOOTHING)
        assert posterior.background[image] == pytest.approx(odds / (1 + odds), abs=1e-3)

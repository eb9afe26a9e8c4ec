"""EM over patches, against a dense reference implementation of the reward paper's equations 2 to 5."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from commonsight.base.arrays import compute_offsets
from commonsight.topics import em

BIN_COUNTS = (30, 4, 5)  # of each sensor
TOPIC_COUNT = 6
SLOT_COUNT = 3
IMAGE_COUNT = 12


def make_problem(seed: int) -> tuple[em.Counts, em.Tables]:
    """Return random counts and tables. The first image has no patches, and the second sensor has ties."""
    rng = np.random.default_rng(seed)
    offsets = compute_offsets([0, *rng.integers(1, 40, IMAGE_COUNT - 1)])
    readings = np.stack([rng.integers(0, bin_count, offsets[-1]) for bin_count in BIN_COUNTS], axis=1)
    topics = np.stack([rng.permutation(TOPIC_COUNT)[:SLOT_COUNT] for _ in range(IMAGE_COUNT)])
    prior = rng.random((IMAGE_COUNT, SLOT_COUNT), np.float32)
    counts = em.Counts(offsets, readings.astype(np.uint16), topics.astype(np.int32), prior)
    ties = (np.arange(TOPIC_COUNT), np.arange(TOPIC_COUNT) % 2, np.arange(TOPIC_COUNT))
    placeholders = tuple(np.ones((bin_count, TOPIC_COUNT)) for bin_count in BIN_COUNTS)
    tables = em.Tables(placeholders, ties, weights=(0.5, 1.0, 1.0))
    return counts, em.compute_m_step(rng.random((sum(BIN_COUNTS), TOPIC_COUNT)), tables)


def slice_counts(counts: em.Counts, start, stop) -> em.Counts:
    """Return the counts of the images `start:stop`."""
    offsets = counts.offsets[start : stop + 1]
    readings = counts.readings[offsets[0] : offsets[-1]]
    return em.Counts(offsets - offsets[0], readings, counts.topics[start:stop], counts.prior[start:stop])


def compute_reference_step(counts, topic_weights, tables):
    """Return the probability tables, P(z|d) and P(z|d,w,r) after one EM step, computed patch by patch."""
    counts_by_sensor = [np.zeros_like(table) for table in tables.probabilities]
    topic_counts = counts.prior.astype(float)
    posteriors = []
    for image, topics in enumerate(counts.topics):
        for readings in counts.readings[counts.offsets[image] : counts.offsets[image + 1]]:
            joint = topic_weights[image].copy()
            for table, weight, reading in zip(tables.probabilities, tables.weights, readings, strict=True):
                joint *= table[reading, topics] ** weight
            posterior = joint / joint.sum()
            posteriors.append(posterior)
            topic_counts[image] += posterior
            for sensor_counts, reading in zip(counts_by_sensor, readings, strict=True):
                sensor_counts[reading, topics] += posterior
    probabilities = []
    for sensor_counts, tie_labels in zip(counts_by_sensor, tables.ties, strict=True):
        smoothed = sensor_counts + tables.smoothing
        pooled = np.stack([smoothed[:, tie_labels == label].sum(axis=1) for label in tie_labels], axis=1)
        probabilities.append(pooled / pooled.sum(axis=0))
    return probabilities, topic_counts / topic_counts.sum(axis=1, keepdims=True), np.array(posteriors)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shard_offsets", [(0, 12), (0, 1, 5, 12)])
def test_sharded_em_matches_reference(seed, shard_offsets):
    counts, tables = make_problem(seed)
    shards = [slice_counts(counts, start, stop) for start, stop in itertools.pairwise(shard_offsets)]
    shard_weights = [shard.create_uniform_topic_weights() for shard in shards]
    for _ in range(4):
        reference_tables, reference_weights, _ = compute_reference_step(
            counts, np.concatenate(shard_weights), tables
        )
        results = [
            em.compute_e_step(shard, weights, tables)
            for shard, weights in zip(shards, shard_weights, strict=True)
        ]
        shard_statistics, shard_weights = zip(*results, strict=True)
        tables = em.compute_m_step(sum(shard_statistics), tables)
        np.testing.assert_allclose(np.concatenate(shard_weights), reference_weights, rtol=1e-6)
        np.testing.assert_allclose(
            np.concatenate(tables.probabilities), np.concatenate(reference_tables), rtol=1e-6
        )


def test_dense_e_step_matches_reference():
    counts, tables = make_problem(2)
    counts = replace(counts, readings=counts.readings[:, :1] % 25)  # The last five words never occur.
    tables = em.Tables(tables.probabilities[:1], tables.ties[:1], (1.0,))
    topic_weights = np.random.default_rng(0).dirichlet(np.ones(SLOT_COUNT), IMAGE_COUNT)
    reference_tables, reference_weights, _ = compute_reference_step(counts, topic_weights, tables)
    expected_counts, updated_weights = em.compute_e_step(counts, topic_weights, tables)
    assert "word_counts" in vars(counts), "the E-step did not use the dense kernel"
    np.testing.assert_allclose(updated_weights, reference_weights, rtol=1e-6)
    [word_table] = em.compute_m_step(expected_counts, tables).probabilities
    np.testing.assert_allclose(word_table, reference_tables[0], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_log_posterior_is_monotone(seed):
    counts, tables = make_problem(seed)
    topic_weights = counts.create_uniform_topic_weights()
    objectives = []
    for _ in range(60):
        objectives.append(em.compute_log_posterior(counts, topic_weights, tables))
        expected_counts, topic_weights = em.compute_e_step(counts, topic_weights, tables)
        tables = em.compute_m_step(expected_counts, tables)
    assert np.diff(objectives).min() > -1e-8
    assert objectives[-1] > objectives[0] + 1


def test_fold_in_matches_reference_with_fixed_tables():
    counts, tables = make_problem(0)
    reference_weights = counts.create_uniform_topic_weights()
    for _ in range(5):
        _, reference_weights, reference_posteriors = compute_reference_step(counts, reference_weights, tables)
    topic_weights, posteriors = em.fold_in(counts, tables, steps=5)
    np.testing.assert_allclose(topic_weights, reference_weights, rtol=1e-6)
    np.testing.assert_allclose(posteriors, reference_posteriors, rtol=1e-6)


def test_accumulated_posteriors_equal_expected_counts():
    counts, tables = make_problem(1)
    expected_counts, _ = em.compute_e_step(counts, counts.create_uniform_topic_weights(), tables)
    _, posteriors = em.fold_in(counts, tables, steps=1)
    np.testing.assert_allclose(em.accumulate_counts(counts, posteriors, tables), expected_counts)

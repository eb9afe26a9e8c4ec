"""The EM algorithm that every topic model shares: pLSA over words and any number of further sensors.

A patch in image d has a word w and one reading r from each sensor. Its topic z has the posterior

    P(z|d,w,r) ∝ P(z|d) P(w|z) ∏ P(r|z)                                                        (eq. 2)

Equation numbers in this module are those of the reward paper, section 3.2.

Each image may use only a few of the topics, one in each of its slots, so that a step costs the same with
hundreds of topics as with two. The last slot holds the scenery topic. P(z|d) and the tables have Dirichlet
priors, given as pseudo-counts, so EM maximises the log posterior.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from commonsight.base.arrays import Floats, Ints, compute_offsets
lazy from commonsight.topics import em_kernels

# EM stops when a step moves at most this fraction of the probability mass. Smaller values take more steps.
TOLERANCE = 1e-3
# A words-only E-step uses the dense matrix m(d,w) if it has at most this many cells per patch. The dense
# kernel needs no table look-ups, but also visits the zero cells.
MAX_DENSE_CELLS_PER_PATCH = 4


@dataclass(frozen=True)
class Counts:
    """The co-occurrence counts m(d,w,r) of some images, in sparse form: one row of `readings` per patch."""

    offsets: Ints  # (image_count + 1,): image d has the patches offsets[d]:offsets[d + 1]
    readings: Ints  # (patch_count, sensor_count), unsigned: the word, then each further sensor's bin
    topics: Ints  # (image_count, slot_count), int32: the topics that each image may use
    prior: Floats  # (image_count, slot_count), float32: pseudo-counts on P(z|d)

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Return the counts of the images of all `batches`, in order."""
        return cls(
            compute_offsets(np.concatenate([np.diff(batch.offsets) for batch in batches])),
            np.concatenate([batch.readings for batch in batches]),
            np.concatenate([batch.topics for batch in batches]),
            np.concatenate([batch.prior for batch in batches]),
        )

    @cached_property
    def word_counts(self) -> Floats:
        """The dense matrix m(d,w), of shape (image_count, highest word that occurs + 1)."""
        words = self.readings[:, 0]
        image_count = len(self.topics)
        image_indices = np.repeat(np.arange(image_count), np.diff(self.offsets))
        matrix = np.zeros((image_count, int(words.max(initial=0)) + 1), np.float32)
        np.add.at(matrix, (image_indices, words), 1)
        return matrix

    def with_sensor(self, bins: Ints) -> Self:
        """Return a copy with `bins`, of shape (patch_count,), as a further column of `readings`."""
        return replace(self, readings=np.column_stack([self.readings, bins.astype(self.readings.dtype)]))

    def create_uniform_topic_weights(self) -> Floats:
        """Return a uniform P(z|d), of shape (image_count, slot_count), to initialise EM."""
        return np.full(self.topics.shape, 1 / self.topics.shape[1])


@dataclass(frozen=True)
class Tables:
    """The probability tables P(w|z) and P(r|z), one per sensor, and the hyperparameters of their M-step."""

    probabilities: tuple[Floats, ...]  # each of shape (bin_count, topic_count), with columns that sum to 1
    # For each sensor, a label for every topic. Topics with the same label have tied (equal) columns.
    ties: tuple[Ints, ...]
    # For each sensor, the exponent of its probabilities. A value below 1 tempers a sensor whose readings are
    # far from independent, and 0 disables it.
    weights: tuple[float, ...]
    smoothing: float = 0.01  # the pseudo-count on each cell of a table

    @cached_property
    def row_offsets(self) -> Ints:
        """The first row of each table in `stacked`, followed by the total row count."""
        return compute_offsets([len(table) for table in self.probabilities])

    @cached_property
    def stacked(self) -> Floats:
        """All tables, each raised to its weight, as one array of shape (total_bin_count, topic_count)."""
        return np.concatenate(
            [table**weight for table, weight in zip(self.probabilities, self.weights, strict=True)]
        )

    def compute_log_prior(self) -> float:
        """Return the log density of the tables under their Dirichlet priors, up to a constant."""
        return self.smoothing * sum(
            weight * float(np.log(table).sum())
            for table, weight in zip(self.probabilities, self.weights, strict=True)
        )


def compute_e_step(counts: Counts, topic_weights: Floats, tables: Tables) -> tuple[Floats, Floats]:
    """Return one shard's expected counts Σ m(d,w,r) P(z|d,w,r) (eq. 2), and its updated P(z|d) (eq. 4).

    `topic_weights` is P(z|d), of shape (image_count, slot_count); its M-step needs no other shard. The
    expected counts have the shape of `tables.stacked`, and are additive over shards.
    """
    table = tables.stacked
    dense_cell_count = len(table) * len(topic_weights)
    is_words_only = len(tables.probabilities) == 1
    if is_words_only and dense_cell_count <= MAX_DENSE_CELLS_PER_PATCH * len(counts.readings):
        word_probabilities = np.ascontiguousarray(table[: counts.word_counts.shape[1]].T)
        expected_counts, updated_weights = em_kernels.compute_dense_e_step(
            counts.word_counts, counts.topics, counts.prior, topic_weights, word_probabilities
        )
        missing_row_count = len(table) - len(expected_counts)
        return np.pad(expected_counts, ((0, missing_row_count), (0, 0))), updated_weights
    return em_kernels.compute_sparse_e_step(
        counts.offsets, counts.readings, counts.topics, counts.prior, topic_weights, table, tables.row_offsets
    )


def compute_m_step(expected_counts: Floats, tables: Tables) -> Tables:
    """Return `tables` with P(w|z) (eq. 3) and each P(r|z) (eq. 5) estimated from `expected_counts`.

    `expected_counts` has the shape of `tables.stacked`. The counts of tied topics are pooled.
    """
    estimates = []
    counts_by_sensor = np.split(expected_counts, tables.row_offsets[1:-1])
    for sensor_counts, tie_labels in zip(counts_by_sensor, tables.ties, strict=True):
        pooled_counts = np.zeros((tie_labels.max() + 1, len(sensor_counts)))
        np.add.at(pooled_counts, tie_labels, sensor_counts.T + tables.smoothing)
        topic_counts = pooled_counts[tie_labels]
        estimates.append((topic_counts / topic_counts.sum(axis=1, keepdims=True)).T)
    return replace(tables, probabilities=tuple(estimates))


def compute_log_posterior(counts: Counts, topic_weights: Floats, tables: Tables) -> float:
    """Return EM's objective: the log-likelihood of `counts` plus the log priors of P(z|d) and `tables`."""
    log_likelihood = em_kernels.compute_log_likelihood(
        counts.offsets, counts.readings, counts.topics, topic_weights, tables.stacked, tables.row_offsets
    )
    weights_log_prior = float((counts.prior * np.log(topic_weights)).sum())
    return log_likelihood + weights_log_prior + tables.compute_log_prior()


def fit_em[Model, Statistics](
    e_step: Callable[[Model, int], Statistics],
    m_step: Callable[[Statistics, Model], Model],
    model: Model,
    max_steps: int,
    measure_change: Callable[[Model, Model], float] | None = None,
) -> Model:
    """Run EM from `model` for `max_steps`, or until `measure_change(new, previous)` is at most TOLERANCE.

    `e_step(model, step)` returns the sufficient statistics, summed over all shards.
    `m_step(statistics, model)` returns the next model.
    """
    for step in range(max_steps):
        previous_model = model
        model = m_step(e_step(previous_model, step), previous_model)
        if measure_change and measure_change(model, previous_model) <= TOLERANCE:
            break
    return model


def accumulate_counts(counts: Counts, posteriors: Floats, tables: Tables) -> Floats:
    """Return the expected counts under `posteriors`, of shape (patch_count, slot_count), to initialise EM.

    The result has the shape of `tables.stacked`. The probabilities in `tables` are not used.
    """
    topic_count = tables.probabilities[0].shape[1]
    patch_topics = np.repeat(counts.topics, np.diff(counts.offsets), axis=0)
    expected_counts = np.zeros(tables.row_offsets[-1] * topic_count)
    for row_offset, bins in zip(tables.row_offsets, counts.readings.T, strict=False):
        flat_indices = (row_offset + bins.astype(np.int64))[:, None] * topic_count + patch_topics
        expected_counts += np.bincount(flat_indices.ravel(), posteriors.ravel(), len(expected_counts))
    return expected_counts.reshape(-1, topic_count)


def fold_in(counts: Counts, tables: Tables, steps: int = 20) -> tuple[Floats, Floats]:
    """Run `steps` of EM on each image separately, with `tables` fixed (eqs. 2 and 4).

    Return P(z|d), of shape (image_count, slot_count), and P(z|d,w,r), of shape (patch_count, slot_count).
    """
    return em_kernels.fold_in(
        counts.offsets,
        counts.readings,
        counts.topics,
        counts.prior,
        tables.stacked,
        tables.row_offsets,
        steps,
    )


def compute_object_posterior(counts: Counts, tables: Tables) -> Floats:
    """Return P(object|d,w,r), of shape (patch_count,): the posterior of all slots except the scenery's."""
    _, posteriors = fold_in(counts, tables)
    return 1 - posteriors[:, -1]

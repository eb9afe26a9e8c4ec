"""The compiled inner loops of em.py. Equation numbers are those of the reward paper.

`offsets`, `readings`, `topics` and `prior` are the fields of `em.Counts`. `table` is `em.Tables.stacked`,
`row_offsets` is the first row of each sensor in it, and `topic_weights` is P(z|d).
"""

import numpy as np

from commonsight.base.arrays import Floats, Ints
from commonsight.base.jit import compile_kernel

EPSILON = 1e-300  # prevents division by zero and log(0)


@compile_kernel(fastmath=True)
def _compute_likelihoods(readings: Ints, topics: Ints, table: Floats, row_offsets: Ints) -> Floats:
    """Return P(w|z) ∏ P(r|z) for one image's `readings` and `topics`, of shape (slot_count, patch_count)."""
    likelihoods = np.ones((len(topics), len(readings)))
    for slot in range(len(topics)):
        for sensor in range(readings.shape[1]):
            column = table[row_offsets[sensor] :, topics[slot]]
            for patch in range(len(readings)):
                likelihoods[slot, patch] *= column[readings[patch, sensor]]
    return likelihoods


@compile_kernel(fastmath=True)
def _update_image(
    likelihoods: Floats, topic_weights: Floats, prior: Floats, posterior: Floats, marginals: Floats
) -> None:
    """Run one EM step for one image, in place.

    Write P(w,r|d) to `marginals`, of shape (patch_count,), and P(z|d,w,r) (eq. 2) to `posterior`, of shape
    (slot_count, patch_count). Then update `topic_weights`, of shape (slot_count,) (eq. 4).
    """
    slot_count, patch_count = likelihoods.shape
    marginals[:] = EPSILON
    for slot in range(slot_count):
        for patch in range(patch_count):
            marginals[patch] += topic_weights[slot] * likelihoods[slot, patch]
    for slot in range(slot_count):
        mass = prior[slot] + EPSILON
        for patch in range(patch_count):
            posterior[slot, patch] = topic_weights[slot] * likelihoods[slot, patch] / marginals[patch]
            mass += posterior[slot, patch]
        topic_weights[slot] = mass
    total_mass = topic_weights.sum()
    for slot in range(slot_count):
        topic_weights[slot] /= total_mass


@compile_kernel(fastmath=True)
def compute_sparse_e_step(
    offsets: Ints,
    readings: Ints,
    topics: Ints,
    prior: Floats,
    topic_weights: Floats,
    table: Floats,
    row_offsets: Ints,
) -> tuple[Floats, Floats]:
    """Return the expected counts, with the shape of `table`, and the updated `topic_weights`."""
    expected_counts = np.zeros(table.shape)
    updated_weights = topic_weights.copy()
    for image in range(len(topics)):
        image_readings = readings[offsets[image] : offsets[image + 1]]
        likelihoods = _compute_likelihoods(image_readings, topics[image], table, row_offsets)
        posterior = np.empty(likelihoods.shape)
        marginals = np.empty(len(image_readings))
        _update_image(likelihoods, updated_weights[image], prior[image], posterior, marginals)
        for slot in range(topics.shape[1]):
            for sensor in range(image_readings.shape[1]):
                column = expected_counts[row_offsets[sensor] :, topics[image, slot]]
                for patch in range(len(image_readings)):
                    column[image_readings[patch, sensor]] += posterior[slot, patch]
    return expected_counts, updated_weights


@compile_kernel(fastmath=True, error_model="numpy")
def compute_dense_e_step(
    word_counts: Floats, topics: Ints, prior: Floats, topic_weights: Floats, word_probabilities: Floats
) -> tuple[Floats, Floats]:
    """Return the expected counts, of shape (word_count, topic_count), and the updated `topic_weights`.

    This is the E-step of a model whose only sensor is the word. `word_counts` is m(d,w), of shape
    (image_count, word_count), and `word_probabilities` is P(w|z), of shape (topic_count, word_count).
    """
    word_count = word_counts.shape[1]
    expected_counts = np.zeros(word_probabilities.shape)
    updated_weights = np.empty(topic_weights.shape)
    ratios = np.empty(word_count)  # first P(w|d), then m(d,w) / P(w|d)
    for image in range(len(topics)):
        ratios[:] = EPSILON
        for slot in range(topics.shape[1]):
            probabilities = word_probabilities[topics[image, slot]]
            weight = topic_weights[image, slot]
            for word in range(word_count):
                ratios[word] += weight * probabilities[word]
        for word in range(word_count):
            ratios[word] = word_counts[image, word] / ratios[word]
        total_mass = 0.0
        for slot in range(topics.shape[1]):
            probabilities = word_probabilities[topics[image, slot]]
            topic_counts = expected_counts[topics[image, slot]]
            weight = topic_weights[image, slot]
            mass = 0.0
            for word in range(word_count):
                count = weight * probabilities[word] * ratios[word]
                topic_counts[word] += count
                mass += count
            updated_weights[image, slot] = mass + prior[image, slot] + EPSILON
            total_mass += updated_weights[image, slot]
        for slot in range(topics.shape[1]):
            updated_weights[image, slot] /= total_mass
    return expected_counts.T, updated_weights


@compile_kernel(fastmath=True)
def compute_log_likelihood(
    offsets: Ints, readings: Ints, topics: Ints, topic_weights: Floats, table: Floats, row_offsets: Ints
) -> float:
    """Return Σ log P(w,r|d) over all patches of all images."""
    total = 0.0
    for image in range(len(topics)):
        image_readings = readings[offsets[image] : offsets[image + 1]]
        likelihoods = _compute_likelihoods(image_readings, topics[image], table, row_offsets)
        total += np.log((likelihoods * topic_weights[image].reshape(-1, 1)).sum(axis=0) + EPSILON).sum()
    return total


@compile_kernel(fastmath=True)
def fold_in(
    offsets: Ints, readings: Ints, topics: Ints, prior: Floats, table: Floats, row_offsets: Ints, steps: int
) -> tuple[Floats, Floats]:
    """Return P(z|d) and P(z|d,w,r) after `steps` of EM from a uniform P(z|d), with `table` fixed."""
    slot_count = topics.shape[1]
    topic_weights = np.full((len(topics), slot_count), 1 / slot_count)
    posteriors = np.empty((len(readings), slot_count))
    for image in range(len(topics)):
        image_readings = readings[offsets[image] : offsets[image + 1]]
        likelihoods = _compute_likelihoods(image_readings, topics[image], table, row_offsets)
        posterior = np.empty(likelihoods.shape)
        marginals = np.empty(likelihoods.shape[1])
        for _ in range(steps):
            _update_image(likelihoods, topic_weights[image], prior[image], posterior, marginals)
        for patch in range(len(marginals)):
            for slot in range(slot_count):
                posteriors[offsets[image] + patch, slot] = posterior[slot, patch]
    return topic_weights, posteriors

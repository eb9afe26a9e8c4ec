"""Priors on each image's P(z|d) from the user's labelled images and class names.

A discovered group that no label or name applies to is unchanged. In the other groups, each image gets a prior
from a ridge regression on the labelled images, or from its similarity to the names. That prior is propagated
over the neighbour graph, and then used by the EM in mixture.py.

Every `prior` has shape (image_count, topic_count). A topic is a discovered group or one of the user's
classes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Graph, build_membership_matrix, split_row_blocks


@dataclass(frozen=True)
class PriorParameters:
    """The tuned values of learning from labels and class names. `benchmarks/guidance.py` measures them."""

    ridge: float = 0.5  # the regression's L2 penalty. Less overfits a few labels
    sharpness: float = 12.0  # scales the regression's outputs to logits. Higher makes the prior more decisive
    propagation_rate: float = 0.8  # α in label spreading: the fraction of a prior that comes from neighbours
    label_weight: float = 5.0  # in label spreading, of a labelled image relative to an unlabelled one
    # In the regression, a group's images together weigh as much as this many labels. With less, more images
    # follow a labelled image out of their group.
    group_weight: float = 3.0
    # A label on an image in this least typical fraction of its group does not extend to the group.
    atypical_fraction: float = 0.05
    # A group without labels is also replaced if its similarity to the labelled images is at least this
    # fraction of that of the groups that contain them. Lower absorbs unrelated groups.
    min_relative_similarity: float = 0.6
    text_sharpness: float = 100.0  # scales cosines with the class names to logits
    # A group matches a class name if its mean cosine is within this gap of the best group's. Wider absorbs
    # unrelated groups.
    text_gap: float = 0.02
    # The gap widens by this times the squared fraction of images matched: high coverage suggests that the
    # classes are meant to cover the whole collection.
    text_gap_growth: float = 0.04
    min_text_cosine: float = 0.04  # below this a group never matches, so an absent class stays empty


class Labels(NamedTuple):
    """The labelled images. Each array has shape (label_count,)."""

    images: Ints  # indices into the graph
    topics: Ints
    is_group_level: Bools  # whether the label may extend to the image's whole group


class ClassNames(NamedTuple):
    """The classes that were specified by name."""

    topics: Ints  # (class_count,)
    cosines: Floats  # (image_count, class_count): between each image and each name's text vector


def apply_name_priors(
    graph: Graph, groups: Ints, prior: Floats, names: ClassNames, parameters: PriorParameters
) -> Floats:
    """Return `prior` with a distribution over the classes for each image whose group matches any of `names`.

    `groups` is each image's group. `prior` is modified.
    """
    mean_cosines = build_membership_matrix(groups) @ names.cosines / np.bincount(groups).clip(1)[:, None]
    # Some names have higher cosines with everything, so each is measured from its own best group.
    is_match = mean_cosines >= parameters.min_text_cosine
    gaps = np.where(is_match, mean_cosines.max(axis=0) - mean_cosines, np.inf)
    image_gaps = gaps.min(axis=1)[groups]
    is_matched = np.zeros(len(groups), bool)
    while True:
        is_within_gap = (
            image_gaps <= parameters.text_gap + parameters.text_gap_growth * is_matched.mean() ** 2
        )
        if is_within_gap.sum() <= is_matched.sum():
            break
        is_matched = is_within_gap
    if is_matched.any():
        centred_cosines = names.cosines - names.cosines[is_matched].mean(axis=0)
        probabilities = _compute_softmax(parameters.text_sharpness * centred_cosines)
        propagated = propagate_labels(graph, probabilities * is_matched[:, None], parameters.propagation_rate)
        prior[is_matched] = 0
        prior[np.flatnonzero(is_matched)[:, None], names.topics] = propagated[is_matched]
    return np.asarray(prior / prior.sum(axis=1, keepdims=True))


def apply_label_priors(
    graph: Graph, prior: Floats, labels: Labels, is_protected: Bools, parameters: PriorParameters
) -> Floats:
    """Return `prior` re-estimated for the images of each group that `labels` contradict or replace.

    `is_protected`, of shape (topic_count,), is a mask of the groups that a group-level label cannot replace.
    """
    groups = prior.argmax(axis=1)
    topic_count = prior.shape[1]
    is_replaced = (
        _find_replaced_groups(graph.vectors, groups, topic_count, labels, parameters) & ~is_protected
    )
    # transitions[g, z] is whether an image of group g may be assigned to topic z.
    transitions = np.diag(~is_replaced)
    transitions[groups[labels.images], labels.topics] = True
    transitions[np.flatnonzero(is_replaced)[:, None], labels.topics[labels.is_group_level]] = True
    is_undecided = (is_replaced | (transitions.sum(axis=1) > 1))[groups]
    is_allowed = transitions[groups]

    scores = compute_ridge_scores(graph.vectors, groups, ~is_replaced, topic_count, labels, parameters)
    probabilities = _compute_softmax(np.where(is_allowed, parameters.sharpness * scores, -np.inf))
    seeds = np.where(is_undecided[:, None], probabilities, prior)
    _set_label_rows(seeds, labels, parameters.label_weight)
    propagated = propagate_labels(graph, seeds, parameters.propagation_rate) * is_allowed
    prior = np.where(is_undecided[:, None], propagated, prior)
    _set_label_rows(prior, labels, parameters.label_weight)
    return np.asarray(prior / prior.sum(axis=1, keepdims=True))


def compute_ridge_scores(
    vectors: Floats,
    groups: Ints,
    is_retained: Bools,
    topic_count: int,
    labels: Labels,
    parameters: PriorParameters,
) -> Floats:
    """Return scores of shape (image_count, topic_count) from a weighted ridge regression on `vectors`.

    The targets are `labels` and, with a low weight, the `groups` of the other images, if they are in the mask
    `is_retained`, of shape (topic_count,).
    """
    targets = groups.copy()
    targets[labels.images] = labels.topics
    weights = is_retained[groups] * parameters.group_weight / np.bincount(groups)[groups]
    # Each labelled topic has the same total weight, whatever its number of labels.
    label_counts = np.bincount(labels.topics)
    weights[labels.images] = label_counts[label_counts > 0].mean() / label_counts[labels.topics]
    weights = weights.astype(np.float32)

    centred = normalize_vectors(vectors - vectors.mean(axis=0))
    weighted = centred * weights[:, None]
    target_means = np.bincount(targets, weights, topic_count) / weights.sum()
    target_sums = build_membership_matrix(targets, topic_count) @ weighted
    covariances = target_sums - np.outer(target_means, weighted.sum(axis=0))
    gram = weighted.T @ centred + parameters.ridge * np.eye(vectors.shape[1])
    return np.asarray(centred @ np.linalg.solve(gram, covariances.T).astype(np.float32))


def propagate_labels(graph: Graph, seeds: Floats, rate: float) -> Floats:
    """Return (I − `rate` S)⁻¹ `seeds` by iteration, where S is the normalised adjacency matrix of `graph`.

    This is label spreading (Zhou et al., 2004). `seeds` has shape (image_count, column_count). The series is
    truncated when about e⁻³, or 5%, of its weight remains.
    """
    adjacency = graph.adjacency_matrices[0]
    scale = np.asarray(adjacency.sum(axis=1)).clip(1e-9) ** -0.5
    normalised = (adjacency * scale[:, None] * scale).tocsr().astype(np.float32)
    scores = seeds
    for _ in range(round(3 / (1 - rate))):
        scores = rate * (normalised @ scores) + seeds
    return scores


def _find_replaced_groups(
    vectors: Floats, groups: Ints, topic_count: int, labels: Labels, parameters: PriorParameters
) -> Bools:
    """Return a mask, of shape (topic_count,), of the groups that the user's classes replace.

    These are the groups that contain a typical image with a group-level label, and the groups that are nearly
    as similar to the images with such labels. A group that is itself used as a label is never replaced.
    """
    sizes = np.bincount(groups, minlength=topic_count)
    leave_one_out_centres = normalize_vectors((build_membership_matrix(groups) @ vectors)[groups] - vectors)
    typicality = np.vecdot(vectors, leave_one_out_centres)
    group_offsets = np.cumsum(sizes) - sizes
    ranks_in_group = np.argsort(np.lexsort((typicality, groups))) - group_offsets[groups]
    label_groups = groups[labels.images]
    is_typical = ranks_in_group[labels.images] >= np.floor(parameters.atypical_fraction * sizes[label_groups])
    is_replaced = np.zeros(topic_count, bool)
    is_replaced[label_groups[labels.is_group_level & is_typical]] = True

    unlabelled = np.setdiff1d(np.arange(len(groups)), labels.images)
    unlabelled_counts = np.bincount(groups[unlabelled], minlength=topic_count)
    has_unlabelled = unlabelled_counts > 0
    if (is_replaced & has_unlabelled).any():
        centred = normalize_vectors(vectors - vectors.mean(axis=0))
        examples = centred[labels.images[labels.is_group_level]].T
        row_blocks = split_row_blocks(len(unlabelled))
        block_maxima = [(centred[unlabelled[rows]] @ examples).max(axis=1) for rows in row_blocks]
        similarity = np.concatenate(block_maxima)
        mean_similarity = np.bincount(groups[unlabelled], similarity, topic_count) / unlabelled_counts.clip(1)
        threshold = parameters.min_relative_similarity * np.median(
            mean_similarity[is_replaced & has_unlabelled]
        )
        is_replaced |= (mean_similarity >= threshold) & has_unlabelled
    is_replaced[labels.topics] = False
    return is_replaced


def _set_label_rows(prior: Floats, labels: Labels, weight: float) -> None:
    """Overwrite each labelled image's row of `prior` with `weight` for its topic and 0 elsewhere."""
    prior[labels.images] = 0
    prior[labels.images, labels.topics] = weight


def _compute_softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True), np.float32)

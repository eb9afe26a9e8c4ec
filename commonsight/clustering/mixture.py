"""The mixture model over whole images: each image's group z, and whether it belongs to the background.

EM starts from a cut of the tree. An image d has a unit vector x, nearest neighbours, and a reward:

    P(z|d) ∝ exp(κ x·μ_z) P(z|d's neighbours)^λ, times any prior from the user's constraints
    odds(background|d) = exp(β (ρ − s_d / s̄)) odds(background) odds(background|d's neighbours)

The support s_d is the geometric mean of the image's mean cosine with its group, its mean cosine with its
neighbours, and its reward. s̄ is the mean support outside the background. Junk is therefore relative to the
rest of the collection, and the more junk there is, the more readily an ambiguous image is classed as junk.
This model is not in the papers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from commonsight.base.arrays import Bools, Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Graph, Neighbours, build_membership_matrix, split_row_blocks
from commonsight.topics.em import fit_em

# An image may move only between this many candidate groups, so a step's cost is independent of the total.
SLOT_COUNT = 5
# Added to the neighbours' probabilities, so that none rules a group out. More weakens their influence.
SMOOTHING = 0.02
PRIOR_SMOOTHING = 1e-3  # added to the prior from the constraints, so that its logarithm is finite
BACKGROUND_THRESHOLD = 0.5  # an image is off topic if P(background|d) exceeds this


@dataclass(frozen=True)
class MixtureParameters:
    """The tuned values of the mixture model. `benchmarks/categories.py` selects them."""

    concentration: float = 30.0  # κ: the weight of the cosine with a group's centre
    # λ: the weight of the neighbours' groups. It keeps a category with several poses together.
    neighbour_weight: float = 2.0
    # ρ: the relative support s_d / s̄ that is neutral evidence. Higher classes more images as junk.
    support_threshold: float = 0.75
    sharpness: float = 15.0  # β: the weight of the support, relative to the prior odds of the background
    prior_weight: float = 8.0  # of the log prior from the user's labels and class names, if there is one
    steps: int = 100  # the maximum number of EM steps. It only bounds the run time


class Mixture(NamedTuple):
    """The parameters of the groups and of the background, as the M-step estimates them."""

    sums: Floats  # (group_count, dimension_count): Σ_d P(z|d) x
    sizes: Floats  # (group_count,): Σ_d P(z|d)
    background_fraction: float  # P(background)
    mean_support: float  # s̄
    junk: Bools  # (group_count,): the groups that are background regardless of their images' support

    @property
    def centres(self) -> Floats:
        """μ_z, of shape (group_count, dimension_count)."""
        return normalize_vectors(self.sums)


class Posterior(NamedTuple):
    """The result of the E-step for some images."""

    slots: Ints  # (image_count, slot_count): each image's candidate groups
    probabilities: Floats  # (image_count, slot_count): P(z|d)
    background: Floats  # (image_count,): P(background|d)
    support: Floats  # (image_count,): s_d
    log_likelihood: Floats  # (image_count,): log P(d|z) under the most likely group, up to a constant

    @property
    def groups(self) -> Ints:
        """Each image's most likely group."""
        groups: Ints = self.slots[np.arange(len(self.slots)), self.probabilities.argmax(axis=1)]
        return groups


class Evidence(NamedTuple):
    """The observed variables of some images."""

    vectors: Floats  # (image_count, dimension_count): x
    neighbours: Neighbours
    rewards: Floats  # (image_count,): the mean reward of each image's salient patches
    log_prior: Floats | float = 0.0  # (image_count, slot_count)


class FittedMixture(NamedTuple):
    """The state of EM: a mixture, and the posterior from which it was estimated."""

    mixture: Mixture
    posterior: Posterior


def fit_mixture(
    graph: Graph,
    initial_groups: Ints,
    rewards: Floats,
    parameters: MixtureParameters,
    junk: Bools | None = None,
    base: Mixture | None = None,
    prior: Floats | None = None,
    fixed_images: Ints | None = None,
) -> FittedMixture:
    """Run EM on the images of `graph`, from `initial_groups`, in which -1 means unassigned.

    Each group's most typical image stays in it, so that no group becomes empty. `junk` is a mask of the
    groups that are background. With a `base`, its P(background) and s̄ are used and not estimated. `prior`
    has shape (image_count, group_count). `fixed_images` keep their initial group, regardless of their
    support.
    """
    image_count = len(initial_groups)
    centres = normalize_vectors(build_membership_matrix(initial_groups) @ graph.vectors)
    junk = np.zeros(len(centres), bool) if junk is None else junk
    fixed_images = np.zeros(0, int) if fixed_images is None else fixed_images
    slots = find_candidate_groups(graph.vectors, centres, initial_groups)
    initial_probabilities = np.zeros(slots.shape, np.float32)
    initial_probabilities[:, 0] = 1

    typicality = np.einsum("ij,ij->i", graph.vectors, centres[slots[:, 0]])
    order = np.lexsort((-typicality, initial_groups))
    most_typical_images = order[np.searchsorted(initial_groups[order], np.arange(len(centres)))]
    anchors = np.union1d(most_typical_images, fixed_images)

    evidence = Evidence(graph.vectors, graph.neighbours, rewards)
    if prior is not None:
        log_prior = np.log(np.take_along_axis(prior, slots, axis=1) + PRIOR_SMOOTHING)
        evidence = evidence._replace(log_prior=parameters.prior_weight * log_prior)

    def run_e_step(state: FittedMixture, _: int) -> Posterior:
        posterior = compute_e_step(
            evidence, slots, state.mixture, state.posterior, parameters, state.posterior.probabilities
        )
        posterior.probabilities[anchors] = initial_probabilities[anchors]
        posterior.background[fixed_images] = junk[initial_groups[fixed_images]]
        return posterior

    def run_m_step(posterior: Posterior, _: FittedMixture | None = None) -> FittedMixture:
        mixture = compute_m_step(graph.vectors, posterior, junk)
        if base:
            mixture = base._replace(sums=mixture.sums, sizes=mixture.sizes, junk=junk)
        return FittedMixture(mixture, posterior)

    # The initial background depends on the support alone, since P(background) has no estimate yet.
    initial = Posterior(slots, initial_probabilities, np.zeros(image_count), np.ones(image_count), typicality)
    initial_mixture = run_m_step(initial).mixture
    support = compute_e_step(
        evidence, slots, initial_mixture, initial, parameters, initial_probabilities
    ).support
    relative_support = support / (base.mean_support if base else support.mean())
    background = _to_probability(parameters.sharpness * (parameters.support_threshold - relative_support))
    initial = initial._replace(background=np.maximum(background, junk[slots[:, 0]]), support=support)
    return fit_em(run_e_step, run_m_step, run_m_step(initial), parameters.steps, _measure_change)


def find_candidate_groups(vectors: Floats, centres: Floats, initial_groups: Ints) -> Ints:
    """Return up to SLOT_COUNT groups per image: its initial group, unless -1, then the nearest `centres`."""
    block_slots = []
    for rows in split_row_blocks(len(vectors)):
        cosines = vectors[rows.start : rows.stop] @ centres.T
        groups = initial_groups[rows.start : rows.stop]
        cosines[np.flatnonzero(groups >= 0), groups[groups >= 0]] = np.inf
        block_slots.append(np.argsort(-cosines, axis=1, kind="stable")[:, :SLOT_COUNT].copy())
    return np.concatenate(block_slots)


def compute_e_step(
    evidence: Evidence,
    slots: Ints,
    mixture: Mixture,
    sample_posterior: Posterior,
    parameters: MixtureParameters,
    self_weights: Floats,
) -> Posterior:
    """Return the posterior of the images in `evidence` over their `slots`, by this module's equations.

    `sample_posterior` is the current posterior of the images that `evidence.neighbours` indexes.
    `self_weights`, with the shape of `slots`, is each image's own weight in `mixture.sums`, which is excluded
    from its support.
    """
    neighbours = evidence.neighbours
    slot_products = [np.einsum("ij,ij->i", evidence.vectors, mixture.sums[groups]) for groups in slots.T]
    products = np.stack(slot_products, axis=1)
    cosines = products / np.maximum(np.linalg.norm(mixture.sums, axis=1), 1e-9)[slots]
    votes = _compute_neighbour_votes(neighbours, slots, sample_posterior)
    logits = parameters.concentration * cosines + parameters.neighbour_weight * np.log(votes + SMOOTHING)
    logits = logits + evidence.log_prior
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)

    other_member_counts = np.maximum(mixture.sizes[slots] - self_weights, 1)
    group_cosines = (probabilities * (products - self_weights) / other_member_counts).sum(axis=1)
    factors = np.stack([group_cosines, neighbours.average(neighbours.cosines), evidence.rewards]).clip(1e-3)
    support = np.cbrt(factors.prod(axis=0))
    log_odds = parameters.sharpness * (parameters.support_threshold - support / mixture.mean_support)
    log_odds += _to_smoothed_log_odds(np.array(mixture.background_fraction))
    log_odds += _to_smoothed_log_odds(neighbours.average(sample_posterior.background[neighbours.nearest]))
    junk_probability = (probabilities * mixture.junk[slots]).sum(axis=1)
    background = junk_probability + (1 - junk_probability) * _to_probability(log_odds)
    return Posterior(slots, probabilities.astype(np.float32), background, support, logits.max(axis=1))


def compute_m_step(vectors: Floats, posterior: Posterior, junk: Bools) -> Mixture:
    """Return the mixture estimated from the images' `vectors` and `posterior`, with the mask `junk`."""
    image_count, slot_count = posterior.slots.shape
    row_offsets = np.arange(image_count + 1) * slot_count
    probabilities = csr_array(
        (posterior.probabilities.ravel(), posterior.slots.ravel(), row_offsets), (image_count, len(junk))
    )
    background_fraction = float(posterior.background.mean())
    mean_support = float(np.average(posterior.support, weights=1 - posterior.background + 1e-9))
    sums = probabilities.T @ vectors
    sizes = probabilities.sum(axis=0)
    return Mixture(sums, sizes, background_fraction, mean_support, junk)


def _compute_neighbour_votes(neighbours: Neighbours, slots: Ints, sample_posterior: Posterior) -> Floats:
    """Return P(z|d's neighbours) for each group z in `slots`, of shape (image_count, slot_count)."""
    neighbour_slots = sample_posterior.slots[neighbours.nearest]
    neighbour_probabilities = sample_posterior.probabilities[neighbours.nearest]
    votes = []
    for groups in slots.T:
        is_same_group = neighbour_slots == groups[:, None, None]
        votes.append(neighbours.average((neighbour_probabilities * is_same_group).sum(axis=2)))
    return np.stack(votes, axis=1)


def _measure_change(state: FittedMixture, previous_state: FittedMixture) -> float:
    """Return the mean probability mass per image that moved between groups, or to or from the background."""
    posterior = state.posterior
    previous = previous_state.posterior
    group_change = np.abs(posterior.probabilities - previous.probabilities).sum() / 2
    background_change = np.abs(posterior.background - previous.background).sum()
    return float((group_change + background_change) / len(posterior.slots))


def _to_smoothed_log_odds(probability: Floats) -> Floats:
    return np.asarray(np.log((probability + SMOOTHING) / (1 - probability + SMOOTHING)))


def _to_probability(log_odds: Floats) -> Floats:
    """Return the logistic function of `log_odds`, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)

"""The stored category model (reference images, tree and mixture), and the assignment of new images."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from commonsight.base.arrays import Array, Floats, Ints, normalize_vectors
from commonsight.clustering.categories import Categoriser, Taxonomy
from commonsight.clustering.graph import Neighbours, build_membership_matrix, split_row_blocks
from commonsight.clustering.mixture import (
    BACKGROUND_THRESHOLD,
    Evidence,
    Mixture,
    Posterior,
    compute_e_step,
    compute_m_step,
    find_candidate_groups,
)

# Reference vectors are stored as integer multiples of 1 / QUANTISATION_SCALE. Their dot products are then
# exact, so an image's neighbours do not depend on its batch. A larger scale clips more components in int8.
QUANTISATION_SCALE = 320


class Assignments(NamedTuple):
    """The result of `CategoryModel.assign`. Each array has shape (image_count,)."""

    groups: Ints
    background: Floats  # P(background|d)
    leaves: Ints


@dataclass(frozen=True)
class References:
    """The images that the categories were learned from."""

    digests: list[str]
    vectors: Array  # (reference_count, dimension_count), int8: from `quantise_vectors`
    rewards: Floats  # (reference_count,): the mean reward of each image's salient patches
    topics: Ints  # (reference_count,): each image's group in the `TopicModel`, which no cut changes

    def select(self, rows: Array) -> References:
        """Return the references at `rows`, which is a mask or an array of indices."""
        digests = np.array(self.digests, object)[rows].tolist()
        return References(digests, self.vectors[rows], self.rewards[rows], self.topics[rows])

    def concatenate(self, other: References) -> References:
        """Return these references followed by those of `other`."""
        return References(
            self.digests + other.digests,
            np.concatenate([self.vectors, other.vectors]),
            np.concatenate([self.rewards, other.rewards]),
            np.concatenate([self.topics, other.topics]),
        )


@dataclass(frozen=True)
class CategoryModel:
    """The result of EM from one cut of the tree."""

    references: References
    taxonomy: Taxonomy
    groups: Ints  # (reference_count,)
    background: Floats  # (reference_count,): P(background|d)
    mixture: Mixture
    category_numbers: Ints  # (group_count,): the category number, or -1 for junk
    # Whether the user's constraints were applied. If so, a new image follows its neighbours more strongly.
    is_constrained: bool = False

    @classmethod
    def from_posterior(
        cls, references: References, taxonomy: Taxonomy, mixture: Mixture, posterior: Posterior
    ) -> Self:
        """Return the model for a result of EM, with the placeholder number 0 for every category."""
        category_numbers = -mixture.junk.astype(int)
        return cls(references, taxonomy, posterior.groups, posterior.background, mixture, category_numbers)

    @property
    def member_groups(self) -> Ints:
        """Each reference's group, or -1 if it is off topic."""
        is_off_topic = (self.background > BACKGROUND_THRESHOLD) | self.mixture.junk[self.groups]
        return np.where(is_off_topic, -1, self.groups)

    def map_topics_to_categories(self, topic_count: int) -> Ints:
        """Return the commonest category number, or -1, among the references of each `TopicModel` group."""
        topic_membership = build_membership_matrix(self.references.topics, topic_count)
        group_membership = build_membership_matrix(self.member_groups + 1, len(self.category_numbers) + 1)
        overlaps = (topic_membership @ group_membership.T).toarray()  # Column 0 counts off-topic images.
        category_numbers: Ints = np.append(-1, self.category_numbers)[overlaps.argmax(axis=1)]
        return category_numbers

    def assign(
        self, digests: Sequence[str], vectors: Floats, rewards: Floats, categoriser: Categoriser
    ) -> Assignments:
        """Return the assignments of the images with these `digests`, unit `vectors` and `rewards`.

        A reference keeps its stored assignment. Any other image takes one E-step against the references.
        """
        indices = np.array([self._index_by_digest.get(digest, -1) for digest in digests])
        assignments = Assignments(self.groups[indices], self.background[indices], self._leaves[indices])
        new_images = np.flatnonzero(indices < 0)
        for rows in split_row_blocks(len(new_images)):
            images = new_images[rows.start : rows.stop]
            block = self._fold_in(vectors[images], rewards[images], categoriser)
            assignments.groups[images] = block.groups
            assignments.background[images] = block.background
            assignments.leaves[images] = block.leaves
        return assignments

    def select_references(self, digests: Container[str]) -> Self | None:
        """Return the model restricted to the references in `digests`, or None if there are none."""
        is_selected = np.array([digest in digests for digest in self.references.digests])
        if not is_selected.any():
            return None
        if is_selected.all():
            return self
        model = replace(
            self,
            references=self.references.select(is_selected),
            taxonomy=replace(self.taxonomy, leaves=self.taxonomy.leaves[is_selected]),
            groups=self.groups[is_selected],
            background=self.background[is_selected],
        )
        unit_vectors = normalize_vectors(model.references.vectors)
        estimate = compute_m_step(unit_vectors, model._posterior, self.mixture.junk)
        return replace(model, mixture=self.mixture._replace(sums=estimate.sums, sizes=estimate.sizes))

    def with_references(
        self, digests: list[str], vectors: Floats, category_numbers: Ints | None = None
    ) -> Self:
        """Return the model with further references, given their `digests` and unit `vectors`.

        Each copies the group, leaf, reward and topic of its nearest reference. With `category_numbers`, that
        is the nearest reference in the image's category, if there is one.
        """
        reference_vectors = normalize_vectors(self.references.vectors)
        block_indices = [np.zeros(0, int)]
        for rows in split_row_blocks(len(vectors)):
            similarities = vectors[rows] @ reference_vectors.T
            if category_numbers is not None:
                is_same_category = category_numbers[rows, None] == self.category_numbers[self.groups]
                # A bonus of 2 outweighs any difference between cosines.
                similarities = similarities + 2 * is_same_category
            block_indices.append(similarities.argmax(axis=1))
        nearest = np.concatenate(block_indices)
        nearest_references = self.references.select(nearest)
        new_references = replace(nearest_references, digests=digests, vectors=quantise_vectors(vectors))
        return replace(
            self,
            references=self.references.concatenate(new_references),
            taxonomy=replace(self.taxonomy, leaves=np.append(self.taxonomy.leaves, self._leaves[nearest])),
            groups=np.append(self.groups, self.groups[nearest]),
            background=np.append(self.background, np.zeros(len(nearest))),
        )

    def concatenate(self, other: Self) -> Self:
        """Return a model with this model's groups followed by those of `other`.

        A reference that is in both models is taken from `other`.
        """
        base = self.select_references(set(self.references.digests) - set(other.references.digests)) or self
        mixture = base.mixture._replace(
            sums=np.vstack([base.mixture.sums, other.mixture.sums]),
            sizes=np.concatenate([base.mixture.sizes, other.mixture.sizes]),
            junk=np.concatenate([base.mixture.junk, other.mixture.junk]),
        )
        return type(self)(
            base.references.concatenate(other.references),
            base.taxonomy.concatenate(other.taxonomy),
            np.concatenate([base.groups, other.groups + len(base.category_numbers)]),
            np.concatenate([base.background, other.background]),
            mixture,
            np.concatenate([base.category_numbers, other.category_numbers]),
            base.is_constrained,
        )

    def _fold_in(self, vectors: Floats, rewards: Floats, categoriser: Categoriser) -> Assignments:
        """Return the assignments of new images, from one E-step with the mixture fixed."""
        integer_vectors = quantise_vectors(vectors).astype(np.float32)
        reference_vectors, reference_norms = self._integer_vectors_and_norms
        norms = np.linalg.norm(integer_vectors, axis=1, keepdims=True)
        cosines = integer_vectors @ reference_vectors.T / reference_norms / norms
        neighbours = Neighbours.from_cosines(cosines, categoriser.tree.neighbour_count)
        slots = find_candidate_groups(vectors, self.mixture.centres, self.groups[cosines.argmax(axis=1)])
        parameters = categoriser.mixture
        if self.is_constrained:
            # A new image has no prior from the constraints, so its neighbours' groups take that weight.
            neighbour_weight = parameters.neighbour_weight + parameters.prior_weight
            parameters = replace(parameters, neighbour_weight=neighbour_weight)
        evidence = Evidence(vectors, neighbours, rewards)
        self_weights = np.zeros(slots.shape, np.float32)
        posterior = compute_e_step(evidence, slots, self.mixture, self._posterior, parameters, self_weights)
        # An image takes the leaf of its nearest neighbour, preferring neighbours in its own group.
        is_same_group = self.groups[neighbours.nearest] == posterior.groups[:, None]
        best_columns = (neighbours.cosines + 2 * is_same_group).argmax(axis=1)
        nearest = neighbours.nearest[np.arange(len(vectors)), best_columns]
        return Assignments(posterior.groups, posterior.background, self._leaves[nearest])

    @cached_property
    def _index_by_digest(self) -> dict[str, int]:
        return {digest: index for index, digest in enumerate(self.references.digests)}

    @cached_property
    def _integer_vectors_and_norms(self) -> tuple[Floats, Floats]:
        """The references' quantised vectors as float32, and their norms."""
        vectors = self.references.vectors.astype(np.float32)
        return vectors, np.linalg.norm(vectors, axis=1)

    @cached_property
    def _posterior(self) -> Posterior:
        """The references' hard assignments, as a posterior with one slot."""
        ones = np.ones(len(self.groups), np.float32)
        return Posterior(self.groups[:, None], ones[:, None], self.background, ones, ones)

    @cached_property
    def _leaves(self) -> Ints:
        """Each reference's leaf, made consistent with its group.

        A reference that EM moved away from the majority of its leaf takes the leaf of the nearest unmoved
        reference in its group.
        """
        leaves = self.taxonomy.leaves.copy()
        vectors = self.references.vectors
        overlaps = build_membership_matrix(leaves) @ build_membership_matrix(self.groups).T
        is_moved = overlaps.argmax(axis=1)[leaves] != self.groups
        for image in np.flatnonzero(is_moved):
            candidates = np.flatnonzero((self.groups == self.groups[image]) & ~is_moved)
            if len(candidates):
                cosines = normalize_vectors(vectors[candidates]) @ normalize_vectors(vectors[image])
                leaves[image] = leaves[candidates[cosines.argmax()]]
        return leaves


def quantise_vectors(vectors: Floats) -> Array:
    """Return unit `vectors` as int8 multiples of 1 / QUANTISATION_SCALE, as `References` stores them."""
    return np.rint(vectors * QUANTISATION_SCALE).clip(-128, 127).astype(np.int8)

"""From the neighbour graph to categories: build the tree, find the background, cut the tree, and run EM."""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Graph, build_membership_matrix, renumber_labels, split_row_blocks
from commonsight.clustering.merging import TreeParameters, build_tree, find_leaves
from commonsight.clustering.mixture import (
    BACKGROUND_THRESHOLD,
    FittedMixture,
    Mixture,
    MixtureParameters,
    Posterior,
    fit_mixture,
)
from commonsight.clustering.priors import PriorParameters
from commonsight.clustering.tree import CategoryTree

# The images of a smaller group are reassigned. A lower value lets a few outliers form a category.
MIN_GROUP_SIZE = 3
# For N categories, the cuts with these multiples of N groups are tried. Each costs a pass over the images.
CUT_SIZE_FACTORS = (1, 1.1, 1.2, 1.4, 1.7, 2, 3)
# Exemplars span about this fraction of a group's ranking. More includes unusual images, but also junk.
EXEMPLAR_RANK_FRACTION = 0.9


@dataclass(frozen=True)
class Taxonomy:
    """The category tree of a sample, with each image's leaf. Background images have separate leaves."""

    tree: CategoryTree
    leaves: Ints  # (image_count,)
    junk: Bools  # (leaf_count,): a mask of the background's leaves

    def concatenate(self, other: Taxonomy) -> Taxonomy:
        """Return the taxonomy of these images followed by those of `other`."""
        leaves = np.concatenate([self.leaves, other.leaves + len(self.junk)])
        return Taxonomy(self.tree.concatenate(other.tree), leaves, np.concatenate([self.junk, other.junk]))


@dataclass(frozen=True)
class Categoriser:
    """The steps that find categories and junk, with their tuned values."""

    tree: TreeParameters = TreeParameters()
    mixture: MixtureParameters = MixtureParameters()
    priors: PriorParameters = PriorParameters()

    def fit_initial_groups(self, graph: Graph, seed: int) -> tuple[Ints, Posterior]:
        """Return each image's leaf, and the posterior of EM from the default cut, with rewards of 1."""
        tree, leaves = build_tree(graph, find_leaves(graph, seed), self.tree)
        initial_groups = _drop_small_groups(tree.cut(1)[leaves])
        return leaves, fit_mixture(graph, initial_groups, np.ones(len(leaves)), self.mixture).posterior

    def build_taxonomy(
        self, graph: Graph, leaves: Ints, groups: Ints, rewards: Floats, base: Mixture | None = None
    ) -> Taxonomy:
        """Return a tree over `leaves` with a separate branch for the background, found by EM from `groups`.

        In a single tree, junk would connect unrelated categories, and make related ones seem alike by
        contrast. Images that extend a `base` mixture are compared with its background, and the default cut
        then has as many groups as `groups` has outside the background.
        """
        background = fit_mixture(graph, groups, rewards, self.mixture, base=base).posterior.background
        is_junk = background > max(float(background.min()), BACKGROUND_THRESHOLD)
        tree, new_leaves = build_tree(graph, np.where(is_junk, -1, leaves), self.tree)
        if base:
            tree = tree.with_default_cut(len(np.unique(groups[~is_junk])))
        first_junk_leaf = new_leaves.max() + 1
        if is_junk.any():
            junk_tree, junk_leaves = build_tree(graph, np.where(is_junk, leaves, -1), self.tree)
            tree = tree.concatenate(junk_tree)
            new_leaves = np.where(is_junk, first_junk_leaf + junk_leaves, new_leaves)
        return Taxonomy(tree, new_leaves, np.arange(new_leaves.max() + 1) >= first_junk_leaf)

    def fit(
        self,
        graph: Graph,
        taxonomy: Taxonomy,
        rewards: Floats,
        category_count: int | None,
        granularity: float,
        base: Mixture | None = None,
    ) -> FittedMixture:
        """Run EM from the cut of `taxonomy` with `category_count` categories or, if None, at `granularity`.

        Groups that end with fewer than MIN_GROUP_SIZE images outside the background become junk.
        """
        initial_groups, is_junk = cut_taxonomy(graph.vectors, taxonomy, category_count, granularity)
        mixture, posterior = fit_mixture(graph, initial_groups, rewards, self.mixture, is_junk, base)
        groups = posterior.groups
        background = posterior.background.copy()
        member_counts = np.bincount(groups, background <= BACKGROUND_THRESHOLD, len(is_junk))
        # A new model has `category_count` categories, or at least one, and each must have an image.
        required_count = 0 if base else category_count or 1
        required_groups = np.argsort(-np.where(is_junk, -1, member_counts), kind="stable")[:required_count]
        for group in required_groups[member_counts[required_groups] == 0]:
            most_likely_image = np.where(groups == group, posterior.log_likelihood, -np.inf).argmax()
            background[most_likely_image] = BACKGROUND_THRESHOLD
        is_required = np.isin(np.arange(len(is_junk)), required_groups)
        is_junk = is_junk | ((member_counts < MIN_GROUP_SIZE) & ~is_required)
        background = np.maximum(background, is_junk[groups])
        return FittedMixture(mixture._replace(junk=is_junk), posterior._replace(background=background))


def cut_taxonomy(
    vectors: Floats, taxonomy: Taxonomy, category_count: int | None, granularity: float
) -> tuple[Ints, Bools]:
    """Return each image's group (-1 if unassigned), and a mask of the junk groups, which come last.

    The cut has `category_count` categories or, if None, is at `granularity`. Junk is cut at granularity 1.
    """
    tree = taxonomy.tree
    leaves = taxonomy.leaves
    is_junk = taxonomy.junk[leaves]
    if category_count and (~is_junk).sum() < category_count:
        is_junk[:] = False
    groups = np.full(len(leaves), -1)
    if category_count:
        used_leaves, subtree_leaves = np.unique(leaves[~is_junk], return_inverse=True)
        subtree = tree.select_leaves(used_leaves)
        groups[~is_junk] = _cut_to_count(category_count, vectors[~is_junk], subtree, subtree_leaves)
    else:
        groups[~is_junk] = _drop_small_groups(tree.cut(granularity)[leaves[~is_junk]])
    first_junk_group = groups.max() + 1
    groups[is_junk] = first_junk_group + renumber_labels(tree.cut(1)[leaves[is_junk]])
    return groups, np.arange(groups.max() + 1) >= first_junk_group


def choose_exemplars(groups: Ints, log_likelihood: Floats, total_count: int, min_per_group: int) -> Ints:
    """Return the indices of about `total_count` images, allocated to `groups` by the square root of size.

    Each group is ranked by `log_likelihood`, log P(d|z), as in section 3 of the reward paper. The top ranks
    are sampled most densely, but low ranks are included so that an unusual image has similar exemplars.
    """
    sizes = np.bincount(groups)
    fractions = np.sqrt(sizes) / np.sqrt(sizes).sum()
    exemplars = []
    for group, size in enumerate(sizes):
        members = np.flatnonzero(groups == group)
        ranked_members = members[np.argsort(-log_likelihood[members], kind="stable")]
        exemplar_count = min(max(round(total_count * fractions[group]), min_per_group), size)
        indices = np.arange(exemplar_count)
        rank_fractions = indices / max(len(indices), 1)
        skipped_counts = EXEMPLAR_RANK_FRACTION * (size - len(indices)) * rank_fractions**2
        exemplars.append(ranked_members[indices + skipped_counts.astype(int)])
    return np.concatenate(exemplars)


def find_new_groups(groups: Ints, previous_categories: Ints, is_new_image: Bools) -> Bools:
    """Return a mask of the groups that correspond to no existing category. Inputs have shape (image_count,).

    Such a group has at least MIN_GROUP_SIZE images, including a new one. Most of them have no previous
    category (-1 in `previous_categories`), and it holds less than half of the images of every previous
    category.
    """
    has_category = previous_categories >= 0
    sizes = np.bincount(groups)
    is_new_group = np.bincount(groups, has_category) < sizes / 2
    is_new_group &= np.bincount(groups, is_new_image) > 0
    if has_category.any():
        group_membership = build_membership_matrix(groups[has_category], len(sizes))
        category_membership = build_membership_matrix(renumber_labels(previous_categories[has_category]))
        overlaps = (group_membership @ category_membership.T).toarray()
        is_new_group &= (2 * overlaps < overlaps.sum(axis=0)).all(axis=1)
    return is_new_group & (sizes >= MIN_GROUP_SIZE)


def compute_centres(vectors: Floats, groups: Ints) -> Floats:
    """Return each group's normalised mean of `vectors`, of shape (group_count, dimension_count)."""
    return normalize_vectors(build_membership_matrix(groups) @ vectors)


def _cut_to_count(group_count: int, vectors: Floats, tree: CategoryTree, leaves: Ints) -> Ints:
    """Return each image's group among exactly `group_count` groups, or -1 for images that EM is to assign.

    A few outliers may split off near the root, and two real categories much later. So the `group_count`
    largest groups of several finer cuts are tried, and those whose centres are nearest to `vectors` are
    returned.
    """
    cut_sizes = {round(group_count * factor) for factor in CUT_SIZE_FACTORS}
    candidates = [_keep_largest_groups(group_count, tree.cut_into(size)[leaves]) for size in cut_sizes]
    candidate_cosines = [_compute_nearest_centre_cosines(vectors, groups) for groups in candidates]
    best = int(np.argmax([cosines.mean() for cosines in candidate_cosines]))
    groups = candidates[best]
    # If there are fewer leaves than `group_count`, each of the least typical images starts a further group.
    missing_count = group_count - groups.max() - 1
    by_typicality = np.argsort(-candidate_cosines[best], kind="stable")
    _, most_typical_ranks = np.unique(groups[by_typicality], return_index=True)
    seed_images = np.delete(by_typicality, most_typical_ranks)[::-1][:missing_count]
    groups[seed_images] = groups.max() + 1 + np.arange(len(seed_images))
    return groups


def _drop_small_groups(groups: Ints) -> Ints:
    """Return `groups` renumbered, with -1 for groups below MIN_GROUP_SIZE. The largest is never dropped."""
    sizes = np.bincount(groups)
    min_size = min(MIN_GROUP_SIZE, int(sizes.max()))
    return renumber_labels(np.where(sizes[groups] >= min_size, groups, -1))


def _keep_largest_groups(group_count: int, groups: Ints) -> Ints:
    """Return `groups` renumbered by descending size, with -1 outside the `group_count` largest."""
    size_ranks = np.argsort(np.argsort(-np.bincount(groups), kind="stable"))[groups]
    return np.where(size_ranks < group_count, size_ranks, -1)


def _compute_nearest_centre_cosines(vectors: Floats, groups: Ints) -> Floats:
    """Return the highest cosine of each of `vectors` with any group's centre."""
    centres = compute_centres(vectors, groups).T
    row_blocks = split_row_blocks(len(vectors))
    block_maxima = [(vectors[rows.start : rows.stop] @ centres).max(axis=1) for rows in row_blocks]
    return np.concatenate(block_maxima)

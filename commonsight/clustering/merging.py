"""Construction of the category tree: Leiden communities are the leaves, and are merged agglomeratively.

The evidence for merging two groups is the square root of the fraction of their edge weight that runs between
them, plus a multiple of the cosine of their centres. Edges join nearest neighbours, so that fraction is
comparable between narrow and diverse collections.
"""

from dataclasses import dataclass

import numpy as np

from commonsight.base.arrays import Floats, Ints, normalize_vectors
from commonsight.clustering.graph import Graph, build_membership_matrix, get_subsample_sizes, renumber_labels
from commonsight.clustering.tree import CategoryTree

# Leiden's resolution is the image count divided by this, which gives leaves of about ten images. Larger
# leaves merge faster, but can mix categories.
RESOLUTION_DIVISOR = 50
EVIDENCE_PER_DOUBLING = 0.1  # of the granularity. It only sets the scale of `--granularity`
# The default cut is chosen from at most this many, spaced geometrically. Each costs a pass over the images.
MAX_CANDIDATE_CUTS = 128
MIN_COHESION = 0.03  # a floor on a group's mean pairwise cosine, which is a divisor in `_compute_cosines`


@dataclass(frozen=True)
class TreeParameters:
    """The tuned values of the tree. `benchmarks/categories.py` selects them."""

    neighbour_count: int = 10  # of each image. With more, a rare category has edges to other categories
    # The exponent of the larger group's volume in the edge fraction. At 0, large groups absorb small ones.
    larger_weight: float = 0.25
    cosine_weight: float = 0.3  # of the centres' cosine, relative to the square root of the edge fraction
    certain_merge_evidence: float = 0.46  # the default cut always merges groups with more evidence than this
    min_merge_evidence: float = 0.15  # the default cut never merges groups with less evidence than this
    # The default cut is the finest whose silhouette is within this fraction of the best.
    tolerance: float = 0.0


def find_leaves(graph: Graph, seed: int) -> Ints:
    """Return each image's leaf: a Leiden community that is smaller than nearly any category."""
    resolution = max(len(graph.vectors) / RESOLUTION_DIVISOR, 1)
    return graph.find_communities(resolution, seed)


def build_tree(graph: Graph, leaves: Ints, parameters: TreeParameters) -> tuple[CategoryTree, Ints]:
    """Return the tree over `leaves`, of shape (image_count,), and `leaves` renumbered in the tree's order.

    Images with leaf -1 are excluded, and keep that value.
    """
    leaves = renumber_labels(leaves)
    leaf_order, evidence = merge_groups(GroupStatistics(graph, leaves, parameters))
    is_included = leaves >= 0
    leaves = np.append(np.argsort(leaf_order), -1)[leaves]
    # Cuts are scored on the smallest subsample, or each image's many near-duplicates would form a category.
    subsample_size = get_subsample_sizes(int(is_included.sum()))[-1]
    subsample = np.flatnonzero(is_included)[:subsample_size]
    default_evidence = _choose_default_evidence(
        CategoryTree(evidence), leaves[subsample], graph.vectors[subsample], parameters
    )
    return CategoryTree(2 ** ((evidence - default_evidence) / EVIDENCE_PER_DOUBLING)), leaves


class GroupStatistics:
    """The additive statistics of groups of images, from which the evidence for a merge is computed."""

    def __init__(self, graph: Graph, groups: Ints, parameters: TreeParameters) -> None:
        """`groups` is the group of each image of `graph`, or -1 to exclude it."""
        self._parameters = parameters
        self.sizes = np.bincount(groups[groups >= 0]).astype(float)
        membership = build_membership_matrix(groups)
        vector_sums = membership @ graph.vectors.astype(np.float64)
        self._gram = vector_sums @ vector_sums.T
        # (subsample_count, group_count, group_count): the total weight of the edges between two groups.
        self._edge_weights = np.stack(
            [(membership @ adjacency @ membership.T).toarray() for adjacency in graph.adjacency_matrices]
        )
        self._volumes = self._edge_weights.sum(axis=2) + 1e-9
        # A subsample's edges count only for groups expected to have twice `neighbour_count` images in it.
        fractions = np.array(get_subsample_sizes(len(groups))) / len(groups)
        self._min_sizes = np.where(fractions < 1, 2 * parameters.neighbour_count / fractions, 0)[:, None]

    def compute_evidence(self, group: int) -> Floats:
        """Return the evidence for merging `group` with each group: -inf for itself and for empty groups."""
        smaller_volumes = np.minimum(self._volumes, self._volumes[:, [group]])
        larger_volumes = np.maximum(self._volumes, self._volumes[:, [group]])
        exponent = self._parameters.larger_weight
        mean_volumes = smaller_volumes ** (1 - exponent) * larger_volumes**exponent
        edge_fractions = self._edge_weights[:, group] / mean_volumes
        # The larger a category, the fewer edges join its subcategories. In a subsample, more of them do.
        is_usable = np.minimum(self.sizes, self.sizes[group]) >= self._min_sizes
        edge_evidence = np.sqrt((edge_fractions * is_usable).max(axis=0))
        evidence = edge_evidence + self._parameters.cosine_weight * self._compute_cosines(group)
        evidence[self.sizes == 0] = -np.inf
        evidence[group] = -np.inf
        return np.asarray(evidence)

    def merge(self, target: int, source: int) -> None:
        """Add the statistics of group `source` to those of group `target`, and mark `source` as empty."""
        # One view for each group axis of each statistic, with that axis first.
        views = [
            self.sizes,
            self._volumes.T,
            self._gram,
            self._gram.T,
            self._edge_weights.swapaxes(0, 1),
            self._edge_weights.T,
        ]
        for view in views:
            view[target] += view[source]
        self.sizes[source] = 0

    def _compute_cosines(self, group: int) -> Floats:
        """Return the cosine of the centre of `group` with each group's centre.

        Norms exclude each vector's product with itself, which would make small groups seem far apart.
        """
        sizes = np.maximum(self.sizes, 1)
        pair_counts = np.maximum(sizes * (sizes - 1), 1)
        cohesion = np.where(sizes > 1, (np.diag(self._gram) - sizes) / pair_counts, 1)
        norms = sizes * np.sqrt(cohesion.clip(MIN_COHESION))
        cosines: Floats = self._gram[group] / (norms * norms[group])
        return cosines


def merge_groups(statistics: GroupStatistics) -> tuple[Ints, Floats]:
    """Merge the pair of groups with the most evidence until one group remains. Modifies `statistics`.

    Return the groups in the tree's leaf order, of shape (group_count,), and the evidence of the merge that
    joined each to the next, of shape (group_count - 1,). It is capped to decrease strictly with each merge.
    """
    group_count = len(statistics.sizes)
    evidence = np.stack([statistics.compute_evidence(group) for group in range(group_count)])
    row_maxima = evidence.max(axis=1)
    members = [[group] for group in range(group_count)]
    evidence_with_next = np.zeros(group_count)
    merge_evidence = np.inf
    target = 0
    for _ in range(group_count - 1):
        target = int(row_maxima.argmax())
        source = int(evidence[target].argmax())
        merge_evidence = min(merge_evidence - 1e-9, row_maxima[target])
        evidence_with_next[members[target][-1]] = merge_evidence
        members[target] += members[source]
        # Only a row whose maximum was with one of these two groups needs to be searched again.
        is_stale = np.maximum(evidence[:, target], evidence[:, source]) >= row_maxima
        is_stale &= statistics.sizes > 0
        is_stale[[target, source]] = True
        statistics.merge(target, source)
        evidence[source] = evidence[:, source] = -np.inf
        evidence[target] = evidence[:, target] = statistics.compute_evidence(target)
        row_maxima = np.maximum(row_maxima, evidence[target])
        row_maxima[is_stale] = evidence[is_stale].max(axis=1)
    leaf_order = np.array(members[target])
    return leaf_order, evidence_with_next[leaf_order[:-1]]


def _choose_default_evidence(
    tree: CategoryTree, leaves: Ints, vectors: Floats, parameters: TreeParameters
) -> float:
    """Return the evidence threshold of the default cut. The `splits` of `tree` must be merge evidence.

    Evidence alone would split a category by pose, or into bursts of shots. The silhouette alone cannot choose
    a single category, and ignores rare ones. So the silhouette of `vectors` chooses among the cuts between
    `min_merge_evidence` and `certain_merge_evidence`.
    """
    lower_bound = parameters.min_merge_evidence
    upper_bound = parameters.certain_merge_evidence
    undecided_splits = np.sort(tree.splits[(lower_bound < tree.splits) & (tree.splits < upper_bound)])
    bounds = np.concatenate([[lower_bound], undecided_splits, [upper_bound]])
    midpoints = (bounds[1:] + bounds[:-1]) / 2
    candidates = np.unique(np.geomspace(1, len(midpoints), MAX_CANDIDATE_CUTS).round().astype(int)) - 1
    thresholds = midpoints[candidates][::-1]  # the finest cut first

    centred = normalize_vectors(vectors - vectors.mean(axis=0))
    leaf_groups = tree.cut(thresholds[0])
    cosine_sums = (build_membership_matrix(leaf_groups[leaves], leaf_groups[-1] + 1) @ centred) @ centred.T
    silhouettes = []
    for threshold in thresholds:
        # Each cut's sums are obtained by adding up the rows of the previous, finer cut.
        first_leaves = np.searchsorted(leaf_groups, np.arange(leaf_groups[-1] + 1))
        leaf_groups = tree.cut(threshold)
        cosine_sums = build_membership_matrix(leaf_groups[first_leaves]) @ cosine_sums
        silhouettes.append(compute_silhouette(cosine_sums, leaf_groups[leaves]))
    min_silhouette = max(silhouettes) - parameters.tolerance * abs(max(silhouettes))
    return float(thresholds[np.argmax(np.array(silhouettes) >= min_silhouette)])


def compute_silhouette(cosine_sums: Floats, groups: Ints) -> float:
    """Return the mean silhouette of `groups`, of shape (image_count,), under the cosine distance.

    `cosine_sums[g, i]` is the sum of the cosines of image i with the images of group g. Negative mean cosines
    with other groups count as 0: after centring, any two halves of a collection point in opposite directions,
    which would favour two huge categories.
    """
    sizes = np.bincount(groups, minlength=len(cosine_sums))
    if len(sizes) == 1:
        return 0.0
    images = np.arange(len(groups))
    intra_distances = 1 - (cosine_sums[groups, images] - 1) / np.maximum(sizes[groups] - 1, 1)
    mean_cosines = cosine_sums / sizes.clip(1)[:, None].astype(np.float32)
    mean_cosines[groups, images] = -np.inf
    inter_distances = 1 - mean_cosines.max(axis=0).clip(0)
    scales = np.maximum(np.maximum(intra_distances, inter_distances), 1e-9)
    return float(np.mean((inter_distances - intra_distances) / scales * (sizes[groups] > 1)))

"""The neighbour graph, agglomerative merging and tree cuts, against reference implementations."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import cut_tree, linkage
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import kneighbors_graph

from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.graph import Graph, build_membership_matrix, renumber_labels, split_row_blocks
from commonsight.clustering.merging import GroupStatistics, TreeParameters, compute_silhouette, merge_groups
from commonsight.clustering.tree import CategoryTree
from tests.support.vectors import make_blobs


def test_blockwise_neighbours_match_scikit_learn():
    vectors, _ = make_blobs([700, 600, 5])
    assert len(split_row_blocks(len(vectors))) > 1
    directed = kneighbors_graph(vectors.astype(float), 10)
    expected_edges = directed + directed.T > 0
    edges = Graph.from_vectors(vectors, 10).adjacency_matrices[0] > 0
    assert (edges != expected_edges).nnz <= 4  # Near ties may be broken differently in float32.


def test_incremental_merging_matches_recomputing_the_evidence_at_each_step():
    vectors, _ = make_blobs([40] * 6, spread=2)
    graph = Graph.from_vectors(vectors, 10)
    leaves = graph.find_communities(resolution=6, seed=0)
    leaf_order, merge_evidence = merge_groups(GroupStatistics(graph, leaves, TreeParameters()))
    assert len(leaf_order) > 20
    tree = CategoryTree(merge_evidence)
    tree_leaves = np.argsort(leaf_order)[leaves]

    expected_groups = leaves
    for group_count in range(len(leaf_order), 1, -1):
        statistics = GroupStatistics(graph, expected_groups, TreeParameters())
        evidence = [statistics.compute_evidence(group) for group in range(group_count)]
        target, source = divmod(np.argmax(evidence), group_count)
        expected_groups = renumber_labels(np.where(expected_groups == source, target, expected_groups))
        assert adjusted_rand_score(expected_groups, tree.cut_into(group_count - 1)[tree_leaves]) == 1


def test_subsampling_raises_the_merge_evidence_for_halves_of_a_large_category(monkeypatch):
    angles = np.random.default_rng(0).uniform(0, 1, 4_000)
    noise = np.random.default_rng(1).normal(0, 0.05, 4_000)
    vectors = normalize_vectors(np.column_stack([np.cos(angles), np.sin(angles), noise]))
    halves = (angles > 0.5).astype(int)

    def compute_merge_evidence():
        statistics = GroupStatistics(Graph.from_vectors(vectors, 10), halves, TreeParameters(cosine_weight=0))
        return statistics.compute_evidence(0)[1]

    evidence_with_subsample = compute_merge_evidence()
    monkeypatch.setattr("commonsight.clustering.graph.MIN_SUBSAMPLE_SIZE", 4_000)
    assert evidence_with_subsample > 1.2 * compute_merge_evidence()


def test_silhouette_matches_scikit_learn():
    vectors, labels = make_blobs([30, 20, 1], spread=1.5)
    vectors = normalize_vectors(
        vectors + 0.1
    )  # No mean cosine between groups is then negative, so none is clipped.
    silhouette = compute_silhouette(build_membership_matrix(labels) @ vectors @ vectors.T, labels)
    assert silhouette == pytest.approx(silhouette_score(vectors, labels, metric="cosine"), abs=1e-5)


@pytest.mark.parametrize("group_count", [1, 2, 9, 30])
def test_cuts_match_scipy_single_linkage(group_count):
    gaps = np.random.default_rng(0).random(29)
    points = np.append(0, np.cumsum(gaps))[:, None]
    expected = cut_tree(linkage(points, "single"), group_count).ravel()
    tree = CategoryTree(1 / gaps)
    assert adjusted_rand_score(expected, tree.cut_into(group_count)) == 1
    assert adjusted_rand_score(expected, tree.with_default_cut(group_count).cut(1)) == 1


@pytest.mark.parametrize(
    ("max_count", "min_size", "expected"),
    [(2, 3, [0, 0, 0, 1, 1]), (3, 3, [2, 0, 0, 1, 1]), (9, 6, [0, 0, 0, 1, 1])],
)
def test_subcategories_come_from_the_coarsest_splits_of_sufficient_size(max_count, min_size, expected):
    tree = CategoryTree(np.array([0.1, 2, 5, 1.5, 3, 9]))
    leaves = np.array([1, 2, 3, 4, 6])
    leaf_sizes = np.array([4, 5, 5, 6, 1])
    assert tree.assign_subcategories(leaves, leaf_sizes, max_count, min_size).tolist() == expected

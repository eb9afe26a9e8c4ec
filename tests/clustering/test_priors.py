"""Constraints and their priors, the review queue and category naming, on synthetic vectors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from commonsight.base.arrays import Floats, Ints, normalize_vectors
from commonsight.clustering.categories import Categoriser
from commonsight.clustering.category_model import CategoryModel
from commonsight.clustering.constrained_cut import Constraints, apply_constraints
from commonsight.clustering.graph import Graph
from commonsight.clustering.naming import choose_words
from commonsight.clustering.priors import Labels, PriorParameters, compute_ridge_scores, propagate_labels
from commonsight.clustering.review_queue import select_for_review
from tests.support.vectors import fit_category_model, make_blobs

NEW_CATEGORY = 7


class Dataset(NamedTuple):
    """Images' vectors, their true classes, and a model. An image's digest is its index as a string."""

    vectors: Floats
    categories: Ints
    subcategories: Ints
    model: CategoryModel


@pytest.fixture(scope="module")
def dataset():
    """Three categories of two subcategories each, and a model whose numbers equal the true categories."""
    subcategory_centres, parent_categories = make_blobs([2, 2, 2], spread=0.6)
    vectors, subcategories = make_blobs([14] * 6, seed=1, spread=0.6, centres=subcategory_centres)
    categories = parent_categories[subcategories]
    model = fit_category_model(vectors)
    numbers = np.array([categories[model.groups == group][0] for group in range(3)])
    return Dataset(vectors, categories, subcategories, replace(model, category_numbers=numbers))


def predict_categories(dataset: Dataset, constraints: Constraints):
    """Return each image's category number, or -1, after applying `constraints` to the model of `dataset`."""
    model = apply_constraints(
        dataset.model, Graph.from_vectors(dataset.vectors, 10), constraints, np.zeros(0), Categoriser()
    )
    return np.append(model.category_numbers, -1)[model.member_groups]


def list_digests(mask):
    return [str(index) for index in np.flatnonzero(mask)]


def test_image_labels_extend_to_neighbours_and_leave_other_categories_unchanged(dataset):
    labels = dict.fromkeys(list_digests(dataset.subcategories == 0)[:4], NEW_CATEGORY)
    expected = np.where(dataset.subcategories == 0, NEW_CATEGORY, dataset.categories)
    np.testing.assert_array_equal(predict_categories(dataset, Constraints(labels)), expected)


def test_group_level_labels_replace_only_their_category_unless_it_is_protected(dataset):
    labels = dict.fromkeys(list_digests(dataset.subcategories == 0)[:2], NEW_CATEGORY)
    category = dataset.categories[dataset.subcategories == 0][0]
    predicted = predict_categories(dataset, Constraints(labels, group_level_digests=frozenset(labels)))
    expected = np.where(dataset.categories == category, NEW_CATEGORY, dataset.categories)
    np.testing.assert_array_equal(predicted, expected)

    constraints = Constraints(
        labels, group_level_digests=frozenset(labels), protected_categories=frozenset([category])
    )
    predicted = predict_categories(dataset, constraints)
    assert set(dataset.subcategories[predicted == NEW_CATEGORY]) == {0}


def test_merges_and_drops_extend_to_unlisted_images_of_the_same_leaves(dataset):
    merged_images = dict.fromkeys(list_digests(dataset.categories == 0)[3:], 2)
    dropped_images = dict.fromkeys(list_digests(dataset.categories == 1)[3:], -1)
    predicted = predict_categories(dataset, Constraints(group_targets=merged_images | dropped_images))
    np.testing.assert_array_equal(predicted, np.array([2, -1, 2])[dataset.categories])


def test_ridge_scores_match_scikit_learn():
    vectors, groups = make_blobs([20, 20], spread=2)
    parameters = PriorParameters()
    labels = Labels(np.arange(4), np.array([2, 2, 2, 3]), np.zeros(4, bool))
    scores = compute_ridge_scores(vectors, groups, np.ones(4, bool), 4, labels, parameters)

    targets = np.eye(4)[np.append(labels.topics, groups[4:])]
    weights = np.append([2 / 3] * 3 + [2], [parameters.group_weight / 20] * 36)
    centred = normalize_vectors(vectors - vectors.mean(axis=0))
    regression = Ridge(parameters.ridge, fit_intercept=False)
    regression.fit(centred, targets - np.average(targets, 0, weights), weights)
    np.testing.assert_allclose(scores, regression.predict(centred), atol=1e-4)


def test_label_propagation_approximates_the_closed_form():
    vectors, groups = make_blobs([20, 20], spread=2)
    graph = Graph.from_vectors(vectors, 10)
    seeds = np.eye(4)[np.append([2, 2, 2, 3], groups[4:])]
    adjacency = graph.adjacency_matrices[0].toarray()
    degrees = adjacency.sum(axis=0)
    expected = np.linalg.solve(np.eye(40) - 0.8 * adjacency / np.sqrt(np.outer(degrees, degrees)), seeds)
    np.testing.assert_allclose(propagate_labels(graph, seeds, 0.8), expected, atol=0.2)


def test_review_queue_covers_every_unreviewed_category():
    vectors, labels = make_blobs([60, 30, 10, 10, 10])
    selected = select_for_review(Graph.from_vectors(vectors, 10), labels, labels == 0, 4)
    assert sorted(labels[selected]) == [1, 2, 3, 4]


def test_suggested_name_covers_its_category_and_excludes_the_others():
    word_vectors = np.eye(5)
    animal, dog, cat, poodle, beagle = word_vectors
    dogs = np.array([0.30 * animal + 0.28 * dog + 0.55 * breed for breed in (poodle, beagle)])
    cats = np.array([0.30 * animal + 0.28 * cat] * 2)
    assert choose_words([dogs, cats], word_vectors, by_frequency=False).tolist() == [1, 2]

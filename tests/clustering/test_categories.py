"""Finding categories and junk, and assigning new images, on synthetic vectors."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.categories import Categoriser, choose_exemplars, find_new_groups
from tests.support.vectors import DIMENSIONS, fit_category_model, make_blobs


@pytest.mark.parametrize("sizes", [[300], [20], [7, 7, 7], [600, 300, 10, 10], [12] * 120])
def test_category_count_is_recovered_from_1_to_120(sizes):
    vectors, labels = make_blobs(sizes)
    assert adjusted_rand_score(labels, fit_category_model(vectors).member_groups) == 1


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_categories_are_invariant_to_a_common_offset(offset):
    vectors, labels = make_blobs([40] * 6)
    shifted_vectors = normalize_vectors(vectors + offset * normalize_vectors(np.ones(DIMENSIONS)))
    assert adjusted_rand_score(labels, fit_category_model(shifted_vectors).member_groups) == 1


def test_bursts_of_shots_do_not_form_categories():
    scenes, scene_categories = make_blobs([12] * 5, spread=0.6)
    vectors, scene_indices = make_blobs([13] * len(scenes), seed=1, spread=0.6, centres=scenes)
    assert (
        adjusted_rand_score(scene_categories[scene_indices], fit_category_model(vectors).member_groups) == 1
    )


def test_near_duplicates_in_a_large_collection_do_not_form_categories():
    originals, categories = make_blobs([100] * 4, spread=0.7)
    vectors, original_indices = make_blobs([12] * len(originals), seed=1, spread=0.5, centres=originals)
    assert adjusted_rand_score(categories[original_indices], fit_category_model(vectors).member_groups) == 1


def test_granularity_and_count_select_categories_or_subcategories():
    subcategory_centres, parent_categories = make_blobs([2, 2, 2], spread=0.6)
    vectors, subcategories = make_blobs([14] * 6, seed=1, spread=0.6, centres=subcategory_centres)
    categories = parent_categories[subcategories]
    for options, expected in [
        ({}, categories),
        ({"count": 3}, categories),
        ({"count": 6}, subcategories),
        ({"granularity": 4}, subcategories),
    ]:
        assert adjusted_rand_score(expected, fit_category_model(vectors, **options).member_groups) == 1, (
            options
        )
    assert set(fit_category_model(vectors, granularity=0.01).member_groups) == {0}


@pytest.mark.parametrize("count", [1, 2, 7, 18])
def test_requested_category_count_is_exact(count):
    vectors, _ = make_blobs([6, 6, 6])
    assert len(set(fit_category_model(vectors, count).member_groups) - {-1}) == count


@pytest.mark.parametrize("count", [None, 2])
def test_junk_is_not_a_category_when_it_is_the_majority(count):
    vectors, labels = make_blobs([40, 40, 160], spread=[0.7, 0.7, 9])
    groups = fit_category_model(vectors, count).member_groups
    is_junk = labels == 2
    assert (groups[is_junk] < 0).mean() >= 0.97
    assert (groups[~is_junk] >= 0).all()
    assert adjusted_rand_score(labels[~is_junk], groups[~is_junk]) == 1
    assert len(set(groups)) == 3


def test_uniformly_diffuse_categories_are_not_junk():
    vectors, labels = make_blobs([60] * 4, spread=1.6)
    assert adjusted_rand_score(labels, fit_category_model(vectors).member_groups) > 0.98


@pytest.mark.parametrize(("reward", "is_junk"), [(0.8, False), (0.3, True)])
def test_reward_determines_whether_a_diffuse_group_is_junk(reward, is_junk):
    vectors, labels = make_blobs([50, 50, 50], spread=[0.7, 0.7, 1.1])
    groups = fit_category_model(vectors, rewards=np.where(labels == 2, reward, 0.8)).member_groups
    np.testing.assert_array_equal(groups < 0, (labels == 2) & is_junk)


def test_new_images_are_assigned_correctly_and_independently_of_their_batch():
    vectors, labels = make_blobs([60, 60, 60], spread=[0.7, 0.7, 9])
    model = fit_category_model(vectors[:140])
    new_vectors = vectors[140:]
    assignments = model.assign(["new"] * 40, new_vectors, np.ones(40), Categoriser())
    groups = np.where(assignments.background > 0.5, -1, assignments.groups)
    assert adjusted_rand_score(labels[140:], groups) == 1
    assert set(groups) == set(model.member_groups) == {-1, 0, 1}
    unbatched_background = [
        model.assign(["new"], vector[None], np.ones(1), Categoriser()).background[0] for vector in new_vectors
    ]
    assert unbatched_background == assignments.background.tolist()


def test_every_group_has_exemplars_and_the_most_likely_image_is_first():
    groups = np.repeat([0, 1], [400, 8])
    log_likelihood = np.random.default_rng(0).random(408)
    exemplars = choose_exemplars(groups, log_likelihood, total_count=40, min_per_group=4)
    assert len(set(exemplars)) == len(exemplars) <= 44
    assert (groups[exemplars] == 1).sum() >= 4
    assert exemplars[0] == log_likelihood[:400].argmax()


def test_group_is_new_unless_it_matches_a_category_or_has_no_new_image():
    groups = np.repeat([0, 1, 2, 3], 10)
    previous_categories = np.array([5] * 8 + [-1] * 2 + [6] * 3 + [-1] * 7 + [5] + [-1] * 19)
    is_new_image = (previous_categories < 0) & (groups < 3)
    assert find_new_groups(groups, previous_categories, is_new_image).tolist() == [False, False, True, False]

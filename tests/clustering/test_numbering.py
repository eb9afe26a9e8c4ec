"""Category numbers, and therefore names, stay with their images from one model to the next."""

import numpy as np
import pytest

import commonsight
from commonsight.clustering.numbering import assign_category_numbers


def assign_numbers(groups, histories, sizes, next_number=9, junk_groups=()):
    """Return the groups' numbers. `sizes[i]` images have group `groups[i]` and history `histories[i]`."""
    is_category = ~np.isin(np.arange(max(groups) + 1), junk_groups)
    return assign_category_numbers(
        np.repeat(groups, sizes), is_category, np.repeat(histories, sizes), next_number
    ).tolist()


def test_groups_inherit_previous_numbers_without_duplicates():
    numbers = assign_numbers(range(5), ["7", "2", "2", "-1", "5"], [10, 6, 4, 12, 5], junk_groups=[4])
    assert numbers == [7, 2, 10, 9, -1]


@pytest.mark.parametrize(("sizes", "expected"), [([8, 6, 6], 9), ([6, 6, 0], 9), ([13, 6, 6], 0)])
def test_merged_category_inherits_a_number_only_from_a_majority(sizes, expected):
    assert assign_numbers([0, 0, 0], ["0", "1", "2"], sizes) == [expected]


def test_numbers_are_restored_after_a_merge_even_if_most_images_are_newer():
    assert assign_numbers([0, 0, 1, 1], ["0 2", "2", "1 2", "2"], [5, 20, 5, 20]) == [0, 1]
    assert assign_numbers([0, 1, 2], ["0", "1 0", "2 0"], [13, 6, 6]) == [0, 1, 2]


def test_number_is_restored_after_a_split():
    assert assign_numbers([0, 1, 2], ["0"] * 3, [6, 5, 4]) == [9, 10, 11]
    assert assign_numbers([0, 0, 0], ["0 9", "0 10", "0 11"], [6, 5, 4], next_number=12) == [0]


@pytest.mark.slow
def test_names_are_restored_after_recutting(collection, store_copy, client):
    for category, name in enumerate("abc"):
        expected_names = commonsight.name(store_copy, category, name).images["name"]
    for _ in range(2):
        merged = commonsight.discover(collection, store_copy, client=client, categories=1)
        assert merged.categories[["category", "name"]].to_numpy().tolist() == [[3, ""]]
        restored = commonsight.discover(collection, store_copy, client=client, categories="auto")
        assert restored.images["name"].equals(expected_names)

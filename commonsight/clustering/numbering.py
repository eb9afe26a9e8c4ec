"""Stable category numbers: new groups inherit the numbers, and so the names, of previous categories.

An image's history is a string of the numbers of all categories that it has been in, separated by spaces. The
last is its current category, or -1. A category that was merged or split regains its number if it forms again.
"""

import numpy as np
import pandas as pd
lazy from scipy.optimize import linear_sum_assignment
lazy from scipy.sparse import csr_array

from commonsight.base.arrays import Array, Bools, Floats, Ints

CURRENT_CATEGORY_BONUS = 1e-3  # breaks a tie between two numbers in favour of the images' current one


def build_histories(images: pd.DataFrame) -> pd.Series[str]:
    """Return each image's history, from the columns `former` and `previous_category` of `images`."""
    return images["former"].fillna("") + " " + images["previous_category"].fillna(-1).astype("str")


def update_former_categories(
    former: pd.Series[str], previous: pd.Series[int], current: pd.Series[int]
) -> pd.Series[str]:
    """Return `former` with each image's `previous` category appended, once, if it differs from `current`."""
    has_changed = previous.notna() & (previous.fillna(-1) != current.fillna(-1))
    appended = former[has_changed].fillna("") + " " + previous[has_changed].astype("str")
    deduplicated = {text: " ".join(dict.fromkeys(text.split())) for text in appended.unique().tolist()}
    return former.mask(has_changed, appended.map(deduplicated).astype("str"))


def assign_category_numbers(groups: Ints, is_category: Bools, histories: Array, next_number: int) -> Ints:
    """Return each group's category number, or -1 where `is_category`, of shape (group_count,), is false.

    `groups` and `histories` have shape (image_count,). A group inherits a previous category's number if it
    has at least half of that category's images, and they outnumber its images from other categories. The
    remaining groups are numbered from `next_number`, in descending order of size.
    """
    group_count = len(is_category)
    all_categories = [{int(token) for token in history.split()} - {-1} for history in histories]
    current_categories = [{int(token) for token in history.split()[-1:]} - {-1} for history in histories]
    previous_numbers = np.array(sorted(set().union(*all_categories)), int)
    history_scores = _score_overlaps(groups, group_count, all_categories, previous_numbers)
    current_scores = _score_overlaps(groups, group_count, current_categories, previous_numbers)
    current_scores = current_scores + CURRENT_CATEGORY_BONUS * (current_scores > 0)
    scores = np.maximum(history_scores, current_scores) * is_category[:, None]

    numbers = np.full(group_count, -1)
    for group, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
        if scores[group, column]:
            numbers[group] = previous_numbers[column]
    groups_by_size = np.argsort(-np.bincount(groups, minlength=group_count), kind="stable")
    unnumbered_groups = [group for group in groups_by_size if is_category[group] and numbers[group] < 0]
    numbers[unnumbered_groups] = next_number + np.arange(len(unnumbered_groups))
    return numbers


def _score_overlaps(
    groups: Ints, group_count: int, image_categories: list[set[int]], previous_numbers: Ints
) -> Floats:
    """Return the Jaccard index of each group with each of `previous_numbers`, or 0 if it cannot inherit it.

    `image_categories` holds each image's category numbers. The result has one row per group.
    """
    image_count = len(groups)
    category_counts = np.array([len(categories) for categories in image_categories])
    rows = np.repeat(np.arange(image_count), category_counts)
    columns = previous_numbers.searchsorted(
        [category for categories in image_categories for category in categories]
    )
    in_category = csr_array((np.ones(len(rows)), (rows, columns)), (image_count, len(previous_numbers)))
    in_group = csr_array((np.ones(image_count), (groups, np.arange(image_count))), (group_count, image_count))
    intersections: Floats = (in_group @ in_category).toarray()
    category_sizes = intersections.sum(axis=0)

    # contains[a, b] is 1 if category a has included most images of category b, as after a merge.
    contains = (in_category.T @ in_category).tocoo()
    contains.data = (2 * contains.data > category_sizes[contains.col]).astype(float)
    # An image does not count against category b if every category in its history contains b.
    is_neutral = (in_category @ contains).tocoo()
    is_neutral.data = (is_neutral.data == category_counts[is_neutral.row]).astype(float)
    categorised_counts = in_group @ (category_counts > 0)
    conflict_counts = categorised_counts[:, None] - (in_group @ in_category.maximum(is_neutral)).toarray()
    can_inherit = (intersections > conflict_counts) & (2 * intersections >= category_sizes)
    scores: Floats = can_inherit * intersections / np.maximum(category_sizes + conflict_counts, 1)
    return scores

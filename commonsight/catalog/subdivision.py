"""Numbering families and subcategories."""

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array
from commonsight.clustering.categories import MIN_GROUP_SIZE
from commonsight.clustering.tree import CategoryTree
from commonsight.execution.partitions import Table, compute_ranks, look_up_rows

MAX_SUBCATEGORIES = 6  # of one category
MAX_OFF_TOPIC_GROUPS = 24
_SUBDIVIDED_STATUSES = ["ok", "off_topic"]


def assign_known_families(images: pd.DataFrame) -> pd.DataFrame:
    """Return `images`, which hold whole families, with each existing family's number in `family`.

    A new family has its representative's digest in `new_family`. A family needs at least two members that are
    not duplicates.
    """
    related = images[["digest", "original", "head", "previous_head", "previous_family"]].dropna(subset="head")
    sizes = related[related["original"].isna()].drop_duplicates("digest")["head"].value_counts()
    has_same_representative = related["previous_head"] == related["head"]
    previous_families = related[has_same_representative].dropna(subset="previous_family")
    previous_families = previous_families.drop_duplicates("head")
    representatives = related["head"][related["head"].isin(sizes.index[sizes > 1])]
    numbers = representatives.map(previous_families.set_index("head")["previous_family"]).astype("Int64")
    return images.assign(family=numbers, new_family=representatives[numbers.isna()])


def number_new_families(images: Table, next_family: int) -> Table:
    """Return, for each partition, the `number` of each `new_family`, counting up from `next_family`."""
    representatives = images[["new_family"]].map(_select_representatives).shuffle("new_family")
    if not representatives.row_count:
        empty_table = images[["new_family"]].map(_select_representatives)
        return empty_table.map(_add_family_numbers, np.zeros(0, int), next_family)
    representatives = representatives.map(_select_representatives).persist()
    numbered = representatives.map(_add_family_numbers, compute_ranks(representatives), next_family)
    return look_up_rows(images, ["new_family"], numbered, "new_family")


def _select_representatives(images: pd.DataFrame) -> pd.DataFrame:
    return images.dropna().drop_duplicates()


def _add_family_numbers(representatives: pd.DataFrame, ranks: Array, next_family: int) -> pd.DataFrame:
    return representatives.assign(number=pd.array(ranks + next_family, "Int64"))


def divide_categories(group_counts: pd.DataFrame, tree: CategoryTree | None) -> pd.DataFrame:
    """Return the `subcategory` of each `category` (-1 if off topic) and `leaf`. The largest is numbered 0."""
    has_leaf = (group_counts["leaf"] >= 0) & (tree is not None)
    leaf_counts = group_counts[group_counts["status"].isin(_SUBDIVIDED_STATUSES) & has_leaf]
    leaf_sizes = leaf_counts.groupby(["category", "leaf"], as_index=False)[["images"]].sum()
    subcategory_table = leaf_sizes.assign(subcategory=0)
    for category, leaves in subcategory_table.groupby("category"):
        assert tree  # With no tree, the table is empty.
        max_count = MAX_OFF_TOPIC_GROUPS if category == -1 else MAX_SUBCATEGORIES
        sizes = leaves["images"].to_numpy()
        # The minimum is a quarter of the mean size, so that a few outliers cannot use up the subcategories.
        min_size = max(MIN_GROUP_SIZE, sizes.sum() // (4 * max_count))
        subcategory_table.loc[leaves.index, "subcategory"] = tree.assign_subcategories(
            leaves["leaf"].to_numpy(), sizes, max_count, min_size
        )
    return subcategory_table[["category", "leaf", "subcategory"]].astype("Int64")


def look_up_subcategories(images: pd.DataFrame, subcategory_table: pd.DataFrame) -> pd.Series[int]:
    """Return the subcategory of each `ok` or off-topic row of `images`, from `subcategory_table`."""
    keys = images[["category", "leaf"]].fillna({"category": -1})
    numbers = keys.merge(subcategory_table, how="left")["subcategory"]
    return numbers.set_axis(images.index).where(images["status"].isin(_SUBDIVIDED_STATUSES))

"""Values that depend on the whole table of images: ranks and counts."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array
from commonsight.base.formatting import STATUSES
from commonsight.execution.partitions import PartitionedTable, Partitioner, Table, compute_ranks

_GROUP_COLUMNS = ["status", "category", "leaf"]


def count_groups(images: pd.DataFrame) -> pd.DataFrame:
    """Return the number of `images` for each status, category and leaf. A missing value counts as -1."""
    groups = images[_GROUP_COLUMNS].fillna({"category": -1, "leaf": -1})
    groups = groups.astype({"category": int, "leaf": int})
    return groups.groupby(_GROUP_COLUMNS).size().rename("images").reset_index()


def sum_group_counts(partition_counts: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the group counts of a table, given those of its partitions."""
    return pd.concat(partition_counts).groupby(_GROUP_COLUMNS, as_index=False).sum()


def get_category_sizes(group_counts: pd.DataFrame) -> pd.Series[int]:
    """Return the number of `ok` images in each category, indexed by category in ascending order."""
    return group_counts[group_counts["status"] == "ok"].groupby("category")["images"].sum()


def list_categories(
    group_counts: pd.DataFrame, previous: list[dict[str, int]], run: int
) -> list[dict[str, int]]:
    """Return `Manifest.categories` for `group_counts`. Those not in `previous` were added by `run`."""
    first_runs = {entry["category"]: entry["added"] for entry in previous}
    sizes = get_category_sizes(group_counts)
    return [
        {"category": number, "images": size, "added": first_runs.get(number, run)}
        for number, size in zip(sizes.index.tolist(), sizes.tolist(), strict=True)
    ]


def count_statuses(group_counts: pd.DataFrame) -> dict[str, int]:
    """Return the number of images of each status in `group_counts`."""
    image_counts = group_counts["images"]
    return {status: int(image_counts[group_counts["status"] == status].sum()) for status in STATUSES}


def rank_within_categories(images: Table, group_counts: pd.DataFrame) -> PartitionedTable[pd.Series[int]]:
    """Return each `ok` image's rank in its category, from 1."""
    sizes = get_category_sizes(group_counts)
    columns = images[["status", "category", "score", "digest"]]
    global_ranks = compute_ranks(columns.map(_build_sort_keys))
    category_starts = sizes.cumsum() - sizes
    return images[["status", "category"]].map(_subtract_category_starts, global_ranks, category_starts)


def add_ranks(images: pd.DataFrame) -> pd.DataFrame:
    """Return `images`, a whole table in memory, with its `rank` column."""
    table = Partitioner().from_value(images)
    ranks = rank_within_categories(table, count_groups(images))
    return images.assign(rank=ranks.partitions[0].load())


def _build_sort_keys(images: pd.DataFrame) -> pd.DataFrame:
    ranked = images[images["status"] == "ok"]
    return pd.DataFrame(
        {"category": ranked["category"], "score": -ranked["score"], "digest": ranked["digest"]}
    )


def _subtract_category_starts(
    images: pd.DataFrame, global_ranks: Array, starts: pd.Series[int]
) -> pd.Series[int]:
    categories = images["category"][images["status"] == "ok"]
    category_indices = starts.index.searchsorted(categories.to_numpy(np.int64))
    ranks = global_ranks - starts.to_numpy()[category_indices] + 1
    return pd.Series(ranks, categories.index, "Int64").reindex(images.index)

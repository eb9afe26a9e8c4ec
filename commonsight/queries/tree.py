"""The stored tree of categories as a table."""

import numpy as np
import pandas as pd

from commonsight.catalog.snapshot import Snapshot
from commonsight.errors import UsageError


def build_tree_table(snapshot: Snapshot) -> pd.DataFrame:
    """Return a row for each node of the tree of `ok` images, root first. See docs/python.md for columns."""
    images = snapshot.images[snapshot.images["status"] == "ok"]
    if snapshot.tree is None or images.empty:
        raise UsageError(
            f"{snapshot.store.url} has no tree of categories; SIFT gives none, "
            "and an older store gets one with `commonsight discover --refit`"
        )
    by_leaf = images.groupby("leaf")["category"].agg(["size", "min", "max"])
    leaves, sizes, lowest, highest = by_leaf.reset_index().to_numpy(int).T
    rows = [
        {
            "parent": None if parent < 0 else parent,
            "images": sizes[start:stop].sum(),
            "category": lowest[start] if lowest[start:stop].min() == highest[start:stop].max() else None,
            "granularity": None if np.isinf(granularity) else granularity,
            "first_leaf": leaves[start],
            "last_leaf": leaves[stop - 1],
        }
        for parent, start, stop, granularity in snapshot.tree.select_leaves(leaves).list_nodes()
    ]
    table = pd.DataFrame(rows).astype({"parent": "Int64", "category": "Int64", "granularity": float})
    return table.rename_axis("node").reset_index()

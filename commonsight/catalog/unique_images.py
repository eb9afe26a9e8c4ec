"""`UniqueImages`: a run's table with one row for each distinct file content."""

from dataclasses import dataclass

import pandas as pd

from commonsight.base.tables import build_table, is_in
from commonsight.execution.partitions import Table

# The columns that reading an image from its source needs.
SOURCE_COLUMNS = ["digest", "shard", "row", "locator", "version", "secret", "orientation"]


@dataclass(frozen=True)
class UniqueImages:
    """Each partition of `table` holds the same shards as the matching partition of the run's inputs."""

    table: Table
    shards: list[str]
    flag_reference: pd.DataFrame  # a sample of the collection's measures, against which flags are computed
    sketch_keys: list[str]  # the keys of the stored partitions of the `sketches` table

    def select_rows(self, digests: pd.Series[str], columns: list[str]) -> pd.DataFrame:
        """Return `columns` of the rows that have one of `digests`, gathered in this process."""
        if not len(digests):
            return build_table(dict.fromkeys(columns, "str"))
        return self.table[columns].map(_select_by_digest, digests).gather()

    def count_learnable(self) -> int:
        """Return the number of images that a model may be learned from."""
        return sum(self.table[["original", "blank"]].collect(_count_learnable))


def is_learnable(images: pd.DataFrame) -> pd.Series[bool]:
    """Return a mask of the `images` that are neither near copies nor blank."""
    return images["original"].isna() & ~images["blank"]


def _select_by_digest(images: pd.DataFrame, digests: pd.Series[str]) -> pd.DataFrame:
    return images[is_in(images["digest"], digests)]


def _count_learnable(images: pd.DataFrame) -> int:
    return int(is_learnable(images).sum())

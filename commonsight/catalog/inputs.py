"""A run's table of inputs: each item with what is known about its content, partitioned by shard."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from commonsight.base.tables import build_table, is_in
from commonsight.catalog.diff import CatalogDiff
from commonsight.execution.partitions import Table
from commonsight.storage.manifest import Manifest
from commonsight.storage.schema import INPUT_COLUMNS, MEASURE_COLUMNS, RELATION_COLUMNS
from commonsight.storage.upgrade import drop_superseded_urls

# The columns that are the same for exact copies.
CONTENT_COLUMNS = ["digest", "width", "height", "orientation", "blank", "shard", "row"]
# Per item: `changed` if its content differs from the last run's, and `kept` if it was not a duplicate then.
ITEM_DTYPES = {"secret": "str", "position": "int64", "changed": "bool", "kept": "bool"}
# The last run's values for a content, which keep their column names.
_CARRIED_COLUMNS = [*MEASURE_COLUMNS, *RELATION_COLUMNS, "former", "recategorised"]
# Those that get a prefix. A content is `known` if it had a row, and `intact` if its shard is also valid.
_RENAMED_COLUMNS = {name: f"previous_{name}" for name in ("shard", "row", "category", "head", "family")}


@dataclass(frozen=True)
class Inputs:
    """`table` has INPUT_COLUMNS, the columns of ITEM_DTYPES, and the last run's values for each content."""

    table: Table
    shrunken_shards: list[str]  # those with a row that no input uses any more


def select_stored_contents(differences: CatalogDiff, manifest: Manifest) -> Table:
    """Return the readable rows of the published table, partitioned by digest."""
    columns = list(dict.fromkeys([*CONTENT_COLUMNS, *_CARRIED_COLUMNS, *_RENAMED_COLUMNS, "position"]))
    return differences.previous_images[columns].map(_select_readable, manifest).shuffle("digest")


def build_inputs(
    differences: CatalogDiff, run: int, items: Table, stored: Table, new_contents: Sequence[Table]
) -> Inputs:
    """Return the inputs of `run`. Each item's digest is in `stored` or in one of `new_contents`."""
    items = items.shuffle("digest")
    counts = differences.counts
    shrunken_shards: list[set[str]] = []
    if counts["removed"] + counts["pending"]:
        shrunken_shards = stored[["digest", "shard"]].collect(_find_shrunken_shards, items[["digest"]])
    table = items.map(_join_contents, stored, run, *new_contents).shuffle("shard")
    return Inputs(table, sorted(set[str]().union(*shrunken_shards)))


def _select_readable(previous: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    readable = previous.dropna(subset="digest")
    return readable.assign(intact=is_in(readable["shard"], pd.Series(list(manifest.shards), dtype="str")))


def _find_shrunken_shards(stored: pd.DataFrame, items: pd.DataFrame) -> set[str]:
    return set(stored["shard"][~is_in(stored["digest"], items["digest"])].unique())


def _join_contents(
    items: pd.DataFrame, stored: pd.DataFrame, run: int, *new_contents: pd.DataFrame
) -> pd.DataFrame:
    stored = stored.sort_values("position").drop_duplicates("digest")
    renamed_columns = {new_name: stored[old_name] for old_name, new_name in _RENAMED_COLUMNS.items()}
    previous = stored[["digest", *_CARRIED_COLUMNS, "intact"]].assign(**renamed_columns)
    contents = pd.concat([table[CONTENT_COLUMNS] for table in (stored[stored["intact"]], *new_contents)])
    items = items.merge(contents.drop_duplicates("digest"), on="digest", how="left")
    inputs = build_table(INPUT_COLUMNS | ITEM_DTYPES, items.fillna({"added": run, "blank": False}))
    inputs = drop_superseded_urls(inputs, run).merge(previous, on="digest", how="left")
    return inputs.assign(known=inputs["intact"].notna(), intact=inputs["intact"].eq(True))

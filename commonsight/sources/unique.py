"""Making a listing's locators unique, and then its paths."""

import pandas as pd

from commonsight.base.csv_writer import escape_formula_paths
from commonsight.execution.partitions import Table
from commonsight.sources.locators import to_absolute_paths
from commonsight.sources.urls import disambiguate_redacted_urls


def partition_by_locator(table: Table) -> Table:
    """Return `table` partitioned by locator, so that it can be joined with another such table."""
    return table.shuffle(_get_base_locators)


def deduplicate_items(listing: Table) -> Table:
    """Return `listing` partitioned by locator, with only the first row of each locator."""
    return partition_by_locator(listing).map(_deduplicate_partition)


def with_unique_paths(items: Table) -> Table:
    """Return `items` with a unique `path` for each row.

    `items` must be persisted and partitioned by locator, and have the columns `position` and `listed`.
    Of the rows with one path, the first listed row keeps it, and later ones get a suffix such as `#2`.
    A row that was not listed in this run gets its absolute path.
    """
    while True:
        rows_by_path = items[["path", "locator", "position", "listed"]].shuffle("path")
        new_paths = partition_by_locator(rows_by_path.map(_resolve_path_conflicts))
        if not new_paths.row_count:
            return items
        items = items.map(_apply_new_paths, new_paths).persist()


def _get_base_locators(table: pd.DataFrame) -> pd.Series[str]:
    """Return the `locator` column without the suffix that `disambiguate_redacted_urls` adds."""
    locators = table["locator"]
    if not locators.str.contains("#~", regex=False).any():
        return locators
    return locators.str.replace("#~[0-9a-f]{12}$", "", regex=True)


def _deduplicate_partition(items: pd.DataFrame) -> pd.DataFrame:
    items = disambiguate_redacted_urls(items).drop_duplicates("locator", ignore_index=True)
    return items.assign(path=escape_formula_paths(items["path"]))


def _resolve_path_conflicts(items: pd.DataFrame) -> pd.DataFrame:
    """Return the `locator` and a new `path` of each row whose path belongs to a row of higher priority.

    An unlisted row tries its absolute path, then its locator, then a numeric suffix, one in each call.
    """
    conflicts = items[items["path"].duplicated(keep=False)]
    conflicts = conflicts.sort_values(["listed", "position"], ascending=[False, True])
    occurrences = conflicts.groupby("path").cumcount() + 1
    renamed_rows = conflicts[occurrences > 1]
    paths = renamed_rows["path"]
    locators = renamed_rows["locator"]
    absolute_paths = to_absolute_paths(locators)
    numbered_paths = paths + "#" + occurrences[occurrences > 1].astype("str")
    needs_number = renamed_rows["listed"] | (paths == locators)
    new_paths = absolute_paths.mask(paths == absolute_paths, locators).mask(needs_number, numbered_paths)
    return renamed_rows[["locator"]].assign(path=new_paths)


def _apply_new_paths(items: pd.DataFrame, new_paths: pd.DataFrame) -> pd.DataFrame:
    paths = items[["locator"]].merge(new_paths, how="left")["path"].set_axis(items.index)
    return items.assign(path=paths.fillna(items["path"]))

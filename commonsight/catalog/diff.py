"""Comparing a listing with the published table of images: added, changed, moved and removed rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from commonsight.base.arrays import compute_offsets
from commonsight.base.tables import build_table, is_in
from commonsight.catalog.moves import Move, MoveFinder, apply_moves
from commonsight.catalog.removals import ListingScope, check_losses, find_removals, list_unique_sources
from commonsight.catalog.tables import open_published_table
from commonsight.execution.partitions import Partitioner, Table
from commonsight.sources import ITEM_COLUMNS
from commonsight.sources.items import OPT_OUT_REASON, Item
from commonsight.sources.listing import Listing, with_positions
from commonsight.sources.listing_cache import ListingCache
from commonsight.sources.locators import to_absolute_paths
from commonsight.sources.stored_urls import redact_stored_urls
from commonsight.sources.unique import deduplicate_items, partition_by_locator, with_unique_paths
from commonsight.storage.manifest import Manifest
from commonsight.storage.schema import INPUT_COLUMNS, MEASURE_COLUMNS, RELATION_COLUMNS

# The columns that a run needs from the published table.
_PREVIOUS_COLUMNS = [
    *INPUT_COLUMNS,
    *MEASURE_COLUMNS,
    *RELATION_COLUMNS,
    "status",
    "category",
    "duplicate_of",
    "family",
    "former",
    "recategorised",
]
_COMPARED_COLUMNS = [
    "path",
    "source",
    "version",
    "locator",
    "digest",
    "reason",
    "retry",
    "shard",
    "position",
    "moved",
]
_LISTING_DTYPES = dict.fromkeys(Item._fields, "str") | {"position": "int64"}


class RetryPolicy(NamedTuple):
    """The conditions under which a run reads an unchanged image again."""

    damaged_blocks: list[str]
    refit: bool
    ignore_opt_outs: bool


@dataclass(frozen=True)
class CatalogDiff:
    """The result of the comparison. Both tables are partitioned by locator, and have a `position` column."""

    previous_images: Table  # the published rows, with their current locators and a `moved` flag
    items: Table  # the rows of this run: the columns of `Item`, and `pending` if it must be read
    position_limit: int  # an exclusive upper bound on `position`
    # The number of rows that are `stored`, `added`, `changed`, `removed`, `moved`, `renamed` and `pending`.
    # `unmeasured` and `secrets` are nonzero if any row lacks its measures, or has credentials in its URL.
    counts: Counter[str]
    sources: pd.Series[str]  # the unique sources of `items`
    offline_mounts: list[str]  # the mount points of sources whose disk is not mounted
    skipped_files: Counter[str]  # the number of files that are not images, by format


def compute_diff(
    partitioner: Partitioner,
    list_sources: Callable[[ListingCache], Listing] | None,
    manifest: Manifest,
    retries: RetryPolicy,
    prune: bool,
) -> CatalogDiff:
    """Compare the sources that `list_sources` lists with the images that `manifest` publishes.

    Without `prune`, raise CommonsightError if most of the images are missing.
    """
    stored, counts = load_published_images(partitioner, manifest)
    finder = MoveFinder(partitioner.store, manifest, stored)
    moves = finder.find_moves()
    listed = None
    if list_sources:
        moved_images = stored.map(_apply_moves, moves) if moves else stored
        listed = list_sources(ListingCache.from_table(moved_images))
    if listed is None:
        rows = partitioner.from_value(build_table(_LISTING_DTYPES))
    else:
        rows = listed.to_table(partitioner)
    listed_count = len(listed or ())
    partitioner.set_row_count(max(counts["stored"], listed_count))
    listing = deduplicate_items(rows).persist()
    has_store_moved = manifest.location != partitioner.store.canonical_location
    previous = _follow_moves(stored, finder, moves, listing, has_store_moved)

    scope = ListingScope.from_listing(previous, listing, manifest, has_store_moved)
    compared = previous[_COMPARED_COLUMNS].map(_compare_partition, listing, scope, retries, counts["stored"])
    items, partition_counts = compared.persist_with_metadata()
    counts = sum(partition_counts, counts)
    counts["removed"] += counts["stored"] - previous.row_count
    if not prune:
        check_losses(previous, listing, scope, counts["present"], counts["lost"])
    items = with_unique_paths(items)
    names = items[["path", "source", "previous_path", "previous_source"]]
    counts["renamed"] = sum(names.collect(_count_renamed))
    return CatalogDiff(
        previous_images=previous,
        items=items,
        position_limit=counts["stored"] + listed_count,
        counts=counts,
        sources=list_unique_sources(items),
        offline_mounts=scope.offline_mounts,
        skipped_files=listed.skipped_counts if listed else Counter[str](),
    )


def load_published_images(partitioner: Partitioner, manifest: Manifest) -> tuple[Table, Counter[str]]:
    """Return the published images with each row's `position`, and the counts that need no listing."""
    images = open_published_table(partitioner, manifest, "images")
    counted_columns = ["path", "source", "locator", "digest", "sharpness"]
    partition_counts = images[counted_columns].collect(_count_published_rows)
    starts = compute_offsets([entry["stored"] for entry in partition_counts]).tolist()
    counts = sum(partition_counts, Counter[str]())
    images = images[_PREVIOUS_COLUMNS]
    if counts["secrets"]:
        images = images.map(redact_stored_urls)
    return images.map(with_positions, images.distribute(starts[:-1])).persist(), counts


def drop_moved_duplicates(images: pd.DataFrame) -> pd.DataFrame:
    """Return `images` without the rows that moved to a locator that already has a row."""
    if not images["moved"].any():
        return images
    is_original = is_in(images["locator"], images["locator"][images["duplicate_of"].isna()])
    images = images.assign(duplicate_of=images["duplicate_of"].mask(is_original))
    unique_rows = images.sort_values("moved", kind="stable").drop_duplicates("locator")
    return unique_rows.sort_index().reset_index(drop=True)


def convert_to_items(images: pd.DataFrame) -> pd.DataFrame:
    """Return published `images` as items. A moved image whose path is stale gets its absolute path."""
    moved = images[images["moved"]]
    paths = moved["path"].str.replace(r"^(\.\.?/)+", "", regex=True)
    absolute_paths = to_absolute_paths(moved["locator"])
    is_stale = [
        not (absolute_path == path or absolute_path.endswith(f"/{path}"))
        for absolute_path, path in zip(absolute_paths.tolist(), paths.tolist(), strict=True)
    ]
    items = images[[*ITEM_COLUMNS, "position"]].assign(secret="", listed=False)
    if any(is_stale):
        items.loc[moved.index[is_stale], "path"] = absolute_paths[is_stale]
    return items


def _count_published_rows(images: pd.DataFrame) -> Counter[str]:
    unmeasured = images["digest"].notna() & images["sharpness"].isna()
    has_secrets = redact_stored_urls(images) is not images
    return Counter(stored=len(images), unmeasured=int(unmeasured.any()), secrets=int(has_secrets))


def _follow_moves(
    stored: Table, finder: MoveFinder, moves: dict[str, Move], listing: Table, has_store_moved: bool
) -> Table:
    """Return `stored` by locator, with current locators. `listing` may reveal more moves than `moves`."""
    previous = partition_by_locator(stored.map(_apply_moves, moves))
    if finder.is_needed:
        new_items = listing.map(_select_unlisted_before, previous[["locator"]]).persist()
        if new_items.row_count:
            if moves:
                # The finder needs the items that are new relative to the locators before any move.
                new_items = listing.map(_select_unlisted_before, partition_by_locator(stored[["locator"]]))
            all_moves = finder.find_moves(listing, new_items)
            if all_moves != moves:
                moves = all_moves
                previous = partition_by_locator(stored.map(_apply_moves, moves))
    if moves and not has_store_moved:
        # A source may have been moved only temporarily, so it is not followed until it is listed there.
        moved_rows = previous[["locator", "previous_source"]]
        listed_sources = pd.concat(moved_rows.collect(_find_listed_sources, listing[["locator"]]))
        previous = partition_by_locator(stored.map(_apply_moves, moves, listed_sources))
    return previous.map(drop_moved_duplicates).persist() if moves else previous


def _apply_moves(
    stored: pd.DataFrame, moves: dict[str, Move], sources: pd.Series[str] | None = None
) -> pd.DataFrame:
    """Return `stored` after `moves`, with a `moved` flag. If `sources` is given, only their images move."""
    if not moves:
        return stored.assign(moved=False)
    located = apply_moves(stored, moves)
    if sources is not None:
        is_unaffected = ~is_in(stored["source"], sources)
        located = located.assign(
            locator=located["locator"].mask(is_unaffected, stored["locator"]),
            source=located["source"].mask(is_unaffected, stored["source"]),
        )
    return located.assign(moved=located["locator"] != stored["locator"], previous_source=stored["source"])


def _select_unlisted_before(listing: pd.DataFrame, stored: pd.DataFrame) -> pd.DataFrame:
    return listing[~is_in(listing["locator"], stored["locator"])]


def _find_listed_sources(previous: pd.DataFrame, listing: pd.DataFrame) -> pd.Series[str]:
    return previous["previous_source"][is_in(previous["locator"], listing["locator"])].drop_duplicates()


def _compare_partition(
    previous: pd.DataFrame,
    listing: pd.DataFrame,
    scope: ListingScope,
    retries: RetryPolicy,
    stored_count: int,
) -> tuple[pd.DataFrame, Counter[str]]:
    """Return one partition's items and their counts. Listed items are positioned after the others."""
    removal_masks = find_removals(previous, listing, scope)
    # A source that was not listed keeps its images.
    unlisted_items = convert_to_items(previous[~(removal_masks.is_listed | removal_masks.is_removed)])
    listed_items = listing.assign(position=listing["position"] + stored_count, listed=True)
    items = pd.concat([unlisted_items, listed_items], ignore_index=True)
    previous_rows = items[["locator"]].merge(previous, how="left", on="locator")
    is_new = previous_rows["version"].isna()
    is_changed = ~is_new & (previous_rows["version"] != items["version"])
    needs_retry = previous_rows["retry"].eq(True) | (previous_rows["digest"].isna() & retries.refit)
    needs_retry |= previous_rows["reason"].str.startswith(OPT_OUT_REASON, na=False) & retries.ignore_opt_outs
    is_damaged = is_in(previous_rows["shard"], pd.Series(retries.damaged_blocks, dtype="str"))
    is_pending = is_new | is_changed | is_damaged | (needs_retry & items["listed"])
    masks = {
        "added": is_new,
        "changed": is_changed,
        "pending": is_pending,
        "moved": previous_rows["moved"].eq(True),
        "removed": removal_masks.is_removed,
        "present": removal_masks.was_present,
        "lost": removal_masks.is_lost,
    }
    counts = Counter({name: int(mask.sum()) for name, mask in masks.items()})
    items = items.assign(
        pending=is_pending, previous_path=previous_rows["path"], previous_source=previous_rows["source"]
    )
    return items, counts


def _count_renamed(items: pd.DataFrame) -> int:
    has_new_path = items["path"] != items["previous_path"]
    has_new_source = items["source"] != items["previous_source"]
    return int((has_new_path | has_new_source).sum())

"""Selecting the images that the arguments of `forget` name."""

import logging
import re
from dataclasses import dataclass

import pandas as pd
from xxhash import xxh3_128_hexdigest

from commonsight.base.tables import is_in
from commonsight.catalog.diff import drop_moved_duplicates
from commonsight.catalog.removals import find_mount_points, find_offline_mounts
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import read_table
from commonsight.corrections.absent_images import read_absent_images
from commonsight.errors import UsageError
from commonsight.sources import strip_credentials
from commonsight.sources.items import to_valid_unicode
from commonsight.sources.listing import with_positions
from commonsight.sources.matching import list_locations, match_image_rows
from commonsight.sources.stored_urls import redact_locator
from commonsight.storage.blocks import read_block
from commonsight.storage.manifest import Manifest
from commonsight.storage.schema import PATCH_COUNT_ARRAY, count_block_images
from commonsight.storage.store import Store

log = logging.getLogger(__name__)

PATTERN_CHARACTER = re.compile(r"[*?\[{]")
# Prefixes the hash of a forgotten name that looks like a pattern, so that a later `forget` never expands it.
LITERAL_MARKER = "literal:"


@dataclass(frozen=True)
class ForgetSelection:
    """The published images, those that remain, and what else the user's `names` select."""

    mounts: list[str]  # the next manifest's `mount_points`
    forgotten: list[str]  # the next manifest's `forgotten_hashes`
    previous_images: pd.DataFrame
    remaining_images: pd.DataFrame
    names: list[str]
    literal_names: set[str]  # the names that must not be expanded as globs or brace ranges
    absent_images: pd.DataFrame  # images that have no row any more, with a column `is_forgotten`


def select_forgotten_images(snapshot: Snapshot, names: list[str]) -> ForgetSelection:
    """Return what `names` select in `snapshot`. Raise UsageError for a name that the store never held."""
    store = snapshot.store
    manifest = snapshot.manifest
    stored = read_table(store, manifest, "images")
    located = snapshot.images
    located = located.assign(moved=located["locator"] != stored["locator"])
    previous = drop_moved_duplicates(with_positions(located, 0))
    absent = _list_absent_images(store, manifest, stored)
    literal_names = _find_literal_names(store, manifest, names, [previous, stored, absent])

    is_selected, unmatched_names = match_image_rows(previous, names, store.url, literal_names)
    if unmatched_names and previous["moved"].any():  # They may be named as they were before a move.
        is_matched, unmatched_names = match_image_rows(stored, unmatched_names, store.url, literal_names)
        is_selected |= is_in(previous["locator"], snapshot.images["locator"][is_matched])
    is_forgotten, unmatched_in_absent = match_image_rows(absent, names, store.url, literal_names)
    absent["is_forgotten"] = is_forgotten
    hashes = {name: hash_name(strip_credentials(name)) for name in names}
    for name in unmatched_names:
        matches_absent_image = name not in unmatched_in_absent
        # An interrupted command may be given again, so a name that was already forgotten is no error.
        if matches_absent_image or hashes[name] in manifest.forgotten_hashes:
            continue
        display_name = to_valid_unicode(strip_credentials(name))
        if is_selected.any() or not _has_orphaned_rows(snapshot):
            raise UsageError(
                f"{store.url} holds no image from {display_name}, so nothing was forgotten; "
                "name a source, a directory within one, or a path from results.csv"
            )
        log.warning(
            "No row is from %s. What was left of images that lost their rows is erased.", display_name
        )
    remaining = previous[~is_selected]
    sources = remaining["source"].drop_duplicates()
    offline_mounts = find_offline_mounts(manifest, stored=sources, listed=sources[:0])
    mounts = sorted({*offline_mounts, *find_mount_points(sources)})
    markers = {entry for entry in manifest.forgotten_hashes if entry.startswith(LITERAL_MARKER)}
    for name in literal_names:
        markers |= _create_literal_markers(name)
    forgotten = sorted({*hashes.values(), *markers})
    return ForgetSelection(mounts, forgotten, previous, remaining, names, literal_names, absent)


def _find_literal_names(
    store: Store, manifest: Manifest, names: list[str], tables: list[pd.DataFrame]
) -> set[str]:
    """Return the `names` that look like patterns, but are literal in `tables` or in an earlier forget."""
    patterns = [name for name in names if PATTERN_CHARACTER.search(name)]
    unmatched = [
        name for name in patterns if _create_literal_markers(name).isdisjoint(manifest.forgotten_hashes)
    ]
    for table in tables:
        # A glob that was given to `discover` is the `source` of its rows, and is not a literal path.
        unmatched = match_image_rows(table.assign(source=""), unmatched, store.url, patterns)[1]
    return set(patterns) - set(unmatched)


def _create_literal_markers(name: str) -> set[str]:
    """Return the entries of `Manifest.forgotten_hashes` that mark each spelling of `name` as literal."""
    spellings = [strip_credentials(name), *list_locations(name, is_literal=True)]
    return {LITERAL_MARKER + hash_name(spelling) for spelling in spellings}


def _has_orphaned_rows(snapshot: Snapshot) -> bool:
    """Return whether shards or exemplars hold images that have no row, and so no name to select them by."""
    store = snapshot.store
    digests = snapshot.images["digest"]
    row_counts = store.map_concurrently(
        lambda shard: count_block_images(read_block(store, shard, [PATCH_COUNT_ARRAY]).arrays),
        snapshot.shards,
    )
    if sum(row_counts) > digests.nunique():
        return True
    exemplars = pd.Series(snapshot.exemplars, dtype="str")
    return not is_in(exemplars, digests).all()


def _list_absent_images(store: Store, manifest: Manifest, images: pd.DataFrame) -> pd.DataFrame:
    """Return the inputs that shards or corrections still mention, but that have no row in `images`."""
    inputs_by_shard = store.map_concurrently(
        lambda shard: read_block(store, shard, []).metadata["inputs"], manifest.shards
    )
    entries = [entry for shard_inputs in inputs_by_shard for entry in shard_inputs]
    inputs = pd.DataFrame(entries, columns=["digest", "locator"], dtype="str")
    has_row = is_in(inputs["digest"], images["digest"]) & is_in(inputs["locator"], images["locator"])
    absent = inputs[~has_row]
    locators = absent["locator"].map(redact_locator).astype("str")
    absent = absent.assign(locator=locators, path=locators, source=locators)
    return pd.concat([read_absent_images(store), absent], ignore_index=True).assign(version="")


def hash_name(locator: str) -> str:
    """Return the hash under which a locator or a forgotten name is recorded."""
    return xxh3_128_hexdigest(locator.encode(errors="surrogateescape"))

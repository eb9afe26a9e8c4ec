"""The stage "Listing": compare the sources and the store's files with what the manifest records."""

from collections.abc import Callable
from dataclasses import replace

from commonsight.catalog.diff import RetryPolicy, compute_diff
from commonsight.catalog.garbage_collection import compute_fingerprints
from commonsight.catalog.removals import find_mount_points
from commonsight.catalog.tables import is_block_valid
from commonsight.catalog.views import RESULTS_FILE, get_pending_file_name, is_results_file_current
from commonsight.corrections.log import read_corrections
from commonsight.errors import CommonsightError
from commonsight.planning.context import RunContext
from commonsight.planning.plans import StoreStatus
from commonsight.planning.results import Inventory
from commonsight.settings import UpdateRequest
from commonsight.sources.listing import Listing
from commonsight.sources.listing_cache import ListingCache
from commonsight.storage.manifest import MANIFEST_FILE, PUBLISHED_VIEWS, Manifest
from commonsight.storage.store import Store

type ListSources = Callable[[ListingCache], Listing]


def take_inventory(
    context: RunContext,
    request: UpdateRequest,
    manifest: Manifest,
    list_sources: ListSources | None,
    suspect_blocks: set[str],
) -> Inventory:
    """Return what differs from `manifest`. With no `list_sources`, the stored images are taken as they are.

    A block is verified if its fingerprint has changed, if it is one of `suspect_blocks` (which failed to
    read), or if `request.refit` is set.
    """
    store = context.store
    partitioner = context.partitioner
    partitioner.set_row_count(sum(manifest.status_counts.values()))
    fingerprints = compute_fingerprints(partitioner)
    modified_keys = {
        key for key, fingerprint in manifest.fingerprints.items() if fingerprints.get(key) != fingerprint
    }
    # Naming a category or copying the store changes the file's fingerprint without making it stale.
    if RESULTS_FILE in modified_keys and is_results_file_current(store):
        modified_keys.remove(RESULTS_FILE)

    blocks_to_verify = manifest.collect_block_keys()
    if not request.refit:
        blocks_to_verify = blocks_to_verify & (modified_keys | suspect_blocks)
    check_results = partitioner.map_file_jobs(_is_damaged, sorted(blocks_to_verify), store)
    damaged_blocks = {key for key, is_damaged in check_results if is_damaged}
    _check_rebuildable(store, manifest, request, damaged_blocks)

    retries = RetryPolicy(sorted(damaged_blocks), request.refit, context.settings.runtime.web.ignore_opt_outs)
    differences = compute_diff(partitioner, list_sources, manifest, retries, request.prune)
    corrections = read_corrections(store)
    pending_view_names = {get_pending_file_name(name) for name in PUBLISHED_VIEWS}
    has_pending_views = bool(pending_view_names.intersection(store.list()))
    counts = differences.counts
    status = StoreStatus(
        stored_count=counts["stored"],
        added_count=counts["added"],
        changed_count=counts["changed"],
        removed_count=counts["removed"],
        moved_count=counts["moved"],
        renamed_count=counts["renamed"],
        pending_count=counts["pending"],
        has_unmeasured_rows=bool(counts["unmeasured"]),
        has_stored_secrets=bool(counts["secrets"]),
        has_stale_views=has_pending_views or bool(modified_keys & set(PUBLISHED_VIEWS)),
        damaged_blocks=frozenset(damaged_blocks),
        edit_log_hash=corrections.log_hash,
        constraints_hash=corrections.constraints_hash,
    )
    mounts = sorted({*differences.offline_mounts, *find_mount_points(differences.sources)})
    previous = _drop_damaged_blocks(manifest, damaged_blocks)
    return Inventory(
        previous, differences, status, corrections, mounts, manifest.forgotten_hashes, fingerprints
    )


def _is_damaged(key: str, store: Store) -> bool:
    return not is_block_valid(store, key)


def _check_rebuildable(
    store: Store, manifest: Manifest, request: UpdateRequest, damaged_blocks: set[str]
) -> None:
    """Raise CommonsightError if one of `damaged_blocks` cannot be rebuilt from the sources."""
    for key in damaged_blocks.intersection(manifest.tables.get("images", ())):
        raise CommonsightError(
            f"{store.url}/{key}, the list of images, is missing or damaged; "
            f"restore it from a copy that has the same {MANIFEST_FILE}, or use a new store"
        )
    if manifest.examples_key in damaged_blocks and request.examples is None:
        raise CommonsightError(
            f"{store.url}/{manifest.examples_key}, the examples, is damaged; give --examples again"
        )


def _drop_damaged_blocks(manifest: Manifest, damaged_blocks: set[str]) -> Manifest:
    """Return `manifest` without `damaged_blocks`, so that the stages compute them again."""

    def select_valid(keys_by_shard: dict[str, str]) -> dict[str, str]:
        return {shard: key for shard, key in keys_by_shard.items() if key not in damaged_blocks}

    predictions = {
        shard: "" if key in damaged_blocks else key
        for shard, key in manifest.shards.items()
        if shard not in damaged_blocks
    }
    tables = {
        name: [key for key in keys if key not in damaged_blocks] for name, keys in manifest.tables.items()
    }
    return replace(
        manifest,
        embeddings=manifest.embeddings and select_valid(manifest.embeddings),
        instances=select_valid(manifest.instances),
        shards=predictions,
        tables=tables,
    )

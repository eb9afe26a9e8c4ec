"""Fingerprinting a store's files, and deleting those that its manifest no longer names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh3_64_hexdigest

from commonsight.execution.partitions import Partitioner
from commonsight.storage.blocks import BLOCK_KINDS
from commonsight.storage.manifest import PUBLISHED_VIEWS, Manifest, read_manifest, write_manifest
from commonsight.storage.store import TEMPORARY_PREFIX, Store

# A run deletes nothing but blocks, table partitions, and files whose write was interrupted.
_DELETABLE_NAME = re.compile(
    rf"\w+/[0-9a-f]{{24}}(\.parquet)?|(.*/)?{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{32}}"
)
# Fingerprinting or deleting a block costs about as much as processing this many rows of a partition.
_ROWS_PER_BLOCK = 100


def compute_fingerprints(partitioner: Partitioner, cached: dict[str, str] | None = None) -> dict[str, str]:
    """Return, for each block, view and unfinished file, a string that changes when its files do.

    In a large store the workers fingerprint the blocks, except for those in `cached`.
    """
    if partitioner.partition_count == 1:
        return _fingerprint_files([*BLOCK_KINDS, *PUBLISHED_VIEWS], partitioner.store)
    fingerprints = dict(cached or {})
    all_names = [*_list_blocks(partitioner.store), *PUBLISHED_VIEWS]
    uncached_names = [name for name in all_names if name not in fingerprints]
    batches = _split_into_batches(partitioner, uncached_names)
    for _, batch_fingerprints in partitioner.map_file_jobs(_fingerprint_files, batches, partitioner.store):
        fingerprints |= batch_fingerprints
    return fingerprints


def publish_manifest(partitioner: Partitioner, manifest: Manifest, fingerprints: dict[str, str]) -> Manifest:
    """Write `manifest` with its `fingerprints`, delete what it does not name, and return it as written."""
    store = partitioner.store
    referenced_keys = sorted(manifest.collect_block_keys() | set(PUBLISHED_VIEWS))
    referenced = {key: fingerprints.get(key, "") for key in referenced_keys}
    published = replace(manifest, fingerprints=referenced, location=store.canonical_location)
    if published != read_manifest(store):
        write_manifest(store, published)
    stored_names = {*fingerprints, *store.list(), *_list_blocks(store)}
    unreferenced_names = stored_names - referenced.keys() - {partitioner.scratch_directory}
    deletable_names = sorted(name for name in unreferenced_names if name and _DELETABLE_NAME.fullmatch(name))
    batches = _split_into_batches(partitioner, deletable_names)
    list(partitioner.map_file_jobs(_delete_files, batches, store))
    return published


def _list_blocks(store: Store) -> list[str]:
    return [f"{kind}/{name}" for kind in BLOCK_KINDS for name in store.list(kind)]


def _split_into_batches(partitioner: Partitioner, names: list[str]) -> list[list[str]]:
    size = partitioner.partition_rows // _ROWS_PER_BLOCK + 1
    return [names[start : start + size] for start in range(0, len(names), size)]


def _fingerprint_files(names: Sequence[str], store: Store) -> dict[str, str]:
    files = defaultdict(list)
    for file_versions in store.map_concurrently(store.get_fingerprints, names):
        for name, version in file_versions.items():
            key = name if TEMPORARY_PREFIX in name else "/".join(name.split("/")[:2])
            files[key].append(f"{name} {version}")
    return {key: xxh3_64_hexdigest("\n".join(sorted(lines)).encode()) for key, lines in files.items()}


def _delete_files(names: Sequence[str], store: Store) -> None:
    store.map_concurrently(store.delete, names)

"""The stage "Describing": read and decode the inputs, and extract their features, a shard at a time."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import Array
from commonsight.base.tables import build_table, is_in
from commonsight.catalog.digest_sets import PartitionedDigestSet
from commonsight.catalog.inputs import CONTENT_COLUMNS, Inputs, build_inputs, select_stored_contents
from commonsight.errors import CommonsightError, UnreadableError
from commonsight.execution.fanout import Crashed
from commonsight.execution.partitions import (
    Deferred,
    InMemory,
    JobHandle,
    Partitioner,
    Scratch,
    Table,
    defer_values,
)
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory
from commonsight.settings import RuntimeSettings, Settings
from commonsight.sources import ITEM_COLUMNS, read_items
from commonsight.sources.unique import partition_by_locator
from commonsight.storage.blocks import compute_block_key, read_block_if_valid, write_block
from commonsight.storage.manifest import MANIFEST_FILE, Manifest
from commonsight.storage.records import to_arrays
from commonsight.storage.schema import INPUT_COLUMNS, pack_records
from commonsight.storage.store import Store
from commonsight.storage.weights import create_encoder
from commonsight.vision.decoding import decode_image
from commonsight.vision.features import Features
from commonsight.vision.previews import create_previews

Encode = Callable[[Iterable[Image.Image]], Iterator[Features]]
ReadResult = dict[str, Any]  # the values of INPUT_COLUMNS that reading one input determines

# Larger shards cost less an image, and smaller ones lose less in a crash and balance the load better.
SHARD_SIZES = (16, 256)
SHARDS_PER_THREAD = 4
_SHARDS_PER_RECOVERY_JOB = 32


def extract_items(
    items: pd.DataFrame, settings: Settings, stored_digests: Container[str] = (), encode: Encode | None = None
) -> tuple[list[ReadResult], dict[str, Array]]:
    """Return the result of reading each of `items`, and the arrays of a shard of their features.

    No content is encoded twice, or at all if it is in `stored_digests`. `encode` replaces the encoder.
    """
    results: list[ReadResult] = items[["locator", "version"]].to_dict("records")  # type: ignore[assignment]
    preview_records: list[dict[str, Any]] = []
    first_results: dict[str, ReadResult] = {}
    encoder = create_encoder(settings)

    def decode_images() -> Iterator[Image.Image]:
        for result, data in zip(results, read_items(items, settings.runtime.web), strict=True):
            try:
                if isinstance(data, UnreadableError):
                    raise data
                digest = xxh3_128_hexdigest(data)
                if digest in first_results or digest in stored_digests:
                    # A copy takes the values of the content's first input, but keeps its locator and version.
                    first_result = first_results.get(digest, {})
                    result.update(first_result | result, digest=digest)
                    continue
                decoded = decode_image(data, encoder.side)
            except UnreadableError as error:
                result.update(reason=str(error), retry=error.is_transient)
                continue
            thumbnail, signature, is_blank = create_previews(decoded.image)
            width, height = decoded.size
            first_results[digest] = result
            result.update(digest=digest, width=width, height=height, orientation=decoded.orientation)
            result.update(blank=is_blank, row=len(preview_records))
            preview_records.append({"thumbnail": np.frombuffer(thumbnail, np.uint8), "signature": signature})
            yield decoded.image

    features = list((encode or encoder.encode)(decode_images()))
    return results, to_arrays(features) | pack_records(preview_records)


def write_shard(
    store: Store, settings: Settings, results: list[ReadResult], arrays: dict[str, Array]
) -> list[ReadResult]:
    """Write a shard with its inputs' `results`, from which an interrupted run can resume. Return them."""
    metadata = {"encoder": _get_encoder_identity(settings), "inputs": results}
    key = compute_block_key("shards", metadata)
    if arrays:
        write_block(store, key, arrays, metadata)
    return _assign_shard(results, key)


def extract_shard(
    items: pd.DataFrame, store: Store, settings: Settings, stored_digests: Container[str]
) -> list[ReadResult]:
    """Encode and store those of `items` whose content is not in `stored_digests`. Return their results."""
    if not store.get_fingerprints(MANIFEST_FILE):
        raise CommonsightError(f"a worker cannot see {store.url}; use a store on S3 or on a shared disk")
    results, arrays = extract_items(items, settings, stored_digests)
    return write_shard(store, settings, results, arrays)


def split_into_shards(
    items: pd.DataFrame, settings: RuntimeSettings, thread_count: int
) -> list[pd.DataFrame]:
    """Divide `items` into shards. Files are sorted by size, so that exact copies share a shard.

    The members of an archive keep their order.
    """
    sizes = pd.to_numeric(items["version"].str.extract(r"^(\d+)-[^ :]*$")[0])
    items = items.loc[sizes.sort_values(ascending=False, kind="stable").index]
    if settings.shard_size == "auto":
        weights = _compute_shard_weights(len(items), thread_count)
    else:
        weights = [1.0] * math.ceil(len(items) / settings.shard_size)
    boundaries = np.rint(np.cumsum([0, *weights]) * len(items) / max(sum(weights), 1)).astype(int)
    return [items.iloc[start:end] for start, end in pairwise(boundaries) if end > start]


def _compute_shard_weights(image_count: int, thread_count: int) -> list[float]:
    """Return the shards' relative sizes. The last rounds halve, so that the workers finish together."""
    size = float(np.clip(image_count / (thread_count * SHARDS_PER_THREAD), *SHARD_SIZES))
    rounds = [1.0] * math.ceil(image_count / size / thread_count)
    while rounds and thread_count > 1 and rounds[-1] * size >= 2 * SHARD_SIZES[0]:
        rounds[-1:] = [rounds[-1] / 2] * 2
    return [weight for weight in rounds for _ in range(thread_count)]


def split_items(items: pd.DataFrame) -> list[pd.DataFrame]:
    """Return smaller shards of `items`, to isolate the one image that kills a worker."""
    if len(items) <= 1:
        return []
    step = math.ceil(len(items) / 16)
    return [items.iloc[start : start + step] for start in range(0, len(items), step)]


def report_crash(items: pd.DataFrame, crash: Crashed) -> list[ReadResult]:
    """Return the result of the one item in `items`, which killed its worker."""
    item = items.iloc[0]
    return [{"locator": item["locator"], "version": item["version"], "reason": crash.reason}]


def build_result_table(results: list[ReadResult]) -> pd.DataFrame:
    """Return `results` as a table with INPUT_COLUMNS."""
    defaults = {"retry": False, "blank": False}
    return build_table(INPUT_COLUMNS, pd.DataFrame([defaults | result for result in results]))


def extract_features(context: RunContext, inventory: Inventory) -> Inputs:
    """Return the inputs of this run, after extracting the features of every pending item."""
    partitioner = context.partitioner
    settings = context.settings
    differences = inventory.differences
    manifest = inventory.previous
    stored = select_stored_contents(differences, manifest)
    recovered = _recover_unpublished_results(partitioner, settings, manifest)
    recovered_contents = recovered.map(_select_written_contents).shuffle("digest")
    new_contents = [recovered_contents]
    if differences.counts["pending"]:
        intact_contents = stored[["digest", "intact"]].map(_select_intact)
        stored_digests = PartitionedDigestSet.from_tables(intact_contents, recovered_contents[["digest"]])
        pending = differences.items[[*ITEM_COLUMNS, "secret", "position", "pending"]].map(_select_pending)
        reusable = partition_by_locator(recovered).map(_select_reusable, pending, stored_digests).persist()
        unread = pending.map(_exclude_locators, reusable)
        unread = unread.sort_by_position("position", differences.position_limit)
        extracted = _extract_pending(partitioner, settings, unread, stored_digests)
        new_contents.append(extracted.map(_select_written_contents).shuffle("digest").map(_sort_by_shard))
        read_results = [reusable, partition_by_locator(extracted)]
    else:
        empty_partitions = [build_result_table([])] * differences.items.partition_count
        read_results = [differences.items.distribute(empty_partitions)]

    previous_columns = ["locator", "version", "digest", "reason", "retry", "shard", "added", "duplicate_of"]
    previous_images = differences.previous_images[previous_columns]
    items = differences.items[[*ITEM_COLUMNS, "secret", "position"]]
    items = items.map(_join_results, previous_images, manifest, *read_results)
    return build_inputs(differences, manifest.run + 1, items, stored, new_contents)


def _extract_pending(
    partitioner: Partitioner, settings: Settings, items: Table, stored_digests: PartitionedDigestSet
) -> Table:
    """Return the results of `items`. Only the last partition needs small shards to balance the load."""
    thread_counts = items.distribute([1] * (items.partition_count - 1) + [partitioner.executor.thread_count])
    handles = items.map(split_into_shards, settings.runtime, thread_counts).list_jobs()
    tables: list[Deferred[pd.DataFrame]] = [InMemory(build_result_table([]))]
    shared_arguments = partitioner.store, settings, stored_digests, partitioner.optional_scratch
    results = partitioner.executor.map_jobs(
        "Describing",
        _run_extraction_job,
        handles,
        *shared_arguments,
        split=_split_job,
        size=attrgetter("size"),
    )
    for handle, result in results:
        if isinstance(result, Crashed):
            crash_results = report_crash(handle.job.load(), result)
            tables.append(InMemory(build_result_table(crash_results)))
        else:
            tables.append(result)
    return partitioner.concatenate(tables)


def _run_extraction_job(
    handle: JobHandle,
    store: Store,
    settings: Settings,
    stored_digests: PartitionedDigestSet,
    scratch: Scratch | None,
) -> Deferred[pd.DataFrame]:
    results = extract_shard(handle.job.load(), store, settings, stored_digests)
    return defer_values(scratch, [build_result_table(results)])[0]


def _split_job(handle: JobHandle) -> list[JobHandle]:
    return [handle._replace(job=InMemory(items)) for items in split_items(handle.job.load())]


def _select_intact(stored: pd.DataFrame) -> pd.DataFrame:
    return stored[stored["intact"]]


def _select_pending(items: pd.DataFrame) -> pd.DataFrame:
    return items[items["pending"]]


def _select_written_contents(results: pd.DataFrame) -> pd.DataFrame:
    return results[CONTENT_COLUMNS].dropna(subset="shard")


def _sort_by_shard(contents: pd.DataFrame) -> pd.DataFrame:
    """Sort `contents`, so that of two shards with one content the same is chosen in every run."""
    return contents.sort_values("shard")


def _select_reusable(
    recovered: pd.DataFrame, pending: pd.DataFrame, stored_digests: PartitionedDigestSet
) -> pd.DataFrame:
    """Return the `recovered` results of `pending` items whose features are stored, or that are unreadable."""
    recovered = recovered[~recovered["retry"]].merge(pending[["locator", "version"]])
    referenced_digests = recovered["digest"][recovered["shard"].isna()].dropna()
    is_missing = [digest not in stored_digests for digest in referenced_digests]
    return recovered.drop(referenced_digests.index[is_missing])


def _exclude_locators(items: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    return items[~is_in(items["locator"], others["locator"])]


def _join_results(
    items: pd.DataFrame, previous: pd.DataFrame, manifest: Manifest, *tables: pd.DataFrame
) -> pd.DataFrame:
    """Return `items` with the result in `tables`, or else with that of the `previous` run."""
    columns = ["locator", "digest", "reason", "retry"]
    read_results = pd.concat(tables).drop_duplicates("locator")
    has_valid_shard = is_in(previous["shard"], pd.Series(list(manifest.shards), dtype="str"))
    intact = previous[has_valid_shard | previous["digest"].isna()]
    # After a transient read failure, an image keeps its previous results and is retried in the next run.
    retry_locators = read_results["locator"][read_results["retry"]]
    is_deferred = is_in(intact["locator"], retry_locators) & intact["digest"].notna()
    deferred = intact[is_deferred].assign(retry=True)
    results_by_precedence = pd.concat([table[columns] for table in (deferred, read_results, intact)])
    items = items.merge(results_by_precedence.drop_duplicates("locator"), on="locator")
    previous_rows = items[["locator"]].merge(previous, how="left")
    # A file that was only touched or copied has a new version but the same content.
    has_new_version = previous_rows["version"] != items["version"]
    has_new_digest = previous_rows["digest"].fillna("") != items["digest"].fillna("")
    has_new_content = has_new_version & has_new_digest
    was_stored = previous_rows["version"].notna()
    return items.assign(
        added=previous_rows["added"],
        changed=was_stored & has_new_content,
        kept=was_stored & previous_rows["duplicate_of"].isna(),
    )


def _recover_unpublished_results(partitioner: Partitioner, settings: Settings, manifest: Manifest) -> Table:
    """Return the results in complete shards that an interrupted run did not publish."""
    stored_keys = {f"shards/{name}" for name in partitioner.store.list("shards")}
    keys = sorted(stored_keys - set(manifest.fingerprints))
    jobs = [
        keys[start : start + _SHARDS_PER_RECOVERY_JOB]
        for start in range(0, len(keys), _SHARDS_PER_RECOVERY_JOB)
    ]
    job_results = partitioner.map_file_jobs(
        _read_shard_results, jobs, partitioner.store, settings, partitioner.optional_scratch
    )
    tables = [table for _, table in sorted(job_results, key=lambda pair: pair[0])]
    return partitioner.concatenate([InMemory(build_result_table([])), *tables])


def _read_shard_results(
    keys: list[str], store: Store, settings: Settings, scratch: Scratch | None
) -> Deferred[pd.DataFrame]:
    def read_results(key: str) -> list[ReadResult]:
        block = read_block_if_valid(store, key)
        if not block or block.metadata.get("encoder") != _get_encoder_identity(settings):
            return []
        return _assign_shard(block.metadata["inputs"], key)

    results_by_shard = store.map_concurrently(read_results, keys)
    results = [result for shard_results in results_by_shard for result in shard_results]
    return defer_values(scratch, [build_result_table(results)])[0]


def _assign_shard(results: list[ReadResult], shard: str) -> list[ReadResult]:
    return [result | {"shard": shard} if "row" in result else result for result in results]


def _get_encoder_identity(settings: Settings) -> list[str]:
    return list(create_encoder(settings).identity)

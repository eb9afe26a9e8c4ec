"""The stage "Publishing": write a run's tables, and the manifest that makes them the store's results."""

from collections import Counter
from dataclasses import dataclass, replace

import pandas as pd

from commonsight.base.csv_writer import encode_csv
from commonsight.base.tables import is_in
from commonsight.catalog import garbage_collection
from commonsight.catalog.assignment import assign_categories
from commonsight.catalog.inputs import Inputs
from commonsight.catalog.prediction_tables import (
    SUMMARY_ARRAYS,
    PredictionSummary,
    build_object_table,
    build_prediction_table,
)
from commonsight.catalog.ranks import (
    count_groups,
    count_statuses,
    list_categories,
    rank_within_categories,
    sum_group_counts,
)
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.subdivision import (
    assign_known_families,
    divide_categories,
    look_up_subcategories,
    number_new_families,
)
from commonsight.catalog.tables import write_partition
from commonsight.catalog.unique_images import UniqueImages
from commonsight.catalog.views import OBJECTS_FILE, RESULTS_FILE, build_results_table, write_view
from commonsight.clustering.numbering import update_former_categories
from commonsight.corrections.absent_images import ABSENT_IMAGE_COLUMNS, update_absent_images
from commonsight.corrections.log import read_corrections
from commonsight.corrections.replay import (
    UserLabels,
    correct_objects,
    get_labelled_digests,
    resolve_user_labels,
)
from commonsight.execution.partitions import Deferred, Scratch, Table, defer_values
from commonsight.planning.context import RunContext
from commonsight.planning.results import (
    Inventory,
    LearningResult,
    PublishedTables,
    ShardPredictions,
    build_manifest,
)
from commonsight.storage.blocks import read_block
from commonsight.storage.manifest import Manifest, read_tree
from commonsight.storage.names import read_all_names
from commonsight.storage.schema import INPUT_COLUMNS, MEASURE_COLUMNS, RELATION_COLUMNS
from commonsight.storage.store import Store
from commonsight.tasks.deduplicate.measure import compute_flags

_HISTORY_COLUMNS = [
    "known",
    "intact",
    "previous_category",
    "previous_head",
    "previous_family",
    "former",
    "recategorised",
]
_INPUT_COLUMNS = [*INPUT_COLUMNS, "position", "changed", "kept", *_HISTORY_COLUMNS]
_CONTENT_COLUMNS = ["digest", "shard", "row", "blank", "width", "height", *MEASURE_COLUMNS, *RELATION_COLUMNS]


@dataclass(frozen=True)
class _Categories:
    """The `CategoryIndex` of a run that has no manifest yet."""

    classes: dict[str, int]
    categories: list[dict[str, int]]


def publish_results(
    context: RunContext,
    inventory: Inventory,
    inputs: Inputs,
    unique_images: UniqueImages,
    learning: LearningResult,
    predictions: ShardPredictions,
) -> Manifest:
    """Write the tables and then the manifest, delete what it no longer names, and return it."""
    _record_absent_images(context.store, inventory.differences.previous_images, unique_images)
    tables = _write_tables(context, inventory, inputs, unique_images, learning, predictions)
    manifest = build_manifest(context.settings, inventory, learning, predictions, tables)
    # A table may have been rewritten under its old key, but a valid block has not, so its fingerprint holds.
    valid_blocks = {key for key in inventory.previous.collect_block_keys() if not key.startswith("tables/")}
    unchanged_fingerprints = {
        key: fingerprint for key, fingerprint in inventory.fingerprints.items() if key in valid_blocks
    }
    current_fingerprints = garbage_collection.compute_fingerprints(
        context.partitioner, unchanged_fingerprints
    )
    fingerprints = inventory.fingerprints | current_fingerprints
    return garbage_collection.publish_manifest(context.partitioner, manifest, fingerprints)


def confirm_published(context: RunContext, inventory: Inventory) -> Manifest:
    """Record the current location of an up-to-date store, and delete what an interrupted run left in it."""
    manifest = replace(inventory.previous, mount_points=inventory.mounts)
    return garbage_collection.publish_manifest(context.partitioner, manifest, inventory.fingerprints)


def _record_absent_images(store: Store, previous_images: Table, unique_images: UniqueImages) -> None:
    """Record the paths of corrected images that lose their rows, so that `forget` can find their edits."""
    # The log is read again, because `forget` has erased entries since the inventory was taken.
    corrections = read_corrections(store)
    if not corrections.edits:
        return
    edited_digests = corrections.collect_digests()
    present = unique_images.select_rows(pd.Series(list(edited_digests), dtype="str"), ["digest"])
    absent_digests = edited_digests - set(present["digest"])
    rows = previous_images[ABSENT_IMAGE_COLUMNS].collect(_select_digests, absent_digests)
    update_absent_images(store, pd.concat(rows), absent_digests)


def _select_digests(images: pd.DataFrame, digests: set[str]) -> pd.DataFrame:
    return images[images["digest"].isin(digests)]


def _write_tables(
    context: RunContext,
    inventory: Inventory,
    inputs: Inputs,
    unique_images: UniqueImages,
    learning: LearningResult,
    predictions: ShardPredictions,
) -> PublishedTables:
    """Write the catalog's partitions on the workers. Their lines of CSV pass through this process."""
    store = context.store
    model = learning.model
    corrections = inventory.corrections
    run = inventory.previous.run + 1
    labelled_digests = get_labelled_digests(corrections)
    labelled_images = unique_images.select_rows(labelled_digests, ["digest", "original"])
    learned_hash = model.constraints_hash if model.tree else None
    labels = resolve_user_labels(labelled_images, corrections, model.classes, learned_hash)

    contents = unique_images.table[_CONTENT_COLUMNS]
    images = inputs.table[_INPUT_COLUMNS].map(
        _join_predictions, contents, unique_images.flag_reference, store, predictions.predictions
    )
    images = images.shuffle(_get_family_key).map(assign_categories, context.pipeline.calibrated_boxes, labels)
    images = images.map(assign_known_families)
    images = images.sort_by_position("position", inventory.differences.position_limit)
    images, partition_counts = images.map(_update_history, labelled_digests, run).persist_with_metadata()
    group_counts = sum_group_counts(group_counts for group_counts, _ in partition_counts)
    change_counts = sum((change_counts for _, change_counts in partition_counts), Counter[str]())
    categories = list_categories(group_counts, inventory.previous.categories, run)

    max_families = inventory.differences.previous_images[["family"]].collect(_find_max_family)
    next_family = max(max_families) + 1
    subcategory_table = divide_categories(group_counts, read_tree(store, model.tree))
    numbered_images = images.map(
        _assign_numbers,
        rank_within_categories(images, group_counts),
        number_new_families(images, next_family),
        subcategory_table,
    )
    names = read_all_names(store, _Categories(model.classes, categories))
    is_first = images.distribute([index == 0 for index in range(images.partition_count)])
    written = numbered_images.collect(_write_partition, is_first, names, labels, store, images.scratch)
    write_view(store, OBJECTS_FILE, lambda: (partition.objects_csv.load() for partition in written))
    write_view(store, RESULTS_FILE, lambda: (partition.results_csv.load() for partition in written))
    return PublishedTables(
        keys={
            "images": [partition.images_key for partition in written],
            "objects": [partition.objects_key for partition in written],
            "sketches": unique_images.sketch_keys,
        },
        status_counts=count_statuses(group_counts),
        categories=categories,
        changed_count=change_counts["changed"],
        extracted_count=change_counts["extracted"],
        retry_count=change_counts["retry"],
        recategorised_count=change_counts["recategorised"],
    )


def _join_predictions(
    inputs: pd.DataFrame,
    contents: pd.DataFrame,
    flag_reference: pd.DataFrame,
    store: Store,
    prediction_keys: dict[str, str],
) -> pd.DataFrame:
    """Return `inputs` with the measures, relations, flags and prediction of each one's content."""

    def read_summary(selection: ShardSelection) -> PredictionSummary:
        block = read_block(store, prediction_keys[selection.shard], SUMMARY_ARRAYS)
        return PredictionSummary.from_arrays(block.arrays, selection.rows)

    selections = group_by_shard(contents)
    summaries = store.map_concurrently(read_summary, selections)
    digests = [digest for selection in selections for digest in selection.digests]
    predictions = build_prediction_table(digests, summaries)
    flags = compute_flags(contents, flag_reference)
    contents = contents[["digest", *MEASURE_COLUMNS, *RELATION_COLUMNS]].assign(flags=flags)
    contents = contents.astype(RELATION_COLUMNS).merge(predictions, on="digest")
    inputs = inputs.assign(is_first_copy=inputs["digest"].notna() & ~inputs["digest"].duplicated())
    return inputs.merge(contents, on="digest", how="left")


def _get_family_key(inputs: pd.DataFrame) -> pd.Series[str]:
    """Return a key that the members of a family share, with all their copies."""
    return inputs["head"].fillna(inputs["original"]).fillna(inputs["digest"])


def _update_history(
    images: pd.DataFrame, labelled_digests: pd.Series[str], run: int
) -> tuple[pd.DataFrame, tuple[pd.DataFrame, Counter[str]]]:
    """Return `images` with their category history, and their group counts and change counts.

    `recategorised` is the last run that changed an image's category, other than by a label of its own.
    """
    previous_category = images["previous_category"]
    category = images["category"]
    is_recategorised = (
        images["known"]
        & (previous_category.fillna(-1) != category.fillna(-1))
        & (images["status"] != "duplicate")
        & ~is_in(images["digest"], labelled_digests)
    )
    images = images.assign(
        former=update_former_categories(images["former"], previous_category, category),
        recategorised=images["recategorised"].mask(is_recategorised, run),
    )
    change_counts = Counter(
        changed=int(images["changed"].sum()),
        extracted=int((images["is_first_copy"] & ~images["intact"]).sum()),
        retry=int(images["retry"].sum()),
        recategorised=int(is_recategorised.sum()),
    )
    return images, (count_groups(images), change_counts)


def _find_max_family(images: pd.DataFrame) -> int:
    return int(images["family"].to_numpy(int, na_value=-1).max(initial=-1))


def _assign_numbers(
    images: pd.DataFrame, ranks: pd.Series[int], family_numbers: pd.DataFrame, subcategory_table: pd.DataFrame
) -> pd.DataFrame:
    """Return `images` with the columns that depend on other partitions: rank, family and subcategory."""
    new_numbers = images[["new_family"]].merge(family_numbers, how="left")["number"]
    return images.assign(
        rank=ranks,
        family=images["family"].fillna(new_numbers),
        subcategory=look_up_subcategories(images, subcategory_table),
    )


@dataclass(frozen=True)
class _WrittenPartition:
    images_key: str
    objects_key: str
    results_csv: Deferred[bytes]
    objects_csv: Deferred[bytes]


def _write_partition(
    images: pd.DataFrame,
    has_header: bool,
    names: dict[int, str],
    labels: UserLabels,
    store: Store,
    scratch: Scratch | None,
) -> _WrittenPartition:
    """Write one partition of the images and one of their objects, and format both as CSV."""
    predicted_objects = build_object_table(images.assign(category=images["predicted"]))
    images, objects = correct_objects(images, predicted_objects, labels)
    results_csv = encode_csv(build_results_table(images, names), has_header)
    objects_csv = encode_csv(objects, has_header)
    csv_chunks = defer_values(scratch, [results_csv, objects_csv])
    return _WrittenPartition(write_partition(store, images), write_partition(store, objects), *csv_chunks)

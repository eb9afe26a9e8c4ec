"""The stage "Refining": separate instances and draw their masks with SAM, in one block for each shard.

Instances depend only on the image, so they survive a refit and are never computed twice.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

import pandas as pd

from commonsight.base.formatting import format_count
from commonsight.catalog.lookup import read_source_images
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.unique_images import SOURCE_COLUMNS, UniqueImages
from commonsight.pipelines.grid import GridPipeline
from commonsight.pipelines.observations import Prediction
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory, LearningResult, ShardPredictions
from commonsight.settings import Settings, UpdateRequest
from commonsight.storage.blocks import compute_block_key, read_block, read_block_if_valid, write_block
from commonsight.storage.instances import Instances, pack_instances, unpack_instances
from commonsight.storage.records import read_records, to_arrays
from commonsight.storage.schema import PATCH_COUNT_ARRAY, count_block_images
from commonsight.storage.store import Store
from commonsight.storage.weights import create_segmenter
from commonsight.tasks.predict import Predictor
from commonsight.vision.features import Features
from commonsight.vision.localise import instances
from commonsight.vision.localise.proposals import propose_regions

log = logging.getLogger(__name__)

BATCH_SIZE = 8  # images that are segmented at once. The masks of each take 4 MB


@dataclass(frozen=True)
class _RefinementJob:
    """The images of one shard. One with an `old_block` may already have instances there, at `old_row`."""

    selection: ShardSelection
    images: pd.DataFrame  # indexed by `row`
    predictions_key: str
    categories: list[int] | None  # to find instances in: all if empty, and none if None

    def __len__(self) -> int:
        return len(self.selection)


def refine_shards(
    context: RunContext,
    request: UpdateRequest,
    inventory: Inventory,
    unique_images: UniqueImages,
    learning: LearningResult,
    prediction_keys: dict[str, str],
) -> ShardPredictions:
    """Return the keys of each shard's instances, and of its predictions once they include those.

    `forget` finds no new instances: the stored ones only follow their images to new shards.
    """
    store = context.store
    settings = context.settings
    previous = inventory.previous
    stored_keys = previous.instances
    predictions = dict(prediction_keys)
    refined_categories = _merge_categories(previous.refined_categories, request)
    if refined_categories is None and not stored_keys:
        return ShardPredictions(predictions, {}, None)
    predictor = None if request.forget else Predictor.from_run(context, learning)
    categories = refined_categories if predictor and predictor.model else None
    keys = {}
    if request.refine is None:
        # A shard needs no job if it has instances and its predictions have not changed.
        keys = {
            shard: stored_keys[shard]
            for shard in unique_images.shards
            if shard in stored_keys and predictions[shard] == previous.shards.get(shard)
        }
    pending_keys = {shard: predictions[shard] for shard in unique_images.shards if shard not in keys}
    unread_count = 0
    if pending_keys:
        if categories is not None:
            # Download once here, where the user can see it, for all local workers.
            create_segmenter(settings.runtime).load_checkpoint()
        columns = [*SOURCE_COLUMNS, "blank", "previous_shard", "previous_row", "previous_category"]
        jobs = unique_images.table[columns].map(_create_jobs, pending_keys, stored_keys, categories)
        results = jobs.run_jobs("Refining", _refine_shard, store, settings, predictor)
        for shard, instances_key, predictions_key, shard_unread_count in results:
            keys[shard] = instances_key
            predictions[shard] = predictions_key
            unread_count += shard_unread_count
    if unread_count:
        log.warning(
            "%s could not be read from the sources, and so not refined. Run `refine` again to retry.",
            format_count(unread_count, "image"),
        )
    return ShardPredictions(predictions, dict(sorted(keys.items())), refined_categories)


def _create_jobs(
    images: pd.DataFrame,
    predictions: dict[str, str],
    stored_keys: dict[str, str],
    categories: list[int] | None,
) -> list[_RefinementJob]:
    images = images[images["shard"].isin(predictions)]
    old_blocks = images["previous_shard"].map(stored_keys)
    images = images.assign(old_block=old_blocks, old_row=images["previous_row"])
    jobs = []
    for selection in group_by_shard(images):
        shard_images = images.iloc[selection.table_indices].set_index("row", drop=False)
        jobs.append(_RefinementJob(selection, shard_images, predictions[selection.shard], categories))
    return jobs


def _merge_categories(previous: list[int] | None, request: UpdateRequest) -> list[int] | None:
    """Return the categories to refine from now on: `previous` and `request.refine`. Empty means all."""
    if request.stop_refining:
        return None
    if request.refine is None:
        return previous
    if previous == [] or request.refine == []:
        return []
    return sorted({*(previous or ()), *request.refine})


def _refine_shard(
    job: _RefinementJob, store: Store, settings: Settings, predictor: Predictor | None
) -> tuple[str, str, str, int]:
    """Return the shard, the keys of its instances and predictions, and the number of unreadable images."""
    shard = job.selection.shard
    images = job.images
    row_instances = _read_stored_instances(store, images)
    predictions = read_records(store, job.predictions_key, Prediction)
    requested_rows = [
        row
        for row in job.selection.rows
        if not row_instances.get(row) and _is_requested(job, row, predictions[row])
    ]
    stored_rows = sorted(row for row in row_instances if row_instances[row])
    key = compute_block_key("instances", shard, stored_rows, requested_rows)
    block = read_block_if_valid(store, key)
    rows = range(count_block_images(read_block(store, shard, [PATCH_COUNT_ARRAY]).arrays))
    features = read_records(store, shard, Features) if predictor else []
    if block and not block.metadata["unread"]:
        row_instances = {row: unpack_instances(block.arrays, row) for row in rows}
        unread_count = 0
    else:
        new_instances = {}
        if predictor:
            requested_images = images.loc[requested_rows]
            new_instances = dict(
                _segment_images(requested_images, features, predictions, settings, predictor)
            )
        row_instances = row_instances | new_instances
        unread_count = len(requested_rows) - len(new_instances)
        if unread_count:
            # An incomplete block gets its own key, so that the next run reads the missing images again.
            key = compute_block_key("instances", key, sorted(new_instances))
        arrays = pack_instances([row_instances.get(row) for row in rows], instances.SEGMENTER_SIDE // 4)
        write_block(store, key, arrays, {"unread": unread_count})

    refined = {row: entry for row, entry in row_instances.items() if entry and row in images.index}
    if not (predictor and predictor.model and refined):
        return shard, key, job.predictions_key, unread_count
    refined_rows = list(refined)
    reclassified = predictor.reclassify(
        [features[row] for row in refined_rows],
        images["digest"][refined_rows].tolist(),
        predictor.space.read_shard_vectors(store, job.selection)[refined_rows],
        [predictions[row].with_objects(refined[row].objects) for row in refined_rows],
    )
    for row, prediction in zip(refined_rows, reclassified, strict=True):
        predictions[row] = prediction.with_classification_from(predictions[row])
    predictions_key = compute_block_key("findings", job.predictions_key, key)
    write_block(store, predictions_key, to_arrays(predictions))
    return shard, key, predictions_key, unread_count


def _read_stored_instances(store: Store, images: pd.DataFrame) -> dict[int, Instances | None]:
    """Return the instances of those `images` that have an `old_block`, by their current `row`."""
    row_instances = {}
    for old_key, moved_images in images.groupby("old_block"):
        arrays = read_block(store, str(old_key)).arrays
        for row, old_row in zip(moved_images["row"].tolist(), moved_images["old_row"], strict=True):
            row_instances[row] = unpack_instances(arrays, old_row)
    return row_instances


def _is_requested(job: _RefinementJob, row: int, prediction: Prediction) -> bool:
    """Return whether the image's published category, or its newly predicted one, is to be refined."""
    if job.categories is None or job.images["blank"][row]:
        return False
    if not job.categories:
        return True
    predicted_category = prediction.classification[0]
    published_category = job.images["previous_category"][row]
    return bool({predicted_category, published_category} & set(job.categories))


def _segment_images(
    images: pd.DataFrame,
    features: list[Features],
    predictions: list[Prediction],
    settings: Settings,
    predictor: Predictor,
) -> Iterator[tuple[int, Instances | None]]:
    """Yield the row and the instances of each of `images` that can be read."""
    pipeline = predictor.pipeline
    segmenter = create_segmenter(settings.runtime)
    assert isinstance(pipeline, GridPipeline)
    source_images = read_source_images(images, segmenter.side, settings.runtime.web)
    rows_and_images = zip(images["row"].tolist(), source_images, strict=True)
    readable = ((row, image) for row, image in rows_and_images if image)
    for pairs in batched(readable, BATCH_SIZE, strict=False):
        batch = dict(pairs)
        graphs = [
            pipeline.build_patch_graph(features[row], predictions[row].posterior, predictions[row])
            for row in batch
        ]
        prompts = []
        for graph in graphs:
            regions = propose_regions(graph, pipeline.boxes.proposals)
            prompts.append(instances.create_prompts(graph, regions, pipeline.boxes.voting))
        batch_segments = segmenter.segment(list(batch.values()), prompts)
        for row, graph, segments in zip(batch, graphs, batch_segments, strict=True):
            selected = instances.choose_instances(graph, *segments)
            yield row, selected and Instances(*selected)

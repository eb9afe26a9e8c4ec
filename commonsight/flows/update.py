"""`update_store`: the one sequence of stages behind discover, correct, refine, indexing and forget."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

lazy from distributed import Client

from commonsight.arguments import Options, RunOptions
from commonsight.catalog.snapshot import Snapshot
from commonsight.corrections.log import read_corrections
from commonsight.datasets.class_names import read_classes
from commonsight.execution.executor import LazyExecutor, open_executor
from commonsight.execution.partitions import Partitioner, partitioned
from commonsight.flows.learn import learn_model
from commonsight.orchestration.recording import flow, record_results, stage
from commonsight.pipelines import create_pipeline
from commonsight.planning.context import RunContext
from commonsight.planning.plans import plan_ingest, plan_learning
from commonsight.planning.results import Baseline, Inventory
from commonsight.report import write_report
from commonsight.settings import RuntimeSettings, Settings, UpdateRequest, parse_options
from commonsight.sources.lister import ListingContext
from commonsight.sources.listing import Listing
from commonsight.sources.listing_cache import ListingCache
from commonsight.storage.blocks import DamagedError
from commonsight.storage.lock import lock_store
from commonsight.storage.manifest import (
    Changes,
    Manifest,
    check_no_reserved_names,
    read_manifest,
    read_or_create_manifest,
)
from commonsight.storage.store import Store
from commonsight.storage.weights import check_encoder
from commonsight.tasks.compact import compact_shards
from commonsight.tasks.constrain import update_constraints
from commonsight.tasks.deduplicate import find_duplicates
from commonsight.tasks.embed import embed_shards
from commonsight.tasks.examples import read_examples
from commonsight.tasks.extract import extract_features
from commonsight.tasks.forget import erase_blocks, erase_files, select_forgotten
from commonsight.tasks.inventory import ListSources, take_inventory
from commonsight.tasks.predict import predict_shards
from commonsight.tasks.publish import confirm_published, publish_results
from commonsight.tasks.refine import refine_shards
from commonsight.tasks.suggest import suggest_names

log = logging.getLogger(__name__)


def run_stages(
    context: RunContext, request: UpdateRequest, inventory: Inventory, check_lock: Callable[[], None]
) -> Manifest:
    """Ingest, learn, predict and publish. Return the new manifest."""
    inputs = stage("Describing", extract_features)(context, inventory)
    if selection := inventory.forget_selection:
        inputs, baseline = stage("Forgetting", erase_blocks)(context, inventory.previous, selection, inputs)
    else:
        inputs = stage("Compacting", compact_shards)(context, inventory, inputs)
        baseline = Baseline.from_manifest(inventory.previous)
    unique_images = stage("Comparing", find_duplicates)(context, inventory, inputs)
    embeddings = stage("Embedding", embed_shards)(context, request, inventory, unique_images)

    model = stage("Reading examples", update_constraints)(context, request, inventory, baseline.model, inputs)
    image_count = unique_images.count_learnable()
    plan = plan_learning(
        inventory.previous, inventory.status, request, context.settings.model, context.pipeline, image_count
    )
    learning, sample = learn_model(context, plan, inventory, unique_images, model, embeddings)

    prediction_keys = stage("Localising", predict_shards)(context, baseline, unique_images, learning, sample)
    predictions = stage("Refining", refine_shards)(
        context, request, inventory, unique_images, learning, prediction_keys
    )

    check_lock()
    if selection:  # A later run would not clean these files, so they are erased before the manifest.
        stage("Erasing files", erase_files)(context.store, selection, inputs)
    return stage("Publishing", publish_results)(
        context, inventory, inputs, unique_images, learning, predictions
    )


@flow
def update_flow(store: str, options: Options | RunOptions, client: Client | None = None) -> Changes:
    """Apply `options` and the recorded corrections to `store` without listing any source."""
    return update_store(Store(store), *parse_options(options), client)


def update_store(
    store: Store, request: UpdateRequest, runtime: RuntimeSettings, client: Client | None
) -> Changes:
    """Lock `store`, bring its results and its report up to date with `request`, and return what changed."""
    request = _read_request_files(request)
    check_no_reserved_names(store)
    if not request.sources:
        Snapshot.open(store.url)  # Raises if there are no results to update.
    list_sources = _prepare_listing(store, request, runtime, client)
    with lock_store(store) as check_lock:
        manifest = read_or_create_manifest(store)
        if request.forget:
            model_settings = request.require_stored_settings(manifest.settings, "forget")
        else:
            model_settings = request.resolve_model_settings(manifest.settings)
        settings = Settings(model_settings, runtime)
        check_encoder(settings, manifest.encoder)
        # Decoding a new image may crash its process, so only `forget`, which adds none, may run inline.
        open_delegate = partial(open_executor, runtime, client, allow_inline=bool(request.forget))
        executor = LazyExecutor(open_delegate, default_image_count=partitioned.PARTITION_ROWS)
        with Partitioner(store, executor) as partitioner, executor:
            context = RunContext(store, settings, create_pipeline(settings.model), executor, partitioner)
            return _run_with_repair(context, request, manifest, list_sources, executor.start, check_lock)


def _read_request_files(request: UpdateRequest) -> UpdateRequest:
    """Return `request` with `classes` as a list of names. An invalid file raises before any long work."""
    if request.examples:
        read_examples(request.examples)
    overrides = request.model_overrides
    if "classes" not in overrides:
        return request
    return replace(request, model_overrides={**overrides, "classes": read_classes(overrides["classes"])})


def _prepare_listing(
    store: Store, request: UpdateRequest, runtime: RuntimeSettings, client: Client | None
) -> ListSources | None:
    """Return a function that lists `request.sources`, or None if there are none."""
    if not request.sources:
        return None
    has_cluster = bool(client or runtime.scheduler)

    def list_sources(cache: ListingCache) -> Listing:
        return Listing(
            request.sources,
            partitioned.PARTITION_ROWS,
            ListingContext(store.url, runtime.web, cache, has_cluster),
        )

    if read_manifest(store):
        return list_sources
    # List before a new store is created, so that a mistyped source leaves nothing behind.
    first_listing = list_sources(ListingCache())
    return lambda _: first_listing


def _run_with_repair(
    context: RunContext,
    request: UpdateRequest,
    manifest: Manifest,
    list_sources: ListSources | None,
    start_executor: Callable[[int], object],
    check_lock: Callable[[], None],
) -> Changes:
    """Update the results and the report. Repeat if a block proves damaged or an edit arrives meanwhile."""
    store, model_settings = context.store, context.settings.model
    changes = Changes()
    damaged_blocks: set[str] = set()
    first_inventory = None
    has_new_edits = False
    while True:
        if request.forget:
            inventory = stage("Listing", select_forgotten)(context, request, manifest)
        else:
            inventory = stage("Listing", take_inventory)(
                context, request, manifest, list_sources, damaged_blocks
            )
        first_inventory = first_inventory or inventory
        plan = plan_ingest(inventory.previous, inventory.status, request, model_settings, context.pipeline)
        try:
            if plan.is_up_to_date:
                check_lock()
                manifest = confirm_published(context, inventory)
            else:
                start_executor(plan.image_count)
                manifest = run_stages(context, request, inventory, check_lock)
                changes = changes if has_new_edits else manifest.changes
                # These parts of the request are done, and a repetition must not do them again.
                request = replace(request, refit=False, examples=None, refine=None, stop_refining=False)
                if model_settings.fuse and not request.forget:
                    stage("Naming", suggest_names)(
                        context.executor, Snapshot(store, manifest), context.settings, overwrite=False
                    )
            snapshot = Snapshot(store, manifest)
            stage("Reporting", write_report)(context.partitioner, snapshot)
        except DamagedError as error:
            if request.forget or error.key in damaged_blocks:  # `forget` reads no source to rebuild from.
                raise
            log.warning("%s is damaged, and is being rebuilt.", error.key)
            damaged_blocks.add(error.key)
            continue
        if request.forget:
            return changes
        has_new_edits = read_corrections(store).log_hash != manifest.corrections_hash
        if not has_new_edits:
            changes = replace(changes, passed_over=dict(+inventory.differences.skipped_files))
            record_results(first_inventory.differences.previous_images, snapshot, changes.format_summary())
            return changes

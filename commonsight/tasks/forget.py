"""The stages of `forget`: erase everything in a store that belongs to no remaining image.

The erasure is told only what to keep, so it also removes what earlier runs left of deleted images.
"""

import io
import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.csv_writer import encode_csv
from commonsight.base.tables import is_in
from commonsight.catalog.diff import CatalogDiff, convert_to_items
from commonsight.catalog.digest_sets import DigestSet
from commonsight.catalog.edited_files import EDITED_COPY, OTHER_IMAGE_IN_DETAIL, erase_paths
from commonsight.catalog.forget_selection import ForgetSelection, hash_name, select_forgotten_images
from commonsight.catalog.inputs import Inputs
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.vector_space import VectorSpace
from commonsight.catalog.views import (
    RANKING_FILE,
    VIEW_FILES,
    get_pending_file_name,
    preserve_view_edits,
    write_view,
)
from commonsight.clustering.category_model import CategoryModel
from commonsight.corrections.absent_images import update_absent_images
from commonsight.corrections.log import read_corrections, remove_corrections
from commonsight.datasets.fiftyone_dataset import FIFTYONE_DIRECTORY
from commonsight.datasets.output.staging import STAGING_PREFIX
from commonsight.pipelines.base import Pipeline
from commonsight.pipelines.observations import Prediction
from commonsight.planning.context import RunContext
from commonsight.planning.plans import StoreStatus
from commonsight.planning.results import Baseline, Inventory, ModelState
from commonsight.settings import UpdateRequest
from commonsight.sources import EXPORT_MANIFEST_NAME
from commonsight.sources.export_manifest import ExportManifest
from commonsight.sources.items import get_file_kind
from commonsight.sources.matching import list_locations, match_image_rows
from commonsight.sources.unique import partition_by_locator, with_unique_paths
from commonsight.storage.blocks import compute_block_key, read_block, write_block
from commonsight.storage.manifest import Manifest, ModelKeys
from commonsight.storage.models import (
    read_bank,
    read_categories,
    read_topics,
    write_bank,
    write_categories,
    write_topics,
)
from commonsight.storage.records import read_records, to_arrays
from commonsight.storage.schema import ISSUE_COLUMNS, ISSUES_FILE, decode_unit_vectors
from commonsight.storage.store import TEMPORARY_PREFIX, Store
from commonsight.tasks.compact import relocate_inputs, rewrite_shard
from commonsight.tasks.examples import remove_examples
from commonsight.vision.matching.exemplars import Exemplar

log = logging.getLogger(__name__)

# A category that loses all its exemplars gets this many of its best images as new ones.
REPLACEMENT_EXEMPLARS = 4
# A group's centre with this cosine to an image's vector is that vector: the group had no other image.
IDENTICAL_COSINE = 0.999


@dataclass(frozen=True)
class _ErasureJob:
    """The remaining `rows` of a shard, which may be none, and the key of the shard's predictions."""

    rows: ShardSelection
    predictions: str

    def __len__(self) -> int:
        return len(self.rows) + 1


@dataclass(frozen=True)
class _ErasureResult:
    """A shard's keys after erasure, and the model's groups whose centre is an erased image's vector."""

    shard: str
    predictions: str
    groups: list[int]


def select_forgotten(context: RunContext, request: UpdateRequest, manifest: Manifest) -> Inventory:
    """Return an inventory in which the images that `request.forget` names count as removed."""
    partitioner = context.partitioner
    selection = select_forgotten_images(Snapshot(context.store, manifest), request.forget)
    partitioner.set_row_count(len(selection.previous_images))
    items = convert_to_items(selection.remaining_images)
    differences = CatalogDiff(
        previous_images=partition_by_locator(partitioner.from_frame(selection.previous_images)),
        items=with_unique_paths(partition_by_locator(partitioner.from_frame(items))),
        position_limit=int(selection.previous_images["position"].to_numpy().max(initial=0)) + 1,
        counts=Counter(),
        sources=items["source"].drop_duplicates(),
        offline_mounts=[],
        skipped_files=Counter(),
    )
    corrections = read_corrections(context.store)
    status = StoreStatus(
        stored_count=len(selection.previous_images),
        removed_count=len(selection.previous_images) - len(selection.remaining_images),
        edit_log_hash=corrections.log_hash,
        constraints_hash=corrections.constraints_hash,
    )
    return Inventory(
        manifest,
        differences,
        status,
        corrections,
        selection.mounts,
        selection.forgotten,
        forget_selection=selection,
    )


def erase_blocks(
    context: RunContext, manifest: Manifest, selection: ForgetSelection, inputs: Inputs
) -> tuple[Inputs, Baseline]:
    """Write blocks of only the remaining images. Return `inputs` in their new shards, and the keys."""
    store = context.store
    executor = context.executor
    remaining = selection.remaining_images
    unique_images = remaining.dropna(subset="digest").sort_values("rank").drop_duplicates("digest")
    rows_by_shard = {shard_rows.shard: shard_rows for shard_rows in group_by_shard(unique_images)}
    jobs = [
        _ErasureJob(rows_by_shard.get(shard, ShardSelection(shard, [], [], [])), key)
        for shard, key in manifest.shards.items()
    ]
    locator_hashes = remaining["locator"].map(hash_name).astype("str")
    remaining_digests = DigestSet.from_series(pd.concat([unique_images["digest"], locator_hashes]))
    results = list(
        executor.map_jobs("Forgetting", _erase_shard, jobs, store, manifest.topics_key, remaining_digests)
    )

    model = manifest.model_keys
    if model:
        groups = sorted({group for _, result in results for group in result.groups})
        best_images = _select_best_images(store, model.bank, unique_images)
        model = executor.call(
            _erase_model, store, context.pipeline, manifest, model, remaining_digests, best_images, groups
        )
    bank, topics, tree = model or (None, None, None)
    shards = dict(sorted((result.shard, result.predictions) for job, result in results if job.rows))
    rewritten = {job.rows.shard: result.shard for job, result in results if result.shard != job.rows.shard}
    state = ModelState.from_manifest(manifest)
    forgotten_digests = set(selection.previous_images["digest"].dropna()) - set(unique_images["digest"])
    examples = remove_examples(store, state.examples, forgotten_digests)
    baseline = Baseline(replace(state, bank=bank, topics=topics, tree=tree, examples=examples), shards)
    return relocate_inputs(inputs, rewritten), baseline


def _select_best_images(store: Store, bank_key: str, unique_images: pd.DataFrame) -> pd.DataFrame:
    """Return each category's first few `unique_images`, which are sorted by rank.

    The column `needs_exemplars` marks the categories that have no exemplar left, if any exemplar is erased.
    """
    categorised_images = unique_images[unique_images["category"].notna()]
    best_images = categorised_images.groupby("category").head(REPLACEMENT_EXEMPLARS)
    exemplars = pd.Series(read_block(store, bank_key, []).metadata["exemplars"], dtype="str")
    remaining_exemplars = unique_images[is_in(unique_images["digest"], exemplars)]
    has_exemplars = best_images["category"].isin(remaining_exemplars["category"])
    is_any_exemplar_erased = len(remaining_exemplars) < len(exemplars)
    return best_images.assign(needs_exemplars=~has_exemplars & is_any_exemplar_erased)


def _erase_shard(
    job: _ErasureJob, store: Store, topics_key: str | None, remaining_digests: DigestSet
) -> _ErasureResult:
    """Rewrite a shard and its predictions. `remaining_digests` also holds hashes of locators."""
    selection = job.rows
    shard = selection.shard
    predictions_key = job.predictions
    block = read_block(store, shard, ["vector"])
    erased_vectors = decode_unit_vectors(np.delete(block.arrays["vector"], selection.rows, axis=0))
    groups = _find_identical_centres(store, topics_key, erased_vectors)
    if not selection:
        return _ErasureResult(shard, predictions_key, groups)

    locator_hashes = (hash_name(entry["locator"]) for entry in block.metadata["inputs"])
    if len(erased_vectors) or any(locator_hash not in remaining_digests for locator_hash in locator_hashes):
        shard = rewrite_shard(selection, store)
    partners = read_block(store, predictions_key, ["partners"]).arrays["partners"]
    partner_digests = (partner.tobytes().hex() for partner in np.unique(partners, axis=0))
    erased_partners = {digest for digest in partner_digests if digest not in remaining_digests}
    if len(erased_vectors) or erased_partners:
        predictions = read_records(store, predictions_key, Prediction, selection.rows)
        predictions = [_remove_partners(prediction, erased_partners) for prediction in predictions]
        predictions_key = compute_block_key(
            "findings", predictions_key, selection.rows, sorted(erased_partners)
        )
        write_block(store, predictions_key, to_arrays(predictions))
    return _ErasureResult(shard, predictions_key, groups)


def _find_identical_centres(store: Store, topics_key: str | None, vectors: Floats) -> list[int]:
    """Return the indices of the topic model's groups whose centre is one of `vectors`."""
    if not (topics_key and len(vectors)):
        return []
    centres = read_block(store, topics_key, ["centres"]).arrays["centres"]
    if centres.shape[1] != vectors.shape[1]:
        return []  # The centres are not means of the encoder's vectors.
    is_identical = vectors @ centres.T > IDENTICAL_COSINE
    return np.flatnonzero(is_identical.any(axis=0)).tolist()


def _remove_partners(prediction: Prediction, erased_digests: set[str]) -> Prediction:
    """Return `prediction` without its matches with the exemplars in `erased_digests`."""
    is_remaining = [digest not in erased_digests for digest, _ in prediction.matches]
    return replace(
        prediction, partners=prediction.partners[is_remaining], pairs=prediction.pairs[is_remaining]
    )


def _erase_model(
    store: Store,
    pipeline: Pipeline,
    manifest: Manifest,
    model: ModelKeys,
    remaining_digests: DigestSet,
    best_images: pd.DataFrame,
    groups: list[int],
) -> ModelKeys | None:
    """Return `model` with only `remaining_digests`, and zero centres for `groups` and empty groups."""
    bank = read_bank(store, model.bank)
    topics = read_topics(store, model.topics, pipeline)
    remaining_bank = bank.select_exemplars(remaining_digests)
    for shard_rows in group_by_shard(best_images[best_images["needs_exemplars"]]):
        images = shard_rows.read_features(store)
        predictions = read_records(store, manifest.shards[shard_rows.shard], Prediction, shard_rows.rows)
        pairs = zip(images, predictions, strict=True)
        exemplars = [
            Exemplar(image.descriptors, image.frames, prediction.posterior) for image, prediction in pairs
        ]
        remaining_bank = pipeline.add_exemplars(remaining_bank, shard_rows.digests, images, exemplars)
    if not remaining_bank.digests:
        return None
    if remaining_bank.digests != bank.digests:
        model = model._replace(bank=compute_block_key("models", model.bank, remaining_bank.digests))
        write_bank(store, model.bank, remaining_bank)

    has_images = np.isin(topics.category_numbers, best_images["category"].to_numpy(int))
    is_empty = (topics.category_numbers >= 0) & ~has_images
    if model.tree:
        stored_categories = read_categories(store, model.tree)
        categories = _replace_lost_references(
            store, manifest, stored_categories, remaining_digests, best_images
        )
        remaining_categories = categories.select_references(remaining_digests)
        if remaining_categories is None:
            return None
        references = remaining_categories.references
        is_empty = ~np.isin(np.arange(len(is_empty)), references.topics)
        if remaining_categories is not stored_categories:
            tree_key = compute_block_key("models", model.tree, references.digests)
            model = model._replace(tree=tree_key)
            write_categories(store, tree_key, remaining_categories)
    is_empty[groups] = True
    if topics.centres[is_empty].any():
        model = model._replace(topics=compute_block_key("models", model.topics, is_empty.tolist()))
        write_topics(store, model.topics, replace(topics, centres=topics.centres * ~is_empty[:, None]))
    return model


def _replace_lost_references(
    store: Store,
    manifest: Manifest,
    model: CategoryModel,
    remaining_digests: DigestSet,
    best_images: pd.DataFrame,
) -> CategoryModel:
    """Return `model` with `best_images` as references for each category that would lose all its own."""
    is_remaining = np.array([digest in remaining_digests for digest in model.references.digests])
    has_references = best_images["category"].isin(model.category_numbers[model.groups[is_remaining]])
    is_reference = best_images["digest"].isin(model.references.digests)
    best_images = best_images[~has_references & ~is_reference]
    if best_images.empty:
        return model
    vectors = VectorSpace.from_manifest(manifest).read_vectors(store, best_images)
    category_numbers = best_images["category"].to_numpy(int)
    return model.with_references(best_images["digest"].tolist(), vectors, category_numbers)


def erase_files(store: Store, selection: ForgetSelection, inputs: Inputs) -> None:
    """Erase the forgotten images from the corrections, the CSV files and FiftyOne's copies."""
    remaining = inputs.table[["path", "digest"]].gather()
    _erase_fiftyone_copies(store, remaining["digest"].dropna())
    _erase_from_corrections(store, selection, set(remaining["digest"].dropna()))
    # Copy edited views now, not when they are next written, so that the last loop erases from the copies.
    for name in VIEW_FILES:
        preserve_view_edits(store, name)
    for name in (RANKING_FILE, ISSUES_FILE):
        _erase_from_view(store, name, remaining["path"])

    select_paths = partial(_select_forgotten_paths, store, selection, remaining["path"])
    for name in filter(EDITED_COPY.fullmatch, store.list()):
        content = store.read(name)
        erased_content = erase_paths(content, select_paths)
        if erased_content != content:
            store.write(name, erased_content, durable=True)


def _erase_from_corrections(store: Store, selection: ForgetSelection, kept_digests: set[str]) -> None:
    """Erase the corrections of forgotten images. Other absent images keep theirs, in case they return."""
    absent = selection.absent_images
    selected_digests = {
        *selection.previous_images["digest"].dropna(),
        *absent["digest"][absent["is_forgotten"]].dropna(),
    }
    remove_corrections(store, selected_digests - kept_digests)
    # The shards' metadata on absent images is about to be erased, and a later `forget` needs their paths.
    update_absent_images(store, absent, read_corrections(store).collect_digests() - kept_digests)


def _select_forgotten_paths(
    store: Store, selection: ForgetSelection, kept_paths: pd.Series[str], cells: list[str]
) -> set[str]:
    """Return the `cells` of an edited CSV file that are paths of forgotten images, present or absent."""
    absent = selection.absent_images
    known_paths = pd.concat([selection.previous_images["path"], absent["path"][absent["is_forgotten"]]])
    paths = pd.Series(cells, dtype="str")
    paths = paths[~is_in(paths, kept_paths)]
    is_forgotten = is_in(paths, known_paths)
    # The file may also have rows of images that the store no longer mentions anywhere else.
    is_image_path = (paths.map(get_file_kind) == "image") & ~paths.str.contains("\0", regex=False)
    other_paths = paths[~is_forgotten & is_image_path]
    locators = other_paths.map(lambda path: list_locations(path, is_literal=True)[-1]).astype("str")
    table = pd.DataFrame({"path": other_paths, "locator": locators, "source": locators})
    is_named = match_image_rows(table, selection.names, store.url, selection.literal_names)[0]
    return {*paths[is_forgotten], *other_paths[is_named]}


def _erase_from_view(store: Store, name: str, kept_paths: pd.Series[str]) -> None:
    """Leave only the rows about `kept_paths` in ranking.csv or issues.csv."""
    store.delete(get_pending_file_name(name))
    if name not in store.list():
        return
    try:
        table = pd.read_csv(io.BytesIO(store.read(name)), dtype="str", keep_default_na=False)
        if name == ISSUES_FILE:
            table = table[list(ISSUE_COLUMNS)]
            other_paths = table["detail"].str.extract(OTHER_IMAGE_IN_DETAIL.pattern)[0]
            is_other_kept = other_paths.isna() | is_in(other_paths, kept_paths)
            table = table[is_in(table["path"], kept_paths) & is_other_kept]
        else:
            table = table.loc[is_in(table["path"], kept_paths), ["path", "rank", "engine_rank", "score"]]
            table = table.assign(rank=range(1, len(table) + 1))
    except ValueError, KeyError:
        table = pd.DataFrame()  # Only an edit makes the file unreadable, and that version has been copied.
    if table.empty:
        store.delete(name)
    else:
        write_view(store, name, encode_csv(table))


def _erase_fiftyone_copies(store: Store, digests: pd.Series[str]) -> None:
    """Delete FiftyOne's copies of images not in `digests`. Their file names are digests."""
    file_names = store.list(FIFTYONE_DIRECTORY)
    manifests = {
        name: ExportManifest.parse(store.read(f"{FIFTYONE_DIRECTORY}/{name}"))
        for name in file_names
        if name.startswith(EXPORT_MANIFEST_NAME)
    }
    recorded_names = [file for manifest in manifests.values() for file in manifest.files]
    names = pd.Series([*file_names, *recorded_names], dtype="str")
    is_image_copy = names.str.fullmatch(r"[0-9a-f]{32}(-\d+)?\.\w+")
    erased_names = set(names[is_image_copy & ~is_in(names.str[:32], digests)])
    for name in file_names:
        if name in erased_names or name.startswith((STAGING_PREFIX, TEMPORARY_PREFIX)):
            store.delete(f"{FIFTYONE_DIRECTORY}/{name}")
    for name, manifest in manifests.items():
        if erased_names & manifest.files.keys():
            files = {
                file: checksums for file, checksums in manifest.files.items() if file not in erased_names
            }
            store.write(f"{FIFTYONE_DIRECTORY}/{name}", replace(manifest, files=files).to_bytes())

"""The pure functions that decide what a run does. They read no file and start no work."""

from dataclasses import dataclass

from commonsight.pipelines.base import Pipeline
from commonsight.settings import ModelSettings, UpdateRequest
from commonsight.storage.manifest import Manifest

# A collection that has grown by this factor since the last refit is learned again. A smaller factor keeps
# the model closer to a fresh one, and changes the existing images' results more often.
REFIT_GROWTH_FACTOR = 2
# In sizing the cluster, this many stored images count as one that must be extracted or refined.
STORED_IMAGES_PER_EXTRACTION = 10


@dataclass(frozen=True)
class StoreStatus:
    """How the sources, the store's files and the edit log differ from what the manifest records."""

    stored_count: int = 0  # rows in the published table of images
    added_count: int = 0
    changed_count: int = 0  # rows whose file has another version
    removed_count: int = 0
    moved_count: int = 0
    renamed_count: int = 0  # rows whose `path` or `source` changes
    pending_count: int = 0  # rows whose file must be read: added, changed, retried or in a damaged shard
    has_unmeasured_rows: bool = False  # whether some rows lack the measures that deduplication needs
    has_stored_secrets: bool = False  # whether some stored URLs contain credentials
    has_stale_views: bool = False  # whether results.csv or objects.csv must be written again
    damaged_blocks: frozenset[str] = frozenset()
    edit_log_hash: str = ""  # changes with every edit
    constraints_hash: str = ""  # changes with the edits that the model learns from


@dataclass(frozen=True)
class IngestPlan:
    """Whether the stages run at all, and how much work to size the cluster for."""

    is_up_to_date: bool
    image_count: int


@dataclass(frozen=True)
class Keep:
    """Keep the model, and predict only the images that have no prediction."""


@dataclass(frozen=True)
class Recut:
    """Cut the stored category tree again, and reclassify every image. Masks and boxes are kept."""


@dataclass(frozen=True)
class Extend:
    """Search the new images for categories that the model lacks, and add those to it."""

    recut: bool = False  # whether to cut the tree again afterwards, even with no constraints


@dataclass(frozen=True)
class Refit:
    """Learn a new model, and predict every image again."""

    recut: bool = False  # as in `Extend`


type LearningPlan = Keep | Recut | Extend | Refit


def plan_ingest(
    manifest: Manifest,
    status: StoreStatus,
    request: UpdateRequest,
    settings: ModelSettings,
    pipeline: Pipeline,
) -> IngestPlan:
    """Return whether `manifest` already satisfies `request`, and the image count that sizes the cluster."""
    if request.forget:
        return IngestPlan(is_up_to_date=False, image_count=len(manifest.shards))
    reasons_to_run = (
        status.pending_count,
        status.removed_count,
        status.moved_count,
        status.renamed_count,
        status.has_unmeasured_rows,
        status.has_stored_secrets,
        status.has_stale_views,
        status.damaged_blocks,
        status.edit_log_hash != manifest.corrections_hash,
        request.index and manifest.embeddings is None,
        request.changes_refinement,
        _plan_model_update(manifest, status, request, settings, pipeline) != Keep(),
    )
    divisor = 1 if request.changes_refinement else STORED_IMAGES_PER_EXTRACTION
    image_count = status.pending_count + status.stored_count // divisor
    return IngestPlan(is_up_to_date=not any(reasons_to_run), image_count=image_count)


def plan_learning(
    manifest: Manifest,
    status: StoreStatus,
    request: UpdateRequest,
    settings: ModelSettings,
    pipeline: Pipeline,
    image_count: int,
) -> LearningPlan:
    """Return what to do with the model of `manifest`, given `image_count` unique, non-blank images."""
    if request.forget:
        return Keep()
    update = _plan_model_update(manifest, status, request, settings, pipeline)
    recut = update.recut if isinstance(update, Refit) else isinstance(update, Recut)
    may_gain_categories = pipeline.has_tree and status.pending_count > 0
    needs_refit = (
        isinstance(update, Refit)
        or not manifest.model_keys
        or image_count >= REFIT_GROWTH_FACTOR * manifest.image_count_at_fit
        or (may_gain_categories and not manifest.tree_key)
    )
    if image_count and needs_refit:
        return Refit(recut)
    if image_count and may_gain_categories and not pipeline.categories:
        return Extend(recut)
    return Recut() if recut else Keep()


def _plan_model_update(
    manifest: Manifest,
    status: StoreStatus,
    request: UpdateRequest,
    settings: ModelSettings,
    pipeline: Pipeline,
) -> Keep | Recut | Refit:
    """Return what changed settings, new constraints and damage require, whatever the image count."""
    changed_scopes = settings.find_changed_scopes(manifest.settings)
    # New images make the stored tree stale, and it is only valid for the vectors that it was built from.
    can_reuse_tree = (
        bool(manifest.tree_key)
        and not (status.added_count or status.changed_count)
        and bool(manifest.embedding_mean) == settings.fused
    )
    has_new_cut = changed_scopes == {"cut"} and can_reuse_tree
    has_new_constraints = request.examples is not None or status.constraints_hash != manifest.constraints_hash
    if (
        request.refit
        or status.damaged_blocks.intersection(manifest.model_keys or ())
        or (changed_scopes and not has_new_cut)
        or (has_new_constraints and pipeline.has_tree and not manifest.tree_key)
    ):
        return Refit(recut=has_new_cut)
    return Recut() if has_new_cut or (has_new_constraints and manifest.tree_key) else Keep()

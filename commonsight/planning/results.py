"""The results that stages return, and `build_manifest`, which assembles them at the end of a run."""

from dataclasses import dataclass, field
from typing import Self

from commonsight.catalog.diff import CatalogDiff
from commonsight.catalog.forget_selection import ForgetSelection
from commonsight.catalog.vector_space import VectorSpace
from commonsight.corrections.log import Corrections
from commonsight.planning.plans import StoreStatus
from commonsight.settings import Settings
from commonsight.storage.manifest import Changes, Manifest, ModelKeys
from commonsight.storage.weights import create_encoder


@dataclass(frozen=True)
class Inventory:
    """The state of the store and its sources at the start of a run."""

    previous: Manifest  # the published manifest, without its damaged blocks
    differences: CatalogDiff
    status: StoreStatus
    corrections: Corrections
    mounts: list[str]  # the mount points of the disks that the sources are on
    forgotten: list[str]  # the hashes of the names that `forget` was last given
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the store's blocks and views, by key
    forget_selection: ForgetSelection | None = None  # only in a run of `forget`


@dataclass(frozen=True)
class ModelState:
    """The keys of a model's blocks, and the numbers of its categories."""

    bank: str | None
    topics: str | None
    tree: str | None
    embedding_mean: tuple[float, ...]  # empty unless the model uses both networks' vectors
    training_population: int  # the number of unique images at the last refit
    examples: str | None  # the key of the block of the user's examples
    classes: dict[str, int]  # the category number of each class that the user named
    next_category: int  # the first category number that has never been used
    constraints_hash: str  # of the corrections that the model has learned from

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the state of the model that `manifest` publishes."""
        return cls(
            bank=manifest.bank_key,
            topics=manifest.topics_key,
            tree=manifest.tree_key,
            embedding_mean=tuple(manifest.embedding_mean),
            training_population=manifest.image_count_at_fit,
            examples=manifest.examples_key,
            classes=manifest.classes,
            next_category=manifest.next_category,
            constraints_hash=manifest.constraints_hash,
        )

    @property
    def keys(self) -> ModelKeys | None:
        """The keys that prediction needs, or None if no model has been learned."""
        return ModelKeys(self.bank, self.topics, self.tree) if self.bank and self.topics else None


@dataclass(frozen=True)
class Baseline:
    """The model and the predictions that a run builds on: the published ones, less what `forget` erased."""

    model: ModelState
    predictions: dict[str, str]  # the key of each shard's predictions, or "" if they are damaged

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the baseline that `manifest` publishes."""
        return cls(ModelState.from_manifest(manifest), manifest.shards)


@dataclass(frozen=True)
class LearningResult:
    """The model of this run, and how it differs from the baseline's."""

    model: ModelState
    embeddings: dict[str, str] | None  # the key of each shard's second-network vectors, if the store has them
    is_refit: bool = False
    is_recut: bool = False

    @property
    def space(self) -> VectorSpace:
        """The vector space of the model's categories."""
        mean = self.model.embedding_mean
        return VectorSpace(self.embeddings or {}, mean) if mean else VectorSpace()


@dataclass(frozen=True)
class ShardPredictions:
    """The keys of each shard's predictions and instances."""

    predictions: dict[str, str]
    instances: dict[str, str]  # only of the shards that `refine` has processed
    refined_categories: list[int] | None  # those that later runs refine: all if empty, and none if None


@dataclass(frozen=True)
class PublishedTables:
    """The catalog's new partitions, and the counts that the manifest records of them."""

    keys: dict[str, list[str]]  # of each table's partitions
    status_counts: dict[str, int]
    categories: list[dict[str, int]]  # as `Manifest.categories`
    changed_count: int  # the inputs whose content changed
    extracted_count: int
    retry_count: int
    recategorised_count: int


def build_manifest(
    settings: Settings,
    inventory: Inventory,
    learning: LearningResult,
    predictions: ShardPredictions,
    tables: PublishedTables,
) -> Manifest:
    """Return the manifest of the run that produced these results. It has no fingerprints yet."""
    run = inventory.previous.run + 1
    model = learning.model
    changes = Changes(
        added=inventory.status.added_count,
        changed=tables.changed_count,
        removed=inventory.status.removed_count,
        moved=inventory.status.moved_count,
        described=tables.extracted_count,
        retry=tables.retry_count,
        rebuilt=len(inventory.status.damaged_blocks),
        learned=learning.is_refit,
        new_categories=tuple(entry["category"] for entry in tables.categories if entry["added"] == run),
        recategorised=tables.recategorised_count,
    )
    return Manifest(
        run=run,
        settings=settings.model.to_stored(),
        encoder=list(create_encoder(settings).identity),
        changes=changes,
        tables=tables.keys,
        status_counts=tables.status_counts,
        categories=tables.categories,
        bank_key=model.bank,
        topics_key=model.topics,
        tree_key=model.tree,
        embedding_mean=list(model.embedding_mean),
        image_count_at_fit=model.training_population,
        examples_key=model.examples,
        classes=model.classes,
        next_category=model.next_category,
        constraints_hash=model.constraints_hash,
        corrections_hash=inventory.status.edit_log_hash,
        embeddings=learning.embeddings,
        shards=predictions.predictions,
        instances=predictions.instances,
        refined_categories=predictions.refined_categories,
        mount_points=inventory.mounts,
        forgotten_hashes=inventory.forgotten,
    )

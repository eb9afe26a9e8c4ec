"""`Snapshot`: read access to a store's last published results."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import pandas as pd

from commonsight.base.arrays import Floats, normalize_vectors
from commonsight.base.formatting import STATUSES, format_count
from commonsight.catalog.assignment import apply_user_labels
from commonsight.catalog.moves import locate_images
from commonsight.catalog.ranks import add_ranks, count_groups, count_statuses, list_categories
from commonsight.catalog.tables import list_partitions, read_table
from commonsight.clustering.tree import CategoryTree
from commonsight.corrections.log import Corrections, read_corrections
from commonsight.corrections.replay import correct_objects, number_classes, resolve_user_labels
from commonsight.errors import UsageError
from commonsight.settings import ModelSettings
from commonsight.storage.blocks import read_block
from commonsight.storage.manifest import Manifest, read_manifest, read_tree
from commonsight.storage.names import read_all_names, read_suggested_names
from commonsight.storage.records import (
    PatchPredictions,
    read_predictions,
    read_records,
    read_thumbnails,
    read_variable,
)
from commonsight.storage.store import Store
from commonsight.vision.features import Features
from commonsight.vision.localise.objects import LIKELY_OBJECT_SCORE


def is_likely(objects: pd.DataFrame) -> pd.Series[bool]:
    """Return a mask of the `objects` that are a main object or score at least LIKELY_OBJECT_SCORE."""
    return (objects["object"] == 0) | (objects["score"] >= LIKELY_OBJECT_SCORE)


class _EditedResults(NamedTuple):
    """The published tables and manifest, with the pending edits applied."""

    images: pd.DataFrame
    objects: pd.DataFrame
    manifest: Manifest


class Snapshot:
    """Published results. An image's arrays are at its `row` in its `shard`; exact copies share one."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest
        self.run = manifest.run
        self.changes = manifest.changes
        self.settings = ModelSettings(**manifest.settings)
        self.shards = list(manifest.shards)

    @classmethod
    def open(cls, url: str) -> Self:
        """Return the snapshot of the store at `url`. Raise UsageError if it has no results."""
        store = Store(url)
        manifest = read_manifest(store)
        if manifest is None or not manifest.run:
            raise UsageError(
                f"{url} holds no results; make them with `commonsight discover SOURCE --store {url}`"
            )
        return cls(store, manifest)

    @cached_property
    def corrections(self) -> Corrections:
        """The replayed edit log, which may be newer than the published tables."""
        return read_corrections(self.store)

    @property
    def has_pending_edits(self) -> bool:
        """Whether there are edits that no run has processed. `images` and `objects` include them even so."""
        return self.corrections.log_hash != self.manifest.corrections_hash

    @cached_property
    def images(self) -> pd.DataFrame:
        """A row for each input, with IMAGE_COLUMNS. Each `locator` is the image's current location."""
        if self.has_pending_edits:
            images = self._with_pending_edits.images
        else:
            images = read_table(self.store, self.manifest, "images")
        return locate_images(self.store, self.manifest, images)

    @cached_property
    def objects(self) -> pd.DataFrame:
        """A row for each object of each readable input, with schema.OBJECT_COLUMNS."""
        if self.has_pending_edits:
            return self._with_pending_edits.objects
        return read_table(self.store, self.manifest, "objects")

    def select_images(self, predicate: Callable[[pd.DataFrame], pd.Series[bool]]) -> pd.DataFrame:
        """Return the rows of `images` that `predicate` selects. Partitions are read one at a time."""
        stored_partitions = list_partitions(self.store, self.manifest, "images")
        if self.has_pending_edits or len(stored_partitions) == 1:
            return self.images[predicate(self.images).fillna(False)]
        partitions = (partition.load() for partition in stored_partitions)
        rows = [images[predicate(images).fillna(False)] for images in partitions]
        return locate_images(self.store, self.manifest, pd.concat(rows, ignore_index=True))

    @property
    def effective_manifest(self) -> Manifest:
        """The manifest, with its classes and category sizes updated for the pending edits."""
        return self._with_pending_edits.manifest if self.has_pending_edits else self.manifest

    @cached_property
    def _with_pending_edits(self) -> _EditedResults:
        manifest = self.manifest
        corrections = self.corrections
        classes, next_category = number_classes(
            manifest.classes, manifest.next_category, corrections.class_names
        )
        images = read_table(self.store, manifest, "images")
        objects = read_table(self.store, manifest, "objects")
        learned_hash = manifest.constraints_hash if manifest.tree_key else None
        labels = resolve_user_labels(images, corrections, classes, learned_hash)
        images, objects = correct_objects(apply_user_labels(images, labels), objects, labels)
        group_counts = count_groups(images)
        edited_manifest = replace(
            manifest,
            classes=classes,
            next_category=next_category,
            categories=list_categories(group_counts, manifest.categories, self.run),
            status_counts=count_statuses(group_counts),
        )
        return _EditedResults(add_ranks(images), objects, edited_manifest)

    @property
    def names(self) -> dict[int, str]:
        """The current name of each named category, by number."""
        return read_all_names(self.store, self.effective_manifest)

    @property
    def categories(self) -> pd.DataFrame:
        """A row for each category: `category`, `name`, `images` (the `ok` ones), `added` and `suggested`."""
        manifest = self.effective_manifest
        table = pd.DataFrame(manifest.categories, columns=["category", "images", "added"], dtype="int64")
        table.insert(1, "name", table["category"].map(self.names).astype("str").fillna(""))
        suggested_names = read_suggested_names(self.store, manifest)
        return table.assign(suggested=table["category"].isin(suggested_names))

    @property
    def counts(self) -> dict[str, int]:
        """The number of images in total (`images`) and of each status."""
        counts = self.effective_manifest.status_counts or count_statuses(count_groups(self.images))
        return {"images": sum(counts.values())} | counts

    @property
    def summary(self) -> str:
        """The counts, as a sentence."""
        counts = self.counts
        status_text = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
        if status_text:
            status_text = f": {status_text}"
        categories_text = format_count(len(self.categories), "category")
        return f"{categories_text} in {format_count(counts['images'], 'image')}{status_text}."

    @cached_property
    def exemplars(self) -> list[str]:
        """The digests of the model's exemplars. Their images may have been removed since."""
        bank = self.manifest.bank_key
        return list(read_block(self.store, bank, []).metadata["exemplars"]) if bank else []

    @cached_property
    def tree(self) -> CategoryTree | None:
        """The category tree that the `leaf` column refers to, or None if the model has none."""
        return read_tree(self.store, self.manifest.tree_key)

    def read_thumbnails(self, shard: str) -> list[bytes]:
        """Return the WebP thumbnail of each row of `shard`."""
        return read_thumbnails(self.store, shard)

    def read_vectors(self, shard: str) -> Floats:
        """Return the unit vector of each row of `shard`."""
        return normalize_vectors(read_variable(self.store, shard, "vector"))

    def read_embeddings(self, shard: str) -> Floats:
        """Return the second network's vector for each row of `shard`. The store must have an index."""
        return read_variable(self.store, (self.manifest.embeddings or {})[shard], "embedding")

    def read_features(self, shard: str, rows: list[int] | None = None) -> list[Features]:
        """Return the features of `rows` of `shard`, or of all its rows."""
        return read_records(self.store, shard, Features, rows)

    def read_predictions(self, shard: str) -> list[PatchPredictions]:
        """Return the prediction for each row of `shard`."""
        return read_predictions(self.store, shard, self.manifest.shards[shard])

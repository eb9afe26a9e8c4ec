"""The manifest lists the blocks and tables that make up a store's results. Writing it publishes a run."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from commonsight.base.formatting import format_count
from commonsight.base.stored_keys import StoredKey, from_stored, to_stored
from commonsight.clustering.tree import CategoryTree
from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import ModelSettings
from commonsight.storage.blocks import BLOCK_KINDS, read_block
from commonsight.storage.schema import FORMAT, VERSION
from commonsight.storage.store import Store
from commonsight.storage.upgrade import upgrade_store

MANIFEST_FILE = "manifest.json"
# The CSV files that each run derives from the tables.
PUBLISHED_VIEWS = ("results.csv", "objects.csv")
# The files and directories in a store's root that a run may overwrite or delete.
RESERVED_NAMES = {
    *BLOCK_KINDS,
    *PUBLISHED_VIEWS,
    "report",
    "ranking.csv",
    "issues.csv",
    "names.json",
    "suggestions.json",
    "corrections",
    "results.hashes",
    "objects.hashes",
    "ranking.hashes",
    "issues.hashes",
}


@dataclass(frozen=True)
class Changes:
    """What one run changed. Counts are of inputs, unless a field's comment says otherwise."""

    added: Annotated[int, StoredKey("added")] = 0
    changed: Annotated[int, StoredKey("changed")] = 0
    removed: Annotated[int, StoredKey("removed")] = 0
    # Distinct images whose features were extracted.
    described: Annotated[int, StoredKey("described")] = 0
    # Inputs with a transient read error, which the next run retries.
    retry: Annotated[int, StoredKey("retry")] = 0
    # Damaged blocks that were rebuilt.
    rebuilt: Annotated[int, StoredKey("rebuilt")] = 0
    # Whether a new model was fitted from scratch.
    learned: Annotated[bool, StoredKey("learned")] = False
    new_categories: Annotated[tuple[int, ...], StoredKey("new_categories")] = ()
    # Inputs that were found at a new location.
    moved: Annotated[int, StoredKey("moved")] = 0
    # Existing inputs whose category changed without a correction of their own.
    recategorised: Annotated[int, StoredKey("recategorised")] = 0
    # The number of skipped non-image files in the source directories, by file format.
    passed_over: Annotated[dict[str, int], StoredKey("passed_over")] = field(default_factory=dict)

    def format_summary(self) -> str:
        """Return a one-line summary, such as "12 images added, 1 new category"."""
        phrases = [
            (self.added, f"{format_count(self.added, 'image')} added"),
            (self.changed, f"{format_count(self.changed, 'image')} changed"),
            (self.moved, f"{format_count(self.moved, 'image')} moved"),
            (self.removed, f"{format_count(self.removed, 'image')} removed"),
            (self.recategorised, f"{format_count(self.recategorised, 'image')} changed category"),
            (self.new_categories, format_count(len(self.new_categories), "new category")),
            (self.learned and not self.added, "learned afresh"),
            (self.rebuilt, f"{format_count(self.rebuilt, 'damaged block')} rebuilt"),
            (self.retry, f"{format_count(self.retry, 'file')} to be tried again next time"),
        ]
        return ", ".join(phrase for applies, phrase in phrases if applies) or "nothing new"


class ModelKeys(NamedTuple):
    """The keys of a model's blocks. The field order is part of the keys of prediction blocks."""

    bank: str
    topics: str
    tree: str | None  # The category model. None if each group of the topic model is a category.


@dataclass(frozen=True)
class Manifest:
    """The contents of a store, as of its last published run."""

    # The number of the last published run, or 0 before the first.
    run: Annotated[int, StoredKey("run")] = 0
    # The settings that later runs reuse, by option name.
    settings: Annotated[dict[str, Any], StoredKey("settings")] = field(default_factory=dict)
    changes: Annotated[Changes, StoredKey("changes")] = Changes()
    # The keys of each table's partitions, by table name.
    tables: Annotated[dict[str, list[str]], StoredKey("tables")] = field(default_factory=dict)
    # The number of images of each status. Empty if it is not recorded.
    status_counts: Annotated[dict[str, int], StoredKey("counts")] = field(default_factory=dict)
    # The identity of the encoder that produced the shards.
    encoder: Annotated[list[str], StoredKey("encoder")] = field(default_factory=list)
    # The keys of the model's blocks. A store has no model while all its images are blank or unreadable.
    bank_key: Annotated[str | None, StoredKey("bank")] = None
    topics_key: Annotated[str | None, StoredKey("topics")] = None
    tree_key: Annotated[str | None, StoredKey("tree")] = None
    # The number of distinct images in the store when the model was last fitted from scratch.
    image_count_at_fit: Annotated[int, StoredKey("learned_from")] = 0
    # For each category, its number ("category"), its size ("images") and the run that created it ("added").
    categories: Annotated[list[dict[str, int]], StoredKey("categories")] = field(default_factory=list)
    # The next unused category number. Numbers are never reused.
    next_category: Annotated[int, StoredKey("next_category")] = 0
    # The key of each shard's prediction block, by shard key.
    shards: Annotated[dict[str, str], StoredKey("shards")] = field(default_factory=dict)
    # The key of each shard's block of SigLIP embeddings, by shard key. None until they are first requested.
    embeddings: Annotated[dict[str, str] | None, StoredKey("embeddings")] = None
    # The mean SigLIP embedding, if the model uses the fused vectors of both networks.
    embedding_mean: Annotated[list[float], StoredKey("embedding_mean")] = field(default_factory=list)
    # The key of each shard's block of instances from `refine`, by shard key.
    instances: Annotated[dict[str, str], StoredKey("instances")] = field(default_factory=dict)
    # The categories that every run refines. An empty list means all, and None means none.
    refined_categories: Annotated[list[int] | None, StoredKey("refining")] = None
    # The key of the block that holds the vectors of `--examples`.
    examples_key: Annotated[str | None, StoredKey("examples")] = None
    # The category number of each user-defined class, by class name.
    classes: Annotated[dict[str, int], StoredKey("classes")] = field(default_factory=dict)
    # The `Corrections.log_hash` that the tables reflect.
    corrections_hash: Annotated[str, StoredKey("corrections")] = ""
    # The `Corrections.constraints_hash` that the model was fitted with.
    constraints_hash: Annotated[str, StoredKey("taught")] = ""
    # The fingerprint of the files of each block, table partition and view at publication, by key.
    fingerprints: Annotated[dict[str, str], StoredKey("stamps")] = field(default_factory=dict)
    # The store's canonical location at publication, or None if it is not recorded.
    location: Annotated[str | None, StoredKey("home")] = None
    # The mount points of the file systems that hold the sources.
    mount_points: Annotated[list[str], StoredKey("mounts")] = field(default_factory=list)
    # Hashes of the names that were passed to `forget`.
    forgotten_hashes: Annotated[list[str], StoredKey("forgotten")] = field(default_factory=list)

    @property
    def model_keys(self) -> ModelKeys | None:
        """The keys of the model's blocks, or None if the store has no model."""
        if not (self.bank_key and self.topics_key):
            return None
        return ModelKeys(self.bank_key, self.topics_key, self.tree_key)

    def collect_block_keys(self) -> set[str]:
        """Return the key of every block and table partition that this manifest refers to."""
        optional_keys = [*(self.model_keys or ()), self.examples_key, *(self.embeddings or {}).values()]
        return {
            *(key for partition_keys in self.tables.values() for key in partition_keys),
            *self.shards,
            *self.shards.values(),
            *self.instances.values(),
            *filter(None, optional_keys),
        }


def read_manifest(store: Store) -> Manifest | None:
    """Return the manifest of `store`, upgraded in memory to the current format, or None if it has none."""
    try:
        return _parse_manifest(store.url, store.read(MANIFEST_FILE))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError, KeyError, TypeError, AttributeError:
        raise CommonsightError(
            f"{store.url}/{MANIFEST_FILE} is damaged or is not commonsight's; "
            "restore it, or use another --store"
        ) from None


def _parse_manifest(url: str, content: bytes) -> Manifest:
    stored = json.loads(content)
    if stored.pop("format") != FORMAT:
        raise ValueError("the manifest belongs to another program")
    version = stored.pop("version")
    stored = upgrade_store(url, stored, version)
    if stored["settings"]:
        # A setting that is newer than the store takes its default.
        stored["settings"] = ModelSettings(**stored["settings"]).to_stored()
    new_categories = tuple(stored["changes"]["new_categories"])
    stored["changes"] = from_stored(Changes, stored["changes"] | {"new_categories": new_categories})
    return from_stored(Manifest, stored)


def write_manifest(store: Store, manifest: Manifest) -> None:
    """Replace the manifest of `store` atomically."""
    stored = {"format": FORMAT, "version": VERSION} | to_stored(manifest)
    stored["changes"] = to_stored(manifest.changes)
    store.write(MANIFEST_FILE, json.dumps(stored, indent=1).encode(), durable=True)


def check_no_reserved_names(store: Store) -> None:
    """Raise `UsageError` if `store` has no manifest but contains a name that a run would overwrite."""
    conflicts = sorted(RESERVED_NAMES.intersection(name.lower() for name in store.list()))
    if conflicts and not read_manifest(store):
        raise UsageError(f"{store.url} is not a store, and already holds {conflicts[0]}; use another --store")


def read_or_create_manifest(store: Store) -> Manifest:
    """Return the manifest of `store`, first writing an empty one if the store is new."""
    manifest = read_manifest(store)
    if manifest is None:
        manifest = Manifest()
        write_manifest(store, manifest)
    return manifest


def read_tree(store: Store, tree_key: str | None) -> CategoryTree | None:
    """Return the category tree in the block `tree_key`, or None if there is no key."""
    return CategoryTree(read_block(store, tree_key, ["splits"]).arrays["splits"]) if tree_key else None

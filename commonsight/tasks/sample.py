"""The stage "Sampling": the bounded sample of images that a model is learned from."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from xxhash import xxh3_64_hexdigest

from commonsight.base.arrays import Array, Bools, Floats, Ints
from commonsight.catalog.shard_selection import ShardSelection, compute_table_order, group_by_shard
from commonsight.catalog.unique_images import UniqueImages, is_learnable
from commonsight.catalog.vector_space import VectorSpace
from commonsight.clustering.category_model import quantise_vectors
from commonsight.clustering.numbering import build_histories
from commonsight.errors import UsageError
from commonsight.pipelines.base import Clusters, Pipeline, Vectors
from commonsight.pipelines.observations import Observations
from commonsight.planning.context import RunContext
from commonsight.planning.plans import Extend, Refit
from commonsight.planning.results import Inventory, LearningResult
from commonsight.storage.blocks import compute_block_key, read_block
from commonsight.storage.manifest import ModelKeys
from commonsight.storage.models import read_bank
from commonsight.storage.records import read_records
from commonsight.storage.store import Store
from commonsight.vision.features import Features
from commonsight.vision.matching.exemplars import ExemplarBank

# The most new, off-topic and categorised images, in that order, that a search for new categories samples.
SEARCH_LIMITS = (10_000, 5_000, 2_500)
# A family counts as one image, unless that would leave the sample below either of these minimums.
MIN_IMAGES = 30
MIN_IMAGES_PER_CATEGORY = 5
_CANDIDATE_COLUMNS = [
    "digest",
    "shard",
    "row",
    "scene",
    "original",
    "blank",
    "head",
    "repeat",
    "known",
    "previous_category",
    "former",
]
_SAMPLE_COLUMNS = [
    "digest",
    "shard",
    "row",
    "scene",
    "published_category",
    "is_new",
    "history",
    "match_score",
]


@dataclass(frozen=True)
class TrainingSample:
    """The images to learn from, in an order that depends only on their content and the seed.

    It reads from the store what a pipeline asks for. It is immutable: a stage returns a new sample.
    """

    store: Store
    # The columns are _SAMPLE_COLUMNS, in which `published_category` is -1 for an image that has none.
    # "Clustering" adds the fields of `Clusters`, and "Matching" sets `match_score`.
    images: pd.DataFrame
    base: ModelKeys | None  # the model that this sample extends, or None in a refit
    population: int  # the number of images that it was drawn from
    identity: str  # a hash of everything that the learned model depends on
    loaded_vectors: tuple[Array, ...] = ()  # the encoder's vectors, and those that categories use
    embedding_mean: tuple[float, ...] = ()  # of the `VectorSpace` of the latter
    bank_key: str = ""  # of the exemplars that it was last matched with

    def get_key(self, name: str) -> str:
        """Return the key of the block `name` that is learned from this sample."""
        return compute_block_key("models", name, self.identity)

    @property
    def digests(self) -> list[str]:
        """Each image's content hash."""
        return self.images["digest"].tolist()

    @property
    def clusters(self) -> Clusters:
        """The initial clusters, once "Clustering" has found them."""
        return Clusters(*(self.images[column].to_numpy() for column in Clusters._fields))

    @property
    def match_scores(self) -> Floats:
        """Each image's match score, from the last matching pass."""
        return self.images["match_score"].to_numpy()

    def load_features(self, indices: Ints) -> list[Features]:
        """Return the stored features of the images at `indices`."""
        selections = group_by_shard(self.images.iloc[indices])
        features = [record for selection in selections for record in selection.read_features(self.store)]
        return [features[index] for index in compute_table_order(selections)]

    def get_vectors(self) -> Vectors:
        """Return every image's vector from the encoder, as it is stored."""
        return Vectors(self.loaded_vectors[0])

    def get_category_vectors(self) -> Vectors:
        """Return the vectors that the categories are found from."""
        return Vectors(self.loaded_vectors[1])

    def select_images(self, mask: Bools) -> TrainingSample:
        """Return the sample of the images that `mask` selects."""
        loaded = tuple(vectors[mask] for vectors in self.loaded_vectors)
        return replace(self, images=self.images[mask].reset_index(drop=True), loaded_vectors=loaded)

    def load_bank(self) -> ExemplarBank:
        """Return the exemplar bank that the sample was last matched with."""
        return read_bank(self.store, self.bank_key)

    def load_observations(self) -> list[Observations]:
        """Return every image's observations from the last matching pass."""
        selections = group_by_shard(self.images)
        observations = [
            record
            for selection in selections
            for record in read_observations(self.store, selection, self.bank_key)
        ]
        return [observations[index] for index in compute_table_order(selections)]


def draw_sample(
    context: RunContext,
    plan: Extend | Refit,
    inventory: Inventory,
    unique_images: UniqueImages,
    learning: LearningResult,
) -> TrainingSample:
    """Return the sample, with its vectors, to learn a new model from or to seek new categories in."""
    pipeline = context.pipeline
    is_fused = context.settings.model.fused
    is_refit = isinstance(plan, Refit)
    population = unique_images.count_learnable()
    if is_refit:
        check_image_count(pipeline, min(population, pipeline.sample_size))
    candidates = unique_images.table[_CANDIDATE_COLUMNS].map(_add_sample_order, pipeline.seed)
    images = candidates.reduce(_select_sample, pipeline, is_refit)
    images = images.assign(history=build_histories(images), match_score=0.0)[_SAMPLE_COLUMNS]
    base = None if is_refit else learning.model.keys
    content_hash = xxh3_64_hexdigest(images[["digest", "published_category"]].to_csv().encode())
    identity = compute_block_key("", repr(pipeline), content_hash, inventory.previous.run, base, is_fused)
    sample = TrainingSample(context.store, images, base, population, identity)
    if not is_refit:
        space = learning.space
    elif is_fused:
        space = VectorSpace.from_sample(context.store, learning.embeddings or {}, images)
    else:
        space = VectorSpace()
    return _load_vectors(context, sample, space)


def _load_vectors(context: RunContext, sample: TrainingSample, space: VectorSpace) -> TrainingSample:
    """Return `sample` with its vectors in `space`. Workers read them, from up to thousands of shards."""
    selections = group_by_shard(sample.images)
    results = list(context.executor.map_jobs("", _read_vectors, selections, sample.store, space))
    order = compute_table_order([selection for selection, _ in results])
    arrays_by_kind = zip(*(arrays for _, arrays in results), strict=True)
    loaded = tuple(np.concatenate(chunks)[order] for chunks in arrays_by_kind)
    return replace(sample, loaded_vectors=loaded, embedding_mean=space.mean)


def _read_vectors(selection: ShardSelection, store: Store, space: VectorSpace) -> tuple[Array, Array]:
    stored = read_block(store, selection.shard, ["vector"]).arrays["vector"][selection.rows]
    return stored, quantise_vectors(space.transform_rows(store, selection, stored))


def _add_sample_order(images: pd.DataFrame, seed: int) -> pd.DataFrame:
    images = images[is_learnable(images)]
    digests = images["digest"].to_numpy(object)
    sample_order = pd.util.hash_array(digests, hash_key=f"{seed:016}", categorize=False)
    return images.assign(
        sample_order=sample_order,
        published_category=images["previous_category"].fillna(-1).astype(int),
        is_new=~images["known"],
    )


def _select_sample(images: pd.DataFrame, pipeline: Pipeline, is_refit: bool) -> pd.DataFrame:
    """Return the sample of `images`, sorted by `sample_order`."""
    images = images.sort_values("sample_order", kind="stable", ignore_index=True)
    # Number each family's repeats from 1, and give other images 0. Repeats only fill a sample to `min_count`.
    repeat_numbers = images["repeat"].groupby(images["head"].fillna("")).cumsum() * images["repeat"]
    min_count = max(MIN_IMAGES, MIN_IMAGES_PER_CATEGORY * (pipeline.categories or 0)) if is_refit else 0
    images = images[~images["repeat"] | (repeat_numbers.rank(method="first") <= min_count)]
    if is_refit:
        return images.head(pipeline.sample_size)
    strata = np.select([images["is_new"], images["published_category"] < 0], [0, 1], 2)
    # Sample the existing categories round-robin, so that the rarest is included.
    category_ranks = images.groupby([strata, images["published_category"]]).cumcount()
    stratum_ranks = category_ranks.groupby(strata).rank(method="first")
    return images[stratum_ranks <= np.take(SEARCH_LIMITS, strata)]


def check_image_count(pipeline: Pipeline, image_count: int) -> None:
    """Raise UsageError if `pipeline` asks for more categories than `image_count`."""
    if (pipeline.categories or 0) > image_count:
        raise UsageError(
            f"--categories {pipeline.categories} is more than the {image_count} distinct images; "
            "ask for fewer"
        )


def compute_observations_key(selection: ShardSelection, bank_key: str) -> str:
    """Return the key of the block of observations of `selection` under the bank `bank_key`."""
    return compute_block_key("observations", selection.shard, selection.rows, bank_key)


def read_observations(store: Store, selection: ShardSelection, bank_key: str) -> list[Observations]:
    """Return the stored observations of `selection` under the bank `bank_key`."""
    return read_records(store, compute_observations_key(selection, bank_key), Observations)

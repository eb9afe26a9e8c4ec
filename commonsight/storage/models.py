"""Serialisation of a model's three blocks: the exemplar bank, the topic model and the category model.

Each process caches the last block of each kind that it read. The array names and metadata keys in this module
are part of the store format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from commonsight.base.arrays import Array
from commonsight.base.stored_keys import from_stored, get_stored_keys, to_stored
from commonsight.clustering.categories import Taxonomy
from commonsight.clustering.category_model import CategoryModel, References
from commonsight.clustering.mixture import Mixture
from commonsight.clustering.tree import CategoryTree
from commonsight.pipelines.base import LearnedModel, Pipeline
from commonsight.storage.blocks import read_block, write_block
from commonsight.storage.manifest import ModelKeys
from commonsight.storage.schema import count_block_images, decode_unit_vectors, pack_records, unpack_records
from commonsight.storage.store import Store
from commonsight.storage.upgrade import build_format_1_categories
from commonsight.topics.em import Tables
from commonsight.topics.model import TopicModel
from commonsight.topics.sensors.appearance import Binned
from commonsight.vision.codebook import Codebook
from commonsight.vision.matching.exemplars import Exemplar, ExemplarBank


class _PackedExemplars(Sequence[Exemplar]):
    """A sequence that decodes each exemplar on access. The quantised arrays take a quarter of the memory."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return count_block_images(self._arrays)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        [stored] = unpack_records(self._arrays, list(get_stored_keys(Exemplar).values()), [row])
        return from_stored(Exemplar, stored)


def write_bank(store: Store, key: str, bank: ExemplarBank) -> None:
    """Write the exemplar `bank` to the block at `key`."""
    exemplar_records = [
        to_stored(exemplar) | {"vector": vector}
        for exemplar, vector in zip(bank.exemplars, bank.vectors, strict=True)
    ]
    arrays = {
        **to_stored(bank.codebook),
        "discriminant": bank.discriminant,
        "origin": bank.mean_appearance,
        **pack_records(exemplar_records),
    }
    write_block(store, key, arrays, {"chance": bank.chance_match_count, "exemplars": bank.digests})


@lru_cache(maxsize=1)
def read_bank(store: Store, key: str) -> ExemplarBank:
    """Read the exemplar bank in the block at `key`."""
    block = read_block(store, key)
    arrays = block.arrays
    metadata = block.metadata
    codebook_arrays = {name: arrays[name] for name in get_stored_keys(Codebook).values()}
    return ExemplarBank(
        from_stored(Codebook, codebook_arrays),
        arrays["discriminant"],
        metadata["exemplars"],
        decode_unit_vectors(arrays["vector"]),
        _PackedExemplars(arrays),
        arrays["origin"],
        metadata["chance"],
    )


def write_topics(store: Store, key: str, model: TopicModel) -> None:
    """Write the topic `model` to the block at `key`."""
    tables = model.tables
    arrays = {
        "centres": model.centres,
        "floors": model.thresholds,
        "numbers": model.category_numbers,
        "tables": np.concatenate(tables.probabilities).astype(np.float32),
        "ties": np.stack(tables.ties),
    }
    if len(model.direction):
        arrays["direction"] = model.direction
    metadata = {
        "edges": [[sensor.name, sensor.edges] for sensor in model.sensors if isinstance(sensor, Binned)],
        "starts": tables.row_offsets.tolist(),
        "weights": tables.weights,
        "smoothing": tables.smoothing,
    }
    write_block(store, key, arrays, metadata)


@lru_cache(maxsize=1)
def read_topics(store: Store, key: str, pipeline: Pipeline) -> TopicModel:
    """Read the topic model in the block at `key`. `pipeline` supplies its sensors and priors."""
    block = read_block(store, key)
    arrays = block.arrays
    metadata = block.metadata
    probabilities = np.split(arrays["tables"].astype(np.float64), metadata["starts"][1:-1])
    tables = Tables(
        tuple(probabilities), tuple(arrays["ties"]), tuple(metadata["weights"]), metadata["smoothing"]
    )
    bin_edges = dict(metadata["edges"])
    sensors = tuple(
        replace(sensor, edges=tuple(bin_edges[sensor.name])) if isinstance(sensor, Binned) else sensor
        for sensor in pipeline.sensors
    )
    direction = arrays.get("direction", np.zeros(0))
    return TopicModel(
        sensors, pipeline.priors, tables, arrays["centres"], arrays["floors"], arrays["numbers"], direction
    )


def write_categories(store: Store, key: str, model: CategoryModel) -> None:
    """Write the category `model`, with its tree, to the block at `key`."""
    digest_bytes = bytes.fromhex("".join(model.references.digests))
    arrays = {
        "digests": np.frombuffer(digest_bytes, np.uint8).reshape(-1, 16),
        "vectors": model.references.vectors,
        "rewards": model.references.rewards,
        "topics": model.references.topics,
        "splits": model.taxonomy.tree.splits,
        "leaves": model.taxonomy.leaves,
        "junk_leaves": model.taxonomy.junk,
        "groups": model.groups,
        "background": model.background,
        "numbers": model.category_numbers,
        "sums": model.mixture.sums,
        "sizes": model.mixture.sizes,
    }
    metadata = {
        "background_share": model.mixture.background_fraction,
        "mean_support": model.mixture.mean_support,
        "guided": model.is_constrained,
    }
    write_block(store, key, arrays, metadata)


@lru_cache(maxsize=1)
def read_categories(store: Store, key: str) -> CategoryModel:
    """Read the category model in the block at `key`."""
    block = read_block(store, key)
    arrays = block.arrays
    metadata = block.metadata
    digests = [row.tobytes().hex() for row in arrays["digests"]]
    is_junk = arrays["numbers"] < 0
    references = References(digests, arrays["vectors"], arrays["rewards"], arrays["topics"])
    taxonomy = Taxonomy(CategoryTree(arrays["splits"]), arrays["leaves"], arrays["junk_leaves"])
    mixture = Mixture(
        arrays["sums"], arrays["sizes"], metadata["background_share"], metadata["mean_support"], is_junk
    )
    return CategoryModel(
        references,
        taxonomy,
        arrays["groups"],
        arrays["background"],
        mixture,
        arrays["numbers"],
        metadata["guided"],
    )


def read_model(store: Store, model_keys: ModelKeys, pipeline: Pipeline) -> LearnedModel:
    """Read all the blocks of the model that `model_keys` identifies."""
    bank = read_bank(store, model_keys.bank)
    topics = read_topics(store, model_keys.topics, pipeline)
    if model_keys.tree:
        return LearnedModel(bank, topics, read_categories(store, model_keys.tree))
    if pipeline.has_tree:
        return LearnedModel(bank, topics, build_format_1_categories(bank, topics))
    return LearnedModel(bank, topics, None)

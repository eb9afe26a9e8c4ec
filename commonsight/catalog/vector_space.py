"""`VectorSpace`: the image vectors that categories are found from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Floats, normalize_vectors
from commonsight.catalog.shard_selection import ShardSelection, compute_table_order, group_by_shard
from commonsight.storage.blocks import read_block
from commonsight.storage.manifest import Manifest
from commonsight.storage.records import read_variable
from commonsight.storage.schema import decode_unit_vectors
from commonsight.storage.store import Store

# The fraction of the scene's direction that is removed from a fixed camera's frame. The remainder keeps
# frames in which nothing appears close together.
SCENE_REMOVAL_FRACTION = 0.7


@dataclass(frozen=True)
class VectorSpace:
    """The encoder's vector without any fixed scene, and then the second network's if `mean` is set."""

    embeddings: dict[str, str] = field(default_factory=dict)  # the key of each shard's second-network vectors
    mean: tuple[float, ...] = ()  # of the second network's vectors, which is subtracted from each

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the space of the model that `manifest` publishes."""
        if not manifest.embedding_mean:
            return cls()
        return cls(manifest.embeddings or {}, tuple(manifest.embedding_mean))

    @classmethod
    def from_sample(cls, store: Store, embeddings: dict[str, str], images: pd.DataFrame) -> Self:
        """Return the space of both networks, with the second centred on `images`."""

        def sum_embeddings(selection: ShardSelection) -> Array:
            shard_embeddings = read_variable(store, embeddings[selection.shard], "embedding")
            return np.asarray(shard_embeddings[selection.rows].sum(axis=0, dtype=float))

        shard_sums = store.map_concurrently(sum_embeddings, group_by_shard(images))
        mean = np.sum(shard_sums, axis=0) / len(images)
        return cls(embeddings, tuple(mean.round(5).tolist()))

    def read_shard_vectors(self, store: Store, selection: ShardSelection) -> Floats:
        """Return a vector for every row of the shard of `selection`, selected or not."""
        stored = read_block(store, selection.shard, ["vector"]).arrays["vector"]
        whole_shard = replace(selection, rows=list(range(len(stored))))
        return self.transform_rows(store, whole_shard, stored)

    def transform_rows(self, store: Store, selection: ShardSelection, stored: Array) -> Floats:
        """Return a vector for each row of `selection`, given the encoder's `stored` vectors of those rows."""
        vectors = decode_unit_vectors(stored)
        for index, row in enumerate(selection.rows):
            scene = selection.scenes.get(row)
            if scene is not None:
                scene_component = SCENE_REMOVAL_FRACTION * (vectors[index] @ scene) * scene
                vectors[index] = normalize_vectors(vectors[index] - scene_component)
        if not self.mean:
            return vectors
        shard_embeddings = read_variable(store, self.embeddings[selection.shard], "embedding")
        return self._concatenate(vectors, shard_embeddings[selection.rows])

    def read_vectors(self, store: Store, images: pd.DataFrame) -> Floats:
        """Return a vector for each row of `images`, in table order."""
        selections = group_by_shard(images)
        shard_vectors = store.map_concurrently(
            lambda selection: self.read_shard_vectors(store, selection)[selection.rows], selections
        )
        return np.concatenate(shard_vectors)[compute_table_order(selections)]

    def transform_arrays(self, arrays: Mapping[str, Array]) -> Floats:
        """Return a vector for each image in `arrays`. With no `embedding` array, the second half is zero."""
        vectors = decode_unit_vectors(arrays["vector"])
        if not self.mean:
            return vectors
        embeddings = arrays.get("embedding", np.tile(self.mean, (len(vectors), 1)))
        return self._concatenate(vectors, embeddings)

    def estimate_text_cosines(self, vectors: Floats, texts: Floats) -> Floats:
        """Return nearly exact second-network cosines of `vectors` with `texts`, of shape (images, texts)."""
        mean = np.array(self.mean, np.float32)
        # `vectors` keeps only each embedding's direction from the mean, so assume the typical distance.
        directions = normalize_vectors(vectors[:, -len(mean) :])
        typical_distance = np.sqrt(1 - min(float(mean @ mean), 1.0))
        embeddings = mean + typical_distance * directions
        return np.asarray(embeddings @ texts.T)

    def _concatenate(self, vectors: Floats, embeddings: Array) -> Floats:
        centred_embeddings = normalize_vectors(embeddings - np.array(self.mean))
        return normalize_vectors(np.hstack([vectors, centred_embeddings]))

"""Finding the stored images most similar to some images or a text, by exhaustive search."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import Floats, compute_offsets, normalize_vectors
from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.views import add_name_column
from commonsight.errors import UnreadableError, UsageError
from commonsight.settings import RuntimeSettings, Settings
from commonsight.sources import list_sources, read_items
lazy from commonsight.storage.weights import check_encoder, create_encoder, create_siglip
lazy from commonsight.vision.decoding import decode_image

# Shards read at once from an object store.
_READER_THREADS = 32


def search_by_images(snapshot: Snapshot, images: list[Any], top: int, weights: str | None) -> pd.DataFrame:
    """Return the `top` stored images most like `images`, best first, not counting `images` themselves."""
    vectors, rows = zip(*(_encode_query(snapshot, image, weights) for image in images), strict=True)
    query_vector = normalize_vectors(np.sum(vectors, axis=0))
    scores = compute_similarities(snapshot, query_vector)
    return _select_top(snapshot, scores.drop(np.concatenate(rows)), top)


def search_by_rows(snapshot: Snapshot, images: pd.DataFrame, top: int) -> pd.DataFrame:
    """Return what `search_by_images` does, for `images` that are rows of `snapshot.images`."""
    query_vector = normalize_vectors(read_vectors(snapshot, images).sum(axis=0))
    scores = compute_similarities(snapshot, query_vector)
    return _select_top(snapshot, scores.drop(images.index), top)


def search_by_text(snapshot: Snapshot, text: str, top: int, weights: str | None) -> pd.DataFrame:
    """Return the `top` stored images that best match `text`, without duplicates. This needs the index."""
    scores = compute_text_scores(snapshot, text, weights)
    return _select_top(snapshot, scores[snapshot.images.status != "duplicate"], top)


def compute_text_scores(snapshot: Snapshot, text: str, weights: str | None) -> pd.Series[float]:
    """Return the second network's cosine of `text` with each row of `snapshot.images`."""
    [vector] = create_siglip(RuntimeSettings(text_weights=weights)).encode_text([text])
    return compute_similarities(snapshot, vector, second=True)


def _select_top(snapshot: Snapshot, scores: pd.Series[float], top: int) -> pd.DataFrame:
    """Return the `top` images by `scores`, indexed as `snapshot.images` is."""
    if top < 1:
        raise UsageError(f"--top must be at least 1, not {top}")
    scores = scores.dropna().nlargest(top)
    matches = snapshot.images.loc[scores.index, ["path", "status", "category"]]
    matches.insert(1, "similarity", scores.to_numpy().clip(-1, 1).round(6))
    return add_name_column(matches, snapshot.names)


def compute_similarities(snapshot: Snapshot, vector: Floats, second: bool = False) -> pd.Series[float]:
    """Return the cosine of `vector` with each row of `snapshot.images`, or NaN for an unreadable one."""
    read_shard = snapshot.read_embeddings if second else snapshot.read_vectors
    with ThreadPoolExecutor(_READER_THREADS) as threads:
        map_shards = map if snapshot.store.is_local else threads.map
        shard_scores = list(map_shards(lambda shard: read_shard(shard) @ vector, snapshot.shards))
    images = snapshot.images
    # An unreadable image is in no shard. Its shard index is -1, which selects the NaN at the end.
    shard_indices = pd.Index(snapshot.shards).get_indexer(pd.Index(images.shard))
    shard_offsets = compute_offsets([len(values) for values in shard_scores])
    score_indices = shard_offsets[shard_indices] + images.row.to_numpy(np.int64, na_value=0)
    scores = np.concatenate([*shard_scores, [np.nan]])
    return pd.Series(scores[score_indices], images.index)


def _encode_query(snapshot: Snapshot, image: Any, weights: str | None) -> tuple[Floats, pd.Index[int]]:
    """Return the vector of `image`, and its rows if it is stored. A stored image is not encoded again."""
    images = snapshot.images
    path = image if isinstance(image, str) else None
    stored_rows = images[images.path == path]
    if len(stored_rows) and stored_rows.shard.notna().all() and not os.path.isfile(image):  # noqa: PTH113
        return read_vectors(snapshot, stored_rows)[0], stored_rows.index
    items = list_sources([image])
    if len(items) != 1:
        raise UsageError(f"{items.path.iloc[0]} is one of {len(items):,} images there; name a single image")
    try:
        [data] = read_items(items)
        if isinstance(data, UnreadableError):
            raise data
        copies = images[(images.digest == xxh3_128_hexdigest(data)) & images.shard.notna()]
        rows_with_locator = images.index[images.locator == items.locator.iloc[0]]
        query_rows = rows_with_locator.union(copies.index[copies.path == path])
        if len(copies):
            return read_vectors(snapshot, copies.head(1))[0], query_rows

        settings = Settings(snapshot.settings, RuntimeSettings(weights=weights))
        check_encoder(settings, snapshot.manifest.encoder)
        encoder = create_encoder(settings)
        [features] = encoder.encode([decode_image(data, encoder.side).image])
        return features.vector, query_rows
    except UnreadableError as error:
        raise UsageError(f"cannot read {items.path.iloc[0]}: {error}") from None

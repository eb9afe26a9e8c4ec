"""Reading the vectors, thumbnails and pixels of selected images, from their shards or their sources."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd
from PIL import Image
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import Floats
from commonsight.catalog.snapshot import Snapshot
from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources import read_items
from commonsight.storage.records import read_thumbnails
from commonsight.storage.store import Store
from commonsight.vision.decoding import decode_image
from commonsight.vision.previews import decode_thumbnail


def read_vectors(snapshot: Snapshot, images: pd.DataFrame, second: bool = False) -> Floats:
    """Return the first network's vector, or with `second` the other's, for each row. NaN if unreadable."""
    rows = images.row.to_numpy(np.int64, na_value=-1)
    read_shard_vectors = snapshot.read_embeddings if second else snapshot.read_vectors
    vectors = np.empty((len(images), 0), np.float32)
    for shard, members in images.groupby("shard").indices.items():
        stored = read_shard_vectors(str(shard))
        if not vectors.size:
            vectors = np.full((len(images), stored.shape[1]), np.nan, np.float32)
        vectors[members] = stored[rows[members]]
    return vectors


def read_image_thumbnails(snapshot: Snapshot, images: pd.DataFrame) -> list[bytes]:
    """Return the WebP thumbnail of each row of `images`. That of an unreadable image is empty."""
    rows = images.row.to_numpy(np.int64, na_value=-1)
    thumbnails = [b""] * len(images)
    for shard, members in images.groupby("shard").indices.items():
        stored = snapshot.read_thumbnails(str(shard))
        for member in members:
            thumbnails[member] = stored[rows[member]]
    return thumbnails


def read_source_images(images: pd.DataFrame, side: int, web: WebAccess) -> Iterator[Image.Image | None]:
    """Yield each of `images` decoded for a shorter side of `side`, or None if it is missing or changed."""
    contents = read_items(images, web)
    for digest, orientation, content in zip(images["digest"], images["orientation"], contents, strict=True):
        image = None
        if isinstance(content, bytes) and xxh3_128_hexdigest(content) == digest:
            with suppress(UnreadableError):
                image = decode_image(content, side, orientation).image
        yield image


def read_images_or_thumbnails(
    store: Store, images: pd.DataFrame, side: int, web: WebAccess
) -> Iterator[Image.Image]:
    """Yield each of `images` decoded from its source, or its thumbnail if that is missing or changed."""
    read_cached_thumbnails = lru_cache(1)(lambda shard: read_thumbnails(store, shard))
    source_images = read_source_images(images, side, web)
    for shard, row, image in zip(images["shard"], images["row"], source_images, strict=True):
        yield image or Image.fromarray(decode_thumbnail(read_cached_thumbnails(shard)[row]))

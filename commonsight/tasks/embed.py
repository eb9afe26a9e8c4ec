"""The stage "Embedding": the second network's vectors, in one block for each shard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image

from commonsight.base.arrays import Array, Floats
from commonsight.catalog.lookup import read_images_or_thumbnails
from commonsight.catalog.unique_images import SOURCE_COLUMNS, UniqueImages
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory
from commonsight.settings import Settings, UpdateRequest
from commonsight.storage.blocks import compute_block_key, read_block, read_block_if_valid, write_block
from commonsight.storage.schema import PATCH_COUNT_ARRAY, count_block_images, pack_records
from commonsight.storage.store import Store
from commonsight.storage.weights import create_encoder, create_siglip
from commonsight.tasks.extract import Encode, ReadResult, extract_items
from commonsight.vision.encoders.siglip.encoder import DIMENSIONS, IDENTITY
from commonsight.vision.features import Features


@dataclass(frozen=True)
class _EmbeddingJob:
    """The images of one shard. Those with an `old_block` already have a vector there, at `old_row`."""

    shard: str
    images: pd.DataFrame

    def __len__(self) -> int:
        return len(self.images)


def embed_shards(
    context: RunContext, request: UpdateRequest, inventory: Inventory, unique_images: UniqueImages
) -> dict[str, str] | None:
    """Return the key of each shard's block, or None if neither the model nor a search needs them."""
    store = context.store
    settings = context.settings
    manifest = inventory.previous
    if manifest.embeddings is None and not (settings.model.fused or request.index):
        return None
    previous_keys = manifest.embeddings or {}
    stored_keys = {shard: key for shard, key in previous_keys.items() if key == _compute_block_key(shard)}
    if any(shard not in stored_keys for shard in unique_images.shards):
        images = unique_images.table[[*SOURCE_COLUMNS, "previous_shard", "previous_row"]]
        pending = images.map(_select_pending_images, stored_keys)
        pending_images, has_new_images = pending.persist_with_metadata()
        if any(has_new_images):
            # Download once here, where the user can see it, for all local workers.
            create_siglip(settings.runtime).load_checkpoint()
        pending_images.map(_create_jobs).run_jobs("Embedding", _embed_shard, store, settings)
    return {shard: _compute_block_key(shard) for shard in unique_images.shards}


def _select_pending_images(images: pd.DataFrame, stored_keys: dict[str, str]) -> tuple[pd.DataFrame, bool]:
    """Return the images of shards that have no block, and whether any of them must be encoded."""
    images = images[~images["shard"].isin(stored_keys)]
    old_blocks = images["previous_shard"].map(stored_keys)
    images = images.assign(old_block=old_blocks, old_row=images["previous_row"])
    return images, bool(images["old_block"].isna().any())


def _create_jobs(images: pd.DataFrame) -> list[_EmbeddingJob]:
    return [_EmbeddingJob(str(shard), shard_images) for shard, shard_images in images.groupby("shard")]


def extract_with_embeddings(
    items: pd.DataFrame, settings: Settings, custom_encode: Encode | None = None
) -> tuple[list[ReadResult], dict[str, Array]]:
    """Return what `extract_items` does, with an `embedding` array if the model uses both networks."""
    siglip = create_siglip(settings.runtime)
    resized_images = []

    def retain_resized(images: Iterable[Image.Image]) -> Iterator[Image.Image]:
        for image in images:
            resized_images.append(image.resize((siglip.side, siglip.side), Image.Resampling.BILINEAR))
            yield image

    encode = custom_encode or create_encoder(settings).encode

    def encode_images(images: Iterable[Image.Image]) -> Iterator[Features]:
        return encode(retain_resized(images) if settings.model.fused else images)

    results, arrays = extract_items(items, settings, encode=encode_images)
    embedding_records = []
    if resized_images:
        embedding_records = [{"embedding": embedding} for embedding in siglip.encode(resized_images)]
    return results, arrays | pack_records(embedding_records)


def encode_stored_images(images: pd.DataFrame, store: Store, settings: Settings) -> Iterator[Floats]:
    """Yield the second network's vector for each of `images`, rows of the table of images."""
    encoder = create_siglip(settings.runtime)
    decoded_images: Iterator[Image.Image] = read_images_or_thumbnails(
        store, images, encoder.side, settings.runtime.web
    )
    return encoder.encode(decoded_images)


def _compute_block_key(shard: str) -> str:
    return compute_block_key("embeddings", shard, IDENTITY)


def _embed_shard(job: _EmbeddingJob, store: Store, settings: Settings) -> None:
    """Write the shard's embeddings, copying those that are stored and encoding the others."""
    key = _compute_block_key(job.shard)
    if read_block_if_valid(store, key):
        return
    image_count = count_block_images(read_block(store, job.shard, [PATCH_COUNT_ARRAY]).arrays)
    vectors = np.zeros((image_count, DIMENSIONS), np.float32)
    for old_key, moved_images in job.images.groupby("old_block"):
        stored = read_block(store, str(old_key), ["embedding"]).arrays["embedding"]
        vectors[moved_images["row"].to_numpy(int)] = stored[moved_images["old_row"].to_numpy(int)]
    new_images = job.images[job.images["old_block"].isna()]
    if len(new_images):
        vectors[new_images["row"].to_numpy(int)] = list(encode_stored_images(new_images, store, settings))
    write_block(store, key, pack_records([{"embedding": vector} for vector in vectors]))

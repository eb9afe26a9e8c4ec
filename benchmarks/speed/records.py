"""Build a store of synthetic features, in the state that a run leaves if it is killed after extraction.

Each record is a real image's features, subsampled to 6×6 patches, plus noise. Its thumbnail is noise too,
and one record in a hundred is a near copy of the one before it.
"""

import io
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import normalize_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.settings import Settings
from commonsight.sources import list_sources
from commonsight.storage.manifest import read_or_create_manifest
from commonsight.storage.records import to_arrays
from commonsight.storage.schema import pack_records
from commonsight.storage.store import Store
from commonsight.tasks.extract import SHARD_SIZES, write_shard
from commonsight.vision.features import Features, create_grid_frames

GRID = (6, 6)
SHARD_SIZE = SHARD_SIZES[1]
NOISE = 0.8  # against a vector's length of 1, so that two records of one image are seldom candidate copies
COPY_EVERY = 100


def synthesize_records(
    real_store: Path, root: Path, numbers: range, image_path: Path | None = None
) -> tuple[Path, Path]:
    """Append the records `numbers` to a list file and a store under `root`, and return both paths.

    The image files are written only if `image_path` gives their content.
    """
    root.mkdir(parents=True, exist_ok=True)
    listing, new_listing, store = root / "images.txt", root / "new.txt", root / "store"
    names = [f"images/{index // 1000:04}/{index:07}.jpg" for index in numbers]
    new_listing.write_text("".join(f"{name}\n" for name in names))
    with listing.open("a") as file:
        file.write(new_listing.read_text())
    digests = []
    content = image_path.read_bytes() if image_path else b""
    for name in names:
        data = content + name.encode()
        digests.append(xxh3_128_hexdigest(data))
        if image_path:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
    read_or_create_manifest(Store(str(store)))
    width, height = Image.open(image_path).size if image_path else (300, 300)
    items = list_sources([new_listing])[["locator", "version"]].assign(
        digest=digests, width=width, height=height
    )
    snapshot = Snapshot.open(str(real_store))
    templates = [
        _subsample_features(features)
        for shard in snapshot.shards
        for features in snapshot.read_features(shard)
    ]
    spans = [
        (numbers[offset], items[offset : offset + 50 * SHARD_SIZE])
        for offset in range(0, len(items), 50 * SHARD_SIZE)
    ]
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write_shards, Store(str(store)), templates), spans))
    return listing, store


def _subsample_features(features: Features) -> dict:
    lines = (
        np.linspace(0, count - 1, side).round().astype(int)
        for count, side in zip(features.grid, GRID, strict=True)
    )
    patch_indices = np.arange(len(features.frames)).reshape(features.grid)[np.ix_(*lines)].ravel()
    saliency = features.saliency[patch_indices]
    return vars(features) | {
        "descriptors": features.descriptors[patch_indices],
        "affinity": features.affinity[patch_indices],
        "saliency": saliency / saliency.mean(),
        "frames": create_grid_frames(GRID, (300, 300)),
        "grid": GRID,
    }


def _write_shards(store: Store, templates: list[dict], span: tuple[int, pd.DataFrame]) -> None:
    rng = np.random.default_rng(span[0])
    thumbnails = [_make_thumbnail(rng) for _ in range(1_024)]
    for start in range(0, len(span[1]), SHARD_SIZE):
        results = span[1][start : start + SHARD_SIZE].to_dict("records")
        records, previews = [], []
        for row, result in enumerate(results):
            result.update(orientation=1, blank=False, row=row)
            if row % COPY_EVERY != COPY_EVERY - 1:
                template = templates[rng.integers(len(templates))]
                noise = NOISE * normalize_vectors(rng.standard_normal(len(template["vector"]), np.float32))
                record = Features(**template | {"vector": normalize_vectors(template["vector"] + noise)})
                preview = {
                    "signature": rng.integers(256, size=(16, 16)),
                    "thumbnail": thumbnails[rng.integers(len(thumbnails))],
                }
            records.append(record)
            previews.append(preview)
        write_shard(store, Settings(), results, to_arrays(records) | pack_records(previews))


def _make_thumbnail(rng: np.random.Generator) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(file, "WEBP")
    return np.frombuffer(file.getvalue(), np.uint8)

"""Everything that differs between store format 1 and the current format.

The upgrade happens in memory, as each part of a store is read, so opening a store writes nothing. The next
run that changes the store publishes it in the current format. Format 2 was never released, and is refused.

Data that format 1 did not record reads as absent, which other modules handle without knowing the format:

- `Manifest.tree_key` is None. A run that needs the category tree fits a new model.
- `Manifest.location` is None, and `Manifest.mount_points` is empty. `catalog` infers both from the sources.
- The columns that were added to the images table are null. The next run computes the quality measures.
- There is no checksum file for results.csv. Compare it with `FORMAT_1_RESULT_COLUMNS` of the images table.
"""

import re
from typing import Any

import numpy as np
lazy import pandas as pd

from commonsight.base.arrays import Array
from commonsight.errors import CommonsightError
from commonsight.storage.schema import VERSION
lazy from commonsight.clustering.categories import Taxonomy
lazy from commonsight.clustering.category_model import CategoryModel, References, quantise_vectors
lazy from commonsight.clustering.mixture import Mixture
lazy from commonsight.clustering.tree import CategoryTree
lazy from commonsight.topics.model import TopicModel
lazy from commonsight.vision.matching.exemplars import ExemplarBank

FORMAT_1_RESULT_COLUMNS = [
    *("path", "status", "category", "score", "rank"),
    *("x0", "y0", "x1", "y1", "angle", "duplicate_of", "reason"),
]

# Format 1 does not record its encoder. These values reconstruct the identity from its settings.
_DINO_CHECKPOINT = ["facebook/dinov2-with-registers-small", "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"]
_DINO_PATCH_COUNTS = {"normal": 256, "high": 576}
# A secret query parameter whose value has been replaced by a hash.
_HASHED_PARAMETER = r"[^?&;]+=~[0-9a-f]{12}&?"


def upgrade_store(url: str, stored_manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Return `stored_manifest`, the JSON of a store of format `version`, with the current format's keys.

    Raise `CommonsightError`, naming the store's `url`, if the format is not supported.
    """
    if version == VERSION:
        return stored_manifest
    if version > VERSION:
        raise CommonsightError(f"{url} has store format {version}; upgrade commonsight to open it")
    if version != 1:
        raise CommonsightError(
            f"{url} has store format {version}, which was never released and cannot be opened; "
            "run `commonsight discover` with a new --store"
        )
    upgraded = {"bank" if key == "guide" else key: value for key, value in stored_manifest.items()}
    # In format 1 a table is one file, not a list of partitions.
    upgraded["tables"] = {name: [key] for name, key in stored_manifest["tables"].items()}
    upgraded["encoder"] = _infer_encoder_identity(stored_manifest["settings"])
    return upgraded


def _infer_encoder_identity(settings: dict[str, Any]) -> list[str]:
    if not settings:
        return []
    patch_count = _DINO_PATCH_COUNTS[settings["quality"]]
    identities = {
        "dino": [*_DINO_CHECKPOINT, f"{patch_count} patches, heads 2+5, small.safetensors"],
        "sift": ["", "sift-1", settings["regions"]],
    }
    return identities[settings["features"]]


def upgrade_arrays(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return a block's `arrays` in the current format: `verdict` gains its fourth column, a leaf of -1."""
    verdicts = arrays.get("verdict")
    if verdicts is None or verdicts.shape[1] == 4:
        return arrays
    leaves = np.full((len(verdicts), 1), -1)
    return arrays | {"verdict": np.concatenate([verdicts, leaves], axis=1)}


def build_format_1_categories(bank: ExemplarBank, topics: TopicModel) -> CategoryModel:
    """Build a category model for a store of format 1, which has no category tree.

    Each group of `topics` is one category, and the exemplars of `bank` are the reference images. The mean
    support is set to almost 0, so the mixture assigns nothing to the background, and the thresholds of
    `topics` alone decide which images are off topic.
    """
    groups = (bank.vectors @ topics.centres.T).argmax(axis=1)
    is_junk = topics.category_numbers < 0
    references = References(bank.digests, quantise_vectors(bank.vectors), np.ones(len(groups)), groups)
    taxonomy = Taxonomy(CategoryTree(np.zeros(len(is_junk) - 1)), groups, is_junk)
    mixture = Mixture(topics.centres, np.ones(len(is_junk)), 0.0, 1e-6, is_junk)
    background = is_junk[groups].astype(float)
    return CategoryModel(references, taxonomy, groups, background, mixture, topics.category_numbers)


def drop_superseded_urls(inputs: pd.DataFrame, run: int) -> pd.DataFrame:
    """Drop each earlier row of `inputs` for `a.jpg` if `run` adds `a.jpg?code=~HASH` with the same digest.

    Format 1 removed a secret query parameter, where the current format stores its hash, so the two rows
    are of one URL.
    """
    is_added = inputs["added"] == run
    added_rows = inputs[is_added & inputs["source"].str.contains(_HASHED_PARAMETER)]
    if added_rows.empty:
        return inputs
    format_1_urls = [re.sub(_HASHED_PARAMETER, "", source).rstrip("?&") for source in added_rows["source"]]
    format_1_keys = list(zip(format_1_urls, added_rows["digest"], strict=True))
    is_superseded = pd.MultiIndex.from_frame(inputs[["source", "digest"]]).isin(format_1_keys)
    return inputs[~is_superseded | is_added].reset_index(drop=True)

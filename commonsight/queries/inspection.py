"""Inspecting stored images: their correspondences, and the papers' plots of them.

An image is passed as its one row of `Snapshot.images`.
"""

from typing import get_args

import numpy as np
import pandas as pd
from PIL import Image

from commonsight.base.arrays import Floats, Ints
from commonsight.catalog.snapshot import Snapshot
from commonsight.errors import CommonsightError, UnreadableError, UsageError
from commonsight.pipelines import create_pipeline
from commonsight.report import plots
from commonsight.sources import read_items
from commonsight.storage.models import read_bank
from commonsight.vision.decoding import decode_image
from commonsight.vision.features import Features


def find_correspondences(snapshot: Snapshot, image: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Return the one-to-one patch matches of `image` and `other`, in pixels, most confident first."""
    patches, pairs, confidence = _match_images(snapshot, image, other)
    sides = [int(row[["width", "height"]].to_numpy().max()) for row in (image, other)]
    table = pd.DataFrame(pairs * np.repeat(sides, 2), columns=["x", "y", "other_x", "other_y"])
    return table.assign(confidence=confidence, patch=patches[0], other_patch=patches[1])


def plot_image(snapshot: Snapshot, image: pd.DataFrame, kind: str, other: pd.DataFrame | None) -> Image.Image:
    """Return the papers' plot `kind` of `image`. Only "matches" uses `other`."""
    if kind not in get_args(plots.PlotKind):
        raise UsageError(f"a picture's kind is one of {', '.join(get_args(plots.PlotKind))}, not {kind!r}")
    shard_predictions = snapshot.read_predictions(image["shard"].iloc[0])
    predictions = shard_predictions[int(image["row"].iloc[0])]
    if kind == "matches":
        if other is None:
            stored = snapshot.images.drop_duplicates("digest").set_index("digest", drop=False)
            partners = [digest for digest, _ in predictions.matches if digest in stored.index]
            if not partners:
                raise UsageError("none of this image's exemplars is in the store; name the other image")
            other = stored.loc[partners[:1]]
        source_image = _read_source_image(image)
        other_source_image = _read_source_image(other)
        _, pairs, _ = _match_images(snapshot, image, other)
        return plots.draw_matches(source_image, other_source_image, pairs)
    if kind == "pose":
        if np.isnan(predictions.pose[0]):
            raise UsageError("only --model tsi and --model rtsi give a pose")
        return plots.draw_pose(_read_source_image(image), predictions)
    if kind == "ellipses":
        return plots.draw_ellipses(_read_source_image(image), predictions)
    patch_values = predictions.reward if kind == "reward" else predictions.posterior
    return plots.draw_heat_map(_read_source_image(image), predictions, patch_values)


def _match_images(snapshot: Snapshot, *rows: pd.DataFrame) -> tuple[Ints, Floats, Floats]:
    """Return the matched patch indices (2, n), their positions (n, 4) and confidences (n,) for two `rows`."""
    if not snapshot.manifest.bank_key:
        raise UsageError("this store has no model, since none of its images shows anything")
    bank = read_bank(snapshot.store, snapshot.manifest.bank_key)
    features, other_features = (_read_features(snapshot, row) for row in rows)
    descriptors = bank.codebook.project(features.descriptors)
    other_descriptors = bank.codebook.project(other_features.descriptors)
    similarity = descriptors @ other_descriptors.T
    matches = create_pipeline(snapshot.settings).match_pair(similarity, features, other_features)

    accepted = np.flatnonzero(matches.is_accepted)
    order = accepted[np.argsort(-matches.confidence[accepted], kind="stable")]
    patches = matches.image_patches[order]
    other_patches = matches.exemplar_patches[order]
    pairs = np.hstack([features.positions[patches], other_features.positions[other_patches]])
    return np.array([patches, other_patches]), pairs, matches.confidence[order]


def _read_features(snapshot: Snapshot, image: pd.DataFrame) -> Features:
    return snapshot.read_features(image["shard"].iloc[0], [int(image["row"].iloc[0])])[0]


def _read_source_image(row: pd.DataFrame) -> Image.Image:
    [data] = read_items(row)
    if isinstance(data, UnreadableError):
        raise CommonsightError(f"{row['path'].iloc[0]} cannot be read from its source: {data}")
    return decode_image(data, plots.PLOT_SIZE, row["orientation"].iloc[0]).image

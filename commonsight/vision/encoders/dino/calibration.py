"""Measure DINOv2's int8 ranges and the PCA of its patch tokens, on unlabelled images.

Both ship with the package and are never refitted, so an image's features depend only on that image.
"""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from commonsight.base.arrays import Floats, normalize_vectors
from commonsight.vision.encoders.dino.encoder import Preset
from commonsight.vision.encoders.dino.patches import choose_grid, extract_patch_pixels, resample_embedding
from commonsight.vision.encoders.dino.transformer import PREFIX_TOKEN_COUNT, Transformer, Weights
from commonsight.vision.encoders.engines.calibration import measure_ranges

PCA_DIMENSIONS = 64  # More preserve finer detail; the store's size and the matching time grow with it.


def calibrate_encoder(weights: Weights, preset: Preset, images: Iterable[Image.Image]) -> dict[str, Floats]:
    """Return each int8 layer's input range by name, and the PCA of the patch tokens under "projection".

    The PCA has shape (1 + PCA_DIMENSIONS, width): the mean, followed by one axis per row.
    """
    images_with_grids = ((image, choose_grid(image.size, preset.max_patch_count)) for image in images)
    inputs = (
        (extract_patch_pixels(image, grid), resample_embedding(weights.position_embedding, grid))
        for image, grid in images_with_grids
    )
    ranges, tokens = measure_ranges(Transformer(weights, preset.affinity_heads), inputs)
    sample = np.concatenate(
        [normalize_vectors(image_tokens[PREFIX_TOKEN_COUNT::3]) for image_tokens in tokens]
    )
    axes = np.linalg.eigh(np.cov(sample.T))[1][:, ::-1][:, :PCA_DIMENSIONS]
    projection = np.vstack([sample.mean(axis=0), axes.T]).astype(np.float16)
    return ranges | {"projection": projection}

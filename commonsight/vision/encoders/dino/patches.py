"""Convert an image to DINOv2's input, and DINOv2's output to `Features`."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from PIL import Image

from commonsight.base.arrays import Array, Floats, normalize_vectors
from commonsight.vision.encoders.dino.transformer import PATCH_SIDE, PREFIX_TOKEN_COUNT
from commonsight.vision.encoders.engines.operations import Input, Network
from commonsight.vision.features import Features, create_grid_frames

# A more elongated image is resized to this ratio. Higher leaves fewer patches across the shorter side.
MAX_ASPECT_RATIO = 3.0
AFFINITY_RANK = 16  # Higher approximates the attention more closely, and enlarges the store.
# Quantisation steps. Coarser steps compress better, and lose precision.
DESCRIPTOR_STEP = 1 / 24
AFFINITY_STEP = 1 / 40
SALIENCY_STEP = 1 / 8  # of log2(saliency)


def choose_grid(size: tuple[int, int], max_patch_count: int) -> tuple[int, int]:
    """Return (rows, columns) of at most `max_patch_count` nearly square patches over `size`.

    `size` is the image's (width, height).
    """
    aspect_ratio = min(max(size) / min(size), MAX_ASPECT_RATIO)
    short_count = round((max_patch_count / aspect_ratio) ** 0.5)
    long_count = max_patch_count // short_count
    return (short_count, long_count) if size[0] >= size[1] else (long_count, short_count)


def extract_patch_pixels(image: Image.Image, grid: tuple[int, int]) -> Array:
    """Resize `image` to `grid`, and return its pixels minus 128 as int8, (patch_count, 3 × PATCH_SIDE²)."""
    row_count, column_count = grid
    resized = image.resize((column_count * PATCH_SIDE, row_count * PATCH_SIDE), Image.Resampling.BICUBIC)
    pixels: Array = np.asarray(resized) ^ np.uint8(128)  # Viewed as int8, this subtracts 128.
    patches = pixels.view(np.int8).reshape(row_count, PATCH_SIDE, column_count, -1).swapaxes(1, 2)
    return patches.reshape(row_count * column_count, -1)


def resample_embedding(embedding: Floats, grid: tuple[int, int]) -> Floats:
    """Resample the position `embedding`, (side, side, width), to `grid`. Return (patch_count, width).

    The interpolation is antialiased bicubic, as in training.
    """
    identity = Image.fromarray(np.eye(len(embedding), dtype=np.float32))
    row_weights, column_weights = (
        np.asarray(identity.resize((len(embedding), count), Image.Resampling.BICUBIC)) for count in grid
    )
    resampled: Floats = column_weights @ np.tensordot(row_weights, embedding, 1)
    return resampled.reshape(grid[0] * grid[1], -1)


class PatchExtractor:
    """Runs `network` on images, and converts its outputs to `Features`.

    `projection` is the PCA of the patch tokens: their mean, followed by one axis per row.
    """

    def __init__(self, network: Network, embedding: Floats, projection: Floats, max_patch_count: int) -> None:
        self._network = network
        self._max_patch_count = max_patch_count
        self._get_embedding = lru_cache(maxsize=None)(lambda grid: resample_embedding(embedding, grid))
        self._axes = projection[1:].T.astype(np.float32)
        self._projected_mean = projection[0].astype(np.float32) @ self._axes

    def __call__(self, images: Iterable[Image.Image]) -> Iterator[Features]:
        """Yield the features of each of `images`, in order."""
        sizes: deque[tuple[int, int]] = deque()  # The network reads ahead, and the images are discarded.

        def generate_inputs() -> Iterator[Input]:
            for image in images:
                sizes.append(image.size)
                grid = choose_grid(image.size, self._max_patch_count)
                yield extract_patch_pixels(image, grid), self._get_embedding(grid)

        for tokens, class_attention, attention in self._network(generate_inputs()):
            size = sizes.popleft()
            grid = choose_grid(size, self._max_patch_count)
            tokens = normalize_vectors(tokens)
            saliency = (
                class_attention[0, PREFIX_TOKEN_COUNT:] / class_attention[0, PREFIX_TOKEN_COUNT:].mean()
            )
            descriptors = tokens[PREFIX_TOKEN_COUNT:] @ self._axes - self._projected_mean
            pooled_patches = normalize_vectors(saliency @ tokens[PREFIX_TOKEN_COUNT:])
            yield Features(
                descriptors=_quantise_values(descriptors, DESCRIPTOR_STEP),
                frames=create_grid_frames(grid, size),
                saliency=2 ** _quantise_values(np.log2(saliency + 1e-4), SALIENCY_STEP),
                vector=normalize_vectors(np.concatenate([tokens[0], pooled_patches])),
                grid=grid,
                affinity=_quantise_values(compute_affinity_factor(attention), AFFINITY_STEP),
            )


def compute_affinity_factor(attention: Floats) -> Floats:
    """Return E, (patch_count, AFFINITY_RANK), such that E Eᵀ approximates the patches' attention affinity.

    `attention` has shape (patch_count, token_count). The affinity of two patches is the Bhattacharyya
    coefficient of their rows.
    """
    roots = np.sqrt(attention)
    basis = roots[np.linspace(0, len(roots) - 1, AFFINITY_RANK + 8).astype(int)].T
    for _ in range(2):  # subspace iteration
        basis = np.linalg.qr(roots.T @ (roots @ basis))[0]
    projected = roots @ basis
    factor: Floats = projected @ np.linalg.eigh(projected.T @ projected)[1][:, -AFFINITY_RANK:]
    return factor


def _quantise_values(values: Floats, step: float) -> Floats:
    quantised: Floats = np.rint(values / step) * step
    return quantised

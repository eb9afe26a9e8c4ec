"""Test whether two images are copies: equal everywhere and in colour, up to size, quality and exposure."""

import cv2
import numpy as np

from commonsight.base.arrays import Array, Pixels

# The longer side at which source images are compared. It resolves one changed digit on a printed page.
COMPARISON_SIDE = 1_024
# Multipliers of every tolerance below. Higher accepts stronger compression, and misses smaller edits.
SOURCE_NOISE = 1.5
THUMBNAIL_NOISE = 2.5  # thumbnails are far more compressed than source images
_SMOOTH_TOLERANCE = 12  # the allowed residual in smooth regions, in grey levels, at full dynamic range
_MIN_DYNAMIC_RANGE = 64  # grey levels. That tolerance scales with the image's range, down to this one
# Resampling adds to the residual at edges. These fractions of the local contrast are also allowed.
_LUMINANCE_TOLERANCE = 0.2
_COLOUR_TOLERANCE = 0.1
_TONE_BIN_WIDTH = 8  # grey levels between the points of the tone curve


def is_same_image(first: Pixels, second: Pixels, noise: float) -> bool:
    """Return whether one tone curve, shared by the channels, maps either RGB image to the other.

    `first` and `second` have shape (height, width, 3) and may differ in size. `noise` scales the tolerances.
    """
    size = np.minimum(first.shape[1::-1], second.shape[1::-1])
    size = np.ceil(size * min(COMPARISON_SIDE / size.max(), 1)).astype(int).tolist()
    first_blurred, second_blurred = (
        cv2.GaussianBlur(cv2.resize(image, size, interpolation=cv2.INTER_AREA), (5, 5), 1)
        for image in (first, second)
    )
    if _is_tone_mapped(first_blurred, second_blurred, noise):
        return True
    return _is_tone_mapped(second_blurred, first_blurred, noise)


def _is_tone_mapped(source: Array, target: Array, noise: float) -> bool:
    """Return whether the fitted tone curve maps `source` to `target` within tolerance at every pixel."""
    residual = cv2.LUT(source, _fit_tone_curve(source, target)) - target
    smooth_tolerance = _SMOOTH_TOLERANCE * max(int(np.ptp(target)), _MIN_DYNAMIC_RANGE) / 255
    contrast = _compute_local_contrast(cv2.cvtColor(target, cv2.COLOR_RGB2GRAY), 5)
    luminance_error = np.abs(cv2.cvtColor(residual, cv2.COLOR_RGB2GRAY))
    if (luminance_error > noise * (smooth_tolerance + _LUMINANCE_TOLERANCE * contrast)).any():
        return False
    # Compression subsamples chroma, so compare colour at a lower resolution than luminance.
    contrast = np.maximum.reduce(cv2.split(_compute_local_contrast(target, 9)))[..., None]
    colour_error = np.abs(cv2.GaussianBlur(residual, (11, 11), 2.5))
    return bool((colour_error <= noise * (smooth_tolerance + _COLOUR_TOLERANCE * contrast)).all())


def _fit_tone_curve(source: Array, target: Array) -> Array:
    """Return a non-decreasing lookup table, (256,), from `source` levels to mean `target` levels."""
    stride = 7 if source.size > 10_000 else 1  # 7 is coprime to 3, so every channel is sampled.
    source_levels = source.ravel()[::stride]
    target_levels = target.ravel()[::stride]
    bins = source_levels // _TONE_BIN_WIDTH
    counts = np.bincount(bins)
    is_occupied = counts > 0
    source_means = np.bincount(bins, source_levels)[is_occupied] / counts[is_occupied]
    target_means = np.bincount(bins, target_levels)[is_occupied] / counts[is_occupied]
    curve = np.interp(np.arange(256), source_means, np.maximum.accumulate(target_means))
    return np.asarray(curve, np.float32)


def _compute_local_contrast(image: Array, window_side: int) -> Array:
    """Return the maximum minus the minimum of each channel, in a square window centred on each pixel."""
    window = np.ones((window_side, window_side), np.uint8)
    return cv2.morphologyEx(image, cv2.MORPH_GRADIENT, window).astype(np.float32)

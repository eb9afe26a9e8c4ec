"""Flag images of poor quality relative to their collection: blurry, dark, bright, small or flat."""

from typing import NamedTuple

import numpy as np
lazy import cv2

from commonsight.base.arrays import Bools, Floats, Pixels


class Threshold(NamedTuple):
    """An image is flagged if its value is below `fraction` × min(the collection's median, `typical_value`).

    The median keeps a collection of night photographs from being flagged entirely. `typical_value` keeps a
    typical image from being flagged in a collection of exceptional quality.
    """

    fraction: float
    typical_value: float

    def is_below(self, values: Floats, collection_values: Floats) -> Bools:
        """Return a mask of the `values` that are below the threshold for `collection_values`."""
        median = np.median(collection_values) if len(collection_values) else 0
        return values < self.fraction * min(median, self.typical_value)


class QualityMeasures(NamedTuple):
    """The measurements that determine the flags. Each is a scalar or has shape (image_count,)."""

    sharpness: Floats  # of the strongest edges
    darkest: Floats  # the TAIL_FRACTION quantile of the pixel levels
    lightest: Floats  # the 1 - TAIL_FRACTION quantile
    side: Floats  # the square root of the full-size image's pixel count


# A higher fraction flags more images.
THRESHOLDS = {
    "blurry": Threshold(0.45, 0.85),
    "dark": Threshold(0.4, 240),
    "bright": Threshold(0.4, 240),
    "small": Threshold(0.5, 256),
    "flat": Threshold(0.2, 230),
}
FLAGS = tuple(THRESHOLDS)
# The fraction of pixels ignored at each extreme. Higher ignores larger lamps, but also small objects.
TAIL_FRACTION = 0.005


def measure_quality(thumbnail: Pixels) -> tuple[float, float, float]:
    """Return the sharpness, the darkest level and the lightest level of an RGB `thumbnail`.

    Sharpness is the peak absolute Laplacian divided by the peak contrast in a 9×9 window. It is independent
    of exposure, and is not reduced by a blurred background behind a sharp object.
    """
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    tail_count = max(int(TAIL_FRACTION * grey.size), 1)
    laplacian = np.abs(cv2.Laplacian(grey, cv2.CV_16S))
    contrast = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((9, 9), np.uint8)).astype(np.int16)
    peak_laplacian = np.partition(laplacian, -tail_count, axis=None)[-tail_count]
    peak_contrast = np.partition(contrast, -tail_count, axis=None)[-tail_count]
    histogram = cv2.calcHist([thumbnail.reshape(len(thumbnail), -1)], [0], None, [256], [0, 256])
    cumulative_counts = np.cumsum(histogram)
    quantiles = np.array([TAIL_FRACTION, 1 - TAIL_FRACTION])
    darkest, lightest = np.searchsorted(cumulative_counts, cumulative_counts[-1] * quantiles)
    return float(peak_laplacian / max(peak_contrast, 1)), float(darkest), float(lightest)


def compute_flags(images: QualityMeasures, collection: QualityMeasures) -> dict[str, Bools]:
    """Return a mask of `images` for each flag, with thresholds relative to `collection`.

    A dark or bright image is not also flagged as flat, and none of those three is also flagged as blurry.
    """
    values = _compute_flag_values(images)
    collection_values = _compute_flag_values(collection)
    masks = {
        name: threshold.is_below(values[name], collection_values[name])
        for name, threshold in THRESHOLDS.items()
    }
    masks["flat"] &= ~(masks["dark"] | masks["bright"])
    masks["blurry"] &= ~(masks["dark"] | masks["bright"] | masks["flat"])
    return masks


def _compute_flag_values(measures: QualityMeasures) -> dict[str, Floats]:
    """Return the value that each flag's threshold applies to. Lower values mean poorer quality."""
    sharpness, darkest, lightest, side = measures
    return {
        "blurry": sharpness,
        "dark": lightest,
        "bright": 255 - darkest,
        "small": side,
        "flat": lightest - darkest,
    }

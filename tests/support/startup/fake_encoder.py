"""A deterministic grid `Encoder` that needs no weights. Tests select it with `features="fake"`.

It segments the object of a synthetic image by its sharp outline, and classifies the silhouette by shape.
Any other image is treated as junk. Use it wherever a test is not about the quality of the features.
"""

from functools import cache

import cv2
import numpy as np
from PIL import Image

from commonsight.vision.encoders.base import Encoder, Identity
from commonsight.vision.features import Features, create_grid_frames

WORKING_SIDE = 256  # Images are resized to this longer side, in pixels.
GRID_SIDES = {"fast": 8, "normal": 10, "high": 12}
DESCRIPTOR_DIMENSIONS, VECTOR_DIMENSIONS, AFFINITY_RANK = 64, 256, 16
# The minimum difference between a pixel and its blurred neighbourhood on an outline. Scenery is smoother.
EDGE_THRESHOLD = 10
# The mean of `measure_shape` for each kind in `commonsight.synthetic`.
SHAPE_PROTOTYPES = {
    "fish": (1.22, 0.78, 0.59),
    "house": (-0.06, 0.91, 0.75),
    "car": (1.39, 0.85, 0.70),
    "balloon": (-0.76, 0.92, 0.67),
    "flower": (0.0, 0.84, 0.66),
}
SHAPE_SCALES = (0.1, 0.01, 0.013)  # The standard deviation of each measure within a kind.


class FakeEncoder(Encoder):
    layout = "grid"

    @property
    def identity(self):
        return Identity("", "fake-1", self.quality)

    @property
    def side(self):
        return WORKING_SIDE

    def encode(self, images):
        return (extract_features(image, GRID_SIDES[self.quality]) for image in images)


def extract_features(image, grid_side):
    """Return the `Features` of `image` on a grid of `grid_side` by `grid_side` patches."""
    scale = WORKING_SIDE / max(image.size)
    size = [max(1, round(length * scale)) for length in image.size]
    pixels = np.asarray(image.convert("RGB").resize(size, Image.Resampling.BOX))
    mask, kind_index = segment_object(pixels)

    grid = grid_side, grid_side
    coverage = cv2.resize(mask.astype(np.float32), grid, interpolation=cv2.INTER_AREA).reshape(-1, 1)
    colours = cv2.resize(pixels, grid, interpolation=cv2.INTER_AREA).reshape(-1, 3) / 255
    patch_colours = np.cos(4 * colours @ create_projection(3, DESCRIPTOR_DIMENSIONS))
    descriptors = normalize_rows(patch_colours)
    # The image's own component is a random projection of its thumbnail, so that only copies are close.
    thumbnail = (colours - 0.99 * colours.mean(axis=0)).ravel() + 1e-6  # Nonzero even for a blank image.
    projected = normalize_rows(thumbnail) @ create_projection(colours.size, VECTOR_DIMENSIONS)
    vector = normalize_rows(np.sin(3 * projected))
    if kind_index is not None:
        kind_descriptor = normalize_rows(create_projection(8, DESCRIPTOR_DIMENSIONS)[kind_index])
        descriptors = normalize_rows(descriptors + 2 * coverage * kind_descriptor)
        kind_vector = normalize_rows(create_projection(8, VECTOR_DIMENSIONS)[kind_index])
        vector = normalize_rows(vector + 1.5 * kind_vector)

    saliency = 0.1 + coverage.ravel()
    affinity = np.hstack([coverage, 1 - coverage, 0.2 * descriptors[:, : AFFINITY_RANK - 2]])
    return Features(
        descriptors=descriptors.astype(np.float32),
        frames=create_grid_frames(grid, image.size),
        saliency=saliency / saliency.mean(),
        vector=vector.astype(np.float32),
        grid=grid,
        affinity=normalize_rows(affinity).astype(np.float32),
    )


def segment_object(pixels):
    """Return the object's mask and its index in `SHAPE_PROTOTYPES`, or an empty mask and None for junk."""
    mask = np.zeros(pixels.shape[:2], np.uint8)
    contour = find_outline(pixels)
    if contour is None:
        return mask, None
    deviations = (measure_shape(contour) - np.array([*SHAPE_PROTOTYPES.values()])) / SHAPE_SCALES
    return cv2.fillPoly(mask, [contour], 1), int(np.linalg.norm(deviations, axis=1).argmin())


def find_outline(pixels):
    """Return the largest sharp contour in `pixels`, or None if it is too small or too large for an object."""
    detail = cv2.absdiff(pixels, cv2.GaussianBlur(pixels, (0, 0), 1)).max(axis=2)
    edges = cv2.dilate((detail > EDGE_THRESHOLD).astype(np.uint8), np.ones((3, 3), np.uint8))
    contours, _ = cv2.findContours(edges, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    _, _, width, height = cv2.boundingRect(contour)
    extent = max(width / edges.shape[1], height / edges.shape[0])
    return contour if extent < 0.82 and cv2.contourArea(contour) > 0.04 * edges.size else None


def measure_shape(contour):
    """Return a contour's log ratio of horizontal to vertical spread, its solidity and its rectangularity."""
    moments = cv2.moments(contour)
    _, (width, height), _ = cv2.minAreaRect(contour)
    hull_area = cv2.contourArea(cv2.convexHull(contour))
    elongation = np.log(moments["mu20"] / moments["mu02"])
    return np.array([elongation, moments["m00"] / hull_area, moments["m00"] / (width * height)])


@cache
def create_projection(input_dimensions, output_dimensions):
    """Return a fixed Gaussian matrix of shape (input_dimensions, output_dimensions)."""
    return np.random.default_rng(input_dimensions).normal(size=(input_dimensions, output_dimensions))


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

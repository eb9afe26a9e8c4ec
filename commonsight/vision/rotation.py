"""Recognise rotated objects with features that are not rotation invariant, by encoding several rotations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops

from commonsight.base.arrays import Floats
from commonsight.vision.features import Features

ANGLES = range(0, 360, 45)  # in degrees. Each angle costs one encoding of the image
# A margin is cropped if it is within this many levels of the corner pixel. Higher may crop faint objects.
MARGIN_TOLERANCE = 16


@dataclass(frozen=True)
class RotatedView:
    """The map from a rotated, cropped copy of an image (the view) back to the image.

    A point p of the view is at `linear @ p + translation` in the image. Coordinates in each are in units of
    its own longer side.
    """

    angle: int  # the clockwise rotation that was applied to the image, in degrees
    linear: Floats  # (2, 2)
    translation: Floats  # (2,)

    def transform_boxes(self, boxes: Floats) -> Floats:
        """Map `boxes`, (box_count, 4) as x0, y0, x1, y1, from the view to the image.

        Each result bounds the ellipse inscribed in the box, which approximates the object.
        """
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ self.linear.T + self.translation
        half_sizes = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) / 2) ** 2 @ self.linear.T**2)
        return np.hstack([centres - half_sizes, centres + half_sizes])

    def transform_circle(self, circle: Floats) -> Floats:
        """Map `circle`, given as x, y, radius and angle in degrees, from the view to the image."""
        centre = self.linear @ circle[:2] + self.translation
        scale = np.linalg.norm(self.linear[0])
        return np.array([*centre, circle[2] * scale, round(circle[3] + self.angle, 1) % 360])


def rotate_clockwise(image: Image.Image, angle: int) -> tuple[Image.Image, RotatedView]:
    """Rotate `image` clockwise by `angle` degrees, and crop the uniform margin that the rotation leaves.

    Return the cropped image and the map from it back to `image`.
    """
    fill_colour = image.getpixel((0, 0))
    rotated = image.rotate(-angle, Image.Resampling.BILINEAR, expand=True, fillcolor=fill_colour)
    crop_box = (0, 0, *rotated.size)
    if angle:
        background = Image.new(image.mode, rotated.size, fill_colour)
        difference = ImageChops.difference(rotated, background).convert("L")
        crop_box = difference.point(lambda level: level > MARGIN_TOLERANCE).getbbox() or crop_box
    cropped = rotated.crop(crop_box)
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    rotation = np.array([[cosine, sine], [-sine, cosine]])
    translation = rotation @ (crop_box[:2] - np.array(rotated.size) / 2) + np.array(image.size) / 2
    linear = rotation * max(cropped.size) / max(image.size)
    return cropped, RotatedView(angle, linear, translation / max(image.size))


def find_best_rotation(
    image: Image.Image,
    encode: Callable[[Iterable[Image.Image]], Iterator[Features]],
    compute_similarity: Callable[[Features], float],
) -> tuple[Features, RotatedView]:
    """Encode `image` at each of ANGLES. Return the features and view that maximise `compute_similarity`."""
    rotated_images, views = zip(*(rotate_clockwise(image, angle) for angle in ANGLES), strict=True)
    candidates = zip(encode(rotated_images), views, strict=True)
    return max(candidates, key=lambda candidate: compute_similarity(candidate[0]))

"""The papers' plots of one image's patches. Positions are fractions of the image's longer side."""

from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from commonsight.base.arrays import Floats
from commonsight.storage.records import PatchPredictions

PlotKind = Literal["ellipses", "reward", "posterior", "pose", "matches"]

PLOT_SIZE = 640  # the longer side of a plot, in pixels
ELLIPSE_COUNT = 15
# SIFT regions include much context, so they are drawn at this fraction of their size.
SIFT_REGION_SCALE = 0.5


def draw_ellipses(image: Image.Image, predictions: PatchPredictions) -> Image.Image:
    """Return `image` with the patches of highest posterior outlined in yellow. The reward breaks ties."""
    canvas = _create_canvas(image)
    angles = np.linspace(0, 2 * np.pi, 49)
    radius = 1 if predictions.grid[0] else SIFT_REGION_SCALE
    circle = np.array([radius * np.cos(angles), radius * np.sin(angles), np.ones_like(angles)])
    best_patches = np.lexsort((-predictions.reward, -predictions.posterior))[:ELLIPSE_COUNT]
    for frame in predictions.frames[best_patches]:
        ImageDraw.Draw(canvas).line((PLOT_SIZE * frame @ circle).T.ravel().tolist(), "yellow", 2)
    return canvas


def draw_heat_map(image: Image.Image, predictions: PatchPredictions, values: Floats) -> Image.Image:
    """Return `image` dimmed, under a red overlay whose opacity is each patch's entry in `values`, 0 to 1."""
    canvas = _create_canvas(image.convert("L").point(lambda intensity: intensity // 2))
    opacities = np.rint(255 * values.clip(0, 1)).astype(np.uint8)
    if predictions.grid[0]:
        mask = Image.fromarray(opacities.reshape(predictions.grid))
        mask = mask.resize(canvas.size, Image.Resampling.BILINEAR)
    else:
        mask = Image.new("L", canvas.size)
        for patch in np.argsort(opacities):
            centre = (PLOT_SIZE * predictions.frames[patch, :, 2]).tolist()
            ImageDraw.Draw(mask).circle(centre, 7, int(opacities[patch]))
    canvas.paste("red", mask=mask)
    return canvas


def draw_pose(image: Image.Image, predictions: PatchPredictions) -> Image.Image:
    """Return `image` with the template's circle, and a line to the object's top if the pose has an angle."""
    canvas = _create_canvas(image)
    x, y, radius = (PLOT_SIZE * predictions.pose[:3]).tolist()
    angle = np.radians(predictions.pose[3])
    drawing = ImageDraw.Draw(canvas)
    for colour, width in (("black", 5), ("white", 3)):
        drawing.circle((x, y), radius + width / 2, outline=colour, width=width)
        if np.isfinite(angle):
            top = [x - radius * float(np.sin(angle)), y - radius * float(np.cos(angle))]
            drawing.line([x, y, *top], colour, width)
    return canvas


def draw_matches(left_image: Image.Image, right_image: Image.Image, point_pairs: Floats) -> Image.Image:
    """Return the two images side by side, with a red line for each row (x, y, x′, y′) of `point_pairs`."""
    left = _create_canvas(left_image)
    right = _create_canvas(right_image)
    canvas = Image.new("RGB", (left.width + right.width, max(left.height, right.height)))
    canvas.paste(left)
    canvas.paste(right, (left.width, 0))
    for endpoints in PLOT_SIZE * point_pairs + np.array([0, 0, left.width, 0]):
        ImageDraw.Draw(canvas).line(endpoints.tolist(), "red")
    return canvas


def _create_canvas(image: Image.Image) -> Image.Image:
    """Return an RGB copy of `image`, resized so that its longer side is `PLOT_SIZE`."""
    width, height = (max(round(length * PLOT_SIZE / max(image.size)), 1) for length in image.size)
    return image.convert("RGB").resize((width, height))

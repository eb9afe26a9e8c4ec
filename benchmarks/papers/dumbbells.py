"""The first paper's synthetic collections: a dumbbell in half of the images, and clutter in all of them.

The dumbbell is fourteen patches: two plates of three at each end, and two for the bar. In a confusing
background the clutter is those same patches, and every image has as many of each, so that only their
arrangement tells whether the dumbbell is there.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from commonsight.base.arrays import Floats
from commonsight.result import Result

LAYOUT = np.array([(x, y) for x in (-2.5, -1.5, 1.5, 2.5) for y in (-1, 0, 1)] + [(-0.5, 0), (0.5, 0)])
SIZE = np.array([640, 480])
RADIUS = 17  # of a patch
SHADING = 14  # the standard deviation of the background's uneven illumination


@dataclass(frozen=True)
class Scene:
    clutter: int = 2  # the background's patches, as a multiple of the dumbbell's
    confusing: bool = True
    sizes: bool = False
    distortion: bool = False
    occlusion: bool = False
    several: bool = False

    @property
    def spacing(self) -> float:
        """The patch spacing in pixels. A region covering two confusing patches would reveal the layout."""
        return 50 if self.several else 72 if self.confusing else 40


SMALL_OBJECTS = {f"×{times}": Scene(clutter=times, confusing=False) for times in (1, 2, 5, 10)}
CONFUSING = {
    "size fixed": Scene(),
    "size varied": Scene(sizes=True),
    "distortion": Scene(distortion=True),
    "occlusion": Scene(occlusion=True),
    "combination": Scene(sizes=True, distortion=True, occlusion=True),
    "multiple": Scene(clutter=3, distortion=True, several=True),
}


def write_collection(directory: Path, scene: Scene, count: int, seed: int) -> pd.DataFrame:
    """Draw `count` images. Return a row for each patch: x, y, radius, on_object and path."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    object_patterns = [_draw_patch(rng) for _ in LAYOUT]
    tables = []
    for number, present in enumerate(rng.permutation(count) % 2):
        image, patches = _draw_image(
            scene, object_patterns, present * (rng.integers(2, 4) if scene.several else 1), rng
        )
        path = directory / f"{number:04}.png"
        image.save(path, compress_level=1)
        tables.append(pd.DataFrame(patches, columns=["x", "y", "radius", "on_object"]).assign(path=str(path)))
    return pd.concat(tables)


def measure_accuracies(result: Result, patches: pd.DataFrame) -> tuple[float, float]:
    """Return the classification and localisation accuracies in percent. Chance is 50 for both.

    The first is the fraction of images with the correct status. The second is over the detected regions that
    lie on a drawn patch in an image with a dumbbell: the mean of the accuracies on and off the object.
    """
    images, by_image = result.snapshot.images, patches.groupby("path")
    present = images["path"].map(by_image["on_object"].any())
    predicted, expected = [], []
    for shard, rows in images[present].groupby("shard"):
        predictions = result.snapshot.read_predictions(str(shard))
        for path, row in zip(rows["path"], rows["row"], strict=True):
            drawn_patches, prediction = by_image.get_group(path), predictions[row]
            centres = prediction.frames[:, None, :, 2] * SIZE.max()
            inside = (
                np.linalg.norm(centres - drawn_patches[["x", "y"]].to_numpy(), axis=2)
                < drawn_patches["radius"].to_numpy()
            )
            region, patch = np.nonzero(inside)
            predicted += list(prediction.posterior[region] > 0.5)
            expected += list(drawn_patches["on_object"].to_numpy(bool)[patch])
    accuracy_by_class = pd.Series(np.equal(predicted, expected)).groupby(expected).mean()
    return 100 * float((images["category"].notna() == present).mean()), 100 * float(accuracy_by_class.mean())


def _draw_patch(rng: np.random.Generator) -> Floats:
    """Return a random circular pattern with zero mean, to be added to the background."""
    y, x = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1]
    disc = np.clip((RADIUS - np.hypot(x, y)) / 2, 0, 1)
    noise = cv2.GaussianBlur(rng.normal(size=disc.shape), (0, 0), 4)
    pattern = np.tanh(4 * (noise - np.median(noise[disc > 0])) / noise.std())
    return 90 * disc * (pattern - np.average(pattern, weights=disc))


def _draw_image(
    scene: Scene, object_patterns: list[Floats], instances: int, rng: np.random.Generator
) -> tuple[Image.Image, list[tuple[float, float, float, bool]]]:
    light = cv2.GaussianBlur(rng.normal(size=SIZE[::-1] // 4), (0, 0), rng.uniform(4, 9))
    image = 128 + cv2.resize(light * SHADING / light.std(), SIZE)
    zoom = 1.25 ** rng.uniform(-1, 1) if scene.sizes else 1.0
    dumbbells = [_sample_dumbbell_centres(scene, zoom, band, instances, rng) for band in range(instances)]
    centres = np.concatenate([np.zeros((0, 2)), *dumbbells])
    total = len(LAYOUT) * (1 + scene.clutter)
    for centre in rng.uniform(RADIUS, SIZE - RADIUS - 1, (5_000, 2)):
        if len(centres) == total:
            break
        if np.linalg.norm(centres - centre, axis=1).min(initial=np.inf) > 0.85 * scene.spacing:
            centres = np.vstack([centres, centre])
    patches = []
    for number, (x, y) in enumerate(centres.astype(int)):
        on_object = number < instances * len(LAYOUT)
        radius = round(RADIUS * zoom) if on_object else RADIUS
        if not (on_object and scene.occlusion and rng.random() < 0.2):
            pattern = (
                object_patterns[number % len(object_patterns)]
                if on_object or scene.confusing
                else _draw_patch(rng)
            )
            window = image[y - radius : y + radius + 1, x - radius : x + radius + 1]
            window += cv2.resize(pattern, window.shape)
            patches.append((x, y, radius, on_object))
    return Image.fromarray(rng.normal(image, 3).clip(0, 255).astype(np.uint8)), patches


def _sample_dumbbell_centres(
    scene: Scene, zoom: float, band: int, bands: int, rng: np.random.Generator
) -> Floats:
    """Return the patch centres of a dumbbell at a random position in horizontal band `band` of `bands`."""
    points = LAYOUT
    if scene.distortion:
        across = points / np.abs(points).max(axis=0)
        pinch = 1 + rng.uniform(-0.2, 0.2) * np.maximum(1 - (across**2).sum(axis=1), 0)
        perspective = 1 + across @ rng.uniform(-0.06, 0.06, 2)
        points = points * (pinch / perspective)[:, None]
    points = points * scene.spacing * zoom
    margin, height = RADIUS * zoom + 2, SIZE[1] / bands
    min_offset = np.array([0, band * height]) + margin - points.min(axis=0)
    max_offset = np.array([SIZE[0], (band + 1) * height]) - margin - points.max(axis=0)
    return points + rng.uniform(min_offset, max_offset)

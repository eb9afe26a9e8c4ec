"""Synthetic images with ground-truth labels and boxes, for `demo` and the tests."""

import csv
import shutil
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from random import Random

from PIL import Image, ImageOps

from commonsight.synthetic import objects, scenes

KINDS = tuple(objects.KINDS)
SIZES = [(400, 300), (400, 266), (360, 360), (300, 400)]
NO_BOX = ("", "", "", "")
ERROR_PAGE = "<!doctype html><html><title>404 Not Found</title></html>"

Box = tuple[int, int, int, int]


def draw_image(kind: str, random: Random) -> tuple[Image.Image, Box]:
    """Draw one object of `kind` on a background. Return the image and the box `(x0, y0, x1, y1)`."""
    size = random.choice(SIZES)
    upright_foreground = objects.KINDS[kind](random)
    angle = random.uniform(-14, 14)
    foreground = upright_foreground.rotate(angle, Image.Resampling.BILINEAR, expand=True)
    foreground = foreground.crop(foreground.getbbox())
    if random.random() < 0.5:
        foreground = ImageOps.mirror(foreground)
    size_fraction = random.uniform(0.5, 0.75)
    foreground.thumbnail((size[0] * size_fraction, size[1] * size_fraction))
    x, y = (
        random.randint(6, image_side - object_side - 6)
        for image_side, object_side in zip(size, foreground.size, strict=True)
    )
    image = scenes.draw_background(size, random)
    image.paste(foreground, (x, y), foreground)
    return image, (x, y, x + foreground.width, y + foreground.height)


def draw_collection(
    directory: str | PathLike[str],
    per_category: int = 16,
    seed: int = 0,
    kinds: Sequence[str] = KINDS[:3],
    junk: int = 4,
    flaws: bool = True,
) -> Path:
    """Write `images/` and `truth.csv` in `directory`, and return the path of `images/`.

    There are `per_category` images of each of `kinds`, and `junk` images with no object, in random order and
    named `SEED-NUMBER.jpg`. `flaws` adds an exact copy of one image, `SEED-copy.jpg`, and an HTML page saved
    as `SEED-broken.jpg`.
    """
    image_directory = Path(directory) / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    random = Random(seed)
    labels = [*kinds] * per_category + ["background"] * junk
    random.shuffle(labels)
    junk_images = scenes.generate_junk_images(SIZES, random)
    rows: list[tuple[str | int, ...]] = []
    for number, label in enumerate(labels, 1):
        box: Sequence[str | int]
        if label == "background":
            image = next(junk_images)
            box = NO_BOX
        else:
            image, box = draw_image(label, random)
        image.save(image_directory / f"{seed}-{number:03}.jpg", quality=90)
        rows.append((f"images/{seed}-{number:03}.jpg", label, *box))
    if flaws:
        original_path, *annotation = next(row for row in rows if row[1] != "background")
        shutil.copyfile(image_directory.parent / str(original_path), image_directory / f"{seed}-copy.jpg")
        rows.append((f"images/{seed}-copy.jpg", *annotation))
        (image_directory / f"{seed}-broken.jpg").write_text(ERROR_PAGE)
        rows.append((f"images/{seed}-broken.jpg", "background", *NO_BOX))
    with (image_directory.parent / "truth.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "x0", "y0", "x1", "y1"), *rows])
    return image_directory

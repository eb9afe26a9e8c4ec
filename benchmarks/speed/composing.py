"""Large collections for timing, made by cropping and composing a few thousand real images."""

import csv
import functools
import io
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from PIL import Image, ImageEnhance, ImageOps

IMAGES_PER_DIRECTORY = 500
RARE_INTERVAL = 500  # one image in this many shows a raccoon, and the others a caltech101 class
RARE_LABEL = "raccoon"


def compose_images(data_directory: Path, root: Path, image_count: int) -> list[Path]:
    """Return directories of `image_count` deterministic images in total. Create any that are missing."""
    directories = [root / f"{index:04}" for index in range(image_count // IMAGES_PER_DIRECTORY)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(functools.partial(_fill_directory, data_directory), directories))
    return directories


def enlarge_images(files: list[Path], directory: Path) -> Path:
    """Enlarge `files` to 0.3 to 2 megapixels in `directory`, with noise for a photograph's file size."""
    directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(functools.partial(_enlarge_image, directory), files, chunksize=16))
    return directory


def _enlarge_image(directory: Path, file: Path) -> None:
    if not (directory / file.name).exists():
        image = Image.open(file).convert("RGB")
        zoom = (random.Random(file.name).uniform(0.3e6, 2e6) / (image.width * image.height)) ** 0.5
        size = round(image.width * zoom), round(image.height * zoom)
        noise = Image.effect_noise(size, 40).convert("RGB")
        Image.blend(image.resize(size, Image.Resampling.BICUBIC), noise, 0.06).save(
            directory / file.name, quality=88
        )


def read_truth(directories: list[Path]) -> pd.DataFrame:
    """Return the `path` and `label` of each composed image in `directories`."""
    return pd.concat(
        [pd.read_csv(directory.with_suffix(".csv")) for directory in directories], ignore_index=True
    )


def _fill_directory(data_directory: Path, directory: Path) -> None:
    if directory.with_suffix(".csv").exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    rng, truth = random.Random(directory.name), []
    for index in range(IMAGES_PER_DIRECTORY):
        file, label = rng.choice(
            _read_labelled_files(data_directory / ("caltech101" if index % RARE_INTERVAL else RARE_LABEL))
        )
        truth.append((directory / f"{index:03}.jpg", label))
        foreground = _crop_randomly(file, rng, 0.85)
        scene = _crop_randomly(
            rng.choice(_read_labelled_files(data_directory / "half-junk", "background"))[0], rng, 0.2, 0.4
        )
        scene = scene.resize((rng.randint(320, 448), rng.randint(260, 336)), Image.Resampling.BILINEAR)
        size_fraction = rng.uniform(0.65, 0.95)
        foreground = ImageOps.contain(
            foreground,
            (round(size_fraction * scene.width), round(size_fraction * scene.height)),
            Image.Resampling.BILINEAR,
        )
        scene.paste(
            foreground,
            (
                rng.randint(0, scene.width - foreground.width),
                rng.randint(0, scene.height - foreground.height),
            ),
        )
        ImageEnhance.Brightness(scene).enhance(rng.uniform(0.8, 1.2)).save(truth[-1][0], quality=80)
    pd.DataFrame(truth, columns=["path", "label"]).to_csv(directory.with_suffix(".csv"), index=False)


def _crop_randomly(
    file: bytes, rng: random.Random, min_fraction: float, max_fraction: float = 1
) -> Image.Image:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    width, height = (max(round(length * rng.uniform(min_fraction, max_fraction)), 1) for length in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


@functools.cache
def _read_labelled_files(directory: Path, only_label: str | None = None) -> list[tuple[bytes, str]]:
    with (directory / "truth.csv").open() as truth:
        labels = {
            row["path"]: row["label"] for row in csv.DictReader(truth) if only_label in (None, row["label"])
        }
    return [((directory / path).read_bytes(), labels[path]) for path in sorted(labels)]

"""Time the listing of sources and the decoding of images: python -m benchmarks.sources [FILES]"""

import io
import resource
import sys
import tarfile
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from commonsight.sources import list_sources
from commonsight.vision.decoding import decode_image


def print_timing(label: str, function: Callable[[], object], repeat: int) -> None:
    print(f"{label:<28}{1000 * min(timeit.repeat(function, number=1, repeat=repeat)):10.1f} ms", flush=True)


def time_listing(root: Path, count: int) -> None:
    repeat = 5 if count <= 50_000 else 1
    for number in range(count):
        directory = root / "images" / str(number // 1_000)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.jpg").touch()
    print_timing(f"a directory of {count:,}", lambda: list_sources([root / "images"]), repeat)
    print(f"{'peak memory':<28}{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:10.1f} MB")

    paths = list_sources([root / "images"])["path"].tolist()
    print_timing("each named as a source", lambda: list_sources(paths), repeat)
    (root / "list.txt").write_text("\n".join(paths))
    print_timing("in a list", lambda: list_sources([root / "list.txt"]), repeat)
    with tarfile.open(root / "all.tar", "w") as tar:
        for number in range(count):
            tar.addfile(tarfile.TarInfo(f"{number}.jpg"))
    print_timing("in a tar", lambda: list_sources([root / "all.tar"]), repeat)
    previous_listing = list_sources([root / "all.tar"])
    print_timing(
        "in an unchanged tar",
        lambda: list_sources([root / "all.tar"], previous_listing=previous_listing),
        repeat,
    )


def time_decoding(width: int, height: int) -> None:
    colours = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((width, height)).save(file, "JPEG", quality=90)
    print_timing(f"decoding {width} × {height}", lambda: decode_image(file.getvalue(), 224), 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_listing(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 5_000)
    time_decoding(448, 336)
    time_decoding(4_000, 3_000)

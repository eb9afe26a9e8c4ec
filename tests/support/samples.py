"""Builders of small images, archives and directories."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources import list_sources, read_items


def make_photo(seed=0, size=(192, 128)):
    """Return smooth colours with noise: an image with no symmetry, and with detail in every row."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(20, 235, (4, 6, 3), np.uint8)).resize(size, Image.BILINEAR)
    return Image.fromarray((np.asarray(smooth) + random.integers(-6, 7, (*size[::-1], 1))).astype(np.uint8))


def encode_image(image, image_format="JPEG", **options):
    """Return the bytes of `image` saved in `image_format`."""
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_jpeg(seed):
    """Return the bytes of a small JPEG that is unique to `seed`."""
    return encode_image(make_photo(seed, (48, 32)))


def make_tar(members, compression="", **options):
    """Return the bytes of a tar archive of `(name, data)` pairs."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}", **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def make_zip(members, method=zipfile.ZIP_DEFLATED):
    """Return the bytes of a zip archive of `(name, data)` pairs."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()


def write_files(directory, files):
    """Write `files`, a map from relative path to text or bytes, under `directory`."""
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)


def read_sources(*sources, private=False, **options):
    """List and read `sources`. Return a map from each path to its bytes, or to why it is unreadable."""
    items = list_sources(sources, web=WebAccess(private), **options)
    contents = (
        str(data) if isinstance(data, UnreadableError) else data
        for data in read_items(items, WebAccess(private))
    )
    return dict(zip(items["path"], contents, strict=True))

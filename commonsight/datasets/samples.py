"""Reading the selected images from their sources, and normalising them for training frameworks."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import Bools
from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources import read_items, to_local_path
from commonsight.storage import masks
from commonsight.vision.containers import JPEG_END
from commonsight.vision.decoding import decode_image, detect_format, read_orientation

JPEG_QUALITY = 95
# The formats that every training framework reads.
IMAGE_FORMATS = ("JPEG", "PNG")
_LOSSLESS_FORMATS = ("PNG", "GIF", "BMP", "TIFF", "PPM")


@dataclass(frozen=True)
class Sample:
    """One image to export, with its objects and its file's content."""

    image: Any
    """A row of `Selection.images`."""
    objects: list[Any]
    """The image's rows of `Selection.objects`."""
    stem: str
    """The exported file's name, without the extension."""
    data: bytes
    source_file: Path | None
    """The local file that holds `data`. None for an image in an archive or at a URL."""

    def decode_image(self, side: int | None = None) -> Image.Image:
        """Return the image in the orientation of its boxes. `side` permits decoding at a reduced size."""
        return decode_image(self.data, side, self.image.orientation).image

    def normalize_image(self, image_formats: tuple[str, ...] = IMAGE_FORMATS) -> tuple[bytes, str]:
        """Return the content and extension of an upright, 8-bit RGB or grey file in one of `image_formats`.

        The content is the object `self.data` if that qualifies. Otherwise the image is re-encoded without
        EXIF, so that the boxes are correct whether or not a reader applies the EXIF orientation.
        """
        image_format = detect_format(self.data)
        if image_format in image_formats and self.image.orientation == 1 and _is_portable(self.data):
            return self.data, ".png" if image_format == "PNG" else ".jpg"
        lossless = image_format in _LOSSLESS_FORMATS and "PNG" in image_formats
        return encode_image_file(self.decode_image(), lossless), ".png" if lossless else ".jpg"

    def compute_masks(self, mask_source: masks.MaskReader) -> list[Bools]:
        """Return a mask of shape (height, width) for each of `self.objects`."""
        boxes = np.array([get_box(object_row) for object_row in self.objects])
        return mask_source.compute_masks(self.image, boxes, lambda: self.decode_image(masks.MASK_SIDE))


def get_box(object_row: Any) -> tuple[int, int, int, int]:
    """Return `(x0, y0, x1, y1)` of a row of the objects table, in pixels."""
    return int(object_row.x0), int(object_row.y0), int(object_row.x1), int(object_row.y1)


def encode_image_file(image: Image.Image, lossless: bool = False) -> bytes:
    """Encode `image` as a JPEG file, or as a PNG file if `lossless`."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if lossless else "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def read_samples(
    images: pd.DataFrame, objects: pd.DataFrame, web: WebAccess, skipped: dict[str, str]
) -> Iterator[Sample]:
    """Yield a Sample for each row of `images`, reading one file at a time.

    An image that is unreadable or has changed is not yielded: its path and the reason are added to `skipped`.
    """
    objects_by_path = group_objects(objects)
    for image, data in zip(images.itertuples(), read_items(images, web), strict=True):
        path = str(image.path)
        if isinstance(data, UnreadableError):
            skipped[path] = str(data)
        elif xxh3_128_hexdigest(data) != image.digest:
            skipped[path] = "it has changed since it was discovered"
        else:
            local_path = to_local_path(str(image.locator))
            yield Sample(image, objects_by_path[path], str(image.stem), data, local_path)


def group_objects(objects: pd.DataFrame) -> dict[Any, list[Any]]:
    """Map each image path to its rows of `objects`, in order. An unknown path maps to an empty list."""
    objects_by_path = defaultdict(list)
    for object_row in objects.sort_values("object").itertuples():
        objects_by_path[object_row.path].append(object_row)
    return objects_by_path


def _is_portable(data: bytes) -> bool:
    """Return whether `data` is a complete, opaque, unrotated JPEG or PNG file in 8-bit RGB or grey."""
    try:
        image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
    except OSError:  # The metadata are damaged, which `decode_image` tolerates and other readers may not.
        return False
    is_complete = image.format == "PNG" or JPEG_END in data[-1024:]
    is_opaque_8_bit = image.mode in ("RGB", "L") and not image.has_transparency_data
    return is_complete and is_opaque_8_bit and read_orientation(data) == 1

"""Listing images that a Python caller passes as objects: Pillow images, arrays and encoded bytes."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from commonsight.errors import UsageError
from commonsight.sources.items import IN_MEMORY_PREFIX, Item


def create_memory_item(image: Any, index: int) -> Item:
    """Return the row for the source at `index`. The encoded file is its `secret`, which is never stored."""
    is_encoded = isinstance(image, bytes | bytearray | memoryview)
    data = image if is_encoded else _encode_image(image)
    return Item(
        path=f"<image {index}>",
        source=IN_MEMORY_PREFIX,
        version="",
        locator=f"{IN_MEMORY_PREFIX}{index}",
        secret=base64.b64encode(data).decode(),
    )


def _encode_image(value: Any) -> bytes:
    """Return a Pillow image or an array as a losslessly compressed file."""
    image = value if isinstance(value, Image.Image) else _convert_array(np.asarray(value))
    image = image.convert("RGB") if image.mode in ("YCbCr", "HSV", "LAB", "CMYK") else image.copy()
    # Boxes refer to the pixels as they were passed, so the EXIF orientation is dropped.
    image.info = {key: image.info[key] for key in image.info if key == "transparency"}
    file = io.BytesIO()
    image.save(file, "TIFF" if image.mode in ("F", "I") else "PNG", compress_level=1)
    return file.getvalue()


def _convert_array(pixels: Any) -> Image.Image:
    """Return the image for an array of shape (height, width), (height, width, channels) or channels first."""
    if pixels.ndim == 3 and pixels.shape[2] > 4 and len(pixels) in (1, 3, 4):  # Channels first, as in torch.
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UsageError(f"an image's array must be height by width by 1, 3 or 4, not {pixels.shape}")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "buif" or not 0 <= pixels.min() <= pixels.max() <= 255:
            raise UsageError("an image's array must hold values from 0 to 1, or from 0 to 255")
        scale = 255 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 1
        pixels = np.rint(pixels * scale).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)

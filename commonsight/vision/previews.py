"""Reduced copies of an image: a thumbnail for display, and a grey signature for finding duplicates."""

import io

import numpy as np
from PIL import Image
lazy import cv2

from commonsight.base.arrays import Pixels

# Thumbnails are a fifth of a store's size and most of the report's. Both grow with these two values.
THUMBNAIL_SIDE = 192
THUMBNAIL_QUALITY = 35
SIGNATURE_SIDE = 16  # The layout of the stored sketches in `candidates` depends on it.
# An image is blank if no channel spans more levels than this. Higher tolerates noise, and loses faint images.
MAX_BLANK_RANGE = 6


def decode_thumbnail(thumbnail: bytes) -> Pixels:
    """Decode a stored `thumbnail` to RGB pixels of shape (height, width, 3)."""
    return np.asarray(cv2.imdecode(np.frombuffer(thumbnail, np.uint8), cv2.IMREAD_COLOR_RGB))


def create_previews(image: Image.Image) -> tuple[bytes, Pixels, bool]:
    """Return the WebP thumbnail of `image`, its signature, and whether it is blank.

    The signature is a grey copy of shape (SIGNATURE_SIDE, SIGNATURE_SIDE).
    """
    scale = min(THUMBNAIL_SIDE / max(image.size), 1)
    width, height = (max(round(length * scale), 1) for length in image.size)
    thumbnail = image.resize((width, height), Image.Resampling.HAMMING)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "WEBP", quality=THUMBNAIL_QUALITY, method=2, icc_profile=None)
    signature = thumbnail.convert("L").resize((SIGNATURE_SIDE, SIGNATURE_SIDE), Image.Resampling.BILINEAR)
    is_blank = all(np.ptp(np.asarray(channel)) <= MAX_BLANK_RANGE for channel in thumbnail.split())
    return buffer.getvalue(), np.asarray(signature), is_blank

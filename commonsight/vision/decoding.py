"""Decode image files to upright RGB pixels."""

import functools
import io
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageChops
lazy import pillow_heif

from commonsight.errors import UnreadableError
from commonsight.vision import containers

# Large enough for any phone camera. Decoded, such an image takes 800 MB unless it is a JPEG.
MAX_PIXELS = 200_000_000
# A JPEG without an end marker is accepted if it lacks at most its last row of blocks plus this fraction of
# its height. Higher accepts more interrupted downloads, with a larger blank strip.
MAX_MISSING_FRACTION = 0.01
MAX_MISSING_FRACTION_PROGRESSIVE = 0.1  # In a progressive JPEG those rows lack only their finest detail.

# The magic bytes of each accepted format. Pillow's other decoders are excluded: some run external programs.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1.{4,16}avi[fs])",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+[#\d]",
}
_FORMAT_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()), re.DOTALL
)
SIGNATURE_BYTES = 32  # the length of the file prefix that `detect_format` needs

# The transpose that undoes each EXIF orientation.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BLOCK_ROWS = 17  # A block's 16 rows, and one more that chroma upsampling reaches.
_MAX_UNIFORM_RANGE = 8  # Rows are uniform if their grey levels span less than this.
_MIN_WHITE_LEVEL = 250  # An image that is no darker than this anywhere is invisible on white.
_TRUNCATED_REASON = "the image is cut off part-way"

if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, with its full size and its orientation."""

    image: Image.Image
    """Upright RGB, possibly downscaled."""
    size: tuple[int, int]
    """Width and height of the full-size upright image."""
    orientation: int
    """The EXIF orientation, 1 to 8, that was undone."""


def detect_format(data: bytes) -> str | None:
    """Return the format named by the first SIGNATURE_BYTES of `data`, or None if it is not supported."""
    match = _FORMAT_PATTERN.match(data)
    return match.lastgroup if match else None


def decode_image(data: bytes, min_side: int | None, stored_orientation: int | None = None) -> DecodedImage:
    """Decode the first frame of the image file `data`. Raise UnreadableError if that fails.

    The image is downscaled by the largest integer factor that leaves its shorter side at least `min_side`, or
    not at all if `min_side` is None. `stored_orientation` overrides the file's orientation: pass the one
    recorded in a store, to which the store's boxes refer.
    """
    image_format = detect_format(data)
    if image_format is None:
        raise UnreadableError(_get_unsupported_reason(data))
    try:
        with warnings.catch_warnings(action="ignore"):
            return _decode_format(data, image_format, min_side, stored_orientation)
    except UnreadableError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except MemoryError:
        raise UnreadableError("there was not enough memory to decode the image", is_transient=True) from None
    except Exception as error:  # On damaged input, decoders raise errors of nearly every type.
        is_truncated = isinstance(error, EOFError) or "truncated" in str(error).lower()
        reason = _TRUNCATED_REASON if is_truncated else f"the {image_format} data are damaged or cut off"
        raise UnreadableError(reason) from None


def _get_unsupported_reason(data: bytes) -> str:
    """Return the reason, as reported in the results, that `data` has no supported format."""
    if not data:
        return "the file is empty"
    if re.search(rb"<(!doctype html|html|head|body)\b", data[:1024], re.IGNORECASE):
        return "an HTML page, not an image"
    return "not an image in a known format"


def _decode_format(
    data: bytes, image_format: str, min_side: int | None, stored_orientation: int | None
) -> DecodedImage:
    metadata = containers.Metadata()
    if image_format == "JPEG":
        header, scans, metadata = containers.split_jpeg(data)
        data = header + scans
        if data.rfind(containers.JPEG_END, len(header)) < 0:
            data = _append_end_marker(data.rstrip(b"\xff"))
    elif image_format == "PNG":
        data, metadata = containers.split_png(data)
    elif image_format in ("AVIF", "HEIF"):
        data = containers.strip_heif_metadata(data)

    image = _open_image(data, image_format)
    image_with_metadata = None if image_format in ("JPEG", "PNG") else image
    orientation = stored_orientation or _parse_orientation(metadata, image_with_metadata)
    # Pillow applies a TIFF's orientation when it loads the image.
    transpose = None if image_format == "TIFF" else _ORIENTATION_TRANSPOSES.get(orientation)
    width, height = image.size
    if min_side and image_format == "JPEG":
        image.draft(None, (min_side, min_side))
    image.load()
    if image_format != "JPEG":
        width, height = image.size

    image = _remove_transparency(image)
    factor = min(image.size) // min_side if min_side else 1
    if factor > 1:
        image = image.reduce(factor)
    if transpose is not None:
        image = image.transpose(transpose)
        if orientation > 4:
            width, height = height, width
    image = image.convert("RGB")  # This copies, so clearing `info` cannot affect the format's class.
    image.info = {}
    return DecodedImage(image, (width, height), orientation)


def _open_image(data: bytes, image_format: str) -> Image.Image:
    """Open `data` without decoding its pixels, and reject an image of more than MAX_PIXELS."""
    if image_format == "HEIF":
        _register_heif()
    image = Image.open(io.BytesIO(data), formats=[image_format])
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


@functools.cache
def _register_heif() -> None:
    pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)


def read_orientation(data: bytes) -> int:
    """Return the EXIF orientation, 1 to 8, of the complete JPEG or PNG file `data`, without decoding it."""
    split_file = containers.split_jpeg if detect_format(data) == "JPEG" else containers.split_png
    return _parse_orientation(split_file(data)[-1])


def _parse_orientation(metadata: containers.Metadata, image: Image.Image | None = None) -> int:
    """Return the orientation from EXIF, else from XMP, else 1. This is Pillow's order of precedence.

    Pass `image` for a format whose metadata was not extracted into `metadata`.
    """
    orientation = None
    with suppress(Exception):  # Corrupt EXIF data are treated as absent.
        tags = image.getexif() if image else Image.Exif()
        if metadata.exif:
            tags.load(metadata.exif)
        orientation = tags.get(ExifTags.Base.Orientation)
    if orientation is None:
        match = re.search(rb'tiff:Orientation(?:="|>)(\d)', metadata.xmp)
        orientation = int(match[1]) if match else None
    return int(orientation) if orientation and orientation in _ORIENTATION_TRANSPOSES else 1


def _append_end_marker(jpeg: bytes) -> bytes:
    """Return `jpeg` with its missing end marker appended. Raise EOFError if too many rows are missing."""
    if jpeg.endswith(bytes(32)):
        # Trailing zeros are space that a downloader preallocated, unless they encode uniform last rows.
        image, end_row = _find_truncation_row(jpeg[:-16])
        if end_row is None or not _has_uniform_rows(image, end_row - 8, end_row):
            jpeg = jpeg.rstrip(b"\0\xff")
    image, end_row = _find_truncation_row(jpeg)
    if not containers.has_all_scans(jpeg, len(image.getbands())):
        raise EOFError
    if end_row is not None:
        is_progressive = bool(image.info.get("progressive"))
        # Uniform rows take fewer bytes, so the same loss spans more of them.
        block_count = 2 if _has_uniform_rows(image, end_row - 8, end_row) else 1
        max_fraction = MAX_MISSING_FRACTION_PROGRESSIVE if is_progressive else MAX_MISSING_FRACTION
        tolerated_height = end_row + block_count * _BLOCK_ROWS + round(max_fraction * image.height)
        # The last scan of a progressive JPEG holds no data for uniform rows.
        if tolerated_height < image.height:
            lacks_only_uniform_rows = is_progressive and _has_uniform_rows(image, tolerated_height, None)
            if not lacks_only_uniform_rows:
                raise EOFError
    return jpeg + containers.JPEG_END


def _find_truncation_row(jpeg: bytes) -> tuple[Image.Image, int | None]:
    """Decode a `jpeg` that has no end marker. Return the image and its first incomplete row, or None.

    The decoder does not report that row, but noise appended to the data changes the image from that row on.
    The noise includes restart markers, so that it is decoded even if the data end with a restart interval.
    """
    noise = b"".join(bytes(range(37, 250, 3)) + bytes([0xFF, 0xD0 + restart]) for restart in range(8))
    image, noisy_image = (_open_image(jpeg + tail + containers.JPEG_END, "JPEG") for tail in (b"", noise))
    changed_box = ImageChops.difference(image, noisy_image).getbbox()
    return image, changed_box[1] if changed_box else None


def _has_uniform_rows(image: Image.Image, top: int, bottom: int | None) -> bool:
    """Return whether the rows of `image` from `top` up to `bottom` have a nearly constant grey level."""
    rows = np.asarray(image.convert("L"))[max(top, 0) : bottom]
    return bool(rows.size and np.ptp(rows) < _MAX_UNIFORM_RANGE)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit grey or RGB, composited on white, or on black if white would hide it."""
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit(image)
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    for background in ("white", "black"):  # White line art would vanish on white.
        composite = Image.new("RGB", image.size, background)
        composite.paste(rgba, mask=rgba)
        if np.min(composite.getextrema()) < _MIN_WHITE_LEVEL or not rgba.getbbox():
            break
    return composite


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale an integer or floating-point grey `image` to 8 bits, from the smallest usual range that fits."""
    samples = np.asarray(image)
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    maxima = [255, 1_023, 4_095, 65_535]  # of 8, 10, 12 and 16 bits
    if image.mode == "F":
        maxima.insert(0, 1)
    full_scale = next((maximum for maximum in maxima if high <= maximum), high)
    values -= low
    values *= 255 / (full_scale - low)
    grey = Image.fromarray(np.rint(values, out=values).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey

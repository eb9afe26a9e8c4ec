import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from commonsight.errors import UnreadableError
from commonsight.vision.decoding import decode_image
from tests.support.samples import encode_image, make_photo

PHOTO = make_photo()


def compute_decode_error(data, expected=PHOTO):
    """Decode `data`, and return its mean absolute difference from `expected`, in grey levels."""
    decoded = decode_image(data, None)
    assert (decoded.image.mode, decoded.size, decoded.image.size) == ("RGB", expected.size, expected.size)
    assert not decoded.image.resize((8, 8)).info
    return np.abs(np.asarray(decoded.image, float) - np.asarray(expected.convert("RGB"))).mean()


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.parametrize(
    ("image_format", "mode", "options", "tolerance"),
    [
        ("JPEG", "RGB", {}, 4),
        ("JPEG", "RGB", {"progressive": True}, 4),
        ("JPEG", "RGB", {"keep_rgb": True}, 4),
        ("JPEG", "CMYK", {}, 4),
        ("JPEG", "L", {}, 4),
        ("MPO", "RGB", {"save_all": True, "append_images": [make_photo(1)]}, 4),
        ("PNG", "P", {}, 0),
        ("PNG", "1", {}, 0),
        ("PNG", "LA", {}, 0),
        ("PNG", "RGB", {"save_all": True, "append_images": [make_photo(1)]}, 0),
        ("WEBP", "RGB", {}, 4),
        ("GIF", "P", {"save_all": True, "append_images": [make_photo(1)]}, 0),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("AVIF", "RGB", {"speed": 10}, 4),
        ("JPEG2000", "RGB", {}, 0),
        ("PPM", "RGB", {}, 0),
    ],
)
def test_every_format_decodes_to_the_source_image(image_format, mode, options, tolerance):
    image = PHOTO.convert(mode)
    assert compute_decode_error(encode_image(image, image_format, **options), image) <= tolerance


@pytest.mark.parametrize(
    ("image_format", "dtype", "full_scale"),
    [
        ("PNG", "u2", 65_535),
        ("PNG", "u2", 4_095),
        ("TIFF", ">u2", 65_535),
        ("TIFF", "i4", 255),
        ("TIFF", "f4", 1),
    ],
)
def test_high_bit_depth_samples_are_scaled_without_clipping(image_format, dtype, full_scale):
    grey = PHOTO.convert("L")
    high_depth_image = Image.fromarray((np.asarray(grey, float) * full_scale / 255).astype(dtype))
    assert compute_decode_error(encode_image(high_depth_image, image_format), grey) == 0


@pytest.mark.parametrize(("line_colour", "background"), [("black", "white"), ("white", "black")])
@pytest.mark.parametrize(
    ("image_format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "RGBA")]
)
def test_transparent_line_art_stays_visible(image_format, mode, line_colour, background):
    art, expected = Image.new("RGBA", (40, 30)), Image.new("RGB", (40, 30), background)
    for image in (art, expected):
        ImageDraw.Draw(image).ellipse((5, 5, 30, 25), outline=line_colour, width=2)
    assert compute_decode_error(encode_image(art.convert(mode), image_format), expected) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_exif_orientation_is_applied(image_format, orientation):
    stored = PHOTO.copy()
    stored.info["exif"] = make_exif({6: 8, 8: 6}.get(orientation, orientation)).tobytes()
    data = encode_image(ImageOps.exif_transpose(stored), image_format, exif=make_exif(orientation), speed=10)
    assert compute_decode_error(data) < 4
    small = decode_image(data, 32)
    assert (small.size, small.image.size, small.orientation) == (PHOTO.size, (48, 32), orientation)


@pytest.mark.parametrize(
    "segment",
    [
        b"\xe1Exif\0\0II*\0\xff\xff\xff\xff",
        b"\xe1Exif\0\0garbage",
        b"\xe1" + make_exif(77).tobytes(),
        b"\xe1http://ns.adobe.com/xap/1.0/\0<x:xmpmeta \xff\xfe",
        b"\xe2ICC_PROFILE\0",
        b"\xe2MPF\0garbage",
        b"\xe0JFIF",
        b"\xedPhotoshop 3.0\08BIM\x03\xed",
    ],
)
def test_corrupt_jpeg_metadata_is_ignored(segment):
    clean = encode_image(PHOTO)
    corrupt = (
        clean[:2] + b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:] + clean[2:]
    )
    assert decode_image(corrupt, None) == decode_image(clean, None)


@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"iCCP", b"p\0\x07garbage"),
        make_png_chunk(b"eXIf", b"garbage"),
        make_png_chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(2**22))),
        make_png_chunk(b"tEXt", b"k\0v")[:-1] + b"!",
    ],
    ids=["profile", "exif", "huge text", "checksum"],
)
def test_corrupt_png_metadata_is_ignored(chunk):
    clean = encode_image(PHOTO, "PNG")
    assert compute_decode_error(clean[:33] + chunk + clean[33:]) == 0


@pytest.mark.parametrize("image_format", ["WEBP", "AVIF"])
def test_corrupt_exif_is_ignored_in_other_formats(image_format):
    exif = Image.Exif()
    exif[0x010F] = "camera"
    clean = encode_image(PHOTO, image_format, exif=exif, icc_profile=b"garbage", xmp=b"<\xff", speed=10)
    assert b"MM\0*" in clean
    assert decode_image(clean.replace(b"MM\0*", b"????"), None) == decode_image(clean, None)


JPEG_OPTIONS = [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("bottom_colour", [None, "white", (128, 128, 128)])
def test_jpeg_missing_its_last_bytes_is_decoded(options, bottom_colour):
    image = PHOTO.copy()
    if bottom_colour:
        image.paste(bottom_colour, (0, 64, *image.size))
    data = encode_image(image, **options)
    for missing_byte_count in (1, 2, 3, 8):
        assert compute_decode_error(data[:-missing_byte_count], image) < 6


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_truncated_earlier_is_unreadable(options):
    data = encode_image(PHOTO, quality=90, **options)
    for length in range(20, int(len(data) * 0.7), 37):
        with pytest.raises(UnreadableError, match="cut off"):
            decode_image(data[:length], 32)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_truncated_zero_padded_jpeg_is_unreadable(options):
    data = encode_image(PHOTO, quality=90, **options)
    with pytest.raises(UnreadableError, match="cut off"):
        decode_image(data[: len(data) // 2].ljust(len(data), b"\0"), 32)


def test_bytes_after_a_jpeg_are_ignored():
    assert compute_decode_error(encode_image(PHOTO) + b"\0\0\0\x18ftypmp42 a motion photo") < 4


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_other_truncated_formats_are_unreadable(image_format):
    data = encode_image(PHOTO, image_format, speed=10)
    with pytest.raises(UnreadableError, match="cut off") as caught:
        decode_image(data[: len(data) * 2 // 3], 32)
    assert not caught.value.is_transient


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"", "empty"), (b"\n<!DOCTYPE HTML><title>404", "HTML"), (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image")],
)
def test_non_image_data_reports_its_reason(data, reason):
    with pytest.raises(UnreadableError, match=reason):
        decode_image(data, 32)


@pytest.mark.parametrize("side", [15_000, 100_000])
def test_pixel_limit_is_enforced_from_the_header(side):
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    small = encode_image(PHOTO, "PNG")
    with pytest.raises(UnreadableError, match="200 megapixels"):
        decode_image(small[:8] + header + small[33:], 32)


def test_100_megapixel_image_is_downscaled():
    decoded = decode_image(encode_image(Image.new("L", (12_500, 8_000), 90)), 224)
    assert decoded.size == (12_500, 8_000)
    assert 224 <= decoded.image.height < 448
    assert decoded.image.getextrema() == ((90, 90),) * 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_random_corruption_gives_an_image_or_unreadable_error(image_format):
    rng = np.random.default_rng(0)
    clean = np.frombuffer(
        encode_image(make_photo(0, (32, 24)), image_format, exif=make_exif(6), speed=10), np.uint8
    )
    results = set()
    for _ in range(60):
        data = clean.copy()
        data[rng.integers(0, min(len(data), 400), 2)] ^= 1 << rng.integers(0, 8, dtype=np.uint8)
        try:
            results.add(decode_image(data.tobytes(), 16).image.mode)
        except UnreadableError:
            results.add("unreadable")
    assert results == {"RGB", "unreadable"}

"""Strip the metadata from image files, so that a corrupt EXIF, XMP or ICC block cannot fail the decoder."""

import re
import zlib
from contextlib import suppress
from typing import NamedTuple

JPEG_END = b"\xff\xd9"  # the end-of-image marker
_JFIF_MARKER = 0xE0  # APP0, the first of the metadata markers
_EXIF_MARKER = 0xE1  # APP1, which also holds XMP
_ADOBE_MARKER = 0xEE
_SCAN_MARKER = 0xDA
_MAX_TEXT_BYTES = 2**20  # of a decompressed PNG text chunk
_PNG_IMAGE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_HEIF_HEADER_BYTES = 65_536  # searched for metadata items


class Metadata(NamedTuple):
    """The metadata blocks that may hold an orientation. An absent block is empty."""

    exif: bytes = b""
    xmp: bytes = b""


def split_jpeg(data: bytes) -> tuple[bytes, memoryview, Metadata]:
    """Split the JPEG `data` into a header without metadata, the scans, and the metadata.

    Raise EOFError if `data` ends before the first scan.
    """
    header_segments = [data[:2]]
    exif = xmp = b""
    offset = 2
    while (offset := data.find(b"\xff", offset)) >= 0 and offset + 4 <= len(data):
        marker = data[offset + 1]
        if marker == _SCAN_MARKER:
            return b"".join(header_segments), memoryview(data)[offset:], Metadata(exif, xmp)
        if marker in (0x00, 0xFF):  # Padding between segments.
            offset += 1
            continue
        length = int.from_bytes(data[offset + 2 : offset + 4])
        segment = data[offset : offset + 2 + length]
        if marker == _EXIF_MARKER and segment[4:10] == b"Exif\0\0":
            exif = exif or segment[10:]
        if marker == _EXIF_MARKER and segment[4:].startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            xmp = segment
        # Keep the JFIF and Adobe segments, which define the colour space.
        if marker < _JFIF_MARKER or (marker in (_JFIF_MARKER, _ADOBE_MARKER) and len(segment) >= 16):
            header_segments.append(segment)
        offset += max(len(segment), 2)
    raise EOFError


def has_all_scans(jpeg: bytes, channel_count: int) -> bool:
    """Return whether the scan headers in `jpeg` cover the last bit of all 64 coefficients of each channel."""
    coefficient_count = 0
    for scan in re.finditer(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])", jpeg):
        component_count = scan[1][0]
        # The first coefficient, the last coefficient, the bit positions, and the first byte of scan data.
        selection = jpeg[scan.end() + 2 * component_count :][:4]
        if len(selection) == 4 and selection[2] & 0x0F == 0:
            coefficient_count += component_count * (selection[1] - selection[0] + 1)
    return coefficient_count >= 64 * channel_count


def split_png(data: bytes) -> tuple[bytes, Metadata]:
    """Split the PNG `data` into a PNG without metadata, and the metadata."""
    view = memoryview(data)
    image_chunks = [view[:8]]
    text_chunks = {}
    exif = b""
    offset = 8
    while offset + 8 <= len(data):
        chunk_type = data[offset + 4 : offset + 8]
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        if chunk_type in _PNG_IMAGE_CHUNKS:
            image_chunks.append(view[offset:end])
        elif chunk_type == b"eXIf":
            exif = data[offset + 8 : end - 4]
        elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
            keyword, _, payload = data[offset + 8 : end - 4].partition(b"\0")
            text_chunks[keyword] = chunk_type, payload
        offset = end
    if not exif:
        # ImageMagick writes EXIF as three header lines followed by hexadecimal digits.
        hex_lines = _read_png_text(text_chunks, b"Raw profile type exif").split(b"\n")[3:]
        with suppress(ValueError):
            exif = bytes.fromhex(b"".join(hex_lines).decode())
    exif = exif or _read_png_text(text_chunks, b"exif")
    return b"".join(image_chunks), Metadata(exif, _read_png_text(text_chunks, b"XML:com.adobe.xmp"))


def _read_png_text(text_chunks: dict[bytes, tuple[bytes, bytes]], keyword: bytes) -> bytes:
    """Return the decompressed text of the chunk named `keyword`, or b"" if it is absent or corrupt."""
    chunk_type, payload = text_chunks.get(keyword, (b"tEXt", b""))
    if chunk_type == b"tEXt":
        return payload
    if chunk_type == b"zTXt":
        text = payload[1:]
    else:
        text = payload[2:].split(b"\0", 2)[-1]  # after the language tag and the translated keyword
        is_compressed = payload.startswith(b"\1")
        if not is_compressed:
            return text
    try:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    except zlib.error:
        return b""


def strip_heif_metadata(data: bytes) -> bytes:
    """Return the AVIF or HEIC `data` with its EXIF and XMP items given a type that decoders ignore.

    These formats store the rotation in a separate property, which is unaffected.
    """
    header = re.sub(rb"(?s)(infe\x02.{7})(?:Exif|mime)", rb"\1skip", data[:_HEIF_HEADER_BYTES])
    return header + data[_HEIF_HEADER_BYTES:]

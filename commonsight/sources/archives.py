"""Tar, zip and Parquet files: listed once, then read member by member at the recorded offsets.

A member's locator is `KIND:NAME:OCCURRENCE::ARCHIVE`, where OCCURRENCE counts members of the same name
from 1. Its version is its `MemberLocation`.
"""

import bz2
import gzip
import lzma
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from compression import zstd
from functools import partial
from typing import IO, Any, cast
from urllib.parse import quote, unquote

from commonsight.base.parquet import CORRUPTION_ERRORS
from commonsight.base.parquet_pages import ParquetSizeError
from commonsight.errors import UnreadableError, UsageError
from commonsight.sources.files import SourceFile
from commonsight.sources.items import (
    MAX_FILE_SIZE,
    MEMBER_PREFIXES,
    UNREADABLE_PREFIX,
    Item,
    MemberLocation,
    check_size,
    get_file_kind,
    has_hidden_component,
    to_valid_unicode,
)
from commonsight.vision.decoding import SIGNATURE_BYTES, detect_format
lazy from commonsight.sources import parquet

# An archive may decompress to this multiple of its size, plus the allowance. Photographs hardly compress.
MAX_EXPANSION = 100
EXPANSION_ALLOWANCE = 256 * 2**20
# The member name of the one row that stands for the part of a tar that cannot be listed.
REMAINDER_NAME = "(rest of the archive)"

_EXPANSION_REASON = f"the archive unpacks to over the limit of {MAX_EXPANSION} times its size"
_DAMAGE_REASON = "the archive is damaged or cut off here"
_NESTED_ARCHIVE_REASON = "an archive inside an archive is not opened"
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    EOFError,
    OSError,
    ValueError,
)
_MAX_TAR_HEADER_SIZE = 2**20
# A zip's local file header: the signature, and the lengths of the name and of the extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800

# Each member's name, with its location or the reason why it is unreadable.
type _Members = Iterator[tuple[str, MemberLocation | str]]


def get_archive_locator(locator: str) -> str | None:
    """Return the locator of the archive that contains a member, or None if `locator` is not a member's."""
    locator = locator.removeprefix(UNREADABLE_PREFIX)
    return locator.partition("::")[2] if locator.startswith(MEMBER_PREFIXES) else None


def list_members(archive: Item, kind: str, file: SourceFile) -> list[Item] | None:
    """Return the rows of an archive's images, in stored order, or None for a Parquet file without images.

    Corruption, or a size over the limit, gives an unreadable row. An I/O error raises UnreadableError.
    """
    items = []
    name_counts: Counter[str] = Counter()
    try:
        members: _Members | None
        if kind == "parquet":
            members = parquet.list_parquet_members(file, archive.path)
            if members is None:
                return None
        else:
            members = _iter_tar_members(file) if kind == "tar" else _iter_zip_members(file)
        for name, location in members:
            name_counts[name] += 1
            locator = f"{kind}:{quote(name)}:{name_counts[name]}::{archive.locator}"
            item = Item(f"{archive.path}/{name}", archive.source, str(location), locator, archive.secret)
            items.append(item if isinstance(location, MemberLocation) else item.to_unreadable(location))
    except UsageError:  # It is a ValueError, but does not indicate corruption.
        raise
    except ParquetSizeError as error:
        return [archive.to_unreadable(str(error))]
    except (*_ARCHIVE_ERRORS, *CORRUPTION_ERRORS, NotImplementedError):
        return [archive.to_unreadable(f"not a {kind} file that can be read: it may be damaged or cut off")]
    return items


def restore_cached_members(
    archive: Item, archive_version: str, cached_members: list[tuple[str, str]]
) -> list[Item] | None:
    """Return a tar's rows from the `(locator, version)` pairs of a previous listing.

    Return None if `archive_version` is unknown or differs from the cached one, or the archive is not a tar.
    """
    readable_members = sorted(
        (MemberLocation.from_version(version), locator)
        for locator, version in cached_members
        if locator.startswith("tar:")
    )
    if {location.detail for location, _ in readable_members} != {archive_version} or not archive_version:
        return None
    ordered_members = [(locator, str(location)) for location, locator in readable_members]
    ordered_members += [
        (locator, reason) for locator, reason in cached_members if locator.startswith(UNREADABLE_PREFIX)
    ]
    items = []
    for locator, version in ordered_members:
        name = unquote(locator.removeprefix(UNREADABLE_PREFIX).split(":")[1])
        items.append(Item(f"{archive.path}/{name}", archive.source, version, locator, archive.secret))
    return items


def _normalize_member_name(name: str) -> str:
    return to_valid_unicode(posixpath.normpath(name).lstrip("/"))


def _get_member_kind(name: str) -> str:
    return "other" if has_hidden_component(name) else get_file_kind(name)


def _compute_expansion_limit(file: SourceFile) -> int:
    return MAX_EXPANSION * (file.size or MAX_FILE_SIZE) + EXPANSION_ALLOWANCE


def _open_tar_stream(file: SourceFile) -> IO[bytes]:
    """Return a tar's decompressed stream. If it is compressed, a seek backwards restarts decompression."""
    magic = file.read(10)
    file.seek(0)
    raw_stream = cast(IO[bytes], file)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw_stream, mode="rb"))
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.BZ2File(raw_stream)
    is_skippable_zstd_frame = magic[1:4] == b"\x2a\x4d\x18"  # pzstd writes one first.
    if magic.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_zstd_frame:
        return cast(IO[bytes], zstd.ZstdFile(raw_stream))
    return lzma.LZMAFile(raw_stream) if magic.startswith(b"\xfd7zXZ") else raw_stream


class _TarHeaderStream:
    """The stream that tarfile reads headers from, with a limit on their size.

    tarfile stops silently at a corrupt header. `last_block` tells that from the end-of-archive marker.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek = stream.seek
        self.tell = stream.tell
        self.last_block = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_TAR_HEADER_SIZE:
            raise tarfile.ReadError(f"invalid tar header size {size}")
        self.last_block = self._stream.read(size)
        return self.last_block


def _iter_tar_members(file: SourceFile) -> _Members:
    stream = _TarHeaderStream(_open_tar_stream(file))
    tar = tarfile.TarFile(fileobj=cast(Any, stream), encoding="utf-8")
    locations: dict[str, MemberLocation] = {}
    try:
        while member := tar.next():
            cast(Any, tar).members.clear()  # tarfile would keep every header in memory.
            if member.size < 0:
                break
            name = _normalize_member_name(member.name)
            kind = _get_member_kind(name)
            if member.isreg() and kind == "unknown" and member.size:
                signature = stream.read(min(member.size, SIGNATURE_BYTES))
                kind = "image" if detect_format(signature) else kind
            if member.isreg() and kind in ("tar", "zip"):
                yield name, _NESTED_ARCHIVE_REASON
            elif kind == "image" and member.isreg() and not member.issparse():
                locations[name] = MemberLocation(member.offset_data, member.size, member.chksum, file.version)
                yield name, locations[name]
            elif kind == "image" and not member.isdir():
                link_directory = posixpath.dirname(name) if member.issym() else ""
                target = _normalize_member_name(posixpath.join(link_directory, member.linkname))
                yield name, locations.get(target, "a link or special file, with no image of its own")
            if member.offset_data + member.size > _compute_expansion_limit(file):
                yield REMAINDER_NAME, _EXPANSION_REASON
                return
        if stream.last_block == bytes(tarfile.BLOCKSIZE):
            return
    except _ARCHIVE_ERRORS:
        # If the archive is truncated inside an image, reading that image's row reports it.
        if locations and _is_truncated(stream, locations.get(name)):
            return
    yield REMAINDER_NAME, _DAMAGE_REASON


def _is_truncated(stream: _TarHeaderStream, location: MemberLocation | None) -> bool:
    """Return whether `stream` ends before the last byte of the member at `location`."""
    if location is None:
        return False
    try:
        stream.seek(location.offset + location.size - 1)
        return not stream.read(1)
    except _ARCHIVE_ERRORS:
        return True


def _iter_zip_members(file: SourceFile) -> _Members:
    remaining_bytes = _compute_expansion_limit(file)
    with zipfile.ZipFile(cast(IO[bytes], file)) as archive:
        for member in archive.infolist():
            name = _normalize_member_name(_decode_zip_name(member).replace("\\", "/"))
            kind = "other" if member.is_dir() else _get_member_kind(name)
            is_encrypted = member.flag_bits & _ZIP_ENCRYPTED_FLAG
            # zipfile bounds the output of a partial read only for these methods.
            is_bounded_method = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if kind == "unknown" and is_bounded_method and not is_encrypted:
                with archive.open(member) as content:
                    kind = "image" if detect_format(content.read(SIGNATURE_BYTES)) else kind
            if kind in ("tar", "zip"):
                yield name, _NESTED_ARCHIVE_REASON
            elif kind != "image":
                continue
            elif is_encrypted:
                yield name, "the archive is encrypted"
            elif member.file_size > remaining_bytes:
                yield name, _EXPANSION_REASON
            else:
                remaining_bytes -= member.file_size
                compression = f"{member.compress_type}-{member.compress_size}"
                yield name, MemberLocation(member.header_offset, member.file_size, member.CRC, compression)


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name, as UTF-8 if valid. macOS and Linux tools omit the flag that declares UTF-8."""
    if member.flag_bits & _ZIP_UTF8_FLAG:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def create_member_reader(file: SourceFile, kind: str) -> Callable[[MemberLocation], bytes]:
    """Return a function that reads a member's bytes or raises UnreadableError. Stored order is fastest."""
    if kind == "parquet":
        return parquet.ParquetImageReader(file).read
    stream = _open_tar_stream(file) if kind == "tar" else cast(IO[bytes], file)
    return partial(_read_member, stream, kind)


def _read_member(stream: IO[bytes], kind: str, location: MemberLocation) -> bytes:
    check_size(location.size)
    try:
        data = _read_tar_member(stream, location) if kind == "tar" else _read_zip_member(stream, location)
    except (*_ARCHIVE_ERRORS, struct.error):
        raise UnreadableError(_DAMAGE_REASON) from None
    if len(data) != location.size:
        raise UnreadableError(_DAMAGE_REASON)
    return data


def _create_changed_error() -> UnreadableError:
    return UnreadableError("the archive has changed since it was listed", is_transient=True)


def _read_tar_member(stream: IO[bytes], location: MemberLocation) -> bytes:
    stream.seek(location.offset - tarfile.BLOCKSIZE)
    try:
        header = tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        raise _create_changed_error() from None
    if header.chksum != location.checksum:
        raise _create_changed_error()
    return stream.read(location.size)


def _read_zip_member(stream: IO[bytes], location: MemberLocation) -> bytes:
    # zipfile would parse the central directory for each shard: 0.6 s at 100,000 members, against 0.4 ms.
    method, compressed_size = map(int, location.detail.split("-"))
    check_size(compressed_size)
    stream.seek(location.offset)
    magic, name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(stream.read(_ZIP_LOCAL_HEADER.size))
    if magic != b"PK\3\4":
        raise _create_changed_error()
    stream.seek(name_length + extra_length, 1)
    data = stream.read(compressed_size)
    # Decompression stops at the declared size, however far the data would expand.
    if method == zipfile.ZIP_DEFLATED:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, location.size + 1)
    elif method == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(data, location.size + 1)
    elif method == zipfile.ZIP_LZMA:  # The same stream as in a .lzma file, with a shorter header.
        header = data[4:9] + b"\xff" * 8
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, MAX_FILE_SIZE)
        data = decompressor.decompress(header + data[9:], location.size)
    elif method != zipfile.ZIP_STORED:
        raise UnreadableError(f"zip compression method {method} is not supported")
    if zlib.crc32(data) != location.checksum:
        raise zipfile.BadZipFile
    return data

"""Validation of Parquet page headers before Arrow decompresses the pages.

Arrow allocates the uncompressed size that a page header declares, without comparing it with the footer,
and it does not expose the headers. They are structs in Thrift's compact protocol, parsed here.
"""

import io
import os
from typing import IO, Any

# A page may decompress to this multiple of its compressed size, plus the allowance in bytes. Writers put up
# to 1,024 images in one page, so a fixed limit would reject valid files; such pages hardly compress.
MAX_PAGE_EXPANSION = 4
PAGE_ALLOWANCE = 128 * 2**20
# The read sizes, in bytes, tried for a header that crosses the end of a read. Statistics can make it large.
_HEADER_READ_SIZES = (2**12, 2**24)

# Field IDs in parquet.thrift: of PageHeader, and of the value count in each of its nested headers.
_PAGE_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _DICTIONARY_HEADER = 1, 2, 3, 7
_VALUE_COUNT = 1
# The field ID of the nested header, by page type: DATA_PAGE and DATA_PAGE_V2.
_DATA_HEADERS = {0: 5, 3: 8}
# Type IDs in the compact protocol.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12


class ParquetSizeError(Exception):
    """Decoding would exceed a memory limit. The message gives the limit, but not the file's name."""


def get_chunk_size_bound(chunk: Any) -> int:
    """Return the bound that `PageValidator` enforces on the total uncompressed bytes of a column chunk.

    It is above the footer's value, because writers differ in whether they count headers and dictionaries.
    """
    return max(2 * int(chunk.total_uncompressed_size), 2**22)


class PageValidator(io.RawIOBase):
    """A view of `source` that validates each page header of one column chunk as it is read.

    Validating during Arrow's own reads avoids downloading a remote chunk twice. `read` raises
    ParquetSizeError for a page over the limit, and ValueError for a malformed header.
    """

    def __init__(self, source: IO[bytes], chunk: Any) -> None:
        self._source = source
        self._position = 0
        self._next_page_offset: int = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < chunk.data_page_offset:
            self._next_page_offset = chunk.dictionary_page_offset
        self._remaining_values: int = chunk.num_values
        self._remaining_bytes = get_chunk_size_bound(chunk)
        self.max_page_size = 0  # The uncompressed size of the largest page validated so far.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._source.seek(0, os.SEEK_END)
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._source.seek(start)
        data = self._source.read(size)
        self._position += len(data)
        while self._remaining_values > 0 and start <= self._next_page_offset < self._position:
            self._validate_next_page(memoryview(data)[self._next_page_offset - start :])
        return data

    def validate_all_pages(self) -> None:
        """Validate the remaining pages now, so that `max_page_size` covers the whole chunk."""
        while self._remaining_values > 0:
            self._validate_next_page(memoryview(b""))

    def _validate_next_page(self, buffer: memoryview) -> None:
        header, header_size = self._parse_header(buffer)
        try:
            size, compressed_size = header[_UNCOMPRESSED_SIZE], header[_COMPRESSED_SIZE]
            dictionary_length = header.get(_DICTIONARY_HEADER, {}).get(_VALUE_COUNT, 0)
            data_header_id = _DATA_HEADERS.get(header[_PAGE_TYPE])
            value_count = header[data_header_id][_VALUE_COUNT] if data_header_id else 0
            is_valid = min(size, compressed_size, value_count) >= 0 and dictionary_length <= size
        except KeyError, TypeError, AttributeError:
            is_valid = False
        if not is_valid:
            raise ValueError("malformed Parquet page header")

        size_limit = MAX_PAGE_EXPANSION * compressed_size + PAGE_ALLOWANCE
        if size > size_limit:
            raise ParquetSizeError(
                f"a Parquet page decompresses to {size // 2**20:,} MB, "
                f"over the limit of {size_limit // 2**20:,} MB"
            )
        if size > self._remaining_bytes:
            raise ValueError("the Parquet pages are larger than the footer declares")
        self._remaining_bytes -= size
        self._remaining_values -= value_count
        self._next_page_offset += header_size + compressed_size
        self.max_page_size = max(self.max_page_size, size)

    def _parse_header(self, buffer: memoryview) -> tuple[dict[int, Any], int]:
        """Return the next page's header and its size in bytes. `buffer` may hold only the start of it."""
        read_sizes = iter(_HEADER_READ_SIZES)
        while True:
            parser = _ThriftParser(buffer)
            try:
                return parser.parse_struct(), parser.offset
            except IndexError:
                read_size = next(read_sizes, None)
            if read_size is None:
                raise ValueError("truncated Parquet page header")
            self._source.seek(self._next_page_offset)
            buffer = memoryview(self._source.read(read_size))


class _ThriftParser:
    """Parses the types that page headers use. Raises IndexError at the end of the buffer."""

    _MAX_DEPTH = 8

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self.offset = 0

    def parse_struct(self, depth: int = 0) -> dict[int, Any]:
        """Return a struct's integer and struct fields by field ID, skipping booleans and binary values."""
        fields: dict[int, Any] = {}
        field_id = 0
        while field_header := self._read_byte():
            id_delta, field_type = divmod(field_header, 16)
            field_id = field_id + id_delta if id_delta else self._read_signed_integer()
            if field_type in (_I16, _I32, _I64):
                fields[field_id] = self._read_signed_integer()
            elif field_type == _STRUCT and depth < self._MAX_DEPTH:
                fields[field_id] = self.parse_struct(depth + 1)
            elif field_type == _BINARY:
                length = self._read_varint()
                self.offset += length
            elif field_type not in (_TRUE, _FALSE):
                raise ValueError(f"unexpected Thrift type {field_type} in a Parquet page header")
        return fields

    def _read_byte(self) -> int:
        self.offset += 1
        return self._buffer[self.offset - 1]

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._read_byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("malformed integer in a Parquet page header")

    def _read_signed_integer(self) -> int:
        zigzag = self._read_varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

"""Parquet files that embed their images, as Hugging Face data sets and img2dataset's output do.

A row is a member of the file, as in an archive. In its `MemberLocation`, `checksum` is the row group,
`offset` is the row index in that group, and `detail` is the column's name and the file's version.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, cast
from urllib.parse import quote, unquote

import pyarrow as pa

from commonsight.base.parquet import CORRUPTION_ERRORS, BoundedParquetFile, SizeBudget
from commonsight.base.parquet_pages import ParquetSizeError
from commonsight.errors import UnreadableError, UsageError
from commonsight.sources.files import SourceFile
from commonsight.sources.items import MAX_FILE_SIZE, MemberLocation, check_size, to_valid_unicode
from commonsight.vision.decoding import detect_format

# Of several image columns, the first with one of these names is read. The others are typically masks.
PREFERRED_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "photo", "picture")
# The number of non-null values that are inspected to decide whether a column holds images.
_SAMPLE_SIZE = 16


def _open_parquet(file: SourceFile) -> BoundedParquetFile:
    return BoundedParquetFile(cast(IO[bytes], file), file.size or 0)


def list_parquet_members(
    file: SourceFile, display_path: str
) -> Iterator[tuple[str, MemberLocation | str]] | None:
    """Return each image's name with its location or the reason why it is unreadable.

    Return None if the file has no image column. Raise ParquetSizeError or one of `CORRUPTION_ERRORS`.
    """
    table = _open_parquet(file)
    column_index = _find_image_column(table, display_path)
    return None if column_index is None else _iter_members(table, column_index, file)


def _find_image_column(table: BoundedParquetFile, display_path: str) -> int | None:
    """Return the leaf index of the column of image bytes, or None. Only candidate columns are read."""
    binary_columns = {
        index: leaf.path
        for index, leaf in table.columns.items()
        if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
    }
    for preferred_name in PREFERRED_COLUMNS:
        for index, name in binary_columns.items():
            # An oversized column with such a name is chosen too, so that its rows report the limit.
            is_preferred = name.lower().removesuffix(".bytes") == preferred_name
            try:
                if is_preferred and _contains_images(table, index):
                    return index
            except ParquetSizeError:
                return index

    image_columns = []
    size_error = None
    for index in binary_columns:
        try:
            if _contains_images(table, index):
                image_columns.append(index)
        except ParquetSizeError as error:
            size_error = error
    if len(image_columns) > 1:
        names = ", ".join(binary_columns[index] for index in image_columns)
        raise UsageError(
            f"{display_path} has several columns of images ({names}); rename the one to read to `image`"
        )
    if size_error and not image_columns:
        raise size_error
    return image_columns[0] if image_columns else None


def _contains_images(table: BoundedParquetFile, column_index: int) -> bool:
    """Return whether a column has values, and either Hugging Face's metadata or a sample shows images."""
    is_declared = False
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(table.arrow_schema.metadata[b"huggingface"])["info"]["features"]
        is_declared = features[table.columns[column_index].path.partition(".")[0]]["_type"] == "Image"
    sampled_count = 0
    for row_group in range(len(table.row_counts)):
        for values in table.stream_values(row_group, column_index, MAX_FILE_SIZE):
            for value in values.drop_null():
                if is_declared or detect_format(value.as_py()):
                    return True
                sampled_count += 1
                if sampled_count == _SAMPLE_SIZE:
                    return False
    return False


def _iter_members(
    table: BoundedParquetFile, column_index: int, file: SourceFile
) -> Iterator[tuple[str, MemberLocation | str]]:
    """Yield the members without reading the image column. img2dataset's failed downloads are omitted."""
    indices = {leaf.path: index for index, leaf in table.columns.items()}
    column_name = table.columns[column_index].path
    name_index = indices.get(column_name.rpartition(".")[0] + ".path", indices.get("key"))
    status_index = indices.get("status") if "error_message" in indices else None
    names = None if name_index is None else table.read_column(name_index)
    statuses = None if status_index is None else table.read_column(status_index)

    detail = f"{quote(column_name, safe='')}:{file.version}"
    budget = SizeBudget(file.size or 0)
    first_row = 0
    for row_group, row_count in enumerate(table.row_counts):
        rejection = None
        try:
            budget.consume(table.get_chunk(row_group, column_index).total_uncompressed_size)
        except ParquetSizeError as error:
            rejection = str(error)
        group_names = _slice_column(names, first_row, row_count)
        group_statuses = _slice_column(statuses, first_row, row_count)
        for row, (name, status) in enumerate(zip(group_names, group_statuses, strict=True)):
            if status in (None, "success"):
                image_path = to_valid_unicode(str(name or first_row + row))
                base_name = image_path.replace("\\", "/").rpartition("/")[2]
                yield base_name, rejection or MemberLocation(row, 0, row_group, detail)
        first_row += row_count


def _slice_column(column: Any, start: int, row_count: int) -> list[Any]:
    """Return `row_count` values of an Arrow column as Python objects, or None for each if it is absent."""
    return [None] * row_count if column is None else list(column.slice(start, row_count).to_pylist())


class ParquetImageReader:
    """Reads images by location. In ascending order, each row group is decoded only once."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._table: BoundedParquetFile | None = None
        self._current_chunk: tuple[int, str] | None = None  # The row group and the column's name.
        self._batches: Iterator[Any] = iter(())
        self._batch = pa.array([])
        self._batch_start = 0  # The row index of `_batch` in its row group.
        self._failure_reason: str | None = None  # Applies to all rows of the chunk after `_batch`.

    def read(self, location: MemberLocation) -> bytes:
        """Return one image's bytes, or raise UnreadableError."""
        chunk = (location.checksum, unquote(location.detail.partition(":")[0]))
        if chunk != self._current_chunk or location.offset < self._batch_start:
            self._current_chunk = chunk
            self._batches = self._iter_batches(*chunk)
            self._batch = pa.array([])
            self._batch_start = 0
            self._failure_reason = None
        while location.offset >= self._batch_start + len(self._batch):
            self._read_next_batch()

        data = self._batch[location.offset - self._batch_start].as_py()
        if data is None:
            raise UnreadableError("the row holds no image")
        check_size(len(data))
        return bytes(data)

    def _iter_batches(self, row_group: int, column_name: str) -> Iterator[Any]:
        self._table = self._table or _open_parquet(self._file)
        indices = {leaf.path: index for index, leaf in self._table.columns.items()}
        yield from self._table.stream_values(row_group, indices[column_name], MAX_FILE_SIZE)

    def _read_next_batch(self) -> None:
        if self._failure_reason is None:
            self._batch_start += len(self._batch)
            self._batch = pa.array([])
            try:
                self._batch = next(self._batches)
                return
            except ParquetSizeError as error:
                self._failure_reason = str(error)
            except (*CORRUPTION_ERRORS, LookupError, StopIteration):
                self._failure_reason = "the Parquet file is damaged here, or has changed since it was listed"
        raise UnreadableError(self._failure_reason)

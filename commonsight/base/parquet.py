"""Reading users' Parquet files in bounded memory: image files, lists and label tables.

A small file can decode to gigabytes in three ways. A large cell can compress well: the footer and the page
headers declare that before decompression. A dictionary or prefix encoding can repeat a value: the values
are measured before they are expanded, or are decoded a few at a time. Run-length encoding can hold billions
of rows: each row counts as `ROW_OVERHEAD` bytes.

All reads run on the calling thread. Arrow's own threads can abort the process if they still hold a Python
file when it exits.
"""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from commonsight.base.parquet_pages import PageValidator, ParquetSizeError, get_chunk_size_bound

# The columns read from a file may decode to this multiple of its size, plus the allowance, up to the maximum.
# Lists of similar paths compress about 50 times. Sizes are in bytes.
MAX_EXPANSION = 100
EXPANSION_ALLOWANCE = 128 * 2**20
MAX_DECODED_SIZE = 4 * 2**30
ROW_OVERHEAD = 64
# What Arrow, and `PageValidator`, raise for a malformed or truncated file.
CORRUPTION_ERRORS = (pa.ArrowException, OSError, ValueError)

# The worst-case size in bytes of one batch of values whose sizes are unknown before decoding.
_MAX_BATCH_BYTES = 64 * 2**20
# Rows per batch: for streamed values, such as images, and for whole columns.
_STREAM_BATCH_ROWS = 16
_COLUMN_BATCH_ROWS = 2**20
# Arrow's read size in bytes. Without a buffer it reads a whole column chunk, however large.
_BUFFER_SIZE = 2**20
# Arrow cannot decode these encodings to a dictionary array.
_DELTA_ENCODINGS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}


class SizeBudget:
    """The number of bytes that may still be decoded from `compressed_size` bytes of a file."""

    def __init__(self, compressed_size: int, allowance: int = EXPANSION_ALLOWANCE) -> None:
        self.limit = MAX_EXPANSION * compressed_size + allowance
        self._used = 0

    def check(self, size: int) -> None:
        """Raise ParquetSizeError if `size` more bytes would exceed the limit."""
        if self._used + size > self.limit:
            raise ParquetSizeError(
                f"the Parquet data decode to over the limit of {self.limit // 2**20:,} MB for their size"
            )

    def consume(self, size: int) -> None:
        """Count `size` bytes as decoded, or raise ParquetSizeError if they exceed the limit."""
        self.check(size)
        self._used += size


class BoundedParquetFile:
    """A Parquet file whose columns are read one at a time, by leaf index, with size checks.

    The constructor and the methods raise ParquetSizeError, or one of `CORRUPTION_ERRORS`. Repeated (list)
    columns are not supported, because one row of such a column has no size bound.
    """

    def __init__(self, source: IO[bytes], file_size: int) -> None:
        self._source = source
        file = pq.ParquetFile(source, pre_buffer=False)
        self.metadata: Any = file.metadata
        self.arrow_schema: Any = file.schema_arrow
        leaves = (file.schema.column(index) for index in range(len(file.schema)))
        self.columns: dict[int, Any] = {
            index: leaf for index, leaf in enumerate(leaves) if not leaf.max_repetition_level
        }
        self.row_counts: list[int] = [
            self.metadata.row_group(index).num_rows for index in range(self.metadata.num_row_groups)
        ]
        if any(row_count < 0 for row_count in self.row_counts):
            raise ValueError("negative row count in the Parquet footer")
        # Shared by all calls of `read_column`, since their results are held in memory together.
        self._budget = SizeBudget(file_size)
        self._budget.limit = min(self._budget.limit, MAX_DECODED_SIZE)
        self._budget.consume(ROW_OVERHEAD * sum(self.row_counts))

    def get_chunk(self, row_group: int, column_index: int) -> Any:
        """Return the footer's metadata for one column of one row group."""
        return self.metadata.row_group(row_group).column(column_index)

    def list_scalar_columns(self) -> dict[int, str]:
        """Return the names of the top-level columns that are neither nested nor binary, by leaf index."""
        names = {
            field.name
            for field in self.arrow_schema
            if not field.type.num_fields and "binary" not in str(field.type)
        }
        return {
            index: leaf.name
            for index, leaf in self.columns.items()
            if leaf.path == leaf.name and leaf.name in names
        }

    def read_column(self, column_index: int) -> Any:
        """Return all values of a column as an Arrow chunked array, without dictionary encoding."""
        arrays = []
        for row_group, row_count in enumerate(self.row_counts):
            chunk = self.get_chunk(row_group, column_index)
            self._budget.check(chunk.total_uncompressed_size)
            self._budget.check(row_count * self.columns[column_index].length)
            for values in self._iter_column_batches(row_group, column_index):
                self._budget.consume(_measure_decoded_size(values))
                arrays.append(values.dictionary_decode() if pa.types.is_dictionary(values.type) else values)
        return pa.chunked_array(arrays or [pa.array([], pa.string())])

    def stream_values(self, row_group: int, column_index: int, allowance: int) -> Iterator[Any]:
        """Yield a binary column of one row group as small Arrow arrays, for values as large as images.

        Their total size may be `MAX_EXPANSION` times the compressed size, plus `allowance` bytes.
        """
        chunk = self.get_chunk(row_group, column_index)
        budget = SizeBudget(chunk.total_compressed_size, allowance)
        batch_rows = min(_STREAM_BATCH_ROWS, _compute_batch_rows(get_chunk_size_bound(chunk)))
        reader = self._open_reader(PageValidator(self._source, chunk))
        for values in _iter_batches(reader, row_group, column_index, batch_rows):
            budget.consume(_measure_decoded_size(values))
            yield values

    def _iter_column_batches(self, row_group: int, column_index: int) -> Iterator[Any]:
        """Yield a column chunk as arrays that are dictionary-encoded, of fixed width, or of bounded size."""
        chunk = self.get_chunk(row_group, column_index)
        validator = PageValidator(self._source, chunk)
        if self.columns[column_index].physical_type != "BYTE_ARRAY":
            return _iter_batches(self._open_reader(validator), row_group, column_index, _COLUMN_BATCH_ROWS)

        if _DELTA_ENCODINGS.isdisjoint(chunk.encodings):
            reader = self._open_reader(validator, dictionary_columns=[column_index])
            empty_table = reader.read_row_groups([], column_indices=[column_index], use_threads=False)
            # Arrow ignores the request for a dictionary for some types, such as decimals.
            if pa.types.is_dictionary(_extract_leaf(empty_table.column(0)).type):
                return _iter_batches(reader, row_group, column_index, _COLUMN_BATCH_ROWS)

        validator.validate_all_pages()  # No value is larger than its page.
        batch_rows = _compute_batch_rows(validator.max_page_size)
        return _iter_batches(self._open_reader(validator), row_group, column_index, batch_rows)

    def _open_reader(self, validator: PageValidator, dictionary_columns: list[int] | None = None) -> Any:
        """Return Arrow's low-level reader, which selects columns by index. Names can be ambiguous."""
        reader = pq.ParquetReader()
        reader.open(
            validator,
            metadata=self.metadata,
            read_dictionary=dictionary_columns,
            buffer_size=_BUFFER_SIZE,
            pre_buffer=False,
        )
        return reader


def _compute_batch_rows(max_value_size: int) -> int:
    return min(max(_MAX_BATCH_BYTES // max(max_value_size, 1), 1), _COLUMN_BATCH_ROWS)


def _iter_batches(reader: Any, row_group: int, column_index: int, batch_rows: int) -> Iterator[Any]:
    for batch in reader.iter_batches(batch_rows, [row_group], [column_index], use_threads=False):
        yield _extract_leaf(batch.column(0))


def _extract_leaf(values: Any) -> Any:
    """Return the one selected leaf of a column that may be nested in structs."""
    while pa.types.is_struct(values.type):
        values = pc.struct_field(values, 0)
    return values


def _measure_decoded_size(values: Any) -> int:
    """Return the size in bytes of an array without dictionary encoding, without expanding it."""
    if not pa.types.is_dictionary(values.type):
        return int(values.nbytes)
    lengths = pc.binary_length(values.dictionary).take(values.indices)
    return int(pc.sum(lengths, min_count=0).as_py()) + 4 * len(values)

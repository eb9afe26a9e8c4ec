"""Values that pass between tasks through a store's files, so that no process holds them all.

The files are encrypted with a key that lasts for one run and is never stored, because a listing contains its
URLs' credentials and a killed run leaves its files behind. The cipher also detects corruption.
"""

import os
import pickle
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from commonsight.base.arrays import Ints, compute_offsets
from commonsight.errors import CommonsightError
from commonsight.storage.store import TEMPORARY_PREFIX, Store

Columns = list[str] | None  # the columns to load, or None for all

_NONCE_BYTES = 12


class Deferred[T](Protocol):
    """A value that is loaded in the process that needs it."""

    def load(self, columns: Columns = None) -> T:
        """Return the value, or only `columns` of a table."""

    def __len__(self) -> int:
        """Return the value's length, without loading it."""


@dataclass(frozen=True)
class InMemory[T]:
    """A value in memory, which is sent with the task that needs it."""

    value: T

    def load(self, columns: Columns = None) -> T:
        value: Any = self.value
        return self.value if columns is None else value[columns]

    def __len__(self) -> int:
        value: Any = self.value
        return len(value)


@dataclass(frozen=True)
class Concatenated:
    """Tables that load as their concatenation."""

    tables: Sequence[Deferred[pd.DataFrame]]

    def load(self, columns: Columns = None) -> pd.DataFrame:
        return pd.concat([table.load(columns) for table in self.tables], ignore_index=True)

    def __len__(self) -> int:
        return sum(map(len, self.tables))


@dataclass(frozen=True)
class Scratch:
    """One run's directory of encrypted files. The next run deletes any that is left behind."""

    store: Store
    directory: str = field(default_factory=lambda: TEMPORARY_PREFIX + uuid.uuid4().hex)
    key: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def write(self, contents: Iterable[Any]) -> tuple[str, Ints]:
        """Write `contents`, a sequence of buffers, to a new file. Return its name and their byte offsets."""
        cipher = self._create_cipher()
        chunks = []
        for content in contents:
            nonce = os.urandom(_NONCE_BYTES)
            chunks += [nonce, cipher.encrypt(nonce, content, None)]
        name = uuid.uuid4().hex
        self.store.write(f"{self.directory}/{name}", chunks)
        chunk_offsets = compute_offsets([len(chunk) for chunk in chunks])
        return name, chunk_offsets[::2]  # Each buffer is two chunks: its nonce and its ciphertext.

    def read(self, name: str, start: int, end: int) -> bytes:
        """Return the buffer between the offsets `start` and `end` of the file `name`."""
        try:
            encrypted = memoryview(self.store.read(f"{self.directory}/{name}", int(start), int(end)))
            nonce, ciphertext = encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:]
            return bytes(self._create_cipher().decrypt(nonce, ciphertext, None))
        except FileNotFoundError, InvalidTag, ValueError:
            raise CommonsightError(
                f"a working file in {self.store.url} is missing or damaged; "
                "see that every worker reaches the same store, on S3 or a shared disk, and run again"
            ) from None

    def write_values[T](self, values: Sequence[T]) -> list[Deferred[T]]:
        """Write `values`, which must have a length, and return a reference that loads each one whole."""
        if not values:
            return []
        name, offsets = self.write(map(_pickle_value, values))
        spans = zip(offsets.tolist(), offsets[1:].tolist(), strict=False)
        return [
            _StoredValue(self, name, *span, len(InMemory(value)))
            for span, value in zip(spans, values, strict=True)
        ]

    def write_table(self, table: pd.DataFrame) -> Deferred[pd.DataFrame]:
        """Write `table` without its index, so that each column can be loaded separately."""
        name, offsets = self.write(_pickle_value(table[column].values) for column in table)
        return _StoredTable(self, name, list(table), offsets, len(table))

    def scatter(self, table: pd.DataFrame, targets: Ints, partition_count: int) -> ScatteredFile:
        """Write `table` as `partition_count` record batches. `targets` gives each row's batch."""
        rows = pa.Table.from_pandas(table, preserve_index=False, nthreads=1)
        order = np.argsort(targets, kind="stable")
        sizes = np.bincount(targets, minlength=partition_count)
        # Batches are not split by column, since a shuffle may have millions of them, each with a few rows.
        batches = rows.take(order).combine_chunks().to_batches()
        starts = compute_offsets(sizes)
        buffers = (
            batches[0].slice(start, size).serialize() if size else b""
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=False)
        )
        if len(table):
            name, offsets = self.write(memoryview(buffer).cast("B") for buffer in buffers)
        else:
            name = ""
            offsets = starts
        return ScatteredFile(name, rows.schema.serialize().to_pybytes(), offsets, sizes)

    def gather(self, scattered: Sequence[ScatteredFile]) -> list[Deferred[pd.DataFrame]]:
        """Return, for each target partition, the table of its record batches in all of `scattered`."""
        unique_schemas: dict[bytes, bytes] = {}  # Equal schemas become one object, which is pickled once.
        files = [(file.name, unique_schemas.setdefault(file.schema, file.schema)) for file in scattered]
        offsets = np.stack([file.offsets for file in scattered])
        sizes = np.stack([file.sizes for file in scattered])
        return [
            _ShuffledPartition(self, files, offsets[:, index : index + 2], sizes[:, index])
            for index in range(sizes.shape[1])
        ]

    def _create_cipher(self) -> Any:
        return AESGCM(self.key)


@dataclass(frozen=True)
class ScatteredFile:
    """A file of record batches, with each batch's byte offset and row count."""

    name: str
    schema: bytes
    offsets: Ints
    sizes: Ints


@dataclass(frozen=True, slots=True)
class _StoredValue:
    scratch: Scratch
    name: str
    start: int
    end: int
    length: int

    def load(self, columns: Columns = None) -> Any:
        value = pickle.loads(self.scratch.read(self.name, self.start, self.end))
        return InMemory(value).load(columns)

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class _StoredTable:
    scratch: Scratch
    name: str
    columns: list[Any]
    offsets: Ints
    length: int

    def load(self, columns: Columns = None) -> pd.DataFrame:
        def read_column(column: str) -> pd.Series[Any]:
            index = self.columns.index(column)
            values = pickle.loads(self.scratch.read(self.name, *self.offsets[index : index + 2]))
            return pd.Series(values, dtype=values.dtype)

        requested = columns or self.columns
        loaded_columns = self.scratch.store.map_concurrently(read_column, requested)
        return pd.DataFrame(dict(zip(requested, loaded_columns, strict=True)), copy=False)

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class _ShuffledPartition:
    scratch: Scratch
    files: list[tuple[str, bytes]]  # each file's name and Arrow schema
    spans: Ints
    sizes: Ints

    def load(self, columns: Columns = None) -> pd.DataFrame:
        serialized_schemas = {schema for _, schema in self.files}
        schemas = {schema: pa.ipc.read_schema(pa.py_buffer(schema)) for schema in serialized_schemas}

        def read_batch(index: int) -> Any:
            name, schema = self.files[index]
            buffer = pa.py_buffer(self.scratch.read(name, *self.spans[index]))
            return pa.Table.from_batches([pa.ipc.read_record_batch(buffer, schemas[schema])])

        batches = self.scratch.store.map_concurrently(read_batch, np.flatnonzero(self.sizes).tolist())
        if not batches:
            _, first_schema = self.files[0]
            batches = [schemas[first_schema].empty_table()]
        rows = pa.concat_tables(batches, promote_options="permissive")
        rows = rows.select(columns or rows.column_names).combine_chunks()
        table: pd.DataFrame = rows.to_pandas(use_threads=False)
        return table

    def __len__(self) -> int:
        return int(self.sizes.sum())


def defer_values[T](scratch: Scratch | None, values: Sequence[T]) -> list[Deferred[T]]:
    """Return references to `values`: in `scratch` files, or in memory if `scratch` is None."""
    return scratch.write_values(values) if scratch else [InMemory(value) for value in values]


def _pickle_value(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

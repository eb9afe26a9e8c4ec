"""The catalog's stored tables, as Parquet partitions that are named by a hash of their content.

The partitions of `images` are in the order of results.csv, and `objects` has a matching partition for each.
`sketches` is partitioned by shard, and is only a cache.
"""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128_hexdigest

from commonsight.base.tables import build_table
from commonsight.execution.partitions import Concatenated, Partitioner, Table
from commonsight.execution.partitions.scratch import Columns
from commonsight.storage.blocks import DamagedError, read_block_if_valid
from commonsight.storage.manifest import Manifest
from commonsight.storage.schema import TABLE_SCHEMAS
from commonsight.storage.store import Store


@dataclass(frozen=True)
class StoredPartition:
    """One file of one of the TABLE_SCHEMAS. With an empty `key`, it has no rows."""

    store: Store
    table: str
    key: str

    def load(self, columns: Columns = None) -> pd.DataFrame:
        """Return its rows. A column that is newer than the file has only missing values."""
        schema = TABLE_SCHEMAS[self.table]
        dtypes = {name: schema[name] for name in columns or schema}
        if not self.key:
            return build_table(dtypes)
        # Read on this thread: Arrow's threads can abort the process if they hold the buffer at exit.
        file = self._open_file()
        stored_columns = [name for name in dtypes if name in file.schema_arrow.names]
        rows: pd.DataFrame = file.read(stored_columns, use_threads=False).to_pandas(use_threads=False)
        if len(stored_columns) == len(dtypes):
            return rows
        return build_table(dtypes, rows.reindex(range(len(self))))

    def __len__(self) -> int:
        return int(self._open_file().metadata.num_rows) if self.key else 0

    def _open_file(self) -> pq.ParquetFile:
        return pq.ParquetFile(pa.BufferReader(_read_verified(self.store, self.key)), pre_buffer=False)


def list_partitions(store: Store, manifest: Manifest, table: str) -> list[StoredPartition]:
    """Return the partitions of the published `table`. There is always at least one."""
    return [StoredPartition(store, table, key) for key in manifest.tables.get(table) or [""]]


def open_published_table(partitioner: Partitioner, manifest: Manifest, table: str) -> Table:
    """Return the published `table` as a `PartitionedTable`. A single partition is loaded into memory."""
    stored_partitions = list_partitions(partitioner.store, manifest, table)
    key = f"position in run {manifest.run}" if table != "sketches" else None
    if len(stored_partitions) == 1:
        return partitioner.from_value(stored_partitions[0].load(), key)
    return partitioner.from_partitions(stored_partitions, key)


def read_table(store: Store, manifest: Manifest, table: str, columns: Columns = None) -> pd.DataFrame:
    """Return `columns` of the whole published `table` as one DataFrame."""
    return Concatenated(list_partitions(store, manifest, table)).load(columns)


def write_partition(store: Store, rows: pd.DataFrame) -> str:
    """Write `rows` under a hash of their content, and return that key."""
    # Dictionary encoding costs time, and saves nothing on columns of unique values.
    unique_columns = ("path", "locator", "version", "digest", "sketch")
    dictionary_columns = [name for name in rows if name not in unique_columns]
    table = pa.Table.from_pandas(rows, preserve_index=False, nthreads=1)
    file = pa.BufferOutputStream()
    pq.write_table(
        table,
        file,
        compression="zstd",
        use_dictionary=dictionary_columns,
        write_statistics=False,
    )
    data = file.getvalue().to_pybytes()
    key = _compute_key(data)
    store.write(key, data, durable=True)
    return key


def is_block_valid(store: Store, key: str) -> bool:
    """Return whether the block or table partition `key` passes its checksums."""
    if not key.startswith("tables/"):
        return read_block_if_valid(store, key) is not None
    try:
        _read_verified(store, key)
    except DamagedError:
        return False
    return True


def _read_verified(store: Store, key: str) -> bytes:
    try:
        data = store.read(key)
    except FileNotFoundError:
        data = b""
    if _compute_key(data) != key:
        raise DamagedError(store.url, key)
    return data


def _compute_key(data: bytes) -> str:
    return f"tables/{xxh3_128_hexdigest(data)[:24]}.parquet"

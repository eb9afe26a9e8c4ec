"""Operations that relate a row of a partitioned table to rows in other partitions: look-up and rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from commonsight.base.arrays import Array, Ints, compute_offsets
from commonsight.base.tables import is_in
from commonsight.execution.partitions.partitioned import PartitionedTable, Table

# Temporary columns: the partition that a row came from, and its index there.
_ORIGIN = "_origin"
_ROW_INDEX = "_row_index"
# Rows of each partition that the bounds of a sort are chosen from. More give more even partitions.
_SAMPLE_ROWS = 64


def look_up_rows(queries: Table, columns: Sequence[str], table: Table, key: str = "digest") -> Table:
    """Return, for each partition of `queries`, the rows of `table` whose `key` occurs in its `columns`."""
    keys = queries[columns].map(_list_unique_keys, _get_partition_indices(queries), key).persist()
    if keys.row_count <= table.partitioner.partition_rows:
        matches = table.map(_select_matching_rows, keys.gather(), key)
    else:
        matches = table.shuffle(key).map(_select_matching_rows, keys.shuffle(key), key)
    return matches.repartition(queries.key, queries.partition_count, _get_origins).map(_drop_origin)


def compute_aligned_column(
    table: Table, transform: Callable[[Table], Table], column: str
) -> PartitionedTable[Array]:
    """Return `column` of `transform(table)` in the partitions and order of `table`, even if rows moved."""
    transformed = transform(table.map(_tag_with_origin, _get_partition_indices(table)))
    values = transformed[[_ORIGIN, _ROW_INDEX, column]]
    return values.repartition(table.key, table.partition_count, _get_origins).map(_restore_order, column)


def compute_ranks(table: Table) -> PartitionedTable[Array]:
    """Return each row's index from 0 in a stable sort of the whole of `table` by all its columns."""

    def sort_and_rank(tagged: Table) -> Table:
        starts = [0]  # the first rank in each partition
        if tagged.partition_count > 1:
            tagged, samples = tagged.map(_add_sample).persist_with_metadata()
            sample = pd.concat(samples, ignore_index=True)
            quantiles = len(sample) * np.arange(1, tagged.partition_count) // tagged.partition_count
            bounds = sample.iloc[_argsort_rows(sample)[quantiles]] if len(sample) else sample
            tagged = tagged.repartition(None, tagged.partition_count, _find_ranges, bounds)
            partition_sizes = [len(partition) for partition in tagged.partitions]
            starts = compute_offsets(partition_sizes).tolist()[:-1]
        return tagged.map(_add_rank, tagged.distribute(starts))

    return compute_aligned_column(table, sort_and_rank, "_rank")


def _get_partition_indices(table: PartitionedTable[Any]) -> PartitionedTable[int]:
    return table.distribute(range(table.partition_count))


def _list_unique_keys(table: pd.DataFrame, origin: int, key: str) -> pd.DataFrame:
    keys = pd.concat([table[column].dropna() for column in table]).drop_duplicates()
    return pd.DataFrame({key: keys.astype("str"), _ORIGIN: origin})


def _select_matching_rows(table: pd.DataFrame, keys: pd.DataFrame, key: str) -> pd.DataFrame:
    return table[is_in(table[key], keys[key])].merge(keys, on=key)


def _get_origins(table: pd.DataFrame) -> Ints:
    return table[_ORIGIN].to_numpy(np.int64)


def _drop_origin(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=_ORIGIN)


def _tag_with_origin(table: pd.DataFrame, origin: int) -> pd.DataFrame:
    return table.assign(_origin=origin, _row_index=np.arange(len(table)))


def _restore_order(table: pd.DataFrame, column: str) -> Array:
    return np.asarray(table[column].to_numpy()[np.argsort(table[_ROW_INDEX].to_numpy())])


def _argsort_rows(table: pd.DataFrame) -> Ints:
    """Return the sort order of `table`. Unlike pandas, Arrow compares a column only to break ties."""
    rows = pa.Table.from_pandas(table, preserve_index=False, nthreads=1).combine_chunks()
    return np.asarray(pc.sort_indices(rows, [(name, "ascending") for name in rows.column_names]), np.int64)


def _add_sample(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return table, table.iloc[:: len(table) // _SAMPLE_ROWS + 1].copy()


def _find_ranges(table: pd.DataFrame, bounds: pd.DataFrame) -> Ints:
    """Return, for each row of `table`, the number of `bounds` that sort before it."""
    order = _argsort_rows(pd.concat([table, bounds], ignore_index=True))
    range_indices = np.empty(len(order), np.int64)
    range_indices[order] = np.cumsum(order >= len(table))
    return range_indices[: len(table)]


def _add_rank(table: pd.DataFrame, start: int) -> pd.DataFrame:
    return table.assign(_rank=start + np.argsort(_argsort_rows(table)))

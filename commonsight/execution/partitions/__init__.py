"""Tables that are too large for one process, and the `Partitioner` that creates them."""

from commonsight.execution.partitions.partitioned import (
    JobHandle,
    PartitionedTable,
    Partitioner,
    Table,
    compute_partition_indices,
)
from commonsight.execution.partitions.relations import compute_aligned_column, compute_ranks, look_up_rows
from commonsight.execution.partitions.scratch import Concatenated, Deferred, InMemory, Scratch, defer_values

__all__ = [
    "Concatenated",
    "Deferred",
    "InMemory",
    "JobHandle",
    "PartitionedTable",
    "Partitioner",
    "Scratch",
    "Table",
    "compute_aligned_column",
    "compute_partition_indices",
    "compute_ranks",
    "defer_values",
    "look_up_rows",
]

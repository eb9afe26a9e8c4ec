"""`PartitionedTable`: a table in partitions, each of which one task processes with pandas.

A table of one partition stays in the calling process, where operations run immediately, so a small collection
runs the same code as a large one without a cluster. Dask's dataframes would need a cluster to find that
nothing has changed, and keep their partitions in the workers' memory.
"""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from commonsight.base.arrays import Ints
from commonsight.errors import CommonsightError
from commonsight.execution.executor import Executor, InlineExecutor
from commonsight.execution.partitions.scratch import (
    Columns,
    Concatenated,
    Deferred,
    InMemory,
    Scratch,
    defer_values,
)
from commonsight.storage.store import Store

type Table = PartitionedTable[pd.DataFrame]
# A column's name, or a function that returns each row's key.
type ShuffleKey = str | Callable[[pd.DataFrame], pd.Series[Any]]

# Rows in a partition. More rows mean fewer tasks and files, and cost a worker about 4 KB each.
PARTITION_ROWS = 50_000


class Partitioner:
    """Creates the partitioned tables of one run, and owns their scratch files, which it deletes on exit."""

    def __init__(self, store: Store | None = None, executor: Executor | None = None) -> None:
        """With no `store`, every table is one partition in memory. With no `executor`, tasks run inline."""
        self.executor = executor or InlineExecutor()
        self.partition_rows = PARTITION_ROWS if store else 2**62
        self.partition_count = 1  # of a table that has a row for each image
        self._store = store
        self._scratch = None if store is None else Scratch(store)
        self._has_scratch_files = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.scratch_directory:
            with suppress(OSError, CommonsightError):  # The next run deletes what is left.
                self.store.delete(self.scratch_directory)

    @property
    def store(self) -> Store:
        """The store that the tables belong to."""
        assert self._store
        return self._store

    @property
    def scratch(self) -> Scratch:
        """The scratch files through which tasks pass values to one another."""
        assert self._scratch
        self._has_scratch_files = True
        return self._scratch

    @property
    def scratch_directory(self) -> str | None:
        """The directory of the scratch files, or None if none has been written."""
        return self.scratch.directory if self._has_scratch_files else None

    def set_row_count(self, row_count: int) -> None:
        """Set `partition_count` for a table of `row_count` rows."""
        self.partition_count = max(math.ceil(row_count / self.partition_rows), 1)

    @property
    def optional_scratch(self) -> Scratch | None:
        """`scratch` if there are several partitions. Otherwise None, and results stay in memory."""
        return self.scratch if self.partition_count > 1 else None

    def map_file_jobs[R](
        self, fn: Callable[..., R], jobs: Sequence[Any], *shared: Any
    ) -> Iterator[tuple[Any, R]]:
        """Yield `(job, fn(job, *shared))` for light file operations, inline if there is one partition."""
        if self.partition_count > 1:
            return self.executor.map_jobs("", fn, jobs, *shared)
        return ((job, fn(job, *shared)) for job in jobs)

    def from_value[R](self, value: R, key: str | None = None) -> PartitionedTable[R]:
        """Return `value` as a table of one partition, in memory."""
        return self.from_partitions([InMemory(value)], key)

    def from_frame(self, table: pd.DataFrame) -> Table:
        """Return the DataFrame `table`, divided into partitions of `partition_rows`."""
        starts = range(0, max(len(table), 1), self.partition_rows)
        return self.from_partitions(
            [InMemory(table[start : start + self.partition_rows]) for start in starts]
        )

    def from_partitions[R](
        self, partitions: Sequence[Deferred[R]], key: str | None = None
    ) -> PartitionedTable[R]:
        """Return a table of `partitions`, divided by `key`. With no key, it joins no unrelated table."""
        name = uuid.uuid4().hex
        return PartitionedTable(self, key or f"no key ({name[:8]})", _Input(name), {name: partitions})

    def concatenate(self, partitions: Sequence[Deferred[pd.DataFrame]], max_rows: int | None = None) -> Table:
        """Return `partitions` in order, with short consecutive ones merged up to `max_rows`."""
        groups: list[list[Deferred[pd.DataFrame]]] = [[]]
        group_rows = 0
        row_limit = max_rows or self.partition_rows
        non_empty_partitions = [partition for partition in partitions if len(partition)]
        # If all are empty, the first is kept for its columns.
        for partition in non_empty_partitions or partitions[:1]:
            if groups[-1] and group_rows + len(partition) > row_limit:
                groups.append([])
                group_rows = 0
            groups[-1].append(partition)
            group_rows += len(partition)
        if len(groups) == 1 and all(isinstance(partition, InMemory) for partition in groups[0]):
            return self.from_value(Concatenated(groups[0]).load())
        return self.from_partitions([Concatenated(group) for group in groups])


class JobHandle(NamedTuple):
    """A job that can be loaded on any worker, and the index of the partition that it came from."""

    job: Deferred[Any]
    partition_index: int

    @property
    def size(self) -> int:
        """The job's length."""
        return len(self.job)


@dataclass(frozen=True)
class PartitionedTable[T]:
    """One value for each partition, usually a DataFrame. `map` is lazy until its result is needed.

    A mapped function receives one partition, which may be empty. If another argument is a `PartitionedTable`,
    it must have the same `key` and partition count, and the function receives its matching partition. Other
    arguments are passed to every task unchanged.
    """

    partitioner: Partitioner
    key: str  # what determines each row's partition, such as a column's name
    _plan: _Input | _Call
    _inputs: dict[str, Sequence[Deferred[Any]]]

    @property
    def partition_count(self) -> int:
        """The number of partitions."""
        return len(next(iter(self._inputs.values())))

    @property
    def is_in_memory(self) -> bool:
        """Whether the table is one partition in the calling process."""
        return all(
            len(partitions) == 1 and isinstance(partitions[0], InMemory)
            for partitions in self._inputs.values()
        )

    @property
    def scratch(self) -> Scratch | None:
        """The scratch files for this table's tasks, or None if it is in memory."""
        return None if self.is_in_memory else self.partitioner.scratch

    @property
    def partitions(self) -> Sequence[Deferred[T]]:
        """The partitions. The table must be in memory, persisted or shuffled, with no pending `map`."""
        assert isinstance(self._plan, _Input)
        return self._inputs[self._plan.name]

    @property
    def row_count(self) -> int:
        """The total length of `partitions`."""
        return sum(map(len, self.partitions))

    def __getitem__(self: Table, columns: Sequence[str]) -> Table:
        """Return a table of only `columns`. No other column is loaded."""
        if isinstance(self._plan, _Input) and not self.is_in_memory:
            plan = _Input(self._plan.name, list(columns))
            return PartitionedTable(self.partitioner, self.key, plan, self._inputs)
        return self.map(pd.DataFrame.__getitem__, list(columns))

    def map[R](self, fn: Callable[..., R], *args: Any) -> PartitionedTable[R]:
        """Return the table of `fn(partition, *args)` for each partition."""
        inputs = dict(self._inputs)
        call_arguments: list[Any] = [self._plan]
        for argument in args:
            if isinstance(argument, PartitionedTable):
                self._check_joinable(argument)
                inputs |= argument._inputs
                call_arguments.append(argument._plan)
            else:
                call_arguments.append(argument)
        plan = _Call(fn, tuple(call_arguments))
        mapped: PartitionedTable[R] = PartitionedTable(self.partitioner, self.key, plan, inputs)
        if mapped.is_in_memory:
            return self.partitioner.from_value(mapped._compute_partitions()[0], self.key)
        return mapped

    def collect[R](self, fn: Callable[..., R], *args: Any) -> list[R]:
        """Return the results of `map` in this process, in partition order. They should be small."""
        return self.map(fn, *args)._compute_partitions()

    def distribute[R](self, values: Sequence[R]) -> PartitionedTable[R]:
        """Return `values`, one for each partition, as a table that can be an argument of `map`."""
        return self.partitioner.from_partitions([InMemory(value) for value in values], self.key)

    def gather(self: Table) -> pd.DataFrame:
        """Return the whole table as one DataFrame in this process."""
        return pd.concat(self._compute_partitions(), ignore_index=True)

    def persist(self: Table) -> Table:
        """Compute the table now, so that later operations do not compute it again."""
        return self.map(_add_empty_metadata).persist_with_metadata()[0]

    def persist_with_metadata[R](self: PartitionedTable[tuple[pd.DataFrame, R]]) -> tuple[Table, list[R]]:
        """Persist the table of each `(table, metadata)` partition. Return it and the list of metadata."""
        pairs = self.collect(_persist_partition, self.scratch)
        table = self.partitioner.from_partitions([partition for partition, _ in pairs], self.key)
        return table, [metadata for _, metadata in pairs]

    def shuffle(self: Table, by: ShuffleKey, partition_count: int | None = None) -> Table:
        """Return the table with all rows that have the same value of `by` in one partition."""
        partition_count = partition_count or self.partitioner.partition_count
        key = by if isinstance(by, str) else by.__name__
        return self.repartition(key, partition_count, _hash_to_partitions, by, partition_count)

    def repartition(
        self: Table, key: str | None, partition_count: int, find_targets: Callable[..., Ints], *args: Any
    ) -> Table:
        """Move each row to the partition that `find_targets(partition, *args)` gives, a rule named `key`."""
        fits_in_memory = self.partitioner.partition_count == 1 or self.is_in_memory
        if partition_count == 1 and fits_in_memory:
            return self.partitioner.from_value(self.gather(), key)
        scratch = self.partitioner.scratch
        files = self.collect(_scatter_rows, self.map(find_targets, *args), partition_count, scratch)
        return self.partitioner.from_partitions(scratch.gather(files), key)

    def sort_by_position(self: Table, column: str, end: int, step: int = 1) -> Table:
        """Return the table sorted by `column`, which holds distinct integers below `end`.

        Each partition begins at a multiple of `step`. The sort within a partition is lazy, like `map`.
        """
        if self.is_in_memory:
            # The key is dropped, as it is for several partitions.
            return self.partitioner.from_partitions(self.partitions).map(_sort_partition, column)
        range_length = max(self.partitioner.partition_rows // step, 1) * step
        ranges = self.repartition(None, end // range_length + 1, _divide_into_ranges, column, range_length)
        return self.partitioner.concatenate(ranges.partitions).map(_sort_partition, column)

    def merge_partitions(self: Table) -> Table:
        """Return the table as one partition."""
        if self.is_in_memory:
            return self.partitioner.from_partitions(self.partitions)
        return self.partitioner.from_partitions([Concatenated(self.persist().partitions)])

    def reduce(self: Table, fn: Callable[..., pd.DataFrame], *args: Any) -> pd.DataFrame:
        """Return `fn(table, *args)`, for an `fn` that selects few rows and may run on subsets first."""
        table = self.map(fn, *args)
        while table.partition_count > 1:
            partitions = table.persist().partitions
            # Each round merges at least four partitions into one, so the loop ends.
            max_rows = max(self.partitioner.partition_rows, 4 * max(map(len, partitions)))
            table = self.partitioner.concatenate(partitions, max_rows).map(fn, *args)
        return table.gather()

    def list_jobs(self: PartitionedTable[list[Any]]) -> list[JobHandle]:
        """Return a handle for every job, where each partition is a list of jobs."""
        job_lists = self.collect(_persist_jobs, self.scratch)
        return [JobHandle(job, index) for index, jobs in enumerate(job_lists) for job in jobs]

    def run_jobs[R](
        self: PartitionedTable[list[Any]], label: str, fn: Callable[..., R], *shared: Any
    ) -> list[R]:
        """Return `fn(job, *shared)` for every job, in any order. Each partition is a list of jobs."""
        return [result for _, result in self._map_jobs(label, fn, None, shared)]

    def run_to_table(
        self: PartitionedTable[list[Any]],
        label: str,
        fn: Callable[..., pd.DataFrame],
        empty: pd.DataFrame,
        *shared: Any,
        unit: str = "image",
    ) -> Table:
        """Run jobs as `run_jobs` does, and return each resulting DataFrame in its job's partition.

        A partition with no jobs is `empty`, which also gives the columns of the results.
        """
        results: dict[int, list[Deferred[pd.DataFrame]]] = defaultdict(list)
        for handle, table in self._map_jobs(label, fn, self.scratch, shared, unit):
            results[handle.partition_index].append(InMemory(table) if self.is_in_memory else table)
        partitions = [
            Concatenated(results[index] or [InMemory(empty)]) for index in range(self.partition_count)
        ]
        if self.is_in_memory:
            return self.partitioner.from_value(partitions[0].load(), self.key)
        return self.partitioner.from_partitions(partitions, self.key)

    def _map_jobs(
        self: PartitionedTable[list[Any]],
        label: str,
        fn: Callable[..., Any],
        scratch: Scratch | None,
        shared: tuple[Any, ...],
        unit: str = "image",
    ) -> Iterator[tuple[JobHandle, Any]]:
        # With the longest first, the workers finish at about the same time.
        handles = sorted(self.list_jobs(), key=lambda handle: -handle.size)
        if handles:
            task = _JobRunner(fn, scratch)
            yield from self.partitioner.executor.map_jobs(
                label, task, handles, *shared, size=lambda job_handle: job_handle.size, unit=unit
            )

    def _check_joinable(self, other: PartitionedTable[Any]) -> None:
        """Raise ValueError unless related rows of this table and `other` are in matching partitions.

        The check also applies to tables of one partition, where a missing shuffle would not lose any row.
        """
        if (other.key, other.partition_count) != (self.key, self.partition_count):
            raise ValueError(
                f"cannot join a table in {self.partition_count} partitions by {self.key} with one in "
                f"{other.partition_count} by {other.key}; shuffle both by the same key"
            )

    def _compute_partitions(self) -> list[T]:
        jobs = [
            (index, {name: partitions[index] for name, partitions in self._inputs.items()})
            for index in range(self.partition_count)
        ]
        if self.is_in_memory:
            _, inputs = jobs[0]
            return [self._plan(inputs, {})]
        job_results = self.partitioner.executor.map_jobs("", _evaluate_partition, jobs, self._plan)
        results = {index: result for (index, _), result in job_results}
        return [results[index] for index in range(self.partition_count)]


def compute_partition_indices(keys: pd.Series[Any], partition_count: int) -> Ints:
    """Return the partition that a shuffle sends each of `keys` to. Missing keys are spread evenly."""
    has_key = keys.notna().to_numpy()
    indices = np.arange(len(keys)) % partition_count
    codes, unique_keys = pd.factorize(keys[has_key])
    values = unique_keys.to_numpy(np.int64 if unique_keys.dtype.kind in "iu" else object)
    indices[has_key] = (pd.util.hash_array(values, categorize=False) % partition_count)[codes]
    return indices


@dataclass(frozen=True, eq=False)
class _Input:
    """A leaf of a lazy table's plan: load `columns` of the input partition called `name`."""

    name: str
    columns: Columns = None

    def __call__(self, inputs: dict[str, Deferred[Any]], _: dict[Any, Any]) -> Any:
        return inputs[self.name].load(self.columns)


@dataclass(frozen=True, eq=False)
class _Call:
    """A node of a lazy table's plan: call `fn` on `args`. An argument that is a plan is evaluated once."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, inputs: dict[str, Deferred[Any]], computed: dict[Any, Any]) -> Any:
        values = []
        for argument in self.args:
            if isinstance(argument, _Input | _Call):
                if argument not in computed:
                    computed[argument] = argument(inputs, computed)
                values.append(computed[argument])
            else:
                values.append(argument)
        return self.fn(*values)


class _JobRunner:
    """Loads and runs the job of a handle. It has the name of `fn`, for Dask's dashboard and for errors."""

    def __init__(self, fn: Callable[..., Any], scratch: Scratch | None) -> None:
        self.__name__ = fn.__name__
        self._fn = fn
        self._scratch = scratch

    def __call__(self, handle: JobHandle, *shared: Any) -> Any:
        result = self._fn(handle.job.load(), *shared)
        return self._scratch.write_values([result])[0] if self._scratch else result


def _evaluate_partition(job: tuple[int, dict[str, Deferred[Any]]], plan: _Input | _Call) -> Any:
    _, inputs = job
    return plan(inputs, {})


def _add_empty_metadata(table: pd.DataFrame) -> tuple[pd.DataFrame, None]:
    return table, None


def _persist_partition[R](
    pair: tuple[pd.DataFrame, R], scratch: Scratch | None
) -> tuple[Deferred[pd.DataFrame], R]:
    table, metadata = pair
    if scratch:
        return scratch.write_table(table), metadata
    return InMemory(table.reset_index(drop=True)), metadata


def _persist_jobs[R](values: Sequence[R], scratch: Scratch | None) -> Sequence[Deferred[R]]:
    return defer_values(scratch, values)


def _scatter_rows(table: pd.DataFrame, targets: Ints, partition_count: int, scratch: Scratch) -> Any:
    return scratch.scatter(table, targets, partition_count)


def _hash_to_partitions(table: pd.DataFrame, by: ShuffleKey, partition_count: int) -> Ints:
    return compute_partition_indices(table[by] if isinstance(by, str) else by(table), partition_count)


def _divide_into_ranges(table: pd.DataFrame, column: str, range_length: int) -> Ints:
    return table[column].to_numpy(np.int64) // range_length


def _sort_partition(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table if table[column].is_monotonic_increasing else table.sort_values(column, ignore_index=True)

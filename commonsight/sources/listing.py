"""Expanding a user's sources to one row per image: on the driver, and on workers if the listing is large."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from commonsight.base.arrays import compute_offsets
from commonsight.base.formatting import format_skipped_files
from commonsight.errors import UsageError
from commonsight.execution.partitions import Deferred, InMemory, Partitioner, Scratch, Table, defer_values
from commonsight.settings import WebAccess
from commonsight.sources.items import Item, to_valid_unicode
from commonsight.sources.lister import Lister, ListingContext, create_first_steps
from commonsight.sources.listing_cache import ListingCache
from commonsight.sources.steps import PendingOutputs
from commonsight.sources.unique import deduplicate_items, with_unique_paths
from commonsight.sources.urls import strip_credentials

# The maximum number of rows that are converted to Arrow columns at once.
_MAX_BATCH_SIZE = 50_000
# The number of empty sources that a message names.
_MAX_NAMED_SOURCES = 3

log = logging.getLogger(__name__)


class _ListingJob(NamedTuple):
    """Deferred steps for one task. `order` is its path in the tree of tasks, and sorts in listing order."""

    order: tuple[int, ...]
    pending: Deferred[PendingOutputs]


class _TaskResult(NamedTuple):
    row_batches: list[Deferred[pd.DataFrame]]
    deferred_batches: list[Deferred[PendingOutputs]]
    nonempty_source_indices: set[int]
    skipped_counts: Counter[str]


class Listing:
    """The images of `sources`. The constructor lists about `budget` rows on the driver, and writes nothing.

    A source that cannot be listed completely raises CommonsightError. A source without images has no rows,
    so its stored images do not count as removed.
    """

    def __init__(self, sources: Iterable[Any], budget: int, context: ListingContext) -> None:
        self.skipped_counts: Counter[str] = Counter()  # The number of files without a row, by format name.
        self._budget = budget
        self._context = context
        self._row_batches: dict[tuple[int, ...], list[Deferred[pd.DataFrame]]] = {}
        self._jobs: list[_ListingJob] = []
        sources = list(sources)
        self._empty_sources = {
            index: os.fspath(source)
            for index, source in enumerate(sources)
            if isinstance(source, str | os.PathLike)
        }
        first_steps = create_first_steps(sources, budget, context)
        self._record_result((), _run_task(first_steps, budget, context, scratch=None))
        if not self._jobs:
            self._report_empty_sources()

    def to_table(self, partitioner: Partitioner) -> Table:
        """Finish the listing, and return `Item`'s columns and a `position` column, in the sources' order.

        An image that several sources reach has several rows.
        """
        while self._jobs:
            scratch = partitioner.scratch
            jobs = [_persist_job(job, scratch) for job in self._jobs]
            self._jobs = []
            job_results = partitioner.executor.map_jobs(
                "", _run_job, jobs, self._budget, self._context, scratch
            )
            for job, result in job_results:
                self._record_result(job.order, result)
            if not self._jobs:
                self._report_empty_sources()
        ordered_batches = [batch for _, batches in sorted(self._row_batches.items()) for batch in batches]
        rows = partitioner.concatenate(ordered_batches)
        start_positions = compute_offsets(list(map(len, rows.partitions))).tolist()[:-1]
        return rows.map(with_positions, rows.distribute(start_positions))

    def __len__(self) -> int:
        return sum(len(batch) for batches in self._row_batches.values() for batch in batches)

    def _record_result(self, order: tuple[int, ...], result: _TaskResult) -> None:
        self._row_batches[order] = result.row_batches
        for index, pending in enumerate(result.deferred_batches):
            self._jobs.append(_ListingJob((*order, index), pending))
        self.skipped_counts += result.skipped_counts
        for source_index in result.nonempty_source_indices:
            self._empty_sources.pop(source_index, None)

    def _report_empty_sources(self) -> None:
        """Raise UsageError if the listing has no rows. Otherwise log a warning if some sources have none."""
        sources = [to_valid_unicode(strip_credentials(source)) for source in self._empty_sources.values()]
        names = ", ".join(sources[:_MAX_NAMED_SOURCES])
        if len(sources) > _MAX_NAMED_SOURCES:
            names += f" and {len(sources) - _MAX_NAMED_SOURCES} more"
        if not len(self):
            skipped = (
                f", only {format_skipped_files(self.skipped_counts)}" if self.skipped_counts.total() else ""
            )
            raise UsageError(f"there are no images in {names}{skipped}" if sources else "no source was given")
        if sources:
            log.warning("There are no images in %s.", names)


def list_sources(
    sources: Iterable[Any],
    exclude: str | None = None,
    web: WebAccess = WebAccess(),
    previous_listing: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """List `sources` in this process, and return `Item`'s columns. `path` and `locator` are unique.

    `exclude` is the store being written. With `previous_listing`, unchanged tars are not opened.
    """
    partitioner = Partitioner()
    if previous_listing is None:
        cache = ListingCache()
    else:
        cache = ListingCache.from_table(partitioner.from_value(previous_listing))
    listing = Listing(sources, partitioner.partition_rows, ListingContext(exclude, web, cache))
    items = deduplicate_items(listing.to_table(partitioner)).map(lambda rows: rows.assign(listed=True))
    return with_unique_paths(items)[Item._fields].gather()


def with_positions(rows: pd.DataFrame, start: int) -> pd.DataFrame:
    """Return `rows` with a `position` column that counts from `start`."""
    return rows.assign(position=start + np.arange(len(rows)))


def _persist_job(job: _ListingJob, scratch: Scratch) -> _ListingJob:
    """Return `job` with its steps in scratch storage, if they are still in the driver's memory."""
    if not isinstance(job.pending, InMemory):
        return job
    return job._replace(pending=scratch.write_values([job.pending.value])[0])


def _run_job(job: _ListingJob, budget: int, context: ListingContext, scratch: Scratch) -> _TaskResult:
    return _run_task(job.pending.load(), budget, context, scratch)


def _run_task(
    pending: PendingOutputs, budget: int, context: ListingContext, scratch: Scratch | None
) -> _TaskResult:
    """Run one listing task. A worker writes its results to `scratch`; on the driver, `scratch` is None."""
    with Lister(budget, on_driver=scratch is None, context=context) as task:
        task.run(pending, task.resolve_file)
    batch_size = min(budget, _MAX_BATCH_SIZE)
    frames = (
        pd.DataFrame(task.rows[start : start + batch_size], columns=Item._fields, dtype="str")
        for start in range(0, len(task.rows), batch_size)
    )
    row_batches = [scratch.write_table(frame) if scratch else InMemory(frame) for frame in frames]
    deferred_batches = defer_values(scratch, task.split_deferred())
    return _TaskResult(row_batches, deferred_batches, task.nonempty_source_indices, task.skipped_counts)

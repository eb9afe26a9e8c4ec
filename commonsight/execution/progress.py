"""Reporting a stage's progress: a bar on a terminal, lines on other output, and updates to a listener."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta

lazy from rich import progress as rich
lazy from rich.console import Console

from commonsight.base.formatting import format_count

# Called with the amount of work that has just finished.
type ProgressCallback = Callable[[int], None]
# Takes a stage's label and total, and provides a `ProgressCallback` for the duration of the stage.
type ProgressListener = Callable[[str, int], AbstractContextManager[ProgressCallback]]

# Seconds between progress lines. A stage that is shorter prints none.
LOG_INTERVAL = 15.0

# Set by whatever displays the run elsewhere: Prefect's recorder, or the review page.
progress_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)
# Writes a line to the log of the Prefect flow run, while there is one.
run_log: ContextVar[Callable[[str], None] | None] = ContextVar("run_log", default=None)


@contextmanager
def track_progress(label: str, total: int, shard_count: int, unit: str) -> Iterator[ProgressCallback]:
    """Yield a function to call with the size of each finished shard. `total` and sizes count `unit`s.

    Nothing is reported if `label` is empty or `total` is 0.
    """
    if not (label and total):
        yield lambda _: None
        return
    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    write_run_log = run_log.get() or (lambda _: None)
    completed = finished_shards = 0
    start_time = last_line_time = time.monotonic()

    def advance_progress(amount: int) -> None:
        nonlocal completed, finished_shards, last_line_time
        for callback in callbacks:
            callback(amount)
        completed += amount
        finished_shards += 1
        now = time.monotonic()
        if 0 < completed < total and now > last_line_time + LOG_INTERVAL:
            last_line_time = now
            rate = completed / (now - start_time)
            remaining_time = timedelta(seconds=round((total - completed) / rate))
            expected_shards = max(shard_count, finished_shards + 1)  # A shard that kills its worker is split.
            line = (
                f"{label}: {completed:,} of {total:,} {unit}s, "
                f"{finished_shards:,} of {expected_shards:,} shards, "
                f"{rate:,.1f} a second, {remaining_time} left"
            )
            write_run_log(line)
            if sys.stderr and not is_terminal:
                print(line, file=sys.stderr, flush=True)

    with ExitStack() as stack:
        listeners = filter(None, [_show_progress_bar if is_terminal else None, progress_listener.get()])
        callbacks = [stack.enter_context(listener(label, total)) for listener in listeners]
        write_run_log(f"{label}: {format_count(total, unit)} in {format_count(shard_count, 'shard')}")
        yield advance_progress
    write_run_log(f"{label}: {completed:,} in {time.monotonic() - start_time:.1f} s")


@contextmanager
def _show_progress_bar(label: str, total: int) -> Iterator[ProgressCallback]:
    with rich.Progress(
        rich.TextColumn("{task.description:<24}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)

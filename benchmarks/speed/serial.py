"""Run a commonsight command, and print its serial time: the seconds in which a second worker had no work.

    python -m benchmarks.speed.serial discover ...

That is all the time outside the stages that have several jobs: the driver's, and that of single tasks.
"""

import atexit
import time
from contextlib import contextmanager
from unittest.mock import patch

from commonsight.cli import main
from commonsight.execution import executor
from commonsight.execution.progress import track_progress

START_TIME = time.perf_counter()
parallel_seconds = []


@contextmanager
def time_stage(label, total, job_count, unit):
    """Report a stage's progress as usual, and record its duration if it has several jobs."""
    start = time.perf_counter()
    with track_progress(label, total, job_count, unit) as advance:
        yield advance
    if job_count > 1:
        parallel_seconds.append(time.perf_counter() - start)


def print_serial_seconds():
    print(f"Serial seconds: {time.perf_counter() - START_TIME - sum(parallel_seconds):.2f}")


if __name__ == "__main__":
    atexit.register(print_serial_seconds)
    with patch.object(executor, track_progress.__name__, time_stage):
        main()

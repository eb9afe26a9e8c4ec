"""The queue of the review's background jobs: learning, indexing and exporting."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from commonsight.execution import progress
from commonsight.reviewing.failures import report_failure

# The number of finished jobs that are reported. It need only cover the time between two polls of the page.
MAX_FINISHED_JOBS = 5

type JobFunction = Callable[[], str | None]  # returns a message for the page, if it has one


class JobState(StrEnum):
    """The stages of a job's life cycle. The values are sent to the page."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


@dataclass(frozen=True)
class JobStatus:
    """One job at one moment. Jobs start and finish in the order of their `id`, which counts from 1."""

    id: int
    title: str
    state: JobState = JobState.QUEUED
    completed: int = 0  # the progress of the job's current stage, out of `total`
    total: int = 0
    message: str | None = None  # the result of a job that succeeded, or the error of one that failed

    def to_json(self) -> dict[str, Any]:
        """Return the `JobStatus` object that the page's `types.d.ts` declares."""
        return {
            "id": self.id,
            "title": self.title,
            "state": self.state.value,
            "completed": self.completed,
            "total": self.total,
            "message": self.message,
        }


class JobQueue:
    """Runs jobs one at a time, in order, on a background thread. All methods are thread-safe."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="review-jobs")
        self._lock = threading.Lock()
        self._job_ids = itertools.count(1)
        self._unfinished: deque[JobStatus] = deque()  # the first is running, or is the next to run
        self._finished: deque[JobStatus] = deque(maxlen=MAX_FINISHED_JOBS)

    def submit(self, title: str, function: JobFunction) -> None:
        """Queue a call of `function`, unless a job with the same `title` is queued and has not started."""
        with self._lock:
            if any(job.title == title and job.state is JobState.QUEUED for job in self._unfinished):
                return
            self._unfinished.append(JobStatus(next(self._job_ids), title))
            self._executor.submit(self._run_job, title, function)

    def get_active_job(self) -> JobStatus | None:
        """Return the job that is running or is the next to run, or None if the queue is idle."""
        with self._lock:
            return self._unfinished[0] if self._unfinished else None

    def list_finished_jobs(self) -> list[JobStatus]:
        """Return the most recently finished jobs, oldest first."""
        with self._lock:
            return list(self._finished)

    def close(self) -> None:
        """Cancel the queued jobs, and wait for the running job to finish."""
        self._executor.shutdown(cancel_futures=True)

    def _run_job(self, title: str, function: JobFunction) -> None:
        with self._lock:
            self._unfinished[0] = replace(self._unfinished[0], state=JobState.RUNNING)
        progress.progress_listener.set(self._track_progress)
        try:
            message = function()
            state = JobState.SUCCEEDED
        except BaseException as error:  # The executor would keep it in a future that nothing reads.
            message = f"{title} failed: {report_failure(title, error)}"
            state = JobState.FAILED
        with self._lock:
            self._finished.append(replace(self._unfinished.popleft(), state=state, message=message))

    @contextmanager
    def _track_progress(self, _label: str, total: int) -> Iterator[progress.ProgressCallback]:
        """Start a stage of `total` units in the running job, and yield a function that counts units."""

        def add_progress(amount: int) -> None:
            with self._lock:
                job = self._unfinished[0]
                self._unfinished[0] = replace(job, completed=job.completed + amount)

        with self._lock:
            self._unfinished[0] = replace(self._unfinished[0], completed=0, total=total)
        yield add_progress

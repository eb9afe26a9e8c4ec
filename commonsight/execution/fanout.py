"""Submitting jobs to a Dask cluster, with retries that isolate a job that kills its worker."""

import logging
import os
import pickle
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import itemgetter
from queue import Empty, SimpleQueue
from typing import Any

lazy import dask
lazy from distributed import CancelledError, Client, Future, KilledWorker
lazy from distributed.protocol.pickle import dumps
lazy from threadpoolctl import threadpool_limits

from commonsight.errors import CommonsightError

log = logging.getLogger(__name__)

# Seconds to wait for a silent scheduler: enough for a pod to be replaced.
SCHEDULER_TIMEOUT = 180.0
# Seconds to wait for a worker. An adaptive cluster may have to queue for one.
WORKER_TIMEOUT = 3600.0
# Seconds between refreshes of the list of workers.
WORKER_REFRESH_INTERVAL = 0.5
# If this many jobs have each killed a worker and none has succeeded, the cluster is at fault.
MAX_CRASHES = 10
# A task costs the driver and the scheduler some milliseconds. So once each thread has this many tasks,
# a task takes several jobs, up to a limit.
TASKS_PER_THREAD = 32
MAX_BUNDLE_SIZE = 16


@dataclass(frozen=True)
class Crashed:
    """The result of a job that kills its worker even when it runs alone."""

    reason: str = "it crashes the process that reads it"


def submit_jobs[Job, Result](
    client: Client,
    fn: Callable[..., Result],
    jobs: Sequence[Job],
    shared: tuple[Any, ...],
    split: Callable[[Job], Sequence[Job]] | None,
    bundled: bool,
) -> Iterator[tuple[Job, Result | Crashed]]:
    """Run `jobs` on the cluster of `client`, as `Executor.map_jobs` describes."""
    run = _run_bundled if bundled else _run_with_retries
    return run(_Cluster(client), fn, jobs, shared, split)


def count_threads(client: Client) -> int:
    """Return the number of worker threads in the cluster of `client`, once it has a worker."""
    return sum(_Cluster(client).get_workers().values())


class DaskResidentData[Job]:
    """Iterated map-reduce over data that stays on the workers.

    `jobs` are divided, in order, into one group for each worker thread, and `load(group, *shared)` builds a
    group's data. When a worker dies, Dask repeats its load and its steps on another, so neither function may
    mutate its arguments.
    """

    def __init__(self, client: Client, load: Callable[..., Any], jobs: Sequence[Job], *shared: Any) -> None:
        cluster = _Cluster(client)
        thread_addresses = list(Counter(cluster.get_workers()).elements())  # once for each thread
        addresses = thread_addresses[: len(jobs)]
        self._cluster = cluster
        self._worker_addresses = addresses
        boundaries = [0] + [len(jobs) * (index + 1) // len(addresses) for index in range(len(addresses))]
        self.groups = [list(jobs[start:end]) for start, end in pairwise(boundaries)]
        shared_future = cluster.submit(partial(tuple, shared))
        self._data = [
            cluster.submit(partial(_run_job, load, group), shared_future, worker_address=address)
            for group, address in zip(self.groups, addresses, strict=True)
        ]
        self._previous_steps: list[Future[Any] | None] = [None] * len(addresses)

    def step[Result](self, fn: Callable[..., tuple[Any, Result]], *args: Any) -> list[Result]:
        """Return each group's result of `state, result = fn(data, state, *args)`. State starts as None."""
        cluster = self._cluster
        workers = Counter(cluster.get_workers())
        # A group whose worker has died moves to a free thread, if there is one.
        free_addresses = (workers - Counter(self._worker_addresses)).elements()
        addresses = [
            address if address in workers else next(free_addresses, address)
            for address in self._worker_addresses
        ]
        self._worker_addresses = addresses
        args_future = cluster.submit(partial(tuple, args))
        steps = [
            cluster.submit(partial(_run_step, fn), data, previous_step, args_future, worker_address=address)
            for data, previous_step, address in zip(self._data, self._previous_steps, addresses, strict=True)
        ]
        self._previous_steps = list(steps)
        futures = [cluster.submit(itemgetter(1), step, watch=True) for step in steps]
        for _ in futures:
            cluster.wait_for_next()
        results = [cluster.get_result(future) for future in futures]
        if any(isinstance(result, Crashed) for result in results):
            raise _create_crash_error(fn)
        return results


def _run_bundled[Result, Job](
    cluster: _Cluster,
    fn: Callable[..., Result],
    jobs: Sequence[Job],
    shared: tuple[Any, ...],
    split: Callable[[Job], Sequence[Job]] | None,
) -> Iterator[tuple[Job, Result | Crashed]]:
    """Run `jobs` several to a task, and yield each job with its result."""

    def split_bundle(bundle: Sequence[Job]) -> list[Sequence[Job]]:
        smaller_jobs = split(bundle[0]) if split and len(bundle) == 1 else bundle
        return [[job] for job in smaller_jobs]

    thread_count = sum(cluster.get_workers().values()) if len(jobs) > TASKS_PER_THREAD else 1
    bundles = _create_bundles(jobs, thread_count)
    bundle_results = _run_with_retries(
        cluster, partial(_run_bundle, fn), bundles, shared, split_bundle if split else None
    )
    for bundle, results in bundle_results:
        # A bundle is reported as crashed only once it has been split down to one job.
        yield from zip(bundle, [results] if isinstance(results, Crashed) else results, strict=True)


def _create_bundles[Job](jobs: Sequence[Job], thread_count: int) -> list[Sequence[Job]]:
    """Divide `jobs` into bundles. The last are smaller, so that `thread_count` threads finish together."""
    max_size = min(len(jobs) // (thread_count * TASKS_PER_THREAD), MAX_BUNDLE_SIZE)
    bundles = []
    start = 0
    while start < len(jobs):
        remaining_count = len(jobs) - start
        bundle_size = max(min(max_size, remaining_count // (2 * thread_count)), 1)
        bundles.append(jobs[start : start + bundle_size])
        start += bundle_size
    return bundles


def _run_with_retries[Result, Job](
    cluster: _Cluster,
    fn: Callable[..., Result],
    jobs: Sequence[Job],
    shared: tuple[Any, ...],
    split: Callable[[Job], Sequence[Job]] | None,
) -> Iterator[tuple[Job, Result | Crashed]]:
    """Run one task for each of `jobs`, and yield each job with its result.

    Dask blames a worker's death on every task that the worker held, so a suspect job is retried with nothing
    else running.
    """
    waiting = deque(jobs)
    suspects = deque[Job]()
    running: dict[Future[Any], tuple[Job, str]] = {}
    crashed_jobs: list[Job] = []
    shared_future = None
    is_isolating = False
    has_succeeded = False
    while waiting or suspects or running:
        if shared_future is None or shared_future.status == "error":
            shared_future = cluster.submit(partial(tuple, shared))
        if not running:
            is_isolating = bool(suspects)
        queue = suspects if is_isolating else waiting
        # A suspect runs alone, so nothing is submitted while one runs or waits for the running tasks to end.
        is_draining = bool(running) and (is_isolating or bool(suspects))
        if not is_draining:
            running_counts = Counter(worker for _, worker in running.values())
            for worker in cluster.choose_workers(running_counts, 1 if is_isolating else len(waiting)):
                job = queue.popleft()
                task = partial(_run_job, fn, job)
                future = cluster.submit(task, shared_future, worker_address=worker, watch=True)
                running[future] = job, worker
        future = cluster.wait_for_next()
        job, _ = running.pop(future)
        result = cluster.get_result(future)
        if not isinstance(result, Crashed):
            has_succeeded = True
            yield job, result
            continue
        smaller_jobs = split(job) if split else []
        if smaller_jobs:
            waiting.extendleft(reversed(smaller_jobs))
        elif not is_isolating:
            suspects.append(job)
        else:
            crashed_jobs.append(job)
            is_cluster_at_fault = len(crashed_jobs) >= MAX_CRASHES and not has_succeeded
            if not split or shared_future.status == "error" or is_cluster_at_fault:
                raise _create_crash_error(fn)
    for job in crashed_jobs:
        yield job, Crashed()


class _Cluster:
    """Wraps a client, and raises CommonsightError where `as_completed` would wait for a lost cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._finished_futures: SimpleQueue[Future[Any]] = SimpleQueue()
        self._workers: dict[str, int] = {}
        self._refreshed_at = 0.0

    def get_workers(self) -> dict[str, int]:
        """Return the thread count of each worker, by address. Wait until there is at least one."""
        start_time = time.monotonic()
        has_warned = False
        placeholder_task = None
        while not self._workers or time.monotonic() > self._refreshed_at + WORKER_REFRESH_INTERVAL:
            with self._require_connection():
                self._workers = self._client.nthreads(callback_timeout=SCHEDULER_TIMEOUT)
            self._refreshed_at = time.monotonic()
            if self._workers:
                break
            # An adaptive cluster starts workers only for a task.
            placeholder_task = placeholder_task or self.submit(int)
            if self._refreshed_at > start_time + WORKER_TIMEOUT:
                raise CommonsightError(
                    f"the Dask cluster has had no workers for {WORKER_TIMEOUT:.0f} s; add some and run again"
                )
            if self._refreshed_at > start_time + 10 and not has_warned:
                log.warning("Waiting for the Dask cluster to have a worker")
                has_warned = True
            time.sleep(0.5 if has_warned else 0.05)
        return self._workers

    def choose_workers(self, running_counts: Counter[str], job_count: int) -> list[str]:
        """Return a worker address for each of up to `job_count` jobs, given each one's `running_counts`.

        Dask's own choice favours the worker that holds the shared values. Each thread gets a second job to
        hide the round trip, unless so few jobs are left that other threads would be idle.
        """
        workers = self.get_workers()
        total_threads = sum(workers.values())
        # Each thread has two slots. Those that run at once sort before those that queue.
        free_slots = sorted(
            (slot // thread_count, slot, worker)
            for worker, thread_count in workers.items()
            for slot in range(running_counts[worker], 2 * thread_count)
        )
        return [
            worker
            for assigned_count, (is_queued, _, worker) in enumerate(free_slots[:job_count])
            if not is_queued or job_count - assigned_count > total_threads
        ]

    def submit(
        self,
        fn: Callable[..., Any],
        *inputs: Future[Any] | None,
        worker_address: str | None = None,
        watch: bool = False,
    ) -> Future[Any]:
        """Start `fn(*inputs)`, preferably on `worker_address`. With `watch`, `wait_for_next` returns it.

        `fn` is sent as bytes, which Dask neither traverses nor hashes. The scheduler keeps them, so unlike
        scattered data they survive any worker.
        """
        payload = dumps(fn)
        key = f"{_get_function_name(fn)}-{uuid.uuid4().hex}"
        placement = {"workers": [worker_address], "allow_other_workers": True} if worker_address else {}
        with (
            self._require_connection(),
            dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}),
        ):
            future: Future[Any] = self._client.submit(_run_pickled, payload, *inputs, key=key, **placement)
            if watch:
                future.add_done_callback(self._finished_futures.put)
        return future

    def wait_for_next(self) -> Future[Any]:
        """Return the next watched future to finish. Raise if the cluster is lost meanwhile."""
        while True:
            with suppress(Empty):
                return self._finished_futures.get(timeout=WORKER_REFRESH_INTERVAL)
            self.get_workers()

    def get_result(self, future: Future[Any]) -> Any:
        """Return the value of the finished `future`, or `Crashed`. Re-raise the task's own exception."""
        try:
            with self._require_connection():
                if future.status != "error":
                    return future.result(timeout=SCHEDULER_TIMEOUT)
        except Exception:
            # A value that is lost before it is fetched is computed again, and may fail that time.
            if future.status != "error":
                raise
        try:
            return future.result()
        except KilledWorker:
            self._refreshed_at = 0.0
            return Crashed()

    @contextmanager
    def _require_connection(self) -> Iterator[None]:
        connection_error = CommonsightError(
            "lost contact with the Dask cluster; run again to resume from the finished work"
        )
        if self._client.status != "running":
            raise connection_error
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError | CancelledError) or self._client.status != "running":
                raise connection_error from error
            raise


class _SingleThreadedRunner:
    """Limits BLAS to one thread while any task runs, in a process that was started without that limit.

    BLAS rounding depends on the thread count, and the int8 network amplifies it enough to change boxes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_task_count = 0
        self._blas_limit = ExitStack()

    def run[Result](self, fn: Callable[..., Result], *args: Any) -> Result:
        """Return `fn(*args)`, computed with one BLAS thread."""
        with self._lock:
            if not self._active_task_count and os.environ.get("OPENBLAS_NUM_THREADS") != "1":
                self._blas_limit.enter_context(threadpool_limits(1, "blas"))
            self._active_task_count += 1
        try:
            return fn(*args)
        finally:
            with self._lock:
                self._active_task_count -= 1
                if not self._active_task_count:
                    self._blas_limit.close()


run_single_threaded = _SingleThreadedRunner().run


def _create_crash_error(fn: Callable[..., Any]) -> CommonsightError:
    return CommonsightError(
        f"workers keep dying in the step {_get_function_name(fn)!r}; if they are short of memory, "
        "use fewer --workers or a smaller --shard-size"
    )


def _get_function_name(fn: Callable[..., Any]) -> str:
    """Return the name of the function that `fn` wraps, for Dask's dashboard and for errors."""
    while isinstance(fn, partial):
        fn = fn.args[0] if fn.func in (_run_job, _run_step, apply_arguments, _run_bundle) else fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("_<>")


def _run_pickled(payload: bytes, *inputs: Any) -> Any:
    return run_single_threaded(pickle.loads(payload), *inputs)


def apply_arguments[Result](fn: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    """Return `fn(*args)`."""
    return fn(*args)


def _run_bundle[Result](fn: Callable[..., Result], jobs: Sequence[Any], *shared: Any) -> list[Result]:
    return [fn(job, *shared) for job in jobs]


def _run_job[Result](fn: Callable[..., Result], job: Any, shared: tuple[Any, ...]) -> Result:
    return fn(job, *shared)


def _run_step[Result](
    fn: Callable[..., Result], data: Any, previous_step: tuple[Any, Any] | None, args: tuple[Any, ...]
) -> Result:
    return fn(data, previous_step[0] if previous_step else None, *args)

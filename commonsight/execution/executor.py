"""`Executor`: the one interface through which stages run plain functions, inline or on a Dask cluster."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, Self, overload

lazy from distributed import Client

from commonsight.execution import fanout
from commonsight.execution.cluster import MAX_INLINE_IMAGES, open_cluster
from commonsight.execution.fanout import Crashed
from commonsight.execution.progress import track_progress
from commonsight.settings import RuntimeSettings

type SplitJob[Job] = Callable[[Job], Sequence[Job]]


class ResidentData(Protocol):
    """Groups of data that stay where they were loaded, for iterated map-reduce."""

    def step[Result](self, fn: Callable[..., tuple[Any, Result]], *args: Any) -> list[Result]:
        """Return each group's result of `state, result = fn(data, state, *args)`. State starts as None."""


class Executor(Protocol):
    """Runs functions with one BLAS thread each. Functions and their arguments must be picklable."""

    @property
    @abstractmethod
    def thread_count(self) -> int:
        """The number of jobs that can run at once."""

    @abstractmethod
    def run_jobs[Job, Result](
        self,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        shared: tuple[Any, ...],
        split: SplitJob[Job] | None,
        bundled: bool,
    ) -> Iterator[tuple[Job, Result | Crashed]]:
        """Implement `map_jobs`, without its progress reports."""

    @abstractmethod
    def load_resident(self, load: Callable[..., Any], jobs: Sequence[Any], *shared: Any) -> ResidentData:
        """Divide `jobs`, in order, into one group a thread, and keep each `load(group, *shared)` there."""

    @overload
    def map_jobs[Job, Result](
        self,
        label: str,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        *shared: Any,
        size: Callable[[Any], int] = len,
        unit: str = "image",
        bundled: bool = True,
        split: None = None,
    ) -> Iterator[tuple[Job, Result]]: ...
    @overload
    def map_jobs[Job, Result](
        self,
        label: str,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        *shared: Any,
        size: Callable[[Any], int] = len,
        unit: str = "image",
        bundled: bool = True,
        split: SplitJob[Job],
    ) -> Iterator[tuple[Job, Result | Crashed]]: ...
    def map_jobs[Job, Result](
        self,
        label: str,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        *shared: Any,
        size: Callable[[Any], int] = len,
        unit: str = "image",
        bundled: bool = True,
        split: SplitJob[Job] | None = None,
    ) -> Iterator[tuple[Job, Result | Crashed]]:
        """Yield `(job, fn(job, *shared))` for each of `jobs`, in order of completion.

        Progress is shown under `label`, unless that is empty, and a job counts as `size(job)` of `unit`.
        A job that kills its worker is replaced by `split(job)`. If that is empty, the job's result is
        `Crashed`; with no `split`, the run fails. If `bundled`, one Dask task may run several jobs.
        """
        with track_progress(label, sum(map(size, jobs)), len(jobs), unit) as advance:
            for job, result in self.run_jobs(fn, jobs, shared, split, bundled):
                advance(size(job))
                yield job, result

    def call[Result](self, fn: Callable[..., Result], *args: Any) -> Result:
        """Return `fn(*args)`, computed as one job."""
        [(_, result)] = self.map_jobs("", partial(fanout.apply_arguments, fn), [args])
        return result


class InlineExecutor(Executor):
    """Runs jobs one after another in the calling process."""

    @property
    def thread_count(self) -> int:
        return 1

    def run_jobs[Job, Result](
        self,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        shared: tuple[Any, ...],
        split: SplitJob[Job] | None,
        bundled: bool,
    ) -> Iterator[tuple[Job, Result]]:
        return ((job, fanout.run_single_threaded(fn, job, *shared)) for job in jobs)

    def load_resident(self, load: Callable[..., Any], jobs: Sequence[Any], *shared: Any) -> ResidentData:
        return _InlineResidentData(fanout.run_single_threaded(load, list(jobs), *shared))


class _InlineResidentData:
    def __init__(self, data: Any) -> None:
        self._data = data
        self._state: Any = None

    def step[Result](self, fn: Callable[..., tuple[Any, Result]], *args: Any) -> list[Result]:
        self._state, result = fanout.run_single_threaded(fn, self._data, self._state, *args)
        return [result]


class DaskExecutor(Executor):
    """Runs jobs on the cluster of `client`, and retries those whose worker dies."""

    def __init__(self, client: Client) -> None:
        self.client = client

    @property
    def thread_count(self) -> int:
        return fanout.count_threads(self.client)

    def run_jobs[Job, Result](
        self,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        shared: tuple[Any, ...],
        split: SplitJob[Job] | None,
        bundled: bool,
    ) -> Iterator[tuple[Job, Result | Crashed]]:
        return fanout.submit_jobs(self.client, fn, jobs, shared, split, bundled)

    def load_resident(self, load: Callable[..., Any], jobs: Sequence[Any], *shared: Any) -> ResidentData:
        return fanout.DaskResidentData(self.client, load, jobs, *shared)


class LazyExecutor(Executor):
    """Opens another executor on first use, so that a run with nothing to do starts no cluster.

    `open_delegate(image_count)` opens it. If a job arrives before `start`, `default_image_count` is used.
    """

    def __init__(
        self, open_delegate: Callable[[int], AbstractContextManager[Executor]], default_image_count: int
    ) -> None:
        self._open_delegate = open_delegate
        self._default_image_count = default_image_count
        self._delegate: Executor | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stack.__exit__(*exception_info)

    def start(self, image_count: int) -> Executor:
        """Return the delegate, which is first opened for `image_count` images if it is not open yet."""
        if self._delegate is None:
            self._delegate = self._exit_stack.enter_context(self._open_delegate(image_count))
        return self._delegate

    @property
    def thread_count(self) -> int:
        return self.start(self._default_image_count).thread_count

    def run_jobs[Job, Result](
        self,
        fn: Callable[..., Result],
        jobs: Sequence[Job],
        shared: tuple[Any, ...],
        split: SplitJob[Job] | None,
        bundled: bool,
    ) -> Iterator[tuple[Job, Result | Crashed]]:
        return self.start(self._default_image_count).run_jobs(fn, jobs, shared, split, bundled)

    def load_resident(self, load: Callable[..., Any], jobs: Sequence[Any], *shared: Any) -> ResidentData:
        return self.start(self._default_image_count).load_resident(load, jobs, *shared)


@contextmanager
def open_executor(
    runtime: RuntimeSettings, client: Client | None, image_count: int, *, allow_inline: bool = True
) -> Iterator[Executor]:
    """Yield an executor for `image_count` images: on `client`, on `runtime.scheduler` or on a local cluster.

    With `allow_inline`, a few images are processed in the calling process, unless the user chose a cluster.
    """
    is_cluster_requested = client is not None or runtime.scheduler or runtime.workers != "auto"
    if allow_inline and not is_cluster_requested and image_count <= MAX_INLINE_IMAGES:
        yield InlineExecutor()
    else:
        with open_cluster(runtime, client, image_count) as cluster_client:
            yield DaskExecutor(cluster_client)


def sort_longest_first[Job: Sized](jobs: Iterable[Job]) -> list[Job]:
    """Return `jobs` by descending length, so that the workers finish at about the same time."""
    return sorted(jobs, key=len, reverse=True)

import errno
import itertools
import os
import signal
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from distributed import Client, LocalCluster

from commonsight.errors import CommonsightError, UnreadableError
from commonsight.execution import fanout, progress
from commonsight.execution.cluster import open_cluster
from commonsight.execution.executor import DaskExecutor, InlineExecutor
from commonsight.execution.fanout import Crashed
from commonsight.execution.progress import progress_listener
from commonsight.settings import RuntimeSettings
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def _disposable_cluster():
    with open_cluster(RuntimeSettings(workers=2), None, 0) as client:
        yield client


@pytest.fixture
def workers(_disposable_cluster):
    """Two workers that may be killed."""
    wait_until(lambda: DaskExecutor(_disposable_cluster).thread_count == 2)
    return _disposable_cluster


def split_in_half(job):
    return [job[: len(job) // 2], job[len(job) // 2 :]] if len(job) > 1 else []


def sum_or_crash(job, crashing_numbers):
    if set(job) & crashing_numbers:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(job)


def raise_error(error):
    raise error


@pytest.mark.parametrize("inline", [False, True])
def test_each_job_is_done_once_and_counted(workers, inline):
    jobs = [(number,) * number for number in range(1, 20)]
    counted = []
    token = progress_listener.set(lambda label, size: nullcontext(counted.append))
    results = list(
        (InlineExecutor() if inline else DaskExecutor(workers)).map_jobs("Adding", sum_or_crash, jobs, set())
    )
    progress_listener.reset(token)
    assert sorted(results) == [(job, sum(job)) for job in jobs]
    assert sorted(counted) == list(range(1, 20))


def test_without_a_terminal_a_long_stage_prints_its_progress(monkeypatch, capsys):
    clock = itertools.count(step=20)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    list(InlineExecutor().map_jobs("Describing", len, ["a" * 100] * 3))
    assert capsys.readouterr().err.splitlines() == [
        "Describing: 100 of 300 images, 1 of 3 shards, 5.0 a second, 0:00:40 left",
        "Describing: 200 of 300 images, 2 of 3 shards, 5.0 a second, 0:00:20 left",
    ]


@pytest.mark.slow
def test_an_adaptive_cluster_starts_from_no_workers():
    options = {
        "n_workers": 0,
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as local_cluster, Client(local_cluster, set_as_default=False) as client:
        local_cluster.adapt(minimum=0, maximum=1, interval="100ms")
        with open_cluster(RuntimeSettings(), client, 1):
            assert (DaskExecutor(client).thread_count > 0, DaskExecutor(client).call(int, "7")) == (True, 7)


def test_two_jobs_go_to_two_workers(workers):
    results = DaskExecutor(workers).map_jobs(
        "", lambda job, shared: os.getpid(), ["a", "b"], bytes(1_000_000)
    )
    assert len({pid for _, pid in results}) == 2


@pytest.mark.slow
def test_only_the_crashing_jobs_are_reported(workers):
    jobs = [tuple(range(start, start + 4)) for start in range(0, 40, 4)]
    results = dict(DaskExecutor(workers).map_jobs("", sum_or_crash, jobs, {5, 6, 39}, split=split_in_half))
    assert sorted(job for job in results if isinstance(results[job], Crashed)) == [(5,), (6,), (39,)]
    assert sorted(number for job in results for number in job) == list(range(40))
    assert all(result == sum(job) for job, result in results.items() if result != Crashed())


@pytest.mark.slow
def test_a_run_fails_if_every_job_crashes(workers, monkeypatch):
    monkeypatch.setattr(fanout, "MAX_CRASHES", 2)
    with pytest.raises(CommonsightError, match="workers keep dying in the step 'sum_or_crash'"):
        next(DaskExecutor(workers).map_jobs("", sum_or_crash, [(1, 2, 3)], {1, 2, 3}, split=split_in_half))


def test_a_crash_that_cannot_be_split_is_an_error(workers):
    with pytest.raises(CommonsightError, match="workers keep dying"):
        DaskExecutor(workers).call(sum_or_crash, [1], {1})


def test_a_tasks_exception_is_reraised_unchanged(workers):
    with pytest.raises(OSError, match="Full") as caught:
        DaskExecutor(workers).call(raise_error, OSError(errno.ENOSPC, "Full", "file"))
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "file")
    with pytest.raises(UnreadableError) as caught:
        DaskExecutor(workers).call(raise_error, UnreadableError("busy", is_transient=True))
    assert caught.value.is_transient
    with pytest.raises(TimeoutError, match="slow"):
        DaskExecutor(workers).call(raise_error, TimeoutError("slow"))


def test_a_slow_task_does_not_time_out(workers, monkeypatch, tmp_path):
    """The task ends only after the caller has checked the cluster with its clock past `SCHEDULER_TIMEOUT`."""
    clock = itertools.count(step=fanout.SCHEDULER_TIMEOUT)
    worker_queries = []

    def count_threads(**options):
        worker_queries.append(None)
        if (tmp_path / "started").exists() and len(worker_queries) > 2:
            (tmp_path / "go").touch()
        return Client.nthreads(workers, **options)

    def wait_for_signal():
        (tmp_path / "started").touch()
        return wait_until((tmp_path / "go").exists)

    monkeypatch.setattr(workers, "nthreads", count_threads)
    monkeypatch.setattr(fanout, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert DaskExecutor(workers).call(wait_for_signal) is True


def test_resident_state_outlives_its_worker(workers, tmp_path):
    def load_group(group, log):
        with log.open("a") as file:
            file.write(f"{group}\n")
        return sum(group)

    def accumulate_total(data, state, factor):
        state = (state or 0) + data * factor
        return state, (state, os.getpid())

    inline = InlineExecutor().load_resident(load_group, [1, 2, 3, 4, 5], tmp_path / "inline-loads")
    assert [inline.step(accumulate_total, factor)[0][0] for factor in (1, 10)] == [15, 165]

    resident = DaskExecutor(workers).load_resident(load_group, [1, 2, 3, 4, 5], tmp_path / "loads")
    assert resident.groups == [[1, 2], [3, 4, 5]]
    resident.step(accumulate_total, 1)
    states, pids = zip(*resident.step(accumulate_total, 10), strict=True)
    assert (states, len(set(pids)), len((tmp_path / "loads").read_text().splitlines())) == ((33, 132), 2, 2)
    os.kill(pids[0], signal.SIGKILL)
    assert [state for state, _ in resident.step(accumulate_total, 100)] == [333, 1332]


def test_a_cluster_with_no_workers_is_an_error_not_a_hang(monkeypatch):
    monkeypatch.setattr(fanout, "WORKER_TIMEOUT", 1)
    empty = partial(LocalCluster, n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with empty() as empty_cluster, Client(empty_cluster, set_as_default=False) as client:
        with pytest.raises(CommonsightError, match="no workers"):
            DaskExecutor(client).call(int)
        client.close()
        with pytest.raises(CommonsightError, match="lost contact"):
            DaskExecutor(client).call(int)

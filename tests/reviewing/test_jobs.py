"""The queue of background jobs."""

import threading
from contextlib import closing

import pytest

from commonsight.errors import UsageError
from commonsight.execution.progress import track_progress
from commonsight.reviewing.jobs import JobQueue, JobState, JobStatus
from tests.support.processes import wait_until


@pytest.fixture
def job_queue():
    with closing(JobQueue()) as queue:
        yield queue


def wait_for_jobs(job_queue):
    wait_until(lambda: job_queue.get_active_job() is None)
    return job_queue.list_finished_jobs()


def test_jobs_run_in_order_report_progress_and_are_not_queued_twice(job_queue):
    started = threading.Event()
    resumed = threading.Event()

    def run_first_job():
        with track_progress("Describing", 10, 2, "image") as add_progress:
            add_progress(4)
            started.set()
            resumed.wait(60)

    job_queue.submit("Learning", run_first_job)
    assert started.wait(60)
    job_queue.submit("Learning", lambda: "queued while the first is running")
    job_queue.submit("Learning", lambda: "queued while the second is queued")
    job_queue.submit("Exporting", lambda: "exported")
    active_job = job_queue.get_active_job()
    resumed.set()

    assert active_job == JobStatus(1, "Learning", JobState.RUNNING, completed=4, total=10)
    assert [(job.id, job.state, job.message) for job in wait_for_jobs(job_queue)] == [
        (1, JobState.SUCCEEDED, None),
        (2, JobState.SUCCEEDED, "queued while the first is running"),
        (3, JobState.SUCCEEDED, "exported"),
    ]


@pytest.mark.parametrize(
    ("error", "expected_message", "has_traceback"),
    [
        (UsageError("no such category"), "Exporting failed: no such category", False),
        (OSError("disk full"), "Exporting failed: disk full", False),
        (KeyError("score"), "Exporting failed: internal error (KeyError: 'score')", True),
        (SystemExit(3), "Exporting failed: internal error (SystemExit: 3)", True),
    ],
)
def test_exception_fails_its_job_is_logged_and_does_not_stop_the_queue(
    job_queue, caplog, error, expected_message, has_traceback
):
    def raise_error():
        raise error

    job_queue.submit("Exporting", raise_error)
    job_queue.submit("Learning", lambda: None)
    failed_job, next_job = wait_for_jobs(job_queue)
    assert (failed_job.state, next_job.state) == (JobState.FAILED, JobState.SUCCEEDED)
    assert failed_job.message.startswith(expected_message)
    assert "Exporting failed" in caplog.text
    assert ("in raise_error" in caplog.text) == has_traceback

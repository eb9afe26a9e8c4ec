"""Runs that are killed, interrupted or out of disk space, with real processes."""

import os
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import commonsight
from commonsight.storage.blocks import read_block_if_valid
from commonsight.storage.store import Store
from tests.support.processes import find_free_port, wait_until

pytestmark = pytest.mark.slow

SHARD_PATTERN = r"shards/\w+/zarr\.json"


def list_extracted_images(url):
    """Return the file names of the images in the complete shards of the store at `url`."""
    store = Store(str(url))
    blocks = filter(None, (read_block_if_valid(store, f"shards/{name}") for name in store.list("shards")))
    return {Path(entry["locator"]).name for block in blocks for entry in block.metadata["inputs"]}


def test_a_run_killed_at_every_stage_gives_the_reference_results(crawl, crawl_store, start_cli):
    fault_points = [
        (SHARD_PATTERN, 2),
        (r"observations/\w+/zarr\.json", 1),
        (r"findings/\w+/words/zarr\.json", 2),
        (r"results\.csv", 0),
        (r"manifest\.json", 0),
        (r"report/index\.html", 0),
    ]
    for pattern, skip in fault_points:
        extracted_images = list_extracted_images(crawl_store)
        job = start_cli(
            *crawl.build_arguments(crawl_store), fault="kill job", fault_pattern=pattern, fault_skip=skip
        )
        assert job.wait_for_exit() == -signal.SIGKILL, (pattern, job.read_lines("err"))
        assert not extracted_images & set(job.read_lines("opened"))
        crawl.assert_readable(crawl_store)
        if pattern == SHARD_PATTERN:
            assert (
                extracted_images
                < list_extracted_images(crawl_store)
                < list_extracted_images(crawl.updated_store)
            )

    # As if it had been killed a moment sooner, before it deleted what the new manifest superseded.
    shutil.copytree(crawl.initial_store / "findings", crawl_store / "findings", dirs_exist_ok=True)
    final_job = start_cli(*crawl.build_arguments(crawl_store))
    assert (final_job.wait_for_exit(), final_job.read_lines("err"), final_job.read_lines("opened")) == (
        0,
        [],
        [],
    )
    crawl.assert_finished(crawl_store)
    assert len(list((crawl_store / "report/data").iterdir())) == len(
        list((crawl.updated_store / "report/data").iterdir())
    )


def test_a_killed_forget_is_finished_by_the_same_command(crawl, start_cli, tmp_path):
    store, reference_store = (
        shutil.copytree(crawl.updated_store, tmp_path / name) for name in ("store", "undisturbed")
    )
    files = sorted(crawl.batches[0].iterdir())[::2]
    commonsight.forget(reference_store, files)
    for pattern in (SHARD_PATTERN, r"manifest\.json", r"report/index\.html"):
        assert (
            start_cli("forget", store, *files, fault="kill job", fault_pattern=pattern).wait_for_exit()
            == -signal.SIGKILL
        )
        assert commonsight.open(store).embeddings.size
    commonsight.forget(store, files)
    assert (store / "results.csv").read_bytes() == (reference_store / "results.csv").read_bytes()
    actual, expected_files = (Store(str(entry)).get_fingerprints("") for entry in (store, reference_store))
    assert actual.keys() == expected_files.keys()


def test_a_run_that_loses_a_process_stops_cleanly_and_resumes(crawl, crawl_store, start_cli):
    def run_with_fault(fault):
        job = start_cli(*crawl.build_arguments(crawl_store), fault=fault, fault_pattern=SHARD_PATTERN)
        status = job.wait_for_exit()
        assert job.read_lines("triggered")
        crawl.assert_readable(crawl_store)
        return status, job.read_lines("err")

    connection_error = (
        "commonsight: error: lost contact with the Dask cluster; run again to resume from the finished work"
    )
    assert run_with_fault("kill driver") == (-signal.SIGKILL, [])
    status, error_lines = run_with_fault("interrupt")
    assert (status, list(filter(None, error_lines))) == (130, ["commonsight: interrupted"])
    assert run_with_fault("kill scheduler") == (1, [connection_error])
    assert run_with_fault("kill supervisor") == (1, [connection_error])
    assert run_with_fault("kill worker") == (0, [])
    crawl.assert_finished(crawl_store)


def test_only_the_image_that_crashes_its_worker_is_unreadable(crawl, crawl_store, start_cli, tmp_path):
    poison = Path(shutil.copy(next(crawl.batches[1].glob("*-001.jpg")), tmp_path / "poison.jpg"))
    with poison.open("ab") as file:
        file.write(b"\0")
    job = start_cli(*crawl.build_arguments(crawl_store), poison)
    assert (job.wait_for_exit(), job.read_lines("err")) == (0, [])
    results, expected = (
        pd.read_csv(entry / "results.csv", dtype=str) for entry in (crawl_store, crawl.updated_store)
    )
    assert results.iloc[-1][["path", "status"]].tolist() == [str(poison), "unreadable"]
    assert "crashes" in results["reason"].iloc[-1]
    pd.testing.assert_frame_equal(results.iloc[:-1], expected)

    second_job = start_cli(*crawl.build_arguments(crawl_store), poison)
    assert (second_job.wait_for_exit(), second_job.read_lines("opened")) == (0, [])


def test_a_second_run_on_a_store_is_refused_and_disturbs_nothing(crawl, crawl_store, start_cli):
    first = start_cli(
        *crawl.build_arguments(crawl_store), fault="pause", fault_pattern=SHARD_PATTERN, fault_skip=1
    )
    wait_until(lambda: first.read_lines("triggered"))
    assert first.list_listening_ips() == {"127.0.0.1"}
    assert "another run is writing to" in start_cli(*crawl.build_arguments(crawl_store)).read_error()
    crawl.assert_readable(crawl_store)
    (first.directory / "resume").touch()
    assert (first.wait_for_exit(), first.read_lines("err")) == (0, [])
    crawl.assert_finished(crawl_store)


@pytest.fixture
def small_disk(tmp_path):
    """A directory on a disk of 16 MB, or None where none can be mounted."""
    disk = tmp_path / "disk"
    disk.mkdir()
    with suppress(FileNotFoundError):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True)
    yield disk if disk.is_mount() else None
    if disk.is_mount():
        subprocess.run(["umount", disk], check=True)


def test_a_full_disk_is_one_line_and_loses_nothing(crawl, crawl_store, small_disk, start_cli, client):
    if small_disk:
        crawl_store = shutil.copytree(crawl_store, small_disk / "store")
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 300_000))
        assert "No space left on device" in start_cli(*crawl.build_arguments(crawl_store)).read_error()
        (small_disk / "filler").unlink()
    else:
        limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
        assert (
            "File too large" in start_cli(*crawl.build_arguments(crawl_store), preexec_fn=limit).read_error()
        )
    crawl.assert_readable(crawl_store)
    commonsight.discover(crawl.batches, crawl_store, client=client)
    crawl.assert_finished(crawl_store)


def test_a_users_cluster_with_threads_loses_its_scheduler_then_finishes(
    crawl, crawl_store, start_python, start_cli
):
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"

    def start_cluster_and_job(**fault):
        scheduler = start_python("-m", "dask", "scheduler", *loopback, "--port", port)
        wait_until(lambda: any("Scheduler at" in line for line in scheduler.read_lines("err")))
        worker = start_python(
            "-m", "dask", "worker", address, *loopback, "--nthreads", 3, "--no-nanny", **fault
        )
        return scheduler, worker, start_cli(*crawl.build_arguments(crawl_store), "--scheduler", address)

    scheduler, worker, job = start_cluster_and_job(fault="pause", fault_pattern=SHARD_PATTERN, fault_skip=1)
    wait_until(lambda: worker.read_lines("triggered"))
    os.kill(scheduler.process.pid, signal.SIGKILL)
    assert "lost contact with the Dask cluster" in job.read_error()
    worker.kill_processes()
    crawl.assert_readable(crawl_store)

    *_, job = start_cluster_and_job()
    assert (job.wait_for_exit(), job.read_lines("err")) == (0, [])
    crawl.assert_finished(crawl_store)


def test_a_run_on_s3_that_is_killed_blocks_nothing(crawl, bucket, start_cli):
    store = Store(f"{bucket}/store")
    store.filesystem.put(str(crawl.initial_store), store.root, recursive=True)
    previous_shards = set(store.list("shards"))
    arguments = crawl.build_arguments(store.url, shard_size=12)  # Fewer shards need fewer requests.
    job = start_cli(*arguments)
    wait_until(
        lambda: any(
            read_block_if_valid(store, f"shards/{new}") for new in set(store.list("shards")) - previous_shards
        )
    )
    os.killpg(job.process.pid, signal.SIGKILL)
    assert job.wait_for_exit() == -signal.SIGKILL
    crawl.assert_readable(store.url)

    extracted_images = list_extracted_images(store.url)
    assert extracted_images > list_extracted_images(crawl.initial_store)
    job = start_cli(*arguments)
    assert (job.wait_for_exit(), job.read_lines("err")) == (0, [])
    assert not extracted_images & set(job.read_lines("opened"))
    crawl.assert_finished(store.url)

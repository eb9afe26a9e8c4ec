"""The write lock of a local store, and the lease of a store on S3."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from commonsight.errors import CommonsightError
from commonsight.storage import lock
from commonsight.storage.lock import lock_store
from commonsight.storage.store import Store


@pytest.fixture
def s3_store(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL", 0.1)
    return Store(f"{bucket}/store")


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return Store(str(tmp_path / "store")) if request.param == "local" else request.getfixturevalue("s3_store")


def test_exactly_one_concurrent_run_acquires_the_lock(store):
    start_barrier = threading.Barrier(4)
    end_barrier = threading.Barrier(4)

    def try_lock(_):
        start_barrier.wait()
        try:
            with lock_store(store) as check_lock:
                end_barrier.wait()
                check_lock()
                return "wrote"
        except CommonsightError as error:
            end_barrier.wait()
            return str(error)[:11]

    with ThreadPoolExecutor(4) as threads:
        for _ in range(3):
            assert sorted(threads.map(try_lock, range(4))) == ["another run"] * 3 + ["wrote"]


def test_exception_releases_the_lock(store):
    with pytest.raises(ZeroDivisionError), lock_store(store):
        _ = 1 / 0
    with lock_store(store) as check_lock:
        check_lock()


def test_renewed_lease_blocks_a_run_on_another_machine(s3_store, monkeypatch, tmp_path):
    with lock_store(s3_store) as check_lock:
        with monkeypatch.context() as other_machine:
            other_machine.setattr("tempfile.tempdir", str(tmp_path))
            with pytest.raises(CommonsightError, match="another run"), lock_store(s3_store):
                pass
        check_lock()


def test_expired_lease_is_taken_over_and_its_holder_cannot_publish(s3_store, monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL", 3_600)
    monkeypatch.setattr(lock, "LEASE_TIMEOUT", 0)
    with lock_store(s3_store) as check_expired_lock:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with lock_store(s3_store) as check_lock:
            check_lock()
        with pytest.raises(CommonsightError, match="another run"):
            check_expired_lock()

"""The write lock of a store. A crashed holder never leaves a store locked permanently.

A local store uses an operating system file lock. An object store uses a lease that its holder renews.
"""

import itertools
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from commonsight.errors import BusyError, CommonsightError
from commonsight.storage.store import Store

# The name, in the store's root, of the lock file, or on an object store of the directory of leases.
LOCK_NAME = ".lock"
# The seconds between renewals of a lease.
RENEWAL_INTERVAL = 3.0
# The seconds without a renewal after which another run may take over a lease.
LEASE_TIMEOUT = 30.0

# The content of a released lease. An active lease holds its holder's token and its renewal count.
_RELEASED = b"released"


@contextmanager
def lock_store(store: Store) -> Iterator[Callable[[], None]]:
    """Hold the write lock of `store`, or raise `BusyError` if another run holds it.

    Yield a function to call before publishing or deleting. It raises `BusyError` if the lock has been lost,
    which can happen on an object store after this process was suspended or disconnected.
    """
    busy_error = BusyError(f"another run is writing to {store.url}; wait for it, or use another store")
    if store.is_local:
        Path(store.root).mkdir(parents=True, exist_ok=True)
        with hold_file_lock(Path(store.root, LOCK_NAME), busy_error):
            yield lambda: None
    else:
        with _hold_lease(store, busy_error) as check_lease:
            yield check_lease


@contextmanager
def hold_file_lock(path: Path, busy_error: CommonsightError) -> Iterator[None]:
    """Hold a file lock on `path`, or raise `busy_error`. The system releases it if the process dies."""
    file_lock = FileLock(path, blocking=False)
    try:
        file_lock.acquire()
    except Timeout:
        raise busy_error from None
    try:
        yield
    finally:
        file_lock.release()


@contextmanager
def _hold_lease(store: Store, busy_error: CommonsightError) -> Iterator[Callable[[], None]]:
    """Hold a lease on `store`, or raise `busy_error`. Yield a function that checks it is still valid.

    Leases are numbered files, of which only the highest is valid. An exclusive create ensures that only one
    run obtains the next number.
    """
    previous_numbers = _list_lease_numbers(store)
    if previous_numbers:
        _wait_for_lease_to_end(store, f"{LOCK_NAME}/{previous_numbers[-1]}", busy_error)
    lease_number = max(previous_numbers, default=0) + 1
    lease_name = f"{LOCK_NAME}/{lease_number}"
    token = uuid.uuid4().hex.encode()
    stop_event = threading.Event()

    def check_lease() -> None:
        if _list_lease_numbers(store)[-1:] != [lease_number]:
            raise busy_error

    def renew_lease() -> None:
        for renewal_count in itertools.count(1):
            if stop_event.wait(RENEWAL_INTERVAL):
                return
            with suppress(Exception):  # The next renewal may succeed, and `check_lease` detects a loss.
                store.write(lease_name, b"%s %d" % (token, renewal_count))

    try:
        with hold_file_lock(_get_liveness_path(token), busy_error):
            try:
                with store.translate_errors(FileExistsError):
                    store.filesystem.pipe_file(f"{store.root}/{lease_name}", token + b" 0", mode="create")
            except FileExistsError:
                raise busy_error from None
            renewal_thread = threading.Thread(target=renew_lease, daemon=True)
            renewal_thread.start()
            try:
                check_lease()
                for previous_number in previous_numbers:
                    store.delete(f"{LOCK_NAME}/{previous_number}")
                yield check_lease
            finally:
                stop_event.set()
                renewal_thread.join()
                with suppress(Exception):  # A lease that cannot be released expires.
                    store.write(lease_name, _RELEASED)
    finally:
        _get_liveness_path(token).unlink(missing_ok=True)


def _list_lease_numbers(store: Store) -> list[int]:
    return sorted(int(name) for name in store.list(LOCK_NAME) if name.isdigit())


def _wait_for_lease_to_end(store: Store, lease_name: str, busy_error: CommonsightError) -> None:
    """Return when the lease is released or expired, or its holder is dead. Otherwise raise `busy_error`.

    Expiry is detected by polling for a renewal, so the two machines' clocks need not agree.
    """

    def read_lease() -> bytes:
        try:
            return store.read(lease_name)
        except FileNotFoundError:  # Another run has taken over, and deleted this lease.
            raise busy_error from None

    initial_content = read_lease()
    liveness_path = _get_liveness_path(initial_content.partition(b" ")[0])
    if liveness_path.exists():
        with suppress(PermissionError), hold_file_lock(liveness_path, busy_error):
            liveness_path.unlink(missing_ok=True)
            return
    deadline = time.monotonic() + LEASE_TIMEOUT
    content = initial_content
    while content != _RELEASED and time.monotonic() < deadline:
        time.sleep(RENEWAL_INTERVAL / 3)
        content = read_lease()
        if content not in (initial_content, _RELEASED):
            raise busy_error


def _get_liveness_path(token: bytes) -> Path:
    """Return the local file that the holder of the lease with `token` keeps locked.

    A run on the same machine uses it to detect a dead holder at once, without waiting for expiry.
    """
    return Path(tempfile.gettempdir(), f"commonsight-{token[:32].hex()}.lock")

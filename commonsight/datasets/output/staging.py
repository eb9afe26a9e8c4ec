"""The hidden directory in which an export is written before it is moved to `--out`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from xxhash import xxh3_64_hexdigest

from commonsight.errors import CommonsightError

STAGING_PREFIX = ".commonsight-partial-"
_LOCK_NAME = ".lock"


@contextmanager
def create_staging_directory(root: Path, file_name: str) -> Iterator[Path]:
    """Yield an empty directory under `root`, and remove it afterwards, with any that killed exports left.

    Raise CommonsightError if another export with the same `root` and `file_name` is running.
    """
    missing_directories = [directory for directory in (root, *root.parents) if not directory.exists()]
    for directory in reversed(missing_directories):  # With `parents=True`, a deep path overflows the stack.
        directory.mkdir(exist_ok=True)
    for leftover in root.glob(f"{STAGING_PREFIX}*"):
        with suppress(Timeout, OSError), _lock_and_remove(leftover):
            pass  # Its lock was free, so the export that created it has ended.
    staging = root / (STAGING_PREFIX + xxh3_64_hexdigest(os.fsencode(file_name)))
    try:
        with _lock_and_remove(staging):
            (staging / "files").mkdir()
            yield staging / "files"
    except Timeout:
        raise CommonsightError(
            f"another export is writing to {root / file_name}; wait for it, or choose another --out"
        ) from None


@contextmanager
def _lock_and_remove(directory: Path) -> Iterator[None]:
    """Hold the lock of the staging `directory` during the block, and then remove the directory.

    Raise Timeout if the lock is held. The operating system releases it when its process ends.
    """
    if directory.is_symlink():
        raise FileExistsError(f"{directory} is a link; remove it")
    lock_path = directory / _LOCK_NAME
    lock = FileLock(lock_path, blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # The next export removes whatever remains.
            for entry in set(directory.iterdir()) - {lock_path}:
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
            lock_path.unlink()
        lock.release()
        with suppress(OSError):  # Another export may have locked the directory since.
            directory.rmdir()

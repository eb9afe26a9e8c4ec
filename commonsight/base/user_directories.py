"""Directories that are private to the current user, and a fallback for an unwritable home directory."""

import os
import stat
import tempfile
from pathlib import Path

from commonsight.errors import CommonsightError


def is_writable(directory: str | Path) -> bool:
    """Return whether `directory` is writable, or can be created. Return False for an unexpanded `~`."""
    if str(directory).startswith("~"):
        return False
    path = Path(directory).absolute()
    existing_path = next(ancestor for ancestor in (path, *path.parents) if os.access(ancestor, os.F_OK))
    return os.access(existing_path, os.W_OK | os.X_OK) and existing_path.is_dir()


def is_private(directory: Path) -> bool:
    """Return whether `directory` is a directory, not a symbolic link, that no other user can access."""
    try:
        status = directory.lstat()
    except OSError:
        return False
    if os.name == "nt":  # Windows uses access control lists, which make a user's directories private.
        return stat.S_ISDIR(status.st_mode)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def create_private_directory(directory: Path) -> Path:
    """Create `directory` with mode 700, and return it. Raise if it exists and other users can access it."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if not is_private(directory):
        raise CommonsightError(f"{directory} belongs to another user or is open to others; remove it")
    return directory


def get_fallback_home() -> Path:
    """Return the cache location for a user with no writable home. Call `create_private_directory` on it."""
    return Path(tempfile.gettempdir(), f"commonsight-{'home' if os.name == 'nt' else os.geteuid()}")


def expand_home(path: str) -> Path:
    """Expand `~` in `path`. Unlike `Path.expanduser`, do not raise if the user has no home directory."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

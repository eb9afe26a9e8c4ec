"""Portable paths and shell arguments as strings. Paths use forward slashes, which Windows also accepts."""

import os
import re
import shlex

# The start of an absolute POSIX or Windows path. A store may be created on one and opened on the other.
ABSOLUTE_PATH_PATTERN = r"(?:/|[A-Za-z]:(?:/|$))"


def to_forward_slashes(path: str) -> str:
    """Replace the separators in `path` with forward slashes. A backslash is a separator only on Windows."""
    return path.replace(os.sep, "/")


def get_real_path(path: str) -> str:
    """Return `path` as an absolute path with forward slashes, with symbolic links resolved."""
    return to_forward_slashes(os.path.realpath(path))


def is_absolute(path: str) -> bool:
    """Return whether `path`, which has forward slashes, starts at the root or at a drive letter."""
    return bool(re.match(ABSOLUTE_PATH_PATTERN, path))


def quote_argument(text: str, windows: bool = os.name == "nt") -> str:
    """Quote `text` as one shell argument.

    With `windows`, the result is valid in both cmd and PowerShell if possible, and otherwise in PowerShell.
    """
    if not windows:
        return shlex.quote(text)
    if re.fullmatch(r"[\w./:-]+", text):
        return text
    if re.search(r"[$`\"%!“”„]", text):
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", text) + "'"
    return f'"{text}"'

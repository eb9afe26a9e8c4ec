"""Compilation of numba kernels, with an on-disk cache if the current user has a safe location for one."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba

from commonsight.base.user_directories import (
    create_private_directory,
    expand_home,
    get_fallback_home,
    is_writable,
)
from commonsight.errors import CommonsightError


def compile_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator with `options` that releases the GIL and caches the compiled code.

    If no cache directory is usable, each process compiles the function again.
    """

    def compile_function(function: Function) -> Function:
        config: Any = numba.config
        configured_directory = config.CACHE_DIR
        try:
            # numba raises RuntimeError if it can write to none of its cache directories.
            with suppress(RuntimeError, OSError, CommonsightError):
                if not any(map(is_writable, _list_cache_directories(function, configured_directory))):
                    config.CACHE_DIR = str(create_private_directory(get_fallback_home()) / ".cache/numba")
                return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
        finally:
            config.CACHE_DIR = configured_directory
        return cast(Function, numba.njit(nogil=True, **options)(function))

    return compile_function


def _list_cache_directories(function: Callable[..., Any], configured_directory: str) -> list[str]:
    """Return the cache directories that numba tries: `NUMBA_CACHE_DIR`, `__pycache__` and the user's."""
    source_cache = expand_home(inspect.getfile(function)).with_name("__pycache__")
    user_cache = expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "numba"
    directories = (configured_directory, source_cache, user_cache)
    return [str(directory) for directory in directories if directory]

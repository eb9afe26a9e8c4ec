"""Markers that follow from a test's fixtures or other markers, and the order in which files run."""

from collections import defaultdict
from statistics import fmean

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    add_implied_markers(items)
    yield  # Other plugins deselect tests by `-m` and `-k` here.
    sort_slow_files_first(items)


def add_implied_markers(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        if item.get_closest_marker("browser") or item.get_closest_marker("prefect"):
            item.add_marker("slow")


def sort_slow_files_first(items):
    """Order the files by their fraction of slow tests, so that no xdist worker starts a long file last."""
    slow_flags = defaultdict(list)
    for item in items:
        slow_flags[item.path].append(item.get_closest_marker("slow") is not None)
    slow_fractions = {path: fmean(flags) for path, flags in slow_flags.items()}
    items.sort(key=lambda item: (-slow_fractions[item.path], item.path))

"""Vectorised operations on columns of locators, and checks for whether their files still exist."""

import os
from collections.abc import Iterator
from urllib.parse import unquote

import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from commonsight.base.paths import ABSOLUTE_PATH_PATTERN, is_absolute, to_forward_slashes
from commonsight.sources.files import (
    call_with_filesystem,
    to_local_locator,
    to_local_path,
    translate_io_errors,
)
from commonsight.sources.items import MEMBER_PREFIXES, UNREADABLE_PREFIX

# Captures the size in a file's version, `SIZE-…`, or in an archive member's, `OFFSET:SIZE:…`.
_SIZE_IN_VERSION = r"(?s)^(?:\d+:)?(\d+)[-:].*"


def split_locators(locators: pd.Series[str]) -> pd.DataFrame:
    """Return the columns `head`, `container` and `tail`, which concatenate to `locators`.

    For a file, the container is its directory, and the tail is a slash and its name. For an archive member,
    the container is the archive, the head is `KIND:NAME:OCCURRENCE::`, and the tail is empty.
    The head also holds the prefix of an unreadable row.
    """
    is_unreadable = locators.str.startswith(UNREADABLE_PREFIX)
    bare_locators = locators.str.removeprefix(UNREADABLE_PREFIX)
    is_member = bare_locators.str.startswith(MEMBER_PREFIXES)
    directories, names = split_strings(bare_locators, "/", last=True)
    member_ids, archives = split_strings(bare_locators.where(is_member, ""), "::")
    heads = (member_ids + "::").where(is_member, "")
    return pd.DataFrame(
        {
            "head": heads.mask(is_unreadable, UNREADABLE_PREFIX + heads),
            "container": archives.where(is_member, directories),
            "tail": ("/" + names).mask(is_member, ""),
        }
    )


def split_strings(
    texts: pd.Series[str], separator: str, last: bool = False
) -> tuple[pd.Series[str], pd.Series[str]]:
    """Return the text before and after the first or `last` separator. Without one, the prefix is empty."""
    has_separator = texts.str.contains(separator, regex=False)
    separated_texts = pa.array(texts.where(has_separator, separator + texts), pa.large_string())
    pairs = pc.split_pattern(separated_texts, separator, max_splits=1, reverse=last)
    prefixes, suffixes = (pd.Series(pc.list_element(pairs, index), dtype="str") for index in (0, 1))
    return prefixes.set_axis(texts.index), suffixes.set_axis(texts.index)


def to_absolute_paths(locators: pd.Series[str]) -> pd.Series[str]:
    """Return each image's absolute path or URL. For an archive member it is `ARCHIVE/NAME`."""
    components = split_locators(locators)
    is_member = components["tail"] == ""
    names = components["head"][is_member].map(lambda head: "/" + unquote(head.split(":")[-4])).astype("str")
    member_paths = components["container"][is_member] + names
    return locators.str.removeprefix(UNREADABLE_PREFIX).mask(is_member, member_paths)


def is_on_disk(locators: pd.Series[str]) -> pd.Series[bool]:
    """Return a mask of the `locators` of files, directories or sources that are on the local disk."""
    return locators.str.match(f"{ABSOLUTE_PATH_PATTERN}|bytes:")


def to_os_path(locator: str) -> str:
    """Return the operating system's path for the locator of a local file or directory."""
    return locator if is_absolute(locator) else to_forward_slashes(str(to_local_path(locator) or locator))


def replace_container(components: pd.DataFrame, new_containers: pd.Series[str]) -> pd.Series[str]:
    """Return the locators of local images after their containers move to the locators `new_containers`.

    `components` is the result of `split_locators`.
    """
    locators = components["head"] + new_containers + components["tail"]
    # If any part of a path is not valid Unicode, the whole locator is escaped, so these are rebuilt.
    is_escaped = ~(
        new_containers.str.match(ABSOLUTE_PATH_PATTERN)
        & components["container"].str.match(ABSOLUTE_PATH_PATTERN)
    )
    rebuilt_locators = []
    rows = zip(components[is_escaped].to_numpy(), new_containers[is_escaped], strict=True)
    for (head, container, tail), new_container in rows:
        unescaped_tail = to_os_path(container + tail).removeprefix(to_os_path(container))
        rebuilt_locators.append(head + to_local_locator(to_os_path(new_container) + unescaped_tail))
    locators.loc[is_escaped] = rebuilt_locators
    return locators


def parse_sizes(versions: pd.Series[str]) -> pd.Series[str]:
    """Return the size in bytes that each of `versions` records, as text, or "" if it records none."""
    sizes = versions.str.replace(_SIZE_IN_VERSION, r"\1", regex=True)
    return sizes.where(versions.str.match(_SIZE_IN_VERSION), "")


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield `path` and then its ancestors, nearest first. The root directory is the empty string."""
    yield path
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path
    if is_absolute(path):  # Only a Windows drive remains, and drives count as children of the root.
        yield ""


def find_missing_files(components: pd.DataFrame) -> pd.Series[bool]:
    """Return a mask of the images whose file or archive is confirmed not to exist.

    `components` is the result of `split_locators`. A failed check never counts as missing.
    """
    files = components["container"] + components["tail"]
    return files.map({file: _is_missing(file) for file in files.unique().tolist()}).astype(bool)


def _is_missing(locator: str) -> bool:
    if "://" in locator:
        with translate_io_errors():
            try:
                call_with_filesystem(locator, lambda filesystem, path: filesystem.info(path))
            except FileNotFoundError:
                return True
        return False
    try:
        os.lstat(to_os_path(locator))
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False

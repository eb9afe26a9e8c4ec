"""Selecting rows of the image table by a source, directory, file or glob, which need not exist any more."""

# Paths stay strings here: pathlib would normalize the user's spelling, and is slower for a million files.
# ruff: noqa: PTH100, PTH110, PTH112

import os
import re
from collections.abc import Container
from contextlib import suppress

import pandas as pd

from commonsight.base.tables import is_in
from commonsight.errors import CommonsightError
from commonsight.sources.directories import WILDCARD, split_glob
from commonsight.sources.files import create_local_item, to_local_locator
from commonsight.sources.lister import expand_braces, is_list
from commonsight.sources.listing import list_sources
from commonsight.sources.locators import split_strings, to_absolute_paths
from commonsight.sources.urls import get_scheme, is_web, strip_credentials

# Browsers number downloads like `car[1].jpg`. Read as a glob, that name would select `car1.jpg` instead.
_BRACKETED_CHARACTER = re.compile(r"\[(\w)\]")


def match_image_rows(
    images: pd.DataFrame, names: list[str], store: str, literal_names: Container[str] = ()
) -> tuple[pd.Series[bool], list[str]]:
    """Return a mask of the rows of `images` that `names` select, and the names that select no row.

    A name is first compared with the images' locations and sources, and then with the `path` column. It
    selects the rows at or below it. Globs and brace ranges are expanded, except in `literal_names`.
    """
    if not names or images.empty:
        return pd.Series(False, images.index), names

    pairs = [(name, location) for name in names for location in list_locations(name, name in literal_names)]
    candidates = pd.DataFrame(pairs, columns=["name", "location"], dtype="str")
    may_glob = pd.Series([name not in literal_names for name, _ in pairs], dtype=bool)
    absolute_paths = to_absolute_paths(images["locator"])
    row_mask, has_match = _match_prefixes(absolute_paths, candidates["location"], may_glob)
    row_mask |= is_in(images["source"], candidates["location"])
    has_match |= is_in(candidates["location"], images["source"])
    matched_names = set(candidates["name"][has_match])

    for name in filter(_may_reference_other_files, names):
        with suppress(CommonsightError):
            listing = list_sources([name], store, previous_listing=images)
            is_listed = is_in(images["locator"], listing["locator"])
            row_mask |= is_listed
            if is_listed.any():
                matched_names.add(name)

    other_names = pd.Series([name for name in names if name not in matched_names], dtype="str")
    may_glob = pd.Series([name not in literal_names for name in other_names], dtype=bool)
    prefixes = other_names.str.removeprefix("./").str.rstrip("/")
    path_mask, has_match = _match_prefixes(images["path"].str.removeprefix("./"), prefixes, may_glob)
    return row_mask | path_mask, other_names[~has_match].tolist()


def list_locations(name: str, is_literal: bool) -> list[str]:
    """Return the absolute paths or URLs under which `name` may be stored, with and without links resolved.

    Brace ranges are expanded unless `is_literal`.
    """
    is_remote = get_scheme(name) not in ("", "file", "local")
    text = name if is_remote else name.split("://", 1)[-1]
    locations = []
    for expansion in [text] if is_literal else expand_braces(text):
        if is_remote:
            url = strip_credentials(expansion)
            locations += [url, url.rstrip("/")]
        else:
            path = os.path.abspath(expansion)
            resolved_path = os.path.realpath(path)
            locations += [
                create_local_item(path, path).locator,
                to_local_locator(resolved_path),
                to_local_locator(path),
            ]
    return locations


def _may_reference_other_files(name: str) -> bool:
    """Return whether `name` is a local list or directory, whose entries or links may point outside it."""
    return os.path.isdir(name) or (is_list(name) and os.path.exists(name))


def _match_prefixes(
    paths: pd.Series[str], prefixes: pd.Series[str], may_glob: pd.Series[bool]
) -> tuple[pd.Series[bool], pd.Series[bool]]:
    """Return a mask of the `paths` at or below a prefix, and a mask of the `prefixes` that match a path.

    A prefix with no literal match is tried as a glob where `may_glob` is true.
    """
    path_mask = pd.Series(False, paths.index)
    has_match = pd.Series(False, prefixes.index)
    ancestors = paths
    while len(ancestors) and len(prefixes):
        path_mask.loc[ancestors.index] |= is_in(ancestors, prefixes)
        has_match |= is_in(prefixes, ancestors)
        ancestors = split_strings(ancestors, "/", last=True)[0]
        ancestors = ancestors[ancestors != ""]

    for index, prefix in prefixes[~has_match & may_glob].items():
        if WILDCARD.search(prefix) and not is_web(prefix) and not os.path.exists(prefix):
            root, pattern = split_glob(_BRACKETED_CHARACTER.sub(r"[[]\1]", prefix))
            relative_paths = paths[paths.str.startswith(root)].str.removeprefix(root)
            is_match = relative_paths.map(pattern.matches).astype(bool)
            path_mask.loc[is_match.index] |= is_match
            has_match.at[index] = bool(is_match.any())
    return path_mask, has_match

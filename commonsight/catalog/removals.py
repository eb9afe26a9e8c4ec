"""Deciding which stored images a listing shows to be deleted, and refusing an implausible loss."""

# Paths stay strings here: pathlib would respell what the user gave, and is slower for a million files.
# ruff: noqa: PTH110

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from commonsight.base.tables import is_in
from commonsight.catalog.moves import is_empty_directory
from commonsight.errors import CommonsightError
from commonsight.execution.partitions import Table
from commonsight.sources import is_list
from commonsight.sources.directories import GlobPattern, split_glob
from commonsight.sources.files import to_local_locator
from commonsight.sources.items import MEMBER_PREFIXES
from commonsight.sources.locators import (
    find_missing_files,
    is_on_disk,
    iter_ancestors,
    parse_sizes,
    split_locators,
    split_strings,
    to_absolute_paths,
    to_os_path,
)
from commonsight.sources.urls import is_web
from commonsight.storage.manifest import Manifest

# A run never stops for fewer missing images than this, even if they are most of a small collection.
MIN_SUSPICIOUS_LOSS = 10


@dataclass(frozen=True)
class ListingScope:
    """The sources, directories and archives in which an unlisted image counts as deleted."""

    listed_sources: pd.Series[str]  # including those that were listed under a new path
    patterns: dict[str, list[GlobPattern]]  # of the directories and globs that were walked, by root
    directories: pd.Series[str]  # the local ones in which a walk found files, possibly through links
    archives: pd.Series[str]
    offline_mounts: list[str]  # the mount points of disks that are not mounted

    @classmethod
    def from_listing(cls, previous: Table, listing: Table, manifest: Manifest, store_moved: bool) -> Self:
        """Return the scope of `listing`. It and the `previous` images are partitioned by locator."""
        stored = list_unique_sources(previous)
        listed = list_unique_sources(listing)
        offline = find_offline_mounts(manifest, stored, listed)
        empty = listed[:0]
        if is_in(stored, listed).all():
            return cls(listed, {}, empty, empty, offline)
        previous_rows = previous[["locator", "source"]]
        listed_rows = listing[["locator", "source"]]
        taken_over_counts = previous_rows.collect(_count_taken_over_rows, listed_rows, listed)
        moved = _find_moved_lists(taken_over_counts, store_moved)
        partition_locations = listed_rows.collect(_find_walked_locations)
        walked_sources, directories, archives = (
            pd.concat(values).drop_duplicates() for values in zip(*partition_locations, strict=True)
        )
        patterns = defaultdict(list)
        for path in map(to_os_path, walked_sources.tolist()):
            root, pattern = (path, GlobPattern([])) if os.path.exists(path) else split_glob(path)
            patterns[root.rstrip("/")].append(pattern)
        return cls(pd.concat([listed, moved]), dict(patterns), directories, archives, offline)

    def is_walked(self, containers: pd.Series[str]) -> pd.Series[bool]:
        """Return a mask of the `containers` (directories and archives) under a listed directory or glob."""

        def is_covered(container: str) -> bool:
            path = to_os_path(container)
            matches_pattern = any(
                ancestor == path or pattern.can_match_subtree(path[len(ancestor) + 1 :])
                for ancestor in iter_ancestors(path)
                for pattern in self.patterns.get(ancestor, [])
            )
            if not matches_pattern:
                return False
            return not any(ancestor in self.offline_mounts for ancestor in iter_ancestors(path))

        candidates = []
        if self.patterns:
            candidates = containers[~containers.str.match("(?i)https?://")].unique().tolist()
        covered = pd.Series(list(filter(is_covered, candidates)), dtype="str")
        return is_in(containers, self.directories) | is_in(containers, covered)


class RemovalMasks(NamedTuple):
    """Masks over the published rows."""

    is_listed: pd.Series[bool]
    is_removed: pd.Series[bool]
    was_present: pd.Series[bool]  # in the listing's scope, and readable in the last run
    is_lost: pd.Series[bool]  # `was_present`, and now missing


def find_removals(previous: pd.DataFrame, listing: pd.DataFrame, scope: ListingScope) -> RemovalMasks:
    """Return which rows of `previous` are removed, given one partition of `listing`.

    An image is removed if its source was listed without it. It is also removed, whatever its source, if it is
    missing from a listed directory or archive that is not under an offline mount point.
    """
    is_listed = is_in(previous["locator"], listing["locator"])
    has_listed_source = is_in(previous["source"], scope.listed_sources)
    is_in_scope = is_listed | has_listed_source
    is_removed = has_listed_source & ~is_listed
    if not is_in_scope.all() and (scope.patterns or len(scope.archives)):
        others = split_locators(previous["locator"][~is_in_scope])
        is_walked = scope.is_walked(others["container"])
        is_in_listed_archive = is_in(others["container"], scope.archives)
        is_in_scope.loc[others.index] = is_walked | is_in_listed_archive
        is_missing = find_missing_files(others[is_walked]).reindex(others.index, fill_value=False)
        is_removed.loc[others.index] = is_in_listed_archive | is_missing
    was_present = is_in_scope & previous["digest"].notna() & ~_is_missing_file(previous)
    missing_locators = listing["locator"][_is_missing_file(listing)]
    is_lost = was_present & (is_removed | is_in(previous["locator"], missing_locators))
    return RemovalMasks(is_listed, is_removed, was_present, is_lost)


def list_unique_sources(table: Table) -> pd.Series[str]:
    """Return the distinct values of the `source` column of `table`."""
    partition_sources = table[["source"]].map(lambda rows: rows.drop_duplicates()).gather()
    return partition_sources["source"].drop_duplicates()


def _find_walked_locations(listing: pd.DataFrame) -> tuple[pd.Series[str], pd.Series[str], pd.Series[str]]:
    """Return the walked sources of `listing`, the local directories with files, and the archives."""
    sources = listing["source"][listing["source"] != listing["locator"]].unique().tolist()
    walked_sources = pd.Series(
        [source for source in sources if not (is_web(source) or is_list(source))], dtype="str"
    )
    walked_locators = listing["locator"][is_in(listing["source"], walked_sources)]
    directories = split_locators(walked_locators)["container"].drop_duplicates()
    return walked_sources, directories[is_on_disk(directories)], _find_archives(listing).drop_duplicates()


def _find_archives(listing: pd.DataFrame) -> pd.Series[str]:
    members = listing["locator"][listing["locator"].str.startswith(MEMBER_PREFIXES)]
    return split_locators(members)["container"]


def _count_taken_over_rows(
    previous: pd.DataFrame, listing: pd.DataFrame, listed: pd.Series[str]
) -> pd.DataFrame:
    """Count each unlisted local source's `rows`, and those `taken` by a listed source of the same name."""
    rows = previous[~is_in(previous["source"], listed) & is_on_disk(previous["source"])]
    taken = rows[is_in(rows["locator"], listing["locator"])].merge(listing, on="locator")
    # The merge names the previous source `source_x`, and the listed one `source_y`.
    old_names = split_strings(taken["source_x"], "/", last=True)[1]
    new_names = split_strings(taken["source_y"], "/", last=True)[1]
    taken_counts = taken["source_x"][old_names == new_names].value_counts()
    return pd.DataFrame({"taken": taken_counts, "rows": rows["source"].value_counts()})


def _find_moved_lists(counts: list[pd.DataFrame], store_moved: bool) -> pd.Series[str]:
    """Return the local lists that have moved: a listed one of the same name has most of their images."""
    totals = pd.concat(counts).groupby(level=0).sum()
    fractions = totals["taken"] / totals["rows"]
    moved = [
        source
        for source in fractions.index[fractions > 0.5]
        if store_moved or not os.path.exists(to_os_path(source))
    ]
    return pd.Series(list(filter(is_list, moved)), dtype="str")


def find_mount_points(sources: pd.Series[str]) -> set[str]:
    """Return the mount points that contain any local one of `sources`."""
    unique_sources = sources.drop_duplicates()
    directories = {
        ancestor
        for source in unique_sources[is_on_disk(unique_sources)].tolist()
        for ancestor in iter_ancestors(to_os_path(source))
    }
    return {directory for directory in directories if directory and os.path.ismount(directory)}


def find_offline_mounts(manifest: Manifest, stored: pd.Series[str], listed: pd.Series[str]) -> list[str]:
    """Return the mount points that hold `stored` sources but no `listed` one, and are not mounted."""
    mounts = manifest.mount_points
    if manifest.location is None:  # No mount points are recorded, so infer them from empty sources.
        mounts = list(filter(is_empty_directory, map(to_os_path, stored.tolist())))

    def has_source_under(sources: pd.Series[str], mount: str) -> bool:
        return bool((sources + "/").str.startswith(to_local_locator(f"{mount}/")).any())

    missing_mounts = [mount for mount in mounts if not os.path.ismount(mount)]
    return [
        mount
        for mount in missing_mounts
        if has_source_under(stored, mount) and not has_source_under(listed, mount)
    ]


def check_losses(
    previous: Table, listing: Table, scope: ListingScope, present_count: int, lost_count: int
) -> None:
    """Raise CommonsightError if most of the `present_count` images in scope are lost, not renamed."""
    if lost_count < MIN_SUSPICIOUS_LOSS or 2 * lost_count <= present_count:
        return
    # A new file of the same size is likely to be the same image, renamed.
    sizes, examples = previous.map(_list_lost_sizes, listing, scope).persist_with_metadata()
    missing_count = sum(sizes.shuffle("size").collect(_count_unmatched_losses))
    if missing_count >= MIN_SUSPICIOUS_LOSS and 2 * missing_count > present_count:
        _, first_lost_path = min(filter(None, examples))
        raise CommonsightError(
            f"{missing_count:,} of the {present_count:,} images that these sources had "
            f"cannot be found, such as {first_lost_path}, so nothing was changed; mount the disk, or fix the "
            "list, or if they were removed on purpose run `commonsight discover` once with --prune"
        )


def _list_lost_sizes(
    previous: pd.DataFrame, listing: pd.DataFrame, scope: ListingScope
) -> tuple[pd.DataFrame, tuple[int, str] | None]:
    """Return the sizes of lost (+1) and new (-1) files, and the position and path of the first lost one."""
    lost = previous[find_removals(previous, listing, scope).is_lost]
    new = listing[~is_in(listing["locator"], previous["locator"]) & ~_is_missing_file(listing)]
    sizes = [
        pd.DataFrame({"size": parse_sizes(files["version"]), "files": sign})
        for files, sign in ((lost, 1), (new, -1))
    ]
    first_lost = lost.nsmallest(1, "position")
    examples = zip(first_lost["position"], to_absolute_paths(first_lost["locator"]), strict=True)
    return pd.concat(sizes), next(examples, None)


def _count_unmatched_losses(sizes: pd.DataFrame) -> int:
    return int(sizes.groupby("size")["files"].sum().clip(lower=0).sum())


def _is_missing_file(files: pd.DataFrame) -> pd.Series[bool]:
    """Return a mask of the `files` that a list or a link names, but that do not exist locally."""
    return (files["version"] == "") & is_on_disk(files["locator"])

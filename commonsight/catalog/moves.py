"""Relocation of a store's images, after they or the store have been moved, renamed or copied.

The images table holds absolute locations. A container is a directory or an archive of images, and its probes
are a few of those images. A container is searched for if its probes are missing or the store has moved. A new
location is accepted only if the probes there have the stored digests.
"""

# Paths stay strings here: pathlib would normalise the user's spelling, and is slower for a million files.
# ruff: noqa: PTH110, PTH113, PTH116

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from xxhash import xxh3_128_hexdigest

from commonsight.base.arrays import Ints
from commonsight.base.paths import to_forward_slashes
from commonsight.base.tables import is_in
from commonsight.execution.partitions import Partitioner, Table
from commonsight.sources import read_items
from commonsight.sources.files import to_local_locator
from commonsight.sources.items import ARCHIVE_KINDS, get_file_kind, is_hidden
from commonsight.sources.locators import (
    find_missing_files,
    is_on_disk,
    iter_ancestors,
    parse_sizes,
    replace_container,
    split_locators,
    to_os_path,
)
from commonsight.storage.manifest import MANIFEST_FILE, Manifest
from commonsight.storage.store import Store

# The number of probes of each container.
PROBE_COUNT = 7
_PROBE_COLUMNS = ["locator", "source", "version", "digest", "added"]
# The number of sibling directories that are tried as the new name of a missing one, most recent first.
MAX_SIBLINGS = 50
# After this many failed searches under one missing directory, its other containers are not searched for.
MAX_FAILED_SEARCHES = 8
# Directories in which systems create a mount point for a removable disk, and delete it after unmounting.
_MEDIA_DIRECTORIES = ("/media/", "/run/media/", "/mnt/", "/Volumes/")


class Move(NamedTuple):
    """A relocation of everything at or under `old_path` to `new_path`."""

    old_path: str
    new_path: str
    # If False, `new_path` may be a partial copy, and an image that it lacks keeps its old location.
    is_complete: bool = True

    def apply(self, path: str) -> str:
        """Return the location of `path` after this move."""
        if self.old_path not in iter_ancestors(path):
            return path
        return self.new_path + path[len(self.old_path) :]


class MoveFinder:
    """Finds the containers of an images table that have moved. One that is not found keeps its location."""

    def __init__(self, store: Store, manifest: Manifest, images: Table) -> None:
        self._store = store
        self._manifest = manifest
        self._images = images
        probes = images[_PROBE_COLUMNS].map(_select_probes)
        # The probes of all partitions are gathered in this process only if a search is needed.
        self.is_needed = manifest.location != store.canonical_location or any(
            probes.collect(_has_missing_container)
        )
        self._probes = _select_probes(probes.gather()) if self.is_needed else None

    def find_moves(self, listing: Table | None = None, new_items: Table | None = None) -> dict[str, Move]:
        """Return the move of each container that has moved, by its stored locator.

        `listing` is this run's listing, and `new_items` its rows that are not in the store. Both supply
        additional candidate locations.
        """
        if self._probes is None or self._probes.empty:
            return {}
        probe_keys = _get_file_keys(self._probes)
        candidate_tables = [self._probes[["locator", "version"]][:0]]
        if self._manifest.location is None:
            # A store with no recorded location may list moved images at both their old and new locations.
            stored_matches = self._images[_PROBE_COLUMNS].map(_filter_by_file_key, probe_keys).gather()
            candidate_tables.append(stored_matches.sort_values("added"))
        if new_items is not None:
            new_matches = new_items.map(_filter_by_file_key, probe_keys).gather()
            candidate_tables.append(new_matches.sort_values("position"))
        listed_containers: set[str] = set()
        if listing:
            listed_containers.update(*listing[["locator"]].collect(_collect_local_containers))
        candidate_files = pd.concat(candidate_tables, ignore_index=True)
        return _MoveSearch(
            self._store, self._manifest, self._probes, candidate_files, listed_containers
        ).run()


def locate_images(store: Store, manifest: Manifest, images: pd.DataFrame) -> pd.DataFrame:
    """Return the complete table `images`, with `locator` and `source` updated to the current locations."""
    finder = MoveFinder(store, manifest, Partitioner().from_value(images))
    return apply_moves(images, finder.find_moves())


def apply_moves(images: pd.DataFrame, moves: dict[str, Move]) -> pd.DataFrame:
    """Return `images` with `moves` applied to `locator` and `source`. Two rows may get the same locator."""
    if not moves:
        return images
    components = split_locators(images["locator"])
    components = components[is_in(components["container"], pd.Series(list(moves), dtype="str"))]
    if components.empty:
        return images
    containers = components["container"]
    new_containers = {
        container: to_local_locator(move.apply(to_os_path(container))) for container, move in moves.items()
    }
    new_locators = replace_container(components, containers.map(new_containers).astype("str"))
    is_complete = containers.map({container: move.is_complete for container, move in moves.items()})
    is_missing = find_missing_files(split_locators(new_locators[~is_complete.astype(bool)]))
    new_locators = new_locators.drop(is_missing.index[is_missing])

    container_sources = pd.concat([containers, images["source"]], axis=1).loc[new_locators.index]
    unique_pairs = container_sources.drop_duplicates()
    new_sources = [
        to_local_locator(moves[container].apply(to_os_path(source)))
        for container, source in unique_pairs.to_numpy()
    ]
    container_sources = container_sources.merge(unique_pairs.assign(new_source=new_sources), how="left")
    images = images.copy()
    images.loc[new_locators.index, "locator"] = new_locators
    images.loc[new_locators.index, "source"] = container_sources["new_source"].array
    return images


class _MoveSearch:
    """One search for the new locations of containers.

    A container "is present" if at least one of its probes still exists at its stored location. A present
    container is searched for only if the store has moved, because the two may have been copied together.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        probes: pd.DataFrame,
        candidate_files: pd.DataFrame,
        listed_containers: set[str],
    ) -> None:
        """`candidate_files` have a probe's name and size. `listed_containers` are in this run's listing."""
        self._probes = probes
        self._components = split_locators(probes["locator"])
        self._candidate_files = candidate_files
        self._listed_containers = listed_containers
        self._store_location = store.canonical_location
        self._previous_store_location = manifest.location
        self._store_ancestors = list(iter_ancestors(store.canonical_location))[1:] if store.is_local else []
        self._verified_moves: dict[str, Move] = {}  # by `old_path`
        self._failure_counts: Counter[str] = Counter()  # by missing directory
        self._get_directory_moves = cache(self._infer_directory_moves)
        self._get_siblings = cache(_list_rename_candidates)

    def run(self) -> dict[str, Move]:
        """Return the move of each container that has moved, by its stored locator."""
        first_probes = self._components.assign(source=self._probes["source"]).drop_duplicates("container")
        moves = {}
        unresolved = []
        for container, tail, source in first_probes[["container", "tail", "source"]].to_numpy().tolist():
            path = to_os_path(container)
            is_present = (
                os.path.exists(to_os_path(container + tail)) or self._measure_presence(container, path) > 0
            )
            if is_present and not self._list_moves_with_store(path):
                continue
            move = self._find_move(container, is_present)
            if move:
                moves[container] = move
            else:
                unresolved.append((container, source, is_present))

        # A container that was not found may have been deleted. It inherits the move of its source.
        sources = dict(first_probes[["container", "source"]].to_numpy().tolist()) if moves else {}
        source_moves = {
            (sources[container], move.old_path): move for container, move in moves.items() if move.is_complete
        }
        # For each source, the number of containers that moved, minus the number that were not found.
        margins = Counter(sources[container] for container in moves)
        margins.subtract(source for _, source, _ in unresolved)
        for container, source, is_present in unresolved:
            ancestors = list(iter_ancestors(to_os_path(container)))
            move = next(
                (source_moves[source, path] for path in ancestors if (source, path) in source_moves), None
            )
            if move and (not is_present or (to_os_path(source) in ancestors and margins[source] >= 0)):
                moves[container] = move
        return moves

    def _find_move(self, container: str, is_present: bool) -> Move | None:
        """Try moves that are already verified, then moves with the store, then heuristic candidates."""
        path = to_os_path(container)
        store_moves = self._list_moves_with_store(path)
        # Abandoning a location that still has images requires a majority of the probes.
        min_fraction = 0.5 if is_present else 0.0
        for move in filter(None, map(self._verified_moves.get, iter_ancestors(path))):
            is_applicable = move in store_moves or not is_present
            if is_applicable and self._measure_presence(container, move.apply(path)) > min_fraction:
                return move
        for move in store_moves:
            if self._verify_move(container, move, min_fraction):
                self._verified_moves[move.old_path] = move
                return move

        expected_path = store_moves[0].apply(path) if is_present else path
        missing_path = _find_missing_ancestor(expected_path) or path
        if self._failure_counts[missing_path] >= MAX_FAILED_SEARCHES:
            return None
        # A location that the user has given as a source is tried before one that may be a backup.
        candidates = sorted(
            self._propose_moves(container, store_moves, is_present),
            key=lambda candidate: to_local_locator(candidate.apply(path)) not in self._known_containers,
        )
        for move in candidates:
            new_path = move.apply(path)
            # If both directories are in the store, one is a copy, unless the store has no recorded location.
            is_copy = (
                self._previous_store_location is not None and to_local_locator(new_path) in self._probe_rows
            )
            if not is_copy and new_path != path and self._verify_move(container, move, 0.5):
                move = move._replace(is_complete=move.is_complete and not _may_be_unmounted(path))
                self._verified_moves[move.old_path] = move
                return move
        self._failure_counts[missing_path] += 1
        return None

    def _list_moves_with_store(self, path: str) -> list[Move]:
        """Return the moves that would preserve the location of `path` relative to the store."""
        if self._previous_store_location == self._store_location:
            return []
        moves = [move for ancestor in iter_ancestors(path) for move in self._get_directory_moves(ancestor)]
        if self._previous_store_location is not None:
            moves = moves[:1]  # The move of the nearest ancestor that `path` and the store had in common.
        return [move for move in moves if move.old_path != move.new_path]

    def _infer_directory_moves(self, directory: str) -> list[Move]:
        """Return the moves of `directory`, assuming it contained the store and was relocated with it."""
        if self._previous_store_location is None:
            # With no recorded location, look under `directory` for the store that this one was copied from.
            return [
                Move(directory, ancestor)
                for ancestor in self._store_ancestors
                if os.path.isfile(f"{directory}{self._store_location.removeprefix(ancestor)}/{MANIFEST_FILE}")
            ]
        previous_ancestors = list(iter_ancestors(self._previous_store_location))[1:]
        ancestor_pairs = zip(previous_ancestors, self._store_ancestors, strict=False)
        return [Move(old_path, new_path) for old_path, new_path in ancestor_pairs if old_path == directory]

    def _propose_moves(self, container: str, store_moves: list[Move], is_present: bool) -> Iterator[Move]:
        """Yield candidate moves: to the store's ancestors, to renamed directories, and to similar files."""
        path = to_os_path(container)
        if self._previous_store_location != self._store_location and not is_present:
            for new_path in self._store_ancestors:
                for old_path in reversed(list(iter_ancestors(path))[1:]):
                    yield Move(old_path, new_path)

        # A directory may have been renamed, or moved into a sibling, in addition to a move with the store.
        identity_move = Move("", "")
        for base_move in store_moves if is_present else [*store_moves, identity_move]:
            expected_path = base_move.apply(path)
            missing_path = _find_missing_ancestor(expected_path) or expected_path
            if base_move.new_path in iter_ancestors(missing_path) and missing_path != base_move.new_path:
                old_path = base_move.old_path + missing_path.removeprefix(base_move.new_path)
                parent, _, name = missing_path.rpartition("/")
                siblings = self._get_siblings(parent)
                yield from (Move(old_path, sibling) for sibling in siblings)
                if not is_present:
                    yield from (Move(old_path, f"{sibling}/{name}") for sibling in siblings)
        if is_present:
            return

        for similar_container in self._find_similar_containers(container):
            old_path = path
            new_path = to_os_path(similar_container)
            # Remove the trailing components that the two paths have in common.
            while old_path and new_path and old_path.rpartition("/")[2] == new_path.rpartition("/")[2]:
                old_path = old_path.rpartition("/")[0]
                new_path = new_path.rpartition("/")[0]
            yield Move(old_path, new_path, is_complete=False)

    def _find_similar_containers(self, container: str) -> list[str]:
        """Return the containers that have a file with the name and size of a probe of `container`."""
        if self._candidate_containers.empty:
            return []
        probes = self._probes.iloc[self._probe_rows[container]]
        indices = self._candidate_containers.index.get_indexer(pd.Index(_get_file_keys(probes)))
        return list(self._candidate_containers.iloc[indices[indices >= 0]].unique())

    @cached_property
    def _candidate_containers(self) -> pd.Series[str]:
        """The container of each local candidate file, indexed by the file's name and size."""
        files = self._candidate_files
        containers = split_locators(files["locator"])["container"].set_axis(_get_file_keys(files))
        containers = containers[is_on_disk(containers)]
        return containers[~containers.index.duplicated(keep="last")]

    @cached_property
    def _known_containers(self) -> set[str]:
        """The containers that this run or an earlier one has listed."""
        return {*self._probe_rows, *self._listed_containers}

    @cached_property
    def _probe_rows(self) -> dict[str, Ints]:
        """The row numbers of each container's probes."""
        indices = self._components.groupby("container").indices
        return {str(container): np.asarray(rows) for container, rows in indices.items()}

    @cached_property
    def _tails(self) -> list[str]:
        return self._components["tail"].tolist()

    def _measure_presence(self, container: str, location: str) -> float:
        """Return the fraction of the probes of `container` that have a file under `location`."""
        if not os.path.exists(location or "/"):
            return 0
        prefix_length = len(to_os_path(container))
        suffixes = [
            to_os_path(container + self._tails[row])[prefix_length:] for row in self._probe_rows[container]
        ]
        return sum(os.path.exists(location + suffix) for suffix in suffixes) / len(suffixes)

    def _verify_move(self, container: str, move: Move, min_fraction: float) -> bool:
        """Return whether, after `move`, over `min_fraction` of the container's probes match their digests."""
        location = move.apply(to_os_path(container))
        if self._measure_presence(container, location) <= min_fraction:
            return False
        rows = self._probe_rows[container]
        rows = rows[self._probes["digest"].iloc[rows].notna()]
        probes = self._probes.iloc[rows]
        components = self._components.iloc[rows]
        locators = replace_container(
            components, pd.Series(to_local_locator(location), components.index, "str")
        )
        contents = read_items(probes.assign(locator=locators))
        match_count = sum(
            isinstance(content, bytes) and xxh3_128_hexdigest(content) == digest
            for content, digest in zip(contents, probes["digest"], strict=True)
        )
        return match_count > min_fraction * len(probes)


def _select_probes(images: pd.DataFrame) -> pd.DataFrame:
    """Return up to `PROBE_COUNT` rows of `images` for each local directory or archive, to detect a move.

    They are evenly spaced in a directory. In an archive they are the first members, as seeking may be slow.
    """
    components = split_locators(images["locator"])
    groups = components.groupby("container")["tail"]
    position = groups.cumcount()
    stride = -(-groups.transform("size") // PROBE_COUNT)  # Division that rounds up.
    is_in_directory = components["tail"] != ""
    is_probe = (position % stride == 0).where(is_in_directory, position < PROBE_COUNT)
    return images[is_probe & is_on_disk(components["container"])].reset_index(drop=True)


def _has_missing_container(probes: pd.DataFrame) -> bool:
    """Return whether there is a container none of whose `probes` exists at its stored location."""
    components = split_locators(probes["locator"])
    present_containers = set()
    for container, tail in zip(components["container"].tolist(), components["tail"].tolist(), strict=True):
        if container not in present_containers and os.path.exists(to_os_path(container + tail)):
            present_containers.add(container)
    return len(present_containers) < components["container"].nunique()


def _collect_local_containers(files: pd.DataFrame) -> set[str]:
    containers = split_locators(files["locator"])["container"].drop_duplicates()
    return set(containers[is_on_disk(containers)].tolist())


def _filter_by_file_key(files: pd.DataFrame, file_keys: pd.Series[str]) -> pd.DataFrame:
    return files[is_in(_get_file_keys(files), file_keys)]


def _get_file_keys(files: pd.DataFrame) -> pd.Series[str]:
    """Return each file's name within its container, joined with its size. A move preserves both."""
    components = split_locators(files["locator"])
    return components["head"] + components["tail"] + "/" + parse_sizes(files["version"])


def _find_missing_ancestor(path: str) -> str | None:
    """Return the shortest prefix of `path` that does not exist, or None if `path` exists."""
    prefixes = reversed(list(iter_ancestors(path))[:-1])
    return next((prefix for prefix in prefixes if not os.path.exists(prefix)), None)


def _list_rename_candidates(directory: str) -> list[str]:
    """Return the visible subdirectories and archives of `directory` on its device, latest changed first."""
    candidates = []
    with suppress(OSError), os.scandir(f"{directory}/") as entries:
        device = os.stat(f"{directory}/").st_dev
        for entry in entries:
            with suppress(OSError):
                is_container = get_file_kind(entry.name) in ARCHIVE_KINDS or entry.is_dir(
                    follow_symlinks=False
                )
                if not is_container or is_hidden(entry.name):
                    continue
                status = os.stat(entry)  # On Windows, `entry.stat()` does not report the device.
                if status.st_dev == device:
                    candidates.append((status.st_ctime_ns, to_forward_slashes(entry.path)))
    return [path for _, path in sorted(candidates, reverse=True)[:MAX_SIBLINGS]]


def _may_be_unmounted(path: str) -> bool:
    """Return whether `path` is on a missing drive, or under an empty directory or a media directory."""
    missing_path = _find_missing_ancestor(path)
    if missing_path and "/" not in missing_path:
        return True
    directory = missing_path.rpartition("/")[0] if missing_path else path
    is_media_directory = f"{directory}/".startswith(_MEDIA_DIRECTORIES) and directory.count("/") <= 3
    return is_empty_directory(directory) or is_media_directory


def is_empty_directory(directory: str) -> bool:
    """Return whether `directory` is a readable directory with no entries."""
    with suppress(OSError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return False

"""The listing steps that expand each kind of source, list and archive into rows."""

# Paths stay strings here: pathlib would normalise what the user wrote, and is slower for a million files.
# ruff: noqa: PTH109, PTH110, PTH111, PTH112, PTH113, PTH118

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from commonsight.arguments import TablePath
from commonsight.base.paths import to_forward_slashes
from commonsight.errors import CommonsightError, UnreadableError, UsageError
from commonsight.settings import WebAccess
from commonsight.sources.archives import list_members, restore_cached_members
from commonsight.sources.directories import WILDCARD, GlobPattern, LocalWalk, split_glob
from commonsight.sources.files import (
    MISSING_FILE_REASON,
    FileOpener,
    create_local_item,
    get_filesystem_class,
    is_local,
    parse_file_size,
    to_local_locator,
    to_local_path,
)
from commonsight.sources.items import (
    ARCHIVE_KINDS,
    GENERIC_FORMAT_NAME,
    UNREADABLE_PREFIX,
    FileKind,
    Item,
    get_file_kind,
    get_format_name,
    to_valid_unicode,
)
from commonsight.sources.listing_cache import ListingCache
from commonsight.sources.lists import EntryResolver, parse_entries
from commonsight.sources.remote_directories import resolve_remote_source
from commonsight.sources.steps import ListingTask, PendingOutputs, SourceArgument, Step, StepOutput
from commonsight.sources.urls import create_remote_item, get_scheme, is_web, strip_query
lazy from commonsight.sources.memory import create_memory_item

_BRACE_EXPRESSION = re.compile(r"\{(?:(?P<first>\d{1,6})\.\.(?P<last>\d{1,6})|(?P<choices>[^{}]*,[^{}]*))\}")
_CHAINED_URL = re.compile(r"\w+::\w+(://|::)|(zip|tar)://")
# For estimating the cost of a step: the typical bytes per image in an archive, and per entry in a list.
_BYTES_PER_IMAGE = 20_000
_BYTES_PER_ENTRY = 40
# The most remote files, and the most archives of unknown size, that one task opens.
_MAX_REMOTE_FILES_PER_TASK = 100
_MAX_UNSIZED_ARCHIVES_PER_TASK = 8


def _get_working_directory() -> str:
    with suppress(OSError):  # It may have been deleted, which matters only for relative paths.
        return to_forward_slashes(os.getcwd())
    return ""


@dataclass(frozen=True)
class ListingContext:
    """The inputs that all tasks of one listing share."""

    exclude: str | None  # The path or URL of the store being written.
    web: WebAccess
    cache: ListingCache = ListingCache()
    has_cluster: bool = False  # If the user supplied a cluster, its workers list remote directories.
    # The driver's, since a worker may have another.
    working_directory: str = field(default_factory=_get_working_directory)


def create_first_steps(sources: list[Any], budget: int, context: ListingContext) -> PendingOutputs:
    """Return the first step, file or row of each source. Raise UsageError if a local one does not exist."""
    pending: PendingOutputs = []
    for index, source in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            for expansion in expand_braces(os.fspath(source)):
                expanded_argument = SourceArgument(index, expansion)
                pending.append((expanded_argument, _resolve_source(expansion, budget, context)))
        else:
            pending.append((SourceArgument(index, ""), create_memory_item(source, index)))
    return pending


def is_list(source: str) -> bool:
    """Return whether `source` may be a list of paths or URLs, which defines its own order of images."""
    return get_file_kind(strip_query(source)) in ("list", "parquet") and not os.path.isdir(source)


class Lister(ListingTask):
    """A listing task that can open files. Its unbound methods are the steps for lists and archives."""

    def __init__(self, budget: int, on_driver: bool, context: ListingContext) -> None:
        super().__init__(budget, on_driver)
        self._opener = FileOpener(context.web)
        self._cache = context.cache
        self._working_directory = context.working_directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opener.close()

    def resolve_file(self, argument: SourceArgument, kind: FileKind, item: Item) -> Item | Step | None:
        """Return the step that expands a list or an archive, the row of an image, or None to skip it."""
        if kind == "list":
            return Step(Lister._read_list, (item,))
        if kind in ARCHIVE_KINDS:
            # A Parquet file without images is a list only if the source names Parquet files explicitly.
            may_be_list = (
                kind == "parquet" and get_file_kind(strip_query(argument.source).rstrip("/")) == kind
            )
            return Step(Lister._expand_archive, (item, kind, may_be_list), self._estimate_cost(item))
        if kind != "other":
            return item
        format_name = get_format_name(item.path)
        if format_name != GENERIC_FORMAT_NAME and not isinstance(argument.source, TablePath):
            raise UsageError(
                f"{item.path}: {format_name}s are not read; "
                "pass images, a directory, a tar, zip or Parquet file, or a list"
            )
        self.skipped_counts[format_name] += 1
        return None

    def _estimate_cost(self, archive: Item) -> int:
        size = parse_file_size(archive.version)
        if is_local(archive.locator):
            return (size or 0) // _BYTES_PER_IMAGE + 1
        if size is None:
            return self.budget // _MAX_UNSIZED_ARCHIVES_PER_TASK
        return max(size // _BYTES_PER_IMAGE, self.budget // _MAX_REMOTE_FILES_PER_TASK)

    def _expand_archive(self, archive: Item, kind: str, may_be_list: bool) -> Iterable[StepOutput]:
        members = self._list_members(archive, kind)
        is_unreadable = members and members[0].locator == UNREADABLE_PREFIX + archive.locator
        if may_be_list and (members is None or is_unreadable):
            return self._read_list(archive)
        if members is None:
            self.skipped_counts[get_format_name(archive.path)] += 1
        return members or ()

    def _read_list(self, list_file: Item) -> Iterable[StepOutput]:
        """Read a list, and return the step that parses it. Workers may be unable to open the file."""
        try:
            data, location = self._opener.read_list(list_file.secret or list_file.locator)
        except UnreadableError as error:
            if not error.is_transient and "limit" in str(error):
                raise UsageError(f"{list_file.path}: {error}; split the list") from None
            raise CommonsightError(f"cannot read {list_file.path}: {error}") from None
        if path := to_local_path(location):
            location = to_forward_slashes(str(path))
        return [Step(Lister._parse_list, (list_file, data, location), len(data) // _BYTES_PER_ENTRY + 1)]

    def _parse_list(self, list_file: Item, data: bytes, location: str) -> Iterator[Step]:
        """Yield a step for each batch of a list's entries."""
        previous_locators = self._cache.sampled_locators.get(list_file.source, [])
        entries, resolver = parse_entries(
            list_file, data, location, previous_locators, self._check_exists, self._working_directory
        )
        batch_size = self.budget // 2 + 1
        for start in range(0, len(entries), batch_size):
            batch = entries[start : start + batch_size]
            yield Step(Lister._resolve_entries, (resolver, batch), len(batch))

    def _resolve_entries(self, resolver: EntryResolver, entries: list[str]) -> Iterator[StepOutput]:
        """Yield the row of each entry, or a step for an entry that names a whole archive."""

        @lru_cache(maxsize=64)
        def index_members(archive: Item, kind: str) -> dict[str, Item]:
            members = self._list_members(archive, kind, is_list_entry=True) or ()
            return {member.locator: member for member in members}

        for kind, item, member_prefix in resolver.resolve_entries(entries):
            if kind not in ARCHIVE_KINDS or item.locator.startswith(UNREADABLE_PREFIX):
                yield item
            elif member_prefix:
                locator = member_prefix + item.locator
                missing_member = item._replace(locator=locator).to_unreadable("it is not in its archive")
                yield index_members(item, kind).get(locator, missing_member)
            else:
                yield Step(Lister._expand_listed_archive, (item, kind), self._estimate_cost(item))

    def _expand_listed_archive(self, archive: Item, kind: str) -> list[Item]:
        members = self._list_members(archive, kind, is_list_entry=True)
        return members or [archive.to_unreadable("it holds no images")]

    def _check_exists(self, item: Item) -> bool:
        """Return whether a file exists. Raise UnreadableError if a transient failure leaves that unknown."""
        try:
            with self._opener.open(item.secret or item.locator):
                return True
        except UnreadableError as error:
            if error.is_transient and str(error) != MISSING_FILE_REASON:
                raise
            return False

    def _list_members(self, archive: Item, kind: str, is_list_entry: bool = False) -> list[Item] | None:
        """Return an archive's rows, from the cache if it is unchanged. None means Parquet without images."""
        cached_members = self._cache.load_members(archive.locator)
        if members := restore_cached_members(archive, archive.version, cached_members):
            return members
        try:
            with self._opener.open(archive.secret or archive.locator) as file:
                members = restore_cached_members(archive, file.version, cached_members)
                return members or list_members(archive, kind, file)
        except UnreadableError as error:
            # A dead link in a list does not fail the run, unless stored images would then count as removed.
            if is_list_entry and not cached_members:
                return [archive.to_unreadable(str(error))]
            raise CommonsightError(f"cannot list {archive.path}: {error}") from None


def _resolve_source(source: str, budget: int, context: ListingContext) -> StepOutput:
    """Return the file that `source` names, or the first step of listing it."""
    if is_web(source):
        url_path = strip_query(source)
        kind = get_file_kind(url_path)
        # A URL such as /image.html may serve an image, whatever its suffix.
        if kind == "other" and get_format_name(url_path) == GENERIC_FORMAT_NAME:
            kind = "image"
        return kind, create_remote_item(source)
    if _CHAINED_URL.match(source):
        raise UsageError("chained fsspec URLs are not supported as sources; name the archive or directory")
    scheme = get_scheme(source)
    if scheme not in ("", "file", "local"):
        _check_scheme(scheme)
        cost = budget // _MAX_REMOTE_FILES_PER_TASK
        return Step(resolve_remote_source, (source, context.exclude, context.has_cluster), cost)

    display_path = to_forward_slashes(source.partition("://")[2] if scheme else source)
    path = os.path.expanduser(display_path)
    if os.path.isdir(path):
        root = to_forward_slashes(os.path.join(display_path, ""))
        pattern = GlobPattern([])
    elif os.path.isfile(path) or isinstance(source, TablePath):
        return get_file_kind(path), create_local_item(display_path, path)
    elif os.path.exists(path):
        raise UsageError(f"{to_valid_unicode(source)} is neither a regular file nor a directory")
    else:
        root, pattern = split_glob(display_path)
        if not (WILDCARD.search(display_path) and os.path.isdir(os.path.expanduser(root or "."))):
            raise UsageError(f"{to_valid_unicode(source) or repr(source)} does not exist")
    walk = LocalWalk(root, pattern, to_local_locator(os.path.realpath(path)), context.exclude)
    return walk.create_first_step()


def expand_braces(source: str) -> Iterator[str]:
    """Yield the brace expansions of `source`, such as WebDataset's `{000..127}.tar` or `{train,val}.tar`.

    Braces are literal in an existing path and in a table's cell, and so are choices in a URL's query.
    """
    match = None if isinstance(source, TablePath) else _BRACE_EXPRESSION.search(source)
    is_choice_in_query = match and match["choices"] and match.end() > len(strip_query(source))
    if match is None or os.path.exists(source) or is_choice_in_query:
        yield source
        return
    replacements: Iterable[str]
    if match["choices"]:
        replacements = match["choices"].split(",")
    else:
        width = len(match["first"])
        numbers = range(int(match["first"]), int(match["last"]) + 1)
        replacements = (f"{number:0{width}}" for number in numbers)
    for replacement in replacements:
        yield from expand_braces(source[: match.start()] + replacement + source[match.end() :])


def _check_scheme(scheme: str) -> None:
    try:
        get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise UsageError(f"cannot read {scheme}:// sources: {str(error).splitlines()[0]}") from None

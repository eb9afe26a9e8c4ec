"""Reading the bytes of listed images, in listing order."""

from base64 import b64decode
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import pandas as pd

from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources.archives import create_member_reader, get_archive_locator
from commonsight.sources.files import FileOpener, is_local, parse_file_size
from commonsight.sources.items import IN_MEMORY_PREFIX, UNREADABLE_PREFIX, Item, MemberLocation

# The number of remote files fetched ahead of the consumer. More hides more latency, but uses more memory.
PREFETCH_COUNT = 16
# An archive is opened once per window of this many rows, which bounds the number of buffered members.
WINDOW_SIZE = 1_024

type Content = bytes | UnreadableError


class _MemberRequest(NamedTuple):
    location: MemberLocation
    output_index: int


def read_items(items: pd.DataFrame, web: WebAccess = WebAccess()) -> Iterator[Content]:
    """Yield the bytes of each row of `items`, or an UnreadableError with the reason why there are none.

    `items` needs the columns `locator` and `version`, and `secret` if any URL has credentials.
    """
    secrets = items["secret"].fillna("") if "secret" in items else [""] * len(items)
    rows = (
        Item(path="", source="", version=version, locator=locator, secret=secret)
        for version, locator, secret in zip(items["version"], items["locator"], secrets, strict=True)
    )
    with FileOpener(web) as opener:
        thread_pool = ThreadPoolExecutor(PREFETCH_COUNT)
        opener.callback(thread_pool.shutdown, cancel_futures=True)
        while window := list(islice(rows, WINDOW_SIZE)):
            yield from _read_window(window, opener, thread_pool)


def _read_window(items: list[Item], opener: FileOpener, thread_pool: ThreadPoolExecutor) -> Iterator[Content]:
    # Both generators are lazy, and each yields its own subsequence of `items` in order.
    file_items = [item for item in items if _classify_item(item) == "file"]
    file_contents = _read_files(file_items, opener, thread_pool)
    member_contents = _read_members([item for item in items if _classify_item(item) == "member"], opener)
    with closing(member_contents):
        for item in items:
            match _classify_item(item):
                case "unreadable":
                    yield UnreadableError(item.version)
                case "memory":
                    yield b64decode(item.secret)
                case "member":
                    yield next(member_contents)
                case "file":
                    yield next(file_contents)


def _classify_item(item: Item) -> Literal["unreadable", "memory", "member", "file"]:
    if item.locator.startswith(UNREADABLE_PREFIX):
        return "unreadable"
    if item.locator.startswith(IN_MEMORY_PREFIX):
        return "memory"
    return "member" if get_archive_locator(item.locator) else "file"


def _read_files(items: list[Item], opener: FileOpener, thread_pool: ThreadPoolExecutor) -> Iterator[Content]:
    """Yield the contents of whole files in order, prefetching the remote ones on `thread_pool`."""

    def read_file(item: Item) -> Content:
        try:
            return opener.read(item.secret or item.locator, parse_file_size(item.version))
        except UnreadableError as error:
            # A copy holds no traceback and no buffers.
            return UnreadableError(str(error), error.is_transient)

    remote_futures = (thread_pool.submit(read_file, item) for item in items if not is_local(item.locator))
    prefetched = deque(islice(remote_futures, PREFETCH_COUNT))
    for item in items:
        if is_local(item.locator):
            yield read_file(item)
        else:
            prefetched.extend(islice(remote_futures, 1))
            yield prefetched.popleft().result()


def _read_members(items: list[Item], opener: FileOpener) -> Generator[Content]:
    """Yield the contents of archive members in the order of `items`.

    One archive is open at a time, and is read in stored order. Members that are read early are buffered.
    """
    requests_by_archive = defaultdict(list)
    for index, item in enumerate(items):
        archive_location = item.secret or get_archive_locator(item.locator) or ""
        kind = item.locator.partition(":")[0]
        request = _MemberRequest(MemberLocation.from_version(item.version), index)
        requests_by_archive[archive_location, kind].append(request)

    buffered_contents: dict[int, Content] = {}
    next_index = 0
    for (archive_location, kind), requests in requests_by_archive.items():
        requests.sort(key=partial(_get_stored_order, kind))
        for index, content in _read_archive(opener, archive_location, kind, deque(requests)):
            buffered_contents[index] = content
            while next_index in buffered_contents:
                yield buffered_contents.pop(next_index)
                next_index += 1


def _get_stored_order(kind: str, request: _MemberRequest) -> tuple[int, int, int]:
    row_group = request.location.checksum if kind == "parquet" else 0
    return row_group, request.location.offset, request.output_index


def _read_archive(
    opener: FileOpener, archive_location: str, kind: str, pending: deque[_MemberRequest]
) -> Iterator[tuple[int, Content]]:
    """Yield each request's output index and content. If the archive itself fails, so do all the rest."""
    try:
        with opener.open(archive_location) as file:
            read_member = create_member_reader(file, kind)
            while pending:
                try:
                    content: Content = read_member(pending[0].location)
                except UnreadableError as error:
                    if error.is_transient:
                        raise
                    content = UnreadableError(str(error))
                yield pending.popleft().output_index, content
    except UnreadableError as error:
        for request in pending:
            yield request.output_index, UnreadableError(str(error), error.is_transient)

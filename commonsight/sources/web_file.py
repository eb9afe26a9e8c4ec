"""A seekable file over HTTP, for lists and archives."""

import contextlib
import re
from collections.abc import Iterator

import httpx

from commonsight.errors import UnreadableError
from commonsight.sources.web import (
    CONNECTION_ERRORS,
    HttpClient,
    RangeNotSatisfiableError,
    TimeBudget,
    current_time_budget,
    run_with_retries,
    translate_connection_error,
)

# The time budget is renewed each time that this many more bytes have arrived.
MIN_PROGRESS_BYTES = 256 * 2**10
# Reading and discarding this many bytes costs about as much as a new request.
_MAX_SKIP_BYTES = 2**20
_RANGE_START = re.compile(r"(\d+)-")


class WebFile:
    """A file at a URL, read sequentially from one response. A seek uses a range request, if supported.

    `size` is None if the server does not give it. `version` is "" without an ETag or Last-Modified header.
    """

    def __init__(self, client: HttpClient, url: str) -> None:
        self._client = client
        self._url = url
        self._response_context = contextlib.ExitStack()
        self._chunks: Iterator[bytes] | None = None
        self._buffer = bytearray()
        self._buffer_offset = 0  # The file offset of the buffer's first byte.
        self._position = 0  # The file offset of the next read.
        self._supports_ranges = False
        self._is_requested_range = True  # Whether the response starts at the offset that was requested.
        self.final_url = url  # After any redirects.
        self._renew_time_budget()

        headers = run_with_retries(self._request)
        length = headers.get("content-range", "").rpartition("/")[2] or headers.get("content-length", "")
        self.size = int(length) if length.isdigit() else None
        self.content_encoding = headers.get("content-encoding", "")
        validator = headers.get("etag") or headers.get("last-modified")
        self.version = f"{self.size}-{validator}" if validator else ""

    def seek(self, position: int) -> None:
        """Set the offset of the next read. A long seek forwards counts as progress for the time budget."""
        if self._supports_ranges and position - self._position > _MAX_SKIP_BYTES:
            self._renew_time_budget()
        self._position = position

    def read(self, byte_count: int) -> bytes:
        """Return `byte_count` bytes, or fewer at the end of the file, without moving the position."""
        if self.size is not None and self._position >= self.size:
            return b""
        return run_with_retries(lambda: self._read(byte_count))

    def close(self) -> None:
        """Close the current response. A later read makes a new request."""
        self._chunks = None
        self._response_context.close()

    def _renew_time_budget(self) -> None:
        """Start a new time budget. If retries did so too, a slow server would never time out."""
        self._time_budget = TimeBudget()
        self._received_bytes = 0

    def _request(self, buffered_count: int = 0) -> httpx.Headers:
        """Request the file from `buffered_count` bytes after the position. The buffer holds those bytes."""
        self.close()
        current_time_budget.set(self._time_budget)
        requested_start = self._position + buffered_count
        request = self._client.get(self._url, {"Range": f"bytes={requested_start}-"})
        response = self._response_context.enter_context(request)
        self.final_url = response.url
        self._supports_ranges = response.status == 206

        start = 0
        if self._supports_ranges:
            match = _RANGE_START.search(response.headers.get("content-range", ""))
            start = int(match[1]) if match else requested_start
        if start > requested_start:
            raise _create_range_error()
        self._is_requested_range = start == requested_start
        self._chunks = response.chunks
        self._buffer_offset = min(start, self._position)
        del self._buffer[start - self._buffer_offset :]
        return response.headers

    def _read(self, byte_count: int) -> bytes:
        try:
            self._fill_buffer(byte_count)
        except RangeNotSatisfiableError:
            # With `Content-Range: bytes 0-N/*`, this status is the only sign of the end of the file.
            if self.size is not None:
                raise
        return bytes(self._buffer[:byte_count])

    def _fill_buffer(self, byte_count: int) -> None:
        """Make the buffer hold `byte_count` bytes from the position, or all up to the end of the file."""
        gap = self._position - self._buffer_offset
        is_long_seek = self._supports_ranges and gap > len(self._buffer) + _MAX_SKIP_BYTES
        if self._chunks is None or gap < 0 or is_long_seek:
            self._buffer.clear()
            self._request()

        previous_end = -1
        while True:
            skipped_count = min(self._position - self._buffer_offset, len(self._buffer))
            del self._buffer[:skipped_count]
            self._buffer_offset += skipped_count
            if len(self._buffer) >= byte_count:
                return
            if self._receive_chunk():
                continue

            # The response has ended, but a server may cap the length of a range.
            end = self._buffer_offset + len(self._buffer)
            if not self._supports_ranges or (self.size is not None and end >= self.size):
                return
            if end <= previous_end:
                if self.size is None and self._is_requested_range:
                    return  # An empty range in place of status 416.
                raise _create_range_error()
            previous_end = end
            self._request(len(self._buffer))

    def _receive_chunk(self) -> bool:
        """Append the response's next chunk to the buffer. Return False at the end of the response."""
        assert self._chunks is not None
        current_time_budget.set(self._time_budget)
        try:
            chunk = next(self._chunks, None)
        except CONNECTION_ERRORS as error:
            self.close()
            raise translate_connection_error(error) from None
        if chunk is None:
            return False
        self._buffer += chunk
        self._received_bytes += len(chunk)
        if self._received_bytes >= MIN_PROGRESS_BYTES:
            self._renew_time_budget()
        return True


def _create_range_error() -> UnreadableError:
    return UnreadableError("the server does not send the requested byte range", is_transient=True)

"""Protecting CSV files that the user has edited, and erasing forgotten images from the saved copies.

Each CSV file that commonsight writes has a checksum file, which lists the versions that are safe to replace.
Any other version is first copied to `NAME-edited-CHECKSUM.csv`.
"""

import codecs
import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64

from commonsight.base.csv_writer import SEPARATORS
from commonsight.storage.store import Store

log = logging.getLogger(__name__)

EDITED_COPY = re.compile(r"(results|objects|ranking|issues)(\.pending)?-edited-[0-9a-f]{8}\.csv")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# How the `detail` column of issues.csv refers to another image.
OTHER_IMAGE_IN_DETAIL = re.compile(r'(?s)(?:copy of|scene as) "(.*)"(?: in |, labelled |$)')


def compute_checksum(store: Store, file_name: str) -> str | None:
    """Return the checksum of a file's content, or None if the file is missing or empty."""
    checksum, is_empty = xxh3_64(), True
    with suppress(FileNotFoundError):
        for chunk in store.stream(file_name):
            checksum.update(chunk)
            is_empty = False
    return None if is_empty else checksum.hexdigest()


def read_checksums(store: Store, checksum_file: str) -> list[str]:
    """Return the checksums that `checksum_file` lists. The last is that of the latest write."""
    with suppress(FileNotFoundError):
        return store.read(checksum_file).decode(errors="replace").split()
    return []


def preserve_edits(
    store: Store,
    file_name: str,
    checksum_file: str,
    is_generated: Callable[[bytes], bool] | None = None,
) -> str | None:
    """Copy `file_name` unless `checksum_file` lists its checksum. Return that checksum, or None if no file.

    If there is no checksum file, `is_generated(content)` may identify the file as unedited output.
    """
    checksum = compute_checksum(store, file_name)
    known_checksums = read_checksums(store, checksum_file)
    if checksum is None or checksum in known_checksums:
        return checksum
    if not known_checksums and is_generated and is_generated(store.read(file_name)):
        return checksum

    stem, _, extension = file_name.rpartition(".")
    copy_name = f"{stem}-edited-{checksum[:8]}.{extension}"
    # An existing copy is left alone: the user may have edited it further, or `forget` may have erased rows.
    if not store.get_fingerprints(copy_name):
        store.write(copy_name, store.stream(file_name), durable=True)
        log.warning(
            "%s was edited, or was not written by commonsight. That version is kept as %s/%s.%s",
            file_name,
            store.url,
            copy_name,
            " To apply it, give it to `commonsight correct`." if stem in ("results", "objects") else "",
        )
    return checksum


def record_checksums(
    store: Store, checksum_file: str, previous_checksums: Iterable[str | None], chunks: Iterable[bytes]
) -> Iterator[bytes]:
    """Yield `chunks`, and then write their checksum to `checksum_file`, after `previous_checksums`.

    `Store.write` replaces a file only after the last chunk. So wherever a write is interrupted, the version
    that remains is listed.
    """
    checksum = xxh3_64()
    for chunk in chunks:
        checksum.update(chunk)
        yield chunk
    checksums = [*filter(None, previous_checksums), checksum.hexdigest()]
    store.write(checksum_file, "\n".join(checksums).encode(), durable=True)


def write_output_file(directory: Store, file_name: str, content: bytes) -> None:
    """Write a CSV file in one of the user's directories, with a hidden checksum file next to it."""
    checksum_file = f".{file_name}.hashes"
    previous_checksum = preserve_edits(directory, file_name, checksum_file)
    chunks = record_checksums(directory, checksum_file, [previous_checksum], [content])
    directory.write(file_name, chunks, durable=True)


class _Record(NamedTuple):
    """One row of a CSV file: its exact text, with the line ending, and its cells."""

    text: str
    cells: list[str]


def erase_paths(content: bytes, select_forgotten: Callable[[list[str]], set[str]]) -> bytes:
    """Return an edited CSV file's `content` without the paths that `select_forgotten` picks from its cells.

    The row of a forgotten image is deleted. In any other row, a cell that refers to one is emptied. All
    other rows keep their exact bytes, whatever separator and encoding a spreadsheet saved them with.
    """
    encodings = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    encoding = encodings.get(content[:2], "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        encoding = "cp1252"  # Excel's plain "CSV" format
        text = content.decode(encoding, errors="surrogateescape")

    separator, path_index = _find_path_column(text)
    records = _parse_records(text, separator)
    references = {cell: _get_referenced_path(cell) for record in records for cell in record.cells}
    forgotten_paths = select_forgotten(list(set(references.values())))

    output = io.StringIO(newline="")
    for record in records:
        is_forgotten = [references[cell] in forgotten_paths for cell in record.cells]
        if not any(is_forgotten):
            output.write(record.text)
        elif path_index is not None and not any(is_forgotten[path_index : path_index + 1]):
            cells = ["" if erase else cell for cell, erase in zip(record.cells, is_forgotten, strict=True)]
            line_ending = "\r\n" if record.text.endswith("\r\n") else "\n"
            # Every cell is quoted, so that no other separator can split one into a formula.
            csv.writer(
                output, delimiter=separator, lineterminator=line_ending, quoting=csv.QUOTE_ALL
            ).writerow(cells)
    return output.getvalue().encode(encoding, errors="surrogateescape")


def _get_referenced_path(cell: str) -> str:
    """Return the path that a cell would refer to: the one quoted in an issue's detail, or the whole cell."""
    match = OTHER_IMAGE_IN_DETAIL.search(cell)
    path = match[1] if match else cell
    return path.encode(errors="backslashreplace").decode()


def _find_path_column(text: str) -> tuple[str, int | None]:
    """Return the separator of a CSV file, and the index of its `path` column or None if it has no header."""
    first_lines = text[:10_000].removeprefix("\ufeff").splitlines()
    separator = max(SEPARATORS, key=text[:10_000].count)
    for line in first_lines:
        line_separator = max(SEPARATORS, key=line.count)
        column_names = [cell.strip(' "').lower() for cell in line.split(line_separator)]
        if "path" in column_names:
            return line_separator, column_names.index("path")
    return separator, None


def _parse_records(text: str, separator: str) -> list[_Record]:
    """Split `text` into rows. If its quoting is invalid, each line is one row."""
    lines = _LINE.findall(text)
    reader = csv.reader(lines, delimiter=separator, strict=True)
    records, start = [], 0
    try:
        for cells in reader:
            records.append(_Record("".join(lines[start : reader.line_num]), cells))
            start = reader.line_num
    except csv.Error:
        return [_Record(line, next(csv.reader([line.rstrip("\r\n")], delimiter=separator))) for line in lines]
    return records

"""Parsing a list to a table: text, CSV, Parquet, JSON, JSON Lines or COCO JSON, perhaps gzipped."""

import gzip
import io
import json
import posixpath
import re
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import pandas as pd

from commonsight.base.table_reader import normalize_column_name, parse_table
from commonsight.errors import UsageError
from commonsight.sources.items import MAX_FILE_SIZE
from commonsight.sources.urls import strip_query

# A list with all of these columns is one of commonsight's own Parquet exports.
EXPORT_COLUMNS = frozenset({"locator", "split", "status"})
# An image's path followed by one or more labels, as in Caffe's and ImageNet's lists.
_LABELLED_PATH = re.compile(r"(?i)(.+?\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf]))[ \t,;]+[^/\\]+")
_NON_WHITESPACE = re.compile(r"\S")


class ParsedList(NamedTuple):
    """A list's cells as text."""

    table: pd.DataFrame
    is_plain_text: bool = False  # Whether it is a text file, which needs no header.
    image_directories: tuple[str, ...] = ()  # For COCO: where the images may be, relative to the list.


def parse_list(data: bytes, display_path: str, path_columns: Collection[str]) -> ParsedList:
    """Parse a list's `data` by the suffix of `display_path`. `path_columns` are the accepted headers."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_SIZE + 1)
        except OSError, EOFError, zlib.error:
            raise UsageError(f"{display_path} is a damaged or unfinished gzip file") from None
    if len(data) > MAX_FILE_SIZE:
        raise UsageError(f"{display_path} is over the limit of {MAX_FILE_SIZE // 2**20} MB; split the list")

    file_name = posixpath.basename(strip_query(display_path))
    stem, suffix = posixpath.splitext(re.sub(r"(?i)\.gz$", "", file_name))
    if suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _convert_json(_decode_json_values(data, display_path), display_path, stem, path_columns)
    is_plain_text = suffix.lower() in (".txt", ".lst", ".list")
    table = parse_table(data, display_path, path_columns, is_plain_text, extra_columns=EXPORT_COLUMNS)
    return ParsedList(table, is_plain_text)


def strip_label(line: str) -> str:
    """Return the path in a line such as `n01/a.jpg 7`, or the line itself if it has no label."""
    match = _LABELLED_PATH.fullmatch(line)
    return match[1] if match else line


def _decode_json_values(data: bytes, display_path: str) -> list[Any]:
    """Return the top-level values in `data`: one for JSON, or one per line for JSON Lines."""
    values = []
    decoder = json.JSONDecoder()
    offset = 0
    try:
        text = data.decode("utf-8-sig")
        while value_start := _NON_WHITESPACE.search(text, offset):
            value, offset = decoder.raw_decode(text, value_start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{display_path} is not JSON in UTF-8: {error!s:.100}") from None
    return values


def _convert_json(
    values: list[Any], display_path: str, stem: str, path_columns: Collection[str]
) -> ParsedList:
    """Return the table for a file's top-level JSON `values`. `stem` is the file's name without suffixes."""
    image_directories: tuple[str, ...] = ()
    records = values
    if len(values) == 1 and isinstance(values[0], list):
        records = values[0]
    elif len(values) == 1 and isinstance(values[0], dict):
        document = values[0]
        arrays = {key: value for key, value in document.items() if isinstance(value, list)}
        if "images" in arrays:
            records = arrays["images"]
            image_directories = _list_coco_directories(stem)
        elif not any(
            isinstance(document[key], str) for key in document if normalize_column_name(key) in path_columns
        ):
            # The object is not one record, but groups of records, such as splits.
            records = [record for array in arrays.values() for record in array]

    table = pd.DataFrame([_convert_record(record) for record in records], dtype="str").fillna("")
    if image_directories and "file_name" in table:
        # In commonsight's COCO exports, `path` is the image's original location, not the exported file.
        table = table.drop(columns=["path", "url"], errors="ignore")
    if records and not table.ne("").any(axis=None):
        raise UsageError(
            f"{display_path} is JSON that names no images; pass an array of paths, or of objects with a path"
        )
    return ParsedList(table, image_directories=image_directories)


def _convert_record(record: Any) -> dict[str, str]:
    """Return one table row: the string fields of a JSON object, or a JSON string as the `path`."""
    if isinstance(record, dict):
        return {
            normalize_column_name(key): value.strip()
            for key, value in record.items()
            if isinstance(value, str)
        }
    return {"path": record.strip() if isinstance(record, str) else ""}


def _list_coco_directories(stem: str) -> tuple[str, ...]:
    """Return the conventional image directories for a COCO file named `stem`. The format specifies none."""
    split = stem.rpartition("_")[2]
    siblings = ("images", f"{stem}-images", stem, split, f"images/{split}", "data")
    return (*siblings, *(f"../{directory}" for directory in siblings))

"""Reading the CSV and Parquet tables that users supply, however their tools saved them."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import pandas as pd

from commonsight.base.csv_writer import PATH_COLUMNS, SEPARATORS, unescape_formulas
from commonsight.base.parquet import CORRUPTION_ERRORS, BoundedParquetFile
from commonsight.base.parquet_pages import ParquetSizeError
from commonsight.base.user_directories import expand_home
from commonsight.errors import UsageError

# A control character that text does not contain. With it as the separator, each line is one cell.
_NO_SEPARATOR = "\x1f"
# A title and notes may precede the header, which must be within this many lines.
_MAX_HEADER_LINE = 50
_IMAGE_FILE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])$", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|.+")


class _Header(NamedTuple):
    """The header row of a delimited file. `column_names` is empty if the file has none."""

    separator: str
    line_number: int
    column_names: list[str]


def read_table(
    file: str | os.PathLike[str],
    keys: Collection[str] = ("path",),
    extra_columns: Collection[str] | None = None,
) -> pd.DataFrame:
    """Read a local file with `parse_table`. Raise UsageError unless it has a column named in `keys`."""
    try:
        data = expand_home(os.fspath(file)).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    table = parse_table(data, str(file), keys, extra_columns=extra_columns)
    if not any(key in table for key in keys):
        raise UsageError(f"{file} has no header row with a column named {' or '.join(keys)}")
    return table


def parse_table(
    data: bytes,
    name: str,
    keys: Collection[str],
    single_column_fallback: bool = False,
    extra_columns: Collection[str] | None = None,
) -> pd.DataFrame:
    """Parse CSV or Parquet `data` to a table of strings, indexed by line number, without its empty rows.

    `name` is the file's name, for error messages. The header is the first row that contains one of `keys`,
    and its names are normalised by `normalize_column_name`. With no such row the columns are numbered, and
    if `single_column_fallback` is set there is only one, whatever separators the lines contain.
    If `extra_columns` is given, only the Parquet columns named in `keys` and `extra_columns` are decoded.
    """
    if data.startswith(b"PAR1"):
        table = _parse_parquet(data, name, keys, extra_columns)
    else:
        table = _parse_delimited(data, name, keys, single_column_fallback)
    repeated_columns = table.columns[table.columns.duplicated()]
    if len(repeated_columns):
        raise UsageError(f"{name} has two columns named {repeated_columns[0]}; remove or rename one")
    return table[(table != "").any(axis=1)]


def normalize_column_name(heading: str) -> str:
    """Return `heading` in lower case, with underscores between its words and no leading `#` or BOM."""
    return "_".join(heading.lower().lstrip("#\ufeff").replace("-", " ").split())


def _parse_parquet(
    data: bytes, name: str, keys: Collection[str], extra_columns: Collection[str] | None
) -> pd.DataFrame:
    """Return the `keys` and `extra_columns` of a Parquet file as text.

    Return all scalar columns if `extra_columns` is None, or if no key column has a value: the caller may
    then choose a column by its content.
    """
    try:
        file = BoundedParquetFile(io.BytesIO(data), len(data))
        headings = file.list_scalar_columns()
        names = {index: normalize_column_name(heading) for index, heading in headings.items()}
        columns = {index: _read_text_column(file, index) for index in names if names[index] in keys}
        has_key_values = any((column != "").any() for column in columns.values())
        for index, heading in names.items():
            is_requested = extra_columns is None or heading in extra_columns
            if index not in columns and (is_requested or not has_key_values):
                columns[index] = _read_text_column(file, index)
    except ParquetSizeError as error:
        raise UsageError(f"cannot read {name}: {error}; split the file or remove its large cells") from None
    except CORRUPTION_ERRORS:
        raise UsageError(f"{name} is a damaged or unfinished Parquet file") from None
    table = pd.DataFrame(dict(sorted(columns.items()))).rename(columns=names)
    table.index += 1
    return table


def _read_text_column(file: BoundedParquetFile, column_index: int) -> pd.Series[str]:
    values = file.read_column(column_index).to_pandas(use_threads=False, integer_object_nulls=True)
    return pd.Series(values).astype("str").fillna("")


def _parse_delimited(
    data: bytes, name: str, keys: Collection[str], single_column_fallback: bool
) -> pd.DataFrame:
    """Parse delimited text, detecting its separator and its header. See `parse_table`."""
    text = _decode_text(data, name)
    first_lines = "".join(line[0] for line in islice(_LINE.finditer(text), _MAX_HEADER_LINE))
    header = _find_header(first_lines, name, keys)
    if not header.column_names and not single_column_fallback:
        header = header._replace(separator=_detect_separator(first_lines, name))
    rows = _read_data_rows(text, name, header)

    table = pd.DataFrame(index=list(rows))
    columns = zip_longest(header.column_names, *rows.values(), fillvalue="")
    for index, (heading, *cells) in enumerate(columns):
        if heading or not header.column_names:
            column = pd.Series(cells, table.index, "str")
            if heading not in PATH_COLUMNS:
                column = unescape_formulas(column)
            table.insert(table.shape[1], heading or index, column, allow_duplicates=True)
    return table


def _decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, with or without a BOM. A null byte is refused, since it indicates UTF-16 or binary."""
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    raise UsageError(f"{name} is not UTF-8 text; save it as CSV UTF-8")


def _read_data_rows(text: str, name: str, header: _Header) -> dict[int, list[str]]:
    """Return the cells of each row below `header`, by line number."""
    names = header.column_names
    rows = {}
    for line_number, cells in _iterate_rows(text, name, header.separator, check_quotes=True):
        if line_number <= header.line_number:
            continue
        if names and any(cells[len(names) :]):
            raise UsageError(
                f"{name}, line {line_number}: more cells than the header has; "
                f"put quotes around a value that contains {header.separator!r}"
            )
        # Concatenated files repeat their header.
        is_header = (
            names and cells[0].lower() == names[0] and list(map(normalize_column_name, cells)) == names
        )
        if not is_header:
            rows[line_number] = cells
    return rows


def _iterate_rows(
    text: str, name: str, separator: str, check_quotes: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the stripped cells of each row, except empty rows and code fences.

    With `check_quotes`, raise UsageError if `text` ends inside a quoted cell.
    """
    # An unclosed quote absorbs the rest of the text, including these sentinel lines.
    sentinel_lines = ["\n", "\0"] if check_quotes else []
    lines = chain((line[0] for line in _LINE.finditer(text)), sentinel_lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = 1
    try:
        for raw_cells in reader:
            if raw_cells and raw_cells[-1].endswith("\n\0"):
                raise csv.Error("a quote is opened and never closed")
            cells = [cell.strip() for cell in raw_cells]
            if any(cells) and not cells[0].startswith(("\0", "```")):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}, line {line_number}: {error}") from None


def _find_header(first_lines: str, name: str, keys: Collection[str]) -> _Header:
    """Try each separator, and return the first of the widest rows that contain one of `keys`."""
    header = _Header(_NO_SEPARATOR, 0, [])
    for separator in _NO_SEPARATOR + SEPARATORS:
        for line_number, cells in _iterate_rows(first_lines, name, separator):
            if any(map(_IMAGE_FILE_NAME.search, cells)):
                break  # The data rows have begun, so a later word such as "image" is a label.
            names = [normalize_column_name(cell) for cell in cells]
            is_candidate = set(keys) & set(names) and "://" not in "".join(cells)
            if is_candidate and len(names) > len(header.column_names):
                header = _Header(separator, line_number, names)
    return header


def _detect_separator(first_lines: str, name: str) -> str:
    """Return a separator that splits each of the last ten rows of `first_lines` into equally many cells."""
    for separator in "\t;,|":
        last_rows = list(_iterate_rows(first_lines, name, separator))[-10:]
        widths = {len(cells) for _, cells in last_rows}
        if len(widths) == 1 and widths != {1}:
            return separator
    return _NO_SEPARATOR

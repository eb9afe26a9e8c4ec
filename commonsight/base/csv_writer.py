"""Writing CSV in which a spreadsheet evaluates no text as a formula."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from commonsight.base.tables import join_strings, transform_matches, unpack_binary_column

PATH_COLUMNS = ("path", "duplicate_of")
# The characters at which spreadsheets split a line into cells.
SEPARATORS = ",;\t|"
_FORMULA_START = r"(?:\s*[=+\-@]|[\t\r])"
# If a spreadsheet split an unquoted cell, it could evaluate the remainder as a formula. Some also split at
# spaces, which are too common to quote unless "=" follows.
_NEEDS_QUOTES = f'(?s).*(?:["\\r\\n{SEPARATORS}]| =)'


def encode_csv(frame: pd.DataFrame, header: bool = True) -> bytes:
    """Encode `frame` as UTF-8 CSV, without its index.

    A path that starts like a formula gets the prefix `./`, so it still names the same file. Other such text
    gets the apostrophe that spreadsheets use as an escape, which `read_table` removes.
    """
    # pandas' writer takes five times as long, and Arrow's quotes every string.
    columns = [_format_column(frame[name]).fill_null("") for name in frame]
    lines = join_strings("", join_strings(",", *columns), "\n")
    body: bytes = unpack_binary_column(lines)[0].tobytes() if columns else b""
    if not header:
        return body
    names = _format_column(pd.Series(frame.columns.astype("str"))).to_pylist()
    return f"{','.join(names)}\n".encode() + body


def escape_formula_paths(paths: pd.Series[str]) -> pd.Series[str]:
    """Return `paths` with `./` before each one that starts like a formula."""
    return transform_matches(paths, _FORMULA_START, lambda path: f"./{path}")


def unescape_formulas(cells: pd.Series[str]) -> pd.Series[str]:
    """Remove from `cells` the apostrophe that `encode_csv` puts before text that starts like a formula."""
    return cells.str.replace(f"^'('*{_FORMULA_START})", r"\1", regex=True)


def _format_column(column: pd.Series[Any]) -> Any:
    """Return the CSV cells of `column`, as an Arrow string array with nulls for missing values."""
    if column.dtype.kind in "iuf":
        numbers = pa.array(column).cast(pa.large_string())
        if column.dtype.kind == "f":  # With a decimal point, a whole number is read back as a float.
            return pc.replace_substring_regex(numbers, r"^-?\d+$", r"\0.0")
        return numbers
    cells = column.astype("str")
    if column.name in PATH_COLUMNS:
        cells = escape_formula_paths(cells)
    else:
        cells = transform_matches(cells, "'*" + _FORMULA_START, lambda cell: f"'{cell}")
    return pa.array(transform_matches(cells, _NEEDS_QUOTES, _quote_cell), pa.large_string())


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'

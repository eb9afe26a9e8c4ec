"""Labels and boxes in a CSV or Parquet table: its reader."""

import numpy as np
import pandas as pd

from commonsight.base.table_reader import read_table
from commonsight.datasets.formats.class_directories import infer_splits
from commonsight.errors import UsageError
from commonsight.storage.schema import BOX_COLUMNS

# How other tools write a missing value.
_MISSING_VALUES = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"]
# Box columns of other conventions. A table with one of these is refused, so that its boxes are not ignored.
_UNSUPPORTED_BOX_COLUMNS = {"xmin", "x_min", "bbox", "left"}
# The columns of a label table that are used, besides `path`.
LABEL_COLUMNS = ("label", "split", *BOX_COLUMNS, *_UNSUPPORTED_BOX_COLUMNS)


def read_label_table(file: str) -> pd.DataFrame:
    """Read `file`, and return each row's box, `path`, `name` and `split`."""
    return parse_labels(read_table(file, extra_columns=LABEL_COLUMNS), file)


def parse_labels(table: pd.DataFrame, file: str) -> pd.DataFrame:
    """Return the box, `path`, `name` and `split` of each row of `table`, whose cells are strings.

    Without a `split` column, splits are inferred from the paths. `file` is the name for error messages.
    """
    if "label" not in table:
        raise UsageError(
            f"{file} has no column named label; it needs path, label and optionally {', '.join(BOX_COLUMNS)}"
        )
    for column in ("path", "label"):
        empty_lines = table.index[table[column] == ""]
        if len(empty_lines):
            raise UsageError(f"{file}, line {empty_lines[0]}: the {column} is empty")
    splits = table["split"].str.lower() if "split" in table else infer_splits(table["path"])
    return parse_boxes(table, file).assign(path=table["path"], name=table["label"], split=splits)


def parse_boxes(table: pd.DataFrame, file: str) -> pd.DataFrame:
    """Parse the box columns of `table`, whose cells are strings, as pixels. A row with no box gets NaN.

    `file` is the name for error messages.
    """
    missing_columns = [corner for corner in BOX_COLUMNS if corner not in table]
    if missing_columns:
        if len(missing_columns) < len(BOX_COLUMNS) or _UNSUPPORTED_BOX_COLUMNS & set(table.columns):
            raise UsageError(
                f"{file} has no column named {missing_columns[0]}; "
                f"boxes are given as {', '.join(BOX_COLUMNS)}"
            )
        return pd.DataFrame(np.nan, table.index, BOX_COLUMNS)
    cells = table[BOX_COLUMNS].apply(lambda column: column.str.normalize("NFKC"))
    # A comma before exactly three digits may separate thousands or decimals, so it stays and is refused.
    with_decimal_points = cells.replace(r",(?!\d{3}$)", ".", regex=True)
    boxes = with_decimal_points.apply(pd.to_numeric, errors="coerce").astype(float)
    is_empty = cells.map(str.lower).isin(_MISSING_VALUES).all(axis=1)
    is_valid = np.isfinite(boxes).all(axis=1) & (boxes.x0 < boxes.x1) & (boxes.y0 < boxes.y1)
    invalid_lines = table.index[~is_empty & ~is_valid]
    if len(invalid_lines):
        line = invalid_lines[0]
        raise UsageError(
            f"{file}, line {line}: {', '.join(map(repr, cells.loc[line]))} is no box; give four pixel "
            "coordinates with x0 < x1 and y0 < y1, or leave all four empty"
        )
    if boxes.max(axis=None) <= 1:
        raise UsageError(f"the boxes in {file} are fractions of the image size; give them in pixels")
    return pd.DataFrame(boxes)

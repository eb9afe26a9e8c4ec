"""The `--only` option of an export: an explicit list of images."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from commonsight.base.table_reader import parse_table
from commonsight.base.user_directories import expand_home
from commonsight.datasets.image_lookup import NOT_FOUND, ImageLookup
from commonsight.errors import UsageError
from commonsight.sources import is_list

# One path, several paths, a table with a `path` column, or the name of a file that holds paths or a table.
type ImageList = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | pd.DataFrame


def find_listed_rows(images: pd.DataFrame, image_list: ImageList) -> list[int]:
    """Return the row index in `images` of each entry of `image_list`. Raise UsageError if one is missing."""
    directories = [Path()]
    if isinstance(image_list, str | os.PathLike):
        path = os.fspath(image_list)
        if is_list(path):
            content = expand_home(path).read_bytes()
            table = parse_table(content, path, ["path"], single_column_fallback=True, extra_columns=())
            image_list = table.rename(columns={0: "path"})
            directories.append(Path(path).parent)
        else:
            image_list = [path]
    if isinstance(image_list, pd.DataFrame):
        if "path" not in image_list:
            raise UsageError("the --only table has no column named path")
        image_list = image_list["path"]
    paths = pd.Series([os.fspath(entry) for entry in image_list], dtype="str")
    rows = ImageLookup(images).find_by_paths(paths, directories)
    if NOT_FOUND in rows:
        missing_path = paths[rows.index(NOT_FOUND)]
        raise UsageError(
            f"{missing_path} is not in the store, so nothing was exported; remove it from --only"
        )
    return rows

"""Reading a user's labels, in any supported format, and matching them to a store's images."""

from pathlib import Path

import pandas as pd

from commonsight.datasets.class_names import normalize_labels
from commonsight.datasets.formats import read_dataset
from commonsight.datasets.image_lookup import NOT_FOUND, ImageLookup
from commonsight.errors import UsageError


def read_labels(file: str) -> pd.DataFrame:
    """Read a label table, a COCO file, or a directory or archive that has a directory for each class.

    Return one row for each object: `path`, `split`, the box or NaN, the class `name` as written, and
    `label`, which is the normalised name.
    """
    labels = read_dataset(file)
    return labels.assign(label=normalize_labels(labels["name"]))


def find_images(labels: pd.DataFrame, file: str, images: pd.DataFrame) -> list[int]:
    """Return the row index in `images` for each row of `labels`, or -1. `labels` was read from `file`."""
    lookup = ImageLookup(images)
    label_file = Path(file).absolute()
    if "locator" in labels:
        return [lookup.find_file(locator) for locator in labels["locator"]]
    if "origin" not in labels:
        return lookup.find_by_paths(labels["path"], [label_file.parent])

    # COCO does not record the directory of its images, so the conventional ones are tried.
    directories = [label_file.parent, label_file.with_name("images"), label_file.with_suffix("")]
    origin_rows = lookup.find_by_paths(labels["origin"], [])
    path_rows = lookup.find_by_paths(labels["path"], directories)
    rows = []
    for origin_row, path_row, path, split in zip(
        origin_rows, path_rows, labels["path"], labels["split"], strict=True
    ):
        row = path_row if origin_row == NOT_FOUND else origin_row
        rows.append(lookup.find_by_name(path, split) if row == NOT_FOUND else row)
    return rows


def read_matched_labels(file: str, images: pd.DataFrame) -> pd.DataFrame:
    """Return the distinct labels in `file`, with an `image` column: the row index in `images`, or -1.

    Raise UsageError if no label matches an image.
    """
    labels = read_labels(file)
    labels["image"] = find_images(labels, file, images)
    is_unmatched = labels["image"] == NOT_FOUND
    if is_unmatched.all():
        message = f"{file} names no image in the store"
        if len(labels):
            message += f"; its first path is {labels['path'].iloc[0]}, and paths are relative to the file"
        raise UsageError(message)
    # Rows that differ only in the spelling of a matched path or of the class name are duplicates.
    comparable = labels.assign(path=labels["path"].where(is_unmatched), name="")
    return labels[~comparable.duplicated()]

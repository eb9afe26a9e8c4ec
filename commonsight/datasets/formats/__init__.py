"""The registry of data set formats. Each format's module holds its reader and its writer.

To add an export format, write a module with a subclass of `DatasetWriter`, and add a line to
`EXPORT_FORMATS`.
"""

import pkgutil
lazy from pathlib import Path

lazy import pandas as pd

from commonsight.errors import UsageError
lazy from commonsight.datasets.formats.class_directories import read_class_directories
lazy from commonsight.datasets.formats.coco import read_coco
lazy from commonsight.datasets.formats.label_table import read_label_table
lazy from commonsight.datasets.formats.writer import DatasetWriter
lazy from commonsight.sources.items import get_file_kind

# Maps each value of `--format` to "module:class" in this package. The writers are imported on demand,
# because `--help` lists these keys and must not load pandas.
EXPORT_FORMATS = {
    "coco": "coco:CocoWriter",
    "yolo": "yolo:YoloWriter",
    "voc": "voc:VocWriter",
    "folders": "class_directories:ClassDirectoryWriter",
    "parquet": "parquet:ParquetWriter",
}


def load_writer_class(format: str) -> type[DatasetWriter]:
    """Import and return the writer class for `format`, a key of `EXPORT_FORMATS`."""
    if format not in EXPORT_FORMATS:
        raise UsageError(f"--format must be one of {', '.join(EXPORT_FORMATS)}, not {format!r}")
    writer_class: type[DatasetWriter] = pkgutil.resolve_name(f"{__name__}.{EXPORT_FORMATS[format]}")
    return writer_class


def read_dataset(path: str) -> pd.DataFrame:
    """Read the labels at `path` with the reader that its file type implies.

    Return one row for each object, with at least the columns `path`, `name`, `split` and the box.
    """
    if Path(path).is_dir() or get_file_kind(path) in ("tar", "zip"):
        return read_class_directories(path)
    if path.lower().endswith(".json"):
        return read_coco(path)
    return read_label_table(path)

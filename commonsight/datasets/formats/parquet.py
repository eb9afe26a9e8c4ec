"""Parquet with one row for each image: its writer. `label_table.py` reads labels from Parquet files."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from commonsight.datasets.formats.writer import DatasetWriter, Record
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample
from commonsight.storage.masks import MaskReader

# A row group is in memory all at once, so it is small if its rows contain images or masks.
LARGE_ROWS_PER_GROUP = 128
SMALL_ROWS_PER_GROUP = 2**16

_OBJECT_FIELDS = [
    ("category", pa.int32()),
    ("label", pa.string()),
    ("score", pa.float64()),
    *((corner, pa.int32()) for corner in ("x0", "y0", "x1", "y1")),
]
_MASK_FIELDS = [("segmentation", pa.list_(pa.list_(pa.int32()))), ("area", pa.int64())]
_IMAGE_FIELDS = [
    ("path", pa.string()),
    ("status", pa.string()),
    *_OBJECT_FIELDS,
    ("angle", pa.float64()),
    *((name, pa.int32()) for name in ("rank", "width", "height", "family")),
    *((name, pa.string()) for name in ("duplicate_of", "flags", "split", "locator")),
    ("confidence", pa.float64()),
    ("incomplete", pa.bool_()),
]


class ParquetWriter(DatasetWriter):
    """Writes one Parquet file. Copied images go in an `image` column that Hugging Face's loaders read."""

    file_suffix = ".parquet"
    default_image_mode = "link"  # Rows hold each image's locator, and no symbolic link is written.

    def __init__(
        self, class_names: list[str], image_mode: str, masks: MaskReader | None, file_name: str
    ) -> None:
        super().__init__(class_names, image_mode, masks, file_name)
        self.returns_images = image_mode == "copy"
        self.reads_images = self.returns_images or bool(masks)

    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        record = _extract_fields(sample.image, _IMAGE_FIELDS)
        segmentations = self.compute_segmentations(sample)
        record["objects"] = [
            _extract_fields(object_row, _OBJECT_FIELDS) | segmentation
            for object_row, segmentation in zip(sample.objects, segmentations, strict=True)
        ]
        if self.returns_images:
            data, suffix = sample.normalize_image()
            record["image"] = {"bytes": data, "path": sample.stem + suffix}
        return record

    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        schema = self._build_schema()
        group_size = LARGE_ROWS_PER_GROUP if self.reads_images else SMALL_ROWS_PER_GROUP
        with (
            output.open(self.file_name or "images.parquet") as file,
            pq.ParquetWriter(file, schema) as writer,
        ):
            while row_group := list(islice(records, group_size)):
                writer.write_table(pa.Table.from_pylist(row_group, schema))

    def _build_schema(self) -> Any:
        object_fields = _OBJECT_FIELDS + _MASK_FIELDS if self.masks else _OBJECT_FIELDS
        schema = pa.schema([*_IMAGE_FIELDS, ("objects", pa.list_(pa.struct(object_fields)))])
        if not self.returns_images:
            return schema
        image_field = pa.field("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
        metadata = {"info": {"features": {"image": {"_type": "Image"}}}}
        return schema.append(image_field).with_metadata({"huggingface": json.dumps(metadata)})


def _extract_fields(row: Any, fields: list[tuple[str, Any]]) -> Record:
    """Return the attributes of `row` that `fields` names, with None for each missing value."""
    values = {name: getattr(row, name) for name, _ in fields}
    return {name: None if pd.isna(value) else value for name, value in values.items()}

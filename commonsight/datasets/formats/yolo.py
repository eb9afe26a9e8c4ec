"""Ultralytics YOLO: its writer."""

import json
from collections.abc import Iterator

from commonsight.datasets.formats.writer import DatasetWriter, Record, build_origin, write_origins
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, get_box
from commonsight.vision.masks import extract_polygons, join_polygons


class YoloWriter(DatasetWriter):
    """Writes `data.yaml`, and `images/SPLIT/` and `labels/SPLIT/` for each split."""

    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        lines = []
        for object_row, coordinates in zip(sample.objects, self._compute_coordinates(sample), strict=True):
            values = " ".join(f"{coordinate:.6f}" for coordinate in coordinates)
            lines.append(f"{self.class_indices[object_row.label]} {values}\n")
        split = sample.image.split
        output.write(f"labels/{split}/{sample.stem}.txt", "".join(lines).encode())
        file_name = self.write_image(output, sample, f"images/{split}")
        return build_origin(sample, f"images/{split}/{file_name}")

    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        origins = list(records)
        # Trainers require a validation directory, so with no validation images `val` names the training ones.
        validation_split = "val" if any(origin["split"] == "val" for origin in origins) else "train"
        lines = ["train: images/train\n", f"val: images/{validation_split}\n", "names:\n"]
        for name, index in self.class_indices.items():
            # Every JSON string is a valid YAML string.
            lines.append(f"  {index}: {json.dumps(name, ensure_ascii=False)}\n")
        output.write("data.yaml", "".join(lines).encode())
        write_origins(output, origins)

    def _compute_coordinates(self, sample: Sample) -> list[list[float]]:
        """Return each object's centre and size, or with masks its polygon, as fractions of the image size."""
        width, height = int(sample.image.width), int(sample.image.height)
        if self.masks:
            polygons = [join_polygons(extract_polygons(mask)) for mask in sample.compute_masks(self.masks)]
            return [(polygon / (width, height)).ravel().tolist() for polygon in polygons]
        return [
            [(x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height]
            for x0, y0, x1, y1 in map(get_box, sample.objects)
        ]

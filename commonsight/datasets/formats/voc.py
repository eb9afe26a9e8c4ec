"""Pascal VOC: its writer."""

import io
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from commonsight.base.arrays import Array, Bools
from commonsight.datasets.formats.writer import SPLITS, DatasetWriter, Record, build_origin, write_origins
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, get_box
from commonsight.errors import UsageError
from commonsight.storage.masks import MaskReader

# A mask is an 8-bit image in which 0 is the background and 255 means "ignore".
MAX_MASK_VALUE = 254
_IMAGE_SETS = {"train": ("train",), "val": ("val",), "trainval": SPLITS}


class VocWriter(DatasetWriter):
    """Writes `JPEGImages/`, an XML file for each image in `Annotations/`, and the splits in `ImageSets/`."""

    def __init__(
        self, class_names: list[str], image_mode: str, masks: MaskReader | None, file_name: str
    ) -> None:
        super().__init__(class_names, image_mode, masks, file_name)
        if masks and len(class_names) > MAX_MASK_VALUE:
            raise UsageError(
                f"--format voc --masks holds at most {MAX_MASK_VALUE} classes, not {len(class_names)}; "
                "use --format coco, or select fewer with --category"
            )

    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        file_name = self.write_image(output, sample, "JPEGImages", ("JPEG",))
        size = [("width", int(sample.image.width)), ("height", int(sample.image.height)), ("depth", 3)]
        fields: list[tuple[str, object]] = [("folder", "JPEGImages"), ("filename", file_name), ("size", size)]
        if self.masks:
            fields.append(("segmented", 1))
            self._write_masks(output, sample, sample.compute_masks(self.masks))
        for object_row in sample.objects:
            x0, y0, x1, y1 = get_box(object_row)
            # VOC's coordinates are one-based and inclusive.
            box = [("xmin", x0 + 1), ("ymin", y0 + 1), ("xmax", x1), ("ymax", y1)]
            flags = [("pose", "Unspecified"), ("truncated", 0), ("difficult", 0)]
            fields.append(("object", [("name", object_row.label), *flags, ("bndbox", box)]))
        annotation = _build_element("annotation", fields)
        ElementTree.indent(annotation)
        output.write(f"Annotations/{sample.stem}.xml", ElementTree.tostring(annotation, "unicode").encode())
        return build_origin(sample, f"JPEGImages/{file_name}")

    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        origins = list(records)
        tasks = ["Main", "Segmentation"] if self.masks else ["Main"]
        for set_name, splits in _IMAGE_SETS.items():
            stems = [Path(origin["file"]).stem for origin in origins if origin["split"] in splits]
            for task in tasks:
                output.write(f"ImageSets/{task}/{set_name}.txt", _encode_lines(stems))
        if self.masks:
            output.write("class_names.txt", _encode_lines(["background", *self.class_indices]))
        write_origins(output, origins)

    def _write_masks(self, output: OutputDirectory, sample: Sample, masks: list[Bools]) -> None:
        """Write the images that give each pixel's object and class. `masks` has one entry for each object."""
        masks = masks[:MAX_MASK_VALUE]
        object_ids = np.zeros((int(sample.image.height), int(sample.image.width)), np.uint8)
        # The largest mask is drawn first, so that the smaller one is visible where two overlap.
        for index in np.argsort([-mask.sum() for mask in masks], kind="stable"):
            object_ids[masks[index]] = index + 1
        class_ids = [self.class_indices[object_row.label] + 1 for object_row in sample.objects]
        class_of_object = np.array([0, *class_ids], np.uint8)
        output.write(f"SegmentationObject/{sample.stem}.png", _encode_indexed_png(object_ids))
        output.write(f"SegmentationClass/{sample.stem}.png", _encode_indexed_png(class_of_object[object_ids]))


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _build_element(tag: str, content: object) -> ElementTree.Element:
    """Return an XML element. `content` is its text, or a list of `(tag, content)` pairs for its children."""
    element = ElementTree.Element(tag)
    if isinstance(content, list):
        element.extend(_build_element(*child) for child in content)
    else:
        element.text = str(content)
    return element


def _encode_indexed_png(indices: Array) -> bytes:
    """Encode `indices`, uint8 of shape (height, width), as a PNG file with VOC's palette.

    In that palette, bit `3 * k + c` of an index is bit `7 - k` of colour channel `c`.
    """
    shifts = np.arange(3)[:, None] + 3 * np.arange(3)
    bits = (np.arange(256)[:, None, None] >> shifts) & 1
    palette = (bits @ [128, 64, 32]).astype(np.uint8)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()

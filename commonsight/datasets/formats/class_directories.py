"""One directory for each class (`--format folders`): its reader and its writer.

The reader also accepts one level of directories for the splits, above or below the classes.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import pandas as pd

from commonsight.datasets.file_names import FileNameAllocator
from commonsight.datasets.formats.writer import DatasetWriter, Record, build_origin, write_origins
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.samples import Sample, encode_image_file, get_box
from commonsight.datasets.splits import parse_split_name
from commonsight.sources import list_sources
from commonsight.storage.masks import MaskReader
from commonsight.storage.schema import BOX_COLUMNS

# Hugging Face's loaders treat a file or directory as a split if its name has one of these lower-case words.
_SPLIT_KEYWORD = re.compile(
    r"(?<![^-._ \d])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![^-._ \d])"
)

# Maps a directory's path to those of its components that have not been interpreted yet.
type _Components = dict[str, list[str]]


def read_class_directories(source: str) -> pd.DataFrame:
    """Return a row for each image in a class directory of `source`, which is a directory or an archive.

    The columns are `path`, `name`, `split`, `locator`, `version` and the box, which is NaN.
    """
    listing = list_sources([source])
    labels = infer_labels_from_paths(listing["path"])
    empty_boxes = dict.fromkeys(BOX_COLUMNS, float("nan"))
    labels = labels.assign(locator=listing["locator"], version=listing["version"], **empty_boxes)
    return labels[labels["name"] != ""]


def infer_labels_from_paths(paths: pd.Series[str]) -> pd.DataFrame:
    """Infer each image's class `name` and `split` from its directories. Either may be the empty string.

    The class is the first directory level at which `paths` differ, not counting a level that names splits.
    """
    directories = paths.str.replace("\\", "/").str.replace(r"/?[^/]*$", "", regex=True)
    components = {directory: directory.split("/") for directory in directories.unique().tolist()}
    components = _remove_common_prefix(components)
    splits = _pop_splits(components)
    components = _remove_common_prefix(components)
    class_names = {directory: names[0] if names else "" for directory, names in components.items()}
    if not any(class_names.values()) and not any(splits.values()):  # All images are in one directory.
        class_names = {directory: directory.rpartition("/")[2] for directory in class_names}
    return pd.DataFrame(
        {"path": paths, "name": directories.map(class_names), "split": directories.map(splits)}, dtype="str"
    )


def infer_splits(paths: pd.Series[str]) -> pd.Series[str]:
    """Return the split that each path's directories name, or the empty string."""
    return infer_labels_from_paths(paths)["split"]


def _remove_common_prefix(components: _Components) -> _Components:
    """Return `components` without the leading names that all its non-empty lists have in common."""
    levels = zip(*(names for names in components.values() if names), strict=False)
    common_levels = list(takewhile(lambda level: len(set(level)) == 1, levels))
    return {directory: names[len(common_levels) :] for directory, names in components.items()}


def _pop_splits(components: _Components) -> dict[str, str]:
    """Remove the first level that names splits from `components`, and return each directory's split.

    Most names on that level must be splits, and at least two different ones: a lone "train" is a class.
    """
    for depth in range(max(map(len, components.values()), default=0)):
        level_names = {names[depth] for names in components.values() if len(names) > depth}
        level_splits = list(filter(None, map(parse_split_name, level_names)))
        if len(set(level_splits)) > 1 and 2 * len(level_splits) > len(level_names):
            splits = {}
            for directory, names in components.items():
                name = names.pop(depth) if len(names) > depth else ""
                splits[directory] = parse_split_name(name) or name
            return splits
    return dict.fromkeys(components, "")


class ClassDirectoryWriter(DatasetWriter):
    """Writes a directory for each class, which holds its images or the crops of its objects."""

    supports_objects = False
    supports_crops = True

    def __init__(
        self, class_names: list[str], image_mode: str, masks: MaskReader | None, file_name: str
    ) -> None:
        super().__init__(class_names, image_mode, masks, file_name)
        allocator = FileNameAllocator()
        self._directories = {
            name: _capitalize_split_keywords(allocator.allocate(name)) for name in class_names
        }

    def write_sample(self, output: OutputDirectory, sample: Sample) -> Record:
        sample = replace(sample, stem=_capitalize_split_keywords(sample.stem))
        if self.image_mode == "crop":
            return {"origins": self._write_crops(output, sample)}
        directory = self._directories[sample.image.label]
        file_name = self.write_image(output, sample, directory)
        return {"origins": [build_origin(sample, f"{directory}/{file_name}")]}

    def write_index(self, output: OutputDirectory, records: Iterator[Record]) -> None:
        write_origins(output, [origin for record in records for origin in record["origins"]])

    def _write_crops(self, output: OutputDirectory, sample: Sample) -> list[Record]:
        """Write each object's crop to its class's directory, and return the rows for `images.csv`."""
        image = sample.decode_image()
        origins = []
        for object_row in sample.objects:
            relative_path = f"{self._directories[object_row.label]}/{sample.stem}.{object_row.object}.jpg"
            output.write(relative_path, encode_image_file(image.crop(get_box(object_row))))
            origin = build_origin(sample, relative_path)
            origins.append(origin | {"label": object_row.label, "score": object_row.score})
        return origins


def _capitalize_split_keywords(name: str) -> str:
    """Return `name` in a spelling that Hugging Face's loaders do not mistake for a split."""
    return _SPLIT_KEYWORD.sub(lambda match: match[0].capitalize(), name)

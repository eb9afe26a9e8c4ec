"""The columns of every stored table and the variables of every block. docs/store.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from commonsight.base.arrays import Array, Floats, compute_offsets, normalize_vectors

FORMAT = "commonsight"
VERSION = 3
BLOCK_VERSION = 2  # The last format that changed the layout of blocks. It is hashed into every block key.

BOX_COLUMNS = ["x0", "y0", "x1", "y1"]
RESULT_COLUMNS = {
    "path": "str",
    "status": "str",
    "category": "Int64",
    "score": "float64",
    "rank": "Int64",
    **dict.fromkeys(BOX_COLUMNS, "Int64"),
    "angle": "float64",
    "duplicate_of": "str",
    "reason": "str",
    "name": "str",
    "family": "Int64",
    "flags": "str",
}
# The result of reading an input. `digest` hashes its bytes. It and `shard` are null if it is unreadable.
INPUT_COLUMNS = {
    **dict.fromkeys(("path", "source", "version", "locator", "digest", "reason"), "str"),
    "retry": "bool",
    **dict.fromkeys(("width", "height", "orientation"), "Int64"),
    "blank": "bool",
    "shard": "str",
    "row": "Int64",
    "added": "Int64",
}
# Quality measures of the thumbnail, from which `flags` is derived.
MEASURE_COLUMNS = dict.fromkeys(("sharpness", "darkest", "lightest"), "float32")
# `original` is the digest of a duplicate's original, and `head` that of the representative of the image's
# family. `same_frame` is whether the image has the same framing as that representative.
RELATION_COLUMNS = {"original": "str", "head": "str", "same_frame": "boolean"}
# `nearest` is the best category even for an image that is off topic.
# `former` holds the numbers of the categories that an image has left, separated by spaces.
IMAGE_COLUMNS = (
    RESULT_COLUMNS
    | INPUT_COLUMNS
    | MEASURE_COLUMNS
    | RELATION_COLUMNS
    | {"nearest": "Int64", "former": "str"}
)
del IMAGE_COLUMNS["name"]  # Names can change without a run, so they are stored in names.json.
# `leaf` is a leaf of the category tree. `subcategory` partitions each category, and the off-topic images.
IMAGE_COLUMNS |= {"leaf": "Int64", "subcategory": "Int64"}
# `corrected` is whether the user set the image's category or boxes. `recategorised` is the last run that
# changed its category for any other reason.
IMAGE_COLUMNS |= {"corrected": "boolean", "recategorised": "Int64"}
ISSUES_FILE = "issues.csv"
ISSUE_COLUMNS = {"path": "str", "issue": "str", "score": "float64", "detail": "str"}
OBJECT_COLUMNS = {
    "path": "str",
    "object": "int64",
    "category": "Int64",
    "score": "float64",
    **dict.fromkeys(BOX_COLUMNS, "int64"),
}


BINARY_DTYPE = "large_binary[pyarrow]"
TABLE_SCHEMAS = {
    "images": IMAGE_COLUMNS,
    "objects": OBJECT_COLUMNS,
    "sketches": {"shard": "str", "row": "Int64", "sketch": BINARY_DTYPE},
}


@dataclass(frozen=True)
class Variable:
    """The declaration of a stored array.

    If the first dimension is `images`, the array has one entry for each image. Otherwise it is ragged: it
    concatenates the items of all images, such as their patches.
    """

    dimensions: tuple[str, ...]
    dtype: str
    description: str
    step: float | None = None  # The quantisation step: the array stores round(value / step).


VARIABLES = {
    # Shard blocks
    "descriptors": Variable(("patches", "feature"), "int8", "each patch's appearance", 1 / 120),
    "frames": Variable(("patches", "xy", "affine"), "float16", "each patch's shape and centre"),
    "saliency": Variable(("patches",), "float16", "attention, or the detector's response"),
    "binding": Variable(("cells", "rank"), "int8", "a factor of the attention affinity", 1 / 120),
    "vector": Variable(("images", "embedding"), "int8", "the whole image", 1 / 320),
    "grid": Variable(("images", "axis"), "uint16", "rows and columns of patches, or zeros"),
    "thumbnail": Variable(("bytes",), "uint8", "a WebP file"),
    "signature": Variable(("images", "y", "x"), "uint8", "a tiny grey copy, for finding duplicates"),
    # Embedding and instance blocks, which have the rows of one shard
    "embedding": Variable(("images", "dimension"), "float16", "the vision-language encoder's vector"),
    "masks": Variable(("objects", "y", "x"), "int8", "logits over the whole image, from `refine`", 1 / 4),
    # Observation and prediction blocks
    "words": Variable(("patches",), "uint16", "each patch's visual word: the counts, in sparse form"),
    "reward": Variable(("patches",), "uint8", "each patch's reward from correspondences", 1 / 250),
    "likeness": Variable(("patches",), "uint8", "each patch's mean similarity to its matches", 1 / 50),
    "partners": Variable(("partners", "digest_byte"), "uint8", "the digests of the best-matching exemplars"),
    "pairs": Variable(("partners", "pair", "ends"), "float16", "matched positions x, y, x′, y′, or NaN"),
    "posterior": Variable(("patches",), "uint8", "P(object|d,w,r)", 1 / 250),
    "instance": Variable(("patches",), "int8", "the object that each patch is part of, or -1"),
    "objects": Variable(
        ("objects", "field"), "float32", "category, score, x0, y0, x1, y1; the main one first"
    ),
    "verdict": Variable(("images", "field"), "float64", "category or -1, best category, score, leaf or -1"),
    "pose": Variable(("images", "field"), "float32", "centre x and y, radius and angle, or NaN"),
}
# The array whose length is the image count, in every block of features, observations or predictions.
PATCH_COUNT_ARRAY = "patches_per_image"


def pack_records(records: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Combine `records`, which hold one image's values by variable name, into quantised block arrays.

    For each ragged dimension D, the result also has the array of lengths `D_per_image`.
    """
    arrays = {}
    for name in records[0] if records else ():
        variable = VARIABLES[name]
        values = [np.asarray(record[name]) for record in records]
        if variable.dimensions[0] == "images":
            combined = np.stack(values)
        else:
            arrays[f"{variable.dimensions[0]}_per_image"] = np.array(list(map(len, values)), np.uint32)
            combined = np.concatenate(values)
        if variable.step:
            limits = np.iinfo(variable.dtype)
            combined = np.rint(combined / variable.step).clip(limits.min, limits.max)
        arrays[name] = combined.astype(variable.dtype)
    return arrays


def count_block_images(arrays: Mapping[str, Array]) -> int:
    """Return the number of images in a block's `arrays`."""
    return len(arrays[PATCH_COUNT_ARRAY])


def list_required_arrays(names: Sequence[str]) -> list[str]:
    """Return the arrays that `unpack_records` requires for the variables `names`, with the length arrays."""
    ragged = {VARIABLES[name].dimensions[0] for name in names} - {"images"}
    return [*names, *(f"{dimension}_per_image" for dimension in ragged)]


def decode_variable(name: str, stored: Array) -> Array:
    """Dequantise `stored`, an array of the variable `name`. Quantised and float16 values become float32."""
    step = VARIABLES[name].step
    if step:
        return stored * np.float32(step)
    return stored.astype(np.float32) if stored.dtype == np.float16 else stored


def decode_unit_vectors(stored: Array) -> Floats:
    """Decode `stored`, an array of the variable `vector`, and normalise each vector to unit length."""
    return normalize_vectors(decode_variable("vector", stored))


def unpack_records(
    arrays: Mapping[str, Array], names: Sequence[str], rows: Sequence[int]
) -> list[dict[str, Array]]:
    """Return the decoded variables `names` for each of `rows` of a block's `arrays`.

    The values are copies, so they do not keep `arrays` in memory.
    """
    records: list[dict[str, Array]] = [{} for _ in rows]
    for name in names:
        dimension = VARIABLES[name].dimensions[0]
        offsets = None if dimension == "images" else compute_offsets(arrays[f"{dimension}_per_image"])
        for record, row in zip(records, rows, strict=True):
            index = row if offsets is None else slice(offsets[row], offsets[row + 1])
            record[name] = decode_variable(name, arrays[name][index].copy())
    return records

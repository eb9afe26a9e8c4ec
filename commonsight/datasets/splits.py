"""Training and validation splits: assigning images to them, and recognising their names."""

import re

import numpy as np
import pandas as pd

_SPLIT_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval)(?:[^a-z]|$)"
)
_CANONICAL_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def parse_split_name(name: str) -> str:
    """Return the split in a file name such as "valid" or "instances_train2017.json", or the empty string."""
    match = _SPLIT_NAME.search(name)
    split_name = match[1].lower() if match else ""
    return _CANONICAL_NAMES.get(split_name, split_name)


def assign_splits(images: pd.DataFrame, validation_fraction: float) -> pd.Series[str]:
    """Return "train" or "val" for each row of `images`, holding out `validation_fraction` of each `label`.

    Images are held out in order of their digests, so adding images moves few of the existing ones. A family
    is never divided: it counts towards its majority class, and goes to "train" if it exceeds that class's
    validation size.
    """
    # A group is a family, identified by its representative's digest, or a single image.
    group_ids = images["head"].fillna(images["digest"]).rename("group")
    label_counts = images.groupby([group_ids, "label"]).size().rename("image_count").reset_index()
    groups = label_counts.sort_values("image_count", kind="stable").drop_duplicates("group", keep="last")
    groups = groups.sort_values("group")

    class_sizes = groups["label"].map(images["label"].value_counts())
    target_sizes = np.minimum(np.ceil(class_sizes * validation_fraction - 1e-9), class_sizes - 1)
    eligible_sizes = groups["image_count"].where(groups["image_count"] <= target_sizes, 0)
    # A group is held out if that brings its class's validation size closer to the target.
    midpoints = eligible_sizes.groupby(groups["label"]).cumsum() - eligible_sizes / 2
    validation_groups = groups["group"][(eligible_sizes > 0) & (midpoints < target_sizes)]
    return pd.Series(np.where(group_ids.isin(validation_groups), "val", "train"), images.index, "str")


def build_split_notes(images: pd.DataFrame, validation_fraction: float) -> list[str]:
    """Return a warning for each class of `images` that is mostly one family, with its validation size."""
    class_sizes = images["label"].value_counts()
    validation_sizes = images["label"][images["split"] == "val"].value_counts()
    largest_families = images.groupby(["label", "family"]).size().groupby("label").max()
    return [
        f"{family_size:,} of the {class_sizes[label]:,} images of {label} are one family, which stays on one "
        f"side, so {validation_sizes.get(label, 0):,} are held out"
        for label, family_size in zip(largest_families.index, largest_families, strict=True)
        if validation_fraction and family_size > max(class_sizes[label] / 2, 1)
    ]

"""Confirming each new duplicate against its source, since a thumbnail cannot show a changed digit."""

import numpy as np
import pandas as pd

from commonsight.base.tables import build_table, is_in
from commonsight.catalog.lookup import read_source_images
from commonsight.execution.partitions import Table, look_up_rows
from commonsight.settings import WebAccess
lazy from commonsight.vision.duplicates import COMPARISON_SIDE, SOURCE_NOISE, is_same_image

COPIES_PER_JOB = 32
_DIFFERENT_DTYPES = {"digest": "str"}


def confirm_duplicates(relations: Table, sources: Table, web: WebAccess) -> Table:
    """Return `relations` with each copy that differs from its original demoted to a family member.

    `sources` has the images' locations. If a source is unavailable, the thumbnails' result is kept.
    """
    copies = relations[["digest", "original", "unconfirmed"]].map(_select_unconfirmed).persist()
    if not copies.row_count:
        return relations
    jobs = copies.map(_create_jobs, look_up_rows(copies, ["digest", "original"], sources))
    different_copies = jobs.run_to_table("", _find_different_copies, build_table(_DIFFERENT_DTYPES), web)
    return relations.map(_clear_originals, different_copies)


def _select_unconfirmed(relations: pd.DataFrame) -> pd.DataFrame:
    return relations[relations["unconfirmed"]].sort_values(["original", "digest"])


def _create_jobs(copies: pd.DataFrame, sources: pd.DataFrame) -> list[pd.DataFrame]:
    jobs = []
    sources = sources.set_index("digest")
    for start in range(0, len(copies), COPIES_PER_JOB):
        copies_by_original = copies[start : start + COPIES_PER_JOB].groupby("original")["digest"]
        rows = [
            (digest, digest != original)
            for original, copy_digests in copies_by_original
            for digest in (original, *copy_digests)
        ]
        jobs.append(pd.DataFrame(rows, columns=["digest", "copy"]).join(sources, on="digest"))
    return jobs


def _clear_originals(relations: pd.DataFrame, different: pd.DataFrame) -> pd.DataFrame:
    is_different = is_in(relations["digest"], different["digest"])
    return relations.assign(original=relations["original"].mask(is_different))


def _find_different_copies(images: pd.DataFrame, web: WebAccess) -> pd.DataFrame:
    """Return the digests of the copies that differ. In `images`, each original precedes its copies."""
    original = None
    different = []
    source_images = read_source_images(images, COMPARISON_SIDE * 3 // 4, web)
    for digest, is_copy, image in zip(images["digest"], images["copy"], source_images, strict=True):
        if not is_copy:
            original = image
        elif original and image and not is_same_image(np.asarray(original), np.asarray(image), SOURCE_NOISE):
            different.append(digest)
    return pd.DataFrame({"digest": different}, dtype="str")

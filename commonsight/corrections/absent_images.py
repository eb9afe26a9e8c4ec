"""The last known locations of corrected images that have no row in the store.

The edit log identifies images by digest, and keeps the corrections of an absent image in case it returns.
This file lets `forget` find those corrections from the image's path.
"""

import json
from collections.abc import Collection

import pandas as pd

from commonsight.corrections.log import CORRECTIONS_DIRECTORY
from commonsight.errors import CommonsightError
from commonsight.storage.store import Store

ABSENT_IMAGES_FILE = f"{CORRECTIONS_DIRECTORY}/absent-images.json"
ABSENT_IMAGE_COLUMNS = ["digest", "path", "locator", "source"]


def read_absent_images(store: Store) -> pd.DataFrame:
    """Return the recorded locations, as a table with ABSENT_IMAGE_COLUMNS."""
    try:
        rows = json.loads(store.read(ABSENT_IMAGES_FILE))
        return pd.DataFrame(rows, columns=ABSENT_IMAGE_COLUMNS, dtype="str")
    except FileNotFoundError:
        return pd.DataFrame(columns=ABSENT_IMAGE_COLUMNS, dtype="str")
    except ValueError, TypeError:
        raise CommonsightError(
            f"{store.url}/{ABSENT_IMAGES_FILE} is damaged; restore it or delete it"
        ) from None


def update_absent_images(store: Store, new_rows: pd.DataFrame, absent_digests: Collection[str]) -> None:
    """Add `new_rows` to the file, and keep only the rows of `absent_digests`. Needs the store's lock."""
    previous_rows = read_absent_images(store)
    rows = pd.concat([previous_rows, new_rows[ABSENT_IMAGE_COLUMNS]], ignore_index=True)
    rows = rows[rows["digest"].isin(absent_digests)].drop_duplicates(["digest", "locator"])
    if rows.empty:
        if len(previous_rows):
            store.delete(ABSENT_IMAGES_FILE)
    elif not rows.equals(previous_rows):
        store.write(ABSENT_IMAGES_FILE, json.dumps(rows.to_dict("records")).encode(), durable=True)

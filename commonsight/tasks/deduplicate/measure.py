"""Building the table of unique images, with the measures and sketches that flags and duplicates need."""

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.tables import build_table, pack_binary_column
from commonsight.catalog.inputs import CONTENT_COLUMNS, Inputs
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.catalog.tables import open_published_table, write_partition
from commonsight.catalog.unique_images import SOURCE_COLUMNS, UniqueImages
from commonsight.storage.blocks import read_block
from commonsight.storage.manifest import Manifest
from commonsight.storage.records import read_thumbnails
from commonsight.storage.schema import MEASURE_COLUMNS, RELATION_COLUMNS, TABLE_SCHEMAS, decode_variable
from commonsight.storage.store import Store
from commonsight.vision import flags
from commonsight.vision.candidates import compute_sketches
from commonsight.vision.previews import decode_thumbnail

# The last run's values for a content.
_HISTORY_COLUMNS = ["known", "previous_shard", "previous_row", "previous_category", "former"]
FACT_COLUMNS = list(dict.fromkeys([*CONTENT_COLUMNS, *SOURCE_COLUMNS, *MEASURE_COLUMNS, *_HISTORY_COLUMNS]))
_COLUMNS = [*FACT_COLUMNS, *RELATION_COLUMNS]
_MEASURED_DTYPES = TABLE_SCHEMAS["sketches"] | MEASURE_COLUMNS
# Flags are relative to a sample of about this many images of the collection, chosen by digest.
FLAG_REFERENCE_SIZE = 20_000


def measure_images(store: Store, manifest: Manifest, inputs: Inputs) -> UniqueImages:
    """Return each distinct content of `inputs` with its measures, `sketch` and previous relations.

    The column `unmeasured` marks those that had no measures before this run.
    """
    table = inputs.table
    stored = open_published_table(table.partitioner, manifest, "sketches").shuffle("shard")
    locations = table[["digest", "shard", "row", "sharpness"]]
    unmeasured = locations.map(_select_unmeasured, stored[["shard", "row"]])
    new_measures = unmeasured.run_to_table("", _measure_selection, build_table(_MEASURED_DTYPES), store)
    reference_fraction = FLAG_REFERENCE_SIZE / max(table.row_count, 1)
    measured = table[[*_COLUMNS, "position"]].map(
        _build_unique_images, stored, new_measures, reference_fraction, store
    )
    unique_images, metadata = measured.persist_with_metadata()
    shards_by_partition, flag_references, sketch_keys = zip(*metadata, strict=True)
    shards = sorted(shard for partition_shards in shards_by_partition for shard in partition_shards)
    return UniqueImages(unique_images, shards, pd.concat(flag_references), list(sketch_keys))


def measure_thumbnails(thumbnails: list[bytes]) -> Floats:
    """Return the MEASURE_COLUMNS of `thumbnails`, of shape (thumbnail_count, measure_count)."""
    measures = [flags.measure_quality(decode_thumbnail(thumbnail)) for thumbnail in thumbnails]
    return np.array(measures, np.float32)


def compute_flags(images: pd.DataFrame, collection: pd.DataFrame) -> pd.Series[str]:
    """Return the space-separated flags of each of `images`, relative to `collection`.

    Both tables have MEASURE_COLUMNS, `width` and `height`.
    """

    def get_measures(table: pd.DataFrame) -> flags.QualityMeasures:
        side = np.sqrt((table["width"] * table["height"]).to_numpy(float, na_value=np.nan))
        return flags.QualityMeasures(*table[list(MEASURE_COLUMNS)].to_numpy(float).T, side)  # type: ignore[call-arg]

    reference = collection[~collection["blank"]].dropna(subset="sharpness")
    flag_masks = flags.compute_flags(get_measures(images), get_measures(reference))
    # Encode each image's flags as a bit mask, which indexes the text of every possible combination.
    codes = np.column_stack(list(flag_masks.values())) @ (1 << np.arange(len(flag_masks)))
    texts = [
        " ".join(name for bit, name in enumerate(flag_masks) if code >> bit & 1)
        for code in range(1 << len(flag_masks))
    ]
    return pd.Series(pd.array([None, *texts[1:]], "str").take(codes), images.index)


def _select_unmeasured(inputs: pd.DataFrame, sketched: pd.DataFrame) -> list[ShardSelection]:
    images = inputs.dropna(subset="digest").merge(sketched.assign(sketched=1), how="left")
    is_unmeasured = images["sketched"].isna() | images["sharpness"].isna()
    return group_by_shard(images[is_unmeasured].drop_duplicates("digest"))


def _measure_selection(selection: ShardSelection, store: Store) -> pd.DataFrame:
    thumbnails = read_thumbnails(store, selection.shard)
    arrays = read_block(store, selection.shard, ["vector", "signature"]).arrays
    vectors = decode_variable("vector", arrays["vector"][selection.rows])
    sketches = compute_sketches(vectors, arrays["signature"][selection.rows])
    measures = measure_thumbnails([thumbnails[row] for row in selection.rows])
    table = pd.DataFrame(measures, columns=list(MEASURE_COLUMNS))
    sketch_column = pack_binary_column(sketches, np.arange(len(selection) + 1))
    table = table.assign(shard=selection.shard, row=selection.rows, sketch=sketch_column)
    return build_table(_MEASURED_DTYPES, table)


def _build_unique_images(
    inputs: pd.DataFrame,
    stored: pd.DataFrame,
    new_measures: pd.DataFrame,
    reference_fraction: float,
    store: Store,
) -> tuple[pd.DataFrame, tuple[list[str], pd.DataFrame, str]]:
    """Return each content's first input, and this partition's values for the fields of `UniqueImages`."""
    images = inputs.dropna(subset="digest").sort_values("position").drop_duplicates("digest")
    images = images[_COLUMNS].reset_index(drop=True)
    key_columns = ["shard", "row"]
    all_measures = pd.concat([new_measures, stored]).drop_duplicates(key_columns)
    measures = images[key_columns].merge(all_measures, how="left")
    images = images.assign(unmeasured=images["sharpness"].isna(), sketch=measures["sketch"])
    measure_names = list(MEASURE_COLUMNS)
    images[measure_names] = images[measure_names].fillna(measures[measure_names]).astype(MEASURE_COLUMNS)
    # Digests are uniform, so a bound on their first 32 bits selects `reference_fraction` of the images.
    max_prefix = int(min(reference_fraction * 2**32, 2**32 - 1))
    is_reference = images["digest"] <= f"{max_prefix:08x}~"  # "~" sorts after every hexadecimal digit.
    flag_reference = images.loc[is_reference, [*MEASURE_COLUMNS, "width", "height", "blank"]]
    sketches_key = write_partition(store, images[list(TABLE_SCHEMAS["sketches"])])
    return images, (images["shard"].unique().tolist(), flag_reference, sketches_key)

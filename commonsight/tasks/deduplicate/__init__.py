"""The stage "Comparing": find duplicates and families, so that neither can form a category by its size."""

from dataclasses import replace

import pandas as pd

from commonsight.catalog.inputs import Inputs
from commonsight.catalog.unique_images import SOURCE_COLUMNS, UniqueImages
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory
from commonsight.storage.schema import RELATION_COLUMNS
from commonsight.tasks.deduplicate.confirm import confirm_duplicates
from commonsight.tasks.deduplicate.grouping import find_relations
from commonsight.tasks.deduplicate.measure import FACT_COLUMNS, measure_images
from commonsight.tasks.deduplicate.scenes import find_scenes


def find_duplicates(context: RunContext, inventory: Inventory, inputs: Inputs) -> UniqueImages:
    """Return a row for each distinct content, with FACT_COLUMNS, RELATION_COLUMNS, `scene` and `repeat`."""
    partitioner = context.partitioner
    unique_images = measure_images(partitioner.store, inventory.previous, inputs)
    relations = find_relations(partitioner, unique_images).persist()
    sources = unique_images.table[SOURCE_COLUMNS]
    relations = confirm_duplicates(relations, sources, context.settings.runtime.web)
    locations = unique_images.table[["digest", "shard", "row"]]
    with_relations = locations.map(_append_columns, relations, list(RELATION_COLUMNS)).persist()
    with_scenes = find_scenes(partitioner.store, with_relations)
    new_columns = [*RELATION_COLUMNS, "scene", "repeat"]
    table = unique_images.table[FACT_COLUMNS].map(_append_columns, with_scenes, new_columns).persist()
    return replace(unique_images, table=table)


def _append_columns(table: pd.DataFrame, other: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    return pd.concat([table, other[columns]], axis=1)

"""The stage "Compacting": rewrite shards that have lost half their images, to reclaim their space."""

from dataclasses import replace

import pandas as pd

from commonsight.catalog.inputs import Inputs
from commonsight.catalog.shard_selection import ShardSelection, group_by_shard
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory
from commonsight.sources.stored_urls import redact_locator
from commonsight.storage.blocks import compute_block_key, read_block, write_block
from commonsight.storage.schema import (
    PATCH_COUNT_ARRAY,
    VARIABLES,
    count_block_images,
    pack_records,
    unpack_records,
)
from commonsight.storage.store import Store


def compact_shards(context: RunContext, inventory: Inventory, inputs: Inputs) -> Inputs:
    """Return `inputs` with the new shard and row of each image whose shard was rewritten.

    A shard whose metadata contains a URL with credentials is also rewritten.
    """
    has_secrets = inventory.status.has_stored_secrets
    if not (inputs.shrunken_shards or has_secrets):
        return inputs
    candidate_shards = None if has_secrets else inputs.shrunken_shards
    selections = inputs.table[["digest", "shard", "row"]].map(_select_candidate_shards, candidate_shards)
    results = selections.run_jobs("", _rewrite_if_needed, context.store)
    rewritten = {shard: new_key for shard, new_key in results if new_key}
    return relocate_inputs(inputs, rewritten)


def relocate_inputs(inputs: Inputs, rewritten: dict[str, str]) -> Inputs:
    """Return `inputs` with their new shards and rows. `rewritten` maps old shard keys to new ones."""
    if not rewritten:
        return inputs
    relocated = inputs.table.map(_relocate_rows, rewritten).shuffle("shard")
    return replace(inputs, table=relocated)


def _relocate_rows(inputs: pd.DataFrame, rewritten: dict[str, str]) -> pd.DataFrame:
    """Return `inputs` with each shard in `rewritten` replaced by its new key, and its rows renumbered."""
    shards = inputs["shard"].map(rewritten).astype("str")
    rows = inputs["row"].groupby(shards).rank(method="dense").astype("Int64") - 1
    return inputs.assign(shard=shards.fillna(inputs["shard"]), row=inputs["row"].mask(shards.notna(), rows))


def _select_candidate_shards(inputs: pd.DataFrame, shards: list[str] | None) -> list[ShardSelection]:
    """Return the rows of `inputs` in each of `shards`, or in every shard if `shards` is None."""
    is_candidate = inputs["shard"].notna() if shards is None else inputs["shard"].isin(shards)
    return group_by_shard(inputs[is_candidate].drop_duplicates("digest"))


def _rewrite_if_needed(selection: ShardSelection, store: Store) -> tuple[str, str | None]:
    """Return the shard's key and its new key, which is None if the shard was not rewritten."""
    block = read_block(store, selection.shard, [PATCH_COUNT_ARRAY])
    locators = (entry["locator"] for entry in block.metadata["inputs"])
    has_secrets = any(redact_locator(locator) != locator for locator in locators)
    if has_secrets or 2 * len(selection) <= count_block_images(block.arrays):
        return selection.shard, rewrite_shard(selection, store)
    return selection.shard, None


def rewrite_shard(selection: ShardSelection, store: Store) -> str:
    """Write a shard of only the rows of `selection`, with no inputs in its metadata. Return its key."""
    block = read_block(store, selection.shard)
    key = compute_block_key("shards", selection.shard, selection.rows)
    variable_names = [name for name in block.arrays if name in VARIABLES]
    records = unpack_records(block.arrays, variable_names, selection.rows)
    write_block(store, key, pack_records(records), block.metadata | {"inputs": []})
    return key

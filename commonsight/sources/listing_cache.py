"""The parts of the previous listing that the next listing reuses."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from commonsight.execution.partitions import Deferred, Scratch, Table, defer_values
from commonsight.sources.items import MEMBER_PREFIXES, UNREADABLE_PREFIX, get_file_kind
from commonsight.sources.lists import sample_evenly
from commonsight.sources.locators import split_locators
from commonsight.sources.urls import strip_query

# The `(locator, version)` pairs of an archive's members.
type CachedMembers = list[tuple[str, str]]


@dataclass(frozen=True)
class ListingCache:
    """Avoids reading unchanged tars, and keeps the base directory of a list's relative paths stable."""

    # For each list, by source: a sample of the locators of its entries.
    sampled_locators: dict[str, list[str]] = field(default_factory=dict)
    # For each archive, by locator: its members in each partition of the table.
    archive_members: dict[str, list[Deferred[CachedMembers]]] = field(default_factory=dict)

    @classmethod
    def from_table(cls, images: Table) -> Self:
        """Build the cache from a table with the columns `source`, `locator` and `version`."""
        sampled_locators: dict[str, list[str]] = defaultdict(list)
        archive_members: dict[str, list[Deferred[CachedMembers]]] = defaultdict(list)
        for cache in images[["source", "locator", "version"]].collect(_build_partition_cache, images.scratch):
            for source, locators in cache.sampled_locators.items():
                sampled_locators[source] += locators
            for archive_locator, members in cache.archive_members.items():
                archive_members[archive_locator] += members
        samples = {source: sample_evenly(locators) for source, locators in sampled_locators.items()}
        return cls(samples, dict(archive_members))

    def load_members(self, archive_locator: str) -> CachedMembers:
        """Return the cached members of an archive, or an empty list if it was not listed."""
        return [member for batch in self.archive_members.get(archive_locator, ()) for member in batch.load()]


def _build_partition_cache(images: pd.DataFrame, scratch: Scratch | None) -> ListingCache:
    sampled_locators = {
        str(source): images["locator"].iloc[sample_evenly(np.asarray(indices).tolist())].tolist()
        for source, indices in images.groupby("source").indices.items()
        if get_file_kind(strip_query(str(source))) in ("list", "parquet")
    }
    is_member = images["locator"].str.removeprefix(UNREADABLE_PREFIX).str.startswith(MEMBER_PREFIXES)
    member_rows = images[is_member]
    members = list(zip(member_rows["locator"].tolist(), member_rows["version"].tolist(), strict=True))
    indices_by_archive = split_locators(member_rows["locator"]).groupby("container").indices
    member_lists = [[members[index] for index in indices] for indices in indices_by_archive.values()]
    batches = defer_values(scratch, member_lists)
    archive_members = {
        str(archive): [batch] for archive, batch in zip(indices_by_archive, batches, strict=True)
    }
    return ListingCache(sampled_locators, archive_members)

"""Sets of digests that are sent to every worker."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array
from commonsight.base.tables import unpack_binary_column
from commonsight.execution.partitions import Deferred, Table, compute_partition_indices

# The number of partitions of a `PartitionedDigestSet` that a worker caches. Each takes 1.6 MB.
_CACHED_PARTITIONS = 128


@dataclass(frozen=True)
class DigestSet:
    """A set that is held in memory, at 32 bytes a digest."""

    sorted_digests: Array

    @classmethod
    def from_series(cls, digests: pd.Series[str]) -> Self:
        """Return the set of `digests`."""
        return cls(np.sort(unpack_binary_column(digests)[0].view("S32")))

    def __contains__(self, digest: object) -> bool:
        encoded = str(digest).encode()
        index = self.sorted_digests.searchsorted(encoded)
        return bool(index < len(self.sorted_digests) and self.sorted_digests[index] == encoded)

    def __len__(self) -> int:
        return len(self.sorted_digests)


@dataclass(frozen=True)
class PartitionedDigestSet:
    """A set of which a worker loads only the partitions that it queries."""

    partitions: Sequence[Deferred[DigestSet]]

    @classmethod
    def from_tables(cls, table: Table, *others: Table) -> Self:
        """Return the set of the digests in `table` and `others`, which are partitioned by digest."""
        return cls([handle.job for handle in table.map(_build_digest_set, *others).list_jobs()])

    def __contains__(self, digest: object) -> bool:
        partition_count = len(self.partitions)
        index = 0
        if partition_count > 1:
            index = compute_partition_indices(pd.Series([digest], dtype="str"), partition_count)[0]
        return len(self.partitions[index]) > 0 and digest in self._load_partition(index)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # Omits the cache.

    @cached_property
    def _load_partition(self) -> Any:
        return lru_cache(_CACHED_PARTITIONS)(lambda index: self.partitions[index].load())


def _build_digest_set(*tables: pd.DataFrame) -> list[DigestSet]:
    return [DigestSet.from_series(pd.concat([table["digest"] for table in tables]))]

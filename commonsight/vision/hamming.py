"""Exact nearest-neighbour search by Hamming distance."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from commonsight.base.arrays import Array, Ints
from commonsight.base.jit import compile_kernel

_BLOCK_SIZE = 1_024  # candidates whose distances are summed together; a block fits in the L1 cache


def _define_popcount(_: Any, word: Any) -> Any:
    """Return the signature and code generator of a numba intrinsic that counts the set bits of `word`."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


_popcount: Any = intrinsic(_define_popcount)


@compile_kernel()
def find_nearest_in_ranges(
    queries: Array, candidates: Array, starts: Ints, stops: Ints, count: int
) -> tuple[Ints, Ints]:
    """Return the indices and distances, (query_count, count), of each query's `count` nearest candidates.

    `queries` has shape (query_count, word_count) and `candidates` (word_count, candidate_count), both uint64.
    Query i searches the candidates from `starts[i]` up to `stops[i]`. Ties go to the lower index, and a
    missing neighbour has index -1.
    """
    neighbours = np.full((len(queries), count), -1, np.int64)
    distances = np.full((len(queries), count), 1 << 30, np.int64)
    block_distances = np.zeros(_BLOCK_SIZE, np.int64)
    for query in range(len(queries)):
        for start in range(starts[query], stops[query], _BLOCK_SIZE):
            block_size = min(_BLOCK_SIZE, stops[query] - start)
            block_distances[:] = 0
            for word in range(len(candidates)):
                query_word = queries[query, word]
                candidate_words = candidates[word, start : start + block_size]
                for offset in range(block_size):
                    block_distances[offset] += _popcount(query_word ^ candidate_words[offset])
            max_distance = distances[query, count - 1]
            for offset in range(block_size):
                if block_distances[offset] < max_distance:
                    rank = count - 1
                    while rank and block_distances[offset] < distances[query, rank - 1]:
                        neighbours[query, rank] = neighbours[query, rank - 1]
                        distances[query, rank] = distances[query, rank - 1]
                        rank -= 1
                    neighbours[query, rank] = start + offset
                    distances[query, rank] = block_distances[offset]
                    max_distance = distances[query, count - 1]
    return neighbours, distances

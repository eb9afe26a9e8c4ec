"""The binary tree of categories, and its cuts.

The leaves are ordered so that every node is a contiguous range of leaves. The whole tree is therefore one
number for each pair of adjacent leaves: the granularity above which the two are in different groups.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from commonsight.base.arrays import Floats, Ints


class Node(NamedTuple):
    """The leaves `start:stop` of a tree."""

    parent: int  # the parent's index in `CategoryTree.list_nodes`, or -1 for the root
    start: int
    stop: int
    granularity: float  # above which the node is split. It is infinite for a leaf


@dataclass(frozen=True)
class CategoryTree:
    """A hierarchy of leaves, whose default cut is at granularity 1."""

    splits: Floats  # (leaf_count - 1,): the granularity above which leaves i and i + 1 are separated

    def cut(self, granularity: float) -> Ints:
        """Return each leaf's group at `granularity`."""
        return np.append(0, np.cumsum(self.splits < granularity))

    def cut_into(self, group_count: int) -> Ints:
        """Return each leaf's group in the cut with `group_count` groups, or at most one group per leaf."""
        split_ranks = np.argsort(np.argsort(self.splits, kind="stable"), kind="stable")
        return np.append(0, np.cumsum(split_ranks < group_count - 1))

    def with_default_cut(self, group_count: int) -> Self:
        """Return the tree rescaled so that granularity 1 gives min(`group_count`, leaf_count) groups."""
        if not len(self.splits):
            return self
        bounds = np.concatenate([[self.splits.min() / 2], np.sort(self.splits), [self.splits.max() * 2]])
        group_count = min(group_count, len(bounds) - 1)
        return type(self)(self.splits / np.sqrt(bounds[group_count - 1] * bounds[group_count]))

    def concatenate(self, other: Self) -> Self:
        """Return a tree with this tree and `other` under a new root. The leaves of `other` come last."""
        min_split = min(self.splits.min(initial=1), other.splits.min(initial=1))
        return type(self)(np.concatenate([self.splits, [min_split / 2], other.splits]))

    def select_leaves(self, leaves: Ints) -> Self:
        """Return the tree restricted to `leaves`, which must be in ascending order."""
        # Two leaves are separated at the lowest split between them.
        return type(self)(np.minimum.reduceat(self.splits[: leaves[-1]], leaves[:-1]))

    def list_nodes(self) -> list[Node]:
        """Return all nodes in breadth-first order: the root, then pairs of siblings."""
        nodes = []
        queue = [(-1, 0, len(self.splits) + 1)]  # grows during the iteration
        for index, (parent, start, stop) in enumerate(queue):
            if stop - start == 1:
                nodes.append(Node(parent, start, stop, np.inf))
                continue
            middle = start + 1 + int(self.splits[start : stop - 1].argmin())
            nodes.append(Node(parent, start, stop, float(self.splits[middle - 1])))
            queue += [(index, start, middle), (index, middle, stop)]
        return nodes

    def assign_subcategories(self, leaves: Ints, leaf_sizes: Ints, max_count: int, min_size: int) -> Ints:
        """Return a subcategory for each of a category's `leaves` (ascending), with 0 for the largest.

        `leaf_sizes` is each leaf's image count. Splits are applied from the coarsest until there are
        `max_count` subcategories. A branch with fewer than `min_size` images stays with its sibling.
        """
        nodes = self.select_leaves(leaves).list_nodes()
        cumulative_sizes = np.append(0, np.cumsum(leaf_sizes))

        def count_images(node: Node) -> int:
            return int(cumulative_sizes[node.stop] - cumulative_sizes[node.start])

        sibling_pairs = zip(nodes[1::2], nodes[2::2], strict=True)
        subcategories = np.zeros(len(leaves), int)
        for siblings in sorted(sibling_pairs, key=lambda pair: nodes[pair[0].parent].granularity):
            smaller = min(siblings, key=count_images)
            subcategory_count = subcategories.max() + 1
            if count_images(smaller) >= min_size and subcategory_count < max_count:
                subcategories[smaller.start : smaller.stop] = subcategory_count
        size_ranks = np.argsort(np.argsort(-np.bincount(subcategories, leaf_sizes), kind="stable"))
        return size_ranks[subcategories]

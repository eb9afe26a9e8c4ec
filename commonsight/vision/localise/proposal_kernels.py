"""The numba kernels of `proposals`."""

import numpy as np

from commonsight.base.arrays import Bools, Floats
from commonsight.base.jit import compile_kernel


@compile_kernel()
def compute_top_node_masks(merges: Floats, node_count: int) -> Bools:
    """Return the leaves, (node_count, leaf_count), under the last nodes of the SciPy linkage `merges`."""
    leaf_count = len(merges) + 1
    node_masks = np.zeros((2 * leaf_count - 1, leaf_count), np.bool_)
    for leaf in range(leaf_count):
        node_masks[leaf, leaf] = True
    for step in range(len(merges)):
        left = node_masks[int(merges[step, 0])]
        right = node_masks[int(merges[step, 1])]
        parent = node_masks[leaf_count + step]
        for leaf in range(leaf_count):
            parent[leaf] = left[leaf] | right[leaf]
    return node_masks[-node_count:]


@compile_kernel()
def find_largest_components(regions: Bools, column_count: int) -> tuple[Bools, Floats]:
    """Return the largest 4-connected component of each of `regions`, and its box in cells.

    `regions` has shape (region_count, patch_count), over a row-major grid of `column_count` columns. Repeated
    components and single patches are omitted. The results have shapes (count, patch_count) and (count, 4).
    """
    patch_count = regions.shape[1]
    masks = np.zeros(regions.shape, np.bool_)
    boxes = np.zeros((len(regions), 4))
    queue = np.empty(patch_count, np.int64)  # Breadth-first search leaves each component as a slice of this.
    count = 0
    for region in regions:
        unvisited = region.copy()
        head = tail = largest_start = largest_size = 0
        for seed in range(patch_count):
            if not unvisited[seed]:
                continue
            component_start = tail
            queue[tail] = seed
            unvisited[seed] = False
            tail += 1
            while head < tail:
                index = queue[head]
                head += 1
                left = index - (index % column_count > 0)
                right = index + (index % column_count < column_count - 1)
                for neighbour in (index - column_count, index + column_count, left, right):
                    if 0 <= neighbour < patch_count and unvisited[neighbour]:
                        queue[tail] = neighbour
                        unvisited[neighbour] = False
                        tail += 1
            if tail - component_start > largest_size:
                largest_start, largest_size = component_start, tail - component_start
        if largest_size < 2:
            continue
        mask, box = masks[count], boxes[count]
        mask[:] = False
        box[:2], box[2:] = patch_count, 0
        for index in queue[largest_start : largest_start + largest_size]:
            mask[index] = True
            row, column = index // column_count, index % column_count
            box[0], box[1] = min(box[0], column), min(box[1], row)
            box[2], box[3] = max(box[2], column + 1), max(box[3], row + 1)
        is_duplicate = False
        for previous in range(count):
            patch = 0
            while patch < patch_count and masks[previous, patch] == mask[patch]:
                patch += 1
            is_duplicate |= patch == patch_count
        if not is_duplicate:
            count += 1
    return masks[:count], boxes[:count]

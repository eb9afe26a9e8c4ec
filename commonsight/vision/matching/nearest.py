"""Find the most similar patch in each of an image's exemplars, for every patch of the image."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
lazy import torch

from commonsight.base.arrays import Floats, Ints

# The index of the nearest patch and its similarity, each of shape (exemplar_count, patch_count).
type NearestPatches = tuple[Ints, Floats]
GPU_BATCH_SIZE = 64  # images. Larger batches need fewer kernel launches, and more GPU memory


def find_nearest_patches(
    images: Sequence[Floats], exemplar_ids: Sequence[list[int]], bank: Mapping[int, Floats], device: str
) -> Iterator[NearestPatches]:
    """Yield the nearest patches of each of `images`, given as descriptors (patch_count, dimensions).

    `exemplar_ids[i]` lists the exemplars of image i, as keys of `bank`, which holds their descriptors.
    """
    if device == "cpu":
        return search_with_numpy(images, exemplar_ids, bank)
    return search_with_torch(images, exemplar_ids, bank, device)


def search_with_numpy(
    images: Sequence[Floats], exemplar_ids: Sequence[list[int]], bank: Mapping[int, Floats]
) -> Iterator[NearestPatches]:
    """Implement `find_nearest_patches` in NumPy, one pair of images at a time."""
    for descriptors, ids in zip(images, exemplar_ids, strict=True):
        nearest_patches = np.empty((len(ids), len(descriptors)), np.int64)
        max_similarity = np.empty(nearest_patches.shape, np.float32)
        patch_indices = np.arange(len(descriptors))
        for row, exemplar_id in enumerate(ids):
            similarity = descriptors @ bank[exemplar_id].T
            nearest_patches[row] = similarity.argmax(axis=1)
            max_similarity[row] = similarity[patch_indices, nearest_patches[row]]
        yield nearest_patches, max_similarity


def search_with_torch(
    images: Sequence[Floats], exemplar_ids: Sequence[list[int]], bank: Mapping[int, Floats], device: str
) -> Iterator[NearestPatches]:
    """Implement `find_nearest_patches` in torch on `device`, in batches of GPU_BATCH_SIZE images."""
    row_by_id = {exemplar_id: row for row, exemplar_id in enumerate(bank)}
    exemplars = torch.from_numpy(_stack_padded(list(bank.values()))).to(device)
    for start in range(0, len(images), GPU_BATCH_SIZE):
        batch_images = images[start : start + GPU_BATCH_SIZE]
        batch_ids = exemplar_ids[start : start + GPU_BATCH_SIZE]
        rows = [np.array([row_by_id[exemplar_id] for exemplar_id in ids]) for ids in batch_ids]
        device_rows = torch.from_numpy(_stack_padded(rows)).to(device)
        queries = torch.from_numpy(_stack_padded(batch_images)).to(device)
        similarity = queries[:, None] @ exemplars[device_rows].transpose(2, 3)
        max_similarity, nearest_patches = (tensor.cpu().numpy() for tensor in similarity.max(dim=3))
        for image_index, (descriptors, ids) in enumerate(zip(batch_images, batch_ids, strict=True)):
            unpadded = np.s_[image_index, : len(ids), : len(descriptors)]
            # Padding repeats an exemplar's patches cyclically, so the remainder is the index of a real patch.
            patch_counts = np.array([[len(bank[exemplar_id])] for exemplar_id in ids])
            yield nearest_patches[unpadded] % patch_counts, max_similarity[unpadded]


def _stack_padded(arrays: Sequence[Floats]) -> Floats:
    """Stack `arrays`, repeating the rows of each cyclically up to the length of the longest."""
    max_length = max(map(len, arrays))
    return np.stack([np.resize(array, (max_length, *array.shape[1:])) for array in arrays])

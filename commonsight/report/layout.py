"""A two-dimensional embedding of vectors that preserves neighbourhoods, for the overview's map."""

import numpy as np

from commonsight.base.arrays import Array, Floats, normalize_vectors

NEIGHBOUR_COUNT = 6
# Random points that repel each point in a step. More of them spread the clusters further apart.
NEGATIVE_SAMPLE_COUNT = 4
STEP_COUNT = 120


def compute_layout(vectors: Floats) -> Floats:
    """Return positions in [0, 1], of shape (vector_count, 2). All pairs are compared, so pass a sample.

    The points start on the two principal axes, and move under UMAP's attractive and repulsive forces.
    Internally a position is a complex number.
    """
    point_count = len(vectors)
    if point_count < 3:
        return np.linspace((0.4, 0.5), (0.6, 0.5), point_count)
    generator = np.random.default_rng(0)
    centred = normalize_vectors(vectors) - normalize_vectors(vectors).mean(axis=0)
    axes: Array = generator.standard_normal((centred.shape[1], 2), np.float32)
    for _ in range(8):  # power iteration
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    projections = centred @ axes + generator.normal(0, 1e-3, (point_count, 2))
    positions = ((projections / projections.std(axis=0)) @ [3, 3j]).astype(np.complex64)

    distances = -(normalize_vectors(vectors) @ normalize_vectors(vectors).T)
    np.fill_diagonal(distances, np.inf)
    neighbour_count = min(NEIGHBOUR_COUNT, point_count - 1)
    neighbours = np.argpartition(distances, neighbour_count - 1, axis=1)[:, :neighbour_count].T.copy()
    # Mutual neighbours attract more strongly, so that an outlier is not drawn into the nearest cluster.
    is_mutual = (neighbours[:, neighbours] == np.arange(point_count)).any(axis=0)
    weights = np.where(is_mutual, 1, 0.3).astype(np.float32)
    for learning_rate in np.linspace(1, 0, STEP_COUNT, endpoint=False, dtype=np.float32):
        neighbour_offsets = positions[neighbours] - positions
        negative_samples = generator.integers(point_count, size=(NEGATIVE_SAMPLE_COUNT, point_count))
        negative_offsets = positions - positions[negative_samples]
        squared_distances = np.abs(negative_offsets) ** 2
        neighbour_forces = weights * neighbour_offsets / np.sqrt(1 + np.abs(neighbour_offsets) ** 2)
        attraction = neighbour_forces.sum(axis=0) / 3
        repulsion = (negative_offsets / (0.1 + squared_distances) / (1 + squared_distances / 16)).sum(axis=0)
        positions += learning_rate * (attraction + repulsion - positions / 100)
    coordinates = np.stack([positions.real, positions.imag], axis=1)
    scaled: Floats = (coordinates - coordinates.min(axis=0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-9)
    return scaled

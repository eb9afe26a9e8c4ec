"""The numba kernels of spectral matching. `spectral` defines the symbols."""

import numpy as np

from commonsight.base.arrays import Array, Bools, Floats, Ints
from commonsight.base.jit import compile_kernel


@compile_kernel()
def select_candidates(similarity: Floats, neighbour_count: int, max_count: int) -> tuple[Ints, Ints, Floats]:
    """Return the rows p, the columns p′ and the values A(a) of the best entries of `similarity`, (n, m).

    Each row proposes its `neighbour_count` largest positive entries. At most `max_count` of those are
    returned, in descending order.
    """
    row_count, column_count = similarity.shape
    top_values = np.zeros((row_count, neighbour_count), np.float32)
    top_columns = np.zeros((row_count, neighbour_count), np.int64)
    for row in range(row_count):
        threshold = np.float32(0)
        for column in range(column_count):
            value = similarity[row, column]
            if value > threshold:
                rank = neighbour_count - 1
                while rank and top_values[row, rank - 1] < value:
                    top_values[row, rank] = top_values[row, rank - 1]
                    top_columns[row, rank] = top_columns[row, rank - 1]
                    rank -= 1
                top_values[row, rank], top_columns[row, rank] = value, column
                threshold = top_values[row, neighbour_count - 1]
    flat_values = top_values.ravel()
    order = np.argsort(-flat_values, kind="mergesort")[: min(max_count, np.count_nonzero(flat_values))]
    return order // neighbour_count, top_columns.ravel()[order], flat_values[order]


@compile_kernel(fastmath=True, error_model="numpy")
def compute_affinity_matrix(
    image_points: Floats, exemplar_points: Floats, transforms: Array, appearance: Floats, rigidity: float
) -> Floats:
    """Return M(a,b) = G(a,b) A(a) A(b), with shape (candidate_count, candidate_count).

    `image_points` and `exemplar_points`, (candidate_count, 2), are the positions of each candidate's two
    patches, and `appearance` is A. G is eq. 1, with the distances within each image, √(‖pq‖‖p′q′‖), as its
    denominator. `transforms` holds the complex factor that scales and rotates a candidate's patch onto its
    match. pq is multiplied by the mean of the two candidates' factors, and their difference adds to the
    distortion. Candidates that share a patch have zero affinity.
    """
    candidate_count = len(appearance)
    # Contiguous float32 operands let the inner loop vectorise.
    x, y = image_points[:, 0].copy(), image_points[:, 1].copy()
    u, v = exemplar_points[:, 0].copy(), exemplar_points[:, 1].copy()
    half_real, half_imag = transforms.real * np.float32(0.5), transforms.imag * np.float32(0.5)
    cd = np.float32(rigidity)
    zero, one = np.float32(0), np.float32(1)
    epsilon = np.float32(1e-12)
    affinity = np.empty((candidate_count, candidate_count), np.float32)
    for a in range(candidate_count):
        for b in range(candidate_count):
            dx, dy = x[a] - x[b], y[a] - y[b]
            du, dv = u[a] - u[b], v[a] - v[b]
            cosine, sine = half_real[a] + half_real[b], half_imag[a] + half_imag[b]
            real_difference, imag_difference = half_real[a] - half_real[b], half_imag[a] - half_imag[b]
            dx, dy = cosine * dx - sine * dy, sine * dx + cosine * dy
            length_product = np.sqrt((dx * dx + dy * dy) * (du * du + dv * dv)) + epsilon
            squared_scale = cosine * cosine + sine * sine + epsilon
            squared_error = (dx - du) * (dx - du) + (dy - dv) * (dy - dv) + epsilon
            numerator = (
                squared_error * squared_scale
                + (real_difference * real_difference + imag_difference * imag_difference) * length_product
            )
            distortion = np.sqrt(numerator / (length_product * squared_scale))
            affinity[a, b] = max(zero, one - cd * distortion) * appearance[a] * appearance[b]
        affinity[a, a] = zero
    return affinity


@compile_kernel(fastmath=True)
def compute_dominant_eigenpair(affinity: Floats, iteration_count: int) -> tuple[Floats, float]:
    """Return the dominant eigenvector and eigenvalue of a symmetric, non-negative matrix (power method)."""
    size = len(affinity)
    vector = np.full(size, 1 / np.sqrt(max(size, 1)), np.float32)
    product = np.empty(size, np.float32)
    eigenvalue = 0.0
    for _ in range(iteration_count):
        squared_norm = 0.0
        for a in range(size):
            total = np.float32(0)
            for b in range(size):
                total += affinity[a, b] * vector[b]
            product[a] = total
            squared_norm += float(total * total)
        eigenvalue = np.sqrt(squared_norm)
        for a in range(size):
            vector[a] = product[a] / max(eigenvalue, 1e-20)
    return vector, eigenvalue


@compile_kernel()
def select_one_to_one(
    patches: Ints, matched_patches: Ints, confidence: Floats, affinity: Floats, order: Ints
) -> Bools:
    """Accept candidates greedily in `order`, and return the mask of those accepted, (candidate_count,).

    A candidate is rejected if its `confidence` is zero, if either of its patches is already matched, or if it
    has zero `affinity` with more than half of the accepted candidates.
    """
    is_accepted = np.zeros(len(patches), np.bool_)
    accepted = np.empty(len(patches), np.int64)
    accepted_count = 0
    for a in order:
        consistent_count = 0
        is_eligible = confidence[a] > 0
        for b in accepted[:accepted_count]:
            is_eligible &= (patches[a] != patches[b]) & (matched_patches[a] != matched_patches[b])
            consistent_count += affinity[a, b] > 0
        if is_eligible and 2 * consistent_count >= accepted_count:
            is_accepted[a] = True
            accepted[accepted_count] = a
            accepted_count += 1
    return is_accepted

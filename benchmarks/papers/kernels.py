"""Time the two kernels against the usual libraries, on one thread: python -m benchmarks.papers.kernels"""

import timeit
import warnings
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import NMF
from threadpoolctl import threadpool_limits

from commonsight.base.arrays import compute_offsets
from commonsight.topics import em
from commonsight.vision.matching.spectral import SpectralParameters, resolve_candidates

RIGIDITY = 1.5
STEPS = 20  # of EM, and of NMF


def measure_milliseconds(function: Callable[[], object], repeats: int = 7) -> float:
    function()
    return 1_000 * min(timeit.repeat(function, number=1, repeat=repeats))


def time_spectral_matching(count: int, rng: np.random.Generator) -> str:
    """Time the dominant eigenvector of `count` candidates. The kernel also resolves one-to-one matches."""
    source_points, target_points = rng.random((2, count, 2), np.float32)
    target_points[::5] = source_points[::5] + rng.normal(0.1, 0.005, source_points[::5].shape)
    appearance, patches = rng.uniform(0.5, 1, count).astype(np.float32), np.arange(count)

    def run_scipy() -> np.ndarray:
        distortion = pdist(source_points - target_points) / np.sqrt(
            pdist(source_points) * pdist(target_points)
        )
        affinity = squareform(np.maximum(1 - RIGIDITY * distortion, 0)) * np.outer(appearance, appearance)
        return np.abs(eigsh(affinity, k=1, which="LA")[1][:, 0])

    def run_kernel() -> np.ndarray:
        return resolve_candidates(
            patches, patches, appearance, source_points, target_points, SpectralParameters(1, count, RIGIDITY)
        ).confidence

    scipy_ms, kernel_ms = measure_milliseconds(run_scipy), measure_milliseconds(run_kernel, 30)
    return (
        f"spectral matching, {count:,} candidates: SciPy {scipy_ms:.2f} ms, ours {kernel_ms:.2f} ms, "
        f"{scipy_ms / kernel_ms:.1f} times as fast "
        f"(cosine of the eigenvectors {run_scipy() @ run_kernel():.4f})"
    )


def time_em_iteration(
    images: int, topics: int, rng: np.random.Generator, patches: int = 500, size: int = 500
) -> str:
    """Time one EM step against scikit-learn's NMF under KL divergence, which is pLSA, sparse and dense."""
    word_probabilities = rng.dirichlet(np.ones(topics), images) @ rng.dirichlet(np.ones(size), topics)
    matrix = rng.multinomial(patches, word_probabilities)
    counts = em.Counts(
        compute_offsets([patches] * images),
        np.repeat(np.tile(np.arange(size, dtype=np.uint16), images), matrix.ravel())[:, None],
        np.tile(np.arange(topics, dtype=np.int32), (images, 1)),
        np.zeros((images, topics), np.float32),
    )
    start = em.Tables((rng.dirichlet(np.ones(size), topics).T,), (np.arange(topics),), (1.0,))

    def run_kernel() -> None:
        mixture, sensors = counts.create_uniform_topic_weights(), start
        for _ in range(STEPS):
            expected, mixture = em.compute_e_step(counts, mixture, sensors)
            sensors = em.compute_m_step(expected, sensors)

    nmf = NMF(topics, init="random", solver="mu", beta_loss="kullback-leibler", max_iter=STEPS, tol=0)
    with warnings.catch_warnings(action="ignore"):  # It is stopped before it converges.
        dense_ms, sparse_ms = (
            measure_milliseconds(lambda data=data: nmf.fit(data), 3) / STEPS
            for data in (matrix.astype(float), sparse.csr_array(matrix.astype(float)))
        )
    kernel_ms = measure_milliseconds(run_kernel, 3) / STEPS
    return (
        f"EM iteration, {images:,} images, {topics} topics: scikit-learn {sparse_ms:.2f} ms sparse "
        f"and {dense_ms:.2f} ms dense, ours {kernel_ms:.2f} ms, "
        f"{sparse_ms / kernel_ms:.1f} and {dense_ms / kernel_ms:.1f} times as fast"
    )


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    with threadpool_limits(1):
        for candidates in (400, 1_200, 2_000):
            print(time_spectral_matching(candidates, generator))
        for topic_count in (2, 8):
            print(time_em_iteration(1_000, topic_count, generator))

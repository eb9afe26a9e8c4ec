"""The stage "Naming": suggest a name for each category, from a few of its images."""

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.catalog.lookup import read_vectors
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.views import rewrite_results_with_names
from commonsight.clustering.naming import choose_words
from commonsight.execution.executor import Executor
from commonsight.settings import Settings
from commonsight.storage.names import SUGGESTIONS_FILE, read_names, read_user_names, write_names
from commonsight.storage.store import Store
from commonsight.storage.weights import create_siglip
from commonsight.tasks.embed import encode_stored_images
from commonsight.vision.encoders.siglip.encoder import load_vocabulary

IMAGES_PER_CATEGORY = 6
# The images are spread over this top fraction of a category's ranks, so that they show its variety.
RANK_FRACTION = 0.7
JOB_SIZE = 12


def suggest_names(
    executor: Executor,
    snapshot: Snapshot,
    settings: Settings,
    words: list[str] | None = None,
    overwrite: bool = True,
) -> None:
    """Name each category that the user has not named, from `words` or else the shipped vocabulary.

    Without `overwrite`, a category that has a suggestion keeps it.
    """
    store = snapshot.store
    named = read_user_names(store, snapshot.effective_manifest)
    if not overwrite:
        named = named | read_names(store, SUGGESTIONS_FILE)
    sizes = snapshot.categories.set_index("category")["images"].drop(list(named), errors="ignore")
    if sizes.empty:
        return

    def is_sampled(images: pd.DataFrame) -> pd.Series[bool]:
        rank_limit = RANK_FRACTION * images["category"].map(sizes)
        step = (rank_limit // IMAGES_PER_CATEGORY).clip(lower=1).astype("Int64")
        return ((images["rank"] - 1) % step == 0) & (images["rank"] <= step * IMAGES_PER_CATEGORY)

    images = snapshot.select_images(is_sampled)
    images = images.sort_values("shard").reset_index(drop=True)
    if snapshot.manifest.embeddings:
        vectors = read_vectors(snapshot, images, second=True)
    else:
        # Download once here, where the user can see it, for all local workers.
        create_siglip(settings.runtime).load_checkpoint()
        jobs = [images[start : start + JOB_SIZE] for start in range(0, len(images), JOB_SIZE)]
        results = executor.map_jobs("Naming", _encode_images, jobs, store, settings)
        job_vectors = {job.index[0]: encoded for job, encoded in results}
        vectors = np.concatenate([job_vectors[start] for start in sorted(job_vectors)])

    if words:
        candidates = words
        text_vectors = create_siglip(settings.runtime).encode_text(words)
    else:
        candidates, text_vectors = load_vocabulary()
    rows_by_category = images.groupby("category").indices
    category_vectors = [vectors[rows] for rows in rows_by_category.values()]
    word_indices = choose_words(category_vectors, text_vectors, by_frequency=not words)
    suggestions = {
        int(str(category)): candidates[word_index]
        for category, word_index in zip(rows_by_category, word_indices, strict=True)
    }
    write_names(store, SUGGESTIONS_FILE, suggestions)
    rewrite_results_with_names(store)


def _encode_images(images: pd.DataFrame, store: Store, settings: Settings) -> Floats:
    return np.stack(list(encode_stored_images(images, store, settings)))

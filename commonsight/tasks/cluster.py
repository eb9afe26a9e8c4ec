"""The stage "Clustering": the sample's initial clusters, from a neighbour graph that the workers build."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from commonsight.clustering.categories import find_new_groups
from commonsight.clustering.graph import Graph, Neighbours, find_neighbours, renumber_labels, split_row_blocks
from commonsight.pipelines.base import Clusters, Pipeline, Vectors
from commonsight.planning.context import RunContext
from commonsight.storage.models import write_bank
from commonsight.tasks.match import match_sample
from commonsight.tasks.sample import TrainingSample


@dataclass(frozen=True)
class Neighbourhood:
    """The inputs of a neighbour graph. At about 1 KB an image, it is small enough to send with a task."""

    vectors: Vectors
    neighbours: Sequence[list[Neighbours]]  # for each block of images

    def build_graph(self) -> Graph:
        """Return the neighbour graph."""
        return Graph(self.vectors.normalize(), self.neighbours)


def find_neighbourhood(context: RunContext, vectors: Vectors) -> Neighbourhood:
    """Return the nearest neighbours of each of `vectors`, with one job for each block of rows."""
    row_blocks = split_row_blocks(len(vectors.values))
    neighbour_count = context.pipeline.categoriser.tree.neighbour_count
    neighbours = dict(context.executor.map_jobs("", _find_neighbours, row_blocks, vectors, neighbour_count))
    return Neighbourhood(vectors, [neighbours[rows] for rows in row_blocks])


def cluster_sample(
    context: RunContext, sample: TrainingSample
) -> tuple[TrainingSample, Neighbourhood] | None:
    """Return `sample` with its initial clusters, and its neighbourhood.

    If the sample extends a model, only the images of groups that the model lacks are kept. If there are no
    such groups, the result is None.
    """
    executor = context.executor
    pipeline = context.pipeline
    initial_bank_key = executor.call(_write_initial_bank, pipeline, sample)
    if initial_bank_key:
        sample = match_sample(context, sample, initial_bank_key)
    neighbourhood = find_neighbourhood(context, executor.call(pipeline.compute_vectors, sample))
    clusters = executor.call(_find_initial_clusters, pipeline, sample, neighbourhood)
    images = sample.images.assign(**clusters._asdict())
    sample = replace(sample, images=images)
    if not sample.base:
        return sample, neighbourhood

    previous_categories = images["published_category"].to_numpy()
    is_new_image = images["is_new"].to_numpy()
    is_new_group = executor.call(find_new_groups, clusters.groups, previous_categories, is_new_image)
    is_selected = is_new_group[clusters.groups]
    if not is_selected.any():
        return None
    sample = sample.select_images(is_selected)
    groups = renumber_labels(clusters.groups[is_selected])
    sample = replace(sample, images=sample.images.assign(groups=groups))
    return sample, find_neighbourhood(context, Vectors(neighbourhood.vectors.values[is_selected]))


def _write_initial_bank(pipeline: Pipeline, sample: TrainingSample) -> str | None:
    """Write the exemplar bank that the pipeline needs before clustering, if any, and return its key."""
    bank = pipeline.build_initial_bank(sample)
    if bank is None:
        return None
    key = sample.get_key("first bank")
    write_bank(sample.store, key, bank)
    return key


def _find_neighbours(rows: range, vectors: Vectors, neighbour_count: int) -> list[Neighbours]:
    return find_neighbours(rows, vectors.normalize(), neighbour_count)


def _find_initial_clusters(
    pipeline: Pipeline, sample: TrainingSample, neighbourhood: Neighbourhood
) -> Clusters:
    return pipeline.find_initial_clusters(sample, neighbourhood.build_graph())

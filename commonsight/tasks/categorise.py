"""The stages "Categorising" and "Cutting the tree": build the category tree, or cut the stored one again."""

from dataclasses import replace

import numpy as np
import pandas as pd

from commonsight.base.arrays import Array, Floats
from commonsight.base.tables import is_in
from commonsight.catalog.unique_images import UniqueImages
from commonsight.catalog.vector_space import VectorSpace
from commonsight.clustering.category_model import CategoryModel
from commonsight.clustering.constrained_cut import Constraints, apply_constraints
from commonsight.clustering.graph import renumber_labels
from commonsight.clustering.numbering import assign_category_numbers, build_histories
from commonsight.pipelines.base import Pipeline, Vectors
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory, LearningResult, ModelState
from commonsight.storage.blocks import compute_block_key
from commonsight.storage.models import read_categories, read_topics, write_categories
from commonsight.storage.store import Store
from commonsight.tasks.cluster import Neighbourhood, find_neighbourhood
from commonsight.tasks.constrain import add_labelled_references, encode_class_names
from commonsight.tasks.sample import TrainingSample, check_image_count


def categorise_sample(
    context: RunContext, sample: TrainingSample, neighbourhood: Neighbourhood, model: ModelState
) -> ModelState | None:
    """Return `model` with the categories of `sample`, or None if it extends a model and is all junk."""
    return context.executor.call(_build_categories, context.pipeline, sample, neighbourhood, model)


def recut_tree(
    context: RunContext,
    inventory: Inventory,
    unique_images: UniqueImages,
    learning: LearningResult,
    constraints: Constraints,
) -> LearningResult:
    """Return `learning` with a new cut of its tree, over the remaining references and the labelled images."""
    store = context.store
    pipeline = context.pipeline
    model = learning.model
    assert model.tree
    stored_categories = read_categories(store, model.tree)
    reference_digests = pd.Series(stored_categories.references.digests, dtype="str")
    digests = pd.concat([reference_digests, pd.Series(list(constraints.labels), dtype="str")])
    columns = ["digest", "shard", "row", "scene", "previous_category", "former"]
    images = unique_images.select_rows(digests, columns)
    remaining_digests = set(reference_digests[is_in(reference_digests, images["digest"])])
    categories = stored_categories.select_references(remaining_digests) or stored_categories
    categories = add_labelled_references(store, learning, categories, constraints, images)
    check_image_count(pipeline, len(categories.groups))

    neighbourhood = find_neighbourhood(context, Vectors(categories.references.vectors))
    reference_images = images.set_index("digest").reindex(categories.references.digests)
    histories = build_histories(reference_images).to_numpy()
    constraint_identity = context.settings.model.classes, model.examples, model.constraints_hash
    tree_key = compute_block_key(
        "models", "cut", model.tree, repr(pipeline), constraint_identity, inventory.previous.run
    )
    model = context.executor.call(
        _cut_categories,
        store,
        pipeline,
        categories,
        neighbourhood,
        histories,
        replace(model, tree=tree_key),
        constraints,
        encode_class_names(context.settings),
    )
    return replace(learning, model=model, is_recut=True)


def _build_categories(
    pipeline: Pipeline, sample: TrainingSample, neighbourhood: Neighbourhood, model: ModelState
) -> ModelState | None:
    store = sample.store
    histories = sample.images["history"].to_numpy()
    base_categories = None
    first_topic = 0
    if sample.base and sample.base.tree:
        base_categories = read_categories(store, sample.base.tree)
        histories = np.full(len(histories), "")  # An added category never takes an existing number.
        first_topic = len(read_topics(store, sample.base.topics, pipeline).centres)
    categories = pipeline.categorise(sample, neighbourhood.build_graph(), base_categories, first_topic)
    if categories is None:
        return replace(model, tree=None)
    if base_categories and (categories.member_groups < 0).all():
        return None
    categories = _number_categories(categories, histories, model)
    if base_categories:
        categories = base_categories.concatenate(categories)
    return _store_categories(store, categories, replace(model, tree=sample.get_key("categories")))


def _cut_categories(
    store: Store,
    pipeline: Pipeline,
    categories: CategoryModel,
    neighbourhood: Neighbourhood,
    histories: Array,
    model: ModelState,
    constraints: Constraints,
    class_vectors: Floats,
) -> ModelState:
    graph = neighbourhood.build_graph()
    categories = _number_categories(pipeline.recut(categories, graph), histories, model)
    if constraints:
        cosines = class_vectors
        if len(class_vectors):
            space = VectorSpace(mean=model.embedding_mean)
            cosines = space.estimate_text_cosines(graph.vectors, class_vectors)
        categories = apply_constraints(categories, graph, constraints, cosines, pipeline.categoriser)
        # Renumber new categories consecutively from `next_category`.
        is_new = categories.category_numbers >= model.next_category
        offsets = renumber_labels(categories.category_numbers[is_new])
        categories.category_numbers[is_new] = model.next_category + offsets
    return _store_categories(store, categories, model)


def _number_categories(categories: CategoryModel, histories: Array, model: ModelState) -> CategoryModel:
    """Return `categories` numbered from `histories`, each reference's earlier category numbers."""
    # A class's number is reserved for it, so no group of the tree may inherit one.
    reserved_numbers = {str(class_number) for class_number in model.classes.values()}

    def mask_reserved(history: str) -> str:
        return " ".join("-1" if entry in reserved_numbers else entry for entry in history.split())

    histories = np.array([mask_reserved(history) for history in histories], object)
    members = categories.member_groups
    is_member = members >= 0
    numbers = assign_category_numbers(
        members[is_member], categories.category_numbers >= 0, histories[is_member], model.next_category
    )
    return replace(categories, category_numbers=numbers)


def _store_categories(store: Store, categories: CategoryModel, model: ModelState) -> ModelState:
    """Write `categories` under `model.tree`, and return `model` with their numbers marked as used."""
    assert model.tree
    write_categories(store, model.tree, categories)
    max_number = int(categories.category_numbers.max())
    return replace(model, next_category=max(model.next_category, max_number + 1))

"""`learn_model`: the stages that carry out a `LearningPlan`."""

from dataclasses import replace

from commonsight.catalog.unique_images import UniqueImages
from commonsight.orchestration.recording import stage
from commonsight.planning.context import RunContext
from commonsight.planning.plans import Extend, Keep, LearningPlan, Recut, Refit
from commonsight.planning.results import Inventory, LearningResult, ModelState
from commonsight.tasks.categorise import categorise_sample, recut_tree
from commonsight.tasks.cluster import cluster_sample
from commonsight.tasks.constrain import load_constraints
from commonsight.tasks.fit import fit_topics
from commonsight.tasks.match import choose_exemplars, match_sample
from commonsight.tasks.sample import TrainingSample, draw_sample


def learn_model(
    context: RunContext,
    plan: LearningPlan,
    inventory: Inventory,
    unique_images: UniqueImages,
    model: ModelState,
    embeddings: dict[str, str] | None,
) -> tuple[LearningResult, TrainingSample | None]:
    """Return `model` as `plan` changes it, and the sample that it was fitted to in this run, if any."""
    learning = LearningResult(model, embeddings)
    if isinstance(plan, Keep):
        return learning, None

    sample = None
    if isinstance(plan, Extend | Refit):
        drawn_sample = stage("Sampling", draw_sample)(context, plan, inventory, unique_images, learning)
        if fitted := _fit_sample(context, drawn_sample, model):
            fitted_model, sample = fitted
            learning = LearningResult(fitted_model, embeddings, is_refit=isinstance(plan, Refit))

    constraints = load_constraints(context, inventory.corrections, learning.model, unique_images)
    needs_recut = isinstance(plan, Recut) or plan.recut or (sample is not None and bool(constraints))
    if needs_recut and learning.model.tree:
        # The cut numbers its categories itself, so the numbers that fitting gave out are free again.
        learning = replace(learning, model=replace(learning.model, next_category=model.next_category))
        learning = stage("Cutting the tree", recut_tree)(
            context, inventory, unique_images, learning, constraints
        )
    return learning, sample


def _fit_sample(
    context: RunContext, sample: TrainingSample, model: ModelState
) -> tuple[ModelState, TrainingSample] | None:
    """Return the new or extended model and its training images, or None if no category is new."""
    clustered = stage("Clustering", cluster_sample)(context, sample)
    if clustered is None:
        return None
    sample, neighbourhood = clustered
    bank_key = stage("Choosing exemplars", choose_exemplars)(context, sample)
    sample = stage("Matching", match_sample)(context, sample, bank_key)
    categorised_model = stage("Categorising", categorise_sample)(context, sample, neighbourhood, model)
    if categorised_model is None:
        return None
    return stage("Fitting topics", fit_topics)(context, sample, categorised_model), sample

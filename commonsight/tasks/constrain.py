"""The stage "Reading examples": gather the user's classes, examples and corrections as constraints."""

from dataclasses import replace

import numpy as np
import pandas as pd

from commonsight.base.arrays import Floats
from commonsight.base.tables import is_in
from commonsight.catalog.inputs import Inputs
from commonsight.catalog.unique_images import UniqueImages
from commonsight.clustering.category_model import CategoryModel
from commonsight.clustering.constrained_cut import Constraints
from commonsight.corrections.log import DROPPED, Corrections, Target
from commonsight.corrections.replay import get_labelled_digests, number_classes, resolve_targets
from commonsight.datasets.class_names import BACKGROUND
from commonsight.planning.context import RunContext
from commonsight.planning.results import Inventory, LearningResult, ModelState
from commonsight.settings import Settings, UpdateRequest
from commonsight.storage.blocks import read_block
from commonsight.storage.names import USER_NAMES_FILE, read_names
from commonsight.storage.store import Store
from commonsight.storage.weights import create_siglip
from commonsight.tasks.examples import store_examples

# The most labelled images that join the model's references. Others keep their labels but are not learned.
MAX_ADDED_REFERENCES = 5_000


def update_constraints(
    context: RunContext, request: UpdateRequest, inventory: Inventory, model: ModelState, inputs: Inputs
) -> ModelState:
    """Return `model` with `request.examples`, and with a number for every class that the user has named."""
    examples_key = model.examples
    if request.examples is not None:
        examples_key = store_examples(context, request.examples, inputs) if request.examples else None
    example_targets = _read_example_targets(context.store, examples_key).values()
    example_classes = sorted({target for target in example_targets if isinstance(target, str)})
    class_names = [*context.settings.model.classes, *example_classes, *inventory.corrections.class_names]
    classes, next_category = number_classes(model.classes, model.next_category, class_names)
    # `forget` does not learn, so corrections that are newer than the model stay pending.
    constraints_hash = model.constraints_hash if request.forget else inventory.status.constraints_hash
    return replace(
        model,
        examples=examples_key,
        classes=classes,
        next_category=next_category,
        constraints_hash=constraints_hash,
    )


def load_constraints(
    context: RunContext, corrections: Corrections, model: ModelState, unique_images: UniqueImages
) -> Constraints:
    """Return the constraints on a cut of the tree. A label on a near copy applies to its original."""
    examples = _read_example_targets(context.store, model.examples)
    labelled_digests = pd.concat([pd.Series(list(examples), dtype="str"), get_labelled_digests(corrections)])
    copies = unique_images.select_rows(labelled_digests, ["digest", "original"]).dropna(subset="original")
    originals = dict(zip(copies["digest"], copies["original"], strict=True))

    def resolve_labels(targets: dict[str, Target]) -> dict[str, int]:
        digests = (originals.get(digest, digest) for digest in targets)
        return dict(zip(digests, resolve_targets(targets.values(), model.classes), strict=True))

    labels = resolve_labels(examples | corrections.labels)
    class_numbers = set(model.classes.values())
    unresolved_digests = {*examples, *corrections.claiming_digests}
    claiming_digests = (originals.get(digest, digest) for digest in unresolved_digests)
    return Constraints(
        labels,
        frozenset(digest for digest in claiming_digests if labels[digest] in class_numbers),
        resolve_labels(corrections.group_labels),
        tuple(resolve_targets(context.settings.model.classes, model.classes)),
        frozenset(() if examples else read_names(context.store, USER_NAMES_FILE)),
    )


def add_labelled_references(
    store: Store,
    learning: LearningResult,
    categories: CategoryModel,
    constraints: Constraints,
    images: pd.DataFrame,
) -> CategoryModel:
    """Return `categories` with each labelled image as a reference, from `images` or the examples."""
    missing_digests = set(constraints.labels) - set(categories.references.digests)
    stored_images = images[is_in(images["digest"], pd.Series(list(missing_digests), dtype="str"))]
    added_images = stored_images.sort_values("digest").head(MAX_ADDED_REFERENCES)
    if len(added_images):
        vectors = learning.space.read_vectors(store, added_images)
        categories = categories.with_references(added_images["digest"].tolist(), vectors)
    if learning.model.examples:
        block = read_block(store, learning.model.examples)
        missing_digests -= set(stored_images["digest"])
        example_digests = block.metadata["digests"]
        rows = {digest: row for row, digest in enumerate(example_digests) if digest in missing_digests}
        vectors = learning.space.transform_arrays(block.arrays)[list(rows.values())]
        categories = categories.with_references(list(rows), vectors)
    return categories


def encode_class_names(settings: Settings) -> Floats:
    """Return the second network's text vector for each of `--classes`, of shape (class_count, dimensions)."""
    class_names = settings.model.classes
    return create_siglip(settings.runtime).encode_text(class_names) if class_names else np.zeros((0, 0))


def _read_example_targets(store: Store, examples_key: str | None) -> dict[str, Target]:
    """Return each example's class name, or DROPPED for the background, by digest."""
    if not examples_key:
        return {}
    metadata = read_block(store, examples_key, []).metadata
    targets = (DROPPED if name.casefold() == BACKGROUND else name for name in metadata["names"])
    return dict(zip(metadata["digests"], targets, strict=True))

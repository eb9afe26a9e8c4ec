"""Applying the user's constraints to a cut: merges, splits and drops, then class names, then labels.

In this module a topic is a column of the prior: one of the model's groups, or a category that a constraint
adds.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from commonsight.base.arrays import Bools, Floats, Ints
from commonsight.clustering.categories import Categoriser
from commonsight.clustering.category_model import CategoryModel
from commonsight.clustering.graph import Graph, build_membership_matrix
from commonsight.clustering.mixture import fit_mixture
from commonsight.clustering.priors import ClassNames, Labels, apply_label_priors, apply_name_priors


@dataclass(frozen=True)
class Constraints:
    """The user's constraints on the categories. Keys are image digests, and category -1 is the background."""

    labels: dict[str, int] = field(default_factory=dict)  # the category of each labelled image
    # The images whose labels are group-level: such a label may extend to the image's whole group.
    group_level_digests: frozenset[str] = frozenset()
    # The target category of each image of a category that was merged, split or dropped.
    group_targets: dict[str, int] = field(default_factory=dict)
    classes: tuple[int, ...] = ()  # the categories that were specified by name, with `--classes`
    # The categories that a group-level label cannot replace.
    protected_categories: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.labels or self.group_targets or self.classes)


def apply_constraints(
    model: CategoryModel,
    graph: Graph,
    constraints: Constraints,
    name_cosines: Floats,
    categoriser: Categoriser,
) -> CategoryModel:
    """Return `model` after EM on `graph`, the graph of its references, under the prior from `constraints`.

    `name_cosines`, of shape (reference_count, class_count), compares each reference with each class name.
    """
    digests = model.references.digests
    category_numbers = _extend_category_numbers(model.category_numbers, constraints)
    topic_count = len(category_numbers)
    topic_by_number = {number: topic for topic, number in enumerate(category_numbers.tolist())}

    def get_topics(number_by_digest: dict[str, int]) -> Ints:
        """Return each reference's topic, or -1 if it is not in `number_by_digest`."""
        topic_by_digest = {digest: topic_by_number[number] for digest, number in number_by_digest.items()}
        return np.array([topic_by_digest.get(digest, -1) for digest in digests])

    target_topics = get_topics(constraints.group_targets)
    topics = _apply_group_edits(model, target_topics)
    prior = np.zeros((len(topics), topic_count), np.float32)
    prior[np.arange(len(topics)), topics] = 1

    if constraints.classes:
        class_topics = np.array([topic_by_number[number] for number in constraints.classes])
        class_names = ClassNames(class_topics, name_cosines)
        prior = apply_name_priors(graph, topics, prior, class_names, categoriser.priors)
        # Class names do not undo a merge, a split or a drop.
        edited_images = np.flatnonzero(target_topics >= 0)
        prior[edited_images] = 0
        prior[edited_images, topics[edited_images]] = 1

    label_topics = get_topics(constraints.labels)
    labelled_images = np.flatnonzero(label_topics >= 0)
    if len(labelled_images):
        labelled_digests = [digests[image] for image in labelled_images]
        is_group_level = np.array([digest in constraints.group_level_digests for digest in labelled_digests])
        labels = Labels(labelled_images, label_topics[labelled_images], is_group_level)
        is_protected = _find_protected_topics(category_numbers, constraints)
        prior = apply_label_priors(graph, prior, labels, is_protected, categoriser.priors)

    used_topics, initial_groups = np.unique(prior.argmax(axis=1), return_inverse=True)
    mixture, posterior = fit_mixture(
        graph,
        initial_groups,
        model.references.rewards,
        categoriser.mixture,
        junk=category_numbers[used_topics] < 0,
        prior=prior[:, used_topics],
        fixed_images=labelled_images,
    )
    return replace(
        model,
        groups=posterior.groups,
        background=posterior.background,
        mixture=mixture,
        category_numbers=category_numbers[used_topics],
        is_constrained=True,
    )


def _extend_category_numbers(category_numbers: Ints, constraints: Constraints) -> Ints:
    """Return `category_numbers`, followed by -1 and the numbers in `constraints` that it lacks."""
    required_numbers = {
        *constraints.labels.values(),
        *constraints.group_targets.values(),
        *constraints.classes,
        -1,
    }
    existing_numbers = set(category_numbers[category_numbers >= 0].tolist())
    return np.append(category_numbers, sorted(required_numbers - existing_numbers))


def _find_protected_topics(category_numbers: Ints, constraints: Constraints) -> Bools:
    """Return a mask of the topics whose category a group-level label cannot replace."""
    protected_numbers = [
        *constraints.protected_categories,
        *constraints.classes,
        *constraints.group_targets.values(),
    ]
    return np.isin(category_numbers, protected_numbers) & (category_numbers >= 0)


def _apply_group_edits(model: CategoryModel, target_topics: Ints) -> Ints:
    """Return each reference's topic: its entry in `target_topics`, unless that is -1.

    Otherwise it is the commonest target in the reference's leaf, if at least half of the leaf has targets;
    failing that, likewise in its group; failing that, its group in `model`.
    """
    topics = model.groups
    if (target_topics >= 0).any():
        for clusters in (model.groups, model.taxonomy.leaves):
            cluster_membership = build_membership_matrix(clusters)
            target_membership = build_membership_matrix(target_topics)
            overlaps = (cluster_membership @ target_membership.T).toarray()
            is_mostly_edited = 2 * overlaps.sum(axis=1) >= np.bincount(clusters).clip(1)
            topics = np.where(is_mostly_edited[clusters], overlaps.argmax(axis=1)[clusters], topics)
    return np.where(target_topics >= 0, target_topics, topics)

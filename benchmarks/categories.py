"""Choose and check the parameters of clustering and background detection, on stored vectors.

    python -m benchmarks.categories DATA WORK [PART]...

WORK holds the stores that `benchmarks.quality DATA --work WORK` made. The parts are:

\b
tune     Each set's accuracy with values chosen without it, and the values chosen on all.
random   Accuracy on random sub-collections that tuning has not seen, and their worst tenth.
count    The true number of categories given, against k-means.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

from benchmarks.subcollections import SETS, Collection, load_collection, sample_collections
from commonsight.clustering.categories import Categoriser
from commonsight.evaluation.metrics import compute_accuracy

# Candidate values. One parameter varies at a time, with the others at their middle values.
PARAMETER_GRID = {
    ("tree", "min_merge_evidence"): (0.1, 0.15, 0.2),
    ("tree", "certain_merge_evidence"): (0.42, 0.44, 0.46, 0.48, 0.5),
    ("tree", "larger_weight"): (0.15, 0.25, 0.35),
    ("tree", "cosine_weight"): (0.25, 0.3, 0.35),
    ("mixture", "support_threshold"): (0.7, 0.75, 0.8),
    ("mixture", "sharpness"): (10, 15, 25),
    ("mixture", "concentration"): (15, 30, 60),
    ("mixture", "neighbour_weight"): (1, 2, 4),
}


def predict_categories(
    collection: Collection, categoriser: Categoriser, count: int | None = None
) -> np.ndarray:
    """Return each image's category as a run finds it, or -1 for background. Rewards are the full set's."""
    graph, rewards = collection.graph, collection.rewards
    leaves, first = categoriser.fit_initial_groups(graph, seed=0)
    taxonomy = categoriser.build_taxonomy(graph, leaves, first.groups, rewards)
    posterior = categoriser.fit(graph, taxonomy, rewards, count, granularity=1)[1]
    return np.where(posterior.background > 0.5, -1, posterior.groups)


def replace_parameter(categoriser: Categoriser, key: tuple[str, str], value: float) -> Categoriser:
    group, name = key
    return replace(categoriser, **{group: replace(getattr(categoriser, group), **{name: value})})


def tune_parameters(sets: list[Collection]) -> None:
    collections = sets + [
        sample for sample in sample_collections(sets, 180, seed=0) if sample.source != "mixed"
    ]
    origins = np.array([collection.origin for collection in collections])
    is_full_set = np.arange(len(collections)) < len(sets)

    @cache
    def compute_accuracies(categoriser: Categoriser) -> np.ndarray:
        return np.array(
            [
                100 * compute_accuracy(predict_categories(collection, categoriser), collection.labels)
                for collection in collections
            ]
        )

    def choose_parameters(is_training: np.ndarray) -> Categoriser:
        """Tune on the `is_training` collections. A value changes only if accuracy rises by over 0.1."""
        # The full sets together weigh as much as the sub-collections.
        full_set_weight = 1 / (is_training & is_full_set).sum()
        sample_weight = 1 / (is_training & ~is_full_set).sum()
        weights = is_training * np.where(is_full_set, full_set_weight, sample_weight) / 2
        best = Categoriser()
        for key, values in PARAMETER_GRID.items():
            best = replace_parameter(best, key, values[len(values) // 2])
        baseline = best
        for key, values in PARAMETER_GRID.items():
            accuracies = [compute_accuracies(replace_parameter(baseline, key, value)) for value in values]
            gains = [weights @ (varied - compute_accuracies(baseline)) for varied in accuracies]
            if max(gains) > 0.1:
                best = replace_parameter(best, key, values[np.argmax(gains)])
        return best

    rows = {}
    for index, collection in enumerate(sets):
        held_out = compute_accuracy(
            predict_categories(collection, choose_parameters(origins != collection.origin)), collection.labels
        )
        rows[collection.source] = {
            "chosen without it": 100 * held_out,
            "shipped": compute_accuracies(Categoriser())[index],
        }
    print_table(rows)
    print("Chosen on all:", choose_parameters(np.ones(len(collections), bool)))


def evaluate_random_samples(sets: list[Collection]) -> None:
    rows = []
    for collection in sample_collections(sets, 300, seed=1):
        predictions = predict_categories(collection, Categoriser())
        has_label = ~collection.is_junk
        sizes = {
            "images": len(predictions),
            "junk": 100 * (~has_label).mean(),
            "kinds": collection.labels.shape[1],
        }
        metrics = {
            "accuracy": 100 * compute_accuracy(predictions, collection.labels),
            "lost": 100 * (predictions[has_label] < 0).mean(),
        }
        rows.append({"source": collection.source} | sizes | {"found": len(set(predictions) - {-1})} | metrics)
    table = pd.DataFrame(rows)
    worst = table.nsmallest(len(table) // 10, "accuracy")
    groups = {"all": table, "with no junk": table.query("junk == 0"), "with junk": table.query("junk > 0")}
    groups |= {"under 100 images": table.query("images < 100"), "the worst tenth": worst}
    print(
        pd.DataFrame({name: group[["accuracy", "lost"]].mean() for name, group in groups.items()}).T.round(1)
    )
    print(worst.round().to_string(index=False))


def compare_with_kmeans(sets: list[Collection]) -> None:
    rows = {}
    for collection in sets:
        class_count = collection.labels.shape[1]
        kmeans_labels = KMeans(class_count, n_init=10, random_state=0).fit_predict(collection.graph.vectors)
        predictions = {
            "--categories N": predict_categories(collection, Categoriser(), class_count),
            "k-means": kmeans_labels,
        }
        rows[collection.source] = {
            name: 100 * compute_accuracy(groups, collection.labels) for name, groups in predictions.items()
        }
    print_table(rows)


def print_table(rows: dict[str, dict[str, float]]) -> None:
    table = pd.DataFrame(rows)
    print(table.assign(mean=table.mean(axis=1)).round(1).to_string(), flush=True)


PARTS = {"tune": tune_parameters, "random": evaluate_random_samples, "count": compare_with_kmeans}


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("work_directory", metavar="WORK", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(data_directory: Path, work_directory: Path, parts: tuple[str, ...]) -> None:
    sets = [
        load_collection(name, work_directory / name, data_directory / name / "truth.csv") for name in SETS
    ]
    for part in parts or PARTS:
        PARTS[part](sets)


if __name__ == "__main__":
    main()

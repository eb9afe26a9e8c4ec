"""Compare the average precision of `rerank` with that of a search engine's order.

    python -m benchmarks.rerank DATA

DATA holds search-cat/ and caltech101/, each with images/ and truth.csv.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import commonsight
from commonsight.evaluation.metrics import compute_average_precision
from commonsight.execution.cluster import open_cluster
from commonsight.settings import RuntimeSettings

METHODS = ("guided", "average")
# The simulated engine sorts by relevance (0 or 1) times the separation, plus standard normal noise.
SEPARATIONS = {"good": 3.0, "poor": 0.6}
# Of 60 irrelevant images, how many are from one distractor class. The rest are from any other class.
DISTRACTOR_COUNTS = {"mixed junk": 0, "a rival class": 30}


def simulate_search(truth, separation, distractor_count, random):
    """Return the paths of one class and 60 other images in a simulated order, and the relevant paths."""
    query_label, distractor_label = random.choice(truth.label.unique(), 2, replace=False)
    others = truth[~truth.label.isin([query_label, distractor_label])].sample(
        60 - distractor_count, random_state=random
    )
    rows = pd.concat(
        [
            truth[truth.label == query_label],
            truth[truth.label == distractor_label].head(distractor_count),
            others,
        ]
    )
    rows = rows.iloc[np.argsort(-separation * (rows.label == query_label) + random.normal(size=len(rows)))]
    return rows.path, set(rows.path[rows.label == query_label])


def measure_precision(source, relevant, store, client):
    metrics = {}
    for method in METHODS:
        ranking = commonsight.rerank(source, store, method=method, client=client)
        hits = ranking.path.isin(relevant).to_numpy()
        metrics["engine"] = 100 * compute_average_precision(-ranking.engine_rank.to_numpy(float), hits)
        metrics[method] = 100 * compute_average_precision(-ranking["rank"].to_numpy(), hits)
    return metrics


def read_truth(directory):
    truth = pd.read_csv(directory / "truth.csv").drop_duplicates("path")
    return truth.assign(path=[str(directory / path) for path in truth.path])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--lists", type=int, default=5, help="how many lists of each kind to make")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    rows = []
    with tempfile.TemporaryDirectory() as scratch, open_cluster(RuntimeSettings(), None, 1_000) as client:
        search = arguments.data / "search-cat"
        good = read_truth(search).query("label == 'good'").path
        rows.append(
            {"list": "search-cat"} | measure_precision(search / "images", good, Path(scratch, "cat"), client)
        )
        classes = read_truth(arguments.data / "caltech101")
        for order, separation in SEPARATIONS.items():
            for junk, distractor_count in DISTRACTOR_COUNTS.items():
                for _ in range(arguments.lists):
                    paths, relevant = simulate_search(classes, separation, distractor_count, random)
                    listing = Path(scratch, f"{len(rows)}.txt")
                    listing.write_text("\n".join(paths))
                    metrics = measure_precision(listing, relevant, listing.with_suffix(""), client)
                    rows.append({"list": f"{order} order, {junk}"} | metrics)
    table = pd.DataFrame(rows)
    summary = table.groupby("list", sort=False).mean()
    summary["least gain"] = (table.guided - table.engine).groupby(table["list"]).min()
    print(summary.round(1).to_string())


if __name__ == "__main__":
    main()

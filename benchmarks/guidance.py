"""Measure `--classes`, `--examples` and corrections, on the stores of `benchmarks.quality --work WORK`.

    python -m benchmarks.guidance DATA WORK [PART]... [--only SET]...

\b
words        --classes, with the labels in plain words. An image is right only if its name is.
open         Two of a set's kinds as --classes: the fraction of the other images that take their names.
examples     --examples, five a class drawn at random.
fused        --fuse with no help, as accuracy.
corrections  Accuracy after labelling 40 images (grocery: 100), at random and from the queue.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import click
import pandas as pd
from distributed import Client

import commonsight
from commonsight.execution.cluster import open_cluster
from commonsight.settings import RuntimeSettings

SETS = ("grocery", "trash", "scenes", "tiny", "aerial")
SAMPLE_COUNT = 3


@dataclass(frozen=True)
class Benchmark:
    dataset_directory: Path
    store: Path
    client: Client

    @property
    def truth(self) -> pd.DataFrame:
        """Each image's `path`, and its `label` in plain words: "LivingRoom" is "living room"."""
        table = pd.read_csv(self.dataset_directory / "truth.csv").drop_duplicates("path")
        words = table["label"].map(lambda label: re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]", " ", label).lower())
        return pd.DataFrame({"path": f"{self.dataset_directory}/" + table["path"], "label": words})

    @contextmanager
    def copy_store(self, indexed: bool = False) -> Iterator[Path]:
        """Yield a temporary copy of the store. With `indexed`, SigLIP first runs once on the original."""
        commonsight.discover(self.dataset_directory / "images", self.store, client=self.client, index=indexed)
        with tempfile.TemporaryDirectory() as scratch:
            yield shutil.copytree(self.store, Path(scratch, "store"))

    def discover(self, store: Path, **settings) -> pd.DataFrame:
        result = commonsight.discover(
            self.dataset_directory / "images", store, client=self.client, **settings
        )
        return result.images.merge(self.truth, on="path")


def measure_words(benchmark: Benchmark) -> str:
    with benchmark.copy_store(indexed=True) as store:
        images = benchmark.discover(store, classes=sorted(set(benchmark.truth["label"])))
    return f"{100 * (images['name'] == images['label']).mean():.1f}"


def measure_open_set(benchmark: Benchmark) -> str:
    rows = []
    with benchmark.copy_store(indexed=True) as store:
        for pair in list(combinations(sorted(set(benchmark.truth["label"])), 2))[:10]:
            images = benchmark.discover(store, classes=pair)
            is_named = images["label"].isin(pair)
            rows.append(
                [
                    (images["name"] == images["label"])[is_named].mean(),
                    images["name"].isin(pair)[~is_named].mean(),
                ]
            )
    recall, false_positive_rate = 100 * pd.DataFrame(rows).to_numpy().T
    return (
        f"recall {recall.mean():.1f}; "
        f"false positives {false_positive_rate.mean():.1f}, at most {false_positive_rate.max():.1f}"
    )


def measure_examples(benchmark: Benchmark) -> str:
    accuracies = []
    with benchmark.copy_store() as store:
        for seed in range(SAMPLE_COUNT):
            table = store.with_name("examples.csv")
            benchmark.truth.groupby("label").sample(5, random_state=seed).to_csv(table, index=False)
            images = benchmark.discover(store, examples=table)
            accuracies.append(100 * (images["name"] == images["label"]).mean())
    return format_mean(accuracies)


def measure_fused(benchmark: Benchmark) -> str:
    with benchmark.copy_store(indexed=True) as store:
        benchmark.discover(store, fuse=True)
        return f"{commonsight.evaluate(store, benchmark.dataset_directory / 'truth.csv')['accuracy']:.1f}"


def measure_corrections(benchmark: Benchmark) -> str:
    count = 100 if benchmark.dataset_directory.name == "grocery" else 40
    truth = benchmark.truth

    def measure_accuracy(labels: pd.DataFrame | None) -> float:
        with benchmark.copy_store() as store:
            result = commonsight.open(store)
            result.correct(
                result.queue(count)[["path"]].merge(truth) if labels is None else labels,
                client=benchmark.client,
            )
            return result.evaluate(benchmark.dataset_directory / "truth.csv")["accuracy"]

    random_accuracies = [
        measure_accuracy(truth.sample(count, random_state=seed)) for seed in range(SAMPLE_COUNT)
    ]
    return f"random {format_mean(random_accuracies)}; queue {measure_accuracy(None):.1f}"


def format_mean(accuracies: list[float]) -> str:
    return f"{sum(accuracies) / len(accuracies):.1f} ({min(accuracies):.1f} to {max(accuracies):.1f})"


PARTS = {
    "words": measure_words,
    "open": measure_open_set,
    "examples": measure_examples,
    "fused": measure_fused,
    "corrections": measure_corrections,
}


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("work_directory", metavar="WORK", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--only", multiple=True, help="These sets, and not the usual five.")
def main(data_directory: Path, work_directory: Path, parts: tuple[str, ...], only: tuple[str, ...]) -> None:
    with open_cluster(RuntimeSettings(), None, 1_000) as client:
        for part in parts or PARTS:
            for name in only or SETS:
                benchmark = Benchmark(data_directory / name, work_directory / name, client)
                print(f"{part:12} {name:10} {PARTS[part](benchmark)}", flush=True)


if __name__ == "__main__":
    main()

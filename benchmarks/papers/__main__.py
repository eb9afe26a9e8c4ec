"""Reproduce the papers' tables: python -m benchmarks.papers [PART]... --data CALTECH4"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from distributed import Client

import commonsight
from benchmarks.papers import caltech, dumbbells
from commonsight.execution.cluster import open_cluster
from commonsight.result import Result
from commonsight.settings import parse_runtime_settings

Row = dict[str, Any]
FIRST_PAPER_MODELS = ("reward", "plsa", "cluster")
SECOND_PAPER_MODELS = ("plsa", "tsi", "rtsi")
FIRST_PAPER_CLASSES = ("motorbike", "airplane", "face", "car")
SECOND_PAPER_CLASSES = ("airplane", "face", "motorbike")
CODEBOOK_SIZES = (200, 400, 800, 1_600)
SYNTHETIC_IMAGE_COUNT = 80


@dataclass(frozen=True)
class Benchmark:
    client: Client
    data_directory: Path
    work_directory: Path
    features: str
    seed: int
    models: tuple[str, ...]
    only: tuple[str, ...]

    def select_rows(self, names: Any) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def discover(self, directory: Path, model: str, **settings: Any) -> Result:
        """Run `discover` with `model`. All models share one store, so features are extracted once."""
        return commonsight.discover(
            directory,
            directory.with_name(f"{directory.name}.{self.features}"),
            client=self.client,
            **{"features": self.features, "model": model, "categories": 1, "seed": self.seed, "refit": True}
            | settings,
        )


def evaluate_dumbbells(benchmark: Benchmark, scenes: dict[str, dumbbells.Scene]) -> Iterator[Row]:
    for name in benchmark.select_rows(scenes):
        directory = benchmark.work_directory / f"{name}-{benchmark.seed}"
        patches = dumbbells.write_collection(directory, scenes[name], SYNTHETIC_IMAGE_COUNT, benchmark.seed)
        for model in benchmark.models or FIRST_PAPER_MODELS:
            classification, localisation = dumbbells.measure_accuracies(
                benchmark.discover(directory, model), patches
            )
            yield {
                "row": name,
                "model": model,
                "classification": classification,
                "localisation": localisation,
            }


def evaluate_against_background(benchmark: Benchmark) -> Iterator[Row]:
    for label in benchmark.select_rows(FIRST_PAPER_CLASSES):
        directory = benchmark.work_directory / label
        table = caltech.write_collection(benchmark.data_directory, [label], directory)
        for model in benchmark.models or FIRST_PAPER_MODELS:
            metrics = benchmark.discover(directory, model).evaluate(table)
            metric_keys = {
                "EER": "eer",
                "ROC area": "roc_area",
                "accuracy": "accuracy",
                "patches": "patch_accuracy",
            }
            yield {"row": label, "model": model} | {
                name: metrics.get(key) for name, key in metric_keys.items()
            }


def evaluate_all_classes(benchmark: Benchmark) -> Iterator[Row]:
    directory = benchmark.work_directory / "four"
    table = caltech.write_collection(benchmark.data_directory, FIRST_PAPER_CLASSES, directory)
    rows = {"given": len(FIRST_PAPER_CLASSES), "auto": "auto"}
    for name in benchmark.select_rows(rows):
        for model in benchmark.models or ("reward",):
            result = benchmark.discover(directory, model, categories=rows[name])
            metrics = result.evaluate(table)
            yield {
                "row": name,
                "model": model,
                "accuracy": metrics["accuracy"],
                "categories": len(result.categories),
                "EER": metrics["eer"],
            }


def evaluate_recognition(benchmark: Benchmark, words: int | str = "auto") -> Iterator[Row]:
    for label in benchmark.select_rows(SECOND_PAPER_CLASSES):
        training, test = caltech.split_truth(
            caltech.read_truth_with_background(benchmark.data_directory, [label]), benchmark.seed
        )
        class_directory = benchmark.work_directory / f"{label}-{benchmark.seed}"
        caltech.write_grey(benchmark.data_directory, training, class_directory / "training")
        angles = {"upright": None, "turned": np.random.default_rng(benchmark.seed).uniform(0, 360, len(test))}
        truths = {
            name: caltech.write_grey(benchmark.data_directory, test, class_directory / name, angles[name])
            for name in angles
        }
        for model in benchmark.models or SECOND_PAPER_MODELS:
            result = benchmark.discover(class_directory / "training", model, regions="saliency", words=words)
            row: Row = {"row": label, "model": model}
            for name, truth in truths.items():
                metrics = caltech.measure_recognition(
                    result.classify(class_directory / name, client=benchmark.client), truth
                )
                row |= {f"{name} {metric}": value for metric, value in metrics.items()}
            yield row


def evaluate_codebook_sizes(benchmark: Benchmark) -> Iterator[Row]:
    for words in CODEBOOK_SIZES:
        for row in evaluate_recognition(benchmark, words):
            yield row | {"row": f"{words} words"}


PARTS = {
    "small": (
        "First paper, table 1: small objects",
        lambda benchmark: evaluate_dumbbells(benchmark, dumbbells.SMALL_OBJECTS),
    ),
    "confusing": (
        "First paper, table 2: a confusing background",
        lambda benchmark: evaluate_dumbbells(benchmark, dumbbells.CONFUSING),
    ),
    "caltech": ("First paper, table 3: each class against the background", evaluate_against_background),
    "four": ("The four classes and the background at once, by --categories", evaluate_all_classes),
    "turned": ("Second paper, tables 2 and 3: recognition, upright and turned", evaluate_recognition),
    "codebook": (
        "Second paper, figure 3: the mean over the classes, by the codebook's size",
        evaluate_codebook_sizes,
    ),
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--data",
    "data_directory",
    type=click.Path(exists=True, path_type=Path),
    help="Caltech's images/ and truth.csv.",
)
@click.option(
    "--work",
    "work_directory",
    type=click.Path(path_type=Path),
    help="Keep the images and stores here, and reuse them.",
)
@click.option("--features", type=click.Choice(["sift", "dino"]), default="sift")
@click.option("--model", "models", multiple=True, help="These models, in place of the paper's.")
@click.option("--only", multiple=True, help="These rows only, such as face.")
@click.option("--seed", default=0)
@click.option("--workers", type=int)
def main(
    parts: tuple[str, ...],
    data_directory: Path,
    work_directory: Path | None,
    workers: int | None,
    **options: Any,
) -> None:
    """Print the papers' tables, in percent. With no PARTS, all of them."""
    parts = parts or tuple(PARTS)
    if not data_directory and not {"small", "confusing"}.issuperset(parts):
        raise click.UsageError("every part but small and confusing needs --data")
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_cluster(parse_runtime_settings({"workers": workers}), None, 1_000) as client,
    ):
        benchmark = Benchmark(client, data_directory, (work_directory or Path(scratch)).resolve(), **options)
        for title, rows in map(PARTS.__getitem__, parts):
            table = pd.DataFrame(rows(benchmark)).set_index(["model", "row"]).astype(float)
            table = table.groupby(["model", "row"], sort=False).mean()
            means = table.groupby("model", sort=False).mean().assign(row="mean").set_index("row", append=True)
            table = pd.concat([table, means]).sort_index(level="model", sort_remaining=False, kind="stable")
            click.echo(f"\n{title}\n{table.to_string(float_format='%.1f', na_rep='')}")


if __name__ == "__main__":
    main()

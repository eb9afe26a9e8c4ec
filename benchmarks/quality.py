"""Measure accuracy and localisation with default settings, on every set in a data directory.

    python -m benchmarks.quality DATA [--work WORK] [--parts] [--quality fast] [--refine]

A set is a directory with images/ and truth.csv, and perhaps masks/ with a file for each image.
"""

import shutil
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

import commonsight
from commonsight.clustering.categories import Categoriser
from commonsight.clustering.mixture import MixtureParameters
from commonsight.execution.cluster import open_cluster
from commonsight.execution.executor import DaskExecutor
from commonsight.settings import OPTIONS, RuntimeSettings
from commonsight.vision.localise.grid import GridBoxes
from commonsight.vision.localise.proposals import ProposalParameters

METRICS = ("accuracy", "corloc", "ap50", "all_right", "all_right_top")

# The settings that disable each part of the method.
NO_INSET = ProposalParameters(inset=0, inset_per_filled=0, inset_per_saliency=0)
ABLATIONS = {
    "no EM over images": {"parameters": {"categoriser": Categoriser(mixture=MixtureParameters(steps=0))}},
    "no reward": {"model": "plsa"},
    "no proposals": {
        "parameters": {"boxes": GridBoxes(ProposalParameters(node_count=1, posterior_thresholds=(0.6,)))}
    },
    "no edges below the grid": {"parameters": {"boxes": GridBoxes(NO_INSET)}},
}


def read_mask(file: Path) -> np.ndarray:
    levels = np.asarray(Image.open(file).convert("L"))
    return levels > levels.max() / 2


def format_metrics(result: commonsight.Result, truth: Path) -> str:
    metrics, counts = result.evaluate(truth), result.counts
    text = "  ".join(f"{name} {metrics[name]:.1f}" for name in METRICS if name in metrics)
    masks = {file.stem: file for file in truth.parent.glob("masks/*")}
    if masks:
        pairs = ((result.mask(path), read_mask(masks[Path(path).stem])) for path in result.images.path)
        text += f"  mask IoU {np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]):.3f}"
    off_topic = counts["off_topic"] / counts["images"]
    return f"{len(result.categories):3} categories  off topic {off_topic:5.1%}  {text}"


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--work",
    "work_directory",
    type=click.Path(path_type=Path),
    help="Keep the stores here, and reuse their features.",
)
@click.option("--parts", is_flag=True, help="Also disable each part of the method in turn.")
@click.option("--quality", type=click.Choice(OPTIONS["quality"].choices), default="normal")
@click.option("--refine", is_flag=True, help="Also refine a copy of each store.")
@click.option("--only", multiple=True, help="These sets, and not all.")
def main(
    data_directory: Path,
    work_directory: Path | None,
    parts: bool,
    quality: str,
    refine: bool,
    only: tuple[str, ...],
) -> None:
    with tempfile.TemporaryDirectory() as scratch, open_cluster(RuntimeSettings(), None, 1_000) as client:
        for name in only or sorted(truth.parent.name for truth in data_directory.glob("*/truth.csv")):
            truth = data_directory / name / "truth.csv"
            store = (work_directory or Path(scratch)) / f"{name}-{quality}".removesuffix("-normal")
            # The whole method comes last, so that the store is left with it.
            for variant, overrides in ((ABLATIONS if parts else {}) | {"the whole method": {}}).items():
                settings = {
                    "quality": quality,
                    "model": "reward",
                    "refit": True,
                } | overrides
                result = commonsight.discover(
                    data_directory / name / "images", store, client=client, **settings
                )
                print(f"{name:12} {variant:24} {format_metrics(result, truth)}", flush=True)
            if refine:
                copy = shutil.copytree(store, Path(scratch, f"{name}-refined"))
                started = time.perf_counter()
                result = commonsight.refine(copy, client=client)
                thread_seconds = (time.perf_counter() - started) * DaskExecutor(client).thread_count
                seconds_per_image = thread_seconds / len(result.images)
                variant = f"refined, {seconds_per_image:.2f} s each"
                print(f"{name:12} {variant:24} {format_metrics(result, truth)}", flush=True)


if __name__ == "__main__":
    main()

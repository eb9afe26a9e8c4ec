"""Measure duplicate and family detection, and compare `audit` with CleanVision.

    python -m benchmarks.audit DATA WORK [SET]...

DATA/copies has images/ and pairs.csv. From each SET, which has images/ and truth.csv, a labelled set is made
in WORK with 2.5% each of swapped labels, mirrored leaks, blurred images and darkened ones.
"""

import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from random import Random

import click
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import commonsight

FAULT_FRACTION = 0.025
FAULTS = ("wrong_label", "leak", "blurry", "dark")
CLEANVISION_SCRIPT = """
import sys, cleanvision
lab = cleanvision.Imagelab(sys.argv[1], verbose=False)
lab.find_issues(verbose=False)
lab.issues.to_csv(sys.argv[2], index_label="path")
"""
CLEANVISION_COLUMNS = {
    "leak": "is_near_duplicates_issue",
    "blurry": "is_blurry_issue",
    "dark": "is_dark_issue",
}


def measure_duplicates(dataset_directory: Path, work_directory: Path) -> None:
    """Print, for each kind of pair in pairs.csv, how many are duplicates and how many only share a family."""
    images = commonsight.discover(dataset_directory / "images", work_directory / "copies").images
    images = images.assign(original=images["duplicate_of"].fillna(images["path"])).set_index("path")
    pairs = pd.read_csv(dataset_directory / "pairs.csv")
    first, second = (
        images.loc[[str(dataset_directory / path) for path in pairs[column]]].reset_index()
        for column in ("path", "original")
    )
    is_duplicate = first["original"] == second["original"]
    shares_family = (first["family"] == second["family"]).fillna(False)
    pairs = pairs.assign(pairs=1, duplicate=is_duplicate, family=shares_family & ~is_duplicate)
    print(pairs.groupby(["copy", "kind"])[["pairs", "duplicate", "family"]].sum())


def inject_faults(source: Path, output_directory: Path) -> dict[str, set[str]]:
    """Copy the data set `source` to SPLIT/CLASS/FILE with faults. Return the paths that have each fault."""
    random = Random(0)
    faulty_paths = defaultdict(set)
    truth = pd.read_csv(source / "truth.csv").drop_duplicates("path").sample(frac=1, random_state=0)
    labels = sorted(set(truth["label"]))
    images_per_fault = round(FAULT_FRACTION * len(truth))
    for index, (path, label) in enumerate(zip(truth["path"], truth["label"], strict=True)):
        fault = dict(enumerate(FAULTS)).get(index // images_per_fault)
        split = "train" if fault == "leak" or random.random() < 0.8 else "val"
        if fault == "wrong_label":
            label = random.choice([other for other in labels if other != label])
        for split_name in ("train", "val"):
            (output_directory / split_name / label).mkdir(parents=True, exist_ok=True)
        file = Path(shutil.copy(source / path, output_directory / split / label))
        image = Image.open(source / path)
        if fault == "leak":
            file = output_directory / "val" / label / f"m{file.name}"
            ImageOps.mirror(image).save(file)
        elif fault == "blurry":
            image.filter(ImageFilter.GaussianBlur(random.uniform(0.006, 0.02) * max(image.size))).save(file)
        elif fault == "dark":
            ImageEnhance.Brightness(image).enhance(random.uniform(0.1, 0.3)).save(file)
        faulty_paths[fault].add(str(file))
    return faulty_paths


def run_audit(dataset_directory: Path, store: Path) -> dict[str, set[str]]:
    """Return the paths that `commonsight audit` flags, by fault."""
    issues = commonsight.audit(dataset_directory, store)
    return {fault: set(issues["path"][issues["issue"] == fault]) for fault in FAULTS}


def run_cleanvision(dataset_directory: Path, table_path: Path) -> dict[str, set[str]]:
    """Return the paths that CleanVision flags, by fault. Only a near duplicate in `val` counts as a leak."""
    command = [sys.executable, "-c", CLEANVISION_SCRIPT, dataset_directory, table_path]
    subprocess.run(command, check=True, capture_output=True)
    issues = pd.read_csv(table_path)
    flagged = {fault: set(issues["path"][issues[column]]) for fault, column in CLEANVISION_COLUMNS.items()}
    flagged["leak"] = {path for path in flagged["leak"] if Path(path).parts[-3] == "val"}
    return flagged


def compare_tools(source: Path, work_directory: Path) -> None:
    """Print each tool's recall and precision by fault. Faults already in `source` lower the precision."""
    dataset_directory = work_directory / f"{source.name}-faulty"
    faulty_paths = inject_faults(source, dataset_directory)
    for tool, run_tool, output_path in (
        ("audit", run_audit, work_directory / f"{source.name}-audit"),
        ("CleanVision", run_cleanvision, work_directory / "cleanvision.csv"),
    ):
        start = time.perf_counter()
        flagged = run_tool(dataset_directory, output_path)
        seconds = time.perf_counter() - start
        metrics = []
        for fault, paths in flagged.items():
            hit_count = len(paths & faulty_paths[fault])
            recall = hit_count / len(faulty_paths[fault])
            precision = hit_count / max(len(paths), 1)
            metrics.append(f"{fault} {recall:.0%}, {precision:.0%}")
        print(f"{source.name:12}{tool:12}{seconds:6.1f} s  {'  '.join(metrics)}", flush=True)


@click.command(help=__doc__)
@click.argument(
    "data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path, resolve_path=True)
)
@click.argument("work_directory", metavar="WORK", type=click.Path(path_type=Path, resolve_path=True))
@click.argument("sets", nargs=-1)
def main(data_directory: Path, work_directory: Path, sets: tuple[str, ...]) -> None:
    measure_duplicates(data_directory / "copies", work_directory)
    for name in sets:
        compare_tools(data_directory / name, work_directory)


if __name__ == "__main__":
    main()

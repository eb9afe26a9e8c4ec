"""The experiments on Caltech's four classes and its background, always in grey."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from commonsight.evaluation.metrics import compute_equal_error_rate

BOX = ["x0", "y0", "x1", "y1"]
TRAINING_COUNT = 100  # images of the class, and as many of the background


def write_grey(
    data_directory: Path, truth: pd.DataFrame, output_directory: Path, angles: np.ndarray | None = None
) -> pd.DataFrame:
    """Write the images of `truth` in greyscale, rotated anticlockwise by `angles`. Return their truth."""
    output_directory.mkdir(parents=True, exist_ok=True)
    truth = truth.assign(angle=0.0 if angles is None else angles)
    paths = [output_directory / f"{Path(path).stem}.png" for path in truth["path"]]
    for path, source, angle in zip(paths, truth["path"], truth["angle"], strict=True):
        if not path.exists():
            grey = Image.open(data_directory / source).convert("L")
            grey.rotate(angle, Image.Resampling.BICUBIC, expand=True).save(path, compress_level=1)
    return truth.assign(path=list(map(str, paths)))


def read_truth_with_background(data_directory: Path, labels: Sequence[str]) -> pd.DataFrame:
    truth = pd.read_csv(data_directory / "truth.csv").drop_duplicates("path")
    return truth[truth["label"].isin([*labels, "background"])]


def write_collection(data_directory: Path, labels: Sequence[str], output_directory: Path) -> Path:
    """Write the classes `labels` and the background in greyscale. Return the path of their truth file."""
    truth = write_grey(data_directory, read_truth_with_background(data_directory, labels), output_directory)
    truth_path = output_directory.with_suffix(".csv")
    truth[["path", "label", *BOX]].to_csv(truth_path, index=False)
    return truth_path


def split_truth(truth: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows and the test rows of `truth`."""
    training = truth.groupby("label").sample(TRAINING_COUNT, random_state=seed)
    return training, truth.drop(training.index)


def measure_recognition(predictions: pd.DataFrame, truth: pd.DataFrame) -> dict[str, float]:
    """Return percentages: images with the wrong status, the score's EER, and angles correct to 45°."""
    merged = predictions.merge(truth, on="path", suffixes=("", "_true"))
    positive = (merged["label"] != "background").to_numpy()
    metrics = {
        "error": (merged["category"].notna() != positive).mean(),
        "EER": compute_equal_error_rate(merged["score"].to_numpy(), positive),
    }
    if merged["angle"].notna().any():
        angle_error = (merged["angle"] - merged["angle_true"] + 180) % 360 - 180
        metrics["angle"] = (angle_error[positive].abs() <= 45).mean()
    return {name: 100 * float(fraction) for name, fraction in metrics.items()}

"""The baseline: transformers, UMAP and HDBSCAN with BERTopic's defaults, and a box around the attention.

python -m benchmarks.usual_script DIRECTORY... OUT.csv [--bfloat16] [--device cuda]
"""

import csv
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch.utils.data import DataLoader
from transformers import AutoModel
lazy from sklearn.cluster import HDBSCAN
lazy from umap import UMAP

from commonsight.vision.encoders.dino.encoder import PRESETS
from commonsight.vision.encoders.dino.transformer import PREFIX_TOKEN_COUNT
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, PIXEL_STD

BATCH, SIDE, GRID = 32, 224, 16


def load_batch(paths: list[Path]) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = np.stack([image.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in images])
    pixels = (pixels - PIXEL_MEAN.astype(np.float32)) / PIXEL_STD.astype(np.float32)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), [image.size for image in images]


def extract_features(
    paths: list[Path], dtype: torch.dtype, device: str, loaders: int
) -> tuple[np.ndarray, list[list[float]]]:
    preset = PRESETS["normal"]
    model = AutoModel.from_pretrained(
        preset.repository, revision=preset.revision, attn_implementation="eager", dtype=dtype
    ).to(device)
    vectors, boxes = [], []
    for pixels, sizes in DataLoader(paths, BATCH, collate_fn=load_batch, num_workers=loaders):
        with torch.inference_mode():
            output = model(pixels.to(device, dtype), output_attentions=True)
        vectors.append(output.pooler_output.float().cpu().numpy())
        attention_maps = output.attentions[-1][:, :, 0, PREFIX_TOKEN_COUNT:].mean(dim=1).float().cpu().numpy()
        boxes += [
            compute_attention_box(attention.reshape(GRID, GRID), size)
            for attention, size in zip(attention_maps, sizes, strict=True)
        ]
    return np.concatenate(vectors), boxes


def compute_attention_box(attention: np.ndarray, size: tuple[int, int]) -> list[float]:
    labels, _ = ndimage.label(attention >= attention.mean())
    rows, columns = ndimage.find_objects(labels)[np.bincount(labels.ravel(), attention.ravel())[1:].argmax()]
    return list(np.array([columns.start, rows.start, columns.stop, rows.stop]) * np.tile(size, 2) / GRID)


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.File("w"))
@click.option("--bfloat16", is_flag=True)
@click.option("--device", default="cpu")
@click.option("--loaders", default=0, help="Processes that decode and resize.")
@click.option("--describe-only", is_flag=True)
def main(
    directories: tuple[Path, ...], out, bfloat16: bool, device: str, loaders: int, describe_only: bool
) -> None:
    paths = sorted(path for directory in directories for path in directory.rglob("*") if path.is_file())
    vectors, boxes = extract_features(paths, torch.bfloat16 if bfloat16 else torch.float32, device, loaders)
    if describe_only:
        return

    reduced = UMAP(n_neighbors=15, n_components=5, min_dist=0.0, metric="cosine").fit_transform(vectors)
    categories = HDBSCAN(min_cluster_size=10, copy=False).fit_predict(reduced)
    writer = csv.writer(out)
    writer.writerow(["path", "category", "x0", "y0", "x1", "y1"])
    writer.writerows(
        [path, category, *box] for path, category, box in zip(paths, categories, boxes, strict=True)
    )


if __name__ == "__main__":
    main()

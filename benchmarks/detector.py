"""Train one small detector on an export, and another on the true boxes, and score both on held-out images.

    python -m benchmarks.detector DATA/SET WORK

A quarter of the images are held out, and `discover` does not see them. The detector is a three-layer head, in
the manner of FCOS, on a frozen ResNet-50. True labels are used only to name the discovered categories.
"""

import contextlib
import io
import json
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from transformers import ResNetModel

import commonsight
from commonsight.storage.schema import BOX_COLUMNS
from commonsight.vision.encoders.engines.operations import PIXEL_MEAN, PIXEL_STD
from commonsight.vision.localise.objects import compute_iou

SIDE, CELLS = 256, 8
EPOCHS, BATCH, SEEDS = 30, 16, 3
CENTRES = (torch.cartesian_prod(*[torch.arange(CELLS)] * 2).flip(1) + 0.5) / CELLS


def extract_features(files: list[str]) -> torch.Tensor:
    backbone = ResNetModel.from_pretrained("microsoft/resnet-50")
    images = (np.asarray(Image.open(file).convert("RGB").resize((SIDE, SIDE))) for file in files)
    pixels = (
        torch.tensor((image - PIXEL_MEAN) / PIXEL_STD).float().permute(2, 0, 1)[None] for image in images
    )
    with torch.no_grad():
        return torch.cat([backbone(batch).last_hidden_state for batch in pixels])


def build_targets(boxes: pd.DataFrame, class_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each cell's centredness for each class, and the box of the smallest object that covers it."""
    scores, corners = torch.zeros(CELLS**2, class_count), torch.zeros(CELLS**2, 4)
    for row in (
        boxes.assign(area=(boxes.x1 - boxes.x0) * (boxes.y1 - boxes.y0)).nlargest(99, "area").itertuples()
    ):
        box = torch.tensor([row.x0, row.y0, row.x1, row.y1])
        centredness = 1 - (
            (CENTRES - (box[:2] + box[2:]) / 2).abs() / (box[2:] - box[:2] + 1 / CELLS) * 2
        ).amax(1)
        inside = centredness > 0.3
        scores[inside], corners[inside] = 0, box
        scores[inside, row.label] = centredness[inside]
    return scores, corners


def decode_output(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    output = output.flatten(2).transpose(1, 2)
    offsets = output[..., :4].sigmoid()
    return output[..., 4:], torch.cat([CENTRES - offsets[..., :2], CENTRES + offsets[..., 2:]], dim=2)


def train_head(features: torch.Tensor, boxes: pd.DataFrame, class_count: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    images = dict(list(boxes.groupby("image")))
    scores, corners = map(
        torch.stack,
        zip(*(build_targets(image_boxes, class_count) for image_boxes in images.values()), strict=True),
    )
    features = features[list(images)]
    head = nn.Sequential(
        *(nn.Conv2d(features.shape[1], 96, 1), nn.GELU()),
        *(
            nn.Conv2d(96, 96, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(96, 4 + class_count, 3, padding=1),
        ),
    )
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, EPOCHS * -(-len(images) // BATCH))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            logits, predicted = decode_output(head(features[batch]))
            weights = scores[batch].amax(2)
            error = ((predicted - corners[batch]).abs().sum(2) * weights).sum() / weights.sum()
            optimiser.zero_grad()
            class_loss = nn.functional.binary_cross_entropy_with_logits(logits, scores[batch])
            (error + class_count * class_loss).backward()
            optimiser.step()
            scheduler.step()
    return head


def detect_objects(head: nn.Module, features: torch.Tensor, images: list[int]) -> pd.DataFrame:
    rows = []
    with torch.no_grad():
        for image, logits, predicted in zip(images, *decode_output(head(features[images])), strict=True):
            scores, labels = (tensor.numpy() for tensor in logits.sigmoid().max(1))
            boxes = predicted.clip(0, 1).numpy()
            while scores.max() > 0.02:
                best = scores.argmax()
                rows.append((image, labels[best], scores[best], *boxes[best]))
                scores[best] = 0
                scores[compute_iou(boxes, boxes[best]) > 0.5] = 0
    return pd.DataFrame(rows, columns=["image", "label", "score", *BOX_COLUMNS])


def compute_ap50(predicted: pd.DataFrame, truth: pd.DataFrame) -> float:
    """Return the mean AP over the classes at an IoU of 0.5, in percent, as pycocotools computes it."""

    def build_records(table: pd.DataFrame) -> list[dict]:
        return [
            {"id": number, "image_id": row.image, "category_id": row.label, "score": getattr(row, "score", 1)}
            | {"bbox": [row.x0, row.y0, row.x1 - row.x0, row.y1 - row.y0], "area": 1, "iscrowd": 0}
            for number, row in enumerate(table.itertuples(), 1)
        ]

    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {"info": {}, "annotations": build_records(truth)} | {
            key: [{"id": value} for value in truth[column].unique()]
            for key, column in (("images", "image"), ("categories", "label"))
        }
        ground_truth.createIndex()
        scoring = COCOeval(ground_truth, ground_truth.loadRes(build_records(predicted)), "bbox")
        for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
            step()
    return 100 * scoring.stats[1]


@click.command(help=__doc__)
@click.argument(
    "dataset_directory", metavar="DATA/SET", type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.argument("work_directory", metavar="WORK", type=click.Path(path_type=Path))
def main(dataset_directory: Path, work_directory: Path) -> None:
    truth = pd.read_csv(dataset_directory / "truth.csv").dropna(subset=BOX_COLUMNS).sort_values("path")
    truth["image"], names = pd.factorize(truth.path)
    truth["label"], labels = pd.factorize(truth.label)
    files = [str(dataset_directory / name) for name in names]
    sizes = np.tile([Image.open(file).size for file in files], 2)
    truth[BOX_COLUMNS] = truth[BOX_COLUMNS] / sizes[truth.image]
    is_held_out = truth.image % 4 == 0

    result = commonsight.discover(
        [files[image] for image in truth.image[~is_held_out].unique()], work_directory / "store"
    )
    result.export("coco", work_directory / "set", overwrite=True, images="link")
    coco = json.loads((work_directory / "set/annotations.json").read_text())
    index_by_id = {image["id"]: files.index(image["path"]) for image in coco["images"]}
    rows = [(index_by_id[box["image_id"]], box["category_id"], *box["bbox"]) for box in coco["annotations"]]
    exported = pd.DataFrame(rows, columns=["image", "category", *BOX_COLUMNS])
    exported[["x1", "y1"]] += exported[["x0", "y0"]].to_numpy()
    exported[BOX_COLUMNS] = exported[BOX_COLUMNS] / sizes[exported.image]
    majority_labels = (
        exported.merge(truth[["image", "label"]]).groupby("category").label.agg(lambda group: group.mode()[0])
    )
    exported["label"] = exported.category.map(majority_labels)

    features = extract_features(files)
    test_images = truth.image[is_held_out].unique().tolist()
    for name, boxes in {"the export": exported, "the true boxes": truth[~is_held_out]}.items():
        heads = (train_head(features, boxes, len(labels), seed) for seed in range(SEEDS))
        scores = [
            compute_ap50(detect_objects(head, features, test_images), truth[is_held_out]) for head in heads
        ]
        print(
            f"{len(boxes)} boxes of {name}: AP50 {np.mean(scores):.1f} on {len(test_images)} images,"
            f" from {min(scores):.1f} to {max(scores):.1f} over {SEEDS} seeds"
        )


if __name__ == "__main__":
    main()

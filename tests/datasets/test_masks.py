"""Masks follow edges, and other libraries read them back from every export."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from s3fs import S3FileSystem

import commonsight
from commonsight.topics.confidence import apply_box_confidence, compute_box_confidence
from commonsight.vision.masks import extract_polygons, join_polygons, refine_mask
from tests.support.stores import replace_tables


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def rasterise_polygons(polygons, shape):
    return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects(polygons, *shape))) > 0


@pytest.mark.parametrize("with_prior", [True, False])
def test_a_mask_follows_edges_that_the_patches_cannot(with_prior):
    outline = Image.new("L", (400, 300))
    ImageDraw.Draw(outline).ellipse((90, 60, 310, 190), 255)
    for x in (130, 190, 250):
        ImageDraw.Draw(outline).rectangle((x, 150, x + 14, 250), 255)
    truth = np.asarray(outline) > 0
    colours = np.where(truth[..., None], (150, 90, 40), (70, 150, 80))
    image = Image.fromarray((colours + np.random.default_rng(0).normal(0, 8, colours.shape)).astype("u1"))
    patches = np.asarray(outline.resize((16, 12), Image.BOX)) > 20
    assert compute_iou(np.kron(patches, np.ones((25, 25), bool)), truth) < 0.8
    prior = np.where(patches, 2.0, -3.0) if with_prior else None
    assert compute_iou(refine_mask(image, np.array([90, 60, 311, 251]), prior, (400, 300)), truth) > 0.95


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0, 0, 50, 1), (0, 0, 50, 40)])
def test_no_mask_is_empty_or_leaves_its_box(box):
    mask = refine_mask(Image.new("RGB", (50, 40)), np.array(box), None, (50, 40))
    assert 0 < mask.sum() == mask[box[1] : box[3], box[0] : box[2]].sum()


def test_outlines_keep_holes_and_separate_parts():
    mask = np.zeros((60, 80), bool)
    mask[5:45, 5:45], mask[15:35, 15:35], mask[40:60, 60:80] = True, False, True
    for polygons in (extract_polygons(mask), [join_polygons(extract_polygons(mask))]):
        assert (
            compute_iou(
                rasterise_polygons([polygon.ravel().tolist() for polygon in polygons], mask.shape), mask
            )
            > 0.9
        )


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "parquet"])
def test_exported_masks_read_back(finished_store, tmp_path, format):
    result = commonsight.open(finished_store)
    out = tmp_path / "set"
    path = result.images.query("category == 0 and rank == 1").path.item()
    result.export(format, out, only=[path], masks=True, main_only=True)
    mask = result.mask(path, 0)
    if format == "coco":
        coco = COCO(out / "annotations.json")
        exported_mask = coco.annToMask(coco.anns[1]) > 0
    elif format == "yolo":
        points = np.loadtxt(next(out.glob("labels/*/*.txt")))[1:].reshape(-1, 2) * mask.shape[::-1]
        exported_mask = rasterise_polygons([points.ravel().tolist()], mask.shape)
    elif format == "voc":
        exported_mask = np.asarray(Image.open(next(out.glob("SegmentationObject/*.png")))) == 1
    else:
        polygons = pd.read_parquet(out / "images.parquet").objects[0][0]["segmentation"]
        exported_mask = rasterise_polygons([polygon.tolist() for polygon in polygons], mask.shape)
    assert compute_iou(exported_mask, mask) > 0.95


def test_one_confident_box_ranks_above_a_more_typical_crowd():
    confident, crowd = compute_box_confidence(np.array([0.95, 0.05, 0.6, 0.5, 0.4]), np.array([0, 2]))
    assert (confident, crowd) == pytest.approx((0.95 * 0.95, 0.6 * 0.5 * 0.6))
    assert (
        apply_box_confidence(np.array(0.7), confident)
        > apply_box_confidence(np.array(0.95), crowd)
        > apply_box_confidence(np.array(0.2), 1)
    )


def test_an_export_says_which_images_have_unboxed_objects_and_can_leave_them_out(store_copy, tmp_path):
    result = commonsight.open(store_copy)
    objects = result.snapshot.objects.query("object == 0")
    path = result.images.query("rank == 1").path.iloc[0]
    doubtful = objects[objects.path == path].assign(object=1, score=0.49, x0=1, y0=2, x1=30, y1=40)
    replace_tables(store_copy, objects=pd.concat([objects, doubtful], ignore_index=True))

    def export_table(name, **options):
        export_result = commonsight.export(store_copy, "yolo", tmp_path / name, **options)
        return pd.read_csv(tmp_path / name / "images.csv", index_col="path"), export_result.notes

    table, notes = export_table("all")
    assert table.index[table.incomplete].tolist() == [path]
    assert any("--complete-only" in note for note in notes)
    assert set(export_table("complete", complete_only=True)[0].index) == set(table.index) - {path}
    threshold = table.confidence.median()
    assert set(export_table("sure", min_confidence=threshold + 1e-4)[0].index) == set(
        table.index[table.confidence > threshold + 1e-4]
    )


@pytest.mark.slow
def test_a_cluster_writes_the_same_export_to_s3(finished_store, bucket, tmp_path):
    commonsight.export(finished_store, "yolo", tmp_path / "set", top=2, masks=True)
    commonsight.export(finished_store, "yolo", f"{bucket}/set", top=2, masks=True, workers=1)
    files = {
        f.relative_to(tmp_path / "set").as_posix(): f.read_bytes()
        for f in (tmp_path / "set").rglob("[!.]*.*")
    }
    assert len(files) == 14
    assert {name: S3FileSystem().cat(f"{bucket}/set/{name}") for name in files} == files
    with pytest.raises(commonsight.UsageError):
        commonsight.export(finished_store, "yolo", f"{bucket}/set")

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou
from scipy.optimize import brentq
from sklearn import metrics as sklearn_metrics

import commonsight
from commonsight import UsageError
from commonsight.evaluation import metrics

BOX = ["x0", "y0", "x1", "y1"]


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_curves_agree_with_scikit_learn_whatever_the_ties(decimals):
    random = np.random.default_rng(decimals)
    positive = random.random(300) < 0.3
    scores = (positive + random.normal(size=300)).round(decimals)
    false_positive_rates, hits, _ = sklearn_metrics.roc_curve(positive, scores)
    precision, recall, _ = sklearn_metrics.precision_recall_curve(positive, scores)

    crossing = brentq(lambda rate: 1 - rate - np.interp(rate, false_positive_rates, hits), 0, 1)
    assert metrics.compute_equal_error_rate(scores, positive) == pytest.approx(crossing)
    assert metrics.compute_roc_area(scores, positive) == pytest.approx(
        sklearn_metrics.roc_auc_score(positive, scores)
    )
    assert metrics.compute_average_precision(scores, positive) == pytest.approx(
        sklearn_metrics.average_precision_score(positive, scores)
    )
    np.testing.assert_allclose(
        metrics.compute_precision_recall(scores, positive), [precision[-2::-1], recall[-2::-1]]
    )


@pytest.mark.parametrize("seed", range(4))
def test_accuracy_is_that_of_the_best_of_all_maps(seed):
    random = np.random.default_rng(seed)
    categories = random.integers(-1, 4, 60)
    labels = random.random((60, 3)) < 0.3

    def score_mapping(mapping):
        pairs = zip(categories, labels, strict=True)
        return np.mean([not row.any() if c < 0 else mapping[c] < 3 and row[mapping[c]] for c, row in pairs])

    assert metrics.compute_accuracy(categories, labels) == pytest.approx(
        max(map(score_mapping, permutations(range(4))))
    )


def test_patch_accuracy_scores_the_most_confident_fifth_and_averages_ties():
    posterior = np.array([1.0, 0.05, *[0.6] * 8])
    assert metrics.compute_patch_accuracy(posterior, np.array([True, True, *[True] * 8])) == 0.5
    assert metrics.compute_patch_accuracy(np.ones(10), np.arange(10) < 3) == pytest.approx(0.3)


def convert_to_xywh(table):
    return np.column_stack([table.x0, table.y0, table.x1 - table.x0, table.y1 - table.y0]).astype(float)


def compute_coco_ap50(truth, detected, by_category):
    ids = {path: number for number, path in enumerate(sorted(set(truth.path)))}

    def build_annotations(table):
        return [
            {"id": n + 1, "image_id": ids[row.path], "category_id": row.kind if by_category else 0}
            | {"bbox": list(box), "area": box[2] * box[3], "iscrowd": 0, "score": getattr(row, "score", 1)}
            for n, (row, box) in enumerate(zip(table.itertuples(), convert_to_xywh(table), strict=True))
        ]

    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in ids.values()],
        "categories": [{"id": n} for n in range(3)],
    }
    coco.dataset["annotations"] = build_annotations(truth.dropna(subset="x0"))
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(build_annotations(detected)), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return 100 * evaluator.stats[1]


@pytest.fixture
def truth(collection):
    table = pd.read_csv(collection.parent / "truth.csv")
    return table.assign(path=[str(collection.parent / path) for path in table.path])


def test_a_store_is_scored_as_other_libraries_score_it(two_object_store, truth, tmp_path):
    result = commonsight.open(two_object_store[0])
    random = np.random.default_rng(0)
    truth = pd.concat([truth, truth.query("label == 'car'").head(5)], ignore_index=True)
    truth[["x0", "x1"]] += random.uniform(-90, 90, (len(truth), 1))
    truth.to_csv(tmp_path / "truth.csv", index=False)
    evaluation = result.evaluate(tmp_path / "truth.csv")

    images = result.images.set_index("path")
    boxed = truth.dropna(subset="x0")
    hits = (
        np.diag(iou(convert_to_xywh(images.loc[boxed.path]), convert_to_xywh(boxed), [0] * len(boxed))) >= 0.5
    )
    assert 20 < evaluation["corloc"] < 90
    assert evaluation["corloc"] == pytest.approx(
        100 * boxed.assign(hit=hits).groupby("path").hit.any().mean()
    )

    kinds = images.category[boxed.path].groupby(boxed.label.to_numpy()).median().astype(int)
    truth["kind"] = truth.label.map(kinds).astype("Int64")
    detected = result.objects.assign(kind=result.objects.category)
    assert evaluation["ap50"] == pytest.approx(compute_coco_ap50(truth, detected, False))
    assert evaluation["ap50_by_category"] == pytest.approx(
        compute_coco_ap50(truth, detected.dropna(subset="kind"), True)
    )

    image_truth = truth.drop_duplicates("path")
    correct = (
        images.category[image_truth.path].fillna(-1).to_numpy() == image_truth.kind.fillna(-1).to_numpy()
    )
    area = sklearn_metrics.roc_auc_score(
        image_truth.label != "background", images.score[image_truth.path].fillna(-1)
    )
    assert (evaluation["accuracy"], evaluation["roc_area"]) == pytest.approx(
        (100 * correct.mean(), 100 * area)
    )


def test_patches_are_scored_against_the_boxes(finished_store, truth, tmp_path):
    truth.to_csv(tmp_path / "right.csv", index=False)
    truth.assign(x0=truth.x0 * 0, y0=truth.y0 * 0, x1=truth.x1 * 0 + 999, y1=truth.y1 * 0 + 999).to_csv(
        tmp_path / "all.csv", index=False
    )
    truth.assign(x0=truth.x0 + 999, x1=truth.x1 + 999).to_csv(tmp_path / "none.csv", index=False)
    correct, everywhere, nowhere = (
        commonsight.evaluate(finished_store, tmp_path / f"{name}.csv")["patch_accuracy"]
        for name in ("right", "all", "none")
    )
    assert everywhere + nowhere == pytest.approx(100)
    assert correct > max(85, everywhere, nowhere)


def test_paths_are_relative_to_the_truth_file_which_may_cover_a_part(edge_case_dataset, tmp_path, run_cli):
    file = edge_case_dataset.directory / "crawl/b/truth.csv"
    file.write_text(
        "path,label\n../0.jpg,house\nA.jpg,fish\n../../=1+1.jpg,fish\nshard.tar/a.jpg,fish\ngone.jpg,fish\n"
    )
    assert commonsight.evaluate(edge_case_dataset.store, file) == {"images": 4, "missing": 1, "accuracy": 100}
    assert "left out 1 image" in run_cli("evaluate", edge_case_dataset.store, "--truth", file)[2]


def test_a_truth_file_from_a_spreadsheet_gives_the_same_figures(collection, finished_store, truth, tmp_path):
    truth["label"] = [label.upper() + " " if row % 2 else label for row, label in enumerate(truth.label)]
    truth.loc[0, "label"] += "."
    truth.loc[2, "label"] = "".join(chr(ord(letter) + 0xFEE0) for letter in truth.label[2])  # full width
    text = truth.rename(columns=str.title).to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (tmp_path / "truth.csv").write_text(f"My labels\r\n\r\n{text};;;;;\r\n", "utf-8-sig")
    clean = commonsight.evaluate(finished_store, collection.parent / "truth.csv")
    assert commonsight.evaluate(finished_store, tmp_path / "truth.csv") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,kind\n{},a", "no column named label"),
        ("path,label\n{},", "line 2: the label is empty"),
        ("path,label\nelsewhere.jpg,a", "names no image in the store"),
        ("path,label", "names no image in the store"),
        ("path,label,xmin,ymin,xmax,ymax\n{},a,1,1,5,5", "no column named x0"),
        ("path,label,x0,y0,x1,y1\n{},a,1,1,5,", "line 2: .* is no box"),
        ("path,label,x0,y0,x1,y1\n{},a,90,90,40,40", "line 2: .* is no box"),
        ("path;label;x0;y0;x1;y1\n{};a;1;1;1,200;40", "line 2: .* is no box"),
        ("path,label,x0,y0,x1,y1\n{},a,0.1,0.1,0.9,0.9", "in pixels"),
    ],
)
def test_a_faulty_truth_file_is_named(finished_store, truth, tmp_path, text, message):
    (tmp_path / "truth.csv").write_text(text.format(truth.path[0]))
    with pytest.raises(UsageError, match=message):
        commonsight.evaluate(finished_store, tmp_path / "truth.csv")

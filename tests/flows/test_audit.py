import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter, ImageOps
from sklearn.linear_model import Ridge

import commonsight
from commonsight import UsageError
from commonsight.base.arrays import normalize_vectors
from commonsight.clustering.graph import Neighbours
from commonsight.clustering.label_check import LabelCheck
from commonsight.datasets.formats.class_directories import infer_labels_from_paths


@pytest.mark.parametrize(
    ("paths", "names", "splits"),
    [
        ("set/cat/1 set/dog/2 set/3", "cat dog -", "- - -"),
        ("set/car/1 set/train/2 set/bus/3", "car train bus", "- - -"),
        ("a.zip/x/Train/train/1 a.zip/x/valid/car/2 a.zip/x/test/3", "train car -", "train val test"),
        ("train/images/cat/deep/1 val/images/dog/2", "cat dog", "train val"),
        ("cat/training/1 cat/testing/2 dog/training/3", "cat cat dog", "train test train"),
        ("seg_train\\sea\\1 seg_test\\wood\\2", "sea wood", "train test"),
        ("set/cat/1 set/cat/2", "cat cat", "- -"),
    ],
)
def test_directories_give_classes_and_splits(paths, names, splits):
    actual = infer_labels_from_paths(pd.Series(paths.split())).replace("", "-")
    assert (actual["name"].tolist(), actual["split"].tolist()) == (names.split(), splits.split())


def test_label_scores_match_a_leave_one_out_vote_and_regression():
    rng = np.random.default_rng(0)
    vectors = normalize_vectors(rng.normal(size=(120, 8)))
    labels = np.eye(3, dtype=bool)[rng.integers(3, size=120)]
    indices = np.arange(120)
    actual = LabelCheck(vectors, labels, indices)(vectors, labels, indices, indices)
    design = np.column_stack([normalize_vectors(vectors - vectors.mean(axis=0)), np.ones(120)])
    neighbours = Neighbours.from_cosines(vectors @ vectors.T - 9 * np.eye(120), 10)
    for image in range(5):
        model = Ridge(fit_intercept=False).fit(np.delete(design, image, 0), np.delete(labels, image, 0))
        votes = np.average(labels[neighbours.nearest[image]], axis=0, weights=neighbours.weights[image])
        scores = (votes + model.predict(design[[image]])[0]) / 2
        assert actual.label_score[image] == pytest.approx(scores[labels[image]][0], abs=1e-4)
        assert actual.other_label_score[image] == pytest.approx(scores[~labels[image]].max(), abs=1e-4)


@pytest.fixture(scope="module")
def faulty_set(collection, finished_store, client, tmp_path_factory):
    """The collection as SPLIT/CLASS/FILE with one fault of each kind, its store, and the expected issues."""
    root = tmp_path_factory.mktemp("spoilt")
    truth = pd.read_csv(collection.parent / "truth.csv").query("~path.str.contains('copy|broken')")
    junk = truth[truth.label == "background"]
    truth = truth[truth.label != "background"]
    first, second, third = sorted(set(truth.label))
    files = {}
    for path, label in zip(truth.path, truth.label, strict=True):
        directory = root / "set" / "train" / label
        directory.mkdir(parents=True, exist_ok=True)
        files.setdefault(label, []).append(shutil.copy(collection.parent / path, directory))
    train = root / "set/train"
    class_files = files[first]
    (root / "set/val" / first).mkdir(parents=True)
    ImageOps.mirror(Image.open(class_files[1])).save(leak := root / "set/val" / first / "mirrored.jpg")
    Image.open(class_files[2]).filter(ImageFilter.GaussianBlur(6)).save(class_files[2])
    conflict = shutil.copy(class_files[3], train / third / "a-longer-name.jpg")
    expected = {
        (str(shutil.move(class_files[0], train / second)), "wrong_label"),
        (str(leak), "leak"),
        (class_files[2], "blurry"),
        (str(conflict), "duplicate"),
        (str(conflict), "wrong_label"),
        (shutil.copy(collection.parent / junk.path.iloc[0], train / first), "outlier"),
    }
    store = shutil.copytree(finished_store, root / "store")
    return root / "set", store, expected, commonsight.audit(root / "set", store, client=client)


def list_issue_keys(issues):
    return set(zip(issues.path, issues.issue, strict=True))


def test_each_fault_is_found_and_nothing_else(faulty_set):
    _, store, expected, issues = faulty_set
    assert list_issue_keys(issues) == expected
    assert issues.score.is_monotonic_decreasing
    pd.testing.assert_frame_equal(pd.read_csv(store / "issues.csv"), issues)
    assert issues.detail[issues.issue == "wrong_label"].str.endswith("but likely car").all()


@pytest.mark.parametrize("form", ["table", "coco"])
def test_a_file_of_labels_gives_the_same_issues(faulty_set, form, run_cli, tmp_path):
    directory, store, expected, _ = faulty_set
    files = sorted(directory.glob("*/*/*"))
    arguments = []
    if form == "table":
        rows = [{"Path": file, "Label": file.parent.name.upper()} for file in files]
        pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", sep=";", index=False)
        arguments = ["--labels", tmp_path / "labels.csv"]
    for split in ("train", "val") * (form == "coco"):
        class_files = [file for file in files if file.parts[-3] == split]
        content = {
            "images": [
                {"id": n, "file_name": f"{file.parent.name}/{file.name}"}
                for n, file in enumerate(class_files)
            ],
            "annotations": [
                {"image_id": n, "category_id": file.parent.name} for n, file in enumerate(class_files)
            ],
            "categories": [{"id": name, "name": name} for name in {file.parent.name for file in class_files}],
        }
        (tmp_path / f"instances_{split}2017.json").write_text(json.dumps(content))
        arguments += ["--labels", tmp_path / f"instances_{split}2017.json"]
    status, out, _ = run_cli(
        "audit", directory, "--store", shutil.copytree(store, tmp_path / "store"), "--json", *arguments
    )
    assert (status, list_issue_keys(pd.DataFrame(json.loads(out)))) == (0, expected)


def test_evaluate_reads_folders_and_coco(finished_store, tmp_path):
    result = commonsight.open(finished_store)
    for format, truth in (("folders", "folders"), ("coco", "coco/annotations.json")):
        count = result.export(format, tmp_path / format).images
        metrics = result.evaluate(tmp_path / truth)
        assert (metrics["images"], metrics["missing"], metrics["accuracy"]) == (count, 0, 100)
    assert metrics["corloc"] == 100


def test_images_with_no_labels_or_a_bad_file_are_refused(collection, store_copy, tmp_path):
    with pytest.raises(UsageError, match="--labels"):
        commonsight.audit(collection, store_copy)
    (tmp_path / "bad.json").write_text('{"images": []}')
    with pytest.raises(UsageError, match="not COCO JSON: it lacks 'categories'"):
        commonsight.audit(collection, tmp_path / "new", tmp_path / "bad.json")
    assert not (tmp_path / "new").exists()


def test_forget_leaves_no_path_in_the_issues(faulty_set, tmp_path):
    _, store, _, issues = faulty_set
    other = issues.detail[issues.issue == "leak"].item().split('"')[1]
    commonsight.forget(store := shutil.copytree(store, tmp_path / "store"), [other, issues.path.iloc[0]])
    text = (store / "issues.csv").read_text()
    assert (other in text, issues.path.iloc[0] in text, "blurry" in text) == (False, False, True)

"""Independent readers get the store's images and boxes back from each export format."""

import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image, ImageOps
from pycocotools.coco import COCO

import commonsight
from commonsight import CommonsightError, UsageError
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.file_names import FileNameAllocator
from commonsight.datasets.formats import EXPORT_FORMATS
from commonsight.datasets.labels import read_matched_labels
from tests.support.stores import FORMULAS, replace_tables

BOX = ["x0", "y0", "x1", "y1"]


def read_origins(out):
    with (out / "images.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


# Each reader yields (source path, image content, [(class name, x0, y0, x1, y1), ...]) for each image.


def read_coco(out):
    coco = COCO(out / "annotations.json")
    for image in coco.imgs.values():
        objects = []
        for annotation in coco.imgToAnns[image["id"]]:
            x, y, width, height = annotation["bbox"]
            objects.append((coco.cats[annotation["category_id"]]["name"], x, y, x + width, y + height))
        file = out / "images" / image["file_name"]
        assert Image.open(file).size == (image["width"], image["height"])
        yield image["path"], file.read_bytes(), objects


def read_yolo(out):
    config = yaml.safe_load((out / "data.yaml").read_bytes())
    source_paths = {origin["file"]: origin["path"] for origin in read_origins(out)}
    for split in ("train", "val"):
        for file in (out / config[split]).iterdir():
            rows = np.loadtxt(out / "labels" / split / f"{file.stem}.txt", ndmin=2)
            corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
            boxes = np.rint(corners * (Image.open(file).size * 2))
            names = [config["names"][int(class_index)] for class_index in rows[:, 0]]
            objects = [(name, *box) for name, box in zip(names, boxes, strict=True)]
            yield source_paths[f"{config[split]}/{file.name}"], file.read_bytes(), objects


def read_voc(out):
    source_paths = {origin["file"]: origin["path"] for origin in read_origins(out)}
    for stem in (out / "ImageSets/Main/trainval.txt").read_text("utf-8").split():
        objects = []
        for element in ElementTree.parse(out / "Annotations" / f"{stem}.xml").iter("object"):
            x0, y0, x1, y1 = (
                int(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            objects.append((element.findtext("name"), x0 - 1, y0 - 1, x1, y1))
        file = f"JPEGImages/{stem}.jpg"
        yield source_paths[file], (out / file).read_bytes(), objects


def read_parquet(out):
    for row in pd.read_parquet(out).itertuples():
        objects = [(record["label"], *(record[corner] for corner in BOX)) for record in row.objects]
        yield row.path, row.image["bytes"], objects


READERS = {"coco": read_coco, "yolo": read_yolo, "voc": read_voc, "parquet": read_parquet}


def compute_mean_error(pixels, expected_image):
    return np.abs(np.asarray(pixels, float) - np.asarray(expected_image)).mean()


@pytest.fixture
def edge_case_result(edge_case_dataset, tmp_path):
    """A writable copy of the store of `edge_case_dataset`."""
    return commonsight.open(shutil.copytree(edge_case_dataset.store, tmp_path / "store"))


@pytest.mark.slow
@pytest.mark.parametrize("format", READERS)
def test_boxes_and_pixels_read_back_with_and_without_exif(
    edge_case_dataset, edge_case_result, tmp_path, format
):
    result = edge_case_result.name(0, 'no: <"a"> & [b] #🐟').name(1, "=yes")
    summary = result.export(format, tmp_path / "set", images="copy")
    assert not any(file.is_symlink() for file in (tmp_path / "set").rglob("*"))

    samples = list(READERS[format](tmp_path / "set"))
    assert sorted(path for path, *_ in samples) == sorted(result.images.query("status == 'ok'").path)
    assert summary.images == len(samples)
    assert summary.objects == sum(len(objects) for *_, objects in samples)
    likely_objects = result.objects.query("object == 0 or score >= 0.5").dropna(subset="category")
    for path, data, objects in samples:
        expected = likely_objects[likely_objects.path == path]
        assert objects == list(expected[["name", *BOX]].itertuples(index=False, name=None))
        without_exif = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)[..., ::-1]
        with_exif = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for pixels in (without_exif, with_exif):
            assert compute_mean_error(pixels, edge_case_dataset.upright_images[path.removeprefix("./")]) < 6


@pytest.mark.slow
def test_class_directories_copy_by_default_and_link_or_crop_on_request(
    edge_case_dataset, edge_case_result, tmp_path
):
    def export_files(image_mode):
        out = tmp_path / str(image_mode)
        edge_case_result.export("folders", out, images=image_mode, main_only=True)
        return {origin["path"]: out / origin["file"] for origin in read_origins(out)}

    copies, links, crops = map(export_files, (None, "link", "crop"))
    assert links["crawl/1.jpg"].readlink() == edge_case_dataset.directory / "crawl/1.jpg"
    assert not any(file.is_symlink() for file in copies.values())
    for image in edge_case_result.images.query("status == 'ok'").itertuples():
        assert links[image.path].parent.name == crops[image.path].parent.name == f"category-{image.category}"
        assert links[image.path].read_bytes() == copies[image.path].read_bytes()
        box = [int(getattr(image, corner)) for corner in BOX]
        expected_crop = edge_case_dataset.upright_images[image.path.removeprefix("./")].crop(box)
        assert compute_mean_error(Image.open(crops[image.path]), expected_crop) < 10


@pytest.mark.slow
def test_a_duplicate_is_in_the_split_of_its_original(edge_case_result, tmp_path):
    edge_case_result.export("yolo", tmp_path / "set", duplicates=True, validation=0.5)
    table = pd.DataFrame(read_origins(tmp_path / "set")).set_index("path")

    pairs = {(table.split[f"crawl/{n}.jpg"], table.split[f"crawl/copy-of-{n}.jpg"]) for n in range(8)}
    assert pairs == {("train", "train"), ("val", "val")}
    assert all(
        file.startswith(f"images/{split}/") for file, split in zip(table.file, table.split, strict=True)
    )
    originals = table[~table.index.str.contains("copy-of")]
    assert originals.groupby("label").split.value_counts().tolist() == [8] * 4


@pytest.mark.slow
def test_file_names_like_formulas_are_escaped_and_still_resolve(
    edge_case_dataset, edge_case_result, tmp_path
):
    edge_case_result.name(0, "=SUM(A1)").export("yolo", tmp_path / "set")
    store, directory = edge_case_dataset.store, edge_case_dataset.directory
    for file in (store / "results.csv", store / "objects.csv", tmp_path / "set/images.csv"):
        rows = list(csv.DictReader(io.StringIO(file.read_text("utf-8"))))
        assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]
        assert {directory / name for name in FORMULAS} <= {directory / row["path"] for row in rows}


def test_a_file_name_with_semicolons_is_quoted_in_every_table(collection, fake_store_copy, client, tmp_path):
    original = commonsight.open(fake_store_copy).images.query("status == 'ok'").path.iloc[0]
    path = shutil.copyfile(original, tmp_path / "a;=1+1;b.jpg")
    result = commonsight.discover(path, fake_store_copy, client=client)
    result.export("yolo", tmp_path / "set", duplicates=True)
    for file in (fake_store_copy / "results.csv", tmp_path / "set/images.csv"):
        assert f'"{path}",' in file.read_text()


def test_filters_select_the_expected_images(fake_store_copy, tmp_path, run_cli):
    result = commonsight.open(fake_store_copy).name(0, "pet").name(1, "pet")
    ok = result.images.query("status == 'ok'")
    threshold = float(ok.query("category == 2 and rank == 5").score.item())

    def export_paths(*options):
        file = tmp_path / "set.parquet"
        command = ["export", fake_store_copy, "--format", "parquet", "--out", file, "--overwrite"]
        status, _, _ = run_cli(*command, *options)
        assert status == 0
        return set(pd.read_parquet(file).path)

    pets = ok.query("category < 2")
    others = ok.query("category == 2")
    assert export_paths() == set(ok.path)
    assert export_paths("--category", "Pet") == set(pets.path)
    assert export_paths("--category", 0, "--category", 1) == set(pets.path)
    assert export_paths("--exclude", "pet") == set(others.path)
    assert export_paths("--min-score", threshold) == set(ok.path[ok.score >= threshold])
    assert export_paths("--min-score", f"2={threshold}") == {*pets.path, *others.query("rank <= 5").path}
    assert export_paths("--top", 3) == {*pets.nlargest(3, "score").path, *others.query("rank <= 3").path}
    assert result.export("coco", tmp_path / "coco").classes == ["pet", "category-2"]
    assert result.export("coco", tmp_path / "zero", categories=0).images == (ok.category == 0).sum()


def test_an_image_includes_its_likely_objects_of_exported_categories(two_object_store, tmp_path):
    store, image_path = two_object_store

    def export_labels(**options):
        commonsight.export(store, "coco", tmp_path / "set", overwrite=True, **options)
        [objects] = [objects for path, _, objects in read_coco(tmp_path / "set") if path == image_path]
        return [name for name, *_ in objects]

    assert export_labels() == ["category-0", "category-1"]
    for options in ({"main_only": True}, {"exclude": 1}, {"min_object_score": 0.6}):
        assert export_labels(**options) == ["category-0"]


def test_a_single_coco_file_has_its_images_in_a_sibling_directory(fake_store, tmp_path):
    summary = commonsight.export(fake_store, "coco", tmp_path / "set.json")
    names = {image["file_name"] for image in COCO(tmp_path / "set.json").imgs.values()}
    assert names == {file.name for file in (tmp_path / "set-images").glob("*.jpg")}
    assert len(names) == summary.images


@pytest.mark.parametrize("image_mode", ["copy", "link"])
def test_rearranged_class_directories_resolve_to_the_source_images(fake_store, tmp_path, image_mode):
    out = tmp_path / "set"
    commonsight.export(fake_store, "folders", out, images=image_mode, duplicates=True)
    origins = {origin["file"]: origin["path"] for origin in read_origins(out)}
    expected = {path: Path(file).parent.name for file, path in origins.items()}
    moved_file = next(file for file in origins if file.startswith("category-0/"))
    (out / moved_file).rename(out / "category-1" / Path(moved_file).name)
    expected[origins[moved_file]] = "category-1"
    unrelated_file = out / "category-2" / Path(moved_file).name
    Image.new("RGB", (9, 9)).save(unrelated_file)

    images = Snapshot.open(str(fake_store)).images
    labels = read_matched_labels(str(out), images)
    matched = labels[labels.image >= 0]
    assert dict(zip(images.path.iloc[matched.image], matched.name, strict=True)) == expected
    assert labels.path[labels.image < 0].tolist() == [str(unrelated_file)]


def test_parquet_by_default_has_locators_and_no_images(fake_store, tmp_path):
    summary = commonsight.export(fake_store, "parquet", tmp_path / "set.parquet")
    table = pd.read_parquet(tmp_path / "set.parquet")
    assert "image" not in table
    assert sum(Path(locator).is_file() for locator in table.locator) == summary.images > 0


@pytest.mark.parametrize("name", ["../../up", "/etc/x", "..", "a\\..\\b", "CON", "-rf", "猫" * 100])
def test_no_class_name_writes_outside_the_output_directory(fake_store_copy, tmp_path, name):
    out = tmp_path / "deep/er/set"
    commonsight.open(fake_store_copy).name(0, name).export("folders", out, top=2)
    files = list(tmp_path.rglob("*.jpg"))
    assert len(files) == 6
    assert {file.parent.parent for file in files} == {out}


def test_file_names_are_distinct_in_any_letter_case():
    allocator = FileNameAllocator()
    names = [allocator.allocate(text) for text in ["a", "A", "a-2", "a?", "", "?", "nul", "a"]]
    assert len({name.lower() for name in names}) == len(names)
    assert names[:2] == ["a", "A-2"]


def test_overwrite_is_required_and_keeps_user_files(fake_store, tmp_path):
    out = tmp_path / "set"
    commonsight.export(fake_store, "folders", out)
    (out / "best.pt").write_text("trained")
    with pytest.raises(UsageError, match="--overwrite"):
        commonsight.export(fake_store, "folders", out, categories=1)
    assert (out / "category-0").exists()

    commonsight.export(fake_store, "folders", out, categories=1, top=2, overwrite=True)
    expected_names = {".commonsight-export", "best.pt", "category-1", "images.csv"}
    assert {file.name for file in out.iterdir()} == expected_names
    assert len(list((out / "category-1").iterdir())) == 2


def test_overwrite_never_replaces_a_source(collection, fake_store):
    contents = {file: file.read_bytes() for file in collection.parent.rglob("*.*")}
    with pytest.raises(UsageError, match="which the store reads"):
        commonsight.export(fake_store, "coco", collection.parent, overwrite=True)
    assert {file: file.read_bytes() for file in collection.parent.rglob("*.*")} == contents


def test_missing_and_changed_images_are_skipped_and_an_outage_keeps_the_previous_export(
    collection, fake_store_copy, tmp_path, run_cli
):
    sources = shutil.copytree(collection, tmp_path / "sources")
    images = Snapshot.open(str(fake_store_copy)).images
    locators = images.locator.str.replace(str(collection), str(sources))
    replace_tables(fake_store_copy, images=images.assign(locator=locators))
    missing_path, changed_path = images.query("status == 'ok'").path[:2]
    (sources / Path(missing_path).name).unlink()
    Image.new("RGB", (9, 9)).save(sources / Path(changed_path).name)

    out = tmp_path / "set"
    status, output, errors = run_cli("export", fake_store_copy, "--format", "voc", "--out", out, "--json")
    assert status == 0
    assert set(json.loads(output)["skipped"]) == {missing_path, changed_path}
    assert "missing" in errors
    assert "has changed" in errors

    previous_files = sorted(out.rglob("*"))
    shutil.rmtree(sources)
    with pytest.raises(CommonsightError, match="nothing was exported"):
        commonsight.export(fake_store_copy, "voc", out, overwrite=True)
    assert sorted(out.rglob("*")) == previous_files


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("yolo", {"categories": "unicorn"}, "no category 'unicorn'; the store has 0, 1, 2"),
        ("yolo", {"min_score": 50}, "from 0 to 1"),
        ("yolo", {"min_score": 1}, "nothing to export"),
        ("yolo", {"top": 0}, "at least 1"),
        ("yolo", {"validation": 20}, "fraction"),
        ("yolo", {"images": "crop"}, "--format folders"),
        ("folders", {"masks": True}, "--masks needs --format coco, yolo, voc or parquet"),
        ("csv", {}, f"--format must be one of {', '.join(EXPORT_FORMATS)}, not 'csv'"),
    ],
)
def test_invalid_options_write_nothing(fake_store, tmp_path, format, options, message):
    with pytest.raises(UsageError, match=message):
        commonsight.export(fake_store, format, tmp_path / "set", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["groups", "nearest"])
def test_off_topic_images_can_be_exported(fake_store, tmp_path, mode):
    images = commonsight.open(fake_store).snapshot.images.set_index("path")
    off_topic = images[images.status == "off_topic"]
    assert len(off_topic) > 0
    commonsight.export(fake_store, "parquet", tmp_path / "set.parquet", off_topic=mode)
    labels = pd.read_parquet(tmp_path / "set.parquet").set_index("path").label
    assert len(labels) == (images.status == "ok").sum() + len(off_topic)
    expected_labels = {
        "groups": "off-topic-" + off_topic.subcategory.astype(str),
        "nearest": "category-" + off_topic.nearest.astype(str),
    }
    assert labels[off_topic.index].tolist() == expected_labels[mode].tolist()

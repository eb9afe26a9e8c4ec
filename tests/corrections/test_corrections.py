"""Recording corrections, reading them from files, and learning from them."""

import json
import shutil
import threading

import pandas as pd
import pytest

import commonsight
from commonsight import UsageError, edits
from commonsight.catalog.snapshot import Snapshot
from commonsight.corrections.log import Edit, append_edit, read_corrections
from commonsight.edits.reading import read_edit
from commonsight.flows import update
from commonsight.storage.lock import lock_store

BOX = ["x0", "y0", "x1", "y1"]


def get_lowest_ranked_path(store, category):
    images = commonsight.open(store).images
    members = images[(images["category"] == category) & (images["status"] == "ok")]
    return members.nlargest(1, "rank")["path"].item()


def select_rows(table, path, columns):
    """Return `columns` of the rows with the file name of `path`, whichever directory the file is in now."""
    has_file_name = table["path"].str.endswith(path.rpartition("/")[2])
    return table.loc[has_file_name, columns].to_numpy().tolist()


@pytest.mark.slow
def test_corrections_appear_in_all_outputs_and_survive_moves_and_refits(
    collection, client, run_cli, tmp_path
):
    project = tmp_path / "project"
    store = project / "store"
    shutil.copytree(collection, project / "images")
    commonsight.discover(project / "images", store, client=client, features="fake")
    initial_images = commonsight.name(store, 1, "kept").images
    moved = get_lowest_ranked_path(store, 0)
    dropped = get_lowest_ranked_path(store, 2)
    junk = initial_images.query("status == 'off_topic'").path.iloc[0]
    height = initial_images.height[initial_images.path == moved].item()
    labels_file = tmp_path / "fixes.csv"
    labels_file.write_text(
        f"Path;Label;x0;y0;x1;y1\n{moved};KEPT;1;2;30;40\n{moved};2;5;6;70;9999\n"
        f"{dropped};background\n{junk};Odd one\n"
    )
    result = commonsight.correct(store, labels_file, client=client)
    assert result.corrections.summary.tolist() == ["Corrected 3 images from fixes.csv"]

    def assert_corrected(store):
        images = pd.read_csv(store / "results.csv")
        objects = pd.read_csv(store / "objects.csv")
        assert select_rows(images, moved, ["name", *BOX]) == [["kept", 1, 2, 30, 40]]
        assert select_rows(objects, moved, ["category", *BOX]) == [[1, 1, 2, 30, 40], [2, 5, 6, 70, height]]
        assert select_rows(images, dropped, ["status", "reason"]) == [["off_topic", "you dropped it"]]
        assert select_rows(images, junk, ["status", "name"]) == [["ok", "Odd one"]]
        for _, ranks in images.query("status == 'ok'").groupby("category")["rank"]:
            assert sorted(ranks) == list(range(1, len(ranks) + 1))

    assert_corrected(store)
    result.export("parquet", tmp_path / "set.parquet", off_topic="nearest")
    exported = pd.read_parquet(tmp_path / "set.parquet").set_index("path")
    assert exported.label[moved] == "kept"
    assert len(exported.objects[moved]) == 2
    assert dropped not in exported.index

    project = project.rename(tmp_path / "elsewhere")
    store = project / "store"
    commonsight.discover(project / "images", store, client=client, refit=True, seed=3)
    assert_corrected(store)
    assert "Corrected 3 images" in run_cli("correct", store, "--history")[1]
    undone = commonsight.correct(store, undo=True, client=client)
    assert undone.corrections.undone.tolist() == [True, False]
    assert not undone.images.corrected.any()
    assert undone.categories[["category", "name"]].to_numpy().tolist() == [[0, ""], [1, "kept"], [2, ""]]


@pytest.mark.slow
def test_a_few_labels_recategorise_other_images_and_report_them(
    store_copy, collection, true_labels, client, run_cli, tmp_path
):
    commonsight.discover(collection, store_copy, client=client, granularity=0.01)
    labels = (
        true_labels[true_labels != "background"]
        .groupby(true_labels)
        .tail(2)
        .rename_axis("path")
        .reset_index()
    )
    labels.to_csv(tmp_path / "labels.csv", index=False)
    status, out, _ = run_cli("correct", store_copy, tmp_path / "labels.csv", "--json", "--workers", 1)
    images = commonsight.open(store_copy).images.query("status == 'ok'")
    assert images["name"].tolist() == true_labels[images.path].tolist()
    assert (status, {row["path"] for row in json.loads(out)["moved"]}) == (
        0,
        set(images.path[~images.corrected]),
    )
    assert commonsight.correct(store_copy, undo=True, client=client).categories["name"].tolist() == [""]


@pytest.mark.slow
def test_merges_splits_and_drops_survive_a_refit(store_copy, collection, client):
    result = commonsight.open(store_copy)
    initial_categories = result.images.category
    result.correct(merge=[0, 2], client=client).correct(drop=1, client=client)
    assert result.categories[["category", "images"]].to_numpy().tolist() == [[0, 32]]
    result = commonsight.discover(collection, store_copy, client=client, refit=True, seed=1)
    assert result.images.category.equals(initial_categories.replace({2: 0, 1: pd.NA}))

    subcategories = result.images.query("status == 'ok'").subcategory
    result.correct(split=0, client=client)
    assert (
        result.images.category[subcategories.index].factorize()[0].tolist()
        == subcategories.factorize()[0].tolist()
    )
    assert len(result.categories) > 1
    assert set(result.categories["name"]) == {""}


@pytest.mark.slow
def test_a_correction_during_a_run_is_saved_visible_and_learned(
    store_copy, collection, client, monkeypatch, caplog
):
    first, second = (
        pd.DataFrame({"path": [get_lowest_ranked_path(store_copy, category)], "label": "background"})
        for category in (0, 1)
    )
    with lock_store(Snapshot.open(str(store_copy)).store):
        thread = threading.Thread(target=commonsight.correct, args=(store_copy, first))
        thread.start()
        thread.join()
    assert "corrections are saved" in caplog.text
    assert commonsight.open(store_copy).categories.images.tolist() == [15, 16, 16]

    def predict_after_an_edit(*arguments):
        snapshot = Snapshot.open(str(store_copy))
        if len(snapshot.corrections.edits) == 1:
            append_edit(snapshot.store, read_edit(snapshot, second))
        return predict(*arguments)

    predict = update.predict_shards
    monkeypatch.setattr(update, "predict_shards", predict_after_an_edit)
    assert not commonsight.discover(collection, store_copy, client=client).snapshot.has_pending_edits
    assert (pd.read_csv(store_copy / "results.csv").reason == "you dropped it").sum() == 2


def test_only_changed_rows_of_an_edited_results_csv_are_corrections(finished_store, tmp_path):
    snapshot = Snapshot.open(str(finished_store))
    table = pd.read_csv(finished_store / "results.csv").astype(object)
    file = tmp_path / "edited.csv"
    table.to_csv(file, index=False)
    assert read_edit(snapshot, str(file)).summary == "Corrected 0 images from edited.csv"
    member_rows = table.index[(table.category == 0) & (table.status == "ok")]
    junk = table.index[table.status == "off_topic"][0]
    changes = [
        (member_rows[0], "category", 2),
        (member_rows[1], "status", "Off topic"),
        (member_rows[2], "name", "fox"),
        (member_rows[3], "x0", 0),
        (junk, "status", "ok"),
    ]
    for row, column, value in changes:
        table.loc[row, column] = value
    table.to_csv(file, index=False, sep=";")
    edit = read_edit(snapshot, str(file))
    digests = snapshot.images.digest
    assert edit.labels == {
        digests[member_rows[0]]: 2,
        digests[member_rows[1]]: -1,
        digests[member_rows[2]]: "fox",
        digests[junk]: snapshot.images.nearest[junk],
    }
    labelled = read_edit(
        snapshot, commonsight.open(finished_store).images.loc[member_rows[:1]].assign(label="fox")
    )
    assert (labelled.labels, labelled.boxes) == ({digests[member_rows[0]]: "fox"}, {})
    assert {digest: boxes[0].x0 for digest, boxes in edit.boxes.items()} == {digests[member_rows[3]]: 0}


@pytest.mark.parametrize("file_name_template", ["{}", "images/default/{}", "/data/upload/1/0a1b2c3d-{}"])
def test_a_coco_export_round_trips_through_an_annotation_tool(
    edge_case_dataset, file_name_template, tmp_path
):
    result = commonsight.open(edge_case_dataset.store)
    result.export("coco", tmp_path / "set")
    content = json.loads((tmp_path / "set/annotations.json").read_text())
    paths = {image["id"]: image["path"] for image in content["images"]}
    content["images"] = [
        {"id": image["id"], "file_name": file_name_template.format(image["file_name"])}
        for image in content["images"]
    ]
    for annotation in content["annotations"]:
        annotation["bbox"] = [value + 0.3 for value in annotation["bbox"]]
    changed = next(
        annotation
        for annotation in content["annotations"]
        if paths[annotation["image_id"]] == "shard.tar/a.jpg"
    )
    changed |= {"bbox": [3, 4, 50, 60], "category_id": 3 - changed["category_id"]}
    (tmp_path / "back.json").write_text(json.dumps(content))

    edit = read_edit(result.snapshot, str(tmp_path / "back.json"))
    digest = result.snapshot.images.set_index("path").digest["shard.tar/a.jpg"]
    assert edit.labels == {digest: changed["category_id"] - 1}
    assert edit.boxes == {digest: [(3, 4, 53, 64, changed["category_id"] - 1)]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("{},9,,,,", "no category 9"),
        ("{},0,900,0,950,10", "is empty in an image"),
        ("x.jpg,0,,,,", "no readable image"),
    ],
)
def test_an_invalid_table_records_nothing(store_copy, rows, message, tmp_path):
    (tmp_path / "bad.csv").write_text(
        "path,label,x0,y0,x1,y1\n" + rows.format(get_lowest_ranked_path(store_copy, 0))
    )
    with pytest.raises(UsageError, match=message):
        commonsight.correct(store_copy, tmp_path / "bad.csv")
    assert commonsight.open(store_copy).corrections.empty


def test_the_log_replays_in_order_and_an_undo_can_be_undone(store_copy):
    store = Snapshot.open(str(store_copy)).store
    append_edit(store, Edit("", labels={"a": 1, "b": 1}))
    merged = append_edit(store, Edit("", group_labels={"a": 2, "c": 2}))
    assert read_corrections(store).labels == {"a": 2, "b": 1}
    undone = append_edit(store, Edit("", undone_edit_id=merged))
    assert (read_corrections(store).labels, read_corrections(store).group_labels) == ({"a": 1, "b": 1}, {})
    append_edit(store, edits.undo_edit(Snapshot.open(str(store_copy)), undone))
    assert read_corrections(store).group_labels == {"a": 2, "c": 2}


def test_forget_removes_an_image_from_the_log(store_copy):
    snapshot = Snapshot.open(str(store_copy))
    images = snapshot.images.query("rank == 16")
    append_edit(snapshot.store, edits.label_images(snapshot, images, "background"))
    commonsight.forget(store_copy, images.path.iloc[0])
    assert list(read_corrections(snapshot.store).labels) == images.digest[1:].tolist()


def test_export_only_accepts_paths_a_table_or_a_file(finished_store, tmp_path):
    result = commonsight.open(finished_store)
    best = result.images.query("rank <= 2")
    (tmp_path / "list.txt").write_text("\n".join(best.path))
    for only in (best, best.path.tolist(), tmp_path / "list.txt"):
        result.export("parquet", tmp_path / "set.parquet", only=only, overwrite=True)
        assert pd.read_parquet(tmp_path / "set.parquet").path.tolist() == best.path.tolist()
    with pytest.raises(UsageError, match=r"x\.jpg is not in the store"):
        result.export("parquet", tmp_path / "other.parquet", only=["x.jpg"])

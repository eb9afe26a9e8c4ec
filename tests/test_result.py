import base64
import io
import re
import subprocess
import sys
from random import Random
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import commonsight
from commonsight import CommonsightError, UsageError
from commonsight.synthetic import draw_image


@pytest.fixture(scope="module")
def result(finished_store):
    return commonsight.open(finished_store)


def test_the_tables_are_those_of_the_csv_files(result, finished_store):
    assert isinstance(result, commonsight.Result)
    for table, file in [(result.images, "results.csv"), (result.objects, "objects.csv")]:
        stored = pd.read_csv(finished_store / file, dtype=dict(table.dtypes))
        pd.testing.assert_frame_equal(table[stored.columns], stored.fillna({"name": ""}))
    assert result.counts["images"] == len(result.images) == 54
    assert result.counts["duplicate"] == result.counts["unreadable"] == 1


def test_the_tree_holds_the_categories_and_each_node_is_its_children(result):
    tree = result.tree
    images = result.images.query("status == 'ok'")
    assert tree.images.groupby(tree.parent).sum().tolist() == tree.images[tree.granularity.notna()].tolist()
    for node in tree.itertuples():
        assert images.leaf.between(node.first_leaf, node.last_leaf).sum() == node.images
    largest = tree.groupby("category").images.max()
    assert largest.tolist() == result.categories.images.tolist()
    assert ((tree.granularity < 1) == tree.category.isna()).all()


def test_similar_is_an_exact_search_of_the_embeddings(result):
    images, vectors = result.images, result.embeddings
    readable = (images.status != "unreadable").to_numpy()
    assert np.isnan(vectors[~readable]).all()
    query = images.index[images.status == "ok"][5]
    distances, rows = (
        NearestNeighbors(n_neighbors=53, metric="cosine").fit(vectors[readable]).kneighbors(vectors[[query]])
    )
    expected = pd.Series(1 - distances[0], images.path[readable].iloc[rows[0]]).drop(images.path[query])

    matches = result.similar(images.path[query], top=1000)
    assert matches.similarity.is_monotonic_decreasing
    assert dict(zip(matches.path, matches.similarity, strict=True)) == pytest.approx(dict(expected), abs=1e-5)
    assert result.similar(images.path[query], top=3).equals(matches.head(3))


def test_similar_takes_an_image_from_outside_or_from_a_tar(edge_case_dataset, tmp_path):
    result = commonsight.open(edge_case_dataset.store)
    fish = result.images.set_index("path").category["shard.tar/a.jpg"]
    draw_image("fish", Random(99))[0].save(tmp_path / "new.png")
    for query in (tmp_path / "new.png", "shard.tar/a.jpg"):
        assert result.similar(query, top=8).category.tolist() == [fish] * 8

    [best] = result.similar(edge_case_dataset.directory / "crawl/3.jpg", top=1).itertuples()
    assert (best.path, best.similarity) == ("crawl/copy-of-3.jpg", pytest.approx(1))


def test_similar_names_what_is_wrong_with_its_image(result, collection):
    for image, message in [
        ("nowhere.jpg", "does not exist"),
        (collection, "single image"),
        (collection / "0-broken.jpg", "HTML"),
    ]:
        with pytest.raises(UsageError, match=message):
            result.similar(image)


def test_a_mask_lies_on_the_object(result, collection):
    fractions = []
    for row in pd.read_csv(collection.parent / "truth.csv").dropna().head(12).itertuples():
        mask = result.mask(collection.parent / row.path)
        assert mask.shape[::-1] == Image.open(collection.parent / row.path).size
        assert not (result.mask(collection.parent / row.path, 0) & ~mask).any()
        fractions.append(mask[int(row.y0) : int(row.y1), int(row.x0) : int(row.x1)].sum() / mask.sum())
    assert np.median(fractions) > 0.75
    with pytest.raises(UsageError, match="could not be read"):
        result.mask(collection / "0-broken.jpg")


def test_names_can_be_changed_merged_and_removed(store_copy):
    commonsight.name(store_copy, 0, " pet ")
    commonsight.name(store_copy, "1", "pet")
    assert commonsight.name(store_copy, "pet", "animal").categories["name"].tolist() == [
        "animal",
        "animal",
        "",
    ]
    images = commonsight.name(store_copy, 1, "").images
    assert set(images.category[images["name"] == "animal"]) == {0}
    for category, name in [(9, "x"), (0, "two\nlines"), (0, "x" * 101)]:
        with pytest.raises(UsageError):
            commonsight.name(store_copy, category, name)


def test_a_result_renders_in_a_notebook(result, store_copy):
    def decode_data_url(text):
        return base64.b64decode(re.search('base64,([^"]+)', text)[1])

    svg = decode_data_url(commonsight.name(store_copy, 0, "<Fahrräder> & 猫")._repr_html_()).decode()
    assert any("0: <Fahrräder> & 猫, " in text for text in ElementTree.fromstring(svg).itertext())
    sheet = Image.open(io.BytesIO(decode_data_url(svg)))
    rows = np.array_split(np.asarray(sheet.convert("HSV"))[..., 1], 3)
    assert all(row.mean() > 30 for row in rows)
    assert "3 categories in 54 images" in repr(result)


def test_to_fiftyone_says_what_to_install(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "fiftyone", None)
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    with pytest.raises(CommonsightError, match="fiftyone extra"):
        result.to_fiftyone()


def test_reading_a_table_leaves_no_thread_that_could_abort_the_exit(finished_store):
    script = f"""
import commonsight, psutil, pyarrow.parquet
result = commonsight.open({str(finished_store)!r})
before = psutil.Process().num_threads()
assert len(result.images)
print(psutil.Process().num_threads() - before)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"


def test_results_csv_has_the_present_names_and_an_edited_one_is_kept(store_copy, collection, caplog):
    run = commonsight.name(store_copy, 1, "=cat").snapshot.run
    table = pd.read_csv(store_copy / "results.csv")
    assert table["name"].notna().equals(table.category == 1)
    assert set(table["name"].dropna()) == {"'=cat"}
    assert commonsight.discover(collection, store_copy).snapshot.run == run
    assert not caplog.messages

    edited = table.assign(note="mine").to_csv(index=False)
    (store_copy / "results.csv").write_text(edited)
    commonsight.name(store_copy, 1, "dog")
    [edited_copy] = store_copy.glob("results-edited-*.csv")
    assert (edited_copy.read_text(), str(edited_copy) in caplog.text) == (edited, True)

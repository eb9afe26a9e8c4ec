import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import commonsight
from commonsight.base.arrays import normalize_vectors
from commonsight.queries.ranking import parse_engine_ranks
from commonsight.topics import reranking

NUMBERS = [*range(1, 9), *range(10, 40)]


@pytest.mark.parametrize(
    "pattern",
    [
        "{n}.jpg",
        "Image_{n}.jpg",
        "{n:06}.jpg",
        "{n}.kitten-20{m}.jpg",
        "cat_2024_{n}.jp2",
        "q9/a{n}.png",
        "{n}_{h}.jpg",
        "{h}_{n}.jpg",
    ],
)
def test_the_engines_number_is_found_in_a_name(pattern):
    paths = [pattern.format(n=n, m=n * 7 % 97, h=hashlib.md5(bytes([n])).hexdigest()[:10]) for n in NUMBERS]
    assert parse_engine_ranks(paths).tolist() == NUMBERS


@pytest.mark.parametrize(
    "pattern",
    [
        "{h}.jpg",
        "{h:.10}.jpg",
        "cat-{a}.jpg",
        "{a}_800x600.jpg",
        "IMG_202401{n:02}.jpg",
        "photo-{big}.jpg",
        "{n}/{a}.jpg",
    ],
)
def test_other_names_give_no_order(pattern):
    digests = [hashlib.md5(bytes([n])).hexdigest() for n in NUMBERS]
    paths = [
        pattern.format(n=n, h=h, a=chr(0x430 + n), big=int(h[:5], 16))
        for n, h in zip(NUMBERS, digests, strict=True)
    ]
    assert np.isnan(parse_engine_ranks(paths)).all()


def test_an_unnumbered_file_among_numbered_ones_has_no_rank():
    np.testing.assert_equal(parse_engine_ranks(["2.jpg", "cover.jpg", "1.jpg"]), [2, np.nan, 1])


@pytest.mark.parametrize("separation", [1.5, 3, 20])
def test_the_first_results_beat_a_larger_and_tighter_topic_of_junk(separation):
    random = np.random.default_rng(0)
    relevant = np.arange(130) < 40
    centres = normalize_vectors(random.normal(size=(2, 64)))
    vectors = normalize_vectors(
        centres[1 * relevant] + random.normal(size=(130, 64)) * np.where(relevant, 0.12, 0.08)[:, None]
    )
    positions = np.argsort(np.argsort(random.normal(size=130) - separation * relevant))
    assert average_precision_score(relevant, reranking.score_by_similarity(vectors, positions)) > 0.99


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_very_short_lists_keep_their_order(count):
    relevance = reranking.score_by_similarity(np.eye(count, 4, dtype=np.float32), np.arange(count))
    assert np.argsort(-relevance).tolist() == list(range(count))


@pytest.mark.parametrize("method", ["guided", "average"])
def test_a_list_is_reranked_and_every_input_gets_a_rank(collection, store_copy, client, tmp_path, method):
    truth = pd.read_csv(collection.parent / "truth.csv")
    truth["path"] = [str(collection.parent / path) for path in truth.path]
    noise = np.random.default_rng(1).normal(size=len(truth))
    truth = truth.iloc[np.argsort(noise - 1.2 * (truth.label == "car"))]
    (tmp_path / "results.txt").write_text("\n".join(truth.path))
    truth.assign(label=np.where(truth.label == "car", "good", "junk"))[["path", "label"]].to_csv(
        tmp_path / "truth.csv", index=False
    )

    commonsight.rerank(tmp_path / "results.txt", store_copy, method=method, client=client)
    ranking = pd.read_csv(store_copy / "ranking.csv")
    assert list(ranking) == ["path", "rank", "engine_rank", "score"]
    assert ranking["rank"].tolist() == list(range(1, len(truth) + 1))
    assert ranking.sort_values("engine_rank").path.tolist() == truth.path.tolist()
    assert ranking.score.dropna().is_monotonic_decreasing
    assert ranking.path.iloc[-1].endswith("broken.jpg")

    metrics = commonsight.evaluate(store_copy, tmp_path / "truth.csv")
    engine = average_precision_score(truth.label == "car", -np.arange(len(truth)))
    assert metrics["engine_ap"] == pytest.approx(100 * engine)
    assert metrics["ap"] > (99 if method == "guided" else metrics["engine_ap"] + 5)


@pytest.mark.slow
def test_rerank_warns_if_there_is_no_engine_order(collection, tmp_path, run_cli):
    (tmp_path / "images").mkdir()
    for letter, file in zip("abcdefgh", sorted(collection.iterdir()), strict=False):
        shutil.copy(file, tmp_path / "images" / f"{letter}.jpg")
    status, out, errors = run_cli(
        "rerank", tmp_path / "images", "--store", tmp_path / "store", "--workers", 1, "--json"
    )
    assert status == 0
    assert "give no order" in errors
    assert [(row["rank"], row["engine_rank"]) for row in json.loads(out)] == [(n, None) for n in range(1, 9)]

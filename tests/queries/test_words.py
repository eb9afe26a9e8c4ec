"""The second network: its towers, names, search, and classes from words or examples."""

import shutil
from random import Random

import numpy as np
import pandas as pd
import pytest

import commonsight
from commonsight import UsageError
from commonsight.base.arrays import normalize_vectors
from commonsight.datasets.class_names import read_classes
from commonsight.settings import ModelSettings, RuntimeSettings, parse_options
from commonsight.storage.store import Store
from commonsight.storage.weights import create_siglip
from commonsight.synthetic import draw_collection, draw_image
from commonsight.vision.encoders.siglip import towers
from commonsight.vision.encoders.siglip.encoder import IDENTITY, PROMPT, load_vocabulary

ENCODER = create_siglip(RuntimeSettings())


@pytest.mark.slow
def test_both_towers_on_every_engine_agree_with_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from commonsight.vision.encoders.engines import gpu

    image = draw_image("fish", Random(0))[0]
    texts = ["Café au_lait", "a very long text " * 30]
    checkpoint = {"pretrained_model_name_or_path": IDENTITY.repository, "revision": IDENTITY.revision}
    prompts = [PROMPT.format(" ".join(text.lower().replace("_", " ").split())) for text in texts]
    tokens = transformers.AutoTokenizer.from_pretrained(**checkpoint)(
        prompts, padding="max_length", max_length=64, truncation=True
    )
    pixels = torch.tensor(np.asarray(image.resize((224, 224), 2)) / 127.5 - 1).float().permute(2, 0, 1)
    with torch.inference_mode():
        expected = transformers.AutoModel.from_pretrained(**checkpoint)(
            torch.tensor(tokens["input_ids"]), pixels[None]
        )
    np.testing.assert_allclose(ENCODER.encode_text(texts), expected.text_embeds, atol=1e-4)
    assert next(ENCODER.encode([image])) @ expected.image_embeds[0].numpy() > 0.97  # It may be in int8.
    [(actual,)] = gpu.Network(towers.ImageTower(ENCODER.load_checkpoint()), "cpu")(
        [(towers.extract_patch_pixels(image),)]
    )
    np.testing.assert_allclose(
        towers.AttentionPooling(ENCODER.load_checkpoint())(actual), expected.image_embeds[0], atol=1e-4
    )


@pytest.mark.slow
def test_the_vocabularys_vectors_are_those_of_its_words():
    terms, vectors = load_vocabulary()
    assert len(terms) == len(set(terms)) == len(vectors) > 3_000
    assert np.vecdot(ENCODER.encode_text(terms[::1_500]), normalize_vectors(vectors[::1_500])).min() > 0.99


def test_classes_come_from_a_list_a_text_or_a_file(tmp_path):
    (tmp_path / "classes.txt").write_text("\ufeffdog\r\n\r\n sea lion \r\nDog\r\n")
    for source in (["dog", "sea lion"], "dog, sea lion,", "dog;sea lion", str(tmp_path / "classes.txt")):
        assert read_classes(source) == ["dog", "sea lion"]
    with pytest.raises(UsageError, match="cannot read"):
        read_classes("clases.txt")
    with pytest.raises(UsageError, match="do not work with --features sift"):
        ModelSettings(features="sift", classes=["dog"])


def test_only_a_new_store_of_high_quality_is_fused():
    request, _ = parse_options({"quality": "high"})
    assert request.resolve_model_settings({}).fused
    assert not request.resolve_model_settings(ModelSettings(quality="high").to_stored()).fused
    request, _ = parse_options({"quality": "high", "fuse": False})
    assert not request.resolve_model_settings({}).fused


@pytest.fixture(scope="module")
def indexed_store(tmp_path_factory, client):
    """Six each of three kinds, in a store that a search has indexed, and each path's kind."""
    root = tmp_path_factory.mktemp("indexed")
    images = draw_collection(root, 6, junk=0, flaws=False)
    assert commonsight.discover(images, root / "store", client=client).snapshot.manifest.embeddings is None
    truth = pd.read_csv(root / "truth.csv")
    kinds = truth.label.set_axis(f"{root}/" + truth.path)
    actual = commonsight.search("a house", root / "store", top=6, client=client)
    assert list(actual) == ["path", "similarity", "status", "category", "name"]
    assert set(kinds[actual.path]) == {"house"}
    return images, root / "store", kinds


@pytest.fixture
def indexed_copy(indexed_store, tmp_path):
    return indexed_store[0], shutil.copytree(indexed_store[1], tmp_path / "store"), indexed_store[2]


def group_names_by_kind(images, kinds):
    return images.groupby(images.path.map(kinds))["name"].unique().map(" | ".join).to_dict()


@pytest.mark.slow
def test_suggestions_are_marked_keep_the_users_names_and_merge_no_class(indexed_copy, tmp_path):
    _, store, kinds = indexed_copy
    numbers = commonsight.open(store).images.groupby(lambda row: kinds.iloc[row]).category.first()
    commonsight.name(store, int(numbers["house"]), "home")
    result = commonsight.name(store, auto=True)
    actual = group_names_by_kind(pd.read_csv(store / "results.csv"), kinds)
    assert actual["house"] == "home"
    assert "fish" in actual["fish"]
    assert result.categories.set_index("category").suggested[numbers].tolist() == [True, True, False]

    result = commonsight.name(store, auto=True, vocabulary="home")
    assert sorted(result.export("yolo", tmp_path / "set").classes) == [
        "home",
        *sorted(f"home {n}" for n in numbers[:2]),
    ]


@pytest.mark.slow
def test_a_store_with_no_index_is_named_from_a_few_images_even_without_their_files(
    indexed_copy, tmp_path, client
):
    images = draw_collection(tmp_path / "gone", 3, kinds=("car",), junk=0, flaws=False)
    commonsight.discover(images, tmp_path / "plain", client=client)
    shutil.rmtree(images)
    result = commonsight.name(tmp_path / "plain", vocabulary=["fish", "car"], client=client)
    assert (result.categories["name"].tolist(), result.snapshot.manifest.embeddings) == (["car"], None)


@pytest.mark.slow
def test_classes_name_their_images_and_no_others_and_last(indexed_copy, client, tmp_path):
    images, store, kinds = indexed_copy
    blocks = Store(str(store)).get_fingerprints("embeddings")
    result = commonsight.discover(images, store, client=client, classes="Fish, house")
    assert group_names_by_kind(result.images, kinds) == {"car": "", "fish": "Fish", "house": "house"}
    assert (result.counts["ok"], result.changes.described) == (18, 0)
    assert Store(str(store)).get_fingerprints("embeddings") == blocks

    new_images = draw_collection(tmp_path / "more", 1, seed=4, kinds=("fish",), junk=0, flaws=False)
    assert result.classify(new_images, client=client)["name"].tolist() == ["Fish"]
    assert commonsight.discover(new_images, store, client=client).images["name"].iloc[-1] == "Fish"

    changed = commonsight.discover(images, store, client=client, classes=["car", "house", "fish"])
    assert group_names_by_kind(changed.images, kinds) == {"car": "car", "fish": "Fish", "house": "house"}
    assert changed.snapshot.manifest.bank_key == result.snapshot.manifest.bank_key


@pytest.mark.slow
def test_forget_keeps_the_others_vectors_without_the_weights(indexed_copy, tmp_path):
    _, store, kinds = indexed_copy
    previous_scores = commonsight.search("a fish", store, top=99).set_index("path").similarity
    forgotten_path = kinds.index[0]
    commonsight.forget(store, forgotten_path, text_weights=tmp_path / "nowhere")
    new_scores = commonsight.search("a fish", store, top=99).set_index("path").similarity
    pd.testing.assert_series_equal(new_scores, previous_scores.drop(forgotten_path), atol=1e-5)


@pytest.mark.slow
def test_the_query_puts_its_images_first(indexed_copy, client):
    images, store, kinds = indexed_copy
    assert set(kinds[commonsight.rerank(images, store, query="car", client=client).path[:6]]) == {"car"}


def test_similar_takes_several_images(finished_store, true_labels):
    pair = [true_labels.index[true_labels == kind][0] for kind in ("fish", "house")]
    actual = commonsight.similar(pair, finished_store, top=31)
    assert set(true_labels[actual.path]) == {"fish", "house"}
    assert not set(pair) & set(actual.path)


@pytest.mark.slow
def test_examples_from_outside_or_inside_need_no_second_network(
    collection, store_copy, true_labels, client, tmp_path
):
    for kind in ("fish", "car"):
        draw_collection(tmp_path / "drawn" / kind, 2, seed=8, kinds=(kind,), junk=0, flaws=False)
    settings = {"client": client, "text_weights": tmp_path / "nowhere"}
    result = commonsight.discover(collection, store_copy, examples=tmp_path / "drawn", **settings)
    expected = {"background": "", "car": "car", "fish": "fish", "house": ""}
    assert group_names_by_kind(result.images, true_labels) == expected
    assert (len(result.images), len(result.categories), result.changes.described) == (54, 3, 0)

    shutil.rmtree(tmp_path / "drawn")
    assert (
        group_names_by_kind(
            commonsight.discover(collection, store_copy, refit=True, **settings).images, true_labels
        )
        == expected
    )
    pd.DataFrame({"path": true_labels.index[true_labels == "house"][:2], "label": "Home"}).to_csv(
        table := tmp_path / "e.csv"
    )
    assert (
        group_names_by_kind(
            commonsight.discover(collection, store_copy, examples=table, **settings).images, true_labels
        )["house"]
        == "Home"
    )

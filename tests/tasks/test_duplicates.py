"""Duplicates, families and flags."""

import io
import shutil
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from scipy.spatial.distance import cdist

import commonsight
from commonsight.base.arrays import normalize_vectors
from commonsight.base.tables import pack_binary_column
from commonsight.catalog.tables import write_partition
from commonsight.datasets.splits import assign_splits, build_split_notes
from commonsight.execution.partitions import Partitioner, partitioned
from commonsight.storage.manifest import write_manifest
from commonsight.storage.store import Store
from commonsight.synthetic import draw_image, objects
from commonsight.tasks.deduplicate import search
from commonsight.tasks.deduplicate.measure import compute_flags, measure_thumbnails
from commonsight.vision import candidates
from commonsight.vision.families import (
    COPY,
    RELATED,
    SAME_FRAME,
    UNRELATED,
    Grouping,
    RelationCache,
    group_related_images,
)
from commonsight.vision.previews import create_previews


def draw_scene(seed, size=(400, 300)):
    """Return an image with detail everywhere, like a photograph."""
    random = Random(seed)
    image = Image.new("RGB", size, "grey")
    canvas = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 150):
        x = random.uniform(0, size[0])
        y = random.uniform(0, size[1])
        radius = random.uniform(4, 18)
        colour = tuple(level + random.randrange(60) for level in [random.randrange(180)] * 3)
        canvas.regular_polygon((x, y, radius), random.randint(3, 6), random.uniform(0, 90), colour)
    return image


def compress_jpeg(image, quality=85):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def paste_object(image, kind, random, side):
    sprite = ImageOps.contain(objects.KINDS[kind](random), (side, side))
    image = image.copy()
    image.paste(sprite, (random.randrange(image.width - side), random.randrange(image.height - side)), sprite)
    return image


def draw_text(image, text, position=(60, 120), size=50, colour="white"):
    ImageDraw.Draw(image := image.copy()).text(position, text, colour, ImageFont.load_default(size))
    return image


CHANGES = {
    "smaller": (COPY, lambda image: image.resize((133, 100))),
    "squeezed": (COPY, lambda image: image.resize((224, 224))),
    "compressed": (COPY, lambda image: compress_jpeg(image, 30)),
    "brighter": (COPY, lambda image: ImageEnhance.Brightness(image).enhance(1.3)),
    "other colour": (SAME_FRAME, lambda image: Image.merge("RGB", image.split()[::-1])),
    "watermarked": (SAME_FRAME, lambda image: draw_text(image, "PREVIEW")),
    "an animal appears": (SAME_FRAME, lambda image: paste_object(image, "fish", Random(0), 45)),
    "mirrored": (RELATED, ImageOps.mirror),
    "turned": (RELATED, lambda image: image.rotate(90, expand=True)),
    "cropped": (RELATED, lambda image: image.crop((70, 10, 390, 250))),
    "mirrored and cropped": (RELATED, lambda image: ImageOps.mirror(image.crop((0, 50, 300, 290)))),
    "letterboxed": (RELATED, lambda image: ImageOps.expand(image, (30, 80), "white")),
    "another picture": (UNRELATED, lambda image: draw_scene(9)),
}


def compute_relations(images):
    return RelationCache([create_previews(compress_jpeg(image))[0] for image in images])


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_gives_its_relation(change):
    expected, transform = CHANGES[change]
    assert compute_relations([draw_scene(0), transform(draw_scene(0))])(0, 1) == expected


def test_a_common_frame_and_watermark_relate_nothing():
    assert (
        compute_relations([draw_text(ImageOps.expand(draw_scene(seed), 30), "PREVIEW") for seed in (0, 1)])(
            0, 1
        )
        == UNRELATED
    )


def test_one_object_before_different_walls_is_no_family():
    images = [Image.new("RGB", (400, 300), wall) for wall in ("#333", "#ccc")]
    for image in images:
        image.paste(draw_scene(0, (160, 160)), (120, 70))
    assert compute_relations(images)(0, 1) == UNRELATED


def test_a_slow_pan_does_not_chain():
    wide = draw_scene(0, (1_400, 300))
    count = 21
    frames = [wide.crop((50 * step, 0, 50 * step + 400, 300)) for step in range(count)]
    empty_grouping = Grouping(np.full(count, -1), np.full(count, -1), np.zeros(count, bool))
    pairs = np.column_stack([np.arange(1, count), np.arange(count - 1)])
    actual = group_related_images(compute_relations(frames), pairs, empty_grouping, np.ones(count, bool))
    assert (actual.originals == -1).all()
    assert np.abs(actual.representatives - np.arange(count)).max() <= 4
    assert len(set(actual.representatives)) <= 6


def test_no_turn_or_mirroring_changes_a_spectrum():
    signature = create_previews(draw_scene(0))[1]
    rotations = [np.rot90(array, turns) for array in (signature, signature.T) for turns in range(4)]
    spectra = normalize_vectors(
        candidates.compute_spectra(np.stack([*rotations, create_previews(draw_scene(1))[1]]))
    )
    np.testing.assert_allclose(spectra[:8] @ spectra[0], 1, atol=1e-4)
    assert spectra[8] @ spectra[0] < 0.5


@pytest.mark.parametrize(("compared_count", "rows"), [(0, 1_000), (70, 1_000), (149, 40), (1, 40), (70, 40)])
def test_candidates_across_blocks_and_cells_are_those_of_a_plain_search(
    compared_count, rows, monkeypatch, tmp_path
):
    monkeypatch.setattr(search, "_BLOCK_SIZE", 32)
    monkeypatch.setattr(partitioned, "PARTITION_ROWS", rows)
    rng = np.random.default_rng(0)
    indices = np.arange(150)
    vectors = rng.permutation(np.repeat(rng.normal(size=(50, 64)), 3, axis=0) + rng.normal(0, 0.1, (150, 64)))
    sketches = pack_binary_column(
        candidates.compute_sketches(vectors, rng.integers(256, size=(150, 16, 16))), np.arange(151)
    )
    digests = [f"{position:032}" for position in indices]
    order = search.PENDING_ORDER * (indices >= compared_count)
    with Partitioner(Store(str(tmp_path))) as partitioner:
        partitioner.set_row_count(150)
        images = partitioner.from_frame(pd.DataFrame({"digest": digests, "order": order, "sketch": sketches}))
        actual = (
            search.find_candidate_pairs(images, 150 - compared_count).gather().astype(int).to_numpy().tolist()
        )
    expected = np.argwhere(np.tril(cdist(vectors, vectors, "cosine") < 0.1, -1))
    assert sorted(actual) == expected[expected[:, 0] >= compared_count].tolist()


def test_the_nearest_strings_of_bits_are_those_that_scipy_finds():
    bits = np.random.default_rng(0).integers(2, size=(2_500, 128), dtype=np.uint8)
    nearest = candidates.find_nearest_pivots(*np.split(np.packbits(bits, axis=1), [50]), 3)
    assert (nearest == cdist(bits[:50], bits[50:], "hamming").argsort(kind="stable")[:, :3]).all()


DEGRADATIONS = {
    "blurry": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "dark": lambda image: image.point(lambda level: level // 5),
    "bright": lambda image: image.point(lambda level: 205 + level // 5),
    "small": lambda image: image.resize((80, 60)),
    "flat": lambda image: image.point(lambda level: 110 + level // 8),
}


@pytest.mark.parametrize("flag", DEGRADATIONS)
def test_a_poor_image_is_flagged_unless_all_are_like_it(flag):
    def list_flags(images):
        measures = measure_thumbnails([create_previews(image)[0] for image in images])
        table = pd.DataFrame(measures, columns=["sharpness", "darkest", "lightest"]).assign(blank=False)
        table[["width", "height"]] = [image.size for image in images]
        return compute_flags(table, table).fillna("").tolist()

    good = [draw_scene(seed) for seed in range(5)]
    assert list_flags([DEGRADATIONS[flag](good[0]), *good]) == [flag, *[""] * 5]
    assert list_flags(list(map(DEGRADATIONS[flag], good))) == [""] * 5


def test_no_split_divides_a_family_and_a_large_one_is_noted():
    images = pd.DataFrame({"digest": [f"{n * 37 % 100:02}" for n in range(100)], "label": ["a", "b"] * 50})
    images["family"] = pd.array([n // 4 if n < 40 else 99 if n % 2 else None for n in range(100)], "Int64")
    images["head"] = images.groupby("family")["digest"].transform("first")
    images["split"] = assign_splits(images, 0.2)
    assert (images.groupby("family")["split"].nunique() == 1).all()
    assert images["split"][images["family"] == 99].iloc[0] == "train"
    validation_counts = images.query("split == 'val'")["label"].value_counts()
    assert 8 <= validation_counts["a"] <= 22
    assert build_split_notes(images, 0.2) == [
        "30 of the 50 images of b are one family, which stays on one side, "
        f"so {validation_counts['b']} are held out"
    ]


@pytest.fixture(scope="module")
def store_with_copies(finished_store, client, tmp_path_factory):
    """The collection's store, with copies of a junk image, two invoices, and a dark and a mirrored fish."""
    root = tmp_path_factory.mktemp("mixed")
    directory = root / "more"
    directory.mkdir()
    store = shutil.copytree(finished_store, root / "store")
    fish = draw_image("fish", Random(5))[0]
    form = draw_text(
        ImageOps.expand(draw_scene(3, (800, 300)), (0, 0, 0, 800), "white"), "Total", (60, 900), 16, "black"
    )
    images_by_name = {
        name: transform(draw_scene(0)) for name, (relation, transform) in CHANGES.items() if relation
    }
    images_by_name |= {
        "original": draw_scene(0).resize((440, 330)),
        "fish": fish,
        "mirrored fish": ImageOps.mirror(fish),
    }
    images_by_name |= {
        f"invoice {total}": draw_text(form, total, (120, 900), 16, "black") for total in ("18.00", "73.00")
    }
    images_by_name["dark fish"] = draw_image("fish", Random(6))[0].point(lambda level: level // 4)
    for name, image in images_by_name.items():
        image.save(directory / f"{name}.jpg", quality=90)
    return directory, commonsight.discover(directory, store, client=client)


def index_by_name(result):
    return result.images.set_index(result.images.path.str.extract(r"([^/]*)\.jpg")[0])


def test_copies_are_duplicates_and_relatives_are_a_family_but_no_category(store_with_copies):
    result = store_with_copies[1]
    images = index_by_name(result)
    for name, (relation, _) in CHANGES.items():
        if relation:
            assert images.family[name] == images.family["original"], name
            assert (images.duplicate_of[name] == images.path["original"]) == (relation == COPY), name
    assert len(result.categories) == 3
    assert images.family["fish"] == images.family["mirrored fish"] != images.family["original"]


def test_invoices_that_differ_in_two_digits_are_both_kept(store_with_copies):
    invoices = index_by_name(store_with_copies[1]).loc[["invoice 18.00", "invoice 73.00"]]
    assert invoices.duplicate_of.isna().all()
    assert invoices.family.nunique(dropna=False) == invoices.family.nunique() == 1


def test_a_flagged_image_ranks_last_and_can_be_left_out(store_with_copies, tmp_path):
    result = store_with_copies[1]
    images = index_by_name(result)
    dark = images.loc["dark fish"]
    assert (dark["flags"], dark["rank"]) == ("dark", images["rank"][images.category == dark.category].max())
    for flag_names, is_exported in (("blurry", True), (["DARK"], False), ("all", False)):
        result.export(
            "parquet", tmp_path / "set.parquet", exclude_flags=flag_names, overwrite=True, validation=0.5
        )
        exported = pd.read_parquet(tmp_path / "set.parquet")
        assert (dark.path in exported.path.tolist()) == is_exported
        assert exported.groupby("family")["split"].nunique().max() == 1


@pytest.mark.slow
def test_a_store_without_measures_is_deduplicated_again_without_extraction(
    store_with_copies, client, tmp_path
):
    directory, result = store_with_copies
    snapshot = commonsight.open(shutil.copytree(result.store, tmp_path / "store")).snapshot
    old = snapshot.images.drop(
        columns=["sharpness", "darkest", "lightest", "head", "same_frame", "family", "flags"]
    )
    old.loc[old.path.str.endswith("/watermarked.jpg"), "original"] = old.digest[
        old.path.str.endswith("/original.jpg")
    ].item()
    tables = snapshot.manifest.tables | {"images": [write_partition(snapshot.store, old)]}
    write_manifest(snapshot.store, replace(snapshot.manifest, tables=tables))
    second_result = commonsight.discover(directory, tmp_path / "store", client=client)
    assert second_result.changes.described == 0
    columns = ["path", "status", "duplicate_of", "flags"]
    pd.testing.assert_frame_equal(second_result.images[columns], result.images[columns])
    assert second_result.images.family.isna().equals(result.images.family.isna())


def test_a_family_survives_the_removal_of_its_representative(store_with_copies, tmp_path):
    result = commonsight.open(shutil.copytree(store_with_copies[1].store, tmp_path / "store"))
    stored = result.snapshot.images
    head = stored["head"][stored.path.str.endswith("/turned.jpg")].item()
    result.forget(stored.path[stored.digest == head].tolist())
    assert head not in set(result.snapshot.images["head"])
    assert (
        index_by_name(result).family[["turned", "mirrored", "watermarked", "cropped"]].nunique(dropna=False)
        == 1
    )
    assert pd.notna(index_by_name(result).family["turned"])


@pytest.mark.slow
def test_a_fixed_cameras_frames_are_grouped_by_what_appears_in_them(client, tmp_path):
    random = Random(0)
    kinds = ["fish", "house"] * 6
    (tmp_path / "frames").mkdir()
    for camera in range(2):
        for frame, kind in enumerate(kinds):
            paste_object(draw_scene(camera), kind, random, 150).save(
                tmp_path / f"frames/{camera}-{frame:02}.jpg"
            )
    images = commonsight.discover(tmp_path / "frames", tmp_path / "store", client=client).images.sort_values(
        "path"
    )
    assert images.family.factorize()[0].tolist() == [0] * 12 + [1] * 12
    assert images.category.factorize()[0].tolist() == [0, 1] * 12

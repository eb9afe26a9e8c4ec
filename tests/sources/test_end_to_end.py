"""Each kind of source, end to end through `discover` and `classify`."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from s3fs import S3FileSystem

import commonsight
from tests.support.samples import encode_image, make_tar, make_zip, write_files

BOX = ["x0", "y0", "x1", "y1"]


def read_results(store):
    return pd.read_csv(f"{store}/results.csv", index_col="path")


@pytest.mark.slow
def test_mixed_sources_give_the_same_results_as_a_directory(
    collection, fake_store, client, http_server, working_directory
):
    files = [(path.name, path.read_bytes()) for path in sorted(collection.iterdir())]
    http_server.pages = {f"/{name}": data for name, data in files[3::4]}
    base_url = http_server.url.replace("//", "//me:hush@")
    urls = [f"{base_url}{page}?token=hush" for page in [*http_server.pages, "/gone.jpg"]]
    write_files(working_directory, {"a.tar": make_tar(files[::4]), "more/b.tgz": make_tar(files[1::4], "gz")})
    write_files(working_directory, {"more/c.zip": make_zip(files[2::4]), "urls.txt": "\n".join(urls)})

    commonsight.discover(
        ["*.tar", "more", "urls.txt"], "more/store", client=client, features="fake", allow_private_hosts=True
    )

    results, expected = (
        read_results(store).rename(lambda path: path.rpartition("/")[2])
        for store in ("more/store", fake_store)
    )
    assert results.loc["gone.jpg", "reason"] == "HTTP 404 Not Found"
    results = results.drop("gone.jpg").sort_index()
    pd.testing.assert_frame_equal(results[["category", *BOX]], expected.sort_index()[["category", *BOX]])
    assert not any(
        b"hush" in file.read_bytes()
        for file in (working_directory / "more/store").rglob("*")
        if file.is_file()
    )


@pytest.mark.slow
def test_every_encoding_of_an_image_gets_the_same_category_and_box(
    collection, finished_store, client, working_directory
):
    expected = read_results(finished_store)
    path = expected[expected["rank"] == 1].index[0]
    image = Image.open(path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    encodings = {
        "turned.JPG": encode_image(image.rotate(90, expand=True), exif=exif, quality=95),
        "cmyk.jpg": encode_image(image.convert("CMYK"), quality=95),
        "short.png": encode_image(image, progressive=True, quality=95)[:-5],
        "lossless.webp": encode_image(image, "WEBP", lossless=True),
        "a.tiff": encode_image(image, "TIFF"),
    }
    write_files(working_directory, encodings)
    predictions = commonsight.classify(".", finished_store, client=client)
    assert predictions["category"].tolist() == [expected.loc[path, "category"]] * len(encodings)
    assert (predictions[BOX] - expected.loc[path, BOX]).abs().max(axis=None) <= 0.1 * max(image.size)


@pytest.mark.slow
def test_source_and_store_may_both_be_on_s3(collection, bucket, working_directory):
    s3 = S3FileSystem(use_listings_cache=False)
    files = [(path.name, path.read_bytes()) for path in sorted(collection.iterdir())]
    s3.pipe(
        {f"{bucket}/a.tar": make_tar(files[5:]), **{f"{bucket}/{name}": data for name, data in files[:5]}}
    )
    command = [sys.executable, "-m", "commonsight", "discover", bucket, "--store", f"{bucket}/store"]
    subprocess.run([*command, "--workers", "1", "--shard-size", "32", "--features", "fake"], check=True)

    results = pd.read_csv(io.BytesIO(s3.cat(f"{bucket}/store/results.csv")))
    assert (len(results), results["category"].nunique()) == (len(files), 3)
    assert list(working_directory.iterdir()) == []
    assert commonsight.discover(bucket, f"{bucket}/store").changes.added == 0


@pytest.mark.slow
def test_in_memory_images_give_the_same_results_as_their_file(finished_store):
    result = commonsight.open(finished_store)
    path = result.images.query("rank == 1").path.iloc[0]
    image = Image.open(path)
    predictions = result.classify(
        [path, image, np.asarray(image), np.asarray(image) / 255, Path(path).read_bytes()]
    )
    assert len(predictions) == 5
    assert predictions.category.nunique() == 1
    assert (
        predictions[BOX].max() - predictions[BOX].min()
    ).max() <= 3  # A JPEG file may be decoded at a reduced size.
    assert result.similar(np.asarray(image), top=1).path.item() == path


@pytest.mark.slow
def test_pandas_series_or_frame_of_paths_is_a_source(collection, client, working_directory):
    paths = pd.Series([*map(str, sorted(collection.glob("0-*"))[:6]), "gone.jpg", None])
    for source in (paths, paths.to_frame("File_Path")):
        images = commonsight.discover(source, "store", client=client, features="fake").images
        assert sorted(images.path) == sorted(paths.dropna())
        assert images.query("status == 'unreadable'").path.tolist() == ["gone.jpg"]


@pytest.mark.slow
def test_orientation_in_xmp_or_png_text_is_applied_and_not_exported(collection, client, working_directory):
    upright_images = [Image.open(path).crop((0, 0, 220, 160)) for path in sorted(collection.glob("0-*"))[:6]]
    rotated_images = [image.rotate(90, expand=True) for image in upright_images]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    png_info = PngInfo()
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    png_info.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n")
    files = {
        "0.jpg": encode_image(rotated_images[0], xmp=xmp),
        "1.png": encode_image(rotated_images[1], "PNG", pnginfo=png_info),
    }
    files |= {
        "2.webp": encode_image(rotated_images[2], "WEBP", xmp=xmp),
        **{f"{index}.jpg": encode_image(upright_images[index]) for index in (3, 4, 5)},
    }
    write_files(working_directory / "crawl", files)
    result = commonsight.discover("crawl", "store", client=client, features="fake", categories=1)
    assert result.export("coco", "set", off_topic="nearest").images == 6
    for file in (working_directory / "set/images").iterdir():
        for exported_image in (Image.open(file), ImageOps.exif_transpose(Image.open(file))):
            assert np.abs(np.asarray(exported_image, float) - upright_images[int(file.stem[-1])]).mean() < 6

"""Commands work on a store that is on S3."""

import re
import shutil

import pandas as pd
import pytest
from pycocotools.coco import COCO
from s3fs import S3FileSystem

import commonsight
from commonsight.catalog.snapshot import Snapshot
from commonsight.errors import CommonsightError
from commonsight.storage.store import Store
from commonsight.synthetic import draw_collection
from tests.support.stores import replace_tables, write_report

FIRST_PAGE_PATTERN = r'"pages": \["(\w+)"'

pytestmark = pytest.mark.slow


def test_naming_search_and_export_work_with_store_and_images_on_s3(
    collection, fake_store_copy, bucket, tmp_path
):
    local = commonsight.open(fake_store_copy)
    images = Snapshot.open(str(fake_store_copy)).images
    replace_tables(
        fake_store_copy, images=images.assign(locator=images.locator.str.replace(str(collection), bucket))
    )
    shutil.rmtree(fake_store_copy / "report")
    s3 = S3FileSystem(use_listings_cache=False)
    s3.pipe({f"{bucket}/{file.name}": file.read_bytes() for file in collection.iterdir()})
    s3.put(str(fake_store_copy), f"{bucket}/store", recursive=True)

    remote = commonsight.name(f"{bucket}/store", 0, "pet")
    write_report(remote.snapshot)
    assert b"pet" in s3.cat(f"{bucket}/store/report/names.js")
    page = s3.cat(remote.report).decode()
    assert s3.exists(f"{bucket}/store/report/data/{re.search(FIRST_PAGE_PATTERN, page)[1]}.js")

    query = local.images.query("status == 'ok'").path.iloc[0]
    assert remote.similar(query).path.equals(local.similar(query).path)

    remote.export("coco", tmp_path / "set", categories="pet")
    exported = COCO(tmp_path / "set/annotations.json").imgs.values()
    assert len(exported) == local.categories.images[0]
    for image in exported:
        assert (tmp_path / "set/images" / image["file_name"]).read_bytes() == (
            collection / image["file_name"]
        ).read_bytes()


def test_a_multipart_upload_is_atomic(bucket):
    store = Store(f"{bucket}/store")
    chunks = [bytes([number]) * 2**22 for number in range(3)]
    store.write("results.csv", iter(chunks))

    def generate_chunks_then_fail():
        yield from chunks[::-1]
        raise CommonsightError("interrupted")

    with pytest.raises(CommonsightError, match="interrupted"):
        store.write("results.csv", generate_chunks_then_fail())
    assert b"".join(store.stream("results.csv")) == b"".join(chunks)
    assert store.read("results.csv", 2**22 - 1, 2**22 + 1) == b"\0\1"


def test_corrections_work_on_a_store_on_s3(bucket, tmp_path, client):
    images = draw_collection(tmp_path, 4, kinds=("fish", "house"), junk=0, flaws=False)
    commonsight.discover(images, tmp_path / "store", client=client, features="fake", shard_size=8)
    store = f"{bucket}/store"
    S3FileSystem(use_listings_cache=False).put(str(tmp_path / "store"), store, recursive=True)
    path = str(min(images.iterdir()))
    result = commonsight.correct(store, pd.DataFrame({"path": [path], "label": "background"}), workers=1)
    assert not result.snapshot.has_pending_edits
    assert pd.read_csv(f"{store}/results.csv").set_index("path").reason[path] == "you dropped it"

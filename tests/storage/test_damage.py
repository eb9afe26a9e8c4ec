"""Damaged stores, invalid store URLs, and sources with transient failures."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

import commonsight
from commonsight.errors import CommonsightError, UsageError
from commonsight.storage.blocks import DamagedError, read_block
from commonsight.storage.manifest import read_manifest
from commonsight.storage.store import Store
from tests.support.processes import find_free_port


@pytest.fixture
def updated_store(crawl, tmp_path):
    return shutil.copytree(crawl.updated_store, tmp_path / "updated")


def find_largest_chunk(store, key):
    return max((store / key).glob("*/0*"), key=lambda path: path.stat().st_size)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def corrupt_silently(path):
    """Flip a bit but preserve the modification time, so that the file's fingerprint does not change."""
    status = path.stat()
    flip_bit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [("shards", os.remove), ("shards", flip_bit), ("findings", truncate_file), ("models", os.remove)],
)
@pytest.mark.slow
def test_damaged_chunk_raises_on_read_and_is_rebuilt(crawl, updated_store, client, kind, damage):
    key = min(
        key for key in read_manifest(Store(str(updated_store))).collect_block_keys() if key.startswith(kind)
    )
    damage(find_largest_chunk(updated_store, key))
    with pytest.raises(DamagedError, match=key):
        read_block(Store(str(updated_store)), key)
    assert commonsight.discover(crawl.batches, updated_store, client=client).changes.rebuilt == 1
    crawl.assert_finished(updated_store)


@pytest.mark.slow
def test_silent_corruption_is_repaired_by_the_run_that_reads_it(crawl, crawl_store, client, caplog):
    key = min(read_manifest(Store(str(crawl_store))).shards)
    corrupt_silently(find_largest_chunk(crawl_store, key))
    commonsight.discover(crawl.batches, crawl_store, client=client)
    assert f"{key} is damaged" in caplog.text
    crawl.assert_finished(crawl_store)


@pytest.mark.slow
def test_silent_corruption_is_repaired_when_only_the_report_reads_it(crawl, updated_store, client):
    corrupt_silently(next((updated_store / "shards").glob("*/thumbnail/0*")))
    shutil.rmtree(updated_store / "report")
    assert commonsight.discover(crawl.batches, updated_store, client=client).changes.rebuilt == 1
    crawl.assert_finished(updated_store)
    assert (updated_store / "report/index.html").exists()


@pytest.mark.slow
def test_refit_verifies_every_block(crawl, updated_store, client):
    corrupt_silently(next((updated_store / "shards").glob("*/signature/0*")))
    assert commonsight.discover(crawl.batches, updated_store, client=client, refit=True).changes.rebuilt == 1
    crawl.assert_finished(updated_store)


def test_damaged_view_and_missing_objects_table_are_rewritten(crawl, updated_store, client):
    truncate_file(updated_store / "results.csv")
    (updated_store / read_manifest(Store(str(updated_store))).tables["objects"][0]).unlink()
    commonsight.discover(crawl.batches, updated_store, client=client)
    crawl.assert_finished(updated_store)


@pytest.mark.parametrize("damaged_file", ["manifest", "images"])
def test_unrecoverable_damage_is_reported_and_the_store_is_unchanged(crawl, updated_store, damaged_file):
    name = (
        "manifest.json"
        if damaged_file == "manifest"
        else read_manifest(Store(str(updated_store))).tables["images"][0]
    )
    truncate_file(updated_store / name)
    fingerprints = Store(str(updated_store)).get_fingerprints("")
    with pytest.raises(CommonsightError, match=name):
        commonsight.discover(crawl.batches, updated_store)
    assert {**Store(str(updated_store)).get_fingerprints(""), ".lock": ""} == {**fingerprints, ".lock": ""}


def test_garbage_collection_keeps_foreign_files(crawl, updated_store):
    (updated_store / "models/notes.txt").write_text("mine")
    commonsight.discover(crawl.batches, updated_store)
    assert (updated_store / "models/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_missing_or_empty_source_removes_no_images(crawl, client, tmp_path):
    source = shutil.copytree(crawl.batches[0], tmp_path / "disk")
    commonsight.discover(source, tmp_path / "store", client=client, features="fake")
    results = (tmp_path / "store/results.csv").read_bytes()
    shutil.rmtree(source)
    for _ in ("missing", "empty"):
        with pytest.raises(UsageError, match="disk"):
            commonsight.discover(source, tmp_path / "store", client=client)
        source.mkdir(exist_ok=True)
    assert (tmp_path / "store/results.csv").read_bytes() == results


@pytest.mark.slow
def test_urls_are_retried_after_a_server_outage(crawl, crawl_store, client, tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        is_unavailable = True

        def do_GET(self):
            if not self.is_unavailable:
                return super().do_GET()
            self.send_response(503)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=crawl.batches[1])) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/2-00{number}.jpg" for number in (1, 2)]
        (tmp_path / "urls.txt").write_text("\n".join(urls))
        run_discover = partial(
            commonsight.discover, tmp_path / "urls.txt", crawl_store, client=client, allow_private_hosts=True
        )
        try:
            outage_result = run_discover()
            statuses = outage_result.images["status"].tolist()
            Handler.is_unavailable = False
            recovered_result = run_discover()
        finally:
            server.shutdown()
    assert (outage_result.changes.retry, statuses[-2:]) == (2, ["unreadable"] * 2)
    assert statuses[:-2] == pd.read_csv(crawl.initial_store / "results.csv")["status"].tolist()
    assert (recovered_result.changes.retry, recovered_result.changes.described) == (0, 2)
    assert "unreadable" not in recovered_result.images["status"].tolist()


def test_nonexistent_source_creates_no_store(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        commonsight.discover(tmp_path / "phtos", tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_file_or_directory_with_reserved_names_is_rejected_as_a_store(crawl, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UsageError, match="is a file"):
        commonsight.discover(crawl.batches, tmp_path / "results.csv")
    with pytest.raises(UsageError, match=r"already holds results\.csv"):
        commonsight.discover(crawl.batches, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("results.csv", "mine")]


@pytest.mark.parametrize(
    "url", ["", "s3://key:hunter2@b/s", "s3://key:hun/ter2@b/s", "s3://b/run*", "nope://b/s"]
)
def test_invalid_store_url_is_rejected_without_quoting_credentials(url):
    with pytest.raises(UsageError, match="--store") as caught:
        Store(url)
    assert "ter2" not in str(caught.value)


def test_local_store_path_may_contain_glob_characters(tmp_path):
    store = Store(str(tmp_path / "a::b[1]*"))
    glob_match = Store(str(tmp_path / "a::b1"))
    store.write("shards/x/y", b"data")
    glob_match.write("shards/x/y", b"data")
    store.delete("shards/x")
    assert (store.get_fingerprints("shards"), glob_match.read("shards/x/y")) == ({}, b"data")


@pytest.mark.slow
def test_unreachable_store_gives_a_one_line_error(crawl, bucket, start_cli):
    assert "bucket does not exist" in start_cli(*crawl.build_arguments(f"{bucket}-not/store")).read_error()
    closed_port_environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}",
        "AWS_MAX_ATTEMPTS": "1",
    }
    assert (
        "cannot be used"
        in start_cli(*crawl.build_arguments(f"{bucket}/store"), env=closed_port_environment).read_error()
    )

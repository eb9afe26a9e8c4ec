"""Every distinct URL has a row in the store, and no file of the store contains a secret."""

from pathlib import Path

import pandas as pd
import pytest

import commonsight
from commonsight.catalog.snapshot import Snapshot
from commonsight.sources import lister, lists
from commonsight.sources.items import Item
from tests.support.samples import make_jpeg, make_tar


@pytest.fixture
def discover(http_server, fake_store_copy, client, working_directory):
    """A function that adds sources to the store, and returns the store's rows that have a URL."""

    def serve_image(request):
        request.send_reply(200, make_jpeg(int(request.path[-1])))

    def run_discover(*sources):
        commonsight.discover(sources, fake_store_copy, client=client, allow_private_hosts=True)
        return Snapshot.open(str(fake_store_copy)).images.query("locator.str.contains('://')")

    http_server.pages = {
        "/a.jpg": serve_image,
        "/view.html": serve_image,
        "/a.tar": make_tar([("0.jpg", make_jpeg(20))]),
    }
    return run_discover


def contains_secret(store):
    tables = [pd.read_parquet(file).to_csv().encode() for file in (store / "tables").iterdir()]
    return any(b"hush" in data for data in tables + [file.read_bytes() for file in store.rglob("*.*")])


@pytest.mark.slow
def test_urls_that_differ_only_in_a_secret_get_separate_rows(http_server, fake_store_copy, discover):
    forms = ["a.jpg?code=", "a.jpg?a=1;token=", "view.html?photokey="]
    entries = [f"{http_server.url}/{forms[n % 3]}hush{n}" for n in range(9)]
    Path("urls.txt").write_text("\n".join([*entries, "ftp://h.test/a.jpg?token=hush"]))
    rows = discover("urls.txt")
    assert (len(rows), rows.digest.nunique()) == (10, 9)
    assert not contains_secret(fake_store_copy)


@pytest.mark.slow
def test_format_1_urls_are_redacted_without_duplicating_rows(
    http_server, fake_store_copy, discover, monkeypatch
):
    def create_format_1_item(url, source=None, version=""):
        stored_url = url.partition("?code=")[0]
        return Item(stored_url, source or stored_url, version, stored_url, url)

    def write_sources(signature):
        query = f"?sv=1&amp;sig=hush{signature}"
        Path("urls.txt").write_text(f"{http_server.url}/a.jpg{query}&amp;n=1\n{http_server.url}/a.tar{query}")
        return "urls.txt", f"{http_server.url}/a.jpg{query}&amp;n=2", f"{http_server.url}/a.jpg?code=hush3"

    with monkeypatch.context() as patch:
        for module in (lister, lists):
            patch.setattr(module, "create_remote_item", create_format_1_item)
        previous_rows = discover(*write_sources("old"))
    assert contains_secret(fake_store_copy)

    updated_rows = discover(*write_sources("new"))
    assert sorted(updated_rows.digest) == sorted(previous_rows.digest)
    assert not contains_secret(fake_store_copy)

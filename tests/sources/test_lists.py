"""Lists of paths and URLs as sources."""

import gzip
import json
import unicodedata

import fsspec
import pandas as pd
import pytest

from commonsight.errors import CommonsightError, UsageError
from commonsight.settings import WebAccess
from commonsight.sources import list_sources
from tests.support.samples import make_jpeg, make_tar, read_sources, write_files

PATH_A = "images/a.jpg"
PATH_B = "images/b, c.jpg"


@pytest.fixture(autouse=True)
def images(working_directory):
    write_files(working_directory / "set", {PATH_A: make_jpeg(0), PATH_B: make_jpeg(1)})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", f"{PATH_B}\n{PATH_A}\n{PATH_B}\n"),
        ("l.TXT", f"\ufeffMy pictures\r\n\r\n{PATH_B}\r\n# the best\r\n  {PATH_A} "),
        ("l.txt", f'"{PATH_B}"\n"{PATH_A}"\n'),
        ("l.txt", f"set/{PATH_B}\nset/{PATH_A}\n"),
        ("l.csv", f"Path\n{PATH_B}\n{PATH_A}\n"),
        ("l.csv", f'label,path\ncat,"{PATH_B}"\ncat,\ndog,{PATH_A}\n'),
        ("l.csv", f"id;Bild\n1;{PATH_B}\n2;{PATH_A}\n"),
        ("l.csv", f'"{PATH_B}",image\n{PATH_A},image\n'),
        ("l.tsv", f"{PATH_B}\t1\n{PATH_A}\t2\n"),
        ("l.txt", f"{PATH_B} 7\n{PATH_A} 12\n"),
        ("l.txt", f"{PATH_B}\n{PATH_A}\n".replace("/", "\\")),
        ("l.txt.gz", gzip.compress(f"{PATH_B}\n{PATH_A}\n".encode(), mtime=0)),
        ("l.json", json.dumps([PATH_B, PATH_A])),
        ("l.json", json.dumps({"train": [{"Path": PATH_B}], "val": [{"Path": PATH_A}]})),
        ("l.jsonl", f'{{"file_name": "{PATH_B}", "text": "x.jpg"}}\r\n\r\n{{"file_name": "{PATH_A}"}}'),
        (
            "coco.json",
            json.dumps({"images": [{"id": 1, "file_name": PATH_B[7:]}, {"id": 2, "file_name": PATH_A[7:]}]}),
        ),
        (
            "l.parquet",
            pd.DataFrame({"n": [1, 2], "Path": [PATH_B, PATH_A], "vector": [[1], [2]]}).to_parquet(),
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_list_gives_its_files_in_order(working_directory, name, data):
    write_files(working_directory / "set", {name: data})
    assert list(read_sources(f"set/{name}").items()) == [
        (f"set/{PATH_B}", make_jpeg(1)),
        (f"set/{PATH_A}", make_jpeg(0)),
    ]


def test_list_may_mix_paths_urls_and_archives(working_directory, http_server):
    http_server.pages = {"/w_1,h_1/x": make_jpeg(2), "/s.tar": make_tar([("0.jpg", make_jpeg(3))])}
    entries = [
        f"{working_directory}/set/{PATH_A}",
        "gone.jpg",
        f"{http_server.url}/w_1,h_1/x",
        f"{http_server.url}/s.tar",
        f"{http_server.url}/no.tar",
    ]
    write_files(working_directory, {"lists/l.txt": "\n".join(entries)})
    assert list(read_sources("lists/*.txt", private=True).values()) == [
        *(make_jpeg(0), "the file is missing", make_jpeg(2), make_jpeg(3), "HTTP 404 Not Found")
    ]
    previous_listing = list_sources(["lists/l.txt"], web=WebAccess(True))
    http_server.pages["/s.tar"] = lambda request: request.send_reply(503)
    with pytest.raises(CommonsightError, match=r"s\.tar: HTTP 503"):
        list_sources(["lists/l.txt"], web=WebAccess(True), previous_listing=previous_listing)


@pytest.mark.parametrize(("disk_form", "list_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_unicode_normalization_may_differ_from_the_disk(working_directory, disk_form, list_form):
    name = "été/Fahrräder.jpg"
    write_files(
        working_directory,
        {
            unicodedata.normalize(disk_form, name): make_jpeg(2),
            "l.txt": unicodedata.normalize(list_form, name),
        },
    )
    assert list(read_sources("l.txt").values()) == [make_jpeg(2)]


def test_ambiguous_path_column_is_a_usage_error(working_directory):
    write_files(working_directory, {"l.csv": f"small,large\n{PATH_A},{PATH_A}\n"})
    with pytest.raises(UsageError, match="rename it to path or url"):
        list_sources(["l.csv"])


def test_url_list_reads_no_local_file_and_no_private_host(working_directory, http_server):
    local_path = working_directory / "set" / PATH_A
    write_files(working_directory, {"a.tar": make_tar([("0.jpg", make_jpeg(0))])})
    http_server.pages = {"/a.jpg": make_jpeg(0), "/a.tar": (working_directory / "a.tar").read_bytes()}
    entries = [
        *(
            f"file://{local_path}",
            f"FILE:{local_path}",
            f"local://{local_path}",
            f"simplecache::file://{local_path}",
        ),
        *(
            f"tar://0.jpg::{working_directory}/a.tar",
            f"tar:0.jpg:1::{working_directory}/a.tar",
            f"bytes:{local_path}",
            str(local_path),
            f"set/{PATH_A}",
        ),
        *(f"simplecache::{http_server.url}/a.jpg", f"{http_server.url}/a.jpg", f"{http_server.url}/a.tar"),
    ]
    write_files(working_directory, {"l.csv": "\n".join(["url", *entries])})
    contents = read_sources("l.csv")
    assert len(contents) == len(entries)
    assert not any(isinstance(content, bytes) for content in contents.values())
    assert http_server.requests == []


def test_remote_list_reads_no_local_file(working_directory, http_server):
    path = f"{working_directory}/set/{PATH_A}"
    entries = ["a.jpg", path, f"../../../..{path}", f"file://{path}", f"set/{PATH_A}", f"bytes:{path}"]
    text = "\n".join([*entries, "C:/a.jpg", "//[/a.jpg"]).encode()
    http_server.pages = {"/lists/l.txt": text, "/lists/a.jpg": make_jpeg(5)}
    fsspec.filesystem("memory").pipe(http_server.pages)
    for source in (f"{http_server.url}/lists/l.txt", "memory://lists/l.txt"):
        first, *others = read_sources(source, private=True).values()
        assert first == make_jpeg(5)
        assert {type(content) for content in others} == {str}


def test_entries_that_differ_only_in_a_secret_get_separate_rows(working_directory):
    templates = "https://example.com/a.jpg?token=hush{}", "ftp://example.com/a.jpg?token=hush{}"
    write_files(
        working_directory,
        {"l.txt": "\n".join(template.format(number) for template in templates for number in range(3))},
    )
    items = list_sources(["l.txt"]).drop(columns="secret")
    assert len(items) == 6
    assert "hush" not in items.to_csv()


def test_relative_paths_may_start_in_an_ancestor_directory(working_directory, monkeypatch):
    write_files(working_directory, {"lists/l.txt": f"set/{PATH_A}"})
    monkeypatch.chdir("/")
    assert read_sources(working_directory / "lists/l.txt") == {f"set/{PATH_A}": make_jpeg(0)}

"""Listing and reading tar and zip archives."""

import gzip
import os
import re
import tarfile
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from commonsight.errors import UnreadableError
from commonsight.settings import WebAccess
from commonsight.sources import archives, files, list_sources, lister, read_items
from tests.support.samples import make_jpeg, make_tar, make_zip, read_sources, write_files

pytestmark = pytest.mark.usefixtures("working_directory")

IMAGES = [
    (name, make_jpeg(seed))
    for seed, name in enumerate(["0.jpg", "a/猫 ::#1.png", "x" * 150 + ".jpg", "3.img"])
]
SIDECARS = [
    ("0.json", b"{}"),
    ("0.txt", b"a cat"),
    ("0.cls", b"7"),
    ("a/._0.jpg", b"\0\5"),
    ("0.depth", b".."),
]
MEMBERS = IMAGES[:1] + SIDECARS + IMAGES[1:]


ARCHIVES = {
    "pax.tar": make_tar(MEMBERS),
    "gnu.TAR": make_tar([(f"./{name}", data) for name, data in MEMBERS], format=tarfile.GNU_FORMAT),
    "misnamed.tar": make_tar(MEMBERS, "gz"),
    **{f"a.tar.{compression}": make_tar(MEMBERS, compression) for compression in ("gz", "bz2", "xz")},
    "a.tar.zst": pa.compress(make_tar(MEMBERS), "zstd", asbytes=True),
    **{f"method{method}.zip": make_zip(MEMBERS, method) for method in (0, 8)},
}


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_bzip2_and_lzma_zip_members_are_read(working_directory, method):
    write_files(working_directory, {"a.zip": make_zip(IMAGES[:1], method)})
    assert read_sources("a.zip") == {"a.zip/0.jpg": IMAGES[0][1]}


@pytest.mark.parametrize("name", ARCHIVES)
def test_archive_is_listed_directly_or_in_a_directory(working_directory, name):
    write_files(
        working_directory,
        {f"crawl/{name}": ARCHIVES[name], "crawl/00000.parquet": pd.DataFrame({"key": ["0"]}).to_parquet()},
    )
    expected = [(f"crawl/{name}/{member}", data) for member, data in IMAGES]
    assert list(read_sources(f"crawl/{name}").items()) == list(read_sources("crawl").items()) == expected


@pytest.mark.parametrize("supports_ranges", [False, True])
@pytest.mark.parametrize("name", ["pax.tar", "a.tar.gz", "method8.zip"])
def test_archive_is_read_over_http(http_server, name, supports_ranges):
    http_server.pages[f"/{name}"], http_server.supports_ranges = ARCHIVES[name], supports_ranges
    contents = read_sources(f"{http_server.url}/{name}?token=hush", private=True)
    assert contents == {f"{http_server.url}/{name}/{member}": data for member, data in IMAGES}
    assert {path for path, _ in http_server.requests} == {f"/{name}?token=hush"}


def test_archives_on_one_host_are_read_in_any_order(http_server):
    http_server.pages = {f"/{index}.tar": ARCHIVES["pax.tar"] for index in range(6)}
    items = list_sources([http_server.url + "/{0..5}.tar"], web=WebAccess(True)).sort_values("version")
    assert sorted(read_items(items, WebAccess(True))) == sorted([data for _, data in IMAGES] * 6)


def test_numeric_brace_range_expands_to_shards(working_directory):
    write_files(
        working_directory,
        {f"s-{index:03}.tar": make_tar([("0.jpg", make_jpeg(index))]) for index in (8, 9, 10, 11)},
    )
    assert read_sources("s-{008..010}.tar") == {
        f"s-{index:03}.tar/0.jpg": make_jpeg(index) for index in (8, 9, 10)
    }


def test_brace_choices_expand_to_archives(working_directory):
    write_files(
        working_directory,
        {f"{split}.tar": make_tar([("0.jpg", make_jpeg(0))]) for split in ("train", "val", "test")},
    )
    assert list(read_sources("{train,val}.tar")) == ["train.tar/0.jpg", "val.tar/0.jpg"]


def test_duplicate_names_and_links_get_separate_rows(working_directory):
    write_files(
        working_directory,
        {
            "a.tar": make_tar(
                [("a.jpg", make_jpeg(0)), ("a.jpg", make_jpeg(1)), ("b.zip", b"PK"), ("a.jpg", make_jpeg(2))]
            )
        },
    )
    with tarfile.open(working_directory / "a.tar", "a") as tar:
        for name, kind, target in [
            ("hard.jpg", tarfile.LNKTYPE, "a.jpg"),
            ("out.jpg", tarfile.SYMTYPE, "/x.jpg"),
        ]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            tar.addfile(link)
    assert read_sources("a.tar") == {
        "a.tar/a.jpg": make_jpeg(0),
        "a.tar/a.jpg#2": make_jpeg(1),
        "a.tar/b.zip": "an archive inside an archive is not opened",
        "a.tar/a.jpg#3": make_jpeg(2),
        "a.tar/hard.jpg": make_jpeg(2),
        "a.tar/out.jpg": "a link or special file, with no image of its own",
    }


@pytest.mark.parametrize("compression", ["", "gz"])
def test_truncated_tar_keeps_complete_members_and_gets_one_unreadable_row(working_directory, compression):
    members = [(f"{index}.{suffix}", make_jpeg(index)) for index in range(4) for suffix in ("jpg", "json")]
    data = make_tar(members, compression)
    expected = [(f"a.tar/{name}", content) for name, content in members[::2]]
    member_counts = []
    for length in range(0, len(data.rstrip(b"\0")) - 40, 200):
        write_files(working_directory, {"a.tar": data[:length]})
        *complete_members, (_, reason) = read_sources("a.tar").items()
        assert complete_members == expected[: len(complete_members)]
        assert "cut off" in reason
        member_counts.append(len(complete_members))
    assert member_counts == sorted(member_counts)
    assert member_counts[-1] >= 3


def test_corrupt_zip_gets_unreadable_rows(working_directory):
    data = make_zip(IMAGES[:2], zipfile.ZIP_STORED)
    write_files(
        working_directory,
        {"cut.zip": data[:-30], "empty.zip": b"", "flipped.zip": data[:99] + b"!" + data[100:]},
    )
    truncated, empty, corrupted, intact_image = read_sources(".").values()
    assert all("damaged" in reason for reason in (truncated, empty, corrupted))
    assert intact_image == IMAGES[1][1]


def test_compressed_tar_is_read_once_in_any_order(working_directory, monkeypatch):
    members = [(f"{index}.jpg", os.urandom(40_000)) for index in range(30)]
    write_files(working_directory, {"a.tgz": make_tar(members, "gz")})
    items = list_sources(["a.tgz"])[::-1]
    read_sizes = []
    read_file = files.SourceFile.read

    def read_and_record(file, size):
        data = read_file(file, size)
        read_sizes.append(len(data))
        return data

    monkeypatch.setattr(files.SourceFile, "read", read_and_record)
    assert list(read_items(items)) == [data for _, data in members[::-1]]
    assert sum(read_sizes) < 1.1 * (working_directory / "a.tgz").stat().st_size


def test_unchanged_tar_is_not_listed_again(working_directory, monkeypatch):
    write_files(
        working_directory,
        {
            "a.tar": make_tar([*MEMBERS, MEMBERS[0]]).rstrip(b"\0") + b"x" * 2000,
            "b.tar": ARCHIVES["pax.tar"],
        },
    )
    first = list_sources(["."])
    with monkeypatch.context() as patch:
        patch.delattr(lister, "list_members")
        assert list_sources(["."], previous_listing=first[::-1]).equals(first)
    write_files(working_directory, {"b.tar": make_tar([("new.jpg", make_jpeg(9))])})
    items = list_sources(["b.tar"], previous_listing=first)
    assert items["path"].tolist() == ["b.tar/new.jpg"]
    assert list(read_items(items)) == [make_jpeg(9)]


@pytest.mark.parametrize(("name", "make_archive"), [("a.tar", make_tar), ("a.zip", make_zip)])
def test_archive_rewritten_after_listing_gives_errors(working_directory, name, make_archive):
    write_files(working_directory, {name: make_archive(IMAGES[:2])})
    items = list_sources([name])
    write_files(working_directory, {name: make_archive(IMAGES[1::-1])})
    assert items["path"].tolist() == [f"{name}/{member}" for member, _ in IMAGES[:2]]
    errors = list(read_items(items))
    assert [type(error) for error in errors] == [UnreadableError] * 2
    assert all(re.search("has changed since it was listed|damaged", str(error)) for error in errors)
    assert list(read_sources(name).values()) == [data for _, data in IMAGES[1::-1]]


def test_decompression_bombs_are_rejected_before_extraction(working_directory, monkeypatch):
    oversized_member = tarfile.TarInfo("huge.jpg")
    oversized_member.size = 2**32
    write_files(
        working_directory,
        {"a.tgz": gzip.compress(make_tar(IMAGES[:1])[:1536] + oversized_member.tobuf() + bytes(2**20))},
    )
    first, member, remainder = read_sources("a.tgz").values()
    assert (first, member) == (IMAGES[0][1], "the file is over the limit of 512 MB")
    assert "100 times its size" in remainder

    monkeypatch.setattr(archives, "EXPANSION_ALLOWANCE", 2**20)
    write_files(working_directory, {"a.zip": make_zip([("zeros.bmp", bytes(2**23)), IMAGES[0]])})
    bomb, last = read_sources("a.zip").values()
    assert "100 times its size" in bomb
    assert last == IMAGES[0][1]

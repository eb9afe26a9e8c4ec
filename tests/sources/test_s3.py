"""Sources on S3, against a moto server on loopback."""

import fsspec
import pytest
from s3fs import S3FileSystem

from commonsight.errors import CommonsightError, UsageError
from commonsight.sources import EXPORT_MANIFEST_NAME, list_sources, read_items, strip_credentials
from commonsight.sources.export_manifest import ExportManifest, FileFingerprint
from commonsight.storage.store import Store
from tests.support.samples import make_jpeg, make_tar, make_zip, read_sources

IMAGES = {
    "crawl/a b+%20?#.jpg": make_jpeg(0),
    "crawl/cats/猫.PNG": make_jpeg(1),
    "crawl/x [1].gif": make_jpeg(2),
}
IGNORED_FILES = {
    "crawl-old/a.jpg": make_jpeg(9),
    "crawl/a.json": b"{}",
    "crawl/.hidden/a.jpg": make_jpeg(9),
    "crawl/out/manifest.json": b'{"format": "commonsight"}',
    "crawl/out/report/1.webp": make_jpeg(9),
    f"crawl/coco/{EXPORT_MANIFEST_NAME}": ExportManifest(
        {"a.jpg": [FileFingerprint(len(make_jpeg(9)), 0, "digest")]}
    ).to_bytes(),
    "crawl/coco/a.jpg": make_jpeg(9),
}


def upload_files(root, files):
    filesystem = fsspec.filesystem(root.partition(":")[0])
    for name, data in files.items():
        filesystem.pipe_file(f"{root}/{name}", data)


@pytest.fixture
def s3_calls(monkeypatch):
    """The method names of the S3 requests that the test makes."""
    method_names = []
    call_s3 = S3FileSystem._call_s3

    def record_call(filesystem, method, *args, **options):
        method_names.append(method)
        return call_s3(filesystem, method, *args, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", record_call)
    return method_names


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_directories_globs_and_single_objects_are_listed(bucket, scheme):
    root = bucket.replace("s3", scheme, 1)
    upload_files(root, IMAGES | IGNORED_FILES)
    expected = [(f"{root}/{name}", data) for name, data in IMAGES.items()]
    assert (
        list(read_sources(f"{root}/crawl").items())
        == list(read_sources(f"{root}/crawl/").items())
        == expected
    )
    assert read_sources(f"{root}/crawl/*.jpg") == read_sources(expected[0][0]) == dict(expected[:1])
    assert read_sources(f"{root}/**/*.PNG") == read_sources(f"{root}/crawl/ca*") == dict(expected[1:2])
    assert len(read_sources(root, exclude=f"{root}/crawl/cats")) == 3


def test_uploaded_export_hides_only_its_unchanged_files(bucket):
    export_manifest = ExportManifest(
        {
            name: [FileFingerprint(len(make_jpeg(0)), 0, "digest")]
            for name in ("images/a.jpg", "images/edited.jpg")
        }
    )
    user_files = {"jan/images/edited.jpg": make_jpeg(0) + b"!", "jan/mine.jpg": make_jpeg(2)}
    upload_files(
        bucket,
        user_files
        | {"jan/images/a.jpg": make_jpeg(0), f"jan/{EXPORT_MANIFEST_NAME}": export_manifest.to_bytes()},
    )
    assert read_sources(bucket) == {f"{bucket}/{name}": data for name, data in user_files.items()}
    assert len(read_sources(f"{bucket}/jan")) == 3


def test_key_is_not_parsed_as_a_chained_url(bucket, tmp_path):
    (tmp_path / "a.jpg").write_bytes(make_jpeg(0))
    upload_files(bucket, {f"x::file://{tmp_path}/a.jpg": make_jpeg(1)})
    assert list(read_sources(bucket).values()) == [make_jpeg(1)]


def test_archives_and_lists_are_read(bucket):
    members = [("0.jpg", make_jpeg(0)), ("0.txt", b"a cat"), ("1.jpg", make_jpeg(1))]
    archives = {"a.tar": make_tar(members), "b.tgz": make_tar(members, "gz"), "c.zip": make_zip(members)}
    upload_files(
        bucket,
        archives | {"d.jpg": make_jpeg(2), "l.txt": f"d.jpg\n{bucket}/gone.jpg\n{bucket}/a.tar".encode()},
    )
    assert list(read_sources(bucket).values()) == [make_jpeg(0), make_jpeg(1)] * 3 + [make_jpeg(2)]
    assert list(read_sources(f"{bucket}/l.txt").values()) == [
        make_jpeg(2),
        "the file is missing",
        make_jpeg(0),
        make_jpeg(1),
    ]


def test_request_count_is_independent_of_the_file_count(bucket, s3_calls):
    upload_files(bucket, {f"p/{index}/a.jpg": b"x" for index in range(20)})
    upload_files(bucket, {"p/a.tar": make_tar([(f"{index}.jpg", b"x") for index in range(50)])})
    s3_calls.clear()
    items = list_sources([f"{bucket}/p"])
    assert len(items) == 70
    assert len(s3_calls) <= 6
    s3_calls.clear()
    assert list(read_items(items)) == [b"x"] * 70
    assert s3_calls.count("get_object") == 21
    s3_calls.clear()
    assert list_sources([f"{bucket}/p"], previous_listing=items).equals(items)
    assert "get_object" not in s3_calls


def test_second_listing_detects_changes(bucket):
    upload_files(bucket, {"a.jpg": b"1", "b.jpg": b"1"})
    previous_versions = list_sources([bucket])["version"]
    upload_files(bucket, {"b.jpg": b"2", "c.jpg": b"1"})
    assert [version in set(previous_versions) for version in list_sources([bucket])["version"]] == [
        True,
        False,
        True,
    ]


def test_missing_source_is_a_usage_error(bucket):
    for source in (f"{bucket}/none", f"{bucket}-none", f"{bucket}-none/*.jpg"):
        with pytest.raises(UsageError, match="does not exist"):
            list_sources([source])


def test_outage_is_a_transient_error(bucket, monkeypatch):
    upload_files(bucket, {"a.jpg": make_jpeg(0), "b.zip": make_zip([("0.jpg", make_jpeg(0))])})
    items = list_sources([bucket])
    call_s3 = S3FileSystem._call_s3

    async def fail_downloads(filesystem, method, *args, **options):
        if method == "get_object":
            raise OSError(5, "Internal Error")
        return await call_s3(filesystem, method, *args, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", fail_downloads)
    assert [error.is_transient for error in read_items(items)] == [True, True]
    with pytest.raises(CommonsightError, match=r"cannot list .*b\.zip"):
        list_sources([bucket])


def test_public_bucket_needs_no_credentials(bucket, monkeypatch, tmp_path):
    upload_files(bucket, {"a.jpg": make_jpeg(0)})
    S3FileSystem().chmod(f"{bucket}/a.jpg", "public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    S3FileSystem.clear_instance_cache()
    try:
        assert read_sources(bucket) == {f"{bucket}/a.jpg": make_jpeg(0)}
        assert not Store(f"{bucket}/store").filesystem.anon
    finally:
        S3FileSystem.clear_instance_cache()


def test_azure_container_name_is_not_stripped():
    url = "abfss://photos@account.dfs.core.windows.net/crawl"
    assert strip_credentials(url) == url
    assert "hush" not in strip_credentials("abfss://me:hush@account.dfs.core.windows.net/crawl")

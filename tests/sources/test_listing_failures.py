"""A listing that fails in part is an error, and never counts stored images as removed."""

import builtins
import json
import os
import threading
from urllib.parse import parse_qs

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import DomainDispatcherApplication, create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import make_server

import commonsight
from commonsight.errors import CommonsightError
from commonsight.settings import WebAccess
from commonsight.sources import list_sources
from tests.support.samples import make_jpeg, read_sources, write_files

S3_ERRORS = {
    "denied": ("403 Forbidden", "AccessDenied"),
    "throttled": ("503 Service Unavailable", "SlowDown"),
}
TREE = {f"p/{name}/deep/0.jpg": make_jpeg(seed) for seed, name in enumerate("ab")}
TREE |= {f"p/{name}/0.jpg": make_jpeg(seed) for seed, name in enumerate("ab", 2)}


@pytest.fixture
def failing_prefixes(bucket, monkeypatch):
    """A map from a key prefix to the name of the error with which S3 answers requests to list it.

    A recursive listing fails if it would include the prefix.
    """
    prefixes = {}
    moto_application = DomainDispatcherApplication(create_backend_app)

    def handle_request(environ, start_response):
        query = parse_qs(environ["QUERY_STRING"])
        requested_prefix = query.get("prefix", [""])[0]
        is_recursive = "delimiter" not in query
        for prefix, error_name in prefixes.items():
            is_affected = requested_prefix == prefix or (is_recursive and prefix.startswith(requested_prefix))
            if "list-type" in query and is_affected:
                status, code = S3_ERRORS[error_name]
                start_response(status, [("Content-Type", "application/xml")])
                return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return moto_application(environ, start_response)

    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    S3FileSystem.clear_instance_cache()
    yield prefixes
    S3FileSystem.clear_instance_cache()
    server.shutdown()


def upload_files(root, files):
    fsspec.filesystem(root.partition(":")[0]).pipe({f"{root}/{name}": data for name, data in files.items()})


@pytest.mark.parametrize("error_name", S3_ERRORS)
def test_failed_s3_prefix_is_an_error_at_any_depth(bucket, failing_prefixes, error_name):
    upload_files(bucket, TREE)
    cases = [
        ("p/*/*.jpg", "p/", 2),
        ("p/*/*.jpg", "p/b/", 2),
        ("p/*/*/*.jpg", "p/b/deep/", 2),
        ("*/*/deep/*.jpg", "p/b/deep/", 2),
        ("p/**/*.jpg", "p/b/deep/", 4),
        ("p/*", "p/b/", 4),
        ("p", "p/b/deep/", 4),
    ]
    for source, prefix, image_count in cases:
        failing_prefixes.clear()
        assert len(list_sources([f"{bucket}/{source}"])) == image_count
        failing_prefixes[prefix] = error_name
        with pytest.raises(CommonsightError, match=f"cannot list {bucket}"):
            list_sources([f"{bucket}/{source}"])


def test_s3_prefix_outside_the_glob_need_not_be_readable(bucket, failing_prefixes):
    upload_files(bucket, TREE | {"p/.trash/0.jpg": b"x", "p/a/": b""})
    failing_prefixes.update(dict.fromkeys(["p/b/", "p/a/deep/", "p/.trash/"], "denied"))
    assert list(read_sources(f"{bucket}/p/[!b]*/*.jpg")) == [f"{bucket}/p/a/0.jpg"]


@pytest.mark.slow
def test_failed_listing_leaves_the_store_unchanged(bucket, failing_prefixes, tmp_path):
    upload_files(bucket, {f"p/{'ab'[seed % 2]}/{seed}.jpg": make_jpeg(seed) for seed in range(8)})
    source = f"{bucket}/p/*/*.jpg"
    store = tmp_path / "store"

    def read_store():
        return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}

    commonsight.discover(source, store, features="fake", workers=1)
    expected_files = read_store()
    for error_name in S3_ERRORS:
        failing_prefixes["p/b/"] = error_name
        with pytest.raises(CommonsightError, match="cannot list"):
            commonsight.discover(source, store)
        assert read_store() == expected_files


@pytest.mark.parametrize("suffix", ["", "/*/*/*.jpg", "/**/*.jpg"])
def test_failed_directory_is_an_error_on_any_file_system(tmp_path, monkeypatch, suffix):
    root = f"memory://{tmp_path.name}"
    upload_files(root, TREE)
    list_directory = MemoryFileSystem.ls

    def fail_one_directory(filesystem, path, **options):
        if path.endswith("b/deep"):
            raise TimeoutError
        return list_directory(filesystem, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", fail_one_directory)
    with pytest.raises(CommonsightError, match=r"cannot list .*TimeoutError"):
        list_sources([f"{root}/p{suffix}"])


def deny_access(monkeypatch, module, function_name, path_suffix):
    """Make a function raise PermissionError for one path. File modes do not restrict the root user."""
    function = getattr(module, function_name)

    def call_unless_denied(path, *args, **options):
        if str(path).endswith(path_suffix):
            raise PermissionError(13, "Permission denied", path)
        return function(path, *args, **options)

    monkeypatch.setattr(module, function_name, call_unless_denied)


@pytest.mark.parametrize("source", ["p", "p/*/*/*.jpg", "p/**/*.jpg"])
@pytest.mark.parametrize(("function_name", "path"), [("scandir", "b/deep"), ("stat", "b/deep/0.jpg")])
def test_denied_local_directory_is_an_error(working_directory, monkeypatch, source, function_name, path):
    write_files(working_directory, TREE)
    deny_access(monkeypatch, os, function_name, path)
    with pytest.raises(CommonsightError, match=f"cannot list .*{path}: Permission denied"):
        list_sources([source])


def test_denied_image_without_a_suffix_keeps_its_row(working_directory, monkeypatch):
    write_files(working_directory, {"p/a.jpg": make_jpeg(0), "p/no-suffix": make_jpeg(1)})
    expected = list_sources(["p"])
    deny_access(monkeypatch, builtins, "open", "no-suffix")
    assert list_sources(["p"]).equals(expected)
    assert read_sources("p")["p/no-suffix"] == "permission was denied"


@pytest.mark.parametrize("status", [403, 503])
def test_failed_lookup_of_a_coco_image_directory_is_an_error(http_server, status):
    def deny_request(request):
        request.send_reply(403)

    # Like S3 without the permission to list, this server denies access to a missing file.
    http_server.pages = {"/a.jpg": deny_request, "/images/a.jpg": make_jpeg(0)}
    http_server.pages["/coco.json"] = json.dumps({"images": [{"file_name": "a.jpg"}]}).encode()
    sources = [f"{http_server.url}/coco.json"]
    listing = list_sources(sources, web=WebAccess(True))
    assert listing["path"].tolist() == [f"{http_server.url}/images/a.jpg"]
    assert list_sources(sources, web=WebAccess(True), previous_listing=listing).equals(listing)

    http_server.pages["/images/a.jpg"] = lambda request: request.send_reply(status)
    with pytest.raises(CommonsightError, match=rf"coco\.json: HTTP {status}"):
        list_sources(sources, web=WebAccess(True), previous_listing=listing)

"""The stored format of export manifests, and the handling of those that older releases wrote."""

import shutil
from pathlib import Path

import pytest

import commonsight
from commonsight import UsageError
from commonsight.sources import EXPORT_MANIFEST_NAME, list_sources
from commonsight.sources.export_manifest import ExportManifest
from tests.support.samples import make_jpeg, write_files

pytestmark = pytest.mark.usefixtures("working_directory")

# Commit 8c7e222 wrote these files, with `export --format folders --top 1` into its source directory.
GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
GOLDEN_MANIFEST = GOLDEN_DIRECTORY / "export-manifest.json"
GOLDEN_ORIGINS = GOLDEN_DIRECTORY / "images.csv"

# The format, `--out`, the manifest's directory and its content, as commit 2907cd8 wrote them.
FIRST_RELEASE_EXPORTS = [
    ("folders", "crawl/set", "crawl/set", "a.jpg\nimages.csv\n"),
    ("coco", "crawl/set.json", "crawl/set-images", "set-images/a.jpg\nset.json\n"),
]


def test_golden_manifest_is_parsed_and_serialized_to_the_same_bytes():
    content = GOLDEN_MANIFEST.read_bytes()
    manifest = ExportManifest.from_bytes(content)
    assert manifest.to_bytes() == content
    assert manifest.finished is True
    assert manifest.source_directories == ["", "raw/"]

    [origins] = manifest.files.pop("images.csv")
    assert origins.size == GOLDEN_ORIGINS.stat().st_size
    assert origins.matches_file(GOLDEN_ORIGINS)
    assert len(manifest.files) == 2
    for name, [link] in manifest.files.items():
        assert (link.checksum, link.link_target) == ("", f"/tmp/example/photos/raw/{Path(name).name}")


def test_export_of_the_second_release_is_replaced(fake_store):
    Path("set").mkdir()
    shutil.copyfile(GOLDEN_MANIFEST, f"set/{EXPORT_MANIFEST_NAME}")
    shutil.copyfile(GOLDEN_ORIGINS, "set/images.csv")
    commonsight.export(fake_store, "coco", "set", top=1, overwrite=True)
    assert Path("set/annotations.json").exists()
    assert not Path("set/images.csv").exists()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("format", "out", "directory", "manifest"), FIRST_RELEASE_EXPORTS)
def test_export_of_the_first_release_is_not_overwritten(
    fake_store, format, out, directory, manifest, overwrite
):
    files = {"a.jpg": make_jpeg(0), EXPORT_MANIFEST_NAME: manifest.encode()}
    write_files(Path(directory), files)
    with pytest.raises(UsageError, match=r"first release.*delete that export"):
        commonsight.export(fake_store, format, out, overwrite=overwrite)
    assert {path.name: path.read_bytes() for path in Path(directory).iterdir()} == files

    shutil.rmtree(directory)
    assert commonsight.export(fake_store, format, out, top=1).images == 3


@pytest.mark.parametrize(
    "content",
    [b"", b"a.jpg\n", b"\xff", b"[]", b'{"files": {"a.jpg": [[1]]}, "shared": []}', b'{"files": 1}'],
)
def test_invalid_manifest_hides_no_image_from_a_listing(content):
    write_files(Path("crawl/set"), {"a.jpg": make_jpeg(0), EXPORT_MANIFEST_NAME: content})
    assert list_sources(["crawl"])["path"].tolist() == ["crawl/set/a.jpg"]

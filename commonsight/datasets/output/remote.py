"""The destination of an export in an object store."""

from collections.abc import Iterator
from contextlib import contextmanager

from commonsight.datasets.output.directory import OutputDirectory
from commonsight.errors import UsageError
from commonsight.sources.export_manifest import ExportManifest, FileFingerprint
from commonsight.sources.items import EXPORT_MANIFEST_NAME
from commonsight.storage.manifest import MANIFEST_FILE
from commonsight.storage.store import Store


class RemoteDestination:
    """The prefix `url`, which must be empty or hold only an interrupted export.

    An object store has no atomic rename, so a finished export is never replaced.
    """

    file_name = ""  # A URL always names a directory.

    def __init__(self, url: str) -> None:
        self._url = url

    @contextmanager
    def open_output(self) -> Iterator[OutputDirectory]:
        """Yield the directory to write to. If the block succeeds, list its files in the export manifest."""
        directory = Store(self._url, "--out")
        names = directory.list()
        is_unfinished_export = False
        if EXPORT_MANIFEST_NAME in names:
            previous_manifest = ExportManifest.parse(directory.read(EXPORT_MANIFEST_NAME))
            is_unfinished_export = not previous_manifest.finished
        if names and not is_unfinished_export:
            raise UsageError(f"--out {self._url} is in use; an export to a URL needs a new or empty prefix")
        self._check_outside_stores()
        directory.write(EXPORT_MANIFEST_NAME, ExportManifest(finished=False).to_bytes())
        yield OutputDirectory(self._url)
        files = {
            name: [FileFingerprint(size=int(version.split()[0]), mtime_ns=0)]
            for name, version in directory.get_fingerprints("").items()
            if name != EXPORT_MANIFEST_NAME
        }
        directory.write(EXPORT_MANIFEST_NAME, ExportManifest(files).to_bytes())

    def _check_outside_stores(self) -> None:
        """Raise UsageError if a parent prefix of the URL is a commonsight store."""
        parent = self._url.rstrip("/")
        while "/" in parent.partition("://")[2]:
            parent = parent.rpartition("/")[0]
            if Store(parent).get_fingerprints(MANIFEST_FILE):
                raise UsageError(f"--out {self._url} belongs to the store {parent}; choose another --out")

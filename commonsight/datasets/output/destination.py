"""The destination of an export on a local disk.

An export is written to a staging directory and moved into `--out` only when it is complete. It replaces only
the files that the previous export's manifest lists, and only if they are unchanged.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from commonsight.base.paths import to_forward_slashes
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.file_names import get_image_directory
from commonsight.datasets.output.directory import OutputDirectory
from commonsight.datasets.output.protection import SourceFiles, check_outside_stores
from commonsight.datasets.output.staging import STAGING_PREFIX, create_staging_directory
from commonsight.errors import UsageError
from commonsight.sources.export_manifest import ExportManifest, FileFingerprint
from commonsight.sources.items import EXPORT_MANIFEST_NAME

# Maps a path relative to the export's root to a fingerprint. Paths are strings, since pathlib is too slow
# for a million files.
type _Fingerprints = dict[str, FileFingerprint]


class LocalDestination:
    """The file or directory `out`. The constructor raises UsageError if an export may not be written there.

    `file_suffix` and `has_image_directory` are those of the `DatasetWriter`. With `append_as`, the previous
    export's files are kept, and the value is the suffix of the export manifest's name.
    """

    def __init__(
        self,
        out: Path,
        snapshot: Snapshot,
        *,
        overwrite: bool = False,
        file_suffix: str | None = None,
        has_image_directory: bool = False,
        append_as: str | None = None,
    ) -> None:
        self._out = out
        self._snapshot = snapshot
        self._overwrite = overwrite
        self._appends = append_as is not None
        is_single_file = out.suffix.lower() == file_suffix and not out.is_dir()
        self.file_name = out.name if is_single_file else ""
        self._root = Path(os.path.realpath(out.parent if is_single_file else out))
        if is_single_file and has_image_directory:
            self._manifest_path = get_image_directory(self._root / self.file_name) / EXPORT_MANIFEST_NAME
        elif is_single_file or self._appends:  # Several such exports may have the same root.
            self._manifest_path = self._root / f"{EXPORT_MANIFEST_NAME}-{self.file_name or append_as}"
        else:
            self._manifest_path = self._root / EXPORT_MANIFEST_NAME
        if os.path.lexists(self._root) and not self._root.is_dir():
            raise UsageError(f"--out {out} needs a directory at {self._root}; choose another --out")
        check_outside_stores(self._root)
        self._check_available()

    @contextmanager
    def open_output(self) -> Iterator[OutputDirectory]:
        """Yield a staging directory. If the block succeeds, move its files to the destination."""
        with create_staging_directory(self._root, self.file_name) as staging:
            self._check_available()  # Another export may have finished since the first check.
            output = OutputDirectory(str(staging))
            yield output
            self._commit(staging, output.fingerprints)

    def _read_manifest(self) -> ExportManifest:
        """Return the previous export's manifest, or an empty one. Raise UsageError if it cannot be parsed."""
        if not self._manifest_path.is_file():
            return ExportManifest()
        try:
            return ExportManifest.from_bytes(self._manifest_path.read_bytes())
        except ValueError:
            raise UsageError(
                f"refusing to overwrite {self._out}: {self._manifest_path} is damaged, or is from the first "
                "release, which recorded no checksums; delete that export and this file, or choose another "
                "--out, and export again"
            ) from None

    def _check_available(self) -> None:
        """Without `overwrite`, require the destination to be empty or to hold an interrupted export."""
        is_interrupted = not self._read_manifest().finished
        if self._overwrite or is_interrupted:
            return
        if self.file_name and os.path.lexists(self._out):
            raise UsageError(f"{self._out} is in use; choose another --out, or add --overwrite")
        directory = get_image_directory(self._root / self.file_name) if self.file_name else self._root
        if directory != self._manifest_path.parent:  # The export is one file, with no image directory.
            return
        if any(not entry.name.startswith(STAGING_PREFIX) for entry in directory.glob("*")):
            raise UsageError(f"{directory} is in use; choose another --out, or add --overwrite")

    def _commit(self, staging: Path, recorded_fingerprints: _Fingerprints) -> None:
        """Move the files in `staging` to the root, and remove those that only the previous export has.

        A manifest of both exports is written before any file moves, so that a killed export can be repeated.
        """
        root = self._root
        new_files, directories, collisions = self._scan_staging(staging, recorded_fingerprints)
        previous_files = self._find_previous_files()
        obsolete = set() if self._appends else previous_files.keys() - new_files.keys()
        sources = SourceFiles(self._snapshot.images)
        _check_directories(sorted({self._manifest_path.parent, *directories}))
        sources.check_disjoint([root / name for name in (*collisions, *obsolete)])
        self._check_replaceable([root / name for name in collisions if name not in previous_files])

        source_directories = sources.list_directories(self._manifest_path.parent)
        self._manifest_path.parent.mkdir(exist_ok=True)
        both_exports = [*previous_files.items(), *new_files.items()]
        self._write_manifest(staging, both_exports, source_directories, finished=False)
        _move_contents(staging, root)
        for name in obsolete:
            (root / name).unlink(missing_ok=True)
            with suppress(OSError):  # It stops at the first directory that is not empty.
                os.removedirs((root / name).parent)
        final_files = previous_files | new_files
        remaining = [(name, fingerprint) for name, fingerprint in final_files.items() if name not in obsolete]
        self._write_manifest(staging, remaining, source_directories, finished=True)

    def _scan_staging(
        self, staging: Path, recorded_fingerprints: _Fingerprints
    ) -> tuple[_Fingerprints, list[Path], list[str]]:
        """Return the staged files, the directories that they need, and the names that exist in the root."""
        files: _Fingerprints = {}
        directories: list[Path] = []
        collisions: list[str] = []
        for staged_directory, _, file_names in os.walk(staging):
            directory = self._root / os.path.relpath(staged_directory, staging)
            directories.append(directory)
            prefix = self._get_prefix(directory)
            directory_exists = directory.exists()
            for file_name in file_names:
                name = prefix + file_name
                fingerprint = recorded_fingerprints.get(name)
                files[name] = fingerprint or FileFingerprint.from_file(Path(staged_directory, file_name))
                if directory_exists and os.path.lexists(directory / file_name):
                    collisions.append(name)
        return files, directories, collisions

    def _find_previous_files(self) -> _Fingerprints:
        """Return the files that the previous export wrote and that have not changed since."""
        base = self._manifest_path.parent
        listed_files = {
            Path(os.path.normpath(base / name)): fingerprints
            for name, fingerprints in self._read_manifest().files.items()
        }
        # A path that leaves the export's directory, or passes through a link, is not the export's to replace.
        owned_directories = {
            directory
            for directory in {file.parent for file in listed_files}
            if directory.is_relative_to(base) and os.path.realpath(directory) == str(directory)
        }
        return {
            to_forward_slashes(os.path.relpath(file, self._root)): fingerprint
            for file, fingerprints in listed_files.items()
            if file.parent in owned_directories or file == self._root / self.file_name
            for fingerprint in fingerprints
            if fingerprint.matches_file(file)
        }

    def _write_manifest(
        self,
        staging: Path,
        entries: Iterable[tuple[str, FileFingerprint]],
        source_directories: list[str],
        finished: bool,
    ) -> None:
        """Atomically replace the export manifest. The names in `entries` are relative to the root."""
        prefix = self._get_prefix(self._manifest_path.parent)  # It is in the root or one level below.
        files: dict[str, list[FileFingerprint]] = {}
        for name, fingerprint in entries:
            relative_name = name.removeprefix(prefix) if name.startswith(prefix) else f"../{name}"
            files.setdefault(relative_name, []).append(fingerprint)
        temporary_path = staging / EXPORT_MANIFEST_NAME
        temporary_path.write_bytes(ExportManifest(files, source_directories, finished).to_bytes())
        temporary_path.replace(self._manifest_path)

    def _get_prefix(self, directory: Path) -> str:
        """Return the path of `directory` relative to the root, with a trailing slash; "" for the root."""
        return "" if directory == self._root else f"{directory.relative_to(self._root).as_posix()}/"

    def _check_replaceable(self, unlisted_files: list[Path]) -> None:
        """Raise UsageError if there are `unlisted_files`: existing files that the manifest does not match."""
        if unlisted_files:
            others = f" and {len(unlisted_files) - 1} more" if len(unlisted_files) > 1 else ""
            raise UsageError(
                f"refusing to overwrite {min(unlisted_files)}{others}: its checksum is not in "
                f"{self._manifest_path.name}; move or delete it, or choose another --out"
            )


def _move_contents(source: Path, target: Path) -> None:
    """Merge the directory `source` into `target`. A subdirectory that `target` lacks takes one rename."""
    for entry in list(source.iterdir()):
        if (target / entry.name).is_dir() and entry.is_dir():
            _move_contents(entry, target / entry.name)
        else:
            entry.replace(target / entry.name)


def _check_directories(directories: list[Path]) -> None:
    """Raise UsageError if any of `directories` is a link, is a file, or belongs to a store."""
    for directory in directories:
        if directory.is_symlink() or (directory.exists() and not directory.is_dir()):
            kind = "link" if directory.is_symlink() else "file"
            raise UsageError(
                f"{directory} is a {kind}, where the export needs a directory; choose another --out"
            )
        check_outside_stores(directory)

"""The names of exported files and directories."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath

import pandas as pd

# Leaves room for a hash, a counter and a suffix within the 255 bytes of a file name.
MAX_STEM_BYTES = 200
_WINDOWS_DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)")


class FileNameAllocator:
    """Converts arbitrary text to safe path components that are unique even on a case-insensitive disk."""

    def __init__(self) -> None:
        self._use_counts: dict[str, int] = {}

    def allocate(self, text: str, suffix: str = "") -> str:
        """Return the sanitised `text` followed by `suffix`, and by a counter if that name is in use."""
        base_name = _sanitize_name(text) + suffix
        name = base_name
        while name.casefold() in self._use_counts:
            self._use_counts[base_name.casefold()] += 1
            name = f"{base_name}-{self._use_counts[base_name.casefold()]}"
        self._use_counts[name.casefold()] = 1
        return name


def compute_export_stems(images: pd.DataFrame) -> list[str]:
    """Return each image's file name in every export, without the extension. `images` is a store's table.

    If different images have the same stem, each gets a prefix of its digest, so that a name identifies one
    image.
    """
    stems = [_sanitize_name(_get_stem(path)) for path in images["path"].tolist()]
    digests = images["digest"].fillna("").tolist()
    distinct_pairs = {(stem.casefold(), digest) for stem, digest in zip(stems, digests, strict=True)}
    digest_counts = Counter(stem for stem, _ in distinct_pairs)

    allocator = FileNameAllocator()
    export_stems = stems.copy()
    originals_first = images["duplicate_of"].notna().to_numpy().argsort(kind="stable")
    for row in originals_first:
        is_ambiguous = digest_counts[stems[row].casefold()] > 1
        export_stems[row] = allocator.allocate(stems[row], f"-{digests[row]:.8}" if is_ambiguous else "")
    return export_stems


def get_image_directory(annotation_file: Path) -> Path:
    """Return the directory for the images of a single-file export: `set-images` for `set.json`."""
    return annotation_file.with_name(f"{annotation_file.stem}-images")


def _get_stem(path: str) -> str:
    """Return the file name of a local path or a URL, without its extension or query."""
    posix_path = path.partition("?")[0] if "://" in path else path.replace("\\", "/")
    return PurePosixPath(posix_path).stem


def _sanitize_name(text: str) -> str:
    """Reduce `text` to a non-empty name of word characters and hyphens that is valid on Windows too."""
    name = re.sub(r"[^\w-]+", "_", text)
    name = name.encode()[:MAX_STEM_BYTES].decode(errors="ignore").strip("_-")
    return f"{name}_" if not name or _WINDOWS_DEVICE_NAME.fullmatch(name) else name

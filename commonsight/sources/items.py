"""The rows of a listing, the classification of files by name, and the size limit for one file."""

import re
from typing import Literal, NamedTuple, Self

from commonsight.errors import UnreadableError

# The size limit for one image or list. An uncompressed TIFF of 100 megapixels takes 300 MB.
MAX_FILE_SIZE = 512 * 2**20
# A file whose name starts with this records what an export wrote. See `export_manifest`.
EXPORT_MANIFEST_NAME = ".commonsight-export"

# The locator prefix of an input that is found unreadable during listing. Its `version` holds the reason.
UNREADABLE_PREFIX = "unreadable::"
# The kinds of file whose images are listed as members, and the locator prefixes of those members.
ARCHIVE_KINDS = ("tar", "zip", "parquet")
MEMBER_PREFIXES = tuple(f"{kind}:" for kind in ARCHIVE_KINDS)
# The locator prefix of an image that a Python caller passes as an object.
IN_MEMORY_PREFIX = "<memory>"

# The start of the `reason` for an image whose X-Robots-Tag header forbids its use.
OPT_OUT_REASON = "the site opts out"

# Unsupported formats that users may expect to work: the name used in messages, and the suffixes.
UNSUPPORTED_FORMATS = {
    "video": "mp4 m4v mov avi mkv webm mpg mpeg mts m2ts 3gp wmv flv",
    "PDF file": "pdf",
    "SVG drawing": "svg",
    "Photoshop file": "psd",
    "Word document": "doc docx",
    "workbook": "xls xlsx ods",
    "RAR archive": "rar",
    "7z archive": "7z",
    "TFRecord file": "tfrecord tfrecords",
    "Arrow file": "arrow feather",
    "HDF5 file": "h5 hdf5",
    "NumPy file": "npy npz",
    "LMDB database": "mdb",
    "DICOM file": "dcm",
}
GENERIC_FORMAT_NAME = "other file"
_FORMAT_NAME_BY_SUFFIX = {
    suffix: name for name, suffixes in UNSUPPORTED_FORMATS.items() for suffix in suffixes.split()
}

type FileKind = Literal["image", "tar", "zip", "parquet", "list", "other", "unknown"]
_SUFFIXES_BY_KIND: dict[FileKind, str] = {
    "image": "jpg jpeg jpe jfif pjpeg mpo png apng webp gif bmp dib tif tiff avif heic heif hif "
    "jp2 j2k ppm pgm pbm pnm",
    "tar": "tar tgz tbz tbz2 txz tar.gz tar.bz2 tar.xz tar.zst",
    "zip": "zip cbz",
    "list": "txt csv tsv lst list json jsonl ndjson",
    "parquet": "parquet",
    "other": "xml xmp aae yaml yml toml ini cfg md rst log html htm css js py pyc ipynb sh cls cls2 id "
    "idx index caption pt pth pkl pickle pyd mat db sqlite lock md5 sha256 crc gz mp3 wav flac part "
    "crdownload tmp " + " ".join(_FORMAT_NAME_BY_SUFFIX),
}
_KIND_BY_SUFFIX = {
    suffix: kind for kind, suffixes in _SUFFIXES_BY_KIND.items() for suffix in suffixes.split()
}
_NON_IMAGE_NAMES = re.compile(r"README|LICEN[CS]E|COPYING|NOTICE|_SUCCESS")
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}


class Item(NamedTuple):
    """One row of a listing. The field names are the listing's column names."""

    path: str
    """The path shown in results.csv: the source as the user wrote it, then the path inside it."""
    source: str
    """The canonical form of the source, which is the same however the user wrote it."""
    version: str
    """Changes whenever the content may have changed. For an archive member, it is the `MemberLocation`."""
    locator: str
    """The canonical, absolute location of the image, independent of the source and the working directory."""
    secret: str = ""
    """The URL with its credentials, if it has any. It is never stored or displayed."""

    def to_unreadable(self, reason: str) -> Item:
        """Return the row that records this input as unreadable for `reason`."""
        return Item(self.path, self.source, reason, UNREADABLE_PREFIX + self.locator)


class MemberLocation(NamedTuple):
    """The position of a member in its archive, with the values that detect a change to the archive."""

    offset: int
    size: int
    checksum: int
    """For a zip, the CRC of the content. For a tar, the header's checksum. For Parquet, the row group."""
    detail: str
    """For a zip, the compression method and compressed size. For a tar, which has no CRC, its version."""

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def from_version(cls, version: str) -> Self:
        """Parse the `version` of a member's row."""
        offset, size, checksum, detail = version.split(":", 3)
        return cls(int(offset), int(size), int(checksum), detail)


def get_file_kind(name: str) -> FileKind:
    """Return a file's kind, judged by `name` alone. An "unknown" file may still be an image."""
    stem, dot, suffix = name.lower().rpartition(".")
    if stem.endswith(".tar") and f"tar.{suffix}" in _KIND_BY_SUFFIX:
        return "tar"
    if suffix == "gz" and _KIND_BY_SUFFIX.get(stem.rpartition(".")[2]) == "list":
        return "list"
    if dot and suffix in _KIND_BY_SUFFIX:
        return _KIND_BY_SUFFIX[suffix]
    return "other" if _NON_IMAGE_NAMES.fullmatch(name.rpartition("/")[2]) else "unknown"


def get_format_name(name: str) -> str:
    """Return the name of a skipped file's format for messages, such as "video", or `GENERIC_FORMAT_NAME`."""
    return _FORMAT_NAME_BY_SUFFIX.get(name.lower().rpartition(".")[2], GENERIC_FORMAT_NAME)


def is_hidden(name: str) -> bool:
    """Return whether listings skip a file or directory with this base name."""
    return (name.startswith(".") and name not in (".", "..")) or name in _SYSTEM_DIRECTORIES


def has_hidden_component(path: str) -> bool:
    """Return whether any component of a slash-separated `path` is hidden."""
    return any(map(is_hidden, path.split("/")))


def to_valid_unicode(name: str) -> str:
    """Return a file name as valid Unicode, with each byte that is not UTF-8 escaped like \\xe9."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_size(size: int, limit: int = MAX_FILE_SIZE) -> None:
    """Raise UnreadableError if `size` exceeds `limit`. Both are in bytes."""
    if size > limit:
        raise UnreadableError(f"the file is over the limit of {limit // 2**20} MB")

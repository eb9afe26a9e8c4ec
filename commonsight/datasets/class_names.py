"""Class names that users supply: reading a list of them, and normalising their spelling."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from commonsight.base.table_reader import parse_table
from commonsight.base.user_directories import expand_home
from commonsight.errors import UsageError
from commonsight.sources.items import get_file_kind
from commonsight.storage.names import validate_name

# The label of an image that belongs to no class.
BACKGROUND = "background"
# Limits on the length of `--classes` and of a naming vocabulary.
MAX_CLASSES = 2_000
MAX_WORDS = 50_000
_NAME_COLUMNS = ("class", "classes", "label", "labels", "name", "names", "word", "words")


def normalize_labels(names: pd.Series[str]) -> pd.Series[str]:
    """Normalise the Unicode form, case, whitespace and trailing full stops of `names`, for comparison."""
    folded = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
    return folded.str.split().str.join(" ").astype("str")


def read_classes(source: str | os.PathLike[str] | Iterable[str], max_count: int = MAX_CLASSES) -> list[str]:
    """Return the class names in `source`, without case-insensitive repeats.

    `source` is an iterable of names, a comma- or semicolon-separated string, or a file with one name on
    each line. Raise UsageError if there are more than `max_count` names.
    """
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        if isinstance(source, os.PathLike) or _is_file_name(text):
            source = _read_name_file(text)
        else:
            source = text.split(";" if ";" in text else ",")
    names: dict[str, str] = {}
    for entry in source:
        if name := validate_name(str(entry)):
            names.setdefault(name.casefold(), name)
    if len(names) > max_count:
        raise UsageError(f"{len(names):,} names are over the limit of {max_count:,}; give fewer")
    return list(names.values())


def _is_file_name(text: str) -> bool:
    """Return whether `text` has the suffix of a table, or names an existing file."""
    return get_file_kind(text) in ("list", "parquet") or (os.access(text, os.F_OK) and Path(text).is_file())


def _read_name_file(file: str) -> list[str]:
    """Return the column of `file` whose header is one of `_NAME_COLUMNS`, or else its first column."""
    try:
        data = expand_home(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    table = parse_table(data, file, _NAME_COLUMNS, single_column_fallback=True, extra_columns=())
    if table.empty:
        raise UsageError(f"{file} holds no names; write one name on each line")
    column = next((name for name in _NAME_COLUMNS if name in table), table.columns[0])
    return table[column].tolist()

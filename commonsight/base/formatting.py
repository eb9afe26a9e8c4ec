"""Formatting of counts, for messages and the report."""

from collections.abc import Mapping

STATUSES = ("ok", "off_topic", "duplicate", "unreadable")


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, pluralised if necessary: "1 box", "2 boxes", "1,200 categories"."""
    if number != 1:
        noun = noun[:-1] + "ies" if noun.endswith("y") else noun + ("es" if noun[-1] in "sx" else "s")
    return f"{number:,} {noun}"


def format_skipped_files(file_counts: Mapping[str, int]) -> str:
    """Return file counts by format as text, largest first: "2 videos, 1 PDF file, 30 other files"."""
    formats = sorted(file_counts, key=lambda name: (name == "other file", -file_counts[name]))
    return ", ".join(format_count(file_counts[name], name) for name in formats if file_counts[name])

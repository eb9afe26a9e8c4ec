"""The Markdown summary on a flow run's page."""

import re
from pathlib import Path
from urllib.parse import quote

from commonsight.base.formatting import STATUSES
from commonsight.base.terminal import escape_controls
from commonsight.catalog.snapshot import Snapshot
from commonsight.orchestration.prefect_api import PrefectApi
from commonsight.orchestration.report_links import create_store_link
from commonsight.report import PAGE_PATH
from commonsight.storage.store import Store

RESULT_FILES = {"Report": PAGE_PATH, "Table": "results.csv"}
_PLAIN_WORDS = re.compile(r"[\w .,:%']*")
# What Markdown interprets even in plain words: emphasis, automatic links, a numbered list, an indented block.
_MARKUP_IN_WORDS = re.compile(r"\b_|_\b|www\.|:\w|^\d+\.( |$)|^ ", re.IGNORECASE)


def format_summary(snapshot: Snapshot, sentences: list[str], local_api: PrefectApi | None) -> str:
    """Return Markdown with `sentences`, links to the result files, and the image count of each status."""
    store = snapshot.store
    counts = snapshot.counts
    root_url = _get_browser_url(store, local_api)
    file_lines = []
    for title, file_name in RESULT_FILES.items():
        label = f"[{title}]({root_url}/{file_name})" if root_url else title
        file_lines.append(f"- {label}: {escape_markdown(f'{store.url}/{file_name}')}")
    status_rows = [f"| {status} | {counts[status]:,} |" for status in STATUSES]
    table_lines = ["| Status | Images |", "|---|--:|", *status_rows, f"| All | {counts['images']:,} |"]
    return "\n\n".join([*map(escape_markdown, sentences), "\n".join(file_lines), "\n".join(table_lines)])


def escape_markdown(text: str) -> str:
    """Return `text` as Markdown that renders literally: in a code span, unless it is plain words."""
    text = escape_controls(text)
    if _PLAIN_WORDS.fullmatch(text) and not _MARKUP_IN_WORDS.search(text):
        return text
    longest_backtick_run = max(map(len, re.findall("`+", text)), default=0)
    delimiter = "`" * (longest_backtick_run + 1)
    return f"{delimiter} {text} {delimiter}"


def _get_browser_url(store: Store, local_api: PrefectApi | None) -> str | None:
    """Return a URL at which a browser can open the root of `store`, or None if there is none."""
    if local_api:
        return create_store_link(local_api.url, store.url)
    if store.is_local:
        return Path(store.root).as_uri()
    return quote(store.url, ":/") if store.url.startswith(("http://", "https://")) else None

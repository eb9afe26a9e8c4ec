"""The report: one static HTML page, and data files that it loads on demand."""

import json
from contextlib import suppress

from commonsight.catalog.snapshot import Snapshot
from commonsight.execution.partitions import Partitioner
from commonsight.report.files import REPORT_DIRECTORY, hash_inputs, list_data_files, remove_unused_files
from commonsight.report.sheet import render_contact_sheet
from commonsight.report.template import read_page_sources, render_page
from commonsight.storage.names import read_suggested_names
from commonsight.storage.schema import ISSUES_FILE
from commonsight.storage.store import Store
lazy from commonsight.report.contents import write_contents

__all__ = [
    "PAGE_PATH",
    "SUMMARY_PATH",
    "render_contact_sheet",
    "render_names_script",
    "write_names_script",
    "write_report",
]

PAGE_PATH = f"{REPORT_DIRECTORY}/index.html"
SUMMARY_PATH = f"{REPORT_DIRECTORY}/contents.json"  # a copy of the page's summary, for the review's server
_NAMES_PATH = f"{REPORT_DIRECTORY}/names.js"
# The completion marker, which is written last: a hash of everything that the report depends on.
_FINGERPRINT_PATH = f"{REPORT_DIRECTORY}/state.txt"


def write_report(partitioner: Partitioner, snapshot: Snapshot) -> None:
    """Write the report of `snapshot` in its store, unless the report is up to date.

    The page is replaced after all its data files are written, and unused data files are deleted after that.
    An interrupted call therefore leaves a working report.
    """
    write_names_script(snapshot)
    store = snapshot.store
    fingerprint = hash_inputs(
        read_page_sources(),
        store.url,
        snapshot.run,
        snapshot.manifest.tables,
        snapshot.manifest.shards,
        store.get_fingerprints(ISSUES_FILE),
    ).encode()
    is_current = _has_content(store, _FINGERPRINT_PATH, fingerprint)
    if is_current and {"index.html", "contents.json"} <= set(store.list(REPORT_DIRECTORY)):
        return

    partitioner.set_row_count(snapshot.counts["images"])
    existing_files = list_data_files(partitioner)
    contents = write_contents(partitioner, snapshot, existing_files)
    store.write(PAGE_PATH, render_page(contents.summary, editable=False).encode(), durable=True)
    store.write(SUMMARY_PATH, json.dumps(contents.summary).encode())
    remove_unused_files(existing_files, contents.pack_files, contents.other_files)
    store.write(_FINGERPRINT_PATH, fingerprint)


def write_names_script(snapshot: Snapshot) -> None:
    """Write `names.js` if it has changed. It is a separate file so that a new name shows without a run."""
    script = render_names_script(snapshot).encode()
    if not _has_content(snapshot.store, _NAMES_PATH, script):
        snapshot.store.write(_NAMES_PATH, script)


def render_names_script(snapshot: Snapshot) -> str:
    """Return a script that defines `NAMES`, by category, and the categories whose names are `SUGGESTED`."""
    suggested_categories = sorted(read_suggested_names(snapshot.store, snapshot.effective_manifest))
    return f"var NAMES = {json.dumps(snapshot.names, sort_keys=True)}, SUGGESTED = {suggested_categories};"


def _has_content(store: Store, path: str, content: bytes) -> bool:
    with suppress(FileNotFoundError):
        return store.read(path) == content
    return False

"""A store under review: cached snapshots of its results, and the jobs that update them."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, Self, cast

import pandas as pd
lazy from distributed import Client

from commonsight.arguments import Options
from commonsight.catalog.lookup import read_images_or_thumbnails
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import read_table
from commonsight.corrections.log import CORRECTIONS_DIRECTORY, Edit, append_edit
from commonsight.datasets.samples import encode_image_file
from commonsight.errors import BusyError, UsageError
from commonsight.execution.cluster import open_cluster
from commonsight.execution.partitions import Partitioner
from commonsight.flows.update import update_flow
from commonsight.report import SUMMARY_PATH, write_report
from commonsight.report.keys import KEY_COLUMNS, compute_image_keys
from commonsight.reviewing.jobs import JobQueue, JobState
from commonsight.settings import parse_runtime_settings
from commonsight.storage.lock import lock_store
from commonsight.storage.manifest import MANIFEST_FILE

# A very large image is downscaled for the page until its shorter side is near this many pixels.
TARGET_IMAGE_SIDE = 1_600
# Seconds between attempts to learn while another run holds the store's lock.
LOCK_RETRY_INTERVAL = 3.0
LEARNING_JOB_TITLE = "Learning"


class _VersionedCache[T]:
    """Holds one value, and recomputes it when its version changes."""

    def __init__(self) -> None:
        self._entry: tuple[object, T] | None = None

    def get(self, version: object, compute_value: Callable[[], T]) -> T:
        entry = self._entry
        if entry is None or entry[0] != version:
            entry = version, compute_value()
            self._entry = entry
        return entry[1]


class Session:
    """The state that the request threads share. `overrides` holds the settings that the user gave."""

    def __init__(self, store_url: str, overrides: dict[str, Any], client: Client | None) -> None:
        self.store = Snapshot.open(store_url).store
        self.overrides = overrides
        self.jobs = JobQueue()
        self.edit_lock = threading.RLock()  # held from reading a snapshot until an edit of it is saved
        self._external_client = client
        self._exit_stack = ExitStack()
        self._published_snapshot = _VersionedCache[Snapshot]()
        self._latest_snapshot = _VersionedCache[Snapshot]()
        self._image_keys: _VersionedCache[pd.Index[str]] = _VersionedCache()
        self._attempted_corrections: str | None = None  # the edit log's hash at the last attempt to learn
        self._next_attempt_time = 0.0  # on the monotonic clock

    def __enter__(self) -> Self:
        # If another run holds the lock, that run writes the report.
        with suppress(BusyError), lock_store(self.store), Partitioner(self.store) as partitioner:
            write_report(partitioner, self.get_published_snapshot())
        return self

    def __exit__(self, *_: object) -> None:
        self.jobs.close()
        self._exit_stack.close()

    def get_published_snapshot(self) -> Snapshot:
        """Return the last run's results. They may lack recent edits, so use them for what no edit changes."""
        version = self.store.get_fingerprints(MANIFEST_FILE)
        return self._published_snapshot.get(version, partial(Snapshot.open, self.store.url))

    def get_latest_snapshot(self) -> Snapshot:
        """Return the last run's results with every saved edit applied."""
        version = (
            self.store.get_fingerprints(MANIFEST_FILE),
            self.store.get_fingerprints(CORRECTIONS_DIRECTORY),
        )
        return self._latest_snapshot.get(version, partial(Snapshot.open, self.store.url))

    def read_summary(self) -> dict[str, Any]:
        """Read the summary of the report that was last written."""
        summary: dict[str, Any] = json.loads(self.store.read(SUMMARY_PATH))
        return summary

    def get_image_keys(self, snapshot: Snapshot) -> pd.Index[str]:
        """Return the page's key for each row of `snapshot.images`."""

        def read_keys() -> pd.Index[str]:
            images = read_table(self.store, snapshot.manifest, "images", KEY_COLUMNS)
            return pd.Index(compute_image_keys(images))

        return self._image_keys.get(snapshot.manifest.tables, read_keys)

    def find_images(self, snapshot: Snapshot, keys: list[str]) -> pd.DataFrame:
        """Return the readable rows of `snapshot.images` for `keys`. Raise `UsageError` if none match."""
        images = snapshot.images[self.get_image_keys(snapshot).isin(keys)].dropna(subset="digest")
        if images.empty:
            raise UsageError("these images are not in the store any more, or cannot be read; reload the page")
        return images

    def read_image(self, key: str) -> bytes:
        """Read the image with this `key` from its source, and return it as an upright JPEG file."""
        images = self.find_images(self.get_published_snapshot(), [key])
        web_access = parse_runtime_settings(self.overrides).web
        image = next(read_images_or_thumbnails(self.store, images, TARGET_IMAGE_SIDE, web_access))
        return encode_image_file(image)

    def save_edit(self, build_edit: Callable[[Snapshot], Edit]) -> dict[str, str]:
        """Record the edit that `build_edit` makes from the latest snapshot, and queue a learning job.

        Return the edit's `id` and `summary`.
        """
        with self.edit_lock:
            edit = build_edit(self.get_latest_snapshot())
            edit_id = append_edit(self.store, edit)
            self.jobs.submit(LEARNING_JOB_TITLE, self._learn_from_edits)
        return {"id": edit_id, "summary": edit.summary}

    def learn_if_needed(self, snapshot: Snapshot) -> None:
        """Queue a learning job if `snapshot` has edits that no run or job has processed.

        A job that failed is not repeated until the edit log changes.
        """
        if not snapshot.has_pending_edits or self.jobs.get_active_job() is not None:
            return
        is_attempted = snapshot.corrections.log_hash == self._attempted_corrections
        if not is_attempted and time.monotonic() >= self._next_attempt_time:
            self.jobs.submit(LEARNING_JOB_TITLE, self._learn_from_edits)

    def get_learning_error(self, snapshot: Snapshot) -> str | None:
        """Return the error of the last learning job, if it failed and `snapshot` still has edits to learn."""
        learning_jobs = [job for job in self.jobs.list_finished_jobs() if job.title == LEARNING_JOB_TITLE]
        if snapshot.has_pending_edits and learning_jobs and learning_jobs[-1].state is JobState.FAILED:
            return learning_jobs[-1].message
        return None

    def start_indexing(self) -> None:
        """Queue a job that builds the index for text search."""
        self.jobs.submit("Indexing", partial(self._update_store, index=True))

    def _learn_from_edits(self) -> None:
        self._attempted_corrections = self.get_latest_snapshot().corrections.log_hash
        try:
            self._update_store()
        except BusyError:
            # The run that holds the lock may have read the edit log before the last edit, so check again.
            self._next_attempt_time = time.monotonic() + LOCK_RETRY_INTERVAL
            self._attempted_corrections = None

    def _update_store(self, index: bool = False) -> None:
        """Update the results and the report from the edit log. With `index`, also build the search index."""
        overrides = {name: value for name, value in self.overrides.items() if name != "scheduler"}
        if index:
            overrides["index"] = True
        update_flow(self.store.url, cast(Options, overrides), self._client)

    @cached_property
    def _client(self) -> Client:
        """The Dask client. The cluster starts with the first job, and runs until the session ends."""
        workload = len(self.get_published_snapshot().images) // 10
        settings = parse_runtime_settings(self.overrides)
        return self._exit_stack.enter_context(open_cluster(settings, self._external_client, workload))

"""The handler of each request that the page can post. A handler returns a value that is sent as JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from commonsight import edits
from commonsight.base.formatting import format_count
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.tables import read_table
from commonsight.corrections.log import Edit
from commonsight.errors import UsageError
from commonsight.queries import search
from commonsight.queries.queue import build_review_queue
from commonsight.report import SUMMARY_PATH
from commonsight.report.pages import group_objects_by_path
from commonsight.result import Result
from commonsight.reviewing import requests
from commonsight.reviewing.session import Session
from commonsight.settings import parse_runtime_settings
from commonsight.storage.names import read_suggested_names

MAX_QUEUE_IMAGES = 60
MAX_SEARCH_RESULTS = 120
MAX_HISTORY_EDITS = 200
MAX_PENDING_IMAGES = 2_000  # edited images that are sent to the page before the report includes the edits


def get_state(session: Session, request: requests.StateRequest) -> dict[str, Any]:
    """Return the category names and the jobs' statuses, and start learning if there are new edits.

    The report's summary and the pending edits are included only if those of the `request` are out of date.
    """
    snapshot = session.get_latest_snapshot()
    session.learn_if_needed(snapshot)
    report_version = str(session.store.get_fingerprints(SUMMARY_PATH))
    corrections_version = snapshot.corrections.log_hash
    active_job = session.jobs.get_active_job()
    response: dict[str, Any] = {
        "version": report_version,
        "corrections": corrections_version,
        "names": snapshot.names,
        "suggested": sorted(read_suggested_names(session.store, snapshot.effective_manifest)),
        "active_job": None if active_job is None else active_job.to_json(),
        "finished_jobs": [job.to_json() for job in session.jobs.list_finished_jobs()],
        "learning_error": session.get_learning_error(snapshot),
    }
    if (report_version, corrections_version) == (request.version, request.corrections):
        return response

    summary = session.read_summary()
    is_report_current = summary["corrections"] == corrections_version
    response["pending"] = {} if is_report_current else _list_pending_images(session, snapshot)
    if report_version != request.version:
        response["summary"] = summary
    return response


def _list_pending_images(session: Session, snapshot: Snapshot) -> dict[str, Any]:
    """Return, by image key, the category and objects of the images that the user's edits have changed."""
    images = snapshot.images
    published_images = read_table(session.store, snapshot.manifest, "images")
    is_moved = images["category"].fillna(-1) != published_images["category"].fillna(-1)
    is_corrected = images["corrected"].eq(True).fillna(False)
    images = images[is_moved | is_corrected].sort_values("corrected", ascending=False)
    images = images.head(MAX_PENDING_IMAGES)
    objects_by_path = group_objects_by_path(snapshot.objects, images["path"])
    keys = session.get_image_keys(snapshot)[images.index]
    return {
        key: {
            "category": None if pd.isna(category) else category,
            "objects": objects_by_path.get(path, []),
            "corrected": True,
        }
        for key, category, path in zip(keys, images["category"].tolist(), images["path"], strict=True)
    }


def move_images(session: Session, request: requests.MoveRequest) -> dict[str, str]:
    """Save an edit that labels, drops or confirms images."""

    def build_edit(snapshot: Snapshot) -> Edit:
        images = session.find_images(snapshot, request.keys)
        return edits.label_images(snapshot, images, request.label)

    return session.save_edit(build_edit)


def set_boxes(session: Session, request: requests.DrawRequest) -> dict[str, str]:
    """Save an edit that replaces an image's boxes. Raise `UsageError` if another tab has changed them."""

    def build_edit(snapshot: Snapshot) -> Edit:
        image = session.find_images(snapshot, [request.key])
        objects = group_objects_by_path(snapshot.objects, image["path"]).get(image["path"].iloc[0], [])
        if sorted(tuple(row[:4]) for row in objects) != sorted(request.expected_corners):
            raise UsageError("this image's boxes were changed elsewhere; open it again to see them")
        return edits.set_boxes(snapshot, image, [(box.corners, box.label) for box in request.boxes])

    return session.save_edit(build_edit)


def merge_categories(session: Session, request: requests.MergeRequest) -> dict[str, str]:
    """Save an edit that merges categories."""
    return session.save_edit(lambda snapshot: edits.merge_categories(snapshot, request.categories))


def split_category(session: Session, request: requests.SplitRequest) -> dict[str, str]:
    """Save an edit that splits a category."""
    return session.save_edit(
        lambda snapshot: edits.split_category(snapshot, request.category, request.subcategories)
    )


def drop_category(session: Session, request: requests.DropRequest) -> dict[str, str]:
    """Save an edit that marks a category's images as off topic."""
    return session.save_edit(lambda snapshot: edits.drop_category(snapshot, request.category))


def undo_edit(session: Session, request: requests.UndoRequest) -> dict[str, str]:
    """Save an edit that undoes another."""
    return session.save_edit(lambda snapshot: edits.undo_edit(snapshot, request.edit_id))


def rename_category(session: Session, request: requests.NameRequest) -> dict[str, str]:
    """Set a category's name. Names are not in the edit log, so the response has no edit `id`."""
    with session.edit_lock:
        Result(session.store.url).name(request.category, request.name)
    return {"summary": f"Named it {request.name}" if request.name else "Removed the name"}


def list_history(session: Session, _request: requests.HistoryRequest) -> list[dict[Any, Any]]:
    """Return the latest edits, newest first."""
    history = edits.build_history(session.get_latest_snapshot())[::-1].head(MAX_HISTORY_EDITS)
    return history[["id", "time", "summary", "undone"]].to_dict("records")


def list_queue(session: Session, _request: requests.QueueRequest) -> list[str]:
    """Return the keys of the images that are most worth reviewing."""
    snapshot = session.get_latest_snapshot()
    return session.get_image_keys(snapshot)[build_review_queue(snapshot, MAX_QUEUE_IMAGES).index].tolist()


def find_similar_images(session: Session, request: requests.SimilarRequest) -> list[str]:
    """Return the keys of the images that are most similar to those of the `request`."""
    snapshot = session.get_published_snapshot()
    matches = search.search_by_rows(snapshot, session.find_images(snapshot, request.keys), MAX_SEARCH_RESULTS)
    return session.get_image_keys(snapshot)[matches.index].tolist()


def search_images(session: Session, request: requests.SearchRequest) -> list[str] | None:
    """Return the keys of the images that best match a text, or None if the store has no search index."""
    snapshot = session.get_published_snapshot()
    if snapshot.manifest.embeddings is None:
        return None
    weights = session.overrides.get("text_weights")
    matches = search.search_by_text(snapshot, request.text, MAX_SEARCH_RESULTS, weights)
    return session.get_image_keys(snapshot)[matches.index].tolist()


def start_indexing(session: Session, _request: requests.IndexRequest) -> None:
    """Queue a job that builds the search index."""
    session.start_indexing()


def start_export(session: Session, request: requests.ExportRequest) -> None:
    """Queue a job that does the same as the `export` command that the static report shows."""
    session.jobs.submit(f"Exporting to {request.output_directory}", partial(_run_export, session, request))


def _run_export(session: Session, request: requests.ExportRequest) -> str:
    """Write the data set, and return a message that describes it."""
    exported = Result(session.store.url).export(
        request.format,
        request.output_directory,
        categories=request.category,
        min_scores=request.min_scores,
        **vars(parse_runtime_settings(session.overrides).web),
    )
    counts = f"{format_count(exported.images, 'image')} with {format_count(exported.objects, 'box')}"
    sentences = [f"Wrote {counts} to {request.output_directory}"]
    if exported.skipped:
        sentences.append(f"Left out {format_count(len(exported.skipped), 'image')} that could not be read")
    return ". ".join([*sentences, *exported.notes])


@dataclass(frozen=True)
class Action[Request: requests.ActionRequest]:
    """A request type and its handler."""

    request_type: type[Request]
    handler: Callable[[Session, Request], object]


# The keys are the last segment of the URL that the page posts to.
ACTIONS: dict[str, Action[Any]] = {
    "state": Action(requests.StateRequest, get_state),
    "move": Action(requests.MoveRequest, move_images),
    "draw": Action(requests.DrawRequest, set_boxes),
    "merge": Action(requests.MergeRequest, merge_categories),
    "split": Action(requests.SplitRequest, split_category),
    "drop": Action(requests.DropRequest, drop_category),
    "undo": Action(requests.UndoRequest, undo_edit),
    "name": Action(requests.NameRequest, rename_category),
    "history": Action(requests.HistoryRequest, list_history),
    "queue": Action(requests.QueueRequest, list_queue),
    "similar": Action(requests.SimilarRequest, find_similar_images),
    "search": Action(requests.SearchRequest, search_images),
    "index": Action(requests.IndexRequest, start_indexing),
    "export": Action(requests.ExportRequest, start_export),
}

"""The edit log: the user's corrections, stored as one JSON file for each edit.

A run never writes to the log, and each edit is a new file. So recording an edit needs no lock, concurrent
edits cannot overwrite each other, and a killed process loses no completed edit.
"""

import json
import re
import time
import uuid
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated, NamedTuple

from xxhash import xxh3_64_hexdigest

from commonsight.base.stored_keys import StoredKey, from_stored, to_stored
from commonsight.errors import CommonsightError
from commonsight.storage.store import Store

CORRECTIONS_DIRECTORY = "corrections"
# An edit's id is a 20-digit timestamp in nanoseconds, followed by a random suffix.
_EDIT_FILE_PATTERN = re.compile(r"\d{20}-[0-9a-f]{8}\.json")

# What an image or a box is labelled as: a category number, a class name, or DROPPED.
Target = int | str
DROPPED = -1


class Box(NamedTuple):
    """A labelled box, in pixels as in objects.csv. It is stored as a list, so the field order is fixed."""

    x0: int
    y0: int
    x1: int
    y1: int
    target: Target


@dataclass(frozen=True)
class Edit:
    """One entry of the edit log. Every dictionary is keyed by image digest."""

    # The description that the history shows.
    summary: Annotated[str, StoredKey("summary")]
    # The targets of images that the user labelled individually.
    labels: Annotated[dict[str, Target], StoredKey("labels")] = field(default_factory=dict)
    # The targets of images that were relabelled as a group, by a merge, a split or a drop.
    group_labels: Annotated[dict[str, Target], StoredKey("groups")] = field(default_factory=dict)
    # The complete list of each image's boxes, the main box first.
    boxes: Annotated[dict[str, list[Box]], StoredKey("boxes")] = field(default_factory=dict)
    # Whether a label may also apply to the whole unnamed category that contains its image.
    claims_category: Annotated[bool, StoredKey("claims")] = False
    # The id of the earlier edit that this edit undoes, or "".
    undone_edit_id: Annotated[str, StoredKey("undoes")] = ""

    @property
    def is_empty(self) -> bool:
        """Whether the edit changes nothing, and so is not worth recording."""
        return not (self.labels or self.group_labels or self.boxes or self.undone_edit_id)


@dataclass(frozen=True)
class Corrections:
    """The edit log, and the net effect of the edits that are not undone, in the same terms as `Edit`."""

    edits: dict[str, Edit] = field(default_factory=dict)  # All edits by id, oldest first, undone or not.
    undone_ids: frozenset[str] = frozenset()
    labels: dict[str, Target] = field(default_factory=dict)
    claiming_digests: set[str] = field(
        default_factory=set
    )  # Images whose label may apply to their whole category.
    group_labels: dict[str, Target] = field(default_factory=dict)
    boxes: dict[str, list[Box]] = field(default_factory=dict)

    @property
    def log_hash(self) -> str:
        """A hash that changes with every edit, or "" if the log is empty."""
        return xxh3_64_hexdigest(" ".join(self.edits).encode()) if self.edits else ""

    @property
    def constraints_hash(self) -> str:
        """A hash of the corrections that constrain the model (all but the boxes), or "" if there are none."""
        constraints = [self.labels, sorted(self.claiming_digests), self.group_labels]
        if not any(constraints):
            return ""
        return xxh3_64_hexdigest(json.dumps(constraints, sort_keys=True).encode())

    @property
    def class_names(self) -> list[str]:
        """The distinct class names among the targets: those of groups, then of labels, then of boxes."""
        box_targets = (box.target for boxes in self.boxes.values() for box in boxes)
        targets = dict.fromkeys([*self.group_labels.values(), *self.labels.values(), *box_targets])
        return [target for target in targets if isinstance(target, str)]

    def collect_digests(self) -> set[str]:
        """Return the digest of every image in any edit, including edits that were undone."""
        return {
            digest
            for edit in self.edits.values()
            for digest in (*edit.labels, *edit.group_labels, *edit.boxes)
        }


def append_edit(store: Store, edit: Edit) -> str:
    """Append `edit` to the log. Return its id, which sorts after all earlier ids even under clock skew."""
    last_timestamp = max((int(edit_id[:20]) for edit_id in _list_edits(store)), default=0)
    timestamp = max(time.time_ns(), last_timestamp + 1)
    edit_id = f"{timestamp:020}-{uuid.uuid4().hex[:8]}"
    _write_edit(store, edit_id, edit)
    return edit_id


def read_corrections(store: Store) -> Corrections:
    """Read the edit log of `store`, and replay the edits that are not undone."""
    fingerprints = _list_edits(store)
    edit_ids = sorted(fingerprints)
    edit_list = store.map_concurrently(
        lambda edit_id: _read_edit(store, edit_id, fingerprints[edit_id]), edit_ids
    )
    edits = dict(zip(edit_ids, edit_list, strict=True))
    corrections = Corrections(edits, _find_undone_ids(edits))
    for edit_id, edit in edits.items():
        if edit_id not in corrections.undone_ids:
            _apply_edit(corrections, edit)
    return corrections


def _find_undone_ids(edits: dict[str, Edit]) -> frozenset[str]:
    """Return the ids of the `edits` that are undone. An undo has no effect if it is undone itself."""
    undone_ids: set[str] = set()
    for edit_id, edit in reversed(edits.items()):
        if edit.undone_edit_id and edit_id not in undone_ids:
            undone_ids.add(edit.undone_edit_id)
    return frozenset(undone_ids)


def _apply_edit(corrections: Corrections, edit: Edit) -> None:
    """Update `corrections` in place with the effect of `edit`."""
    for digest, target in (edit.group_labels | edit.labels).items():
        boxes = corrections.boxes.get(digest)
        if boxes:
            # Relabelling an image also relabels the boxes that have the same target as its main box.
            corrections.boxes[digest] = [
                box._replace(target=target) if box.target == boxes[0].target else box for box in boxes
            ]
        if digest in edit.labels or digest in corrections.labels:
            corrections.labels[digest] = target
            if edit.claims_category:
                corrections.claiming_digests.add(digest)
            else:
                corrections.claiming_digests.discard(digest)
    corrections.group_labels.update(edit.group_labels)
    corrections.boxes.update(edit.boxes)


def remove_corrections(store: Store, digests: Container[str]) -> None:
    """Remove the images with these `digests` from every edit in the log."""
    for edit_id, edit in read_corrections(store).edits.items():
        erased_edit = replace(
            edit,
            labels={digest: target for digest, target in edit.labels.items() if digest not in digests},
            group_labels={
                digest: target for digest, target in edit.group_labels.items() if digest not in digests
            },
            boxes={digest: boxes for digest, boxes in edit.boxes.items() if digest not in digests},
        )
        if erased_edit != edit:
            _write_edit(store, edit_id, erased_edit)


def _list_edits(store: Store) -> dict[str, str]:
    """Return the fingerprint of each edit's file, by edit id."""
    fingerprints = {}
    for path, fingerprint in store.get_fingerprints(CORRECTIONS_DIRECTORY).items():
        file_name = path.rpartition("/")[2]
        if _EDIT_FILE_PATTERN.fullmatch(file_name):
            fingerprints[file_name.removesuffix(".json")] = fingerprint
    return fingerprints


def _write_edit(store: Store, edit_id: str, edit: Edit) -> None:
    store.write(f"{CORRECTIONS_DIRECTORY}/{edit_id}.json", json.dumps(to_stored(edit)).encode(), durable=True)


@lru_cache(maxsize=2**16)
def _read_edit(store: Store, edit_id: str, fingerprint: str) -> Edit:
    """Read one edit. `fingerprint` is only a cache key, because `forget` rewrites edit files."""
    path = f"{CORRECTIONS_DIRECTORY}/{edit_id}.json"
    try:
        edit = from_stored(Edit, json.loads(store.read(path)))
        boxes = {digest: [Box(*values) for values in rows] for digest, rows in edit.boxes.items()}
        return replace(edit, boxes=boxes)
    except ValueError, TypeError, AttributeError:
        raise CommonsightError(
            f"{store.url}/{path} is damaged; restore it, or move it away to continue without that edit"
        ) from None

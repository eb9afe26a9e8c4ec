"""Applying the user's corrections."""

import logging

lazy from distributed import Client

from commonsight.arguments import RunOptions
from commonsight.corrections.log import Edit, append_edit
from commonsight.errors import BusyError
from commonsight.flows.update import update_flow
from commonsight.storage.manifest import Changes
from commonsight.storage.store import Store

log = logging.getLogger(__name__)


def apply_edit(store: Store, edit: Edit, options: RunOptions, client: Client | None) -> Changes:
    """Record `edit` in `store`, learn from it, and return what changed. No source is read."""
    if not edit.is_empty:
        append_edit(store, edit)
    try:
        return update_flow(store.url, options, client)
    except BusyError:
        log.warning("The corrections are saved. The run in progress, or else the next, learns from them.")
        return Changes()

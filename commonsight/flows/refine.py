"""Refining a store's boxes and masks."""

from dataclasses import replace

lazy from distributed import Client

from commonsight.arguments import RunOptions
from commonsight.flows.update import update_store
from commonsight.orchestration.recording import flow
from commonsight.settings import parse_options
from commonsight.storage.manifest import Changes
from commonsight.storage.store import Store


@flow
def refine_flow(
    store: str, categories: list[int], stop: bool, options: RunOptions, client: Client | None = None
) -> Changes:
    """Refine `categories`, or all if it is empty, now and in later runs. `stop` ends that."""
    request, runtime = parse_options(options)
    request = replace(request, refine=None if stop else categories, stop_refining=stop)
    return update_store(Store(store), request, runtime, client)

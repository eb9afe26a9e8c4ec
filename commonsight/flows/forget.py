"""Removing images from a store, with all the data that it holds about them."""

from dataclasses import replace

lazy from distributed import Client

from commonsight.arguments import ClusterOptions, normalize_sources
from commonsight.flows.update import update_store
from commonsight.orchestration.recording import flow
from commonsight.settings import parse_options
from commonsight.storage.manifest import Changes
from commonsight.storage.store import Store


@flow
def forget_flow(
    store: str, sources: list[str], options: ClusterOptions, client: Client | None = None
) -> Changes:
    """Erase from `store` the images that `sources` name, and return what changed."""
    request, runtime = parse_options(options)
    return update_store(Store(store), replace(request, forget=normalize_sources(sources)), runtime, client)

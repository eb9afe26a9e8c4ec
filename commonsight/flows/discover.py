"""Discovery, and recognition with the model that it learned.

`flows/update.py` has the stages of a run: plan, ingest, learn, predict and publish.
"""

from dataclasses import replace
from typing import Any

lazy import pandas as pd
lazy from distributed import Client

from commonsight.arguments import Options, RunOptions
from commonsight.catalog.snapshot import Snapshot
from commonsight.execution.executor import open_executor
from commonsight.flows.update import update_store
from commonsight.orchestration.recording import flow, stage
from commonsight.settings import Settings, parse_options
from commonsight.sources import list_sources
from commonsight.storage.manifest import Changes
from commonsight.storage.store import Store
from commonsight.storage.weights import check_encoder
from commonsight.tasks.classify import classify_items


@flow
def discover_flow(
    sources: list[str], store: str, options: Options, client: Client | None = None, prune: bool = False
) -> Changes:
    """Bring `store` up to date with `sources`, and return what changed.

    With `prune`, the run continues even if most of the stored images are missing.
    """
    request, runtime = parse_options(options)
    return update_store(Store(store), replace(request, sources=sources, prune=prune), runtime, client)


@flow
def classify_flow(
    sources: list[Any], store: str, options: RunOptions, client: Client | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of results.csv and of objects.csv for the images in `sources`. Nothing is written."""
    snapshot = Snapshot.open(store)
    request, runtime = parse_options(options)
    settings = Settings(request.require_stored_settings(snapshot.manifest.settings, "classify"), runtime)
    check_encoder(settings, snapshot.manifest.encoder)
    items = list_sources(sources, snapshot.store.url, runtime.web)
    with open_executor(runtime, client, len(items)) as executor:
        return stage("Classifying", classify_items)(executor, snapshot, settings, items)

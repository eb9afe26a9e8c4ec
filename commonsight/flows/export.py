"""Writing a data set."""

from functools import partial
from typing import Any

lazy from distributed import Client

from commonsight.arguments import ClusterOptions, WebOptions
from commonsight.catalog.snapshot import Snapshot
from commonsight.datasets.exports import ExportSummary, export_dataset
from commonsight.execution.executor import open_executor
from commonsight.settings import parse_runtime_settings


def export_flow(
    snapshot: Snapshot, format: str, out: str, options: dict[str, Any], client: Client | None = None
) -> ExportSummary:
    """Export `snapshot` to `out` in `format`. A small export runs inline, unless `options` name a cluster."""
    runtime_names = (*ClusterOptions.__annotations__, *WebOptions.__annotations__)
    runtime = parse_runtime_settings({name: options.pop(name, None) for name in runtime_names})
    return export_dataset(
        snapshot, format, out, partial(open_executor, runtime, client), runtime.web, **options
    )

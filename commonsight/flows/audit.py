"""Auditing the labels of a set that has been discovered."""

lazy import pandas as pd
lazy from distributed import Client

from commonsight.arguments import Options
from commonsight.base.csv_writer import encode_csv
from commonsight.catalog.snapshot import Snapshot
from commonsight.catalog.views import write_view
from commonsight.execution.executor import open_executor
from commonsight.execution.partitions import Partitioner
from commonsight.orchestration.recording import flow, stage
from commonsight.report import write_report
from commonsight.settings import parse_runtime_settings
from commonsight.storage.lock import lock_store
from commonsight.storage.schema import ISSUES_FILE
from commonsight.storage.store import Store
from commonsight.tasks.audit import find_issues, read_labelled_set

# In sizing the cluster, checking this many labels counts as extracting one image.
LABELS_PER_EXTRACTION = 1_000


@flow
def audit_flow(
    sources: list[str], store: str, labels: list[str], options: Options, client: Client | None = None
) -> pd.DataFrame:
    """Write issues.csv and its report page. With no `labels` files, directories are the classes."""
    runtime = parse_runtime_settings(options)
    with lock_store(Store(store)):
        snapshot = Snapshot.open(store)
        labelled_images = stage("Reading labels", read_labelled_set)(snapshot, sources, labels)
        with open_executor(runtime, client, len(labelled_images) // LABELS_PER_EXTRACTION) as executor:
            issues = stage("Checking", find_issues)(executor, snapshot, labelled_images)
            write_view(snapshot.store, ISSUES_FILE, encode_csv(issues))
            with Partitioner(snapshot.store, executor) as partitioner:
                stage("Reporting", write_report)(partitioner, snapshot)
    return issues

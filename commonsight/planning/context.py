"""`RunContext`: what every stage of one run shares."""

from dataclasses import dataclass

from commonsight.execution.executor import Executor
from commonsight.execution.partitions import Partitioner
from commonsight.pipelines.base import Pipeline
from commonsight.settings import Settings
from commonsight.storage.store import Store


@dataclass(frozen=True)
class RunContext:
    """The store that a run holds locked, its settings and its workers. It stays on the driver."""

    store: Store
    settings: Settings
    pipeline: Pipeline
    executor: Executor
    partitioner: Partitioner

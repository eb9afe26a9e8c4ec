"""Suggesting category names with the second network."""

lazy from distributed import Client

from commonsight.arguments import RunOptions
from commonsight.catalog.snapshot import Snapshot
from commonsight.execution.executor import open_executor
from commonsight.orchestration.recording import flow, stage
from commonsight.settings import Settings, parse_runtime_settings
from commonsight.tasks.suggest import IMAGES_PER_CATEGORY, suggest_names


@flow
def name_flow(store: str, words: list[str] | None, options: RunOptions, client: Client | None = None) -> None:
    """Suggest a name for each category that the user has not named, from `words` or the default words."""
    snapshot = Snapshot.open(store)
    settings = Settings(snapshot.settings, parse_runtime_settings(options))
    image_count = 0 if snapshot.manifest.embeddings else IMAGES_PER_CATEGORY * len(snapshot.categories)
    with open_executor(settings.runtime, client, image_count) as executor:
        stage("Naming", suggest_names)(executor, snapshot, settings, words)

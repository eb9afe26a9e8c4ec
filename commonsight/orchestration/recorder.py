"""Recording a run on Prefect: its stages, logs, progress and results.

Prefect receives only closures, so it never inspects, hashes or persists the real arguments and results. If
the server fails, the run continues without being recorded.
"""

import inspect
import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from uuid import UUID

import prefect
from prefect import artifacts, settings, states
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from xxhash import xxh3_64_hexdigest

from commonsight.base.terminal import escape_controls, escape_log_record
from commonsight.errors import CommonsightError
from commonsight.execution import progress
from commonsight.execution.services import start_service
from commonsight.orchestration.prefect_api import PrefectApi, find_local_api, prepare_home_environment
from commonsight.orchestration.prefect_client import use_api_for_top_level_run
from commonsight.orchestration.summary import RESULT_FILES, escape_markdown, format_summary
from commonsight.report import render_contact_sheet
from commonsight.sources import strip_credentials
lazy from commonsight.catalog.snapshot import Snapshot
lazy from commonsight.orchestration.events import Event

log = logging.getLogger(__name__)

# Seconds between progress updates, and between checks for cancellation. Each is a blocking request.
UPDATE_INTERVAL = 2.0
# The maximum number of sources, events or categories that a flow run's page lists.
MAX_LISTED_ITEMS = 500
# Seconds without requests after one has failed, so that a dead server does not slow every stage.
FAILURE_BACKOFF = 300.0


class CancelledError(CommonsightError):
    """The run was cancelled in Prefect."""


def run_as_flow[R](
    flow_name: str,
    run_name: str,
    function: Callable[[], R],
    parameters: dict[str, Any],
    api: PrefectApi | None,
) -> R:
    """Call `function` as a flow run on `api`, or as a subflow of the user's flow if `api` is None.

    `parameters` are only displayed on the run's page.
    """

    def call_with_watchdog() -> R:
        run_id = _get_flow_run_id()
        if not (api and run_id):  # There is no run id if the server failed to create the run.
            return function()
        environment = api.get_client_environment() | prepare_home_environment()
        with start_service("the watchdog", "commonsight.orchestration.watchdog", str(run_id), environment):
            return function()

    def call_in_flow(body: Callable[..., Any]) -> None:
        redacted_parameters = {name: _redact_parameter(value) for name, value in parameters.items()}
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in parameters]
        body.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        with use_api_for_top_level_run(api) if api else nullcontext():
            decorator = prefect.flow(
                name=flow_name,
                flow_run_name=lambda: escape_controls(run_name),
                retries=0,
                persist_result=False,
                validate_parameters=False,
            )
            decorator(body)(**redacted_parameters)

    return _call_exactly_once(call_in_flow, call_with_watchdog)


def _get_flow_run_id() -> UUID | None:
    context = FlowRunContext.get()
    return context.flow_run.id if context and context.flow_run else None


def _call_exactly_once[R](
    call_in_prefect: Callable[[Callable[..., Any]], None], function: Callable[[], R]
) -> R:
    """Call `function` through `call_in_prefect`, or directly if Prefect fails before calling it.

    Return its result, or raise its exception, even if Prefect fails afterwards.
    """
    results: list[R] = []
    failures: list[BaseException] = []

    def capture_result(**_: Any) -> State[Any] | None:
        try:
            results.append(function())
        except (KeyboardInterrupt, CancelledError) as failure:
            failures.append(failure)
            return states.Cancelled(message=str(failure) or "It was interrupted with Ctrl-C.")
        except BaseException as failure:
            failures.append(failure)
            raise
        return None

    try:
        call_in_prefect(capture_result)
    except Exception as error:
        if not failures:
            _warn_not_recorded(error)
    if failures:
        raise failures[0] from failures[0].__cause__
    return results[0] if results else function()


def _warn_not_recorded(error: Exception) -> None:
    log.warning("Prefect's server failed to record this run (%s). The run continues.", type(error).__name__)


def _redact_parameter(value: Any) -> Any:
    """Return `value` as JSON data, without credentials, image data or control characters."""
    if isinstance(value, dict):
        return {key: _redact_parameter(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list):
        entries = [_redact_parameter(entry) for entry in value[:MAX_LISTED_ITEMS]]
        return [*entries, "…"] if len(value) > MAX_LISTED_ITEMS else entries
    if isinstance(value, bytes | bytearray) or hasattr(value, "ndim"):
        return "an image"
    if isinstance(value, int | float | None):
        return value
    return escape_controls(strip_credentials(str(value)))


class _RunLogHandler(logging.Handler):
    """Copies the package's log records to the flow run's log."""

    def __init__(self) -> None:
        super().__init__()
        self._run_logger = prefect.get_run_logger()
        # Python prints warnings only if no handler exists, and adding this one must not hide them.
        has_other_handlers = logging.getLogger("commonsight").hasHandlers()
        self._fallback_handler = None if has_other_handlers else logging.lastResort

    def emit(self, record: logging.LogRecord) -> None:
        """Send `record` to the flow run's log."""
        escape_log_record(record)  # in place, so also for the handlers that follow
        self._run_logger.log(record.levelno, record.getMessage())
        if self._fallback_handler and record.levelno >= self._fallback_handler.level:
            self._fallback_handler.handle(record)


class Recorder:
    """Records stages, logs, progress and results on the current flow run.

    A run started from a terminal has no runner to stop it, so it needs `polls_for_cancellation`.
    """

    def __init__(self, polls_for_cancellation: bool) -> None:
        self._polls_for_cancellation = polls_for_cancellation
        self._run_id = _get_flow_run_id()
        self._failure_time: float | None = None
        self._cancellation_check_time = time.monotonic()

    @contextmanager
    def forward_logs_and_progress(self) -> Iterator[None]:
        """Send the package's log records and progress updates to the flow run."""
        logger = logging.getLogger("commonsight")
        handler = _RunLogHandler()
        logger.addHandler(handler)
        try:
            with (
                progress.progress_listener.set(self._track_progress),
                progress.run_log.set(prefect.get_run_logger().info),
            ):
                yield
        finally:
            logger.removeHandler(handler)

    def run_stage[R](self, label: str, function: Callable[[], R]) -> R:
        """Call `function` as a Prefect task named `label`, and return its result."""

        def call_in_task(body: Callable[..., Any]) -> None:
            options: dict[str, Any] = {"retries": 0, "persist_result": False, "cache_policy": NO_CACHE}
            prefect.task(name=label, task_run_name=label, **options)(lambda: body())()

        self._raise_if_cancelled()
        return function() if self._is_backing_off() else _call_exactly_once(call_in_task, function)

    def record_results(self, snapshot: Snapshot, changes_text: str, events: list[Event]) -> None:
        """Log the results, emit `events`, and create the summary, categories and contact sheet artifacts."""
        store_url = snapshot.store.url
        event_messages = [event.message for event in events[:MAX_LISTED_ITEMS]]
        sentences = [snapshot.summary, f"This run: {changes_text}.", *event_messages]
        file_lines = [f"{title}: {store_url}/{file_name}" for title, file_name in RESULT_FILES.items()]
        for line in [*sentences, *file_lines]:
            prefect.get_run_logger().info(escape_controls(line))

        store_hash = xxh3_64_hexdigest(store_url.encode(errors="surrogateescape"))
        resource = {
            "prefect.resource.id": f"commonsight.store.{store_hash}",
            "prefect.resource.name": escape_controls(store_url),
        }
        for event in events:
            payload = {"message": event.message} | event.metrics
            emit_event(f"commonsight.{event.name}", resource, payload=payload)
        self._create_artifacts(snapshot, sentences)

    def _create_artifacts(self, snapshot: Snapshot, sentences: list[str]) -> None:
        # Report links work only if this run is recorded on the local server.
        local_api = find_local_api()
        if local_api and local_api.password != settings.PREFECT_API_AUTH_STRING.value():
            local_api = None
        markdown = format_summary(snapshot, sentences, local_api)
        self._try_request(artifacts.create_markdown_artifact, markdown, "summary", _sync=True)

        categories = snapshot.categories.nlargest(MAX_LISTED_ITEMS, "images")
        if len(categories):
            # Prefect's UI renders the cells of a table as Markdown.
            categories["name"] = categories["name"].map(escape_markdown)
            categories = categories.rename(columns={"added": "first seen in run"})
            rows = json.loads(categories.to_json(orient="records"))
            self._try_request(artifacts.create_table_artifact, rows, "categories", _sync=True)
            image_url = render_contact_sheet(snapshot)
            self._try_request(artifacts.create_image_artifact, image_url, "contact-sheet", _sync=True)

    @contextmanager
    def _track_progress(self, label: str, total: int) -> Iterator[progress.ProgressCallback]:
        artifact_id = self._try_request(
            artifacts.create_progress_artifact, 0.0, description=label, _sync=True
        )
        completed = 0
        update_time = time.monotonic()

        def update_progress(amount: int) -> None:
            nonlocal completed, update_time
            completed += amount
            if artifact_id and (completed >= total or time.monotonic() > update_time + UPDATE_INTERVAL):
                percent = min(100 * completed / total, 100.0)
                self._try_request(artifacts.update_progress_artifact, artifact_id, percent, _sync=True)
                update_time = time.monotonic()
            self._raise_if_cancelled()

        yield update_progress

    def _raise_if_cancelled(self) -> None:
        def is_cancelled(run_id: UUID) -> bool:
            with prefect.get_client(sync_client=True) as client:
                return client.read_flow_run(run_id).state_type in ("CANCELLING", "CANCELLED")

        next_check_time = self._cancellation_check_time + UPDATE_INTERVAL
        if self._polls_for_cancellation and time.monotonic() > next_check_time:
            if self._try_request(is_cancelled, self._run_id):
                raise CancelledError("the run was cancelled in Prefect")
            self._cancellation_check_time = time.monotonic()

    def _is_backing_off(self) -> bool:
        return self._failure_time is not None and time.monotonic() < self._failure_time + FAILURE_BACKOFF

    def _try_request(self, request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return `request(*args, **kwargs)`, or None if it fails or another request failed recently."""
        if not self._is_backing_off():
            try:
                return request(*args, **kwargs)
            except Exception as error:
                self._failure_time = time.monotonic()
                _warn_not_recorded(error)
        return None

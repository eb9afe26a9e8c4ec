"""The flow that Prefect deployments run, and the service that executes one of its runs for `schedule`."""

import inspect
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, cast, get_type_hints

import prefect
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.states import Completed
lazy from prefect.flow_engine import run_flow

from commonsight.arguments import Options
from commonsight.errors import BusyError
from commonsight.execution.services import ParentConnection
from commonsight.orchestration.prefect_api import SECRET_URLS_VARIABLE
from commonsight.orchestration.recording import format_run_name, record_on_current_run
from commonsight.orchestration.runner import create_skipped_state, list_unfinished_runs
from commonsight.settings import OPTIONS
lazy from commonsight.flows.discover import discover_flow

# Seconds between a manual run's attempts to lock the store.
LOCK_RETRY_INTERVAL = 2.0
# The maximum seconds that a run waits for an older one to go first. The older run's process may have died.
QUEUE_TIMEOUT = 300.0
# Parameter types for the settings whose Python types Prefect's Run form cannot display.
FORM_TYPES: dict[str, Any] = {
    **dict.fromkeys(("examples", "weights", "text_weights", "mask_weights"), str | None),
    "classes": list[str] | str | None,
}


def _add_setting_parameters(function: Callable[..., State[Any]]) -> Callable[..., State[Any]]:
    """Replace `**settings` in the signature of `function` with one parameter for each setting.

    Prefect builds its Run form from the signature, the annotations and the docstring's `Args` section.
    """
    *parameters, _ = inspect.signature(function).parameters.values()
    types = get_type_hints(Options) | FORM_TYPES | {"features": Literal[OPTIONS["features"].choices] | None}
    parameters += [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=types[name])
        for name in OPTIONS
    ]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    help_lines = (f"    {name}: {spec.help}" for name, spec in OPTIONS.items())
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *help_lines])
    return function


def _get_run_name() -> str:
    return format_run_name(prefect.runtime.flow_run.parameters["store"])


@prefect.flow(
    name="commonsight-discover",
    description="Bring a store up to date with its sources. A setting left empty keeps its stored value.",
    flow_run_name=_get_run_name,
    persist_result=False,
)
@_add_setting_parameters
def scheduled_discover(
    sources: list[str],
    store: str,
    given: dict[str, Any] | None = None,
    prune: bool = False,
    **settings: Any,
) -> State[Any]:
    """Bring a store up to date with its sources.

    Args:
        sources: Directories, archives, lists or URLs of images.
        store: The directory or URL that holds the results.
        given: Settings as one JSON object. A field below takes precedence.
        prune: Continue even if most stored images are missing from the sources.
    """
    secret_urls = json.loads(os.environ.get(SECRET_URLS_VARIABLE, "{}"))

    def restore_credentials(value: Any) -> Any:
        return secret_urls.get(value, value) if isinstance(value, str) else value

    overrides = (given or {}) | {name: value for name, value in settings.items() if value is not None}
    options = cast(Options, {name: restore_credentials(value) for name, value in overrides.items()})
    sources = [restore_credentials(source) for source in sources]
    context = FlowRunContext.get()
    assert context
    assert context.flow_run

    is_first_attempt = True
    with record_on_current_run():
        while True:
            try:
                changes = discover_flow(sources, store, options, prune=prune)
                state: State[Any] = Completed(message=f"{changes.format_summary()}.")
                return state
            except BusyError:
                if context.flow_run.auto_scheduled:
                    return create_skipped_state()
            if is_first_attempt:
                prefect.get_run_logger().info("Another run is writing to the store. This run waits for it.")
                is_first_attempt = False
            _wait_for_older_runs(context.flow_run)


def _wait_for_older_runs(run: FlowRun) -> None:
    """Sleep for LOCK_RETRY_INTERVAL, and then until `run` is the oldest or QUEUE_TIMEOUT has passed."""
    deadline = time.monotonic() + QUEUE_TIMEOUT
    time.sleep(LOCK_RETRY_INTERVAL)
    while _has_older_run(run) and time.monotonic() < deadline:
        time.sleep(LOCK_RETRY_INTERVAL)


def _has_older_run(run: FlowRun) -> bool:
    """Return whether an unfinished run of the same deployment and store was created before `run`."""
    with suppress(Exception), prefect.get_client(sync_client=True) as client:
        runs = list_unfinished_runs(client, run.deployment_id) if run.deployment_id else []
        creation_times = [
            other.created for other in runs if other.parameters["store"] == run.parameters["store"]
        ]
        return min(filter(None, creation_times)) != run.created
    return False


def main() -> None:
    """Run as a service, whose argument is a flow run's id. Fail if its final state cannot be recorded."""
    parent = ParentConnection()
    parent.on_stop(lambda: os._exit(1))
    with prefect.get_client(sync_client=True) as client:
        run = client.read_flow_run(parent.arguments)
    run_flow(scheduled_discover, run, return_type="state")


if __name__ == "__main__":
    main()

"""Deploying a flow with a cron schedule, and running it through any outage of Prefect's server."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import httpx
from cronsim import CronSim, CronSimError
lazy import prefect
lazy from prefect.client.orchestration import SyncPrefectClient
lazy from prefect.types.entrypoint import EntrypointType
lazy from prefect.utilities.urls import url_for

from commonsight.base.terminal import escape_controls
from commonsight.errors import CommonsightError, UsageError
from commonsight.orchestration.prefect_api import (
    PrefectApi,
    find_api,
    find_local_api,
    prepare_home_environment,
    use_prefect_environment,
)
from commonsight.orchestration.server import (
    DEFAULT_PORT,
    add_password_hint,
    make_server_directory,
    start_server,
)
from commonsight.sources import strip_credentials
from commonsight.storage.lock import hold_file_lock
lazy from commonsight.orchestration.prefect_client import use_api
lazy from commonsight.orchestration.runner import Runner

# Seconds between requests for runs that are due.
POLL_INTERVAL = 2.0
# Seconds to wait for a stopped `commonsight ui` to restart, before the schedule starts its own server.
SERVER_RESTART_TIMEOUT = 10.0


@dataclass(frozen=True)
class ScheduledFlow:
    """A flow, its parameters, and when to run it."""

    # Imports and returns the flow. Its module must also be a service that executes one flow run.
    import_flow: Callable[[], prefect.Flow[..., Any]]
    deployment_name: str
    cron: str
    parameters: dict[str, Any]  # stored on the server
    environment: dict[str, str]  # passed to each run's process, and never sent to the server


def serve_schedule(scheduled_flow: ScheduledFlow, print_line: Callable[[str], None]) -> None:
    """Deploy `scheduled_flow` and execute its runs until interrupted. Start a local server if there is none.

    `print_line` receives the time of the first run and the deployment's URL, and then a line for each event.
    """

    def print_event(line: str) -> None:
        print_line(escape_controls(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {line}"))

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        busy_error = CommonsightError("this schedule is already running; stop that process to change it")
        lock_file = make_server_directory() / f"{scheduled_flow.deployment_name}.lock"
        stack.enter_context(hold_file_lock(lock_file, busy_error))
        api = find_api() or _start_local_server(stack, DEFAULT_PORT)
        with use_prefect_environment(api):  # Prefect reads the environment when it is first imported.
            flow = scheduled_flow.import_flow()

        deployment_id, page_url = _create_deployment(api, flow, scheduled_flow)
        next_run_time = compute_next_run_time(scheduled_flow.cron)
        print_line(f"The next run is at {next_run_time:%Y-%m-%d %H:%M} UTC. Watch it at {page_url}")
        runner = Runner(deployment_id, flow.fn.__module__, print_event)
        _poll_until_interrupted(runner, api, scheduled_flow.environment, print_event)


def compute_next_run_time(cron: str) -> datetime:
    """Return when `cron` is next due, in UTC. Raise `UsageError` if it is invalid or never due."""
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it needs five fields")
        return next(CronSim(cron, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        reason = str(error) or "it is never due"
        raise UsageError(
            f'--cron {cron!r} is invalid ({reason}); "0 3 * * *" is 03:00 UTC each day'
        ) from None


def _poll_until_interrupted(
    runner: Runner, api: PrefectApi, environment: dict[str, str], print_line: Callable[[str], None]
) -> None:
    is_in_outage = False
    with ExitStack() as server_stack:
        try:
            while True:
                if _has_local_server_stopped(api):
                    print_line("Prefect's server stopped. The schedule starts a new one unless it restarts.")
                    is_in_outage = True
                    time.sleep(SERVER_RESTART_TIMEOUT)
                    server_stack.close()
                    previous_port = urlsplit(api.url).port or DEFAULT_PORT
                    api = find_local_api() or _start_local_server(server_stack, previous_port)
                try:
                    with _open_client(api) as client:
                        api_environment = api.get_client_environment()
                        runner.poll(client, environment | api_environment | prepare_home_environment())
                except httpx.HTTPError as error:
                    if not (is_in_outage or _has_local_server_stopped(api)):
                        failure_text = _format_failure(api, error)
                        print_line(f"{failure_text}. An active run continues; later runs wait.")
                    is_in_outage = True
                else:
                    if is_in_outage:
                        ui_url = _format_page_url(api, api.url.removesuffix("/api"))
                        print_line(f"Prefect's server is available again, at {ui_url}")
                    is_in_outage = False
                time.sleep(POLL_INTERVAL)
        finally:
            runner.stop()
            if not _has_local_server_stopped(api):
                # If this fails, the next start of the schedule finalizes the stopped run.
                with suppress(Exception), _open_client(api) as client:
                    runner.close(client)


def _start_local_server(stack: ExitStack, preferred_port: int) -> PrefectApi:
    """Start the local server, which stops when `stack` closes, and return its API."""
    server = stack.enter_context(start_server(preferred_port, allow_other_port=True))
    server.wait_until_ready()
    return find_local_api() or server.wait()


def _has_local_server_stopped(api: PrefectApi) -> bool:
    """Return whether `api` is a local server that has stopped. Another user may now listen on its port."""
    return bool(api.password) and find_local_api() != api


@contextmanager
def _open_client(api: PrefectApi) -> Iterator[SyncPrefectClient]:
    with use_prefect_environment(api), use_api(api), prefect.get_client(sync_client=True) as client:
        yield client


def _create_deployment(
    api: PrefectApi, flow: prefect.Flow[..., Any], scheduled_flow: ScheduledFlow
) -> tuple[UUID, str]:
    """Create or update the deployment. Return its id and the URL of its page."""
    options: dict[str, Any] = {
        "cron": scheduled_flow.cron,
        "parameters": scheduled_flow.parameters,
        "entrypoint_type": EntrypointType.MODULE_PATH,
        "paused": False,
        "_sync": True,
    }
    try:
        with _open_client(api):
            deployment: Any = flow.to_deployment(scheduled_flow.deployment_name, **options)
            deployment_id = deployment.apply(_sync=True)
            page_url = url_for("deployment", obj_id=deployment_id) or api.url
            return deployment_id, _format_page_url(api, page_url)
    except Exception as error:
        raise CommonsightError(_format_failure(api, error)) from error


def _format_failure(api: PrefectApi, error: Exception) -> str:
    return f"Prefect's server at {strip_credentials(api.url)} cannot be used ({type(error).__name__})"


def _format_page_url(api: PrefectApi, page_url: str) -> str:
    return add_password_hint(page_url) if api.password else strip_credentials(page_url)

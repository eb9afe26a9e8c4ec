"""Serving one Prefect deployment: its flow runs execute one at a time, each in a new process.

Prefect's own runner exits, and kills its runs, when the server misses three polls. It also serialises runs
with a concurrency limit, whose leases do not survive a server restart. This runner survives both.
"""

import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

from prefect import states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound

from commonsight.errors import CommonsightError
from commonsight.execution.services import Service, start_service

# How many times a run is started if its server or machine keeps failing before its final state is recorded.
MAX_ATTEMPTS = 3


def create_skipped_state() -> State[Any]:
    """Return the state for a scheduled run that is due during another. The next run does its work."""
    return states.Cancelled(name="Skipped", message="Another run is in progress.")


def list_unfinished_runs(client: SyncPrefectClient, deployment_id: UUID) -> list[FlowRun]:
    """Return the deployment's flow runs that a runner has accepted and that have no final state."""
    state_filter = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    run_filter = {"deployment_id": {"any_": [deployment_id]}, "state": state_filter}
    return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(run_filter))


class _ActiveRun(NamedTuple):
    run_id: UUID
    service: Service


class Runner:
    """Starts a deployment's due runs as the service `module`, and calls `print_line` when each finishes."""

    def __init__(self, deployment_id: UUID, module: str, print_line: Callable[[str], None]) -> None:
        self._deployment_id = deployment_id
        self._module = module
        self._print_line = print_line
        self._active_run: _ActiveRun | None = None
        self._service_stack = ExitStack()
        self._is_paused = False

    def poll(self, client: SyncPrefectClient, environment: Mapping[str, str]) -> None:
        """Check the active run, and start the next due run with `environment`. Safe to retry on an error."""
        self._check_deployment(client)
        if self._active_run:
            self._check_active_run(client, self._active_run)
        if not self._active_run:
            for orphaned_run in self._list_runs_of_this_host(client):
                self._finalize_run(client, orphaned_run)

        for run in client.get_scheduled_flow_runs_for_deployments([self._deployment_id], datetime.now(UTC)):
            if self._active_run:
                # Manual runs and retries stay scheduled, and start later.
                if run.auto_scheduled and not run.run_count:
                    client.set_flow_run_state(run.id, create_skipped_state(), force=True)
                    self._report_state(create_skipped_state())
            elif client.set_flow_run_state(run.id, states.Pending()).status == SetStateStatus.ACCEPT:
                client.update_flow_run(run.id, infrastructure_pid=socket.gethostname())
                service = start_service("The run", self._module, str(run.id), environment)
                self._active_run = _ActiveRun(run.id, self._service_stack.enter_context(service))

    def stop(self) -> None:
        """Stop the active run's process, without contacting the server."""
        self._service_stack.close()
        self._active_run = None

    def close(self, client: SyncPrefectClient) -> None:
        """After `stop`, mark the stopped run Cancelled, and pause the deployment so no runs accumulate."""
        for run in self._list_runs_of_this_host(client):
            client.set_flow_run_state(
                run.id, states.Cancelled(message="Its schedule was stopped."), force=True
            )
        client.update_deployment(self._deployment_id, DeploymentUpdate(paused=True))

    def _check_deployment(self, client: SyncPrefectClient) -> None:
        """Report when the deployment is paused or resumed. Raise `CommonsightError` if it was deleted."""
        try:
            deployment = client.read_deployment(self._deployment_id)
        except ObjectNotFound:
            raise CommonsightError(
                "the schedule's deployment was deleted in Prefect; run `commonsight schedule` again"
            ) from None
        is_paused = deployment.paused or not any(schedule.active for schedule in deployment.schedules)
        if is_paused != self._is_paused:
            self._print_line(
                "Paused in Prefect: no run starts until it is resumed." if is_paused else "Resumed."
            )
        self._is_paused = is_paused

    def _list_runs_of_this_host(self, client: SyncPrefectClient) -> list[FlowRun]:
        runs = list_unfinished_runs(client, self._deployment_id)
        return [run for run in runs if run.infrastructure_pid in (None, socket.gethostname())]

    def _check_active_run(self, client: SyncPrefectClient, active_run: _ActiveRun) -> None:
        """Finalize the run if its process has exited, or if it was cancelled or deleted in Prefect."""
        exit_status = active_run.service.process.poll()
        try:
            run = client.read_flow_run(active_run.run_id)
        except ObjectNotFound:
            self.stop()
            self._report_state(states.Cancelled(message="It was deleted."))
            return
        assert run.state
        if exit_status is None and not (run.state.is_cancelling() or run.state.is_cancelled()):
            return
        # The flow records its own errors. So a process that exits unsignalled while its run is still
        # Running has lost the server, and the run is retried rather than marked Crashed.
        has_crashed = exit_status is not None and (exit_status < 0 or run.state.is_pending())
        crash_message = f"{active_run.service.format_failure('stopped')}." if has_crashed else None
        self.stop()
        self._finalize_run(client, run, crash_message)

    def _finalize_run(
        self, client: SyncPrefectClient, run: FlowRun, crash_message: str | None = None
    ) -> None:
        """Give a `run` that has no process a final state, or reschedule it, and report that state."""
        state = run.state
        assert state
        if not state.is_final():
            if state.is_cancelling():
                state = states.Cancelled(message="It was cancelled in Prefect.")
            elif crash_message or run.run_count >= MAX_ATTEMPTS:
                state = states.Crashed(message=crash_message or "Its final state was never recorded.")
            else:
                message = "Its final state was not recorded, so it runs again."
                state = states.Scheduled(scheduled_time=run.expected_start_time, message=message)
            client.set_flow_run_state(run.id, state, force=True)
        self._report_state(state)

    def _report_state(self, state: State[Any]) -> None:
        message = (state.message or "").removeprefix("Flow run encountered an exception: ")
        self._print_line(f"{state.name}: {message}")

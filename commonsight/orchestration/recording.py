"""Decorators that record flows and stages on a Prefect server. With no server, Prefect is not imported."""

import inspect
import logging
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from urllib.parse import urlsplit
lazy from urllib.request import getproxies, proxy_bypass

from commonsight.base.paths import get_real_path
from commonsight.orchestration.prefect_api import PrefectApi, find_api, use_prefect_environment
lazy from commonsight.catalog.snapshot import Snapshot
lazy from commonsight.catalog.tables import open_published_table
lazy from commonsight.execution.partitions import Table
lazy from commonsight.orchestration.events import detect_events
lazy from commonsight.orchestration.recorder import Recorder, run_as_flow
lazy from commonsight.sources import strip_credentials

log = logging.getLogger(__name__)

# Seconds that a server has to accept a connection, before the run starts without being recorded.
CONNECT_TIMEOUT = 2.0

_active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)


def flow[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Record each call of the function `NAME_flow` as a run of the Prefect flow `commonsight-NAME`.

    The function must have a parameter named `store`. Inside a user's Prefect flow, the call is a subflow.
    Inside another commonsight flow, or with no server, it is an ordinary call.
    """

    @wraps(function)
    def call_as_flow(*args: P.args, **kwargs: P.kwargs) -> R:
        if _active_recorder.get():
            return function(*args, **kwargs)
        is_subflow = _is_inside_prefect_run()
        api = None if is_subflow else _find_reachable_api()
        if not (is_subflow or api):
            return function(*args, **kwargs)

        def call_with_recorder() -> R:
            with record_on_current_run(polls_for_cancellation=not is_subflow):
                return function(*args, **kwargs)

        flow_name = f"commonsight-{function.__name__.removesuffix('_flow')}"
        parameters = inspect.signature(function).bind(*args, **kwargs).arguments
        run_name = format_run_name(parameters["store"])
        with use_prefect_environment(api):
            return run_as_flow(flow_name, run_name, call_with_recorder, parameters, api)

    return call_as_flow


def format_run_name(store_url: str) -> str:
    """Return the name of a flow run: the last two path components of `store_url`."""
    location = strip_credentials(store_url) if "://" in store_url else get_real_path(store_url)
    return "/".join(location.rstrip("/").split("/")[-2:]).lstrip("/")


def stage[**P, R](label: str, function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that each call is a Prefect task named `label`, if the run is being recorded."""

    @wraps(function)
    def call_as_stage(*args: P.args, **kwargs: P.kwargs) -> R:
        recorder = _active_recorder.get()
        if recorder is None:
            return function(*args, **kwargs)
        return recorder.run_stage(label, partial(function, *args, **kwargs))

    return call_as_stage


def record_results(previous_images: Table, snapshot: Snapshot, changes_text: str) -> None:
    """Put the results in `snapshot` on the flow run's page, if the run is being recorded.

    `previous_images` is the image table from before the run, with which events are detected.
    """
    if recorder := _active_recorder.get():
        images = open_published_table(previous_images.partitioner, snapshot.manifest, "images")
        events = detect_events(previous_images, images, snapshot.categories, snapshot.changes.removed)
        recorder.record_results(snapshot, changes_text, events)


@contextmanager
def record_on_current_run(polls_for_cancellation: bool = False) -> Iterator[None]:
    """Record stages, logs and progress on the enclosing Prefect flow run, if there is one."""
    if not _is_inside_prefect_run():
        yield
        return
    recorder = Recorder(polls_for_cancellation)
    with _active_recorder.set(recorder), recorder.forward_logs_and_progress():
        yield


def _is_inside_prefect_run() -> bool:
    context = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


def _find_reachable_api() -> PrefectApi | None:
    """Return `find_api()`, or warn and return None if it is unreachable. A proxied URL is not probed."""
    api = find_api()
    if api is None:
        return None
    try:
        url = urlsplit(api.url)
        if url.scheme not in getproxies() or proxy_bypass(url.netloc):
            port = url.port or (443 if url.scheme == "https" else 80)
            socket.create_connection((url.hostname or "", port), CONNECT_TIMEOUT).close()
    except OSError, ValueError:
        log.warning(
            "No Prefect server answers at %s, so this run is not recorded.", strip_credentials(api.url)
        )
        return None
    return api

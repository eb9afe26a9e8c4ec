"""Configuring Prefect's client in this process: which server it uses, its timeouts, and its logging."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import prefect.main  # noqa: F401  (installs Prefect's log handlers now, so that they can be removed)
from prefect import settings
from prefect.events.clients import PrefectEventsClient
from prefect.events.worker import EventsWorker, emit_events_to_cloud
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler

from commonsight.orchestration.prefect_api import PrefectApi

# Both are in seconds, and bound how long an unresponsive server can delay a run.
REQUEST_TIMEOUT = 15
FLUSH_TIMEOUT = 10


@contextmanager
def use_api(api: PrefectApi) -> Iterator[None]:
    """Point Prefect's client at `api`, with short timeouts and no terminal output."""
    overrides: dict[Any, Any] = {
        settings.PREFECT_API_URL: api.url,
        settings.PREFECT_CLIENT_MAX_RETRIES: 1,
        settings.PREFECT_API_REQUEST_TIMEOUT: REQUEST_TIMEOUT,
    }
    if api.password:
        overrides[settings.PREFECT_API_AUTH_STRING] = api.password
    with _suppress_console_logging(), settings.temporary_settings(overrides):
        yield


@contextmanager
def use_api_for_top_level_run(api: PrefectApi) -> Iterator[None]:
    """As `use_api`, and flush logs and events on exit. A subflow leaves both to the user's flow."""
    with use_api(api), ExitStack() as stack:
        if not emit_events_to_cloud():
            # By default, each event that cannot be delivered delays the exit by seven seconds.
            EventsWorker.set_client_override(PrefectEventsClient, reconnection_attempts=2)
            stack.callback(EventsWorker.set_client_override, None)
        # Flushing needs a thread without an event loop, and a notebook's main thread has one.
        flush_thread = stack.enter_context(ThreadPoolExecutor(1))
        for worker in (EventsWorker, APILogWorker):
            stack.callback(flush_thread.submit, worker.drain_all, timeout=FLUSH_TIMEOUT)
        yield


@contextmanager
def _suppress_console_logging() -> Iterator[None]:
    """Keep Prefect's log off the terminal. It still goes to the server."""
    internal_logger = logging.getLogger("prefect._internal")
    console_handlers: list[tuple[logging.Logger, logging.Handler]] = [
        (logging.root, handler)
        for handler in logging.root.handlers
        if isinstance(handler, PrefectConsoleHandler)
    ]
    console_handlers += [(internal_logger, handler) for handler in internal_logger.handlers]
    with ExitStack() as stack:
        for logger, handler in console_handlers:
            logger.removeHandler(handler)
            stack.callback(logger.addHandler, handler)
        # A logger with no handler at all would print through `logging.lastResort`.
        null_handler = logging.NullHandler()
        for name in ("prefect._internal", "prefect", "EventsWorker", "APILogWorker"):
            logger = logging.getLogger(name)
            logger.addHandler(null_handler)
            stack.callback(logger.removeHandler, null_handler)
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False
        yield

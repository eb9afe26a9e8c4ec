"""The Dask cluster that a run uses: the caller's, the one at `--scheduler`, or a local one."""

import json
import logging
import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
lazy from asyncio import CancelledError
lazy from importlib.metadata import version

lazy from distributed import Client, Scheduler, Security

from commonsight.errors import CommonsightError, UsageError
from commonsight.execution.progress import run_log
from commonsight.execution.services import start_service
from commonsight.settings import RuntimeSettings

# With fewer images than this for each worker, loading the encoder costs more time than the worker saves.
IMAGES_PER_WORKER = 12
# Up to this many images are processed faster in the calling process than a cluster can start.
MAX_INLINE_IMAGES = 32
# Seconds to wait for a connection to the scheduler at `--scheduler`, and to that of a local cluster.
CONNECT_TIMEOUT = 5
LOCAL_CONNECT_TIMEOUT = 30

# There is one worker process for each core, so each library is limited to one thread.
THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)


@contextmanager
def open_cluster(settings: RuntimeSettings, client: Client | None, image_count: int) -> Iterator[Client]:
    """Yield `client`, or a client of `settings.scheduler`, or of a local cluster sized for `image_count`.

    A `client` that is passed in is left open.
    """
    if client is not None:
        if settings.scheduler:
            raise UsageError("give either a Dask client or a scheduler's address, not both")
        if client.asynchronous or client.status != "running":
            raise UsageError("the Dask client must be open, and not asynchronous")
        _check_installed_versions(client)
        _log_dashboard_link(client)
        yield client
    elif settings.scheduler:
        with _connect_client(settings.scheduler, CONNECT_TIMEOUT) as remote_client:
            _check_installed_versions(remote_client)
            _log_dashboard_link(remote_client)
            yield remote_client
    else:
        with _start_local_cluster(settings, image_count) as local_client:
            _log_dashboard_link(None)
            yield local_client


@contextmanager
def _start_local_cluster(settings: RuntimeSettings, image_count: int) -> Iterator[Client]:
    arguments = {
        "workers": settings.workers,
        "max_useful_workers": max(1, math.ceil(image_count / IMAGES_PER_WORKER)),
        "free_memory_by_gpu": _query_gpus() if settings.device == "cuda" else {},
    }
    environment = dict.fromkeys(THREAD_LIMIT_VARIABLES, "1")
    module = "commonsight.execution.supervisor"
    with start_service("the local Dask cluster", module, arguments, environment) as supervisor:
        # Resolve the lazy import of distributed now, so that it overlaps with the supervisor's start.
        create_security: Callable[..., Security] = Security
        connection = json.loads(supervisor.wait_until_ready())
        security = create_security(require_encryption=True, **connection["keys"])
        with _connect_client(connection["address"], LOCAL_CONNECT_TIMEOUT, security) as client:
            yield client


@contextmanager
def _connect_client(address: str, timeout: float, security: Security | None = None) -> Iterator[Client]:
    """Yield a client of the scheduler at `address`, without making it Dask's default client."""
    with _suppress_dask_logging():
        try:
            client = Client(
                address, timeout=timeout, security=security, set_as_default=False, name="commonsight"
            )
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"--scheduler {address} is not an address like tcp://host:8786: {error}"
            ) from error
        except Exception as error:
            raise CommonsightError(
                f"no Dask scheduler answers at {address}; check --scheduler, or omit it to run locally"
            ) from error
        try:
            yield client
        finally:
            client.close()


@contextmanager
def _suppress_dask_logging() -> Iterator[None]:
    """Disable the client's loggers. Its failures are also raised, and are reported as one-line errors."""
    # Closing a client cancels its attempt to reconnect, which it may log after the levels are restored.
    logging.getLogger("distributed.client").addFilter(_is_not_cancellation)
    with ExitStack() as stack:
        for name in ("distributed", "distributed.client", "tornado.application"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], CancelledError))


def _check_installed_versions(client: Client) -> None:
    """Raise `CommonsightError` unless the scheduler and all workers have this version of commonsight."""
    expected_version = _get_package_version()
    versions = client.run(version, "commonsight", on_error="return")
    try:
        versions["the scheduler"] = client.run_on_scheduler(version, "commonsight")
    except ImportError as error:
        versions["the scheduler"] = error
    for process, installed_version in versions.items():
        # Any other error is from an unreachable worker, which the scheduler will replace.
        if isinstance(installed_version, str | ImportError) and installed_version != expected_version:
            raise CommonsightError(
                f"install commonsight {expected_version} on every Dask process; {process} lacks it"
            )


def _log_dashboard_link(client: Client | None) -> None:
    """Write the dashboard's URL to the Prefect run's log, if any. `client` is None for a local cluster."""
    write_run_log = run_log.get()
    if write_run_log is None:
        return
    if client and client.run_on_scheduler(_has_dashboard):
        write_run_log(f"Dask's dashboard: {client.dashboard_link}")
    else:
        remedy = "on its scheduler, and omit --no-dashboard" if client else "and give a cluster's --scheduler"
        write_run_log(
            f"This Dask cluster has no dashboard. For one, install commonsight[dashboard] {remedy}."
        )


def _has_dashboard(dask_scheduler: Scheduler) -> bool:
    """Return whether the scheduler serves a dashboard. `Client.dashboard_link` is set even if it does not."""
    applications = getattr(getattr(dask_scheduler, "http_application", None), "applications", [])
    application_types = [type(application) for application in applications]
    return any(cls.__module__.startswith("bokeh") or "Bokeh" in cls.__name__ for cls in application_types)


def _get_package_version() -> str:
    return version("commonsight")


def _query_gpus() -> dict[str, int | None]:
    """Return the free bytes, or None if unknown, of each usable GPU, by its `CUDA_VISIBLE_DEVICES` name."""
    free_bytes: dict[str, int] = {}
    uuids = []
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        for index, uuid, mebibytes in re.findall(r"^(\d+), (\S+), (\d*)", output, re.MULTILINE):
            uuids.append(uuid)
            if mebibytes:
                free_bytes[index] = free_bytes[uuid] = int(mebibytes) * 2**20
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).replace(",", " ").split()
    gpus = {name: free_bytes.get(name) for name in visible_devices if name != "-1"}
    if not gpus:
        raise UsageError("--device cuda needs an NVIDIA GPU, and none is visible; use --device cpu")
    return gpus

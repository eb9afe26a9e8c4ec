"""The service that runs a local cluster: a Dask scheduler and workers, each a process on loopback.

Every connection needs the TLS key that is generated for this cluster. The service's ready line holds the
scheduler's address and that key. Workers that die are restarted.

Dask's `LocalCluster` is not used, because it imports Dask again in each worker: starting 8 takes 6.3 s of CPU
time, against 2.0 s here. It also re-imports the user's script, and changes the parent's environment.
"""

import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal

import dask
from dask.system import CPU_COUNT
from distributed import Scheduler, Security, Worker
from distributed.system import MEMORY_LIMIT

from commonsight.execution.services import ParentConnection

LOOPBACK = "127.0.0.1"
# If this environment variable is set, Linux spawns workers as other systems do, instead of forking.
SPAWN_VARIABLE = "COMMONSIGHT_SPAWN"
# Bytes of memory to budget for each worker, and for the parent process.
MEMORY_PER_PROCESS = 2**30
# One worker cannot decode images as fast as a GPU encodes them, so several share each GPU. Each is budgeted
# this many bytes of GPU memory, and as many of main memory.
MEMORY_PER_GPU_WORKER = 3 * 2**29
ASSUMED_GPU_MEMORY = 4 * MEMORY_PER_GPU_WORKER  # if the driver does not report it

DASK_CONFIG: dict[str, Any] = {
    # A task fails after killing two workers, not four. The executor then isolates the crashing image.
    "distributed.scheduler.allowed-failures": 1,
    # No timeouts: a dead worker's socket closes, so a silent worker is only busy or suspended.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.active-memory-manager.start": False,
    # Importing the HTTP routes is slow, and no HTTP server is started.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.diagnostics.nvml": False,
}


class _WithoutHttp:
    """Disables the unauthenticated HTTP server of a scheduler or worker, for which Dask has no setting."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Open no port."""


class _Scheduler(_WithoutHttp, Scheduler):
    pass


class _Worker(_WithoutHttp, Worker):
    pass


def choose_worker_count(
    requested: int | Literal["auto"],
    max_useful_workers: int,
    free_gpu_memory: list[int | None],
    core_count: int,
    total_memory: int,
) -> int:
    """Return `requested`, or for "auto" one worker per core, limited by memory and `max_useful_workers`.

    `free_gpu_memory` has the free bytes of each GPU, or None if unknown. Workers share the GPUs evenly.
    """
    if requested != "auto":
        return requested
    memory_per_process = MEMORY_PER_GPU_WORKER if free_gpu_memory else MEMORY_PER_PROCESS
    limits = [core_count, max_useful_workers, total_memory // memory_per_process - 1]
    for free_bytes in free_gpu_memory:
        workers_per_gpu = (ASSUMED_GPU_MEMORY if free_bytes is None else free_bytes) // MEMORY_PER_GPU_WORKER
        limits.append(len(free_gpu_memory) * workers_per_gpu)
    return max(1, min(limits))


def run_cluster(parent: ParentConnection, worker_count: int, gpus: list[str], scratch_directory: str) -> None:
    """Start the cluster, and restart workers that die, until `parent` stops it or the scheduler exits."""
    # Forking is safe here, before any thread has started, but macOS and Windows do not support it.
    can_fork = sys.platform == "linux" and not os.environ.get(SPAWN_VARIABLE)
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    security = Security.temporary()

    def start_process(entry_point: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> BaseProcess:
        child_arguments = (entry_point, scratch_directory, security, *args)
        process: BaseProcess = context.Process(target=_run_child, args=child_arguments)
        process.start()
        return process

    def receive_message(*processes: BaseProcess) -> str:
        """Return the scheduler's next message. Exit if one of `processes` exits first."""
        if receiver not in wait([receiver, *(process.sentinel for process in processes)]):
            raise SystemExit(1)
        return str(receiver.recv())

    def start_worker(index: int) -> BaseProcess:
        return start_process(_run_worker, address, gpus[index % len(gpus)] if gpus else None)

    scheduler = start_process(_run_scheduler, worker_count, sender)
    address = receive_message(scheduler)
    workers = [start_worker(index) for index in range(worker_count)]
    receive_message(scheduler, *workers)
    keys = {name: getattr(security, name) for name in ("tls_ca_file", "tls_client_cert", "tls_client_key")}
    parent.send_ready(json.dumps({"address": address, "keys": keys}))

    parent.on_stop(lambda: sender.send("stop"))
    while scheduler.is_alive() and not receiver.poll():
        workers = [
            worker if worker.is_alive() else start_worker(index) for index, worker in enumerate(workers)
        ]
        wait([receiver, scheduler.sentinel, *(worker.sentinel for worker in workers)])


def _run_child(
    entry_point: Callable[..., Coroutine[Any, Any, None]], scratch_directory: str, *args: Any
) -> None:
    """Run `entry_point(*args)` in a scheduler or worker process, which exits if the supervisor does."""

    def wait_for_supervisor_exit() -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor
        supervisor.join()
        os._exit(1)

    threading.Thread(target=wait_for_supervisor_exit, daemon=True).start()
    dask.config.set({**DASK_CONFIG, "temporary-directory": scratch_directory})
    asyncio.run(entry_point(*args))


async def _run_scheduler(security: Security, worker_count: int, sender: Connection) -> None:
    """Run the scheduler. Send its address, and then "ready" once `worker_count` workers have connected."""
    async with _Scheduler(
        host=LOOPBACK, port=0, protocol="tls", security=security, dashboard=False
    ) as scheduler:
        sender.send(scheduler.address)
        while len(scheduler.running) < worker_count:
            await asyncio.sleep(0.005)
        sender.send("ready")
        await scheduler.finished()


async def _run_worker(security: Security, address: str, gpu: str | None) -> None:
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    async with _Worker(
        address, host=LOOPBACK, protocol="tls", security=security, nthreads=1, memory_limit=0, dashboard=False
    ) as worker:
        await worker.finished()


def main() -> None:
    """Run as a service, with the arguments that `cluster._start_local_cluster` passes."""
    parent = ParentConnection()
    arguments = parent.arguments
    free_memory_by_gpu = arguments["free_memory_by_gpu"]
    worker_count = choose_worker_count(
        arguments["workers"],
        arguments["max_useful_workers"],
        list(free_memory_by_gpu.values()),
        CPU_COUNT,
        MEMORY_LIMIT,
    )
    with tempfile.TemporaryDirectory(prefix="commonsight-", ignore_cleanup_errors=True) as scratch_directory:
        try:
            run_cluster(parent, worker_count, list(free_memory_by_gpu), scratch_directory)
        finally:
            # Finished tasks have already written to the store, so no graceful shutdown is needed.
            children = multiprocessing.active_children()
            for child in children:
                child.kill()
            for child in children:
                child.join()
    os._exit(0)


if __name__ == "__main__":
    main()

"""Starting a local Dask cluster, and connecting to an existing one."""

import copy
import os

import dask
import pytest

from commonsight.errors import CommonsightError, UsageError
from commonsight.execution import cluster as cluster_module
from commonsight.execution.cluster import open_cluster
from commonsight.execution.executor import DaskExecutor, InlineExecutor, open_executor
from commonsight.execution.supervisor import choose_worker_count
from commonsight.settings import RuntimeSettings
from tests.support.processes import build_unprivileged_script, find_free_port

GB = 2**30

NOTEBOOK_SCRIPT = """
import asyncio, sys
from commonsight.execution.cluster import open_cluster
from commonsight.orchestration.recording import flow, stage
from commonsight.settings import RuntimeSettings
from commonsight.execution.executor import DaskExecutor

print("started")

@flow
def double_flow(store):
    with open_cluster(RuntimeSettings(), None, 1) as client:
        return stage("Doubling", DaskExecutor(client).call)(lambda number: print("noise") or 2 * number, 21)

async def cell():
    print(double_flow("none"), "prefect" in sys.modules)

asyncio.run(cell())
"""

OPEN_CLUSTER_SCRIPT = """
import os, signal
from commonsight.execution.cluster import open_cluster
from commonsight.settings import RuntimeSettings

with open_cluster(RuntimeSettings(workers=2), None, 1) as client:
    print(client.security.tls_client_key.splitlines()[5], client.submit(int, "7").result(), flush=True)
    signal.pause()
"""

OTHER_USER_SCRIPT = """
import asyncio, sys, distributed.comm.tcp, distributed.protocol
from distributed import Security, rpc
keys = Security.temporary().get_connection_args("client")
keys["ssl_context"].verify_mode = 0

async def request_identity(address, **options):
    try:
        async with rpc(address, timeout=0.3, **options) as server:
            return await server.identity()
    except OSError:
        return "refused"

for port in sys.argv[1:]:
    print(asyncio.run(request_identity(f"tcp://127.0.0.1:{port}")))
    print(asyncio.run(request_identity(f"tls://127.0.0.1:{port}", connection_args=keys)))
"""


@pytest.mark.slow
def test_a_local_cluster_rejects_other_users(start_python, client, tmp_path):
    job = start_python("-c", OPEN_CLUSTER_SCRIPT, env={"TMPDIR": str(tmp_path)})
    key, task_result = job.read_first_line().split()
    assert task_result == "7"
    assert key not in client.security.tls_client_key
    ports = [address.port for address in job.list_listening_addresses()]
    assert len(ports) == 3  # The scheduler and two workers, and no HTTP server.

    other = start_python("-c", build_unprivileged_script(OTHER_USER_SCRIPT), *ports)
    assert (other.wait_for_exit(), other.read_lines("out")) == (0, ["refused"] * 6)

    assert not any(key in str([process.cmdline(), process.environ()]) for process in job.list_processes())
    assert not any(key.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert [directory.stat().st_mode & 0o777 for directory in tmp_path.iterdir()] == [0o700]


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_have_an_event_loop(start_python, tmp_path):
    (tmp_path / "script.py").write_text(NOTEBOOK_SCRIPT)
    job = start_python(tmp_path / "script.py", env={"TMPDIR": str(tmp_path)})
    assert (job.wait_for_exit(), job.read_lines("out"), job.read_lines("err")) == (
        0,
        ["started", "42 False"],
        [],
    )
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


def test_workers_use_one_thread_per_library_and_disable_telemetry(client):
    def get_thread_counts():
        import cv2
        import numba
        import scipy.linalg  # noqa: F401
        from threadpoolctl import threadpool_info

        counts = {cv2.getNumThreads(), numba.get_num_threads()}
        return counts | {pool["num_threads"] for pool in threadpool_info()}, os.environ["DO_NOT_TRACK"]

    assert DaskExecutor(client).call(get_thread_counts) == ({1}, "1")


@pytest.mark.slow
def test_workers_share_the_gpus_and_the_parent_environment_is_unchanged(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    initial_state = dict(os.environ), copy.deepcopy(dask.config.config)
    with open_cluster(RuntimeSettings(device="cuda", workers=2), None, 1_000) as client:
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        DaskExecutor(client).call(int)
        assert (dict(os.environ), dask.config.config) == initial_state


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, {"GPU-a": 2 * GB, "GPU-b": None}), ("0", {"0": 2 * GB}), ("MIG-c", {"MIG-c": None})],
)
def test_gpus_and_free_memory_come_from_nvidia_smi(visible, expected, monkeypatch, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-a, 2048'; echo '1, GPU-b, [N/A]'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert cluster_module._query_gpus() == expected


def test_cuda_with_no_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        pytest.raises(UsageError, match="--device cpu"),
        open_cluster(RuntimeSettings(device="cuda"), None, 1),
    ):
        pass


@pytest.mark.parametrize(
    ("requested", "max_useful_workers", "gpus", "memory", "expected"),
    [
        ("auto", 99, [], 64 * GB, 8),
        ("auto", 3, [], 64 * GB, 3),
        ("auto", 99, [], 4 * GB, 3),
        ("auto", 99, [], GB // 2, 1),
        ("auto", 99, [80 * GB], 64 * GB, 8),
        ("auto", 99, [80 * GB], 8 * GB, 4),
        ("auto", 99, [80 * GB, 4 * GB], 64 * GB, 4),
        ("auto", 99, [GB], 64 * GB, 1),
        ("auto", 99, [0], 64 * GB, 1),
        ("auto", 99, [None], 64 * GB, 4),
        (16, 1, [], GB, 16),
    ],
)
def test_the_worker_count_respects_cores_and_memory(requested, max_useful_workers, gpus, memory, expected):
    assert choose_worker_count(requested, max_useful_workers, gpus, 8, memory) == expected


def test_a_few_images_run_inline_unless_a_client_is_passed(client):
    with (
        open_executor(RuntimeSettings(), None, 3) as inline_executor,
        open_executor(RuntimeSettings(), client, 3) as dask_executor,
    ):
        assert isinstance(inline_executor, InlineExecutor)
        assert dask_executor.client is client
    assert client.status == "running"


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "smoke://127.0.0.1:{}", "127.0.0.1:port"])
def test_an_invalid_scheduler_is_a_one_line_error(address, monkeypatch, capfd):
    monkeypatch.setattr(cluster_module, "CONNECT_TIMEOUT", 0.3)
    settings = RuntimeSettings(scheduler=address.format(find_free_port()))
    with pytest.raises(CommonsightError, match=r"^[^\n]*--scheduler[^\n]*$"), open_cluster(settings, None, 1):
        pass
    assert capfd.readouterr().err == ""


def test_a_cluster_with_another_version_is_refused(client, monkeypatch):
    monkeypatch.setattr(cluster_module, "_get_package_version", lambda: "0.0.0")
    with (
        pytest.raises(CommonsightError, match=r"install commonsight 0\.0\.0"),
        open_cluster(RuntimeSettings(), client, 1),
    ):
        pass

"""Runs and schedules on a real Prefect server, and its UI in a real browser."""

import base64
import json
import os
import re
import signal
import tempfile
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import commonsight
from commonsight.orchestration.prefect_api import PrefectApi, find_api
from tests.support.browser import expect_visible
from tests.support.prefect_server import PrefectServer
from tests.support.processes import build_unprivileged_script, find_free_port, wait_until

pytestmark = pytest.mark.prefect

CANCELLATION_POLL_INTERVAL = 2  # seconds
STAGES = {"Listing", "Describing", "Clustering", "Matching", "Fitting topics", "Publishing", "Reporting"}


@pytest.fixture(scope="module")
def server(start_module_python):
    """Its home directory and its database start out readable by other users."""
    with tempfile.TemporaryDirectory() as prefect_home:
        Path(prefect_home).chmod(0o755)
        Path(prefect_home, "prefect.db").touch(0o644)
        port, env = find_free_port(), {"PREFECT_HOME": prefect_home}
        job = start_module_python("-m", "commonsight", "ui", "--port", port, env=env)
        assert f"http://127.0.0.1:{port}" in job.read_first_line()
        yield PrefectServer(job, f"http://127.0.0.1:{port}", env)
        job.kill_processes()


@pytest.fixture(scope="module")
def rejecting_server():
    """The URL of an HTTP server that rejects every request, and the list of request headers it received."""
    headers = []

    class Handler(BaseHTTPRequestHandler):
        def reject_request(self):
            headers.append(self.headers)
            self.send_error(404)

        do_GET = do_POST = do_CONNECT = reject_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", headers
        http_server.shutdown()


@pytest.fixture(scope="module")
def secret_source(crawl):
    """The URL of an image, with credentials."""
    handler = partial(SimpleHTTPRequestHandler, directory=crawl.batches[1])
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:hunter2@127.0.0.1:{http_server.server_port}/2-001.jpg?token=hunter2"
        http_server.shutdown()


@pytest.fixture(scope="module")
def recorded_run(server, crawl, secret_source, start_module_python, tmp_path_factory):
    store = tmp_path_factory.mktemp("recorded") / "store"
    arguments = "discover", crawl.batches[0], secret_source, "--store", store, "--allow-private-hosts"
    job = start_module_python("-m", "commonsight", *arguments, "--features", "fake", env=server.env)
    assert (job.wait_for_exit(), job.read_lines("err")) == (0, [])
    [run] = server.list_runs(store)
    wait_until(lambda: {task["name"] for task in server.list_run_records(run, "task_runs")} >= STAGES, 30)
    return run


def test_a_run_is_recorded_without_configuration_or_credentials(server, recorded_run):
    tasks, logs, artifacts = (
        server.list_run_records(recorded_run, kind) for kind in ("task_runs", "logs", "artifacts")
    )
    assert recorded_run["state_type"] == "COMPLETED"
    assert recorded_run["parameters"]["sources"][1].endswith("/2-001.jpg")
    assert any(log["message"].startswith("Describing: 13 in") for log in logs)
    assert {artifact["type"] for artifact in artifacts} == {"progress", "table", "image", "markdown"}
    assert {artifact["data"] for artifact in artifacts if artifact["type"] == "progress"} == {100}
    assert {artifact["description"] for artifact in artifacts if artifact["type"] == "progress"} <= {
        task["name"] for task in tasks
    }
    assert re.fullmatch(r"recorded\d*/store", recorded_run["name"])
    assert any("commonsight[dashboard]" in log["message"] for log in logs)
    [summary], [table] = (
        [artifact["data"] for artifact in artifacts if artifact["type"] == kind]
        for kind in ("markdown", "table")
    )
    *counts, total = map(int, re.findall(r"\| (\d+) \|", summary))
    assert (len(counts), sum(counts), total) == (4, 13, 13)
    assert sum(row["images"] for row in json.loads(table)) == counts[0]
    assert f"{recorded_run['parameters']['store']}/results.csv" in summary
    records = json.dumps([recorded_run, tasks, logs, artifacts])
    assert "hunter2" not in records
    assert server.password not in records


def test_class_names_are_literal_text_in_artifacts(server, crawl, crawl_store, start_cli):
    commonsight.name(crawl_store, 0, "[cat](https://example.org)")
    assert (
        start_cli("discover", crawl.batches[0], "--store", crawl_store, env=server.env).wait_for_exit() == 0
    )
    [run] = server.list_runs(crawl_store)
    [table] = [
        artifact["data"]
        for artifact in server.list_run_records(run, "artifacts")
        if artifact["type"] == "table"
    ]
    assert {row["name"] for row in json.loads(table)} - {""} == {"` [cat](https://example.org) `"}


@pytest.mark.browser
def test_the_ui_shows_stages_logs_and_results(server, recorded_run):
    with server.open_page(f"runs/flow-run/{recorded_run['id']}") as page:
        expect_visible(page.get_by_text("Describing: 13 in"))
        page.get_by_role("tab", name="Task Runs").click()
        expect_visible(page.get_by_text("Fitting topics"))
        page.get_by_role("tab", name="Artifacts").click()
        expect_visible(page.get_by_text("contact-sheet"))
        [sheet] = [
            artifact
            for artifact in server.list_run_records(recorded_run, "artifacts")
            if artifact["type"] == "image"
        ]
        page.goto(f"{server.url}/artifacts/artifact/{sheet['id']}")
        sheet_image = page.locator("img[src^='data:image/svg']")
        expect_visible(sheet_image)
        assert sheet_image.first.evaluate("image => image.naturalWidth") > 500


def test_a_signed_link_serves_only_its_stores_result_files(server, recorded_run):
    [summary] = [
        artifact["data"]
        for artifact in server.list_run_records(recorded_run, "artifacts")
        if artifact["type"] == "markdown"
    ]
    root = re.search(r"\[Table\]\((.*)/results.csv\)", summary)[1]
    assert (
        httpx.get(f"{root}/results.csv").content
        == Path(recorded_run["parameters"]["store"], "results.csv").read_bytes()
    )
    name = base64.urlsafe_b64encode(f"{recorded_run['parameters']['store']}/".encode()).decode()
    unsigned_root = f"{root.rpartition('/')[0]}/{name}"  # The same store, but not as it was signed.
    for url in (
        f"{root}/manifest.json",
        f"{root}/report/%2e%2e/manifest.json",
        f"{unsigned_root}/results.csv",
    ):
        assert httpx.get(url).status_code == 404


@pytest.mark.parametrize(
    ("stop_method", "state"), [("kill", "Crashed"), ("interrupt", "Cancelled"), ("cancel", "Cancelled")]
)
def test_a_stopped_terminal_run_gets_a_final_state(server, crawl, crawl_store, start_cli, stop_method, state):
    job = start_cli(
        *crawl.build_arguments(crawl_store),
        env=server.env,
        fault="pause",
        fault_pattern=r"shards/\w+/zarr\.json",
    )
    wait_until(lambda: job.read_lines("triggered"))
    [run] = server.list_runs(crawl_store)
    if stop_method == "cancel":
        server.cancel_run(run["id"])
        time.sleep(CANCELLATION_POLL_INTERVAL)
        (job.directory / "resume").touch()
        assert "cancelled in Prefect" in job.read_error()
    else:
        os.killpg(job.process.pid, signal.SIGKILL if stop_method == "kill" else signal.SIGINT)
        assert job.wait_for_exit() == (-signal.SIGKILL if stop_method == "kill" else 130)
    assert server.list_states(crawl_store) == [state]


def test_the_server_accepts_only_loopback_hosts_and_its_own_origin(server):
    health = f"{server.url}/api/health"
    assert server.job.list_listening_ips() == {"127.0.0.1"}
    assert httpx.get(health, headers={"Host": "other.example"}).status_code == 400
    response = httpx.get(health, headers={"Origin": "http://other.example"})
    assert (response.status_code, response.headers.get("access-control-allow-origin")) == (200, None)


OTHER_USER_SCRIPT = """
import http.client, sys, websockets.sync.client as sockets, websockets.exceptions as errors

port, prefect_home = sys.argv[1:]
connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request("POST", "/api/flow_runs/filter", "{}")
print(connection.getresponse().status)
with sockets.connect(f"ws://127.0.0.1:{port}/api/logs/out", subprotocols=["prefect"], proxy=None) as logs:
    logs.send('{"type": "auth", "token": null}')
    try:
        print(logs.recv())
    except errors.ConnectionClosed:
        print("closed")
files = [os.path.join(directory, name) for directory, _, names in os.walk(prefect_home) for name in names]
print([file for file in files if os.access(file, os.R_OK)] if os.getuid() == 65534 else [])
"""


@pytest.mark.usefixtures("recorded_run")
def test_another_user_can_neither_use_the_server_nor_read_its_files(server, start_python):
    prefect_home = Path(server.env["PREFECT_HOME"])
    other = start_python(
        "-c", build_unprivileged_script(OTHER_USER_SCRIPT), server.url.rpartition(":")[2], prefect_home
    )
    assert (other.wait_for_exit(), other.read_lines("out")) == (0, ["401", "closed", "[]"]), other.read_lines(
        "err"
    )
    assert {path.stat().st_mode & 0o077 for path in [*prefect_home.iterdir(), server.password_file]} == {0}
    job = server.job
    visible_text = [
        job.read_lines("out"),
        job.read_lines("err"),
        [process.cmdline() for process in job.list_processes()],
    ]
    assert server.password not in str(visible_text)


def test_the_password_goes_to_no_other_server_or_proxy(
    server, rejecting_server, crawl, crawl_store, start_cli
):
    address, headers = rejecting_server
    arguments = "discover", crawl.batches[0], "--store", crawl_store
    proxied = start_cli(
        *arguments, env=server.env | {"http_proxy": address, "no_proxy": None, "NO_PROXY": None}
    )
    assert (proxied.wait_for_exit(), proxied.read_lines("err"), headers) == (0, [], [])
    assert [run["state_type"] for run in server.list_runs(crawl_store)] == ["COMPLETED"]

    assert start_cli(*arguments, env=server.env | {"PREFECT_API_URL": f"{address}/api"}).wait_for_exit() == 0
    assert {request["Authorization"] for request in headers} == {None}


def test_a_second_ui_or_a_busy_port_is_a_one_line_error(server, start_cli):
    assert (
        f"already running at {server.url}"
        in start_cli("ui", "--port", find_free_port(), env=server.env).read_error()
    )
    assert "another --port" in start_cli("ui", "--port", server.url.rpartition(":")[2]).read_error()


def test_a_failed_run_is_recorded_and_prints_a_one_line_error(server, start_cli, tmp_path):
    job = start_cli("discover", tmp_path / "phtos", "--store", tmp_path / "store", env=server.env)
    assert "does not exist" in job.read_error(status=2)
    [run] = server.list_runs(tmp_path / "store")
    assert (run["state_type"], "does not exist" in run["state"]["message"]) == ("FAILED", True)


@pytest.mark.parametrize(
    ("url_source", "imports"), [("environment", "prefect, commonsight"), ("profile", "commonsight")]
)
def test_discover_inside_a_users_flow_is_a_subflow(
    url_source, imports, server, crawl, crawl_store, start_python, tmp_path
):
    script = f"""
import {imports}
import prefect
@prefect.flow
def nightly():
    return len(commonsight.discover({str(crawl.batches[0])!r}, {str(crawl_store)!r}).images)
print(nightly())
"""
    api, profiles = server.url.replace("127.0.0.1", "localhost") + "/api", tmp_path / "profiles.toml"
    profiles.write_text(f'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{api}"\n')
    env = (
        {"PREFECT_API_URL": api} if url_source == "environment" else {"PREFECT_PROFILES_PATH": str(profiles)}
    )
    job = start_python("-c", script, env=server.env | env | {"DO_NOT_TRACK": "1"})
    assert (job.wait_for_exit(), job.read_lines("out")) == (0, ["12"])
    [run] = server.list_runs(crawl_store)
    assert (run["state_type"], bool(run["parent_task_run_id"])) == ("COMPLETED", True)


def test_a_run_succeeds_with_a_warning_if_the_server_is_down(crawl, crawl_store, start_cli, tmp_path):
    api = f"http://127.0.0.1:{find_free_port()}/api"
    (tmp_path / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{api}"\n')
    job = start_cli("discover", crawl.batches[0], "--store", crawl_store, env={"PREFECT_HOME": str(tmp_path)})
    assert job.wait_for_exit() == 0
    [warning] = job.read_lines("err")
    assert f"No Prefect server answers at {api}" in warning


def test_a_run_succeeds_with_warnings_if_the_server_is_killed(
    server, crawl, crawl_store, start_cli, monkeypatch
):
    """This test kills the module's server, so it must come last."""
    monkeypatch.setenv("PREFECT_HOME", server.env["PREFECT_HOME"])
    assert find_api() == PrefectApi(f"{server.url}/api", server.password)
    job = start_cli(
        *crawl.build_arguments(crawl_store), fault="pause", fault_pattern=r"shards/\w+/zarr\.json"
    )
    wait_until(lambda: job.read_lines("triggered"))
    [server_process] = [
        process for process in server.job.list_processes() if process.pid != server.job.process.pid
    ]
    os.kill(server_process.pid, signal.SIGKILL)
    assert "Prefect's server stopped" in server.job.read_error()
    assert find_api() is None

    (job.directory / "resume").touch()
    assert job.wait_for_exit() == 0
    assert all("The run continues" in line for line in job.read_lines("err"))
    assert job.read_lines("err")
    crawl.assert_finished(crawl_store)

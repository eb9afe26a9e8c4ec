"""Schedules on a real Prefect server: on S3 and a Dask cluster, from the UI, and through restarts."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx
import pytest
from s3fs import S3FileSystem

import commonsight
from commonsight.base.telemetry import NO_TELEMETRY
from commonsight.storage.lock import lock_store
from commonsight.storage.store import Store
from tests.support.browser import expect_visible
from tests.support.prefect_server import PrefectServer
from tests.support.processes import find_free_port, wait_until

pytestmark = pytest.mark.prefect

CRON_IN_12_HOURS = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
MANUAL = Path(__file__).parents[2] / "docs/operation.md"
PAUSE_BEFORE_REPORT = {"fault": "pause", "fault_pattern": r"report/index\.html"}


@pytest.fixture(scope="module")
def server(start_module_python, tmp_path_factory, _s3_server):
    port, env = find_free_port(), {"PREFECT_HOME": str(tmp_path_factory.mktemp("home"))}
    return PrefectServer(
        start_module_python("-m", "commonsight", "ui", "--port", port, env=env),
        f"http://127.0.0.1:{port}",
        env,
    )


def read_deployment_id(job):
    return re.search(r"deployment/([\w-]+)", job.read_first_line())[1]


def wait_for_output(job, text):
    """Wait until `job` prints a line that contains `text`, and return all such lines."""
    return wait_until(lambda: [line for line in job.read_lines("out") if text in line])


@pytest.mark.browser
def test_a_run_on_s3_and_a_dask_cluster_shows_progress_results_and_events(
    http_server, server, crawl, bucket, start_cli, start_python
):
    s3, port, dashboard = S3FileSystem(), find_free_port(), find_free_port()
    s3.put(f"{crawl.batches[0]}/*", f"{bucket}/images/")
    dask, address = ("-m", "dask"), f"tcp://127.0.0.1:{port}"
    start_python(
        *dask,
        "scheduler",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--dashboard-address",
        f"127.0.0.1:{dashboard}",
    )
    start_python(
        *dask, "worker", address, "--host", "127.0.0.1", "--nthreads", 1, "--no-dashboard", "--no-nanny"
    )
    store, proxy = f"{bucket}/store", "http://me:hunter2@127.0.0.1:9"
    options = "--store", store, "--scheduler", address, "--proxy", proxy, "--cron", CRON_IN_12_HOURS
    job = start_cli("schedule", f"{bucket}/images", *options, "--features", "fake", env=server.env)
    deployment = read_deployment_id(job)

    with server.open_page(f"deployments/deployment/{deployment}") as page:
        page.get_by_role("button", name="Run", exact=True).first.click()
        page.get_by_text("Custom run").click()
        expect_visible(page.get_by_text("The same seed gives the same results."))
        with page.expect_response("**/create_flow_run") as launched:
            page.get_by_role("button", name=re.compile("Submit|Create")).click()
        page.goto(f"{server.url}/runs/flow-run/{launched.value.json()['id']}")
        expect_visible(page.get_by_text("Describing: 12 images in 1 shard"))
        wait_for_output(job, "Completed: 12 images added")
        [run] = [run for run in server.list_runs(store) if run["state_type"] == "COMPLETED"]
        [summary] = [
            artifact
            for artifact in server.list_run_records(run, "artifacts")
            if artifact["type"] == "markdown"
        ]
        page.goto(f"{server.url}/artifacts/artifact/{summary['id']}")
        page.goto(page.get_by_role("link", name="Report").get_attribute("href"))
        expect_visible(page.locator(".card image[href^='data:']"))
        page.evaluate("location.hash = '#/category/0'")
        expect_visible(page.get_by_text("commonsight export"))
        assert page.evaluate("origin") == "null"

    [link] = re.findall(r"Dask's dashboard: ([^\"]+)", json.dumps(server.list_run_records(run, "logs")))
    assert "bokeh" in httpx.get(link).text.lower()
    assert "hunter2" not in json.dumps([server.query_records("deployments"), run])

    # The manual's automation, with a hook on loopback.
    [example] = re.findall(
        r"```python\n(from prefect.automations.*?)```", MANUAL.read_text("utf-8"), re.DOTALL
    )
    http_server.pages["/hook"] = b""
    block = f"""
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Hook
url = "{http_server.url}/hook"
Hook(name="hook", url=url, params={{"text": "{{{{body}}}}"}}, json_data={{}}).save("operators")
"""
    client = {"PREFECT_API_URL": f"{server.url}/api", "PREFECT_API_AUTH_STRING": server.password}
    automation_job = start_python("-c", block + example, env=server.env | client | {"DO_NOT_TRACK": "1"})
    assert automation_job.wait_for_exit() == 0, automation_job.read_lines("err")

    s3.rm(s3.ls(f"{bucket}/images")[0])
    s3.pipe({f"{bucket}/images/broken-{number}.jpg": b"%d" % number for number in range(5)})
    server.launch_run(deployment)
    wait_for_output(job, "1 image removed")
    event_filter = {"filter": {"event": {"prefix": ["commonsight."]}}}
    [event] = wait_until(lambda: server.api.post("events/filter", json=event_filter).json()["events"], 30)
    assert (event["event"], event["resource"]["prefect.resource.name"]) == (
        "commonsight.unreadable.jumped",
        store,
    )

    assert "5+more+images+are+unreadable" in wait_until(lambda: http_server.requests, 30)[0][0].replace(
        "%20", "+"
    )

    server.launch_run(deployment, sources=[f"{bucket}/none"])
    assert "does not exist" in wait_for_output(job, "Failed")[0]


def test_runs_are_serialised_and_survive_a_server_stop(server, crawl, crawl_store, start_cli):
    """This stops the module's server, so tests that need it must come first."""
    arguments = "schedule", *crawl.batches, "--store", crawl_store, "--cron", CRON_IN_12_HOURS
    job = start_cli(*arguments, env=server.env, **PAUSE_BEFORE_REPORT)
    deployment = read_deployment_id(job)
    first = server.launch_run(deployment)
    wait_until(lambda: server.get_state(first) == "Running")
    assert "already running" in start_cli(*arguments, env=server.env).read_error()

    # Concurrent writes to the server's database succeed while that run is being recorded.
    future_state = {
        "state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    }
    with ThreadPoolExecutor(6) as threads:
        responses = threads.map(
            lambda _: server.api.post(f"deployments/{deployment}/create_flow_run", json=future_state),
            range(30),
        )
        assert {response.status_code for response in responses} == {201}

    wait_until(lambda: job.read_lines("triggered"))
    second = server.launch_run(deployment, categories=2)
    [due, *_] = wait_until(lambda: [run for run in server.list_runs(crawl_store) if run["auto_scheduled"]])
    due_state = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:00:00Z"}}
    server.api.post(
        f"flow_runs/{due['id']}/set_state", json={"state": due_state, "force": True}
    ).raise_for_status()
    wait_for_output(job, "Skipped")
    assert server.get_state(first) == "Running"

    server.job.send_interrupt()
    wait_for_output(job, "server stopped")
    (job.directory / "resume").touch()
    wait_for_output(job, "is available again")
    server.sign_in()
    wait_until(lambda: server.get_state(first) == server.get_state(second) == "Completed", 200)
    assert len(commonsight.open(crawl_store).categories) == 2

    # A manual run waits for any other writer to the store, and can be cancelled.
    with lock_store(Store(str(crawl_store))):
        waiting = server.launch_run(deployment, given={"seed": 0})
        wait_until(
            lambda: any(
                "waits for it" in log["message"] for log in server.list_run_records({"id": waiting}, "logs")
            )
        )
        server.cancel_run(waiting)
        wait_until(lambda: server.get_state(waiting) == "Cancelled")

    job.send_interrupt()
    assert (job.wait_for_exit(), list(filter(None, job.read_lines("err")))) == (0, [])
    assert server.password not in str(job.read_lines("out"))

    restarted_job = start_cli(*arguments, env=server.env)
    assert read_deployment_id(restarted_job) == deployment
    server = PrefectServer(
        restarted_job, re.search(r"http://[^/]+", restarted_job.read_first_line())[0], server.env
    )
    assert server.api.get(f"deployments/{deployment}").json()["paused"] is False
    server.api.post(f"deployments/{deployment}/pause_deployment").raise_for_status()
    wait_for_output(restarted_job, "Paused")
    restarted_job.process.kill()
    assert restarted_job.wait_for_exit() == -signal.SIGKILL


def test_a_run_survives_a_restart_of_a_shared_server(server, crawl, crawl_store, start_cli, start_python):
    """The server is that of deploy/compose.yaml. It reuses the module's database, which is slow to create."""
    server.job.kill_processes()
    port = find_free_port()
    env = server.env | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"} | NO_TELEMETRY
    api = httpx.Client(base_url=env["PREFECT_API_URL"], timeout=60)

    def is_healthy():
        with suppress(httpx.TransportError):
            return api.get("health").is_success

    def start_server():
        app = "commonsight.orchestration.prefect_app:create_app"
        server_job = start_python("-m", "uvicorn", "--factory", app, "--port", port, env=env)
        wait_until(is_healthy)
        return server_job

    team_server = start_server()
    job = start_cli(
        "schedule",
        crawl.batches[0],
        "--store",
        crawl_store,
        "--cron",
        CRON_IN_12_HOURS,
        env=env,
        **PAUSE_BEFORE_REPORT,
    )
    launch_run = partial(api.post, f"deployments/{read_deployment_id(job)}/create_flow_run", json={})
    run = launch_run().json()["id"]
    wait_until(lambda: job.read_lines("triggered"))
    team_server.kill_processes()
    wait_for_output(job, "cannot be used")
    start_server()
    wait_for_output(job, "is available again")
    (job.directory / "resume").touch()
    wait_for_output(job, "Completed")
    assert api.get(f"flow_runs/{run}").json()["run_count"] == 1
    launch_run()
    wait_until(lambda: len(wait_for_output(job, "Completed")) == 2)

"""A client for the Prefect server that `commonsight ui` starts."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
lazy from playwright.sync_api import expect, sync_playwright

from tests.support.browser import expect_visible
from tests.support.processes import Job


@dataclass
class PrefectServer:
    job: Job
    url: str
    env: dict

    def __post_init__(self):
        self.password_file = Path(re.search(r"password in (\S+)\)", self.job.read_first_line())[1])
        self.sign_in()

    def sign_in(self):
        self.password = self.password_file.read_text().strip()
        self.api = httpx.Client(base_url=f"{self.url}/api", auth=tuple(self.password.split(":")), timeout=60)

    def query_records(self, resource, **filters):
        return self.api.post(f"{resource}/filter", json=filters).raise_for_status().json()

    def list_runs(self, store):
        runs = self.query_records("flow_runs", sort="EXPECTED_START_TIME_ASC")
        return [run for run in runs if run["parameters"].get("store") == str(store)]

    def list_run_records(self, run, resource):
        """Return the records of `resource`, such as `task_runs`, that belong to the flow run `run`."""
        return self.query_records(resource, **{resource: {"flow_run_id": {"any_": [run["id"]]}}})

    def list_states(self, store):
        """Return the state names of the runs on `store` that are no longer only scheduled."""
        return [run["state_name"] for run in self.list_runs(store) if run["state_type"] != "SCHEDULED"]

    def launch_run(self, deployment_id, **parameters):
        """Create a flow run of a deployment, and return its id."""
        path = f"deployments/{deployment_id}/create_flow_run"
        return self.api.post(path, json={"parameters": parameters}).raise_for_status().json()["id"]

    def get_state(self, run_id):
        return self.api.get(f"flow_runs/{run_id}").raise_for_status().json()["state_name"]

    def cancel_run(self, run_id):
        state = {"type": "CANCELLING"}
        self.api.post(f"flow_runs/{run_id}/set_state", json={"state": state}).raise_for_status()

    @contextmanager
    def open_page(self, path):
        """Yield a signed-in browser page at `path`. Fail if the UI sends a request to another host."""
        chromium = (
            shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        )
        external_urls = []

        def block_external_request(route):
            if route.request.url.startswith(self.url):
                return route.continue_()
            external_urls.append(route.request.url)
            route.abort()

        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
            context = browser.new_context()
            context.route("**/*", block_external_request)
            page = context.new_page()
            page.goto(self.url)
            expect_visible(page.locator("input[type=password]"))
            page.locator("input[type=password]").fill(self.password)
            page.keyboard.press("Enter")
            expect(page.locator("input[type=password]")).to_have_count(0, timeout=60_000)
            page.goto(f"{self.url}/{path}")
            yield page
        assert external_urls == []

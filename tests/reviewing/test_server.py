"""The review's HTTP interface, against its real server."""

import httpx
import pytest

import commonsight
from commonsight.errors import BusyError
from commonsight.report.keys import compute_image_keys
from commonsight.reviewing import actions, requests, session
from tests.support.processes import wait_until


@pytest.fixture
def store_copy(fake_store_copy):
    """The store that `review_url` serves. These tests do not depend on the encoder."""
    return fake_store_copy


@pytest.fixture
def http(review_url):
    with httpx.Client(base_url=review_url, trust_env=False, timeout=60) as client:
        yield client


def poll_state(http):
    return http.post("state", json={}).raise_for_status().json()


def wait_for_jobs(http, job_count):
    """Poll until at least `job_count` jobs have finished, and return the next state."""
    wait_until(lambda: len(poll_state(http)["finished_jobs"]) >= job_count)
    return poll_state(http)


def test_server_requires_the_token_and_serves_only_the_report_and_images(http, review_url, store_copy):
    origin = review_url.rsplit("/", 2)[0]
    key = compute_image_keys(commonsight.open(store_copy).snapshot.images).iloc[0]
    assert http.get(f"image/{key}").headers["content-type"] == "image/jpeg"
    for url in (f"{origin}/wrong/", f"{origin}/wrong/image/{key}", f"{origin}/"):
        assert http.get(url).status_code in (403, 404)
    for path in (
        "image/0123",
        "image/..%2F..%2Fmanifest.json",
        "data/0123.js",
        "data/..%2F..%2Fresults.csv",
        "contents.json",
    ):
        assert http.get(path).status_code in (400, 404)
    for headers in (
        {"Origin": "http://other.example"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "other.example"},
    ):
        assert http.post("drop", json={"category": 0}, headers=headers).status_code in (400, 403)
    assert commonsight.open(store_copy).corrections.empty


def test_invalid_request_is_rejected_with_the_name_of_its_field(http, store_copy, caplog):
    for action, body, field in [
        ("move", "[", "body"),
        ("move", "[]", "body"),
        ("move", "[" * 10_000, "body"),
        ("move", '{"keys": 3, "label": "x"}', "keys"),
        ("move", '{"keys": []}', "label"),
        ("drop", '{"category": "0"}', "category"),
        ("drop", '{"category": true}', "category"),
        ("drop", '{"category": 0, "force": true}', "force"),
        ("draw", '{"key": "a", "boxes": [], "expected_corners": [[0, 0, 5]]}', "expected_corners.0"),
        ("draw", '{"key": "a", "boxes": [], "expected_corners": [[0, 0, 5, NaN]]}', "expected_corners.0"),
        ("export", '{"format": 3, "output_directory": "a", "min_scores": {}, "category": 0}', "format"),
    ]:
        response = http.post(action, content=body)
        assert response.status_code == 400, body
        assert response.text.startswith(f"the request is malformed: `{field}"), body
    assert http.post("move", content="").status_code == 413
    assert http.post("unknown", json={}).status_code == 404

    response = http.post("drop", json={"category": 99})
    assert response.status_code == 400
    assert "99" in response.text
    assert "malformed" not in response.text
    assert commonsight.open(store_copy).corrections.empty
    assert not caplog.text


def test_exception_in_a_handler_is_a_logged_server_error(http, review_url, monkeypatch, caplog):
    for error in (TypeError("a bug"), ValueError("a bug"), KeyError("a bug"), FileNotFoundError("a bug")):

        def raise_error(_session, _request, error=error):
            raise error

        monkeypatch.setitem(actions.ACTIONS, "queue", actions.Action(requests.QueueRequest, raise_error))
        caplog.clear()
        response = http.post("queue", json={})
        assert response.status_code == 500
        assert "a bug" in response.text
        assert "malformed" not in response.text
        assert "POST /queue failed" in caplog.text
        assert ("in raise_error" in caplog.text) == (not isinstance(error, OSError))
        assert review_url.split("/")[-2] not in caplog.text


def test_failed_learning_job_is_reported_and_repeated_only_after_a_new_edit(
    http, learning_failures, store_copy, caplog
):
    dropped_keys = compute_image_keys(commonsight.open(store_copy).snapshot.images.query("category == 0"))
    learning_failures += [KeyError("first"), KeyError("second")]
    http.post("drop", json={"category": 0}).raise_for_status()
    wait_for_jobs(http, 1)
    for _ in range(3):
        state = poll_state(http)
        assert state["active_job"] is None
        assert [job["state"] for job in state["finished_jobs"]] == ["failed"]
    assert state["learning_error"].startswith("Learning failed: internal error (KeyError: 'first')")
    assert {state["pending"][key]["category"] for key in dropped_keys} == {None}
    assert caplog.text.count("Traceback") == 1

    http.post("drop", json={"category": 1}).raise_for_status()
    assert "second" in wait_for_jobs(http, 2)["learning_error"]


def test_learning_is_retried_while_another_run_holds_the_lock(http, learning_failures, monkeypatch):
    monkeypatch.setattr(session, "LOCK_RETRY_INTERVAL", 0)
    learning_failures += [BusyError("locked"), BusyError("locked"), OSError("the third attempt")]
    http.post("drop", json={"category": 0}).raise_for_status()
    jobs = wait_for_jobs(http, 3)["finished_jobs"]
    assert [job["message"] for job in jobs] == [None, None, "Learning failed: the third attempt"]


def test_locked_store_delays_learning_and_fails_indexing(http, learning_failures, monkeypatch):
    monkeypatch.setattr(session, "LOCK_RETRY_INTERVAL", 3600)
    learning_failures += [BusyError("locked"), BusyError("locked")]
    http.post("drop", json={"category": 0}).raise_for_status()
    state = wait_for_jobs(http, 1)
    assert (state["active_job"], state["learning_error"], len(state["finished_jobs"])) == (None, None, 1)
    http.post("index", json={}).raise_for_status()
    assert wait_for_jobs(http, 2)["finished_jobs"][-1]["message"] == "Indexing failed: locked"

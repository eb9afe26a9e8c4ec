import threading

import pytest

from commonsight.reviewing import open_server


@pytest.fixture
def review_url(store_copy, client):
    """The URL of a running review of `store_copy`."""
    with open_server(str(store_copy), 0, {}, client) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        yield server.url
        server.stop()
        thread.join()


@pytest.fixture
def learning_failures(monkeypatch):
    """A list of exceptions. Each attempt of the review to update the store pops one and raises it."""
    errors = []

    def raise_next_error(*_arguments, **_options):
        raise errors.pop(0)

    monkeypatch.setattr("commonsight.reviewing.session.Session._update_store", raise_next_error)
    return errors

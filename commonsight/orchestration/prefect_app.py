"""Prefect's server as an ASGI application, for `commonsight ui` and for deploy/compose.yaml."""

from typing import Any

from prefect.server.api.server import create_app as create_prefect_app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import get_current_settings
from starlette.applications import Starlette


class _ImmediateTransactions(AioSqliteConfiguration):
    """Begins every SQLite transaction by waiting for the write lock.

    Otherwise a transaction that reads and then writes fails during another write, and the server answers 503.
    """

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
        """Begin a transaction that holds the write lock, whatever `with_for_update` is."""
        return super().begin_transaction(session, with_for_update=True)


def create_app() -> Starlette:
    """Return the application that serves Prefect's API and UI, configured by Prefect's settings."""
    secret_url = get_current_settings().server.database.connection_url
    database_url = secret_url.get_secret_value() if secret_url else ""
    if database_url.startswith("sqlite"):
        set_database_config(_ImmediateTransactions(connection_url=database_url))
    return create_prefect_app(final=True)

"""Running `discover` on a cron schedule."""

import json
import socket
from collections.abc import Callable
from glob import has_magic
from typing import Any

from xxhash import xxh3_64_hexdigest

from commonsight.arguments import Options
from commonsight.base.user_directories import expand_home
from commonsight.errors import UsageError
from commonsight.orchestration.prefect_api import SECRET_URLS_VARIABLE
from commonsight.orchestration.schedule import ScheduledFlow, compute_next_run_time, serve_schedule
from commonsight.settings import parse_options
from commonsight.sources import strip_credentials
from commonsight.storage.manifest import read_manifest
from commonsight.storage.store import Store
lazy from commonsight.flows.deployment import scheduled_discover


def schedule_discover(
    sources: list[str], store_url: str, cron: str, options: Options, print_line: Callable[[str], None]
) -> None:
    """Validate the arguments, and then run `discover` whenever `cron` is due, until interrupted."""
    store = Store(store_url)
    option_values = _normalize_options(store, options)
    compute_next_run_time(cron)
    _check_sources_exist(sources)

    # The server stores the parameters, so credentials reach each run through its environment instead.
    texts = [*sources, *(value for value in option_values.values() if isinstance(value, str))]
    redacted = {text: strip_credentials(text) for text in texts}
    secret_urls = {redacted[text]: text for text in texts if redacted[text] != text}
    redacted_sources = [redacted[source] for source in sources]
    parameters = {
        name: redacted[value] if isinstance(value, str) else value for name, value in option_values.items()
    }
    scheduled_flow = ScheduledFlow(
        import_flow=lambda: scheduled_discover,
        deployment_name=_create_deployment_name(store.url, redacted_sources),
        cron=cron,
        parameters=parameters | {"sources": redacted_sources, "store": store.url},
        environment={SECRET_URLS_VARIABLE: json.dumps(secret_urls)},
    )
    serve_schedule(scheduled_flow, print_line)


def _normalize_options(store: Store, options: Options) -> dict[str, Any]:
    """Validate `options` against the store's settings, and return the parsed value of each that is set."""
    manifest = read_manifest(store)
    request, runtime = parse_options(options)
    model_settings = request.resolve_model_settings(manifest.settings if manifest else {})
    parsed_values = vars(request) | vars(model_settings) | vars(runtime) | vars(runtime.web)
    return {name: parsed_values[name] for name, value in options.items() if value is not None}


def _create_deployment_name(store_url: str, sources: list[str]) -> str:
    """Return a name that depends only on the store and `sources`, so a restart keeps the run history."""
    hostname = "" if "://" in store_url else socket.gethostname()
    identity = json.dumps([store_url, hostname, sources]).encode()
    store_name = "".join(filter(str.isalnum, store_url.rpartition("/")[2]))
    return f"{store_name}-{xxh3_64_hexdigest(identity)[:8]}"


def _check_sources_exist(sources: list[str]) -> None:
    """Report a mistyped local path now rather than at the first run. An empty directory is allowed."""
    if not sources:
        raise UsageError("no source was given")
    for source in sources:
        if "://" not in source and not has_magic(source) and not expand_home(source).exists():
            raise UsageError(f"{source} does not exist")

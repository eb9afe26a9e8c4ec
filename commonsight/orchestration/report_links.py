"""Links to a store's report and tables, served by the server of `commonsight ui`.

A browser does not follow a link from a web page to a local file, or into a private bucket. Each link is
signed, so the server reads only the stores for which its owner's runs have created links.
"""

import hmac
import mimetypes
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from pathlib import Path

lazy from starlette.requests import Request
lazy from starlette.responses import Response
lazy from starlette.routing import Route

from commonsight.errors import CommonsightError
from commonsight.orchestration.prefect_api import get_server_directory
lazy from commonsight.storage.store import Store

# Unlike the password, the signing key persists across restarts, so the links of earlier runs stay valid.
SIGNING_KEY_FILE = "link-key"
SERVED_FILES = re.compile(r"(results|objects|issues)\.csv|report(/\w[\w.-]*)+")
# The sandbox gives the report an opaque origin, so it cannot read the password that Prefect's UI stores.
RESPONSE_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_store_link(api_url: str, store_url: str) -> str:
    """Return the signed URL of the root of the store at `store_url`, on the local server at `api_url`."""
    encoded_store = urlsafe_b64encode(store_url.encode(errors="surrogateescape")).decode()
    signature = _compute_signature(get_server_directory(), encoded_store)
    return f"{api_url.removesuffix('/api')}/stores/{signature}/{encoded_store}"


def create_store_route(server_directory: Path) -> Route:
    """Return the route that serves signed links. Create the signing key in `server_directory` if needed."""

    def serve_file(request: Request) -> Response:
        encoded_store = request.path_params["store"]
        file_name = request.path_params["file"]
        expected_signature = _compute_signature(server_directory, encoded_store)
        signature = request.path_params["signature"]
        is_signed = hmac.compare_digest(signature.encode(), expected_signature.encode())
        if is_signed and SERVED_FILES.fullmatch(file_name):
            with suppress(OSError, CommonsightError):
                store = Store(urlsafe_b64decode(encoded_store).decode(errors="surrogateescape"))
                media_type = mimetypes.guess_type(file_name)[0]
                return Response(store.read(file_name), headers=RESPONSE_HEADERS, media_type=media_type)
        return Response("The store has no such file, or cannot be reached.", 404)

    key_file = server_directory / SIGNING_KEY_FILE
    if not key_file.exists():
        key_file.write_text(secrets.token_hex(32))
    return Route("/stores/{signature}/{store}/{file:path}", serve_file)


def _compute_signature(server_directory: Path, encoded_store: str) -> str:
    key = (server_directory / SIGNING_KEY_FILE).read_bytes()
    return hmac.new(key, encoded_store.encode(), "sha256").hexdigest()[:32]

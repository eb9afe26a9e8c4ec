"""The review's web application. Every URL path begins with a random access token."""

import hmac
import re
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from commonsight.errors import UsageError
from commonsight.report import render_names_script
from commonsight.report.files import REPORT_DIRECTORY
from commonsight.report.template import render_page
from commonsight.reviewing.actions import ACTIONS
from commonsight.reviewing.failures import report_failure
from commonsight.reviewing.session import Session
from commonsight.storage.blocks import DamagedError

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 8 * 2**20  # enough for the keys of half a million images
SECURITY_HEADERS = {
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cache-Control": "no-store",
}
_JAVASCRIPT = "text/javascript"


def create_application(session: Session, token: str) -> Starlette:
    """Return the application that serves the page, its data files, full-size images and the actions."""

    async def handle_request(request: Request) -> Response:
        response = _check_access(request, token) or await _dispatch_request(session, request)
        response.headers.update(SECURITY_HEADERS)
        return response

    routes = [Route("/{token}/{path:path}", handle_request, methods=["GET", "POST"])]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, [HOST, "localhost"])])


def _check_access(request: Request, token: str) -> Response | None:
    """Return a 403 response if `request` lacks the `token` or comes from another site, and otherwise None."""
    if not hmac.compare_digest(request.path_params["token"].encode(), token.encode()):
        return PlainTextResponse("Open the link that `commonsight review` printed.", 403)
    server_origin = f"http://{request.headers['host']}"
    is_cross_origin = request.headers.get("origin", server_origin) != server_origin
    is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    # Another site may link to the page, whose path is empty, but may request nothing else.
    if is_cross_origin or (is_cross_site and request.path_params["path"]):
        return PlainTextResponse("Requests from other sites are refused.", 403)
    return None


async def _dispatch_request(session: Session, request: Request) -> Response:
    """Return the response to `request`: status 400 for invalid input, and 500 for any other exception."""
    path = request.path_params["path"]
    try:
        if request.method == "POST":
            return await _run_action(session, path, request)
        return await run_in_threadpool(_call_with_retry, partial(_get_resource, session, path))
    except UsageError as error:
        return PlainTextResponse(str(error), 400)
    except Exception as error:
        return PlainTextResponse(report_failure(f"{request.method} /{path}", error), 500)


async def _run_action(session: Session, action_name: str, request: Request) -> Response:
    """Parse the body of `request` as the action's request type, and return its handler's result as JSON."""
    if action_name not in ACTIONS:
        return _create_not_found_response()
    if not 0 < int(request.headers.get("content-length", 0)) <= MAX_REQUEST_BYTES:
        return PlainTextResponse(f"The request's body must have 1 to {MAX_REQUEST_BYTES:,} bytes.", 413)
    action = ACTIONS[action_name]
    action_request = action.request_type.from_body(await request.body())
    result = await run_in_threadpool(_call_with_retry, partial(action.handler, session, action_request))
    return JSONResponse(result)


def _get_resource(session: Session, path: str) -> Response:
    """Return the page, script or image at `path`, which is relative to the token."""
    if path == "":
        return Response(render_page(session.read_summary(), editable=True), media_type="text/html")
    if path == "names.js":
        return Response(render_names_script(session.get_published_snapshot()), media_type=_JAVASCRIPT)
    if re.fullmatch(r"data/[0-9a-f]+\.js", path):
        try:
            return Response(session.store.read(f"{REPORT_DIRECTORY}/{path}"), media_type=_JAVASCRIPT)
        except FileNotFoundError:  # A run has replaced the report since the page last polled.
            return _create_not_found_response()
    if re.fullmatch(r"image/[0-9a-f]+", path):
        return Response(session.read_image(path.removeprefix("image/")), media_type="image/jpeg")
    return _create_not_found_response()


def _create_not_found_response() -> Response:
    return PlainTextResponse("There is no such page.", 404)


def _call_with_retry[T](function: Callable[[], T]) -> T:
    """Call `function`, and call it again if a run replaced the store's tables while it was reading them.

    The retry cannot save an edit twice, because every handler finishes reading before it saves.
    """
    try:
        return function()
    except DamagedError:
        return function()

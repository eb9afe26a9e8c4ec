"""Renders `index.html` from the template, style sheets and JavaScript modules in `page/`."""

from base64 import b64encode
from pathlib import Path
from typing import Any

lazy from jinja2 import Environment, FileSystemLoader

_PAGE_DIRECTORY = Path(__file__).with_name("page")
# Modules import one another as `#page/NAME.js`. `imports` in package.json maps that for the type checker.
_MODULE_PREFIX = "#page/"


def read_page_sources() -> dict[str, str]:
    """Return the text of each HTML, CSS and JavaScript file, by its path relative to `page/`."""
    return {
        path.relative_to(_PAGE_DIRECTORY).as_posix(): path.read_text("utf-8")
        for path in sorted(_PAGE_DIRECTORY.rglob("*"))
        if path.suffix in (".html", ".css", ".js")
    }


def render_page(summary: dict[str, Any], editable: bool) -> str:
    """Return the page's HTML with `summary` embedded. An `editable` page needs the review's server."""
    environment = Environment(loader=FileSystemLoader(_PAGE_DIRECTORY), autoescape=True)
    # The review's page compares its summary with the server's as text, so the order of keys must be kept.
    environment.policies["json.dumps_kwargs"] = {"sort_keys": False}
    template = environment.get_template("index.html")
    return template.render(summary=summary, editable=editable, import_map=_build_import_map(editable))


def _build_import_map(editable: bool) -> dict[str, dict[str, str]]:
    """Return an import map that embeds each module as a data URL. Those in `review/` only if `editable`.

    Browsers refuse to load modules from `file:` URLs, and a bundler would need Node.js.
    """
    imports = {}
    for path, source in read_page_sources().items():
        if path.endswith(".js") and (editable or not path.startswith("review/")):
            # `sourceURL` gives the module its file's name in stack traces and the debugger.
            encoded_source = b64encode(f"{source}//# sourceURL={path}\n".encode()).decode()
            imports[_MODULE_PREFIX + path] = f"data:text/javascript;base64,{encoded_source}"
    return {"imports": imports}

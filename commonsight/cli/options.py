"""The Click options that commands share, including one for each setting."""

from collections.abc import Callable
from typing import Any

import click

from commonsight.arguments import RunOptions, WebOptions
from commonsight.settings import OPTIONS, format_option

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]

# The shell completes file names for this type. URLs pass through it unchanged.
PATH = click.Path(readable=False)


def parse_min_score(text: str) -> tuple[str, float]:
    """Parse a value of --min-score into `(category, score)`. An empty category means every category."""
    category, _, score = text.rpartition("=")
    try:
        return category, float(score)
    except ValueError:
        raise ValueError(f"give a score or CATEGORY=SCORE, such as 0.5 or cat=0.5, not {text!r}") from None


def create_setting_option(name: str) -> Decorator:
    """Return the Click option of the setting `name`. It defaults to None, so that stored settings apply."""
    spec = OPTIONS[name]
    type_arguments: dict[str, Any]
    if spec.choices:
        type_arguments = {"type": click.Choice(spec.choices, case_sensitive=False)}
    elif spec.default is False:
        type_arguments = {"is_flag": True}
    elif spec.default == "auto":
        type_arguments = {"type": _parse_integer_or_word, "metavar": "[auto|N]"}
    elif spec.default is None:
        type_arguments = {"type": PATH if spec.is_path else str, "metavar": spec.metavar}
    else:
        type_arguments = {"type": type(spec.default), "metavar": "N"}

    has_visible_default = spec.default is not None and spec.default is not False
    help_text = f"{spec.help}  [default: {spec.default}]" if has_visible_default else spec.help
    flags = "--fuse/--no-fuse" if name == "fuse" else format_option(name)
    return click.option(flags, default=None, help=help_text, **type_arguments)


def _parse_integer_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


def _combine_setting_options(names: list[str]) -> Decorator:
    """Return a decorator that adds the options of the settings `names`, in that order in the help."""

    def add_options(command: Command) -> Command:
        for name in reversed(names):
            command = create_setting_option(name)(command)
        return command

    return add_options


all_settings = _combine_setting_options(list(OPTIONS))
run_settings = _combine_setting_options([name for name in OPTIONS if name in RunOptions.__annotations__])
web_settings = _combine_setting_options(list(WebOptions.__annotations__))
sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PATH)
store_argument = click.argument("store", type=PATH)
store = click.option("--store", required=True, type=PATH, help="The directory or URL that holds the results.")
prune = click.option(
    "--prune", is_flag=True, help="Continue even if most stored images are missing from the sources."
)
categories = click.option(
    "--category",
    "categories",
    multiple=True,
    metavar="CATEGORY",
    help="Only this number or name. May be repeated.",
)
top = click.option("--top", default=10, show_default=True, metavar="N", help="The number of images to list.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

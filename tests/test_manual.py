"""The manual's examples run, its references are complete, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import commonsight
from commonsight.cli.commands import commands
from commonsight.settings import OPTIONS, format_option
from commonsight.storage.schema import OBJECT_COLUMNS, RESULT_COLUMNS
from commonsight.synthetic import draw_collection
from tests.support.processes import PROGRESS_LINE

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
# The `sh` and `python` blocks of these pages run in this order, in one directory.
EXAMPLE_PAGES = [
    "walkthrough",
    "commands",
    "exports",
    "evaluation",
    "rerank",
    "audit",
    "review",
    "python",
    "masks",
]
FENCED_BLOCK = re.compile(r"```.*?```", re.DOTALL)


def read_page(name):
    return (DOCS / f"{name}.md").read_text("utf-8")


def read_table_rows(name):
    """Return the cells of each table row on the page `name`."""
    lines = [line for line in read_page(name).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def list_documented_names(name):
    """Return the first identifier or option of each code span in the first column of the page's tables."""
    return {span for row in read_table_rows(name) for span in re.findall(r"`([\w-]+)[^`]*`", row[0])}


def list_anchors(file):
    """Return the fragment identifier of each heading in a Markdown `file`."""
    headings = re.findall(r"^#+ (.*)", FENCED_BLOCK.sub("", file.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, collection):
    """The files that the examples name. The walk-through creates the store that the later pages use."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(collection, directory / "crawl")
    truth = (collection.parent / "truth.csv").read_text()
    (directory / "truth.csv").write_text(truth.replace("images/", "crawl/"))
    draw_collection(directory / "drawn", 1, seed=1, junk=0, flaws=False).rename(directory / "more")
    shutil.copy(directory / "more/1-001.jpg", directory / "query.jpg")
    shutil.copytree(directory / "more", directory / "downloads")
    (directory / "fixes.csv").write_text("path,label\ncrawl/0-001.jpg,background\n")
    return directory


@pytest.mark.slow
def test_the_examples_run(example_directory):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for name in EXAMPLE_PAGES:
        script_count = 0
        for language, program in [("sh", ["bash", "-e"]), ("python", [sys.executable])]:
            if blocks := re.findall(rf"```{language}\n(.*?)```", read_page(name), re.DOTALL):
                script = example_directory / f"{name}.{language}"
                script.write_text("\n".join(blocks))
                process = subprocess.run(
                    [*program, script], cwd=example_directory, env=environment, capture_output=True, text=True
                )
                assert (process.returncode, PROGRESS_LINE.sub("", process.stderr).strip()) == (0, ""), name
                script_count += 1
        assert script_count, name
    assert '0: "fish"\n  1: "house"\n' in (example_directory / "dataset/data.yaml").read_text()
    assert len((example_directory / "more.csv").read_text().splitlines()) == 4


def test_the_settings_page_lists_exactly_the_options_with_their_defaults():
    def format_default(default):
        return "none" if default is None else "off" if default is False else f"`{default}`"

    documented = {row[0]: row[1] for row in read_table_rows("settings") if row[0].startswith("`--")}
    assert documented == {
        f"`{format_option(name)}`": format_default(spec.default) for name, spec in OPTIONS.items()
    }


def test_every_column_has_a_table_row():
    assert {*RESULT_COLUMNS, *OBJECT_COLUMNS} - list_documented_names("columns") == set()


def test_every_function_and_result_member_has_a_table_row():
    functions = {name for name in commonsight.__all__ if name.islower()}
    members = {name for name in vars(commonsight.Result) if not name.startswith("_")}
    assert (functions | members) - list_documented_names("python") == set()


def test_every_command_has_a_table_row():
    assert set(commands.commands) - list_documented_names("commands") == set()


def test_the_manual_names_every_option():
    manual = "".join(map(read_page, [*EXAMPLE_PAGES, "settings", "classes"]))
    documented = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", manual))
    options = {parameter.opts[0] for command in commands.commands.values() for parameter in command.params}
    assert {option for option in options if option.startswith("--")} - documented == set()


@pytest.mark.parametrize(
    "file", [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda file: file.name
)
def test_relative_links_resolve(file):
    text = FENCED_BLOCK.sub("", file.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = file.parent / path if path else file
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"

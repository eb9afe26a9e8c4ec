"""`--json` keeps every key, and its type, that a released commit printed.

Each file in golden/ maps a command line to what that commit printed for it, with lists cut to two entries.
Never regenerate one: add a file for a new release.
"""

import io
import json
from collections import defaultdict
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest

from commonsight.cli import main
from commonsight.synthetic import draw_collection

GOLDEN_OUTPUTS = {
    file.stem: json.loads(file.read_text())
    for file in sorted(Path(__file__).with_name("golden").glob("*.json"))
}
# This commit has every command. They are in an order in which each can run on the same store.
COMMAND_LINES = list(GOLDEN_OUTPUTS["8c7e222"])

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def current_outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("json")
    draw_collection(directory, 4, kinds=("fish", "house"), junk=1)
    outputs = {}
    with chdir(directory):
        for command_line in COMMAND_LINES:
            encoder_options = ["--features", "fake"] if command_line.startswith("discover") else []
            with redirect_stdout(io.StringIO()) as stdout:
                assert main([*command_line.split(), *encoder_options, "--json"]) == 0
            outputs[command_line] = json.loads(stdout.getvalue())
    return outputs


def collect_types(value, key_path="$", types=None):
    """Return the names of the non-null types at each key path of a JSON `value`, such as `$.moved[].path`."""
    types = defaultdict(set) if types is None else types
    types[key_path] |= set() if value is None else {type(value).__name__}
    if isinstance(value, dict):
        for key, child in value.items():
            collect_types(child, f"{key_path}.{key}", types)
    elif isinstance(value, list):
        for child in value:
            collect_types(child, f"{key_path}[]", types)
    return types


@pytest.mark.parametrize(
    ("commit", "command_line"),
    [(commit, command_line) for commit, outputs in GOLDEN_OUTPUTS.items() for command_line in outputs],
)
def test_released_keys_and_types_are_unchanged(commit, command_line, current_outputs):
    expected_types = collect_types(GOLDEN_OUTPUTS[commit][command_line])
    actual_types = collect_types(current_outputs[command_line])
    assert expected_types.keys() <= actual_types.keys()
    non_null_types = {key_path: names for key_path, names in expected_types.items() if names}
    assert {key_path: actual_types[key_path] for key_path in non_null_types} == non_null_types

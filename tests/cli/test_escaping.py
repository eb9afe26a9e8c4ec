"""No command prints a control character from a file name, a class name or an error message."""

import json
import logging
import shutil

import pytest

from commonsight import api
from commonsight.cli import main
from commonsight.errors import CommonsightError

FILE_NAME = "a\x1b[31m\x9b\r\u202e.jpg"
ESCAPED_FILE_NAME = r"a\x1b[31m\x9b\r\u202e.jpg"


def test_classify_escapes_the_printed_table_only(fake_store, collection, tmp_path, capfd):
    screenshot_name = "10.00\u202fAM.jpg"
    for name in (FILE_NAME, screenshot_name):
        shutil.copy(max(collection.glob("*.jpg"), key=lambda file: file.stat().st_size), tmp_path / name)
    arguments = ["classify", str(tmp_path), "--store", str(fake_store)]
    assert main(arguments) == 0
    output = capfd.readouterr().out
    assert f"{tmp_path}/{ESCAPED_FILE_NAME}" in output
    assert screenshot_name in output
    assert "\x1b" not in output

    assert main([*arguments, "--json"]) == 0
    output = capfd.readouterr().out
    assert output.strip().isprintable()
    assert f"{tmp_path}/{FILE_NAME}" in [row["path"] for row in json.loads(output)]


@pytest.mark.parametrize("error_type", [CommonsightError, OSError, RuntimeError])
def test_warnings_and_errors_are_escaped(error_type, monkeypatch, capsys):
    def warn_and_fail(*_):
        logging.getLogger("commonsight.test").warning("Skipped %s.", FILE_NAME)
        raise error_type(FILE_NAME)

    monkeypatch.setattr(api, "evaluate", warn_and_fail)
    monkeypatch.setattr(
        logging.getLogger("commonsight.test"), "propagate", False
    )  # bypasses pytest's handlers
    assert main(["evaluate", "out", "--truth", "truth.csv"]) == 1
    errors = capsys.readouterr().err
    assert f"Skipped {ESCAPED_FILE_NAME}." in errors
    assert errors.count(r"\x1b[31m") == 2
    assert errors.replace("\n", "").isprintable()

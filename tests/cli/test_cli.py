"""The command line: help, option parsing, exit statuses and printed results."""

import errno
import io
import json
import os
import pkgutil
import subprocess
import sys

import pandas as pd
import pytest

import commonsight
from commonsight import api
from commonsight.cli.commands import commands
from commonsight.settings import OPTIONS


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, env=os.environ | environment
    )


def test_each_command_has_examples_and_a_function_that_no_module_shadows(run_cli):
    modules = {module.name for module in pkgutil.iter_modules(commonsight.__path__)}
    assert not modules & set(commonsight.__all__)
    for name in commands.commands:
        assert getattr(commonsight, name) is getattr(api, name)
        assert f"Examples:\n    commonsight {name}" in run_cli(name, "--help")[1]


def test_help_imports_no_heavy_dependency():
    imported = run_python("-X", "importtime", "-m", "commonsight", "discover", "--help").stderr.split()
    assert "click" in imported
    assert not {"numpy", "pandas", "PIL", "rich", "prefect", "dask", "fsspec"} & set(imported)


def test_the_shell_completes_choices():
    completion_environment = {
        "_COMMONSIGHT_COMPLETE": "bash_complete",
        "COMP_WORDS": "commonsight export s --format y",
        "COMP_CWORD": "4",
    }
    assert run_python("-m", "commonsight", **completion_environment).stdout.strip() == "plain,yolo"


def test_options_that_are_not_set_reach_the_api_as_none(run_cli, monkeypatch):
    received = {}

    def capture_settings(sources, store, **settings):
        received.update(settings)
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "discover", capture_settings)
    command = "discover a --store s --categories 5 --model PLSA --seed 0 --words Auto"
    status, _, errors = run_cli(*command.split())
    assert (status, errors.strip()) == (130, "commonsight: interrupted")
    assert received.pop("prune") is False
    for names in (api.Options.__annotations__, OPTIONS):
        assert set(received) == set(names) - {"parameters"}  # It has no option.
    assert {name: value for name, value in received.items() if value is not None} == {
        "categories": 5,
        "model": "plsa",
        "seed": 0,
        "words": "auto",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("discover", "Missing argument"),
        ("discover nowhere --store s", "nowhere does not exist"),
        ("discover . --store s --categories many", "--categories must be auto or a whole number"),
        ("discover . --store s --modle plsa", "Did you mean"),
        ("export s --out o", "Missing option '--format'"),
        ("export s --format yolo --out o --min-score high", "--min-score"),
        ("evaluate s --truth t.csv", "holds no results"),
        ("classify list.csv --store s --out list.csv", "one of the sources"),
        ("classify a --store s --out a.jpg", ".csv"),
        ("demo ..", "new or empty"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(run_cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, errors = run_cli(*arguments.split())
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


@pytest.mark.parametrize("name", ["results.csv", "report/a.csv", "shards/a.csv"])
def test_classify_refuses_an_output_inside_a_store(run_cli, collection, fake_store, fake_store_copy, name):
    status, _, errors = run_cli(
        "classify", collection, "--store", fake_store, "--out", fake_store_copy / name
    )
    assert status == 2
    assert "belongs to the store" in errors


def test_a_full_disk_is_one_line_and_status_1(run_cli, monkeypatch):
    def fail_export(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "set/\x1b[2J.jpg")

    monkeypatch.setattr(api, "export", fail_export)
    expected = "commonsight: error: No space left on device: set/\\x1b[2J.jpg\n"
    assert run_cli("export", "s", "--format", "voc", "--out", "set") == (1, "", expected)


def test_an_unchanged_run_prints_its_summary_and_report_path(run_cli, collection, fake_store_copy):
    status, out, errors = run_cli("discover", collection, "--store", fake_store_copy)
    assert (status, errors) == (0, "")
    assert "3 categories in 54 images" in out
    assert "nothing new" in out
    assert str(fake_store_copy / "report/index.html") in out

    summary = json.loads(run_cli("discover", collection, "--store", fake_store_copy, "--json")[1])
    assert (summary["images"], summary["changes"]["added"], len(summary["categories"])) == (54, 0, 3)


def test_classify_prints_or_writes_the_same_table(run_cli, collection, fake_store, tmp_path):
    command = "classify", collection / "0-001.jpg", collection / "0-broken.jpg", "--store", fake_store
    printed = run_cli(*command)[1]
    rows = json.loads(run_cli(*command, "--out", tmp_path / "new/table.csv", "--json")[1])
    assert (tmp_path / "new/table.csv").read_text() == printed
    assert (
        list(pd.read_csv(io.StringIO(printed)))
        == list(pd.read_csv(fake_store / "results.csv"))
        == list(rows[0])
    )
    assert (rows[1]["status"], rows[1]["category"]) == ("unreadable", None)


@pytest.mark.slow
def test_the_demo_recovers_its_synthetic_categories_and_boxes(run_cli, tmp_path):
    assert run_cli("demo", tmp_path / "demo", "--workers", 2)[0] == 0
    metrics = json.loads(
        run_cli("evaluate", tmp_path / "demo/store", "--truth", tmp_path / "demo/truth.csv", "--json")[1]
    )
    assert metrics["images"] == 88
    assert metrics["accuracy"] > 95
    assert metrics["corloc"] > 85

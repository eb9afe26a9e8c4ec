"""Fixtures for a test's environment variables and directories."""

import os
import shutil
from pathlib import Path

import pytest

STARTUP_DIRECTORY = Path(__file__).with_name("startup")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Hide the user's Prefect server and AWS account, and make subprocesses load `sitecustomize.py`."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("PYTHONPATH", str(STARTUP_DIRECTORY), prepend=os.pathsep)
        # The tests start hundreds of processes, and each would compile the package's modules again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty directory that is the current working directory during the test."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def deep_directory(tmp_path):
    """The innermost of 1,100 nested directories.

    They are removed one at a time, because pytest's clean-up would exceed the recursion limit.
    """
    directories = [tmp_path / ("d/" * depth) for depth in range(1, 1_101)]
    for directory in directories:
        directory.mkdir()
    yield directories[-1]
    for directory in reversed(directories):
        shutil.rmtree(directory)

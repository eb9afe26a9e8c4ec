"""The benchmark scripts match the package's current names."""

import importlib
import pkgutil
from dataclasses import fields

import pytest

import benchmarks
from benchmarks import categories, quality
from commonsight.clustering.categories import Categoriser
from commonsight.pipelines.grid import GridPipeline

MODULE_NAMES = [
    module.name
    for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")
    if not module.name.startswith("benchmarks.tests")
]
# The `test` extra does not install these.
OPTIONAL_PACKAGES = {"torch", "wordfreq"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULE_NAMES)
def test_module_imports_and_has_a_docstring(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"{name} needs {error.name}")
    assert module.__doc__


def test_parameter_grid_names_existing_fields():
    for (group, name), values in categories.PARAMETER_GRID.items():
        categoriser = categories.replace_parameter(Categoriser(), (group, name), values[0])
        assert getattr(getattr(categoriser, group), name) == values[0]


def test_ablations_name_existing_pipeline_fields():
    names = {name for overrides in quality.ABLATIONS.values() for name in overrides.get("parameters", {})}
    assert names
    assert names <= {field.name for field in fields(GridPipeline)}

"""Requests that reach `update_store` from commands other than `discover`."""

import pandas as pd
import pytest

import commonsight
from commonsight import UsageError
from commonsight.flows.forget import forget_flow
from commonsight.flows.update import update_flow


@pytest.mark.parametrize("options", [{"examples": ""}, {"refit": True}, {"seed": 1}])
def test_forget_refuses_to_change_the_model(fake_store_copy, collection, options):
    with pytest.raises(UsageError, match="forget uses the store's model as it is"):
        commonsight.forget(fake_store_copy, collection / "0-001.jpg", **options)


def test_forget_needs_a_source(fake_store_copy):
    with pytest.raises(UsageError, match="the list of sources is empty"):
        forget_flow(str(fake_store_copy), [], {})


def test_a_file_of_classes_is_read_without_sources(fake_store_copy):
    with pytest.raises(UsageError, match=r"cannot read .*missing\.txt"):
        update_flow(str(fake_store_copy), {"classes": "missing.txt"})


@pytest.mark.parametrize("classes", ["cat,dog", pd.Series(["cat", "dog"])])
def test_invalid_settings_are_rejected_before_a_store_is_created(collection, tmp_path, classes):
    with pytest.raises(UsageError, match="do not work with --features sift"):
        commonsight.discover(collection, tmp_path / "store", classes=classes, features="sift")
    assert not (tmp_path / "store").exists()

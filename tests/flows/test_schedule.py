"""The arguments of `schedule` are validated before any Prefect server is started."""

import pytest

import commonsight
from commonsight.errors import UsageError


@pytest.mark.parametrize(
    ("source", "cron", "message"),
    [(".", "nightly", "--cron"), (".", "0 0 31 2 *", "--cron"), ("phtos", "0 3 * * *", "phtos")],
)
def test_an_invalid_cron_or_a_missing_source_is_a_usage_error(source, cron, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        commonsight.schedule(tmp_path / source, tmp_path / "store", cron)

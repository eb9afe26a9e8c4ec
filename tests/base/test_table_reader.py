"""A table is read the same however it was saved, and an invalid one is refused with the cause."""

import pandas as pd
import pytest

from commonsight.base.table_reader import read_table
from commonsight.errors import UsageError

STANDARD_CSV = 'path,label,x0\na.jpg,NA,007\n"b, c.jpg",café,\n'
EXPECTED_ROWS = [
    {"path": "a.jpg", "label": "NA", "x0": "007"},
    {"path": "b, c.jpg", "label": "café", "x0": ""},
]


def write_and_read_table(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "content",
    [
        STANDARD_CSV,
        "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
        STANDARD_CSV.replace("\n", "\r"),
        "sep=;\nPath;LABEL;x0\na.jpg;NA;007\nb, c.jpg;café;",
        "path\tlabel\tx0\na.jpg\tNA\t007\nb, c.jpg\tcafé\n",
        'Labels, second try\n\n path , label,x0,\n,,\na.jpg , NA,007,\n\n "b, c.jpg",café,,\n,,\n',
        STANDARD_CSV.replace("007\n", "007\npath,label,x0\n"),
        f"```csv\n{STANDARD_CSV}```\n",
        pd.DataFrame(EXPECTED_ROWS).replace("", None).to_parquet(),
    ],
    ids=[
        "standard",
        "windows",
        "mac",
        "semicolons",
        "tabs",
        "title and gaps",
        "concatenated",
        "markdown",
        "parquet",
    ],
)
def test_every_dialect_parses_to_the_same_rows(tmp_path, content):
    assert write_and_read_table(tmp_path, content).to_dict("records") == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (STANDARD_CSV.encode("utf-16"), "not UTF-8"),
        (STANDARD_CSV.encode("cp1252"), "not UTF-8"),
        ("a.jpg,cat\n", "no header row with a column named path"),
        ("", "no header row"),
        ("path,label\nb, c.jpg,cat\n", "line 2: more cells"),
        ('path,label\n"a.jpg,cat\nb.jpg,dog\n', "line 2: a quote"),
        ('path,label\n"a.jpg,cat\nb.jpg,dog', "line 2: a quote"),
        ("path,Label,label\n", "two columns named label"),
        (b"PAR1 and no more", "Parquet"),
    ],
)
def test_invalid_table_is_refused_with_the_cause(tmp_path, data, cause):
    with pytest.raises(UsageError, match=cause):
        write_and_read_table(tmp_path, data)

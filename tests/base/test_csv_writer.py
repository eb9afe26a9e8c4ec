"""A cell stays one text cell, whichever separator a spreadsheet splits on."""

import csv
import io

import pandas as pd
import pytest

from commonsight.base.csv_writer import encode_csv
from commonsight.base.table_reader import read_table


@pytest.mark.parametrize("separator", ",;\t| ")
def test_text_with_a_separator_is_quoted_and_reads_back_unchanged(tmp_path, separator):
    text = f"a{separator}=1+1{separator}b.jpg"
    row = {"path": text, "duplicate_of": text, "name": text}
    content = encode_csv(pd.DataFrame([row]))
    assert content.decode() == f'path,duplicate_of,name\n"{text}","{text}","{text}"\n'

    cells = list(csv.reader(io.StringIO(content.decode()), delimiter=separator))[1]
    assert cells[0].startswith(text)

    (tmp_path / "table.csv").write_bytes(content)
    assert read_table(tmp_path / "table.csv").to_dict("records") == [row]


def test_ordinary_text_is_not_quoted():
    table = pd.DataFrame(
        {"path": ["my photos/a - b (1).jpg", "https://host/a.jpg?w=1"], "flags": "dark small"}
    )
    assert encode_csv(table) == (
        b"path,flags\nmy photos/a - b (1).jpg,dark small\nhttps://host/a.jpg?w=1,dark small\n"
    )


def test_no_cell_starts_like_a_formula_and_every_cell_reads_back(tmp_path):
    texts = ["=1+1", "+a", "-a", "@a", "'=a", "''-a", "'tis", 'a,"b"', "a\rb", "a\nb", "猫"]
    content = encode_csv(pd.DataFrame({"path": texts, "name": texts, "angle": -1.5, "rank": pd.NA}))
    rows = list(csv.reader(io.StringIO(content.decode(), newline="")))[1:]
    assert not any(cell[0] in "=+-@" for row in rows for cell in row[:2])
    assert {tuple(row[2:]) for row in rows} == {("-1.5", "")}

    (tmp_path / "table.csv").write_bytes(content)
    table = read_table(tmp_path / "table.csv")
    assert table["name"].tolist() == texts
    assert [tmp_path / path for path in table["path"]] == [tmp_path / text for text in texts]

"""Vectorised serialisation of tables to ASCII JSON, with Arrow string arrays."""

import json
from typing import Any

import pandas as pd
import pyarrow as pa

from commonsight.base.tables import join_strings, transform_matches, unpack_binary_column

# Matches text with a quote, a backslash or a character that is not printable ASCII.
_NEEDS_ESCAPING = r"[ !#-\[\]-~]*[^ !#-\[\]-~]"


def serialize_column(column: pd.Series[Any]) -> Any:
    """Return an Arrow array with the JSON text of each value in `column`."""
    if column.dtype.kind in "biuf":
        return pa.array(column).cast(pa.large_string()).fill_null("null")
    escaped = transform_matches(column.astype("str"), _NEEDS_ESCAPING, lambda text: json.dumps(text)[1:-1])
    return join_strings("", '"', pa.array(escaped, pa.large_string()), '"').fill_null("null")


def serialize_rows(table: pd.DataFrame, *serialized_columns: Any) -> Any:
    """Return an Arrow array with each row of `table` as a JSON list, ending with any `serialized_columns`."""
    columns = [serialize_column(table[name]) for name in table]
    return join_strings("", "[", join_strings(",", *columns, *serialized_columns), "]")


def join_as_list(json_texts: Any) -> str:
    """Return the text of one JSON list whose elements are the Arrow array `json_texts`."""
    comma_terminated = unpack_binary_column(join_strings("", json_texts, ","))[0]
    return "[" + comma_terminated[:-1].tobytes().decode() + "]"

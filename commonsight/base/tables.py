"""Column operations that use Arrow's buffers directly, without creating a Python object for each value."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from commonsight.base.arrays import Array, Ints


def build_table(dtypes: dict[str, str], frame: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return `frame` with exactly the columns and types in `dtypes`. A missing column is filled with nulls.

    Without `frame`, return an empty table.
    """
    frame = pd.DataFrame() if frame is None else frame
    columns: dict[str, Any] = {
        name: frame[name] if name in frame else pd.Series(None, frame.index, dtype)
        for name, dtype in dtypes.items()
    }
    return pd.DataFrame({name: columns[name].astype(dtype) for name, dtype in dtypes.items()}, copy=False)


def is_in(strings: pd.Series[str], candidates: pd.Series[str]) -> pd.Series[bool]:
    """Return `strings.isin(candidates)`, without converting the strings to Python objects as pandas does."""
    mask = pc.is_in(pa.array(strings, pa.large_string()), pa.array(candidates, pa.large_string()))
    return pd.Series(mask.to_numpy(zero_copy_only=False), strings.index)


def transform_matches(
    strings: pd.Series[str], pattern: str, transform: Callable[[str], str]
) -> pd.Series[str]:
    """Return `strings` with `transform` applied to those whose start matches the regular expression."""
    matches = strings.str.match(pattern)
    if not matches.any():
        return strings
    return strings.mask(matches, strings.where(matches).map(transform, na_action="ignore"))


def join_strings(separator: str, *operands: Any) -> Any:
    """Join `operands`, which are Arrow string arrays or strings, row by row. A null makes its row null."""
    arguments = [
        pa.scalar(operand, pa.large_string()) if isinstance(operand, str) else operand
        for operand in (*operands, separator)
    ]
    rows = pc.binary_join_element_wise(*arguments)
    return rows.combine_chunks() if isinstance(rows, pa.ChunkedArray) else rows


def pack_binary_column(data: Array, offsets: Ints) -> Any:
    """Return a binary column whose value `i` is the bytes of `data[offsets[i] : offsets[i + 1]]`."""
    byte_offsets = np.asarray(offsets, np.int64) * data[:1].nbytes
    data_bytes = np.ascontiguousarray(data).ravel().view(np.uint8)
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(data_bytes)]
    values = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return pd.arrays.ArrowExtensionArray(values)


def unpack_binary_column(column: Any) -> tuple[Array, Ints]:
    """Return the concatenated bytes of a binary or string `column`, and its `len(column) + 1` offsets."""
    values = pa.array(column) if isinstance(column, pd.Series) else column
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if not len(values):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data_buffer = values.cast(pa.large_binary()).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[values.offset :][: len(values) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]

"""Parquet columns as the text that a CSV file would hold, or as numbers, without a Python loop."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.shards.columns import Array, list_column, whole_column
from preprocess.tables.open import column_texts

TEXT = pa.large_string()


def as_texts(column: pa.ChunkedArray) -> pa.Array:
    """As `column_texts` gives them, without spaces at their ends."""
    values = whole_column(column)
    with suppress(pa.ArrowException):  # Lists and bytes have no such cast.
        return pc.utf8_trim_whitespace(values.cast(TEXT).fill_null(""))
    items = values.flatten() if _is_list(values.type) else values
    if _is_plain(items.type) and not items.null_count:
        names = pc.utf8_trim_whitespace(items.cast(TEXT))
        if not pc.any(pc.equal(names, "")).as_py():
            return _quoted_lists(_lengths(values), names)
    return pa.array(map(str.strip, column_texts(values)), TEXT)


def as_numbers(column: pa.ChunkedArray) -> Array | None:
    """[rows, F] with NaN for a null. None unless each cell is a number, or a list of F of them."""
    values = items = whole_column(column)
    width = 1
    if _is_list(values.type):
        items, widths = values.flatten(), np.unique(_lengths(values.drop_null()))
        if len(widths) != 1 or not (width := widths[0]):
            return None
    if not (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)):
        return None
    known = items.to_numpy(zero_copy_only=False).astype(np.float64)
    blanks = np.isnan(known) & (items is values)
    if not (blanks | (np.abs(known) <= np.finfo(np.float32).max)).all():
        return None  # The reader of text names the row.
    if items is values:
        return known[:, None]
    numbers = np.full((len(values), width), np.nan)
    numbers[values.is_valid().to_numpy(zero_copy_only=False)] = known.reshape(-1, width)
    return numbers


def _quoted_lists(sizes: Array, names: pa.Array) -> pa.Array:
    quote, between, nothing = (pa.scalar(mark, TEXT) for mark in ('"', '" "', ""))
    joined = pc.binary_join(list_column(sizes, names), between)
    return pc.if_else(sizes > 0, pc.binary_join_element_wise(quote, joined, quote, nothing), "")


def _lengths(lists: pa.Array) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or kind in (pa.string(), TEXT)

"""What the names in a folder of part files mean, as Spark writes them."""

import re
from collections.abc import Collection
from urllib.parse import unquote

from preprocess.common.errors import UserError

PARTITION = re.compile(r"([^=]+)=(.*)")  # a folder such as `date=2024-03-01`
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These keep deleted and replaced rows in their folders, and only their logs tell which.
_OF_TABLE_FORMATS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a stream's output",
}


def partition_cell(name: str) -> dict[str, str]:
    """The column and the cell that a folder's name gives its rows, if any. A null is blank."""
    if not (named := PARTITION.fullmatch(name)):
        return {}
    return {unquote(named[1]): "" if named[2] == _NULL_PARTITION else unquote(named[2])}


def require_plain_parts(folder: object, entries: Collection[str]) -> None:
    for marker, kind in _OF_TABLE_FORMATS.items():
        if marker in entries:
            raise UserError(f"{folder} is {kind}, whose files may be outdated; export it first")


def require_fully_written(folder: object, entries: Collection[str]) -> None:
    if "_temporary" in entries and "_SUCCESS" not in entries:
        raise UserError(f"{folder} has _temporary and no _SUCCESS, so it is not fully written")

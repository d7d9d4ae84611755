"""Writes rows in the format that a file's name says: CSV, TSV, xlsx or Parquet."""

import bz2
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from preprocess.common.errors import UserError
from preprocess.common.storage import write_then_rename
from preprocess.tables.text import format_of

Rows = Sequence[Sequence[Any]]
Header = Sequence[tuple[str, type]]
ARROW_TYPES = {float: pa.float64(), int: pa.int64(), str: pa.string()}
_FORMULA = re.compile(r"[=@]|[-+](?![\d.,]*([eE][-+]?\d+)?\s*$)")
_UNWRITABLE = {".ods", ".sd", ".sdf", ".smi", ".xls", ".xlsm", ".zip"}
# Each of these formats reads pieces that were compressed apart as one file.
_PACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".bz2": bz2.compress,
    ".gz": lambda piece: gzip.compress(piece, 6, mtime=0),
    ".xz": lzma.compress,
    ".zst": lambda piece: pa.compress(piece, "zstd", asbytes=True),
}


def write_rows(
    header: Header, pieces: Iterator[Rows], output: Path | IO[bytes], warn: Callable[[str], None]
) -> None:
    """Writes nothing before the first piece arrives, so an unreadable input leaves no output."""
    names = [name for name, _ in header]
    if not isinstance(output, Path):
        output.writelines(_text(names, pieces, ",", warn))
        output.flush()
        return
    kind, pack = format_of(output), _PACKERS.get(output.suffix.lower(), bytes)
    if unwritten := _UNWRITABLE & {kind, output.suffix.lower()}:
        raise UserError(f"-o: {min(unwritten)} is not written; use .csv, .tsv, .xlsx or .parquet")
    if kind == ".xlsx":
        from pipeline.inference.workbook import encode_workbook

        encoded: Iterable[bytes] = [encode_workbook(chain([names], chain.from_iterable(pieces)))]
    elif kind in (".parquet", ".pq"):
        encoded = _parquet(header, pieces)
    else:
        encoded = _text(names, pieces, "\t" if kind == ".tsv" else ",", warn)
    write_then_rename(output, map(pack, encoded))


def _text(
    names: list[str], pieces: Iterator[Rows], delimiter: str, warn: Callable[[str], None]
) -> Iterator[bytes]:
    formula = None
    for rows in chain([[names, *next(pieces, [])]], pieces):
        cells = [cell for row in rows for cell in row if isinstance(cell, str)]
        formula = formula or next(filter(_FORMULA.match, cells), None)
        # csv quotes a carriage return only if lines end in one.
        quoting: Any = csv.QUOTE_ALL if "\r" in "".join(cells) else csv.QUOTE_MINIMAL
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerows(rows)
        yield text.getvalue().encode()
    if formula:
        warn(
            f"CSV keeps cells as typed, and a spreadsheet may take {formula[:40]!r} for a formula. "
            "With -o FILE.xlsx it stays text."
        )


def distinct_names(names: Sequence[str]) -> list[str]:
    """Parquet's readers need them, so a name that recurs gets its column's number."""
    counts = Counter(names)
    return [n if counts[n] == 1 else f"{n}_{number}" for number, n in enumerate(names, start=1)]


def _parquet(header: Header, pieces: Iterator[Rows]) -> Iterator[bytes]:
    names = distinct_names([name for name, _ in header])
    schema = pa.schema(zip(names, (ARROW_TYPES[kind] for _, kind in header), strict=True))
    with parquet.ParquetWriter(sink := io.BytesIO(), schema) as writer:
        for rows in filter(None, pieces):
            columns = [pa.array(column) for column in zip(*rows, strict=True)]
            writer.write_table(pa.table(columns, names=schema.names).cast(schema))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()

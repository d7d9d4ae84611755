"""Reads a user's CSV file as text, a chunk at a time, with every cell as it was typed."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from preprocess.errors import UserError

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
MAX_CELL_LENGTH = 2**24

Record = tuple[int, list[str]]  # line number, cells
# The names of columns, or a function that picks them from the lines that may be the header.
Required = Sequence[str] | Callable[[list[list[str]]], Sequence[str]]


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: dict[str, int]  # each column that was asked for -> its position
    title_lines: int  # lines above the header, which are no rows
    rows: Iterator[Record]

    def chunks(self, size: int) -> Iterator[list[Record]]:
        while chunk := list(islice(self.rows, size)):
            yield chunk

    def named_cells(self, chunk: list[Record]) -> dict[str, list[str]]:
        return {name: [cells[i] for _, cells in chunk] for name, i in self.columns.items()}


@contextmanager
def open_table(path: Path, required: Required) -> Iterator[Table]:
    if path.is_dir() or not path.exists():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}")
    with (
        needing_utf8(path),
        path.open("rb") as file,
        pa.input_stream(file, compression=_COMPRESSIONS.get(path.suffix.lower())) as stream,
        io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as lines,
    ):
        yield read_table(path, lines, required)


@contextmanager
def needing_utf8(path: Path | str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error


_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def compressed_as_named(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each of these formats reads pieces that were compressed apart as one file."""
    codec = _COMPRESSIONS.get(path.suffix.lower())
    for piece in pieces:
        if codec:
            with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
                stream.write(piece)
        yield sink.getvalue().to_pybytes() if codec else piece


def read_table(path: Path | str, lines: Iterator[str], required: Required) -> Table:
    """The header is the first line that names the first required column, in any case."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    first_lines = list(islice(lines, MAX_TITLE_LINES + 1))
    if callable(required):
        required = required(header_candidates(first_lines))
    title_lines, delimiter = _find_header(path, first_lines, required[0])
    reader = csv.reader(chain(first_lines[title_lines:], lines), delimiter=delimiter, strict=True)
    remaining = numbered_records(path, reader, title_lines)
    _, header = next(remaining)
    names = [plain_name(name) for name in header]
    for name in required:
        if (count := names.count(plain_name(name))) != 1:
            raise UserError(f"{path} has {count or 'no'} columns named {name!r}; it needs one")

    def rows() -> Iterator[Record]:
        for line, cells in remaining:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                    f"quote a cell that holds {delimiter!r}"
                )
            # With one column, a blank line is how an empty cell is written.
            if len(header) == 1 or len(cells) > 1 or "".join(cells).strip():
                yield line, (cells + [""] * len(header))[: len(header)]

    return Table(
        header, {name: names.index(plain_name(name)) for name in required}, title_lines, rows()
    )


def numbered_records(path: Path | str, reader: Any, lines_before: int = 0) -> Iterator[Record]:
    """`reader` is a `csv.reader`."""
    line = lines_before + 1
    try:
        for cells in reader:
            yield line, cells
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; check its quotes") from error


def header_candidates(lines: Iterable[str]) -> list[list[str]]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    return [_as_header(line)[1] for line in islice(lines, MAX_TITLE_LINES + 1)]


def _as_header(line: str) -> tuple[str, list[str]]:
    """Cut by the delimiter that it uses most, so that `a,smiles` is never one odd name."""
    cuts = {d: next(csv.reader([line], delimiter=d), []) for d in DELIMITERS}
    return max(cuts.items(), key=lambda cut: len(cut[1]))


def _find_header(path: Path | str, lines: list[str], column: str) -> tuple[int, str]:
    for number, (delimiter, cells) in enumerate(map(_as_header, lines)):
        if plain_name(column) in map(plain_name, cells):
            return number, delimiter
    found = f"its first line is {lines[0].strip()[:80]!r}" if lines else "it is empty"
    raise UserError(f"{path} has no column named {column!r}: {found}")


def plain_name(name: str) -> str:
    return name.strip().strip('"').casefold()


def as_text(value: Any) -> str:
    """A typed cell as it would stand in a CSV file. Floats are how pandas keeps ids with gaps."""
    if isinstance(value, list | tuple | np.ndarray):
        return " ".join(f'"{name}"' for name in map(as_text, value) if name)
    if isinstance(value, float) and (value.is_integer() or value != value):
        return str(int(value)) if value == value else ""
    return "" if value is None else str(value).strip()

"""Reads a user's CSV file as text, a chunk at a time, with every cell as it was typed."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from preprocess.errors import UserError

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20
MAX_CELL_LENGTH = 2**24


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: dict[str, int]  # each column that was asked for -> its position
    title_lines: int  # lines above the header, which are no rows
    rows: Iterator[tuple[int, list[str]]]  # line number, cells

    def chunks(self, size: int) -> Iterator[list[tuple[int, list[str]]]]:
        while chunk := list(islice(self.rows, size)):
            yield chunk

    def named_cells(self, chunk: list[tuple[int, list[str]]]) -> dict[str, list[str]]:
        return {name: [cells[i] for _, cells in chunk] for name, i in self.columns.items()}


@contextmanager
def open_table(path: Path, required: Sequence[str]) -> Iterator[Table]:
    """The header is the first line that names the first required column, in any case."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    if path.is_dir() or not path.exists():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}")
    try:
        with (
            path.open("rb") as file,
            pa.input_stream(file, compression=_COMPRESSIONS.get(path.suffix.lower())) as stream,
            io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as lines,
        ):
            yield _read(path, lines, required)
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


def _read(path: Path, lines: Iterator[str], required: Sequence[str]) -> Table:
    first_lines = list(islice(lines, MAX_TITLE_LINES + 1))
    title_lines, delimiter = _find_header(path, first_lines, required[0])
    reader = csv.reader(chain(first_lines[title_lines:], lines), delimiter=delimiter, strict=True)

    def records() -> Iterator[tuple[int, list[str]]]:
        line = title_lines + 1
        try:
            for cells in reader:
                yield line, cells
                line = title_lines + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: {error}; check its quotes") from error

    remaining = records()
    _, header = next(remaining)
    names = [_plain(name) for name in header]
    for name in required:
        if (count := names.count(_plain(name))) != 1:
            raise UserError(f"{path} has {count or 'no'} columns named {name!r}; it needs one")

    def rows() -> Iterator[tuple[int, list[str]]]:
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
        header, {name: names.index(_plain(name)) for name in required}, title_lines, rows()
    )


def _find_header(path: Path, lines: list[str], column: str) -> tuple[int, str]:
    for number, line in enumerate(lines):
        # The delimiter that a header uses most, so that `a,smiles` is never one odd name.
        delimiter = max(DELIMITERS, key=lambda d: len(next(csv.reader([line], delimiter=d), [])))
        if _plain(column) in map(_plain, next(csv.reader([line], delimiter=delimiter), [])):
            return number, delimiter
    found = f"its first line is {lines[0].strip()[:80]!r}" if lines else "it is empty"
    raise UserError(f"{path} has no column named {column!r}: {found}")


def _plain(name: str) -> str:
    return name.strip().strip('"').casefold()

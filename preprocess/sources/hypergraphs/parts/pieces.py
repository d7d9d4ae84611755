"""Cuts a file into spans, of which a task reads some, and a span into pieces that fit in memory.

A piece is a `File`, so the readers of whole files read it. One of text is given the header.
"""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import pyarrow as pa
from pyarrow import parquet

from preprocess.common.errors import UserError
from preprocess.sources.hypergraphs.formats.files import HEADER_LINES, File
from preprocess.sources.hypergraphs.parts.folders import Part
from preprocess.sources.hypergraphs.stages import Sizes
from preprocess.tables.text import COMPRESSIONS, MAX_LINE_LENGTH, format_of, unpacked

_LONGEST_QUOTED_CELL = 2**20  # bytes; a quote that stays open for longer is taken for text
_BYTES_OF_A_VALUE = 4  # Turns a size of text into a number of Parquet's values.


class Span(NamedTuple):
    part: Part
    start: int = 0  # a byte of text, or a row group of Parquet
    stop: int | None = None
    rows_before: int = 0  # or lines


@dataclass(frozen=True)
class Piece:
    file: File
    source: str  # the file that it is from
    rows: int | None  # or lines, without a header that was added; None for a whole file
    added_lines: int = 0
    rows_before: int = 0

    @property
    def note(self) -> str:
        """Says what the rows in a message about this piece stand for."""
        shift = self.rows_before - self.added_lines
        return f"in {self.source}" + (f"; add {shift:,} to a row or line" if shift else "")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            message = str(error).replace(str(self.file.path), self.file.name)
            raise UserError(f"{message} ({self.note})") from None


def can_cut(file: File) -> bool:
    """By its name and the settings. Its content may yet show a format that is read whole."""
    settings = file.settings
    if file.is_parquet:
        return settings.header is not False and settings.format in (None, "table")
    is_text = file.is_text and format_of(file.path) not in (".json", ".hif")
    ends_lines_in_a_byte = "\n\n".encode(settings.encoding or "utf-8").endswith(b"\n\n")
    return (
        is_text
        and ends_lines_in_a_byte
        and file.guesses.get("format", "text") == "text"
        and (settings.format in (None, "lines", "table"))
    )


def spans_of(part: Part, like: File, sizes: Sizes) -> list[tuple[int, int | None, int]]:
    """Each span's start, stop and rows before it. A packed text can only be read from its start."""
    if not can_cut(like) or Path(part.location.name).suffix.lower() in COMPRESSIONS:
        return [(0, None, 0)]
    spans: list[tuple[int, int | None, int]] = []
    start, stop, rows_before, rows, size = 0, 0, 0, 0, 0
    for length, count, stored in _units(part, like, sizes):
        stop, rows, size = stop + length, rows + count, size + stored
        if size >= sizes.task_bytes:
            spans.append((start, stop, rows_before))
            start, rows_before, size = stop, rows, 0
    return spans + [(start, None, rows_before)] * (size > 0 or not spans)


def pieces_of(span: Span, like: File, size: int) -> Generator[Piece]:
    """Pieces of about `size` bytes, with the name, settings and guesses of `like`."""
    file = replace(like, partition=span.part.partition, is_piece=True)
    if not can_cut(like):
        with span.part.location.local_copy() as path:
            yield Piece(replace(file, path=path), str(span.part.location), None)
    else:
        yield from (_parquet_pieces if like.is_parquet else _text_pieces)(span, file, size)


def _units(part: Part, like: File, sizes: Sizes) -> Iterator[tuple[int, int, int]]:
    """What cannot be cut: its length in a span's unit, its rows, and its bytes."""
    if like.is_parquet:
        with _opened_parquet(part) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                yield 1, group.num_rows, sum(c.total_compressed_size for c in _columns(group))
        return
    with part.location.open() as stream:
        for text in _whole_records(stream, sizes.piece_bytes):
            yield len(text), text.count(b"\n"), len(text)


def _parquet_pieces(span: Span, like: File, size: int) -> Iterator[Piece]:
    rows_before = span.rows_before
    with _opened_parquet(span.part) as file:
        groups = range(file.num_row_groups)[span.start : span.stop]
        about = [*map(file.metadata.row_group, groups)]
        values = sum(column.num_values for group in about for column in _columns(group))
        rows = sum(group.num_rows for group in about) * size // max(1, _BYTES_OF_A_VALUE * values)
        for batch in file.iter_batches(max(1, rows), groups) if values else []:
            piece = replace(like, rows=pa.Table.from_batches([batch]))
            yield Piece(piece, str(span.part.location), len(batch), 0, rows_before)
            rows_before += len(batch)


def _text_pieces(span: Span, like: File, size: int) -> Iterator[Piece]:
    place, rows_before, position = span.part.location, span.rows_before, span.start
    name = Path(like.name)
    name = Path(name.stem).with_suffix(format_of(name)) if name.suffix in COMPRESSIONS else name
    with TemporaryDirectory(prefix="hot-") as folder:
        file = replace(like, path=Path(folder, name))
        for text in _texts(span, size):
            count = like.guesses.get(HEADER_LINES, 0) if position else 0
            file.path.write_bytes(_first_lines(span.part, count) + text)
            lines = text.count(b"\n") + (not text.endswith(b"\n"))
            if b"\r" in text:  # Alone, it ends a line too.
                lines = len(text.splitlines())
            yield Piece(replace(file), str(place), lines, count, rows_before)
            rows_before, position = rows_before + lines, position + len(text)


def _texts(span: Span, size: int) -> Iterator[bytes]:
    """A span ends where a piece does, since `spans_of` cut the same pieces."""
    position = span.start
    with _opened_text(span.part) as stream:
        if position:
            stream.seek(position)
        for text in _whole_records(stream, size):
            yield text
            if (position := position + len(text)) == span.stop:
                return


def _whole_records(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """About `size` bytes at a time, up to the end of a line that is outside quotes."""
    stream = io.BufferedReader(stream, 2**20)  # type: ignore[type-var]
    while text := stream.read(size):
        lines = [text, stream.readline(MAX_LINE_LENGTH * 4)]
        if len(lines[1]) == MAX_LINE_LENGTH * 4:
            raise UserError(
                f"a text has no line feed within {len(lines[1]):,} bytes; if its lines end in a "
                "carriage return alone, save it with line feeds"
            )
        quotes, length = text.count(b'"') + lines[1].count(b'"'), 0
        while quotes % 2 and lines[-1] and length < _LONGEST_QUOTED_CELL:
            lines.append(stream.readline(MAX_LINE_LENGTH * 4))
            quotes, length = quotes + lines[-1].count(b'"'), length + len(lines[-1])
        yield b"".join(lines)


def _first_lines(part: Part, count: int) -> bytes:
    if not count:
        return b""
    with _opened_text(part) as stream:
        buffered = io.BufferedReader(stream, 2**16)
        return b"".join(buffered.readline(MAX_LINE_LENGTH * 4) for _ in range(count))


def _opened_text(part: Part) -> Any:
    return unpacked(Path(part.location.path), part.location.with_retries(part.location.open))


@contextmanager
def _opened_parquet(part: Part) -> Iterator[parquet.ParquetFile]:
    with part.location.with_retries(part.location.open) as stream:
        try:
            yield parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{part.location} cannot be read as Parquet: {error}") from error


def _columns(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))

"""Cuts a table's files into pieces: ranges of rows in Parquet files, which any worker can read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pipeline.inference.file_prediction import CHUNK_ROWS
from pipeline.inference.parts.listing import InputFile
from pipeline.inference.parts.worker import Worker
from pipeline.inference.predictor import require_free_columns
from pipeline.inference.writers import distinct_names
from pipeline.tasks import Columns
from preprocess.common.errors import UserError
from preprocess.common.release import unshared_storage_error
from preprocess.common.retry import is_storage_outage
from preprocess.common.storage import Location
from preprocess.tables.csv_table import Record, Required, Table, read_rows
from preprocess.tables.open import PARQUET, column_texts, open_table

FILE, ROW = "input_file", "input_row"  # where a row came from
ORIGIN = [pa.field(FILE, pa.string()), pa.field(ROW, pa.int64())]
PIECE_BYTES = 2**26
MAX_COMPLETED_ROWS = 2**21  # of one part


@dataclass(frozen=True)
class Piece:
    file: InputFile
    layout: Table  # without its records: the header, the columns in use, and the marks
    stored: Location  # the file itself or, for one of another format, a copy of these rows
    start: int
    stop: int
    size: int  # about its bytes, unpacked

    def chunks(self) -> Iterator[pa.Table]:
        """The file's columns, then those of its folders, and then `FILE` and `ROW`."""
        header = distinct_names(self.layout.header)
        constants = {k: v for k, v in self.file.partition.items() if k not in header}
        for first, batch in self._batches():
            is_copy = self.stored != self.file.location
            rows = batch[ROW] if is_copy else np.arange(first, first + len(batch)) + 1
            columns = dict(zip(header, batch.columns, strict=False))
            for name, cell in (constants | {FILE: self.file.name}).items():
                columns[name] = pa.repeat(pa.scalar(cell, pa.string()), len(batch))
            yield pa.table(columns | {ROW: rows})

    def cells(self, chunk: pa.Table, numbers: Sequence[str]) -> Columns:
        """The columns in use as text, with those of `numbers` read by the file's decimal mark."""
        cells = {name: column_texts(chunk[index]) for name, index in self.layout.columns.items()}
        return cells | {n: self.layout.as_numbers(cells[n]) for n in numbers if n in cells}

    def _batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with the index of its first row. Spark's row groups are larger than a piece."""
        with _open_parquet(self.stored) as file:
            sizes = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            starts = [*accumulate(sizes, initial=0)]
            wanted = [i for i in range(len(sizes)) if starts[i + 1] > self.start]
            first = starts[wanted[0]] if wanted else 0
            wanted = [i for i in wanted if starts[i] < self.stop]
            for batch in file.iter_batches(CHUNK_ROWS, wanted, use_threads=False) if wanted else []:
                skipped = max(0, self.start - first)
                if len(kept := batch[skipped : self.stop - first]):
                    yield first + skipped, kept
                if (first := first + len(batch)) >= self.stop:
                    return


class Scan(NamedTuple):
    schema: pa.Schema  # of the pieces' chunks, without `FILE` and `ROW`
    pieces: list[Piece]


def scan(file: InputFile, number: int, has_named_columns: bool, worker: Worker) -> Scan:
    """Parquet is cut by its footer alone. Other formats can only be read from their start, so they
    are copied to Parquet first. `number` is the file's among all."""
    if not file.location.is_file():
        raise unshared_storage_error(file.location, "INPUT")
    required: Required = worker.predictor.columns_in if has_named_columns else []
    if file.format in PARQUET:
        schema, pieces = _cut_parquet(file, required, worker)
    else:
        schema, pieces = _copy_text(file, required, worker.output.work / f"text-{number}", worker)
    require_free_columns([FILE, ROW], [*schema.names, *file.partition], file.location)
    folders = [pa.field(name, pa.string()) for name in file.partition if name not in schema.names]
    return Scan(pa.schema([*schema, *folders]), pieces)


def common_schema(scans: Sequence[Scan], where: Location) -> pa.Schema:
    """Columns are joined by name."""
    try:
        return pa.unify_schemas([each.schema for each in scans], promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"the files of {where} have columns that do not match: {error}") from None


def conformed(chunk: pa.Table, schema: pa.Schema) -> pa.Table:
    """A column that the chunk lacks is null."""
    names, length = {*chunk.column_names}, len(chunk)
    columns = [chunk[f.name] if f.name in names else pa.nulls(length, f.type) for f in schema]
    try:
        return pa.table(columns, names=schema.names).cast(schema)
    except pa.ArrowException as error:
        raise UserError(f"{chunk[FILE][0]} does not fit the other files' types: {error}") from None


def _piece_rows(worker: Worker) -> int:
    return min(worker.job.predict.part_rows, MAX_COMPLETED_ROWS // (worker.job.complete or 1))


def _cut_parquet(file: InputFile, required: Required, worker: Worker) -> Scan:
    with _open_parquet(file.location) as opened:
        footer, schema = opened.metadata, opened.schema_arrow
    layout = read_rows(str(file.location), iter([(0, schema.names)]), required)
    layout, rows = replace(layout, records=iter(())), footer.num_rows
    size = sum(footer.row_group(i).total_byte_size for i in range(footer.num_row_groups))
    step = max(1, min(_piece_rows(worker), PIECE_BYTES * rows // max(1, size)))
    ranges = ((start, min(start + step, rows)) for start in range(0, rows, step))
    pieces = [Piece(file, layout, file.location, a, b, size * (b - a) // rows) for a, b in ranges]
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in schema.types]
    return Scan(pa.schema(zip(distinct_names(schema.names), kinds, strict=True)), pieces)


def _copy_text(file: InputFile, required: Required, folder: Location, worker: Worker) -> Scan:
    pieces: list[Piece] = []
    with (
        file.location.local_copy() as path,
        open_table(path, required, ragged=True, streams=True) as table,
    ):
        layout = replace(table, path=str(file.location), records=iter(()))
        schema = pa.schema((name, pa.string()) for name in distinct_names(table.header))
        for records, size in _cut_records(table.rows, _piece_rows(worker)):
            lines, cells = zip(*records, strict=True)
            columns = [*map(pa.array, zip(*cells, strict=True)), pa.array(lines)]
            sink, copy = pa.BufferOutputStream(), folder / f"{len(pieces)}.parquet"
            parquet.write_table(pa.table(columns, names=[*schema.names, ROW]), sink)
            copy.write(sink.getvalue())
            pieces.append(Piece(file, layout, copy, 0, len(records), size))
        for remark in table.remarks:
            worker.warn(remark)
    return Scan(schema, pieces)


def _cut_records(records: Iterator[Record], rows: int) -> Iterator[tuple[list[Record], int]]:
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += sum(map(len, record[1])) + 16 * len(record[1])  # Short cells are not free.
        if len(held) == rows or size >= PIECE_BYTES:
            yield held, size
            held, size = [], 0
    if held:
        yield held, size


@contextmanager
def _open_parquet(location: Location) -> Iterator[parquet.ParquetFile]:
    # Spark writes times as INT96, and cannot read them back as nanoseconds.
    options = {"buffer_size": 2**20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with location.open() as content:
        try:
            yield parquet.ParquetFile(content, **options)
        except (pa.ArrowException, OSError) as error:
            if is_storage_outage(error):
                raise
            raise UserError(f"{location} is not valid Parquet: {error}") from error

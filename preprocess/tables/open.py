"""Opens a table by its suffix, or a folder of tables as one. Parquet is read here."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from preprocess.common.errors import UserError
from preprocess.settings import TextSettings
from preprocess.tables.csv_table import (
    Record,
    Required,
    Table,
    as_text,
    plain_name,
    read_csv,
    read_rows,
)
from preprocess.tables.text import DEFAULTS, format_of, in_effect, require_size, text_lines

FILE_COLUMN = "file"  # The first column of a folder's table.
PARQUET, _WORKBOOKS = {".parquet", ".pq"}, {".xlsx", ".xlsm"}
_SDF, _SMI = {".sdf", ".sd"}, {".smi", ".smiles"}
_UNREAD_WORKBOOKS = {".xls", ".ods", ".numbers"}
SUFFIXES = {".csv", ".tsv", ".txt"}.union(PARQUET, _WORKBOOKS, _SDF, _SMI, _UNREAD_WORKBOOKS)
_NOT_DATA = re.compile(r"(?i)\.|~\$|(readme|licen[cs]e|thumbs|desktop|_success)(\.\w+)?$")


@contextmanager
def open_table(
    path: Path,
    required: Required,
    settings: TextSettings = DEFAULTS,
    ragged: bool = False,
    streams: bool = False,
) -> Iterator[Table]:
    """Opens a table of any format, with each cell as text and each row as wide as the header.

    The header is the line that names the first `required` column, or the first line if none is
    required. For lines of any width, use `text_lines`, `find_separator` and `read_records`.
    `ragged` is described in `Table`, and `streams` in `text_lines`.
    """
    suffix, has_header = format_of(path), in_effect(settings).header
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir():
        yield _join(path, lambda file: open_table(file, required, settings, ragged, streams))
    elif suffix in _UNREAD_WORKBOOKS:
        raise UserError(f"{path}: {suffix} files are not read; save it as .xlsx or CSV")
    elif suffix in _WORKBOOKS:
        from preprocess.tables.excel import open_workbook

        with open_workbook(path, required, has_header is not False) as table:
            yield table
    elif suffix in PARQUET:
        yield read_rows(path, _parquet_records(path, streams), required)
    elif suffix in _SDF | _SMI:
        from preprocess.tables.sdf import sdf_records, smi_records

        records = sdf_records if suffix in _SDF else smi_records
        yield read_rows(path, records(path, settings, streams), required)
    else:
        with text_lines(path, settings, streams) as lines:
            yield replace(read_csv(path, lines, required, settings), ragged=ragged)


def is_data_name(name: str) -> bool:
    return not _NOT_DATA.match(name)


def tables_in(path: Path) -> list[Path]:
    """The file itself, or a folder's in the order of their names."""
    if not path.is_dir():
        return [path]
    entries = [entry for entry in sorted(path.iterdir()) if not _NOT_DATA.match(entry.name)]
    files = [entry for entry in entries if entry.is_file() and format_of(entry) in SUFFIXES]
    files = [file for file in files if format_of(file) != ".txt"] or files  # Often mere notes.
    if not files:
        raise UserError(f"{path} holds no table: no CSV, TSV, Parquet, xlsx, SDF or .smi file")
    return files


def unread_files_remark(path: Path) -> list[str]:
    """A remark on what else a folder holds."""
    if not path.is_dir():
        return []
    others = sorted({*path.iterdir()} - {*tables_in(path)})
    names = [entry.name for entry in others if not _NOT_DATA.match(entry.name)]
    return [f"Not read as tables: {', '.join(names[:10])}."] if names else []


def column_texts(column: pa.Array) -> list[str]:
    try:
        return [cell or "" for cell in column.cast(pa.string()).to_pylist()]
    except pa.ArrowException:  # Lists and bytes.
        return [*map(as_text, column.to_pylist())]


def _parquet_records(path: Path, streams: bool) -> Iterator[Record]:
    batches, number = parquet_batches(path, streams), count(1)
    yield 0, next(batches).schema.names
    for batch in batches:
        for row in zip(*map(column_texts, batch.columns), strict=True):
            yield next(number), list(row)


def parquet_batches(path: Path, streams: bool = False) -> Iterator[pa.RecordBatch]:
    """The first is empty, so that a file without rows has a schema too."""
    try:
        with parquet.ParquetFile(path) as file:
            require_size(path, 0 if streams else file.metadata.num_rows * file.metadata.num_columns)
            yield pa.RecordBatch.from_pylist([], file.schema_arrow)
            size = 0
            for batch in file.iter_batches(1024):  # The file's own sizes count a repeat only once.
                require_size(path, size := batch.nbytes + (0 if streams else size))
                yield batch
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not valid Parquet: {error}") from error


def _join(folder: Path, open_file: Callable[[Path], AbstractContextManager[Table]]) -> Table:
    """Columns are joined by name, and the required ones by their role."""
    header, joined = [FILE_COLUMN], {}
    indices: dict[Path, list[int]] = {}  # of each file's columns in the header
    columns, decimals = dict[str, int](), set[str | None]()
    for file in tables_in(folder):
        with open_file(file) as table:
            required_at, seen = [*table.columns.values()], Counter[str]()
            indices[file] = []
            decimals.add(table.decimal)
            for index, name in enumerate(table.header):
                seen[plain := plain_name(name)] += 1
                key = required_at.index(index) if index in required_at else (plain, seen[plain])
                if key not in joined:
                    joined[key] = len(header)
                    header.append(name)
                indices[file].append(joined[key])
            columns = columns or {name: indices[file][i] for name, i in table.columns.items()}

    def rows() -> Iterator[Record]:
        for file, file_indices in indices.items():
            with open_file(file) as table:
                for line, cells in table.rows:
                    found = {0: file.name} | dict(zip(file_indices, cells, strict=True))
                    yield line, [found.get(index, "") for index in range(len(header))]
                whole.remarks.extend(table.remarks)

    decimal = None if None in decimals else decimals.pop()  # Parquet always has decimal points.
    whole = Table(folder, header, columns, rows(), decimal=decimal)
    return whole

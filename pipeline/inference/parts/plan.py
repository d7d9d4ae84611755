"""What the kinds of input have in common: each is planned as a list of parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.inference.parts.listing import InputFile
from pipeline.inference.parts.pieces import Scan, scan
from pipeline.inference.parts.worker import Step, Worker
from pipeline.inference.writers import ARROW_TYPES
from preprocess.common.errors import UserError
from preprocess.common.storage import Location

# It yields one part's rows, in tables of the plan's schema.
Part = Callable[[Worker], Iterator[pa.Table]]


class Plan(NamedTuple):
    """It depends on the job's identity alone, so a resumed job numbers its parts as before."""

    schema: pa.Schema
    parts: list[Part]
    read: Sequence[InputFile]


@dataclass(frozen=True)
class Planner:
    """The driver's means: names, sizes and types, and workers for anything that reads a file."""

    input: Location
    files: list[InputFile]
    work: Location
    part_rows: int
    output_columns: dict[str, type]
    run: Callable[[str, Sequence[Step[Any]]], list[Any]]  # takes a label for the progress bar

    def answer_schema(self, *, with_error: bool = False) -> pa.Schema:
        columns = self.output_columns | ({"error": str} if with_error else {})
        return pa.schema((name, ARROW_TYPES[kind]) for name, kind in columns.items())

    def scan(self, files: Sequence[InputFile], *, has_named_columns: bool = True) -> list[Scan]:
        if not files:
            raise UserError(f"{self.input} holds no table: no CSV, TSV, Parquet, SDF or .smi file")
        number_of = {file.name: number for number, file in enumerate(self.files)}
        steps = [partial(scan, file, number_of[file.name], has_named_columns) for file in files]
        return self.run("Reading", steps)

    def bucket_count(self, scans: Sequence[Scan]) -> int:
        rows = sum(piece.stop - piece.start for each in scans for piece in each.pieces)
        return max(1, -(-rows // self.part_rows))

"""A table whose rows are predicted apart: molecules, candidates, queries, or a user's own."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from pipeline.inference.parts.listing import InputFile
from pipeline.inference.parts.output import with_schema
from pipeline.inference.parts.pieces import ORIGIN, Piece, common_schema, conformed
from pipeline.inference.parts.plan import Part, Plan, Planner
from pipeline.inference.parts.worker import Worker
from pipeline.inference.predictor import require_free_columns


def plan_rows(planner: Planner, files: list[InputFile], keeps_input: bool) -> Plan:
    """Without `keeps_input`, a row may have several answers, which name it by its id."""
    scans, answers, kept = planner.scan(files), planner.answer_schema(), pa.schema([])
    if keeps_input:
        kept = pa.schema([*common_schema(scans, planner.input), *ORIGIN])
        require_free_columns(answers.names, kept.names, planner.input)
    pieces = (piece for each in scans for piece in each.pieces)
    parts: list[Part] = [partial(_answer, piece, kept, answers) for piece in pieces]
    return Plan(pa.schema([*kept, *answers]), parts, files)


def _answer(piece: Piece, kept: pa.Schema, added: pa.Schema, worker: Worker) -> Iterator[pa.Table]:
    predictor = worker.predictor
    for chunk in piece.chunks():
        cells = piece.cells(chunk, predictor.number_columns)
        answers = with_schema(predictor.predict_columns(cells), added)
        inputs = conformed(chunk, kept).columns if kept else []
        yield pa.table([*inputs, *answers.columns], schema=pa.schema([*kept, *added]))

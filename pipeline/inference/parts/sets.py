"""Sets: a table with a row for each node, or ROOT files of jets."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from pipeline.inference.parts import buckets
from pipeline.inference.parts.listing import InputFile
from pipeline.inference.parts.output import with_schema
from pipeline.inference.parts.pieces import FILE, ROW, Piece
from pipeline.inference.parts.plan import Part, Plan, Planner
from pipeline.inference.parts.worker import Worker
from preprocess.common.storage import Location


def plan_sets(planner: Planner, files: list[InputFile], key: str) -> Plan:
    """`key` is the column that names a row's set."""
    scans, schema = planner.scan(files), planner.answer_schema(with_error=True)
    count = planner.bucket_count(scans)
    groups = [*buckets.cut_into_spills([piece for each in scans for piece in each.pieces])]
    spills = [planner.work / f"spill-{index}" for index in range(len(groups))]
    pairs = zip(groups, spills, strict=True)
    planner.run("Grouping", [partial(_spill, group, file, key, count) for group, file in pairs])
    parts: list[Part] = [partial(_answer, spills, index, key, schema) for index in range(count)]
    return Plan(schema, parts, files)


def plan_root_files(planner: Planner, files: list[InputFile]) -> Plan:
    """Each file numbers its jets from 0, so its name is part of their id."""
    schema = pa.schema([(FILE, pa.string()), *planner.answer_schema(with_error=True)])
    return Plan(schema, [partial(_answer_root_file, file, schema) for file in files], files)


def _spill(pieces: Sequence[Piece], file: Location, key: str, count: int, worker: Worker) -> None:
    if file.is_file():
        return
    tables = []
    for piece in pieces:
        numbers = [name for name in piece.layout.columns if name != key and piece.layout.decimal]
        for chunk in piece.chunks():
            cells = piece.cells(chunk, numbers)
            cells[key] = [name.strip() for name in cells[key]]
            tables.append(pa.table(cells | {FILE: chunk[FILE], ROW: chunk[ROW]}))
    rows = pa.concat_tables(tables)
    buckets.write_spill(file, rows, buckets.buckets_of(rows[key].to_pylist(), count), count)


def _answer(
    spills: Sequence[Location], bucket: int, key: str, schema: pa.Schema, worker: Worker
) -> Iterator[pa.Table]:
    if (rows := buckets.read_bucket(spills, bucket)) is None:
        return
    cells = rows.drop_columns([FILE, ROW]).to_pydict()
    answers = worker.predictor.predict_columns(cells)
    if "error" in answers:  # They count the bucket's rows.
        answers["error"] = [
            error and re.sub(r"^row (\d+)", lambda at: buckets.origin_of(rows, int(at[1])), error)
            for error in answers["error"]
        ]
    yield with_schema(answers, schema)
    # A set that has no edge is answered too, by a row with its name alone.
    answered = {*answers[key]}
    yield with_schema({key: [n for n in dict.fromkeys(cells[key]) if n not in answered]}, schema)


def _answer_root_file(file: InputFile, schema: pa.Schema, worker: Worker) -> Iterator[pa.Table]:
    assert worker.predictor.answer_root_file
    with file.location.local_copy() as path:
        for answers in worker.predictor.answer_root_file(path):
            names = [file.name] * len(next(iter(answers.values())))
            yield with_schema(answers | {FILE: names}, schema)

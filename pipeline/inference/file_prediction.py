"""`hot predict`: reads a user's file, and writes its predictions to another."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pipeline.console import Console
from pipeline.inference.predictor import (
    Predictor,
    built,
    require_free_columns,
    require_one_embedder,
    within,
)
from pipeline.inference.writers import Header, Rows, write_rows
from pipeline.runs.stored_ensemble import Stored, members_of
from pipeline.tasks import Columns
from pipeline.tasks.causes import Causes
from preprocess.common.errors import UserError
from preprocess.tables.csv_table import Record, Table
from preprocess.tables.open import open_table, unread_files_remark

CHUNK_ROWS = 1024
Scorer = Callable[[Predictor, Iterator[Columns]], Iterator[Columns]]


def predict(
    predictor: Predictor,
    path: Path,
    output: Path | IO[bytes],
    console: Console,
    score: Scorer = lambda predictor, chunks: map(predictor.predict_columns, chunks),
) -> dict[str, Any]:
    """If no row can be predicted, it writes them all with their errors, and then raises."""
    counts, causes = Counter[str](), Causes()
    header: Header = [*predictor.output_columns.items()]
    with ExitStack() as stack:
        if predictor.predict_file:
            pieces = _new_rows(predictor.predict_file(path, console.say), counts, causes)
        else:
            table = stack.enter_context(
                open_table(path, predictor.columns_in, ragged=True, streams=True)
            )
            require_free_columns(predictor.output_columns, table.header, path)
            _report_layout(path, table, console)
            header = [*((name, str) for name in table.header), *header]
            stack.callback(_say_all, table.remarks, console)
            pieces = _input_rows(table, predictor, score, counts, causes)
        with console.bar("Predicting", None, "row", delay=2) as bar:
            write_rows(header, _counted(pieces, bar.update), output, console.say)
    if (failed := len(causes)) and failed == counts["rows"]:
        raise UserError(f"no row of {path} could be predicted. {causes.commonest()}")
    has_errors = "error" in predictor.output_columns
    summary = summary_of(counts["rows"], failed, counts["warned"], has_errors, console)
    return {"output": str(output)} | summary


def summary_of(
    rows: int, failed: int, warned: int, has_errors: bool, console: Console
) -> dict[str, Any]:
    """Tells the user of the rows that need a look, and gives the report's counts."""
    if failed:
        hint = "; see the column `error`" * has_errors
        console.say(f"{failed:,} of {rows:,} rows have no prediction{hint}.")
    if warned:
        console.say(f"{warned:,} row(s) have a `warning`.")
    return {"rows": {"predicted": rows - failed}, "rejected": failed}


def export_embeddings(
    model: Stored, output: Path | None, console: Console, graph: Any = None
) -> dict[str, Any]:
    require_one_embedder(members := members_of([model]))
    ((task, its_model),) = within(built(members), graph, console.say)
    first, counts = next(pieces := task.embeddings(its_model)), Counter[str]()
    header = [(name, float if name.startswith("embedding_") else str) for name in first]
    rows = _new_rows(chain([first], pieces), counts, Causes())
    write_rows(header, rows, output or sys.stdout.buffer, console.say)
    return {"output": str(output), "rows": {"nodes": counts["rows"]}}


def _new_rows(answers: Iterator[Columns], counts: Counter[str], causes: Causes) -> Iterator[Rows]:
    """For a task whose output rows are not the input's, such as edges."""
    for columns in answers:
        rows = list(zip(*columns.values(), strict=True))
        counts.update(rows=len(rows))
        causes.add(_errors(columns, (None in row for row in rows)))
        yield rows


def _input_rows(
    table: Table, predictor: Predictor, score: Scorer, counts: Counter[str], causes: Causes
) -> Iterator[Rows]:
    """The table's rows, with the output columns added."""
    numbers = predictor.number_columns
    waiting: deque[list[Record]] = deque()  # The scorer may read ahead.

    def inputs() -> Iterator[Columns]:
        for chunk in table.chunks(CHUNK_ROWS):
            waiting.append(chunk)
            cells = table.named_cells(chunk)
            yield cells | {name: table.as_numbers(cells[name]) for name in numbers if name in cells}

    for added in score(predictor, inputs()):
        chunk = waiting.popleft()
        counts.update(rows=len(chunk), warned=sum(map(bool, added.get("warning", []))))
        causes.add(_errors(added, ({*row} == {None} for row in zip(*added.values(), strict=True))))
        yield [[*cells, *new] for (_, cells), *new in zip(chunk, *added.values(), strict=True)]


def _errors(columns: Columns, is_blank: Iterator[bool]) -> Iterator[str]:
    """Of the rows that failed. Without a column `error`, those are the blank ones."""
    if "error" in columns:
        return filter(None, columns["error"])
    return ("the model gave no answer" for blank in is_blank if blank)


def _counted(pieces: Iterator[Rows], on_rows: Callable[[int], Any]) -> Iterator[Rows]:
    for rows in pieces:
        yield rows
        on_rows(len(rows))


def _say_all(remarks: list[str], console: Console) -> None:
    for remark in remarks:
        console.say(remark)


def _report_layout(path: Path, table: Table, console: Console) -> None:
    _say_all(unread_files_remark(path), console)
    if [*table.columns] not in (["smiles"], ["members"]):
        console.say(f"{path}: reading the column(s) {', '.join(table.columns)}")
    if table.title_lines:
        console.say(f"{path}: the header is on line {table.title_lines + 1}; rows start below it")

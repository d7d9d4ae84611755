"""Predictions from a stored model, for a DataFrame or a file."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.model_files import StoredModel
from preprocess.errors import UserError
from preprocess.storage import Location
from preprocess.tables import as_text, open_table

if TYPE_CHECKING:
    import pandas as pd

CHUNK_ROWS = 1024


class Predictor:
    def __init__(self, stored: StoredModel) -> None:
        self.task = stored.task
        self.columns_in, self.predict_columns, self._own_rows = self.task.predictor(stored.build())

    @classmethod
    def open(cls, folder: str) -> "Predictor":
        return cls(StoredModel.read(Location.of(folder)))

    def predict_rows(self, rows: list[dict[str, str]]) -> list[dict[str, Any]]:
        """Without the cells that are None."""
        columns = self.columns_in([list(row) for row in rows])
        made = self.predict_columns({name: [row.get(name, "") for row in rows] for name in columns})
        found = [
            {name: cell for name, cell in zip(made, cells, strict=True) if cell is not None}
            for cells in zip(*made.values(), strict=True)
        ]
        return found if self._own_rows else [a | b for a, b in zip(rows, found, strict=True)]

    def predict_frame(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        if frame.columns.has_duplicates:
            raise UserError("the DataFrame has two columns of one name")
        cells = frame.rename(columns=str).astype(object)
        cells = cells.where(cells.notna(), None)
        wanted = self.columns_in([[*cells]])
        if missing := [name for name in wanted if name not in cells]:
            raise UserError(f"the DataFrame has no column named {missing[0]!r}")
        inputs = {name: list(map(as_text, cells[name])) for name in wanted}
        numbers = {name: kind for name, kind in self.task.output_columns.items() if kind is float}
        outputs = self.predict_columns(inputs)
        if not self._own_rows:
            return frame.assign(**outputs).astype(numbers)
        for name in outputs.keys() & inputs.keys():  # An id comes back in the type that it had.
            given = dict(zip(inputs[name], cells[name], strict=True))
            outputs[name] = [given[text] for text in outputs[name]]
        return type(frame)(outputs).astype(numbers)

    def predict_file(
        self, path: Path, warn: Callable[[str], None], on_rows: Callable[[int, int], Any]
    ) -> Iterator[bytes]:
        """The output as CSV, piece by piece. `on_rows` hears of rows done and rows failed."""
        if not self._own_rows:
            yield from self._with_added_columns(path, warn, on_rows)
            return
        header = as_csv([self.task.output_columns])  # It waits until the input has proved readable.
        for columns in self._own_rows(path, warn):
            rows = list(zip(*columns.values(), strict=True))
            yield header + as_csv(rows)
            header = b""
            on_rows(len(rows), sum(None in row for row in rows))
        yield header

    def _with_added_columns(
        self, path: Path, warn: Callable[[str], None], on_rows: Callable[[int, int], Any]
    ) -> Iterator[bytes]:
        with open_table(path, self.columns_in) as table:
            if taken := [name for name in self.task.output_columns if name in table.header]:
                raise UserError(f"{path} already has a column {taken[0]!r}; rename or remove it")
            if len(table.columns) > 1:
                warn(f"{path}: reading the columns {', '.join(table.columns)}")
            if table.title_lines:
                warn(f"{path}: the header is on line {table.title_lines + 1}; rows start below it")
            yield as_csv([[*table.header, *self.task.output_columns]])
            for chunk in table.chunks(CHUNK_ROWS):
                added = self.predict_columns(table.named_cells(chunk))
                rows = zip(chunk, *added.values(), strict=True)
                yield as_csv([*cells, *new] for (_, cells), *new in rows)
                on_rows(len(chunk), sum(error is not None for error in added["error"]))


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()

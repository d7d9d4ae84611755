"""Predictions from a stored model, for a DataFrame or a CSV file."""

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
        self.columns_in, self.predict_columns = self.task.predictor(stored.build())

    @classmethod
    def open(cls, folder: str) -> "Predictor":
        return cls(StoredModel.read(Location.of(folder)))

    def predict_frame(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        if frame.columns.has_duplicates:
            raise UserError("the DataFrame has two columns of one name")
        cells = frame.rename(columns=str).astype(object)
        cells = cells.where(cells.notna(), None)
        inputs = {name: list(map(as_text, cells[name])) for name in self.columns_in([[*cells]])}
        numbers = {name: kind for name, kind in self.task.output_columns.items() if kind is float}
        return frame.assign(**self.predict_columns(inputs)).astype(numbers)

    def predict_csv(
        self, path: Path, warn: Callable[[str], None], on_rows: Callable[[int, int], Any]
    ) -> Iterator[bytes]:
        """The output file, piece by piece. `on_rows` hears of rows done and rows failed."""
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

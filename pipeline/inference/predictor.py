"""Predicts with stored models, for columns of text or for a DataFrame."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.runs.model_data import with_data
from pipeline.runs.stored_ensemble import ONE_MEMBER, Stored, members_of, read_stored
from pipeline.runs.stored_model import StoredModel
from pipeline.tasks.ensemble import ensemble_prediction, output_columns
from preprocess.common.errors import UserError
from preprocess.common.storage import Location
from preprocess.tables.csv_table import as_text, column_indices

if TYPE_CHECKING:
    import pandas as pd


def require_one_embedder(models: Sequence[StoredModel]) -> None:
    if len(models) > 1:
        raise UserError(
            f"each model has vectors of its own, so --embeddings takes one model; {ONE_MEMBER}"
        )


class Predictor:
    """Several models form an ensemble. `smiles` names the input's column of molecules."""

    def __init__(
        self, *stored: Stored, embeddings: bool = False, smiles: str | None = None
    ) -> None:
        models = [*map(with_data, members_of(stored))]
        self._rebuild = partial(Predictor, *models, embeddings=embeddings, smiles=smiles)
        first, self._smiles = models[0], smiles
        if smiles and first.task_name != "molecules":
            raise UserError(f"--smiles is for molecules, not for {first.task.row_name}")
        if embeddings:
            require_one_embedder(models)
            prediction, self.output_columns = first.task.embedder(first.build())
        elif len(models) > 1:
            tasks = [model.task for model in models]
            prediction = ensemble_prediction(tasks, [model.build() for model in models])
            self.output_columns = output_columns(tasks)
        else:
            prediction = first.task.predictor(first.build())
            self.output_columns = first.task.output_columns
        self.number_columns = first.task.number_columns
        self._columns_in, self.predict_columns, self.predict_file, self.predict_frames = prediction

    def __reduce__(self) -> tuple[Any, tuple[()]]:
        return self._rebuild, ()

    @classmethod
    def open(cls, folder: str) -> "Predictor":
        """For `mlflow.pyfunc`, which runs a model's code in any case."""
        return cls(read_stored(Location.of(folder), trust=True))

    def columns_in(self, candidates: list[list[str]]) -> Sequence[str]:
        if self._smiles:
            return [self._smiles, *self._columns_in([])[1:]]
        return self._columns_in(candidates)

    def predict_rows(self, rows: list[dict[str, str]]) -> list[dict[str, Any]]:
        """Without the cells that are None."""
        if self.predict_frames:
            outputs = self.predict_frames(rows)
        else:
            columns = self.columns_in([list(row) for row in rows])
            outputs = self.predict_columns({n: [row.get(n, "") for row in rows] for n in columns})
        found = [
            {name: cell for name, cell in zip(outputs, cells, strict=True) if cell is not None}
            for cells in zip(*outputs.values(), strict=True)
        ]
        return found if self.predict_file else [a | b for a, b in zip(rows, found, strict=True)]

    def predict_frame(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        import pandas as pd

        numbers = {name: kind for name, kind in self.output_columns.items() if kind is float}
        if self.predict_frames:
            return pd.DataFrame(self.predict_frames(frame)).astype(numbers)
        header, given = [*map(str, frame.columns)], {}
        for name in self.columns_in([header]):
            if len(indices := column_indices(name, header)) != 1:
                raise UserError(f"the DataFrame has {len(indices) or 'no'} columns named {name!r}")
            cells = frame.iloc[:, indices[0]].astype(object)
            given[name] = cells.where(cells.notna(), None).tolist()
        inputs = {name: list(map(as_text, cells)) for name, cells in given.items()}
        outputs = self.predict_columns(inputs)
        if not self.predict_file:
            self.require_free_columns(header, "the DataFrame")
            added = pd.DataFrame(outputs, index=frame.index).astype(numbers)
            return pd.concat([frame, added], axis=1)
        for name in outputs.keys() & inputs.keys():  # An id comes back in the type that it had.
            typed = dict(zip(inputs[name], given[name], strict=True))
            outputs[name] = [typed[text] for text in outputs[name]]
        integers = [n for n, kind in self.output_columns.items() if kind is int and n not in inputs]
        nullable = dict.fromkeys(integers if "error" in outputs else [], "Int64")
        return type(frame)(outputs).astype(numbers | nullable)

    def require_free_columns(self, header: list[str], where: object) -> None:
        if taken := [name for name in self.output_columns if name in header]:
            raise UserError(f"{where} already has a column {taken[0]!r}; rename or remove it")

"""`hot predict` and `hot evaluate`. They read weights and JSON, and run no code from a model."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pipeline.console import Console
from pipeline.model_files import DESCRIPTION, StoredModel
from pipeline.predictor import Predictor, as_csv
from pipeline.settings import Places
from pipeline.tasks import Task
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.ranks import Ranks
from pipeline.training.scoring import gather_outputs, split_metrics
from preprocess.errors import UserError
from preprocess.reader import Split
from preprocess.shards import MANIFEST, NODES, Manifest
from preprocess.sources import Converted
from preprocess.storage import Location, write_then_rename
from preprocess.tables import compressed_as_named


def open_model(reference: str, places: Places) -> StoredModel:
    """A registry URI, a pulled folder, a checkpoint or a run's folder, which gives its best."""
    if reference.startswith("models:"):
        from pipeline import registry
        from pipeline.mlflow_access import explained

        with explained(places), registry.fetched(places, reference) as copy:
            return _read_folder(Location.of(copy), reference)
    return _read_folder(Location.of(reference), reference)


def predict(model: StoredModel, table: Path, output: Path | None, console: Console) -> Any:
    counts: Counter[str] = Counter()

    def on_rows(done: int, errors: int) -> None:
        counts.update(predicted=done - errors, failed=errors)
        bar.update(done)

    with console.bar("Predicting", None, "row", delay=2) as bar:
        _write(Predictor(model).predict_file(table, console.say, on_rows), output)
    if failed := counts["failed"]:
        hint = "; see the column `error`" * ("error" in model.task.output_columns)
        console.say(f"{failed:,} of {counts.total():,} rows have no prediction{hint}.")
    return {"output": str(output), "rows": {"predicted": counts["predicted"]}, "rejected": failed}


def export_embeddings(model: StoredModel, output: Path | None) -> dict[str, Any]:
    columns = model.task.embeddings(model.build())
    rows = list(zip(*columns.values(), strict=True))
    _write(iter([as_csv([columns, *rows])]), output)
    return {"output": str(output), "rows": {"nodes": len(rows)}}


def _write(pieces: Iterator[bytes], output: Path | None) -> None:
    if output is None:
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
    else:
        write_then_rename(output, compressed_as_named(output, pieces))


def evaluate(
    stored: StoredModel, data: str | None, split: str, places: Places, console: Console
) -> dict[str, Any]:
    """Without `data`, on the shards that the model was trained on."""
    task, model, rejected = stored.task, stored.build(), 0
    if data is None:
        data = str(Location.of(places.storage_uri) / "shards" / stored.origin["shards"])
        if not (Location.of(data) / MANIFEST).is_file():
            raise UserError(f"the model's shards are not at {data}; name the data to evaluate on")
    parts, rows = [], 0
    with console.bar("Evaluating", None, "row", delay=2) as bar:
        for converted in _labelled(task, model, data, split, places):
            for note in converted.rejected:
                console.say(f"Row {note.row} was rejected: {note.reason}")
            rejected += len(converted.rejected)
            rows += len(converted.table)
            for batch in task.evaluation_batches(converted.table):
                parts.append(gather_outputs(task, model, [batch], Ranks()))
                bar.update(len(batch))
    if not parts:
        raise UserError(f"{data} has no row that can be evaluated")
    outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if not (metrics := split_metrics(task, split, outputs)):
        raise UserError(f"the split {split!r} of {data} has no labels, so it cannot be evaluated")
    return {"rows": {split: rows}, "rejected": rejected, "metrics": metrics}


def _labelled(
    task: Task[Any], model: nn.Module, data: str, split: str, places: Places
) -> Iterator[Converted]:
    folder = Location.of(data)
    if not (folder.is_folder() and (folder / MANIFEST).is_file()):
        return task.labelled_rows(data, split, model)
    manifest = Manifest.read(folder)
    if split == NODES:
        raise UserError(f"{NODES} is a table beside the splits, and cannot be evaluated")
    tables = Split.open(folder, manifest, split, Location.of(places.local / "cache")).tables
    return (task.adapt_rows(table, manifest) for table in tables)


def _read_folder(folder: Location, name: str) -> StoredModel:
    if folder.is_folder():
        for place in (folder, folder / "artifacts" / "model", folder / "model"):
            if (place / DESCRIPTION).is_file():
                return StoredModel.read(place)
        checkpoints = Checkpoints(folder / "checkpoints")  # of a run that is not finished
        progress = checkpoints.newest(lambda warning: print(warning, file=sys.stderr))
        if progress.step:
            return StoredModel.read(checkpoints.at(progress.best_step or progress.step))
    raise UserError(
        f"{name} is not a model of this project; "
        "give models:/NAME/VERSION, models:/NAME@ALIAS, a pulled folder or a checkpoint"
    )

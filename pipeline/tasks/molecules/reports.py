"""Metrics, plots and submission files for molecule regression."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pipeline.tasks import Outputs
from preprocess.graphs import Array
from preprocess.offline_ogb import import_ogb

OFFICIAL_TEST_ROWS = {"test": 377_423, "test-dev": 147_037, "test-challenge": 147_432}


def metrics(targets: list[str], outputs: Outputs) -> dict[str, float]:
    """The MAE by OGB's evaluator, which is the same for both versions. Targets are averaged."""
    evaluator = import_ogb("lsc").PCQM4Mv2Evaluator()
    errors = [
        evaluator.eval({"y_true": labels, "y_pred": predictions})["mae"]
        for _, labels, predictions in _labelled(targets, outputs)
    ]
    return {"mae": float(np.mean(errors))} if errors else {}


def write_predictions(columns: list[str], outputs: Outputs, file: Path) -> None:
    table = {"row": outputs["row"], **dict(zip(columns, outputs["prediction"].T, strict=True))}
    csv.write_csv(pa.table(table), file)


def plot_parity(targets: list[str], split: str, outputs: Outputs, file: Path) -> None:
    from matplotlib.figure import Figure

    panels = list(_labelled(targets, outputs))
    figure = Figure(figsize=(4.5 * len(panels), 4.5), layout="constrained")
    for place, (target, labels, predictions) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, len(panels), place)
        axes.scatter(labels, predictions, s=6, alpha=0.4, linewidths=0)
        axes.axline((labels[0], labels[0]), slope=1, color="black", linewidth=0.8)
        axes.set_title(f"{target}: {split}, {len(labels):,} molecules", parse_math=False)
        axes.set(xlabel="label", ylabel="prediction")
        axes.set_aspect("equal", adjustable="datalim")
    figure.savefig(file, dpi=130)


def write_submission(split: str, outputs: Outputs, folder: Path) -> list[str]:
    predictions = outputs["prediction"][:, 0]
    if len(predictions) != (official := OFFICIAL_TEST_ROWS[split]):
        return [
            f"No OGB submission for {split}: it has {len(predictions):,} rows, and OGB takes the "
            f"official {official:,} only. The predictions are in {split}.csv."
        ]
    lsc, given = import_ogb("lsc"), {"y_pred": predictions}
    if split == "test":
        lsc.PCQM4MEvaluator().save_test_submission(given, str(folder))
    else:
        lsc.PCQM4Mv2Evaluator().save_test_submission(given, str(folder), mode=split)
    return []


def _labelled(targets: list[str], outputs: Outputs) -> Iterator[tuple[str, Array, Array]]:
    for name, labels, predictions in zip(
        targets, outputs["label"].T, outputs["prediction"].T, strict=True
    ):
        if (known := ~np.isnan(labels)).any():
            yield name, labels[known], predictions[known]

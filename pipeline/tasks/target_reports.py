"""Metrics and plots for each target, in the user's units, beside the trivial predictor.

The trivial predictor always answers with the mean of the training labels.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.tasks import Outputs
from pipeline.tasks.targets import Targets
from preprocess.graphs import Array

MAX_PANELS, PANELS_ACROSS = 24, 4


class _Scored(NamedTuple):
    """The rows that have a label for one target."""

    place: int
    labels: Array
    predictions: Array
    lower: Array
    upper: Array


def metrics(targets: Targets, outputs: Outputs) -> dict[str, float]:
    """Each metric's mean over the targets that have it and, for several, `METRIC.TARGET`."""
    if not np.isfinite(outputs["prediction"]).all():  # The trainer then stops the run.
        return dict.fromkeys(["mae", "relative_error"], math.nan)
    by_metric, each, keys = defaultdict(list), {}, _metric_keys(targets.names)
    for scored in _labelled(outputs):
        for metric, value in _target_metrics(targets, scored).items():
            by_metric[metric].append(value)
            if len(keys) > 1:
                each[f"{metric}.{keys[scored.place]}"] = value
    return {metric: float(np.mean(values)) for metric, values in by_metric.items()} | each


def remarks(targets: Targets, split: str, outputs: Outputs) -> list[str]:
    labelled = {scored.place: scored.labels for scored in _labelled(outputs)}
    unsure = targets.uncalibrated() if split == "valid" else []
    return [f"{name!r} has too few labels in valid for an interval." for name in unsure] + [
        f"{name!r} has {'only one value' if place in labelled else 'no label'} in {split}, "
        "so some of its metrics are missing."
        for place, name in enumerate(targets.names)
        if labelled and (place not in labelled or not np.ptp(labelled[place]))
    ]


def plot(targets: Targets, split: str, outputs: Outputs, folder: Path) -> None:
    """`parity-SPLIT.png` for measurements, and `curves-SPLIT.png` for classes."""
    from matplotlib.figure import Figure

    for name, is_binary, draw in [("parity", False, _draw_parity), ("curves", True, _draw_curves)]:
        panels = [s for s in _labelled(outputs) if targets.is_binary[s.place] == is_binary]
        if not (panels := [s for s in panels if np.ptp(s.labels) or not is_binary][:MAX_PANELS]):
            continue
        across, down = min(len(panels), PANELS_ACROSS), math.ceil(len(panels) / PANELS_ACROSS)
        figure = Figure(figsize=(4.5 * across, 4.5 * down), layout="constrained")
        for number, scored in enumerate(panels, start=1):
            axes = figure.add_subplot(down, across, number)
            draw(axes, scored, targets.mean[scored.place])
            title = f"{targets.names[scored.place][:44]}\n{split}, {len(scored.labels):,} labels"
            axes.set_title(title, parse_math=False)
            axes.legend(loc="lower right")
        figure.savefig(folder / f"{name}-{split}.png", dpi=110)


def _target_metrics(targets: Targets, scored: _Scored) -> dict[str, float]:
    labels, is_binary = scored.labels, targets.is_binary[scored.place]
    measure = _class_metrics if is_binary else _regression_metrics
    found = measure(labels, scored.predictions)
    trivial = measure(labels, np.full(len(labels), targets.mean[scored.place]))
    # 0 is perfect and 1 is no better than a constant, so targets of any kind can be averaged.
    relative = _rmse(labels, scored.predictions) / (labels.std() or targets.scale[scored.place])
    found["relative_error"] = 2 * (1 - found["auc"]) if "auc" in found else float(relative)
    if not np.isnan(scored.lower).any():
        found["coverage"] = float(((scored.lower <= labels) & (labels <= scored.upper)).mean())
    return found | {f"trivial_{metric}": value for metric, value in trivial.items()}


def _regression_metrics(labels: Array, predictions: Array) -> dict[str, float]:
    found = {"mae": float(np.abs(labels - predictions).mean()), "rmse": _rmse(labels, predictions)}
    return found | ({"r2": float(1 - found["rmse"] ** 2 / labels.var())} if np.ptp(labels) else {})


def _class_metrics(labels: Array, predictions: Array) -> dict[str, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    measures = {"auc": roc_auc_score, "aupr": average_precision_score} if np.ptp(labels) else {}
    return {metric: float(measure(labels, predictions)) for metric, measure in measures.items()}


def _rmse(labels: Array, predictions: Array) -> float:
    return math.sqrt(np.square(labels - predictions).mean())


def _draw_parity(axes: Any, scored: _Scored, mean: float) -> None:
    axes.scatter(scored.labels, scored.predictions, s=8, alpha=0.5, linewidths=0, label="model")
    axes.axline((mean, mean), slope=1, color="black", linewidth=0.8)
    axes.axhline(mean, color="grey", linestyle=":", label="training mean")
    axes.set(xlabel="label", ylabel="prediction")
    axes.set_aspect("equal", adjustable="datalim")


def _draw_curves(axes: Any, scored: _Scored, _mean: float) -> None:
    from sklearn.metrics import precision_recall_curve, roc_curve

    precision, recall, _ = precision_recall_curve(scored.labels, scored.predictions)
    false_alarms, hits, _ = roc_curve(scored.labels, scored.predictions)
    axes.step(recall, precision, where="post", color="C0", label="precision")
    axes.plot(hits, 1 - false_alarms, color="C1", label="specificity (ROC)")
    axes.axhline(scored.labels.mean(), color="C0", linestyle=":", label="by chance")
    axes.plot([0, 1], [1, 0], color="C1", linestyle=":")
    axes.set(xlabel="recall")


def _labelled(outputs: Outputs) -> Iterator[_Scored]:
    for place, labels in enumerate(outputs["label"].T):
        if (known := ~np.isnan(labels)).any():
            keys = ("label", "prediction", "lower", "upper")
            yield _Scored(place, *(outputs[key][known, place].astype(float) for key in keys))


def _metric_keys(names: list[str]) -> list[str]:
    """With the characters that MLflow allows. If two would be alike, all get their number."""
    keys = [re.sub(r"[^\w-]+", "_", name)[:100] for name in names]
    return keys if len({*keys}) == len(keys) else [f"{k}_{n}" for n, k in enumerate(keys, 1)]

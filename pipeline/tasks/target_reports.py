"""Metrics and plots for each target, in the user's units, beside the trivial predictor.

The trivial predictor always predicts the mean of the training labels, or the class priors.
Metrics named `log_…`, and a logarithmic target's `relative_error`, are of base-10 logarithms.
Bounds are scored apart, by the metrics named `bound_…`.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.tasks import Outputs
from pipeline.tasks.targets import Targets
from preprocess.shards.columns import Array

MAX_PANELS, PANELS_ACROSS, MAX_NAMED_CLASSES = 24, 4, 25


class _Scored(NamedTuple):
    """The rows that have a label for one target."""

    target: int
    labels: Array
    predictions: Array
    lower: Array
    upper: Array
    probabilities: Array | None  # [rows, classes], of a multiclass target


def metrics(targets: Targets, outputs: Outputs, by_rank: bool = True) -> dict[str, float]:
    """Each metric's mean over the targets that have it and, for several, `METRIC.TARGET`.
    `by_rank` takes a binary target's relative error from its AUC, which ignores the threshold."""
    if not np.isfinite(outputs["prediction"]).all():  # A NaN metric stops the run.
        return dict.fromkeys(["mae", "relative_error"], math.nan)
    by_metric, each, keys = defaultdict(list), {}, _metric_keys(targets.names)
    exact = {s.target: _target_metrics(targets, s, by_rank) for s in _labelled(outputs)}
    for target, key in enumerate(keys):
        found = _with_bounds(exact.get(target, {}), targets, target, outputs)
        for metric, value in found.items():
            by_metric[metric].append(value)
            if len(keys) > 1:
                each[f"{metric}.{key}"] = value
    return {metric: float(np.mean(values)) for metric, values in by_metric.items()} | each


def remarks(targets: Targets, split: str, outputs: Outputs) -> list[str]:
    labelled = {scored.target: scored.labels for scored in _labelled(outputs)}
    return (_interval_remarks(targets) if split == "valid" else []) + [
        f"{name!r} has {'only one value' if target in labelled else 'no label'} in {split}, "
        "so some of its metrics are missing."
        for target, name in enumerate(targets.names)
        if labelled and (target not in labelled or not np.ptp(labelled[target]))
    ]


def _interval_remarks(targets: Targets) -> list[str]:
    where = " in the half that does not choose the weights" * targets.must_choose
    found = [
        f"{name!r} has too few labels in valid for an interval, so it gets no `lower` and `upper`. "
        f"That takes {targets.fewest_labels}{where}; "
        "give valid more rows, as with data.valid_share."
        for name in targets.uncalibrated()
    ]
    if not targets.reserves_rows and len(found) < targets.is_regression.sum():
        found.append(
            "Release 0.1.0 began this run, so the rows that chose its weights also set its "
            "intervals, which may be too narrow. A new run, as with another seed, mends that."
        )
    return found


def plot(targets: Targets, split: str, outputs: Outputs, folder: Path) -> None:
    """`parity-SPLIT.png` for regression, `curves-SPLIT.png` for binary targets, and
    `confusion-SPLIT.png` for multiclass targets."""
    from matplotlib.figure import Figure

    kinds = [*targets.kinds.values()]
    for name, kind, draw in [
        ("parity", "regression", _draw_parity),
        ("curves", "binary", _draw_curves),
        ("confusion", "multiclass", _draw_confusion),
    ]:
        panels = [s for s in _labelled(outputs) if kinds[s.target] == kind]
        if not (panels := [s for s in panels if np.ptp(s.labels) or kind != "binary"][:MAX_PANELS]):
            continue
        across, down = min(len(panels), PANELS_ACROSS), math.ceil(len(panels) / PANELS_ACROSS)
        figure = Figure(figsize=(4.5 * across, 4.5 * down), layout="constrained")
        for number, scored in enumerate(panels, start=1):
            axes = figure.add_subplot(down, across, number)
            draw(axes, scored, targets)
            target, count = _shortened(targets.names[scored.target]), len(scored.labels)
            axes.set_title(f"{target}\n{split}, {count:,} labels", parse_math=False)
        with warnings.catch_warnings():  # A letter that the font lacks is drawn as a box.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(folder / f"{name}-{split}.png", dpi=110)


def _target_metrics(targets: Targets, scored: _Scored, by_rank: bool) -> dict[str, float]:
    if scored.probabilities is not None:
        priors = targets.class_priors(scored.target)
        return _multiclass_metrics(scored.labels, scored.probabilities, priors)
    labels, is_binary = scored.labels, targets.is_binary[scored.target]
    measure = _binary_metrics if is_binary else _regression_metrics
    found = measure(labels, scored.predictions)
    trivial = measure(labels, np.full(len(labels), targets.to_units(targets.mean)[scored.target]))
    learnt, predicted = labels, scored.predictions
    if targets.is_log[scored.target]:
        learnt, predicted, mean = np.log10(labels), np.log10(predicted), targets.mean[scored.target]
        found |= _prefixed("log", measure(learnt, predicted))
        trivial |= _prefixed("log", measure(learnt, np.full(len(labels), mean)))
    # 0 is perfect and 1 is no better than a constant, so targets of any kind can be averaged.
    relative = _rmse(learnt, predicted) / (learnt.std() or targets.scale[scored.target])
    use_auc = by_rank and "auc" in found
    found["relative_error"] = 2 * (1 - found["auc"]) if use_auc else float(relative)
    if not np.isnan(scored.lower).any():
        found["coverage"] = float(((scored.lower <= labels) & (labels <= scored.upper)).mean())
    return found | _prefixed("trivial", trivial)


def _with_bounds(
    exact: dict[str, float], targets: Targets, target: int, outputs: Outputs
) -> dict[str, float]:
    """Adds the metrics of the bounds, whose error is the distance to the allowed side.
    `relative_error` counts them too, or it would choose an epoch that has not learnt them."""
    if "side" not in outputs or not (rows := outputs["side"][:, target] != 0).any():
        return exact
    sides = outputs["side"][rows, target]
    bounds, predictions = (outputs[k][rows, target].astype(float) for k in ("bound", "prediction"))
    errors = (sides * (bounds - predictions)).clip(0)
    found = {"bound_accuracy": float((errors == 0).mean()), "bound_mae": float(errors.mean())}
    if targets.is_log[target]:
        errors = (sides * np.log10(bounds / predictions)).clip(0)
        found["log_bound_mae"] = float(errors.mean())
    count = np.count_nonzero(~np.isnan(outputs["label"][:, target]))
    squares = np.square(errors / targets.scale[target]).sum()
    squares += count * exact.get("relative_error", 0) ** 2
    return exact | found | {"relative_error": math.sqrt(squares / (count + len(errors)))}


def _prefixed(prefix: str, found: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{metric}": value for metric, value in found.items()}


def _multiclass_metrics(labels: Array, probabilities: Array, priors: Array) -> dict[str, float]:
    def measure(probabilities: Array) -> dict[str, float]:
        found = {"accuracy": float((probabilities.argmax(1) == labels).mean())}
        return _binary_metrics(labels, probabilities[:, 1]) | found if len(priors) == 2 else found

    truth = np.eye(len(priors))[labels.astype(int)]
    trivial = np.broadcast_to(priors, probabilities.shape)
    # The root of the Brier score selects better than accuracy, which moves in steps, and than
    # cross-entropy, which rises with overconfidence while the predicted classes still improve.
    relative = _rmse(truth, probabilities) / (_rmse(truth, trivial) or 1)
    baseline = _prefixed("trivial", measure(trivial))
    return measure(probabilities) | {"relative_error": relative} | baseline


def _regression_metrics(labels: Array, predictions: Array) -> dict[str, float]:
    found = {"mae": float(np.abs(labels - predictions).mean()), "rmse": _rmse(labels, predictions)}
    return found | ({"r2": float(1 - found["rmse"] ** 2 / labels.var())} if np.ptp(labels) else {})


def _binary_metrics(labels: Array, predictions: Array) -> dict[str, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    measures = {"auc": roc_auc_score, "aupr": average_precision_score} if np.ptp(labels) else {}
    found = {metric: float(measure(labels, predictions)) for metric, measure in measures.items()}
    return found | {"accuracy": float(((predictions > 0.5) == labels).mean())}


def _rmse(labels: Array, predictions: Array) -> float:
    return math.sqrt(np.square(labels - predictions).mean())


def _draw_parity(axes: Any, scored: _Scored, targets: Targets) -> None:
    mean = float(targets.to_units(targets.mean)[scored.target])
    if targets.is_log[scored.target]:
        axes.set(xscale="log", yscale="log")
    axes.scatter(scored.labels, scored.predictions, s=8, alpha=0.5, linewidths=0, label="model")
    axes.axline(
        (mean, mean), (other := mean + (abs(mean) or 1) / 1000, other), color="black", linewidth=0.8
    )
    axes.axhline(mean, color="grey", linestyle=":", label="training mean")
    axes.set(xlabel="label", ylabel="prediction")
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend(loc="lower right")


def _draw_curves(axes: Any, scored: _Scored, _targets: Targets) -> None:
    from sklearn.metrics import precision_recall_curve, roc_curve

    precision, recall, _ = precision_recall_curve(scored.labels, scored.predictions)
    fpr, tpr, _ = roc_curve(scored.labels, scored.predictions)
    axes.step(recall, precision, where="post", color="C0", label="precision")
    axes.plot(tpr, 1 - fpr, color="C1", label="specificity (ROC)")
    axes.axhline(scored.labels.mean(), color="C0", linestyle=":", label="by chance")
    axes.plot([0, 1], [1, 0], color="C1", linestyle=":")
    axes.set(xlabel="recall")
    axes.legend(loc="lower right")


def _draw_confusion(axes: Any, scored: _Scored, targets: Targets) -> None:
    names = targets.classes[scored.target]
    counts = np.zeros((len(names), len(names)))
    np.add.at(counts, (scored.labels.astype(int), scored.predictions.astype(int)), 1)
    axes.figure.colorbar(axes.imshow(counts, cmap="Blues"), shrink=0.8)
    axes.set(xlabel="prediction", ylabel="label")
    if len(names) <= MAX_NAMED_CLASSES:
        axes.set_xticks(range(len(names)), [n[:16] for n in names], rotation=90, parse_math=False)
        axes.set_yticks(range(len(names)), [n[:16] for n in names], parse_math=False)


def _shortened(name: str) -> str:
    """Long names often differ only at their end."""
    return name if len(name) <= 44 else f"{name[:27]}…{name[-16:]}"


def _labelled(outputs: Outputs) -> Iterator[_Scored]:
    for target, labels in enumerate(outputs["label"].T):
        if (known := ~np.isnan(labels)).any():
            keys = ("label", "prediction", "lower", "upper")
            label, prediction, lower, upper = (
                outputs[k][known, target].astype(float) for k in keys
            )
            probabilities = outputs.get(f"probabilities_{target}")
            probabilities = None if probabilities is None else probabilities[known]
            yield _Scored(target, label, prediction, lower, upper, probabilities)


def _metric_keys(names: list[str]) -> list[str]:
    """The names in the characters that MLflow allows. If two would collide, all are numbered."""
    keys = [re.sub(r"[^\w-]+", "_", name)[:100] for name in names]
    return keys if len({*keys}) == len(keys) else [f"{k}_{n}" for n, k in enumerate(keys, 1)]

"""AUC and AUPR of the model and of the baselines, their curves, and each row's prediction.

Shape letters: R rows, K candidates of a row: its positive, then the negatives.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from scipy.special import expit

from pipeline.config.job import no_new_hyperedge
from pipeline.tasks import Outputs
from pipeline.tasks.hyperedges.names import Spellings
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.names import join_members
from preprocess.sources.hypergraphs.pairs import BASELINES


def metrics(outputs: Outputs, score_copies: bool) -> dict[str, float]:
    """`new_*` are over the hyperedges that no earlier split holds, each once. So are the others,
    unless they `score_copies`."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    found = {}
    for rows, chosen in [("", scored_rows(outputs, score_copies)), ("new_", outputs["is_new"] > 0)]:
        for scorer, name in [("", "model"), *((f"{name}_", name) for name in BASELINES)]:
            if chosen.any():
                labels, scores = _flatten(outputs[name][chosen])
                for metric, measure in [("auc", roc_auc_score), ("aupr", average_precision_score)]:
                    is_finite = np.isfinite(scores).all()  # A NaN metric stops the run.
                    value = measure(labels, scores) if is_finite else np.nan
                    found[rows + scorer + metric] = float(value)
    return found


def write_predictions(names: Spellings, outputs: Outputs, file: Path) -> None:
    """A line for each true hyperedge. The sampled negatives are no rows of the user's."""
    members = np.split(np.array(names.take(outputs["members"]), object), outputs["size"].cumsum())[
        :-1
    ]
    table = {
        "row": outputs["row"],
        "members": [*map(join_members, members)],
        "label": np.ones(len(members), np.uint8),
        "prediction": expit(outputs["model"][:, 0]),
    }
    csv.write_csv(pa.table(table), file)


def plot_curves(split: str, outputs: Outputs, score_copies: bool, file: Path) -> None:
    from matplotlib.figure import Figure
    from sklearn.metrics import precision_recall_curve

    chosen = scored_rows(outputs, score_copies)
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="recall", ylabel="precision")
    for name in ["model", *BASELINES]:
        precision, recall, _ = precision_recall_curve(*_flatten(outputs[name][chosen]))
        axes.step(recall, precision, where="post", label=name.replace("_", " "))
    axes.set_title(f"{split}, {chosen.sum():,} hyperedges")
    axes.legend(loc="lower left")
    figure.savefig(file, dpi=130)


def scored_rows(outputs: Outputs, score_copies: bool) -> Array:
    """[R] Whether each row counts."""
    if not (chosen := (outputs["is_new"] > 0) | score_copies).any():
        raise no_new_hyperedge("the split")
    return np.asarray(chosen)


def _flatten(scores: Array) -> tuple[Array, Array]:
    """[R, K] -> labels and scores, [R K]"""
    return np.tile(np.arange(scores.shape[1]) == 0, len(scores)), scores.ravel()

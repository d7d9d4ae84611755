"""The cheap baselines for node labels, whose scores a run prints beside its own.

Shape letters: A nodes to predict, T targets.
"""

import numpy as np
import torch

from pipeline.tasks import Outputs, target_reports
from pipeline.tasks.graphs.batch import Labels
from pipeline.tasks.graphs.label_propagation import LabelPropagation
from pipeline.tasks.graphs.node_model import LEARNERS
from pipeline.tasks.targets import Targets
from preprocess.shards.columns import Array

_SHOWN = ("accuracy", "auc", "rmse")
_PROPAGATED = "propagated_"


def propagated(graph: LabelPropagation, targets: Targets, known: Labels, asked: Array) -> Outputs:
    """Label propagation's predictions, as `Targets.decode` names them but for a prefix. A single
    target of classes also gets `vote`."""
    found = {"prediction": np.zeros((len(asked), len(targets.names)))}  # [A, T]
    for index, labels in enumerate(known.values.T):
        rows, labels = known.rows[~np.isnan(labels)], labels[~np.isnan(labels)]
        if index in targets.classes:
            priors = targets.class_priors(index)
            shares = graph.spread(rows, labels[:, None] == np.arange(len(priors)), priors)[asked]
            found[f"probabilities_{index}"] = shares
            found["prediction"][:, index] = shares.argmax(1)
        else:
            prior = targets.to_units(targets.mean)[index, None]
            found["prediction"][:, index] = graph.spread(rows, labels, prior)[asked, 0]
    found = {_PROPAGATED + key: values for key, values in found.items()}
    if targets.is_regression.tolist() == [False]:
        found["vote"] = graph.vote(rows, labels, asked, targets.class_priors(0))
    return found


def baseline_metrics(targets: Targets, outputs: Outputs) -> dict[str, float]:
    found, predicted = {}, {}
    if "vote" in outputs:
        found["vote_accuracy"] = float((outputs["vote"] == outputs["label"][:, 0]).mean())
    if keys := [key for key in outputs if key.startswith(_PROPAGATED)]:
        predicted["propagation"] = {key.removeprefix(_PROPAGATED): outputs[key] for key in keys}
    if "learners" in outputs:
        output = outputs["learners"][:, LEARNERS.index("mlp")]
        predicted["mlp"] = targets.decode(torch.from_numpy(output))
    for name, decoded in predicted.items():
        metrics = target_reports.metrics(targets, outputs | decoded)
        found |= {f"{name}_{key}": metrics[key] for key in _SHOWN if key in metrics}
    return found

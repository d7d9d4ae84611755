"""The scores of the cheap baselines for node labels, which a run prints beside its own."""

import torch

from pipeline.tasks import Outputs, target_reports
from pipeline.tasks.graphs.node_model import LEARNERS
from pipeline.tasks.targets import Targets

_SHOWN = ("accuracy", "auc", "rmse")


def baseline_metrics(targets: Targets, outputs: Outputs) -> dict[str, float]:
    found, predicted = {}, {}
    if "vote" in outputs:
        found["vote_accuracy"] = float((outputs["vote"] == outputs["label"][:, 0]).mean())
        shares = outputs["propagated"]
        key = "probabilities_0" if targets.classes else "prediction"
        predicted["propagation"] = {key: shares if targets.classes else shares[:, 1:]}
    if "learners" in outputs:
        output = outputs["learners"][:, LEARNERS.index("mlp")]
        predicted["mlp"] = targets.decode(torch.from_numpy(output))
    for name, decoded in predicted.items():
        metrics = target_reports.metrics(targets, outputs | decoded)
        found |= {f"{name}_{key}": metrics[key] for key in _SHOWN if key in metrics}
    return found

"""Divides the validation split: one half chooses the weights, and the other sets the intervals.

Errors on rows that chose the weights are too small, so intervals from them would be too narrow.
The halves depend on the split's rows alone, and are the same for every seed and every trial.
"""

import math

import numpy as np

from pipeline.tasks import Outputs
from preprocess.shards.columns import Array
from preprocess.shards.format import ShardManifest
from preprocess.splits import hold_out


def conformal_rank(count: int, coverage: float) -> int:
    """Which of `count` sorted errors, from 1, a new error stays within. Over `count`, none does."""
    return math.ceil(round((count + 1) * coverage, 9))


def fewest_labels(coverage: float) -> int:
    """The smallest count whose `conformal_rank` is at most that count."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def grouping_of(manifest: ShardManifest) -> str:
    """What the splits keep together, and so each half does."""
    data = manifest.description
    if "schema" in data:
        return "node sets" if data["splits_share_graphs"] else "graphs"
    if data["source"] == "pcqm4m":
        return "smiles"
    return "scaffolds" if data.get("settings", {}).get("split") == "scaffold" else "parents"


def calibration_half(validation: Outputs, grouping: str, is_regression: Array) -> Array:
    """[rows] Whether each row calibrates. It has half of each target's labels and of each class."""
    labels = validation["label"]
    strata = np.where(is_regression & ~np.isnan(labels), 0, labels)
    return hold_out(_groups(validation, grouping), 0.5, 0, strata)


def _groups(outputs: Outputs, grouping: str) -> list[str]:
    if grouping in ("graphs", "smiles"):
        return [*outputs["graph_id" if grouping == "graphs" else "smiles"]]
    if grouping == "node sets":
        ids = [outputs[key] for key in ("node_id", "source", "target", "members") if key in outputs]
        rows = zip(outputs["graph_id"], *ids, strict=True)
        return [" ".join([graph, *sorted(" ".join(nodes).split())]) for graph, *nodes in rows]
    from pipeline.tasks.molecules.identity import parent_keys  # It imports RDKit.

    return parent_keys(outputs["smiles"], by_scaffold=grouping == "scaffolds")

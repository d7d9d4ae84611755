"""Divides the validation split: one half chooses the weights, and the other sets the intervals.

Errors on rows that chose the weights are too small, so intervals from them would be too narrow.
The halves depend on the split's rows alone, and are the same for every seed and every trial.
A target that has too few labels to share gives all of them to its interval.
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


def calibration_rows(
    validation: Outputs, grouping: str, is_regression: Array, fewest: int, must_choose: bool
) -> Array:
    """[rows] Whether each row calibrates. An interval takes `fewest` labels. With `must_choose`,
    half of the rows are always left to choose."""
    labels = validation["label"]
    is_labelled = ~np.isnan(labels)
    can_have_interval = is_regression & (is_labelled.sum(0) >= fewest)
    if not can_have_interval.any():
        return np.zeros(len(labels), bool)
    groups = _groups(validation, grouping)
    strata = np.where(is_regression & is_labelled, 0, labels)
    half = hold_out(groups, 0.5, 0, strata)  # of each target's labels, and of each class
    is_scarce = can_have_interval & (is_labelled[half].sum(0) < fewest)
    if must_choose or not is_scarce.any():
        return half & (can_have_interval & ~is_scarce).any()
    rows = half | np.isin(groups, np.array(groups)[is_labelled[:, is_scarce].any(1)])
    # So few labels would choose mostly by chance.
    return rows | (is_labelled[~rows].sum(0).max() < fewest)


def _groups(outputs: Outputs, grouping: str) -> list[str]:
    if grouping in ("graphs", "smiles"):
        return [*outputs["graph_id" if grouping == "graphs" else "smiles"]]
    if grouping == "node sets":
        ids = [outputs[key] for key in ("node_id", "source", "target", "members") if key in outputs]
        rows = zip(outputs["graph_id"], *ids, strict=True)
        return [" ".join([graph, *sorted(" ".join(nodes).split())]) for graph, *nodes in rows]
    from pipeline.tasks.molecules.identity import parent_keys  # It imports RDKit.

    return parent_keys(outputs["smiles"], by_scaffold=grouping == "scaffolds")

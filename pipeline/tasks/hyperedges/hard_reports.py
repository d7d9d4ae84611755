"""The AUC against each kind of negative, and the ranks of completions, beside the baselines.

Shape letters: R rows.
"""

import numpy as np

from pipeline.tasks import Outputs
from pipeline.tasks.hyperedges.hard_negatives import KINDS, MAX_GROWN
from pipeline.tasks.hyperedges.reports import scored_rows
from preprocess.shards.columns import Array

HITS_AT = 10
_BASELINES = ["size", "cosine", "pair_counts"]


def is_negative(outputs: Outputs, score_copies: bool) -> Array:
    """[R, negatives] False where a row is not scored, or what was drawn is true in this split."""
    keys = outputs["keys"]
    return ~np.isin(keys[:, 1:], keys[:, 0]) & scored_rows(outputs, score_copies)[:, None]


def auc_by_kind(scores: Array, is_kept: Array) -> dict[str, float]:
    """`scores` [R, 1 + negatives]. A positive counts once for each of its negatives, so that both
    sides have the same sizes. A kind without a negative is left out."""
    from sklearn.metrics import roc_auc_score

    found, parts = {}, (np.split(table, len(KINDS), 1) for table in (scores[:, 1:], is_kept))
    for kind, negatives, kept in zip(KINDS, *parts, strict=True):
        if count := kept.sum():
            both = np.r_[scores[:, 0].repeat(kept.sum(1)), negatives[kept]]
            is_finite = np.isfinite(both).all()  # A NaN metric stops the run.
            labels = np.arange(2 * count) < count
            found[kind] = float(roc_auc_score(labels, both)) if is_finite else np.nan
    return found


def metrics(outputs: Outputs, score_copies: bool) -> dict[str, float]:
    if "hard" not in outputs:  # Another member of the ensemble has the paper's model.
        return {}
    found, is_kept = {}, is_negative(outputs, score_copies)
    for prefix, key in [("", "hard"), *((f"{name}_", f"hard_{name}") for name in _BASELINES)]:
        if key in outputs:
            each = auc_by_kind(outputs[key], is_kept)
            if key == "hard_pair_counts":  # It gets whichever sign suits a kind.
                each = {kind: max(auc, 1 - auc) for kind, auc in each.items()}
            found[f"{prefix}mean_auc"] = float(np.mean([*each.values()] or 0.5))
            found |= {
                f"{prefix}{kind}_auc": auc for kind, auc in each.items() if key != "hard_size"
            }
    asked = scored_rows(outputs, score_copies) & (outputs["size"] <= MAX_GROWN)
    if "completions" not in outputs or not asked.any():
        return found
    true, others = np.split(outputs["completions"], [1], 1)
    ahead = ((others >= true) & outputs["is_completion"]).sum(1)
    ranks = np.where(outputs["is_retrieved"], 1 + ahead, np.inf)
    for prefix, of_rows in [("", ranks), ("pair_counts_", outputs["pair_counts_rank"])]:
        found[f"{prefix}hits_at_{HITS_AT}"] = float((of_rows[asked] <= HITS_AT).mean())
        found[f"{prefix}mrr"] = float((1 / of_rows[asked]).mean())
    return found

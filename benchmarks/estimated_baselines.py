"""The validation AUC of the stored baselines when they are exact, and when they are estimated.

python benchmarks/estimated_baselines.py HYPERGRAPH...
"""

import json
import math

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

from pipeline.training.environment import overriding
from preprocess.settings import DataSettings
from preprocess.shards.columns import column_matrix
from preprocess.sources import open_source
from preprocess.sources.hypergraphs.pairs import BASELINES
from preprocess.sources.hypergraphs.stages import indexing


def aucs(path: str, limit: float) -> dict[str, float]:
    with overriding(indexing, EXACT_PAIRS=limit, EXACT_VISITS=limit):
        source = open_source(DataSettings(source="hypergraph", path=path))
        shards = [source.convert(piece).table for name, piece in source.pieces() if name == "valid"]
    found = {}
    for name in BASELINES:
        scores = np.concatenate([column_matrix(shard[name]) for shard in shards])
        is_positive = np.broadcast_to(np.arange(scores.shape[1]) == 0, scores.shape)
        found[name] = round(roc_auc_score(is_positive.ravel(), scores.ravel()), 3)
    return found


def main(hypergraphs: list[str]) -> None:
    for path in hypergraphs:
        print(json.dumps({"data": path, "exact": aucs(path, math.inf), "estimated": aucs(path, 0)}))


if __name__ == "__main__":
    typer.run(main)

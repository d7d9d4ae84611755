"""How many of BREC's pairs of graphs the composition encoder tells apart (Wang and Zhang 2024).

This follows BREC's protocol. For each pair, a new model learns to give the two graphs orthogonal
outputs of 16 channels, on 32 renumberings of each. Hotelling's T² of the outputs' differences must
then exceed the threshold. The control is the same statistic for two sets of renumberings of one of
the graphs, and must stay below it.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import networkx as nx
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot import CompositionEncoder, SparseTensor

COPIES, CHANNELS, THRESHOLD = 32, 16, 72.34
PAIRS_PER_BATCH, EPOCHS, ENOUGH_LOSS = 8, 20, 0.2


class Model(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        sizes = {key: getattr(options, key) for key in ("pair_width", "hops", "max_paths")}
        self.encoder = CompositionEncoder(options.layers, options.width, **sizes)
        self.head = nn.Linear(options.width, CHANNELS)

    def forward(self, x: SparseTensor) -> tuple[Tensor, ...]:
        """-> [pairs, CHANNELS] of the first graphs, and of the second"""
        return self.head(self.encoder(x).graphs).chunk(2)


def renumbered_batch(first: nx.Graph, second: nx.Graph, width: int) -> SparseTensor:
    edges, graph_of = [], []
    for number, graph in enumerate([first] * PAIRS_PER_BATCH + [second] * PAIRS_PER_BATCH):
        edges.append(len(graph_of) + torch.randperm(len(graph))[torch.tensor([*graph.edges]).T])
        graph_of += [number] * len(graph)
    index = torch.cat([*edges, *(ends.flip(0) for ends in edges)], 1)
    nodes, features = torch.zeros(len(graph_of), width), torch.zeros(index.shape[1], width)
    return SparseTensor.from_graph(nodes, index, features, torch.tensor(graph_of))


@torch.no_grad()
def t_squared(model: Model, batches: list[SparseTensor]) -> float:
    differences = torch.cat([torch.sub(*model(x)) for x in batches])  # [COPIES, CHANNELS]
    mean = differences.mean(0)
    return float(mean @ torch.linalg.pinv(differences.T.cov()) @ mean)


def statistics(first: nx.Graph, second: nx.Graph, options: argparse.Namespace) -> list[float]:
    """T² of the pair, and of the control."""
    pair, control = (
        [renumbered_batch(first, other, options.width) for _ in range(COPIES // PAIRS_PER_BATCH)]
        for other in (second, first)
    )
    model = Model(options)
    model.encoder.fit(pair[0].structure)
    optimizer = torch.optim.Adam(model.parameters(), options.rate, weight_decay=1e-4)
    for _ in range(options.epochs):
        total = 0.0
        for x in pair:
            loss = F.cosine_similarity(*model(x)).relu().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() / len(pair)
        if total < ENOUGH_LOSS:
            break
    return [t_squared(model.eval(), batches) for batches in (pair, control)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="category, graph6_a, graph6_b")
    sizes = {"layers": 4, "width": 32, "pair-width": 16, "hops": 2, "max-paths": 512}
    for name, default in (sizes | {"epochs": EPOCHS, "every": 1, "seed": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=1e-3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    apart, failed_controls = Counter[str](), 0
    for row in pd.read_csv(options.data, keep_default_na=False)[:: options.every].itertuples():
        torch.manual_seed(options.seed)
        graphs = [nx.from_graph6_bytes(text.encode()) for text in (row.graph6_a, row.graph6_b)]
        found, control = statistics(*graphs, options)
        apart[row.category] += found > THRESHOLD > control
        failed_controls += control >= THRESHOLD
        line = {"pair": row.Index, "category": row.category, "t2": found, "control": control}
        print(json.dumps(line), flush=True)
    print(json.dumps({"told_apart": apart.total(), **apart, "failed_controls": failed_controls}))


if __name__ == "__main__":
    main()

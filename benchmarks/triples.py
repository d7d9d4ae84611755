"""Generates graphs whose label only their triples show.

    python -m benchmarks.triples FOLDER [GRAPHS]

Each has three pairs of twins, one red and one blue, among other nodes. Of the eight triples that
take a node from each pair, it holds the four with an even number of red nodes, or the four with an
odd number; the label says which. Both cover the same twelve pairs, once each. Further triples,
which do not depend on the label, hide them.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

TWINS, OTHER_NODES, OTHER_TRIPLES = 6, 4, 3


def write_triples(folder: Path, graphs: int = 600, seed: int = 0) -> Path:
    random, nodes, hyperedges = np.random.RandomState(seed), [], []
    labels = random.randint(2, size=graphs)
    for graph, label in enumerate(labels):
        names = random.permutation(TWINS + OTHER_NODES)
        is_red = np.r_[[0, 1] * 3, random.randint(2, size=OTHER_NODES)]
        colours = np.where(is_red, "red", "blue")[names.argsort()]
        nodes += [(graph, name, colour) for name, colour in enumerate(colours)]
        triples = [np.add(reds, [0, 2, 4]) for reds in product([0, 1], repeat=3)]
        triples = [triple for triple in triples if triple.sum() % 2 == label]
        for _ in range(OTHER_TRIPLES):
            others = TWINS + random.choice(OTHER_NODES, 2, replace=False)
            triples.append(np.r_[random.randint(TWINS), others])
        hyperedges += [(graph, " ".join(map(str, sorted(names[t])))) for t in triples]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows, columns in [
        ("graphs", enumerate(labels), ["graph_id", "label"]),
        ("nodes", nodes, ["graph_id", "node_id", "colour"]),
        ("hyperedges", sorted(hyperedges), ["graph_id", "members"]),
    ]:
        pd.DataFrame(rows, columns=columns).to_csv(folder / f"{name}.csv", index=False)
    return folder


if __name__ == "__main__":
    write_triples(Path(sys.argv[1]), *map(int, sys.argv[2:]))

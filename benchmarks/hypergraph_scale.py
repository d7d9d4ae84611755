"""Time and peak memory of `hot run hypergraph` on a generated hypergraph.

python benchmarks/hypergraph_scale.py FOLDER [--nodes 100000] [--hyperedges 1000000] [KEY=VALUE]...
"""

import json
from pathlib import Path

import numpy as np
import typer
from commands import run_with_children

from pipeline.cli.common import Overrides

GROUP = 100  # nodes
STRANGER_SHARE = 0.1


def generate(file: Path, nodes: int, hyperedges: int) -> None:
    """Hyperedges of 2 to 5 nodes. Most members come from one group, and the rest from anywhere."""
    random = np.random.default_rng(0)
    first = GROUP * random.integers(nodes // GROUP, size=(hyperedges, 1))
    members = first + random.integers(GROUP, size=(hyperedges, 5))
    is_stranger = random.random(members.shape) < STRANGER_SHARE
    members[is_stranger] = random.integers(nodes, size=is_stranger.sum())
    with file.open("w") as lines:
        for row, size in zip(members.tolist(), random.integers(2, 6, hyperedges), strict=True):
            print(*row[:size], file=lines)


def main(
    folder: Path, overrides: Overrides = None, nodes: int = 100_000, hyperedges: int = 1_000_000
) -> None:
    """FOLDER must be new."""
    folder.mkdir(parents=True)
    generate(file := folder / "hyperedges.txt", nodes, hyperedges)
    job = ["hypergraph", f"data.path={file}", f"workdir={folder}", *(overrides or [])]
    for stage in ("preprocess", "train"):
        print(json.dumps({stage: run_with_children(stage, *job)}), flush=True)


if __name__ == "__main__":
    typer.run(main)

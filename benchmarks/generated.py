"""Writes a hypergraph with heavy tails and planted communities, as Spark would: Parquet parts.

python benchmarks/generated.py FOLDER [--nodes 100000] [--hyperedges 200000] [--parts 1]

Shape letters: E hyperedges, M members of all of them.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import typer
from pyarrow import parquet

from preprocess.shards.columns import Array, list_column

COMMUNITY = 100  # nodes
STRANGER_SHARE = 0.15  # of the members, which come from the whole hypergraph
SIZE_TAIL, MAX_SIZE = 1.6, 2000  # P(size > s) falls as s^-1.6, and the mean is about 5.
_SCATTER = 2_654_435_761  # A prime: multiplying by it permutes the ids.


def generate(folder: Path, nodes: int = 100_000, hyperedges: int = 200_000, parts: int = 1) -> int:
    """Returns the number of incidences. Each part has a column `members`, a list of node ids."""
    folder.mkdir(parents=True)
    incidences = 0
    for part, count in enumerate(np.diff(np.linspace(0, hyperedges, parts + 1).astype(int))):
        members = _hyperedges(np.random.default_rng(part), nodes, count)
        parquet.write_table(pa.table({"members": members}), folder / f"part-{part:05d}.parquet")
        incidences += len(members.values)
    if parts > 1:
        (folder / "_SUCCESS").touch()
    return incidences


def _hyperedges(random: np.random.Generator, nodes: int, count: int) -> pa.Array:
    sizes = (2.2 * (1 + random.pareto(SIZE_TAIL, count))).clip(max=MAX_SIZE).astype(int)  # [E]
    owners, firsts = np.arange(count).repeat(sizes), sizes.cumsum() - sizes
    home = COMMUNITY * _skewed(random, np.full(count, nodes // COMMUNITY), 1.5)  # [E]
    span = np.maximum(COMMUNITY, 4 * sizes)  # A large hyperedge takes in the next communities.
    members = home[owners] + _skewed(random, span[owners], 1.5)  # [M]
    is_stranger = random.random(len(members)) < STRANGER_SHARE
    members[is_stranger] = _skewed(random, np.full(is_stranger.sum(), nodes), 4)
    members[firsts + 1] += members[firsts + 1] == members[firsts]  # So two members always differ.
    incidences = np.sort(owners * nodes + members % nodes * _SCATTER % nodes)
    owners, members = np.divmod(incidences[np.diff(incidences, prepend=-1) > 0], nodes)
    return list_column(np.bincount(owners), pa.array(members))


def _skewed(random: np.random.Generator, limits: Array, power: float) -> Array:
    """Integers below their limits, with P(i) proportional to i^(1/power - 1)."""
    return (limits * random.random(len(limits)) ** power).astype(np.int64)


if __name__ == "__main__":
    typer.run(generate)

"""Time and memory against the size of one graph, of an Enc(2→2) layer or a composition encoder.

A step starts from `x`, `edge_index` and `edge_attr`. It checks and packs them, builds every index,
and runs the layer forward and backward. Time is the CPU time of one thread, user and system.
Memory is the peak of the bytes that torch allocates in a step. As in a training worker, the
allocator keeps freed memory.
"""

import argparse
import json
import resource
import statistics
import sys
from collections.abc import Callable
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hot import CompositionEncoder, EncoderLayer, SparseTensor
from pipeline.training.environment import keep_freed_memory

WIDTH, ATTENTION_WIDTH, HEADS = 64, 16, 2  # The layer of the job pcqm4m-tiny.
COMPOSITION_LAYERS = 4  # as in the job graphs
NODES = {
    "kernel": [1_000, 10_000, 100_000],
    "softmax": [1_000, 3_000, 10_000],
    "composition": [1_000, 10_000, 100_000],
}
MEAN_DEGREE = 4
ROUNDS = 3


class Point(NamedTuple):
    kind: str
    graph: str
    nodes: int
    entries: int
    seconds: float
    user_seconds: float  # without the system's share, which is page faults
    batch_seconds: float  # the part that builds the batch and its indices
    mebibytes: float


def random_bonds(nodes: int) -> Tensor:
    """[2, B] between nodes drawn uniformly."""
    bonds = torch.randint(nodes, (2, nodes * MEAN_DEGREE // 2)).sort(dim=0).values.unique(dim=1)
    return bonds[:, bonds[0] != bonds[1]]


def star_bonds(nodes: int) -> Tensor:
    leaves = torch.arange(1, nodes)
    return torch.stack([torch.zeros_like(leaves), leaves])


GRAPHS = {"random": random_bonds, "star": star_bonds}


class Workload:
    def __init__(self, kind: str, graph: str, nodes: int) -> None:
        torch.manual_seed(0)
        bonds = GRAPHS[graph](nodes)
        self.edge_index = torch.cat([bonds, bonds.flip(0)], dim=1)
        self.x = torch.randn(nodes, WIDTH, requires_grad=True)
        self.edge_attr = torch.randn(self.edge_index.shape[1], WIDTH, requires_grad=True)
        sizes = {"attention_width": ATTENTION_WIDTH, "heads": HEADS}
        self.layer = (
            CompositionEncoder(COMPOSITION_LAYERS, WIDTH)
            if kind == "composition"
            else EncoderLayer(2, 2, WIDTH, kernel=kind == "kernel", **sizes)
        )

    def build_batch(self) -> SparseTensor:
        batch = SparseTensor.from_graph(self.x, self.edge_index, self.edge_attr)
        self.layer.prepare(batch.structure)
        return batch

    def step(self) -> None:
        y = self.layer(self.build_batch())
        loss = sum(table.square().mean() for table in y.tables.values())
        torch.autograd.grad(loss, [self.x, self.edge_attr, *self.layer.parameters()])


def peak_mebibytes(step: Callable[[], None]) -> float:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(e.nbytes() for e in events if e.name() == "[memory]")) / 2**20


def cpu_seconds(work: Callable[[], object], budget: float) -> tuple[float, float]:
    """Mean total and user CPU time of a call, over at least `budget` seconds of calls."""
    before, calls, total = resource.getrusage(resource.RUSAGE_SELF), 0, 0.0
    while not calls or total < budget:
        work()
        after, calls = resource.getrusage(resource.RUSAGE_SELF), calls + 1
        user = after.ru_utime - before.ru_utime
        total = user + after.ru_stime - before.ru_stime
    return total / calls, user / calls


def measure(kind: str, graph: str, sizes: list[int], budget: float) -> list[Point]:
    workloads, memory = {}, {}
    for nodes in sizes:
        workload = Workload(kind, graph, nodes)
        try:
            workload.build_batch()
        except ValueError as refusal:
            print(f"Left out {nodes:,} nodes: {refusal}", file=sys.stderr)
            continue
        workloads[nodes], memory[nodes] = workload, peak_mebibytes(workload.step)  # also a warm-up

    # Interleave the sizes, so that drift in the machine's speed affects them alike.
    rounds: dict[int, list[tuple[float, ...]]] = {nodes: [] for nodes in workloads}
    for _ in range(ROUNDS):
        for nodes, workload in workloads.items():
            batch_seconds, _ = cpu_seconds(workload.build_batch, budget / 10)
            rounds[nodes].append((*cpu_seconds(workload.step, budget), batch_seconds))
    points = []
    for nodes, workload in workloads.items():
        times = map(statistics.median, zip(*rounds[nodes], strict=True))
        entries = nodes + len(workload.edge_attr)
        points.append(Point(kind, graph, nodes, entries, *times, memory[nodes]))
    return points


def series(points: list[Point]) -> list[list[Point]]:
    return [list(run) for _, run in groupby(points, key=lambda p: (p.kind, p.graph))]


def print_table(points: list[Point]) -> None:
    """Brackets hold the ratio of each figure to that of the next smaller graph."""
    print("| layer | graph | nodes | entries | seconds | in user mode | peak MiB | batch |")
    print("|---" * 8 + "|")
    for run in series(points):
        for last, point in zip([None, *run], run, strict=False):
            cells = [point.kind, point.graph, f"{point.nodes:,}", f"{point.entries:,}"]
            for field, form in [("seconds", ".3f"), ("user_seconds", ".3f"), ("mebibytes", ",.0f")]:
                value = getattr(point, field)
                growth = f" (×{value / getattr(last, field):.1f})" if last else ""
                cells.append(format(value, form) + growth)
            print(f"| {' | '.join(cells)} | {point.batch_seconds:.3f} |")


def plot(points: list[Point], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {"seconds": "CPU seconds a step", "mebibytes": "peak memory, MiB"}
    for axes, (field, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for run in series(points):
            kind, graph = run[0].kind, run[0].graph
            style = f"C{[*NODES].index(kind)}" + ("o-" if graph == "random" else "^--")
            values = [getattr(point, field) for point in run]
            axes.loglog([p.entries for p in run], values, style, label=f"{kind}, {graph}")
        axes.set(xlabel="entries (nodes and directed edges)", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, nodes in NODES.items():
        parser.add_argument(f"--{kind}", type=int, nargs="*", default=nodes, metavar="NODES")
    parser.add_argument("--seconds", type=float, default=1, help="minimum time of one measurement")
    parser.add_argument("--plot", type=Path, help="write a picture to this file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    points = []
    for kind in NODES:
        for graph in GRAPHS:
            print(f"Measuring {kind}, {graph} graphs.", file=sys.stderr)
            points += measure(kind, graph, getattr(options, kind), options.seconds)
    if options.json:
        print(json.dumps([point._asdict() for point in points]))
    else:
        print_table(points)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()

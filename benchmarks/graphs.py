"""The default job `graphs` against PyG's GIN on ENZYMES, and on generated triples.

Each line of the output is one `hot run`, or one training of the GIN, scored on its test split.
"""

import argparse
import copy
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F
from commands import run_hot
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, MLP, global_add_pool
from triples import write_triples

CASES = {
    "ENZYMES": ["graphs/ENZYMES"],
    "triples-order-3": ["", "model.graphs.order=3"],
    "triples-order-2": ["", "model.graphs.order=2"],
}
GIN_WIDTH, GIN_LAYERS, GIN_EPOCHS, GIN_RATE = 64, 4, 200, 3e-3


def pyg_graphs(shards: Path, split: str) -> list[Data]:
    rows = [
        row
        for file in sorted(shards.glob(f"{split}-*.arrow"))
        for row in pa.ipc.open_file(file).read_all().to_pylist()
    ]
    return [
        Data(
            x=torch.tensor(row["node_numbers"]),
            kind=torch.tensor(row["node_categories"])[:, 0],
            edge_index=torch.tensor(row["hyperedges"]).T,
            y=int(row["targets"][0][0]),
        )
        for row in rows
    ]


def gin_accuracy(shards: Path) -> float:
    """Test accuracy at the best validation epoch, on the run's own splits and features."""
    torch.manual_seed(0)
    splits = {split: pyg_graphs(shards, split) for split in ("train", "valid", "test")}
    training = next(iter(DataLoader(splits["train"], len(splits["train"]))))
    deviation, mean = torch.std_mean(training.x, 0)
    kinds, classes = int(training.kind.max()) + 1, int(training.y.max()) + 1
    gin = GIN(len(mean) + kinds, GIN_WIDTH, GIN_LAYERS, dropout=0.1, norm="batch_norm", jk="cat")
    model = torch.nn.ModuleList([gin, MLP([GIN_WIDTH, GIN_WIDTH, classes], dropout=0.1)])

    def logits(batch: Any) -> torch.Tensor:
        x = torch.cat(
            [((batch.x - mean) / deviation).clamp(-6, 6), F.one_hot(batch.kind, kinds)], 1
        )
        return model[1](global_add_pool(gin(x, batch.edge_index), batch.batch))

    @torch.no_grad()
    def accuracy(split: str) -> float:
        model.eval()
        batch = next(iter(DataLoader(splits[split], len(splits[split]))))
        return float((logits(batch).argmax(1) == batch.y).float().mean())

    optimizer, best, weights = torch.optim.AdamW(model.parameters(), GIN_RATE), -1.0, {}
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, GIN_EPOCHS)
    for _ in range(GIN_EPOCHS):
        model.train()
        for batch in DataLoader(splits["train"], 32, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(logits(batch), batch.y).backward()
            optimizer.step()
        schedule.step()
        if (value := accuracy("valid")) >= best:
            best, weights = value, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return accuracy("test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds graphs/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--splits", nargs="+", type=int, default=[0, 1, 2], help="their seeds")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for case in options.cases:
        for seed in options.splits:
            with TemporaryDirectory() as work:
                folder, *settings = CASES[case]
                path = options.data / folder if folder else write_triples(Path(work, "triples"))
                settings += [f"data.path={path}", f"data.seed={seed}", f"workdir={work}"]
                done = run_hot("run", "graphs", *settings, *options.set, "--json")
                report = json.loads(done.output)
                line = {"case": case, "split": seed, "seconds": round(done.seconds)}
                line |= {k: v for k, v in report["metrics"].items() if k.endswith("accuracy")}
                if case == "ENZYMES":
                    start = time.monotonic()
                    line["test_gin_accuracy"] = gin_accuracy(Path(report["shards"]))
                    line["gin_seconds"] = round(time.monotonic() - start)
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

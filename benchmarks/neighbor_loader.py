"""The rate of PyG's `NeighborLoader`, for `sampled_labels.py`. It imports nothing of this project,
since pyg-lib may need another version of torch."""

import json
import sys
import time

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    given = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
    loader = NeighborLoader(
        Data(x=given["x"], edge_index=given["edge_index"]),
        given["caps"].tolist(),
        given["seeds"],
        batch_size=int(given["batch_size"]),
    )
    next(iter(loader))
    start = time.process_time()
    nodes = [batch.num_nodes for batch in loader]
    rate = len(given["seeds"]) / (time.process_time() - start)
    print(json.dumps({"seeds_per_second": rate, "nodes_read": np.mean(nodes)}))


if __name__ == "__main__":
    main()

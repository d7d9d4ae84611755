"""Random directed graphs. A graph is (node features, edge_index, edge features), in fp64."""

from itertools import permutations

import torch
from hypothesis import strategies as st

from hot import SparseTensor

WIDTH = 4


def graph(num_nodes, edges, seed=0):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(num_nodes + len(edges), WIDTH, generator=generator).double()
    edge_index = torch.tensor(edges, dtype=torch.long).view(-1, 2).T
    return features[:num_nodes], edge_index, features[num_nodes:]


def star(leaves):
    spokes = [(0, leaf) for leaf in range(1, leaves + 1)]
    return graph(leaves + 1, spokes + [(leaf, hub) for hub, leaf in spokes[1:]])


@st.composite
def graphs(draw, max_nodes=5):
    num_nodes = draw(st.integers(1, max_nodes))
    possible = draw(st.permutations(list(permutations(range(num_nodes), 2))))
    edges = possible[: draw(st.integers(0, len(possible)))]
    return graph(num_nodes, edges, draw(st.integers(0, 999)))


def pack(parts):
    xs, edge_indices, edge_attrs = zip(*parts, strict=True)
    sizes = torch.tensor([len(x) for x in xs])
    starts = sizes.cumsum(0) - sizes
    edge_index = torch.cat([e + start for e, start in zip(edge_indices, starts, strict=True)], 1)
    batch = torch.repeat_interleave(sizes)
    return SparseTensor.from_graph(torch.cat(xs), edge_index, torch.cat(edge_attrs), batch)


def randomised(module):
    """Biases and norms start at values that would hide mistakes."""
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module.eval()

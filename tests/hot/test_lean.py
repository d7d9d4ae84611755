import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hot import SparseTensor
from hot.features import feature_map
from hot.lean import LeanEncoder

WIDTH, HEADS = 8, 2
# A hub, whose group is summarised; a one-way edge; a node alone.
EDGES = [*((0, n) for n in range(1, 12)), *((n, 0) for n in range(1, 12)), (1, 2)]
NODES = 13


def encoder(**options):
    torch.manual_seed(0)
    sizes = {"attention_width": 8, "heads": HEADS, "readout_heads": 4}
    return LeanEncoder(3, WIDTH, **sizes, **options).double()


def by_loops(model, nodes, edges):
    def attention(query, node, keys, own, hidden):
        members = [
            (node, own[node]),
            *((k, hidden[e]) for e, (k, j) in enumerate(EDGES) if j == node),
        ]
        phi = lambda vector: feature_map(vector.view(HEADS, -1), model.projection)  # noqa: E731
        weights = [(phi(query) * phi(keys[k])).sum(1, keepdim=True) for k, _ in members]
        total = sum(
            w * value.view(HEADS, -1) for w, (_, value) in zip(weights, members, strict=True)
        )
        return (total / sum(weights)).flatten()

    for layer in model.layers:
        own, sources, targets, queries, keys = layer.from_nodes(layer.node_norm(nodes)).split(8, 1)
        ends = torch.stack([sources[i] + targets[j] for i, j in EDGES])
        hidden = F.gelu(layer.from_edges(layer.edge_norm(edges)) + ends)
        found = [attention(queries[j], j, keys, own, hidden) for j in range(NODES)]
        nodes = nodes + layer.to_nodes(torch.stack(found))
        nodes = nodes + layer.mlp(layer.mlp_norm(nodes))
        if layer.edge_query:
            asking = zip(layer.edge_query(hidden), EDGES, strict=True)
            hidden = hidden + torch.stack(
                [attention(q, i, keys, own, hidden) for q, (i, _) in asking]
            )
        edges = edges + layer.to_edges(hidden) if layer.to_edges else edges
    nodes = model.norm(nodes)
    return (model.readout(nodes).softmax(0)[..., None] * nodes.view(NODES, 4, -1)).sum(0).flatten()


@pytest.mark.parametrize("angles", [False, True])
def test_it_is_its_definition_whatever_the_batch_mate(angles):
    model = encoder(angles=angles)
    nodes, edges = (torch.randn(count, WIDTH).double() for count in (NODES + 2, len(EDGES) + 1))
    index, batch = torch.tensor([*EDGES, (NODES, NODES + 1)]).T, torch.tensor([0] * NODES + [1, 1])
    found = model(SparseTensor.from_graph(nodes, index, edges, batch)).graphs
    assert_close(found[0], by_loops(model, nodes[:NODES], edges[:-1]))


def test_graphs_without_edges_reach_every_parameter():
    model, none = encoder(), torch.zeros(2, 0, dtype=torch.long)
    x = SparseTensor.from_graph(torch.randn(2, WIDTH).double(), none, torch.zeros(0, WIDTH))
    model(x).graphs.sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hot import SparseTensor
from hot.classes import EDGE, NODE, EquivalenceClass
from hot.features import draw_projection, feature_map
from hot.grouped import attend
from hot.lean import LeanEncoder, attend_to_in_edges, soft_maximum
from hot.plan import class_plan

WIDTH, HEADS = 8, 2
# A hub; a one-way edge; a node alone.
EDGES = [*((0, n) for n in range(1, 12)), *((n, 0) for n in range(1, 12)), (1, 2)]
NODES = 13


@pytest.fixture
def model():
    torch.manual_seed(0)
    return LeanEncoder(3, WIDTH, attention_width=8, heads=HEADS).double()


@pytest.fixture
def two_graphs():
    torch.manual_seed(1)
    nodes, edges = (torch.randn(count, WIDTH).double() for count in (NODES + 2, len(EDGES) + 1))
    index, batch = torch.tensor([*EDGES, (NODES, NODES + 1)]).T, torch.tensor([0] * NODES + [1, 1])
    return SparseTensor.from_graph(nodes, index, edges, batch)


def by_loops(model, nodes, edges):
    def attention(query, node, keys, own, hidden):
        members = [
            (node, own[node]),
            *((k, hidden[e]) for e, (k, j) in enumerate(EDGES) if j == node),
        ]
        phi = lambda vector: 1 + feature_map(vector.view(HEADS, -1), model.projection)  # noqa: E731
        weights = [(phi(query) * phi(keys[k])).sum(1, keepdim=True) for k, _ in members]
        total = sum(
            w * value.view(HEADS, -1) for w, (_, value) in zip(weights, members, strict=True)
        )
        return 0.4 * len(members) * (total / sum(weights)).flatten()

    for layer in model.layers:
        own, sources, targets, queries, keys = layer.from_nodes(layer.node_norm(nodes)).split(8, 1)
        ends = torch.stack([sources[i] + targets[j] for i, j in EDGES])
        hidden = F.silu(layer.from_edges(layer.edge_norm(edges)) + ends)
        found = [attention(queries[j], j, keys, own, hidden) for j in range(NODES)]
        nodes, edges = nodes + layer.to_nodes(torch.stack(found)), edges + hidden
        gate, inner = layer.mlp_in(layer.mlp_norm(nodes)).split(WIDTH, 1)
        nodes = nodes + layer.mlp_out(F.silu(gate) * inner)
    graph = model.readout.of_nodes(nodes).logsumexp(0)
    return graph + model.readout.mlp(graph)


def test_it_is_its_definition_whatever_the_batch_mate(model, two_graphs):
    nodes, edges = two_graphs.tables[NODE][:NODES], two_graphs.tables[EDGE][:-1]
    assert_close(model(two_graphs).graphs[0], by_loops(model, nodes, edges))


def test_its_attention_is_the_papers_in_edge_class_times_the_groups_size(two_graphs):
    structure, projection = two_graphs.structure, draw_projection(4)
    queries, keys, own = torch.randn(3, NODES + 2, HEADS, 4).double()
    values, edges = torch.randn(len(EDGES) + 1, HEADS, 4).double(), structure.nodes_of[EDGE]
    plan = class_plan(EquivalenceClass(EDGE, NODE, (1,), (0,)), structure)
    papers = attend(queries, keys, torch.cat([own, values]), plan, projection)
    features = (feature_map(vectors, projection) for vectors in (queries, keys))
    sizes = 1 + edges[1].bincount(minlength=NODES + 2).double()[:, None, None]
    assert_close(attend_to_in_edges(*features, own, values, edges), 0.4 * sizes * papers)


def test_the_soft_maximum_takes_large_values_and_has_the_softmax_as_its_gradient(two_graphs):
    nodes = (1000 * two_graphs.tables[NODE]).float().requires_grad_()
    (pooled := soft_maximum(nodes, two_graphs.structure)).sum().backward()
    parts = nodes.detach().split([NODES, 2])
    assert_close(pooled, torch.stack([part.logsumexp(0) for part in parts]))
    assert_close(nodes.grad, torch.cat([part.softmax(0) for part in parts]))


def test_graphs_without_edges_or_nodes_reach_every_parameter(model):
    nodes, none = torch.randn(2, WIDTH).double(), torch.zeros(2, 0, dtype=torch.long)
    x = SparseTensor.from_graph(nodes, none, nodes[:0], torch.tensor([0, 2]))
    (graphs := model(x).graphs).sum().backward()
    assert graphs.shape == (3, WIDTH) and graphs.isfinite().all()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())

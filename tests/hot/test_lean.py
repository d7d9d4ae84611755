import pytest
import torch
from torch.testing import assert_close

from hot import SparseTensor
from hot.classes import EDGE, NODE, EquivalenceClass
from hot.features import draw_projection, feature_map
from hot.kernel_attention import kernel_attention
from hot.lean import LeanEncoder, attend_to_in_edges
from hot.plan import class_plan
from hot.segment import segment_logsumexp
from tests.hot.graphs import randomised
from tests.hot.unpack import reference_lean_encoder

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


def test_outputs_and_gradients_match_the_reference(model, two_graphs):
    model, x = randomised(model), two_graphs.map(torch.Tensor.requires_grad_)
    ours, theirs = model(x).graphs, reference_lean_encoder(model, x)
    assert_close(ours, theirs)
    leaves = [*x.tables.values(), *model.parameters()]
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (ours, theirs)))


def test_its_attention_is_the_papers_in_edge_class_times_the_groups_size(two_graphs):
    structure, projection = two_graphs.structure, draw_projection(4)
    queries, keys, own = torch.randn(3, NODES + 2, HEADS, 4).double()
    values, edges = torch.randn(len(EDGES) + 1, HEADS, 4).double(), structure.nodes_of[EDGE]
    plan = class_plan(EquivalenceClass(EDGE, NODE, (1,), (0,)), structure)
    papers = kernel_attention(
        queries, keys, torch.cat([own, values]), plan, projection, feature_map
    )
    features = (feature_map(vectors, projection) for vectors in (queries, keys))
    sizes = 1 + edges[1].bincount(minlength=NODES + 2).double()[:, None, None]
    assert_close(attend_to_in_edges(*features, own, values, edges), 0.4 * sizes * papers)


def test_the_soft_maximum_takes_large_values_and_has_the_softmax_as_its_gradient(two_graphs):
    nodes = (1000 * two_graphs.tables[NODE]).float().requires_grad_()
    (pooled := segment_logsumexp(nodes, two_graphs.structure.batch, 2)).sum().backward()
    parts = nodes.detach().split([NODES, 2])
    assert_close(pooled, torch.stack([part.logsumexp(0) for part in parts]))
    assert_close(nodes.grad, torch.cat([part.softmax(0) for part in parts]))


def test_graphs_without_edges_or_nodes_reach_every_parameter(model):
    nodes, none = torch.randn(2, WIDTH).double(), torch.zeros(2, 0, dtype=torch.long)
    x = SparseTensor.from_graph(nodes, none, nodes[:0], torch.tensor([0, 2]))
    (graphs := model(x).graphs).sum().backward()
    assert graphs.shape == (3, WIDTH) and graphs.isfinite().all()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hot import IncidenceEncoder, Incidences, native, operators, reference
from hot.incidence import IncidenceLayer
from hot.operators import Rows, sum_activated, sum_rows

WIDTH = 19  # No multiple of a vector's lanes.


def drawn(seed, nodes=12):
    """Node 0 is a hub, and the last node has no link."""
    random = np.random.RandomState(seed)
    edges = [tuple(random.permutation(nodes - 1)[:2].tolist()) for _ in range(3 * seed)]
    sizes = random.randint(1, 7, 2 * seed)
    return edges, [[0, *(1 + random.permutation(nodes - 2)[: k - 1]).tolist()] for k in sizes]


def index_of(nodes, edges, hyperedges):
    members = torch.tensor([node for each in hyperedges for node in each], dtype=torch.long)
    sizes = torch.tensor([*map(len, hyperedges)], dtype=torch.long)
    return Incidences.of(nodes, torch.tensor(edges, dtype=torch.long).view(-1, 2).T, members, sizes)


@pytest.mark.parametrize("seed", range(4))
def test_the_layer_matches_the_reference_in_outputs_and_gradients(seed):
    torch.manual_seed(seed)
    layer, x = IncidenceLayer(WIDTH, 7, 0), torch.randn(12, WIDTH, requires_grad=True)
    torch.nn.init.normal_(layer.from_size)
    weights = reference.IncidenceWeights(
        lambda n: layer.from_nodes(n[None])[0, :WIDTH],
        lambda n: layer.from_nodes(n[None])[0, WIDTH:],
        layer.from_size,
        lambda n: layer.mlp_out(torch.nn.functional.silu(layer.mlp_in(n[None])))[0],
    )
    fast = layer(x, index_of(12, *drawn(seed)))
    plain = torch.stack(reference.incidence_layer([*x], *drawn(seed), weights))
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    inputs, slope = [x, *layer.parameters()], torch.randn_like(x)
    each = (torch.autograd.grad(y, inputs, slope, materialize_grads=True) for y in (fast, plain))
    assert_close(*each, atol=1e-4, rtol=1e-4)


def test_the_encoder_and_smoothing_do_not_depend_on_numbering_or_on_another_graph():
    torch.manual_seed(0)
    encoder, x, (edges, hyperedges) = IncidenceEncoder(2, WIDTH), torch.randn(24, WIDTH), drawn(3)
    new = torch.randperm(24)
    moved = [
        [[int(new[shift + node]) for node in each] for shift in (0, 12) for each in sets[::-1]]
        for sets in (edges, hyperedges)
    ]
    alone, both = index_of(12, edges, hyperedges), index_of(24, *moved)
    assert_close(encoder(x[new.argsort()], both)[new[:12]], encoder(x[:12], alone))
    assert_close(both.smoothed(x[new.argsort()])[new[:12]], alone.smoothed(x[:12]))


def test_blocks_give_their_receivers_what_the_whole_graph_does():
    torch.manual_seed(0)
    encoder, x, whole = IncidenceEncoder(2, WIDTH), torch.randn(12, WIDTH), index_of(12, *drawn(3))
    own, sizes = torch.randn(whole.links.shape[1], WIDTH), whole.sizes[:, 0].long()
    kept = whole.links[0] < 3
    last = Incidences.of_sample(3, whole.links[:, kept], whole.members[0], sizes, sizes)
    found = encoder(x, [whole, last], torch.cat([own, own[kept]]))
    assert_close(found, encoder(x, whole, own)[:3])


def test_a_sample_of_alike_members_stands_for_the_whole_hyperedge():
    torch.manual_seed(0)
    layer, x = IncidenceLayer(WIDTH, 7, 0), torch.randn(1, WIDTH).expand(9, -1)
    torch.nn.init.normal_(layer.from_size)
    links, members, counts, sizes = map(torch.tensor, ([[0], [3]], [1, 2], [2], [9]))
    sampled = layer(x[:3], Incidences.of_sample(1, links, members, counts, sizes))
    assert_close(sampled, layer(x, index_of(9, [], [[*range(9)]]))[:1])


def test_smoothing_keeps_a_constant_and_an_isolated_node():
    index, x = index_of(12, *drawn(2)), torch.randn(12, 3)
    assert_close(index.smoothed(torch.ones(12, 1)), torch.ones(12, 1))
    assert_close(index.smoothed(x)[-1], x[-1])
    assert index.smoothed(x)[:-1].std() < 0.7 * x[:-1].std()


def test_sums_in_pieces_give_the_same_nodes(monkeypatch):
    torch.manual_seed(0)
    encoder, index = IncidenceEncoder(2, WIDTH).double(), index_of(12, *drawn(3))
    x, own = torch.randn(12, WIDTH).double(), torch.randn(index.links.shape[1], WIDTH).double()
    whole = encoder(x, index, own)
    assert_close(encoder(x, index, lambda: own.split(5)), whole)
    monkeypatch.setattr(operators, "_PIECE", 4)
    with torch.no_grad():
        assert_close(encoder(x, index, own), whole)


@pytest.mark.parametrize("links", [0, 3000])
def test_the_kernels_match_plain_torch(links):
    torch.manual_seed(0)
    ends = torch.stack([torch.randint(9, [links]), torch.randint(5, [links])])
    tables = [torch.randn(rows, WIDTH) for rows in (links, 9, 5)] + [torch.randn(links, 1)]
    assert native.runs_on(tables[0])

    def results(dtype):
        own, first, second, weights = inputs = [t.to(dtype).requires_grad_() for t in tables]
        y = sum_activated(own, first, second, ends) + sum_activated(None, first, second, ends)
        y = (y + sum_rows(Rows(second, ends[1]), ends[0], 9, Rows(weights))) / 300
        return [t.float() for t in (y, *torch.autograd.grad(y.square().sum(), inputs))]

    assert_close(results(torch.float32), results(torch.float64), atol=1e-4, rtol=1e-3)

"""What holds for every layer: equivariance, independence of batch mates, and empty input."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hot import Hyperedges, SparseTensor
from hot.classes import table_name
from tests.hot.graphs import KINDS, ORDER_PAIRS, Graph, graph, graphs, layer_of, pack, star

every_layer = pytest.mark.parametrize(
    ("kind", "k", "n"), [(kind, *orders) for kind in KINDS for orders in ORDER_PAIRS]
)


def tables_as_given(y):
    return {arity: getattr(y, f"{table_name(arity)}s") for arity in y.tables}


@every_layer
@settings(max_examples=4)
@given(part=graphs(6), seed=st.integers(0, 999))
def test_relabelling_nodes_and_reordering_tuples_reorders_the_output(kind, k, n, part, seed):
    torch.manual_seed(seed)
    counts = 1, len(part.x), len(part.edge_attr), len(part.triple_attr)
    _, nodes, edges, triples = shuffles = [torch.randperm(count) for count in counts]
    relabelled = Graph(
        part.x[nodes],
        nodes.argsort()[part.edge_index[:, edges]],
        part.edge_attr[edges],
        nodes.argsort()[part.triple_index[:, triples]],
        part.triple_attr[triples],
    )
    layer = layer_of(kind, k, n)
    before, after = (tables_as_given(layer(pack([each], k))) for each in (part, relabelled))
    assert_close(after, {arity: table[shuffles[arity]] for arity, table in before.items()})


@every_layer
@settings(max_examples=3)
@given(part=graphs(6), mate=graphs(6))
def test_batch_mates_change_nothing(kind, k, n, part, mate):
    layer = layer_of(kind, k, n)
    alone, among = (tables_as_given(layer(pack(b, k))) for b in ([part], [part, star(9), mate]))
    assert_close({arity: table[: len(alone[arity])] for arity, table in among.items()}, alone)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("k", "n"), [*ORDER_PAIRS, (1, 4), (1, Hyperedges())], ids=str)
def test_empty_input_reaches_every_parameter(kind, k, n):
    layer = layer_of(kind, k, n).train()
    no_graph = SparseTensor.from_graph(graph(0).x).with_all_tuples(3)
    for x in (no_graph, pack([graph(0), graph(2), graph(0)], k)):
        layer.zero_grad()
        y = layer(x if n in range(4) else x.with_hyperedges([]))
        sum(table.sum() for table in y.tables.values()).backward()
        assert all(p.grad is not None and p.grad.isfinite().all() for p in layer.parameters())
        assert n != 0 or len(y.graphs) == x.structure.num_graphs


@pytest.mark.parametrize("kind", KINDS)
def test_an_unordered_hyperedge_depends_on_its_members_alone(kind):
    layer, x = layer_of(kind, 1, Hyperedges()), pack([graph(9)], 1)
    asked = [[0, 1, 2, 3], [5, 6], [3, 1, 0, 2], [8], [0, 1, 2, 3], [0, 1, 2, 4]]
    y = layer(x.with_hyperedges(asked)).hyperedges
    assert_close(y[[0, 2, 4]], layer(x.with_hyperedges([[2, 3, 0, 1]])).hyperedges.expand(3, -1))
    assert not torch.allclose(y[0], y[5])


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordered_hyperedge_depends_on_its_order_and_not_on_its_neighbours(kind):
    layer, x = layer_of(kind, 1, Hyperedges(3)), pack([graph(5)], 1)
    y = layer(x.with_hyperedges([[0, 1, 2], [2, 1, 0]])).hyperedges
    assert_close(y[:1], layer(x.with_hyperedges([[0, 1, 2]])).hyperedges)
    assert not torch.allclose(y[0], y[1])

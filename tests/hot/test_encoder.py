import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hot import Encoder, EncoderLayer, SparseTensor, seed_projections
from hot.classes import arities_of, classes_between
from hot.features import draw_projection
from hot.plan import plan_kernel
from hot.wiring import Wiring
from tests.hot import definition
from tests.hot.graphs import WIDTH, graph, graphs, pack, randomised, star


def encoder(orders=(2, 2, 2, 0)):
    return randomised(Encoder(orders, WIDTH, 6, 3, attention_width=8, heads=2))


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("orders", [(2, 2), (2, 1), (2, 0), (1, 2), (1, 1), (1, 0)])
@settings(max_examples=6)
@given(parts=st.lists(graphs(), min_size=1, max_size=2))
@example(parts=[star(18), graph(1, [])])  # Groups of more than one tile.
def test_outputs_and_gradients_follow_the_definition(orders, kernel, parts):
    layer = randomised(EncoderLayer(*orders, WIDTH, attention_width=6, heads=2, kernel=kernel))
    x = pack(parts)
    x = x.with_tables({a: x.tables[a].requires_grad_() for a in arities_of(orders[0])})

    found = definition.entries_of(layer(x))
    expected = definition.encoder_layer(layer, definition.entries_of(x), list(found))

    assert_close(found, expected)
    leaves = [*x.tables.values(), *layer.parameters()]
    gradients = [
        torch.autograd.grad(sum(v.sin().sum() for v in y.values()), leaves, materialize_grads=True)
        for y in (found, expected)
    ]
    assert_close(*gradients)


@given(graphs(8), st.randoms(use_true_random=False))
def test_relabelling_nodes_and_reordering_edges_changes_nothing(part, random):
    x, edge_index, edge_attr = part
    nodes, edges = (
        torch.tensor(random.sample(range(n), n), dtype=torch.long) for n in (len(x), len(edge_attr))
    )
    relabelled = x[nodes], nodes.argsort()[edge_index[:, edges]], edge_attr[edges]

    model = encoder()
    assert_close(model(pack([relabelled])).graphs, model(pack([part])).graphs)
    model = encoder([2, 2, 2])
    before, after = model(pack([part])), model(pack([relabelled]))
    assert_close((after.nodes, after.edges), (before.nodes[nodes], before.edges[edges]))


@given(graphs(8), st.lists(graphs(8), max_size=2))
def test_batch_mates_change_nothing(part, mates):
    model = encoder()
    assert_close(model(pack([star(20), part, *mates])).graphs[1], model(pack([part])).graphs[0])


@pytest.mark.parametrize("num_nodes", [0, 2])
def test_a_batch_without_edges_reaches_every_parameter(num_nodes):
    model = encoder().train()
    model(SparseTensor.from_graph(*graph(num_nodes, []))).graphs.sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_a_prepared_structure_needs_no_further_index():
    model, x = encoder(), pack([star(5)])
    model.prepare(x.structure)
    moved = x.structure.to("meta")  # Where no index can be built, since there are no values.
    y = model.to("meta")(SparseTensor(x.map(lambda table: table.to("meta")).tables, moved))
    assert y.graphs.shape == (1, 3)


def test_the_indices_of_a_hub_grow_linearly():
    def size(leaves):
        plan = plan_kernel(Wiring((1, 2), (1, 2), kernel=True), pack([star(leaves)]).structure)
        return len(plan.pairs.query) + plan.summaries.keys.numel()

    assert size(2000) < 10.5 * size(200)


@pytest.mark.parametrize(
    ("k", "n", "count"), [(1, 1, 2), (1, 2, 5), (2, 1, 5), (2, 2, 15), (3, 1, 9), (3, 3, 83)]
)
def test_number_of_classes(k, n, count):
    assert len(classes_between(arities_of(k), arities_of(n))) == count


def test_the_projection_is_new_in_training_unless_seeded_and_fixed_in_evaluation():
    model, x = encoder(), pack([star(4)])
    assert torch.equal(model(x).graphs, model(x).graphs)
    model.train()
    assert not torch.equal(model(x).graphs, model(x).graphs)
    seed_projections(model, 7)
    assert torch.equal(model(x).graphs, model(x).graphs)


def test_the_projection_has_orthogonal_blocks():
    projection = draw_projection(16)
    assert projection.shape == (44, 16)
    gram = projection[16:32] @ projection[16:32].T
    assert_close(gram, gram.diag().diag(), atol=1e-4, rtol=0)


def test_bf16_autocast_stays_close_to_fp32():
    torch.manual_seed(0)
    model = Encoder([2, 2, 0], WIDTH, 32, 1, attention_width=16, heads=2).eval()
    x = pack([star(300)]).map(torch.Tensor.float)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x).graphs
    assert_close(rough.float(), model(x).graphs, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("edges", "message"),
    [([(0, 3)], "outside"), ([(1, 1)], "self-loop"), ([(0, 1)] * 2, "repeated"), ([(1, 2)], "two")],
)
def test_a_faulty_edge_is_named(edges, message):
    with pytest.raises(ValueError, match=f"edge 0, .*{message}"):
        SparseTensor.from_graph(*graph(3, edges), batch=torch.tensor([0, 0, 1]))


def test_import_needs_torch_alone():
    code = "import hot, sys; print(sorted({'pyarrow', 'pydantic', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

"""Whole models, as ordinary torch modules."""

import io
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from hot import Encoder, EquivariantMLP, Hyperedges, SparseTensor, seed_projections
from hot.features import draw_projection
from tests.hot.graphs import WIDTH, index, layer_of, pack, randomised, star

STAR = star(20, [(0, 1, 2), (2, 1, 0), (0, 1, 3)])
PAIRS, TRIPLES = index([(1, 2), (0, 1)], 2), index([(4, 5, 6), (0, 1, 2)], 3)
# Orders, and how the outputs are named.
CASES = [
    ([2, 2, 2, 0], lambda x: x),
    ([3, 3, 2, 1], lambda x: x),
    ([1, 2, 3, 0], lambda x: x),
    ([2, 2, 2], lambda x: x.with_outputs(PAIRS)),
    ([1, 1, 3], lambda x: x.with_outputs(triple_index=TRIPLES)),
    ([1, 1, 5], lambda x: x.with_hyperedges([[4, 3, 2, 1, 0]])),
    ([2, 1, Hyperedges()], lambda x: x.with_hyperedges([[1], [4, 3, 2, 1]])),
]


def new_model(kind, orders):
    if kind == "mlp":
        return EquivariantMLP(orders, WIDTH, 16, 3)
    return Encoder(orders, WIDTH, 16, 3, attention_width=8, heads=2, kernel=kind == "kernel")


def encoder():
    return randomised(new_model("kernel", [2, 2, 2, 0]))


@pytest.fixture(params=["kernel", "softmax", "mlp"])
def kind(request):
    return request.param


@pytest.fixture(params=CASES, ids=lambda case: str(case[0]))
def case(request, kind):
    """A model in fp32, its orders and its input."""
    torch.manual_seed(0)
    orders, name_outputs = request.param
    x = name_outputs(pack([STAR], orders[0]).map(torch.Tensor.float))
    return new_model(kind, orders).eval(), orders, x


def test_a_prepared_structure_needs_no_further_index(case):
    model, _, x = case
    model.prepare(x.structure)
    moved = x.to("meta")  # Where no index can be built, since there are no values.
    expected = {arity: table.shape for arity, table in model(x).tables.items()}
    y = model.to("meta")(moved)
    assert {arity: table.shape for arity, table in y.tables.items()} == expected


def test_bf16_autocast_stays_close_to_fp32(case):
    model, _, x = case
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x).map(torch.Tensor.float).tables
    assert_close(rough, model(x).tables, atol=0.15, rtol=0)
    sum(table.sum() for table in rough.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_a_model_survives_torch_save_whole_or_as_a_state_dict(kind, case):
    model, orders, x = case
    torch.save([model, model.state_dict()], file := io.BytesIO())
    whole, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    rebuilt = new_model(kind, orders).eval()
    rebuilt.load_state_dict(state)
    for copy in (whole, rebuilt):
        assert_close(copy(x).tables, model(x).tables, atol=0, rtol=0)


def test_bf16_autocast_adds_up_a_hub_in_fp32():
    torch.manual_seed(0)
    model, x = new_model("kernel", [2, 2, 0]).eval(), pack([star(300)]).map(torch.Tensor.float)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x).graphs
    assert_close(rough.float(), model(x).graphs, atol=0.05, rtol=0)


def test_only_the_last_layer_makes_the_named_outputs():
    model, x = randomised(new_model("softmax", [2, 2, 2])), pack([STAR])
    h = model.layers[1](model.layers[0](model.input(x)).with_outputs(PAIRS))
    assert_close(model(x.with_outputs(PAIRS)).edges, model.output(model.norm(h.edges)))


def test_new_outputs_for_the_same_input_get_new_indices(kind):
    model, x = randomised(new_model(kind, [2, 2, 2])), pack([STAR])
    model(x), model(x.with_outputs(PAIRS))
    again, fresh = (model(each.with_outputs(PAIRS + 3)).edges for each in (x, pack([STAR])))
    assert_close(again, fresh)


def test_training_may_follow_inference_on_the_same_tensor(kind):
    model, x = randomised(new_model(kind, [2, 2, 0])), pack([STAR])
    with torch.inference_mode():
        expected = model(x).graphs
    (y := model(x).graphs).sum().backward()
    assert_close(y, expected)


def test_a_graph_of_no_edges_reaches_every_parameter(kind):
    model = new_model(kind, [2, 2, 2, 0])
    model(SparseTensor.from_graph(torch.ones(2, WIDTH), index([], 2))).graphs.sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_the_indices_of_a_hub_grow_linearly():
    def size(leaves):
        structure, sizes = pack([star(leaves)]).structure, []
        layer_of("kernel", 2, 2).prepare(structure)
        structure.map_indices(lambda index: sizes.append(index.numel()))
        return sum(sizes)

    assert size(2000) < 10.5 * size(200)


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


def test_import_needs_torch_alone():
    others = {"pyarrow", "pydantic", "ray", "triton"}
    code = f"import hot, sys; print(sorted({others} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

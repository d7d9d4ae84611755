"""The layers beside known models: DeepSets, ordinary attention and message passing."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hot import Encoder, EncoderLayer, EquivariantMLP, SparseTensor, fuse_attention
from tests.hot.graphs import WIDTH, graph, index, layer_of, pack, randomised

HEXAGON = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0)]
TWO_TRIANGLES = [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)]


def first_order_parts(layer, x):
    """Skip, query, key and value of each node, from the weights of an Enc(1→1)."""
    attention, normed = layer.attention, layer.norm1(x)
    mapped = F.linear(normed, attention.light.weight, attention.light.biases()[1])
    value = F.linear(normed, attention.value_weight[0], attention.value_bias[0])
    return *mapped.split(attention.parts[1], dim=1), value


def with_mlp(layer, h):
    hidden = F.gelu(F.linear(layer.norm2(h), layer.mlp1.weight, layer.mlp1.bias))
    return h + F.linear(hidden, layer.mlp2.weight, layer.mlp2.bias)


@pytest.mark.parametrize("kind", ["kernel", "softmax"])
@pytest.mark.parametrize("size", [3, 20])
def test_uniform_attention_is_a_deepsets_layer(kind, size):
    layer, x = layer_of(kind, 1, 1), graph(size).x
    attention = layer.attention
    with torch.no_grad():  # With all keys alike, so are all weights.
        attention.light.weight[-attention.parts[1][2] :] = 0
    own = attention.light.weight[:WIDTH].T
    pooled = attention.value_weight[0].T @ attention.out_weight[0]
    bias = attention.light.bias[:WIDTH] + attention.out_bias
    bias = bias + attention.value_bias[0] @ attention.out_weight[0]
    if kind == "softmax":  # It averages the other nodes, which is the set's mean less one term.
        own, pooled = own - pooled / (size - 1), pooled * size / (size - 1)

    normed = layer.norm1(x)
    deepsets = normed @ own + normed.mean(0) @ pooled + bias

    assert_close(layer(SparseTensor.from_graph(x)).nodes, with_mlp(layer, deepsets))


def test_first_order_softmax_is_multi_head_attention_over_the_other_nodes():
    layer, x = layer_of("softmax", 1, 1), graph(12).x
    skip, *sides = first_order_parts(layer, x)
    query, key, value = (side.view(12, 2, 3).transpose(0, 1) for side in sides)
    logits = (query @ key.mT / 3**0.5).masked_fill(torch.eye(12, dtype=torch.bool), -torch.inf)
    attended = (logits.softmax(-1) @ value).transpose(0, 1).flatten(1)
    h = skip + attended @ layer.attention.out_weight[0] + layer.attention.out_bias
    assert_close(layer(SparseTensor.from_graph(x)).nodes, with_mlp(layer, h))


def test_the_first_order_mlp_is_deepsets():
    model, x = randomised(EquivariantMLP([1, 1, 0], WIDTH, 6, 2)), graph(5).x
    inner, last = model.layers
    others = (x.sum(0) - x) / 4
    h = F.linear(x, inner.light.weight, inner.light.bias) + F.linear(others, inner.weight[0])
    pooled = F.linear(h.relu().mean(0, keepdim=True), last.light.weight, last.light.bias)
    assert_close(model(pack([graph(5)], 1)).graphs, model.output(pooled.relu()))


def hexagon_and_triangles():
    """x, edge_index and batch. Every node has the same feature and two neighbours."""
    bonds = torch.cat([index(HEXAGON, 2), index(TWO_TRIANGLES, 2) + 6], dim=1)
    x = torch.ones(12, 1).double()
    return x, torch.cat([bonds, bonds.flip(0)], dim=1), torch.arange(12) // 6


def over_all_tuples(orders, kernel):
    x, edge_index, batch = hexagon_and_triangles()
    torch.manual_seed(0)
    model = Encoder(orders, 1, 16, 1, attention_width=8, heads=2, kernel=kernel).double().eval()
    return model, SparseTensor.from_graph(x, edge_index, batch=batch).with_all_tuples(max(orders))


@pytest.mark.parametrize("kernel", [True, False])
def test_order_3_tells_two_triangles_from_a_hexagon_and_order_2_does_not(kernel):
    def gap(orders):
        model, graphs = over_all_tuples(orders, kernel)
        return model(graphs).graphs.diff(dim=0).abs().item()

    assert gap([2, 3, 0]) > 1e-6
    assert gap([2, 2, 2, 2, 0]) < 1e-12


def test_order_3_learns_to_tell_two_triangles_from_a_hexagon():
    model, graphs = over_all_tuples([2, 3, 0], kernel=False)
    optimizer, labels = torch.optim.Adam(model.parameters(), lr=1e-3), torch.tensor([0.0, 1.0])
    for _ in range(300):
        loss = F.binary_cross_entropy_with_logits(model(graphs).graphs[:, 0], labels.double())
        if loss < 0.1:  # A coin has 0.69.
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_gin_does_not_tell_two_triangles_from_a_hexagon():
    from torch_geometric.nn import GIN, global_add_pool

    x, edge_index, batch = hexagon_and_triangles()
    model = randomised(GIN(1, 16, num_layers=4))
    hexagon, triangles = global_add_pool(model(x, edge_index), batch)
    assert_close(hexagon, triangles, atol=1e-12, rtol=1e-12)
    opened, _ = global_add_pool(model(x, edge_index[:, 1:]), batch)  # It does see an edge less.
    assert not torch.allclose(opened, triangles)


def test_a_constant_feature_map_makes_attention_a_mean():
    torch.manual_seed(0)
    sizes = {"attention_width": 4, "heads": 2}
    layer = EncoderLayer(2, 2, 6, **sizes, feature_map=lambda u, _: torch.ones_like(u[..., :1]))
    plain = EncoderLayer(2, 2, 6, **sizes)
    plain.load_state_dict(layer.state_dict() | {"projection.fixed": torch.zeros(1, 2)})
    x = SparseTensor.from_dense(torch.randn(2, 9, 9, 6))
    assert_close(layer(x).tables, plain.eval()(x).tables)
    with pytest.raises(ValueError, match="default feature map"):
        fuse_attention(layer)

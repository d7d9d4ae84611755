"""The layers against outputs of the paper's published implementation on random weights."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from hot import EncoderLayer, SparseTensor

FOLDER = Path(os.environ.get("HOT_GOLDEN", Path(__file__).parents[1] / "golden"))
TABLES = ["graph", "node", "edge"]


def class_name(c):
    if c.is_identity:
        members = "self"
    elif not c.in_slots:
        members = TABLES[c.in_arity] + "s"
    elif len(c.in_slots) == 2:
        members = "reverse"
    else:
        end = ["source", "target"][c.out_slots[0]]
        way = ["out", "in"][c.in_slots[0]]
        members = end if c.is_light else f"{way}_edges" if c.out_arity == 1 else f"{end}_{way}"
    return f"{TABLES[c.out_arity]}_from_{members}"


def light_state(golden, layer, maps_of):
    """`maps_of(arity)` names the golden maps that lie side by side in that output table."""
    weight = [
        golden[f"{name}.{class_name(c)}"].T for c in layer.classes for name in maps_of(c.out_arity)
    ]
    bias = [
        torch.cat([golden[f"{name}.{TABLES[a]}_bias"] for name in maps_of(a)])[:width]
        for a, width in layer.bias_widths.items()
    ]
    return {"weight": torch.cat(weight), "bias": torch.cat(bias)}


def layer_state(golden, layer):
    wiring = layer.attention.wiring
    names = [class_name(c) for c in wiring.classes]

    def attention_maps(arity):
        return (
            ["skip"] * (arity in wiring.out_arities)
            + [f"{class_name(c)}.query" for c in wiring.queries.get(arity, [])]
            + [f"{class_name(c)}.key" for c in wiring.keys.get(arity, [])]
        )

    state = {key: value for key, value in golden.items() if key.startswith("norm")} | {
        "attention.value_weight": torch.stack([golden[f"{name}.value"].T for name in names]),
        "attention.value_bias": torch.stack([golden[f"{name}.value_bias"] for name in names]),
        "attention.out_weight": torch.stack([golden[f"{name}.out"] for name in names]),
        "attention.out_bias": golden["out_bias"],
    }
    for path, maps_of in [
        ("attention.light", attention_maps),
        ("mlp1", lambda _: ["mlp1"]),
        ("mlp2", lambda _: ["mlp2"]),
    ]:
        light = light_state(golden, layer.get_submodule(path), maps_of)
        state |= {f"{path}.{key}": value for key, value in light.items()}
    if wiring.kernel:
        state["projection.fixed"] = golden["projection"]
    return state


@pytest.mark.parametrize(
    "name",
    [f"{kind}_{k}_to_{n}" for kind in ["kernel", "softmax"] for k in [1, 2] for n in [1, 2]]
    + ["softmax_1_to_0", "softmax_2_to_0"],
)
def test_golden(name):
    golden = {key: torch.from_numpy(a) for key, a in np.load(FOLDER / f"{name}.npz").items()}
    kind, in_order, _, out_order = name.split("_")
    layer = EncoderLayer(
        int(in_order), int(out_order), 6,
        attention_width=8, heads=2, mlp_width=10, kernel=kind == "kernel",
    ).eval()  # fmt: skip
    layer.load_state_dict(layer_state(golden, layer))
    edge_index = golden.get("input.edge_index", torch.zeros(2, 0, dtype=torch.long))
    edge_attr = golden.get("input.edge", torch.zeros(edge_index.shape[1], 6))

    y = layer(
        SparseTensor.from_graph(
            golden["input.node"], edge_index, edge_attr, golden["input.node_graph"]
        )
    )

    assert {f"output.{TABLES[a]}" for a in y.tables} == {k for k in golden if "output." in k}
    for table in (TABLES[arity] for arity in y.tables):
        expected = golden[f"output.{table}"]
        torch.testing.assert_close(getattr(y, table + "s"), expected, atol=1e-4, rtol=0)

"""The layers against outputs of the paper's published implementation on random weights."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from hot import EncoderLayer, Hyperedges, Linear, SparseTensor
from hot.classes import HYPEREDGE, table_name

FOLDER = Path(os.environ.get("HOT_GOLDEN", Path(__file__).parents[1] / "golden"))
TABLES = {0: "graph", 1: "node", 2: "edge", HYPEREDGE: "tuple"}
NAMES = [
    *(f"{kind}_{k}_to_{n}" for kind in ["softmax", "linear"] for k in [1, 2] for n in [0, 1, 2]),
    *(f"kernel_{k}_to_{n}" for k in [1, 2] for n in [1, 2]),
    "kernel_1_to_3",
]


def class_name(c):
    if c.is_identity:
        members = "self"
    elif not c.in_slots:
        members = TABLES[c.in_arity] + "s"
    elif c.out_arity == HYPEREDGE:
        members = f"member{c.out_slots[0]}"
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
            ["skip"] * (arity in wiring.queries)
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


def linear_state(golden, layer):
    light = light_state(golden, layer.light, lambda _: ["linear"])
    state = {f"light.{key}": value for key, value in light.items()}
    if layer.classes:
        state["weight"] = torch.stack([golden[f"linear.{class_name(c)}"].T for c in layer.classes])
    return state


def loaded_layer(name, golden):
    kind, in_order, _, out_order = name.split("_")
    orders = int(in_order), Hyperedges(3) if out_order == "3" else int(out_order)
    if kind == "linear":
        layer = Linear(*orders, 6, 8)
        layer.load_state_dict(linear_state(golden, layer))
    else:
        kernel = kind == "kernel"
        layer = EncoderLayer(*orders, 6, attention_width=8, heads=2, mlp_width=10, kernel=kernel)
        layer.load_state_dict(layer_state(golden, layer))
    return layer.eval()


@pytest.mark.parametrize("name", NAMES, ids="{}.npz".format)
def test_golden(name):
    golden = {key: torch.from_numpy(a) for key, a in np.load(FOLDER / f"{name}.npz").items()}
    x = SparseTensor.from_graph(
        *(golden.get(f"input.{key}") for key in ["node", "edge_index", "edge", "node_graph"])
    )
    if "input.tuple_index" in golden:
        x = x.with_hyperedges(golden["input.tuple_index"])

    y = loaded_layer(name, golden)(x)

    found = {f"output.{TABLES[a]}": getattr(y, f"{table_name(a)}s") for a in y.tables}
    expected = {key: value for key, value in golden.items() if key.startswith("output.")}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

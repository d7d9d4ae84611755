"""What models share: a layer for each step in a list of orders; the last makes named outputs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from hot.classes import Order
from hot.structure import Structure
from hot.tensor import SparseTensor


def steps_of(orders: Sequence[Order]) -> list[tuple[Order, Order]]:
    if len(orders) < 2:
        raise ValueError(f"a model needs at least two orders, such as [2, 0], not {list(orders)}")
    return list(pairwise(orders))


def prepare_layers(layers: Iterable[Any], structure: Structure) -> None:
    *inner, last = layers
    for layer in {layer.signature: layer for layer in inner}.values():  # Like layers share indices.
        layer.prepare(structure.without_outputs())
    last.prepare(structure)


def run_layers(
    layers: nn.ModuleList, x: SparseTensor, call: Callable[[nn.Module, SparseTensor], SparseTensor]
) -> SparseTensor:
    *inner, last = layers
    h = x.without_outputs()
    for layer in inner:
        h = call(layer, h)
    return call(last, SparseTensor(h.tables, x.structure))

"""Higher-order attention with its skip map: h = skip(x) + bias + Σ_class attend(x) · W_out.

Shape letters: E entries of one table, C channels, W the width of one class's heads together,
H heads, D channels of a head.
"""

import math
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hot.classes import EquivalenceClass
from hot.grouped import kernel_attention, softmax_attention
from hot.light import LightLinear, xavier_std
from hot.plan import KernelPlan, SoftmaxPlan, plan_kernel, plan_softmax
from hot.structure import Structure
from hot.tensor import SparseTensor
from hot.wiring import Wiring


class Attention(nn.Module):
    def __init__(
        self, wiring: Wiring, width: int, attention_width: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.wiring = wiring
        self.head_shape = (heads, head_width(attention_width, heads))
        # Skip, queries and keys are all light maps of x, so they are one map, cut up afterwards.
        self.parts = {
            arity: [
                width if arity in wiring.queries else 0,
                attention_width * len(wiring.queries.get(arity, [])),
                attention_width * len(wiring.keys.get(arity, [])),
            ]
            for arity in sorted({*wiring.queries, *wiring.keys})
        }
        out_widths = {arity: sum(parts) for arity, parts in self.parts.items()}
        # Softmax cancels a key's bias, so its gradient would be rounding error. Adam would scale
        # that up into steps that differ between runs.
        unbiased = (
            {} if wiring.kernel else {arity: keys for arity, (*_, keys) in self.parts.items()}
        )
        tables = wiring.signature._replace(out_arities=tuple(self.parts))
        self.light = LightLinear(tables, width, out_widths, width, unbiased)

        count = len(wiring.classes)
        std = xavier_std(width, count * attention_width)
        self.value_weight = nn.Parameter(std * torch.randn(count, attention_width, width))
        self.value_bias = nn.Parameter(torch.zeros(count, attention_width))
        self.out_weight = nn.Parameter(std * torch.randn(count, attention_width, width))
        self.out_bias = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(dropout)

    def prepare(self, structure: Structure) -> None:
        self.light.prepare(structure, self.wiring.queries)
        self.light.prepare(structure.without_outputs(), self.wiring.keys)
        self.plan(structure)

    def plan(self, structure: Structure) -> KernelPlan | SoftmaxPlan:
        build = plan_kernel if self.wiring.kernel else plan_softmax
        return structure.once(self.wiring, lambda: build(self.wiring, structure))

    def forward(self, x: SparseTensor, projection: Tensor | None) -> SparseTensor:
        wiring = self.wiring
        plan = self.plan(x.structure)
        if x.structure.outputs is None:
            at_outputs = at_inputs = self._light_parts(x)
        else:
            at_outputs = self._light_parts(x, wiring.queries)
            at_inputs = self._light_parts(x.without_outputs(), wiring.keys)
        skips, queries = ({a: at_outputs[a][part] for a in wiring.queries} for part in (0, 1))
        keys = [at_inputs[arity][2] for arity in wiring.keys]
        values = [
            F.linear(x.tables[a], self._of(cs, self.value_weight), self._of(cs, self.value_bias))
            for a, cs in wiring.values.items()
        ]
        query, key, value = map(self._as_rows, (queries.values(), keys, values))

        with _without_autocast(query.device.type):
            if isinstance(plan, SoftmaxPlan):
                attended = softmax_attention(query, key, value, plan)
            elif projection is None:
                raise ValueError("kernel attention needs a projection")
            else:
                attended = kernel_attention(query, key, value, plan, projection)

        sizes = [queries[arity].numel() for arity in wiring.queries]
        pieces = self.dropout(attended).flatten().split(sizes)
        return SparseTensor(
            {
                arity: skips[arity]
                + F.linear(piece.view_as(queries[arity]), self._of(cs, self.out_weight).T)
                + self.out_bias
                for (arity, cs), piece in zip(wiring.queries.items(), pieces, strict=True)
            },
            x.structure.target,
        )

    def _light_parts(
        self, x: SparseTensor, arities: Container[int] | None = None
    ) -> dict[int, tuple[Tensor, ...]]:
        """arity -> skip [E, C], queries [E, classes × W], keys [E, classes × W]"""
        tables = self.light(x, arities).tables
        return {arity: table.split(self.parts[arity], dim=1) for arity, table in tables.items()}

    def _of(self, classes: list[EquivalenceClass], parameter: Tensor) -> Tensor:
        """[all classes, W, ...] -> [these classes × W, ...]"""
        blocks = parameter.unbind()
        return torch.cat([blocks[self.wiring.classes.index(c)] for c in classes])

    def _as_rows(self, tables: Iterable[Tensor]) -> Tensor:
        """Each [E, classes × W] -> [rows, H, D], in fp32 or better: sums over a hub need it."""
        width = math.prod(self.head_shape)
        rows = torch.cat([table.reshape(table.numel() // width, width) for table in tables])
        return rows.unflatten(1, self.head_shape).to(torch.promote_types(rows.dtype, torch.float32))


def head_width(attention_width: int, heads: int) -> int:
    if not 0 < heads <= attention_width or attention_width % heads:
        raise ValueError(f"a width of {attention_width} cannot be cut into {heads} heads")
    return attention_width // heads


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type, enabled=False) if available else nullcontext()

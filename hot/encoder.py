"""The encoder layer Enc(k→l), and an encoder that goes through a list of orders."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from hot.attention import Attention
from hot.classes import arities_of
from hot.features import Projection
from hot.linear import LightLinear
from hot.structure import Structure
from hot.tensor import SparseTensor
from hot.wiring import Wiring


class EncoderLayer(nn.Module):
    """Enc(k→l). Attention into a graph (l = 0) is softmax, whatever `kernel` says.

    With `shared_projection` the layer holds no Ω of its own, and `forward` must be given one.
    """

    def __init__(
        self,
        in_order: int,
        out_order: int,
        width: int,
        *,
        attention_width: int,
        heads: int,
        mlp_width: int | None = None,
        kernel: bool = True,
        dropout: float = 0.0,
        shared_projection: bool = False,
    ) -> None:
        super().__init__()
        if in_order < 1 or out_order < 0:
            raise ValueError(f"no layer goes from order {in_order} to order {out_order}")
        outputs, mlp_width = arities_of(out_order), mlp_width or width
        wiring = Wiring(arities_of(in_order), outputs, kernel and out_order > 0)
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(wiring, width, attention_width, heads, dropout)
        self.norm2 = nn.LayerNorm(width)
        self.mlp1 = LightLinear(outputs, width, dict.fromkeys(outputs, mlp_width))
        self.mlp2 = LightLinear(outputs, mlp_width, dict.fromkeys(outputs, width))
        self.dropout = nn.Dropout(dropout)
        has_projection = wiring.kernel and not shared_projection
        self.projection = Projection(attention_width // heads) if has_projection else None

    def forward(self, x: SparseTensor, projection: Tensor | None = None) -> SparseTensor:
        if projection is None and self.projection is not None:
            projection = self.projection()
        h: SparseTensor = self.attention(x.map(self.norm1), projection)
        hidden = self.mlp1(h.map(self.norm2)).map(F.gelu)
        return h.plus(self.mlp2(hidden).map(self.dropout))


class Encoder(nn.Module):
    """A light input map, a layer for each step in `orders`, a norm and a linear map.

    `orders=[2, 2, 2, 0]` is two 2→2 layers and a read-out into the graph. The read-out may have
    its own attention width and heads.
    """

    def __init__(
        self,
        orders: Sequence[int],
        in_width: int,
        width: int,
        out_width: int,
        *,
        attention_width: int,
        heads: int,
        readout_width: int | None = None,
        readout_heads: int | None = None,
        mlp_width: int | None = None,
        kernel: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        inputs = arities_of(orders[0])
        self.input = LightLinear(inputs, in_width, dict.fromkeys(inputs, width))
        self.dropout = nn.Dropout(dropout)
        self.projection = Projection(attention_width // heads) if kernel else None
        self.layers = nn.ModuleList(
            EncoderLayer(
                in_order,
                out_order,
                width,
                attention_width=attention_width if out_order else readout_width or attention_width,
                heads=heads if out_order else readout_heads or heads,
                mlp_width=mlp_width,
                kernel=kernel,
                dropout=dropout,
                shared_projection=True,
            )
            for in_order, out_order in pairwise(orders)
        )
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, out_width)

    def prepare(self, structure: Structure) -> None:
        """Builds every index that `forward` needs, so that a loader can do it ahead of the step."""
        for module in self.modules():
            if isinstance(module, LightLinear):
                module.prepare(structure)
            elif isinstance(module, Attention):
                module.plan(structure)

    def forward(self, x: SparseTensor) -> SparseTensor:
        projection = None if self.projection is None else self.projection()
        x = self.input(x).map(self.dropout)
        for layer in self.layers:
            x = layer(x, projection)
        return x.map(self.norm).map(self.output)

"""The encoder that `model.kind` names."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from hot import Encoder, EquivariantMLP, Structure
from hot.classes import Order
from hot.lean import LeanEncoder
from pipeline.model_settings import ModelSettings
from preprocess.errors import UserError
from preprocess.own_code import is_own, own_class

_LAYER_SIZES = {"width", "mlp_width", "attention_width", "heads", "dropout"}


def build_encoder(size: ModelSettings, orders: Sequence[Order]) -> nn.Module:
    """From a `SparseTensor` of the model's width to another."""
    if size.kind == "mlp":
        return EquivariantMLP(orders, size.width, size.width, None, dropout=size.dropout)
    if size.kind == "lean":
        assert [*orders] == [2] * (size.layers + 1) + [0]
        return LeanEncoder(size.layers, **size.model_dump(include=_LAYER_SIZES))
    sizes: dict[str, Any] = size.model_dump(
        include={*_LAYER_SIZES, "readout_width", "readout_heads"}
    )
    sizes |= {"in_width": size.width, "out_width": None, "kernel": size.attention == "kernel"}
    if not is_own(size.kind):
        return Encoder(orders, **sizes)
    try:
        return own_class(size.kind, nn.Module)(orders, **sizes | size.options)
    except (TypeError, ValueError) as error:
        raise UserError(f"{size.kind} cannot be built: {error}") from error


def prepare_encoder(encoder: nn.Module, structure: Structure) -> None:
    """The lean one has no indices, and a user's own may leave them to `forward`."""
    if prepare := getattr(encoder, "prepare", None):
        prepare(structure)

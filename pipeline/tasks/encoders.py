"""Builds the encoder that `model.kind` names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from hot import Encoder, EquivariantMLP, Structure
from hot.classes import Order
from hot.composition import CompositionEncoder
from hot.lean import LeanEncoder
from pipeline.config.model import ModelSettings
from preprocess.common.errors import UserError
from preprocess.common.user_code import is_user_class, user_class
from preprocess.sources.graphs.rows import count_members, in_batches

_LAYER_KEYS = {"width", "mlp_width", "attention_width", "heads", "dropout"}
COMPOSITION_KEYS = {"width", "mlp_width", "pair_width", "hops", "max_paths", "dropout"}
ROWS_FOR_SCALES, ROWS_FOR_WALKS = 2**16, 512


def build_encoder(config: ModelSettings, orders: Sequence[Order]) -> nn.Module:
    """The encoder maps a `SparseTensor` of the model's width to another of that width."""
    if config.kind == "mlp":
        return EquivariantMLP(orders, config.width, config.width, None, dropout=config.dropout)
    if config.kind == "lean":
        assert [*orders] == [2] * (config.layers + 1) + [0]
        return LeanEncoder(config.layers, **config.model_dump(include=_LAYER_KEYS))
    if config.kind == "composition":
        return CompositionEncoder(config.layers, **config.model_dump(include=COMPOSITION_KEYS))
    kwargs = config.model_dump(include={*_LAYER_KEYS, "readout_width", "readout_heads"})
    kwargs |= {"in_width": config.width, "out_width": None, "kernel": config.attention == "kernel"}
    if not is_user_class(config.kind):
        return Encoder(orders, **kwargs)
    try:
        return user_class(config.kind, nn.Module)(orders, **kwargs | config.options)
    except (TypeError, ValueError) as error:
        raise UserError(f"{config.kind} cannot be built: {error}") from error


def prepare_encoder(encoder: nn.Module, structure: Structure) -> None:
    """Builds its indices, if it has `prepare`: the lean encoder has not, and a user's need not."""
    if prepare := getattr(encoder, "prepare", None):
        prepare(structure)


def fit_encoder(
    encoder: nn.Module, rows: pa.Table, structure_of: Callable[[pa.Table], Structure]
) -> dict[str, Any]:
    """Fits the scales of a composition encoder to training rows. Gives what the spec records."""
    if not isinstance(encoder, CompositionEncoder):
        return {}
    rows = rows[:ROWS_FOR_SCALES]
    sample = rows.take(np.random.RandomState(0).permutation(len(rows))[:ROWS_FOR_WALKS])
    encoder.fit(structure_of(next(in_batches(sample))))
    large = rows.filter(2 * count_members(rows) > encoder.max_paths)  # No other can be capped.
    indices = (encoder.prepare(structure_of(part)) for part in in_batches(large))
    return {"capped_nodes": sum(int(index.is_capped.sum()) for index in indices)}


def encoder_remarks(spec: dict[str, Any], split: str) -> list[str]:
    if split != "valid" or not (count := spec.get("capped_nodes")):
        return []
    config = spec["architecture"]
    return [
        f"model.max_paths={config['max_paths']} capped the pairs of {count:,} training nodes, at "
        f"or near hubs, at fewer than model.hops={config['hops']} hops. A higher cap costs time "
        "and memory."
    ]

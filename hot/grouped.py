"""Attention of query rows over groups of member rows: the only arithmetic that attention has.

Shape letters: Q queries, K keys, V members, P pairs, T tiles or blocks, S rows of one, H heads,
D channels of a head, M random features.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.features import FeatureMap, feature_map
from hot.pairwise import pair_products, pair_totals
from hot.plan import FusedPlan, KernelPlan, Plan, SoftmaxPlan, Summaries


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    projection: Tensor | None,
    phi: FeatureMap = feature_map,
) -> Tensor:
    """[Q, H, D], [K, H, D], [V, H, D], Ω [M, D] -> [Q, H, D]. Sums over a hub need fp32."""
    if isinstance(plan, FusedPlan) and projection is not None:
        from hot.fused import fused_kernel_attention  # It needs Triton.

        indices = *plan.queries, *plan.members, plan.keys
        return fused_kernel_attention(query, key, value, projection, *indices)
    wide = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in (query, key, value)]
    with _without_autocast(query.device.type):
        if isinstance(plan, SoftmaxPlan):
            return _softmax_attention(wide[0], wide[1], wide[2], plan).to(query.dtype)
        if isinstance(plan, KernelPlan) and projection is not None:
            attended = _kernel_attention(
                wide[0], wide[1], wide[2], plan, lambda u: phi(u, projection)
            )
            return attended.to(query.dtype)
    raise ValueError("kernel attention needs a projection")


def _softmax_attention(query: Tensor, key: Tensor, value: Tensor, plan: SoftmaxPlan) -> Tensor:
    pairs, blocks = plan
    logits = pair_products(query, key, pairs.query, pairs.key) * query.shape[-1] ** -0.5
    peak = logits.new_zeros(query.shape[:2]).scatter_reduce(
        0, pairs.query[:, None].expand_as(logits), logits.detach(), "amax", include_self=False
    )
    weights = (logits - peak[pairs.query]).exp()
    totals = pair_totals(weights, _with_ones(value), pairs.member, pairs.query, len(query))
    attended = _normalise(totals)
    for block in blocks:  # The dense path, through torch's fused attention.
        tiles = _tiled(query, block.queries), _tiled(key, block.keys), _tiled(value, block.members)
        dense = F.scaled_dot_product_attention(*tiles, block.mask[:, None])
        attended = _add_tiles(attended, dense, block.queries, block.is_real)
    return attended


def _kernel_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: KernelPlan, phi: Callable[[Tensor], Tensor]
) -> Tensor:
    pairs, summaries = plan
    value = _with_ones(value)
    if pairs is None:
        totals = value.new_zeros(len(query), *value.shape[1:])
    else:
        features = phi(query), phi(key)
        weights = pair_products(*features, pairs.query, pairs.key)
        totals = pair_totals(weights, value, pairs.member, pairs.query, len(query))
    if summaries is not None:
        summarised = _summary_totals(query, key, value, summaries, phi)
        totals = _add_tiles(totals, summarised, summaries.queries.rows, summaries.queries.is_real)
    return _normalise(totals)


def _summary_totals(
    query: Tensor, key: Tensor, value: Tensor, plan: Summaries, phi: Callable[[Tensor], Tensor]
) -> Tensor:
    """Takes Σ φ(k) valueᵀ once a group, and reads it from each query. -> [T, H, S, D + 1]"""
    values = _tiled(value, plan.members.rows) * plan.members.is_real[:, None, :, None]
    parts = values.mT @ phi(_tiled(key, plan.keys))  # [T, H, D + 1, M]
    summary = parts.new_zeros(plan.num_groups, *parts.shape[1:])
    summary = summary.index_add(0, plan.members.group, parts).index_select(0, plan.queries.group)
    return phi(_tiled(query, plan.queries.rows)) @ summary.mT


def _tiled(table: Tensor, rows: Tensor) -> Tensor:
    """[rows, H, C], [T, S] -> [T, H, S, C]"""
    return (
        table.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2).contiguous()
    )


def _add_tiles(table: Tensor, tiles: Tensor, rows: Tensor, is_real: Tensor) -> Tensor:
    """[Q, H, C] + [T, H, S, C] at the real ones of `rows` [T, S]"""
    tiles = tiles.transpose(1, 2).flatten(0, 1) * is_real.flatten()[:, None, None]
    return table.index_add(0, rows.flatten(), tiles)


def _with_ones(value: Tensor) -> Tensor:
    """A channel of ones makes the weighted total carry the sum of the weights too."""
    return F.pad(value, (0, 1), value=1.0)


def _normalise(totals: Tensor) -> Tensor:
    """[Q, H, D + 1] -> [Q, H, D]; zero for a query with no member."""
    weighted, weight = totals.split([totals.shape[-1] - 1, 1], dim=-1)
    return weighted * (weight + (weight == 0)).reciprocal()


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    return nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)

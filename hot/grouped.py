"""Attention of query rows over groups of member rows: the only arithmetic that attention has.

Shape letters: Q queries, K keys, V members, P pairs, T tiles, S rows of a tile, H heads,
D channels of a head, M random features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.features import feature_map
from hot.plan import KernelPlan, Pairs, Summaries


def softmax_attention(query: Tensor, key: Tensor, value: Tensor, pairs: Pairs) -> Tensor:
    """[Q, H, D], [K, H, D], [V, H, D] -> [Q, H, D]"""
    logits = _pair_products(query, key, pairs) * query.shape[-1] ** -0.5
    peak = logits.new_zeros(query.shape[:2]).scatter_reduce(
        0, pairs.query[:, None].expand_as(logits), logits.detach(), "amax", include_self=False
    )
    weights = (logits - peak[pairs.query]).exp()
    return _normalise(_pair_totals(weights, _with_ones(value), pairs, len(query)))


def kernel_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: KernelPlan, projection: Tensor
) -> Tensor:
    """[Q, H, D], [K, H, D], [V, H, D], Ω [M, D] -> [Q, H, D]"""
    query, key = feature_map(query, projection), feature_map(key, projection)
    value = _with_ones(value)
    totals = _pair_totals(_pair_products(query, key, plan.pairs), value, plan.pairs, len(query))
    summarised = _summary_totals(query, key, value, plan.summaries)
    return _normalise(totals.index_add(0, plan.summaries.queries.rows.flatten(), summarised))


def _with_ones(value: Tensor) -> Tensor:
    """A channel of ones makes the weighted total carry the sum of the weights too."""
    return F.pad(value, (0, 1), value=1.0)


def _normalise(totals: Tensor) -> Tensor:
    """[Q, H, D + 1] -> [Q, H, D]; zero for a query with no member."""
    weighted, weight = totals.split([totals.shape[-1] - 1, 1], dim=-1)
    return weighted / (weight + (weight == 0))


def _pair_products(query: Tensor, key: Tensor, pairs: Pairs) -> Tensor:
    """-> [P, H]"""
    return (query.index_select(0, pairs.query) * key.index_select(0, pairs.key)).sum(-1)


def _pair_totals(weights: Tensor, value: Tensor, pairs: Pairs, num_queries: int) -> Tensor:
    """[P, H], [V, H, D + 1] -> [Q, H, D + 1]"""
    weighted = weights[..., None] * value.index_select(0, pairs.member)
    return value.new_zeros(num_queries, *value.shape[1:]).index_add(0, pairs.query, weighted)


def _summary_totals(query: Tensor, key: Tensor, value: Tensor, plan: Summaries) -> Tensor:
    """Takes Σ φ(k) valueᵀ once a group, and reads it from each query. -> [T S, H, D + 1]"""

    def tiled(table: Tensor, rows: Tensor) -> Tensor:
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    values = tiled(value, plan.members.rows) * plan.members.is_real[..., None, None]
    parts = torch.einsum("tshm,tshd->thmd", tiled(key, plan.keys), values)
    summary = parts.new_zeros(plan.num_groups, *parts.shape[1:])
    summary = summary.index_add(0, plan.members.group, parts).index_select(0, plan.queries.group)
    totals = torch.einsum("tshm,thmd->tshd", tiled(query, plan.queries.rows), summary)
    return (totals * plan.queries.is_real[..., None, None]).flatten(0, 1)

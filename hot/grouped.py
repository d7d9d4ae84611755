"""Attention of query rows over groups of member rows: the only arithmetic that attention has.

Shape letters: Q queries, K keys, V members, P pairs, T tiles, S rows of a tile, H heads,
D channels of a head, M random features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hot.features import feature_map
from hot.plan import Blocks, KernelPlan, Pairs, SoftmaxPlan, Summaries


def softmax_attention(query: Tensor, key: Tensor, value: Tensor, plan: SoftmaxPlan) -> Tensor:
    """[Q, H, D], [K, H, D], [V, H, D] -> [Q, H, D]"""
    pairs, blocks = plan
    logits = _pair_products(query, key, pairs) * query.shape[-1] ** -0.5
    peak = logits.new_zeros(query.shape[:2]).scatter_reduce(
        0, pairs.query[:, None].expand_as(logits), logits.detach(), "amax", include_self=False
    )
    weights = (logits - peak[pairs.query]).exp()
    attended = _normalise(_pair_totals(weights, _with_ones(value), pairs, len(query)))
    if blocks is None:
        return attended
    return attended.index_add(0, blocks.queries, _attend_in_blocks(query, key, value, blocks))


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


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Tensor:
    """The dense path, through torch's fused attention. -> [blocks' query rows, H, D]"""

    def cut(table: Tensor, rows: Tensor, side: int) -> list[Tensor]:
        """-> for each shape, [blocks, H, rows of a block, D]"""
        shapes = [(len(mask), mask.shape[side]) for mask in blocks.masks]
        parts = table.index_select(0, rows).split([count * length for count, length in shapes])
        return [
            p.unflatten(0, shape).transpose(1, 2) for p, shape in zip(parts, shapes, strict=True)
        ]

    sides = cut(query, blocks.queries, 1), cut(key, blocks.keys, 2), cut(value, blocks.members, 2)
    attended = [
        F.scaled_dot_product_attention(q, k, v, mask[:, None]).transpose(1, 2).flatten(0, 1)
        for q, k, v, mask in zip(*sides, blocks.masks, strict=True)
    ]
    return torch.cat(attended) * blocks.is_real[:, None, None]

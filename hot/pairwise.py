"""Sums over listed pairs of rows. Each of the two operations is the other's derivative.

They keep the tables for the backward pass, and not a gathered copy for each pair.

Shape letters: P pairs, R rows, H heads, C channels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hot.cpu import cache_sized


class _Products(Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
        products = [
            left.index_select(0, lefts).mul_(right.index_select(0, rights)).sum(-1)
            for lefts, rights in cache_sized(left, left_rows, right_rows)
        ]
        return torch.cat(products)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        left, right, left_rows, right_rows = ctx.saved_tensors
        of_left = pair_totals(gradients[0], right, right_rows, left_rows, len(left))
        of_right = pair_totals(gradients[0], left, left_rows, right_rows, len(right))
        return of_left, of_right, None, None


class _Totals(Function):
    @staticmethod
    def forward(weights: Tensor, table: Tensor, rows: Tensor, into: Tensor, count: int) -> Tensor:
        totals = table.new_zeros(count, *table.shape[1:])
        for factors, sources, targets in cache_sized(table, weights[..., None], rows, into):
            totals.index_add_(0, targets, table.index_select(0, sources).mul_(factors))
        return totals

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, table, rows, into = ctx.saved_tensors
        of_weights = pair_products(gradients[0], table, into, rows)
        return of_weights, pair_totals(weights, gradients[0], into, rows, len(table)), *[None] * 3


def pair_products(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """[R, H, C] twice, [P] twice -> [P, H] dot products."""
    return _Products.apply(left, right, left_rows, right_rows)


def pair_totals(weights: Tensor, table: Tensor, rows: Tensor, into: Tensor, count: int) -> Tensor:
    """[P, H], [R, H, C], [P] twice -> [count, H, C]: weighted `rows`, added up at `into`."""
    return _Totals.apply(weights, table, rows, into, count)

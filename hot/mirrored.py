"""The map of an edge and of its reverse, with two products for the pair in place of four.

The sum of the two directions and their difference are each mapped once.

Shape letters: E edges, P pairs, I input channels, O output channels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hot.cpu import linear, weight_gradient


def self_and_reverse(edges: Tensor, weight: Tensor, num_pairs: int) -> Tensor:
    """[E, I], [2 O, I] -> [E, O]"""
    own, reverse = weight.chunk(2)
    weights = (own + reverse) / 2, (own - reverse) / 2
    if len(edges) == 2 * num_pairs:
        return _MirroredLinear.apply(edges, *weights)
    paired, one_way = edges.split([2 * num_pairs, len(edges) - 2 * num_pairs])
    return torch.cat([_MirroredLinear.apply(paired, *weights), linear(one_way, own)])


class _MirroredLinear(Function):
    """Keeps the edges for the backward pass, as other maps do, and not the sum and difference."""

    @staticmethod
    def forward(edges: Tensor, shared: Tensor, opposed: Tensor) -> Tensor:
        total, difference = _unmixed(edges)
        return _mixed(linear(total, shared), linear(difference, opposed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        # Under autocast the gradient has the type that the products had.
        edges, shared, opposed = (saved.to(gradients[0].dtype) for saved in ctx.saved_tensors)
        (total, difference), (of_total, of_difference) = _unmixed(edges), _unmixed(gradients[0])
        of_edges = _mixed(linear(of_total, shared.T), linear(of_difference, opposed.T))
        of_shared = weight_gradient(total, shared, of_total)
        return of_edges, of_shared, weight_gradient(difference, opposed, of_difference)


def _unmixed(edges: Tensor) -> tuple[Tensor, Tensor]:
    """[2 P, I] -> the two halves' sum and difference, each [P, I]."""
    forth, back = edges.tensor_split(2)
    return forth + back, forth - back


def _mixed(first: Tensor, second: Tensor) -> Tensor:
    """[P, O] twice -> [2 P, O]: their sum, then their difference."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():  # Neither can follow `out`.
        return torch.cat([first + second, first - second])
    edges = first.new_empty(2 * len(first), first.shape[1])
    torch.add(first, second, out=edges[: len(first)])
    torch.sub(first, second, out=edges[len(first) :])
    return edges

"""The kernels as functions with gradients. `hot/operators.py` defines what each computes.

A step makes hundreds of calls on small tables, so this file keeps each call's Python short.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hot.native import Kernel

Gradients = tuple[Tensor | None, ...]

_TABLE, _ABSENT = "6q", (0, -1, 0, 0, 0, 0)  # `Table` in common.h
_FEW_ROWS = 512
_MATMUL = Kernel("matmul", "18qddq")
_SUM_PRODUCTS = Kernel("sum_products", 3 * _TABLE + "dq")
_ACTIVATE, _SUM_ACTIVATED = (Kernel(n, 5 * _TABLE + "q") for n in ("activate", "sum_activated"))
_SWIGLU, _NORM = (Kernel(name, 3 * _TABLE + "q") for name in ("swiglu", "norm"))
_DROPOUT = Kernel("dropout", 3 * _TABLE + "dqq")


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(f"expected {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def _run(kernel: Kernel, tables: list[tuple[Tensor | None, Tensor | None]], *rest: float) -> None:
    """Each table comes with its optional index."""
    fields, copies = list[int](), []  # Copies must outlive the call.
    for rows, index in tables:
        if rows is None:
            fields += _ABSENT
            continue
        (count, width), (stride, gap) = rows.shape, rows.stride()
        if gap != 1:
            copies.append(rows := rows.contiguous())
            stride = width
        fields += _address(rows), count, width, stride
        if index is None:
            fields += 0, count
        else:
            copies.append(index := index.long().contiguous())
            fields += _address(index, torch.long), index.numel()
    kernel(*fields, *rest, torch.get_num_threads())


def matmul(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    """alpha a b + beta addend + bias, of matrices or of batches of them."""
    (*batch, m, depth), (*others, n) = a.shape, b.shape
    out = a.new_empty((*batch, m, n))
    fits = (addend is None or addend.shape == out.shape) and (bias is None or bias.shape == (n,))
    if not fits or others != [*batch, depth] or len(batch) > 1:
        raise ValueError(f"matmul: the shapes do not match, with {[*a.shape]} and {[*b.shape]}")
    if m > _FEW_ROWS and b.stride(-1) != 1:
        b = b.contiguous()  # The kernel would transpose it again for each block of rows.
    fields = [out.data_ptr()]
    for table in (a, b, addend := None if addend is None else addend.contiguous()):
        fields += (0, 0, 0, 0) if table is None else (_address(table), *(0, *table.stride())[-3:])
    fields.append(0 if bias is None else _address(bias := bias.contiguous()))
    _MATMUL(*fields, batch[0] if batch else 1, m, n, depth, alpha, beta, torch.get_num_threads())
    return out


def _saved(ctx: Any) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError("the C++ kernels have no second derivative; use fp64, or a GPU")
    return ctx.saved_tensors


class Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return matmul(rows, weight.t(), residual, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        (rows, weight), (gradient,), needs = _saved(ctx), gradients, ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs[0] else None,
            matmul(gradient.t(), rows) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
            gradient if needs[3] else None,
        )


def _sum_products(
    left: Tensor,
    of_left: Tensor | None,
    right: Tensor | None,
    of_right: Tensor | None,
    to: Tensor | None,
    count: int,
    scale: float = 1,
) -> Tensor:
    out = left.new_empty((count, left.shape[1]))
    _run(_SUM_PRODUCTS, [(out, to), (left, of_left), (right, of_right)], scale)
    return out


class SumProducts(Function):
    """Its three tables play symmetric parts, so each gradient is the same kernel."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        left, of_left, right, *indices, _, ctx.scale = arguments
        ctx.save_for_backward(None if right is None else left, of_left, right, *indices)
        ctx.count = left.shape[0]
        return _sum_products(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        (left, of_left, right, of_right, to), needs = _saved(ctx), ctx.needs_input_grad
        product = partial(_sum_products, gradients[0], to, scale=ctx.scale)
        for_left = product(right, of_right, of_left, ctx.count) if needs[0] else None
        for_right = product(left, of_left, of_right, right.shape[0]) if needs[2] else None
        # Autograd sums this over the channels, if `right` has only one.
        return for_left, None, for_right, None, None, None, None


def _activate(inputs: tuple[Tensor, ...], gradient: Tensor | None) -> Tensor:
    own, first, second, of_first, of_second = inputs
    out, gathered = own.new_empty(own.shape), [(first, of_first), (second, of_second)]
    _run(_ACTIVATE, [(out, None), (own, None), *gathered, (gradient, None)])
    return out


class Activate(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _activate(inputs, None)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        _, first, second, of_first, of_second = inputs = _saved(ctx)
        inner = _activate(inputs, *gradients)
        summed = partial(_sum_products, inner, None, None, None)
        return (
            inner,
            summed(of_first, first.shape[0]),
            summed(of_second, second.shape[0]),
            None,
            None,
        )


def _sum_activated(
    inputs: tuple[Any, ...], to: Tensor | None, count: int, gradient: Tensor | None = None
) -> Tensor:
    own, first, second, of_first, of_second = inputs
    if own is None:  # Its rows are then one row of zeros.
        own = first.new_zeros(1, first.shape[1]).expand(len(of_first), -1)
    out, gathered = (
        first.new_empty((count, first.shape[1])),
        [(first, of_first), (second, of_second)],
    )
    _run(_SUM_ACTIVATED, [(out, to), (own, None), *gathered, (gradient, of_first)])
    return out


class SumActivated(Function):
    """Each gradient computes the activations again, which is faster than storing them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _sum_activated(inputs, inputs[3], inputs[1].shape[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        *tables, of_first, of_second = inputs = _saved(ctx)
        parts = zip(tables, (None, of_first, of_second), ctx.needs_input_grad, strict=False)
        found = (
            _sum_activated(inputs, to, table.shape[0], *gradients) if is_needed else None
            for table, to, is_needed in parts
        )
        return *found, None, None


def _unary(kernel: Kernel, rows: Tensor, width: int, gradient: Tensor | None = None) -> Tensor:
    out = rows.new_empty((rows.shape[0], width))
    _run(kernel, [(out, None), (rows, None), (gradient, None)])
    return out


class SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _unary(_SWIGLU, both, both.shape[1] // 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (both,) = _saved(ctx)
        return _unary(_SWIGLU, both, both.shape[1], *gradients)


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _unary(_NORM, rows, rows.shape[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (rows,) = _saved(ctx)
        return _unary(_NORM, rows, rows.shape[1], *gradients)


def _dropout(rows: Tensor, residual: Tensor | None, share: float, seed: int) -> Tensor:
    out = rows.new_empty(rows.shape)
    _run(_DROPOUT, [(out, None), (rows, None), (residual, None)], share, seed)
    return out


class Dropout(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, residual: Tensor | None, share: float, seed: int) -> Tensor:
        ctx.draws = share, seed
        return _dropout(rows, residual, share, seed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        (gradient,), _ = gradients, _saved(ctx)
        for_residual = gradient if ctx.needs_input_grad[1] else None
        return _dropout(gradient, None, *ctx.draws), for_residual, None, None

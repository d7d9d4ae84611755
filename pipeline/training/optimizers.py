"""The optimizer that `train.optimizer` names.

Shape letters: K matrices of one shape, R rows, C columns.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hot.operators import batched_product
from pipeline.config.job import Recipe

LEAST_SIDE = 16  # A thinner matrix is an input or an output, whose directions are not alike.
MOMENTUM = 0.95
STEP_SIZE = 0.4  # The root mean square of a matrix's step, at a learning rate of 1.
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)


def build_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": 0.0, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), **options)
    return Muon(model, **options)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the matrices, and AdamW for the rest.

    `torch.optim.Muon` takes no 3-D weights, rounds to bf16, and would be a second optimizer, where
    DeepSpeed takes one.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model.parameters(), **options)
        tables = {
            m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        }
        self._by_shape = defaultdict[tuple[int, int], list[Tensor]](list)
        for p in model.parameters():
            if p.ndim > 1 and min(p.shape[-2:]) >= LEAST_SIDE and p not in tables:
                self._by_shape[p.shape[-2], p.shape[-1]].append(p)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for shape, same_shape in self._by_shape.items():
            if not (matrices := [matrix for matrix in same_shape if matrix.grad is not None]):
                continue
            directions = torch.cat([d.reshape(-1, *shape) for d in self._directions(matrices)])
            steps = orthogonalised(directions).flatten().split([m.numel() for m in matrices])
            if group["weight_decay"]:
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            size = group["lr"] * STEP_SIZE * max(shape) ** 0.5
            torch._foreach_sub_(matrices, [*map(Tensor.view_as, steps, matrices)], alpha=size)
            for matrix in matrices:
                matrix.grad = None  # So AdamW skips it.
        super().step()

    def _directions(self, matrices: list[Tensor]) -> Sequence[Tensor]:
        """The gradients with Nesterov momentum."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, MOMENTUM)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[K, R, C] with the same singular vectors, and singular values near 1 (Newton–Schulz)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT.contiguous()
    a, b, c = _POLYNOMIAL
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(_ITERATIONS):
        gram = batched_product(x, x.mT)
        x = batched_product(batched_product(gram, gram, gram, c, b), x, x, 1, a)
    return x

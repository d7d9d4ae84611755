"""Stacking: several learners train side by side, and validation gives each its share of the output.

Shape letters: K learners.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from preprocess.shards.columns import Array

MAX_SHARE = 2.0  # Shares need not sum to 1, so they also calibrate the logits.
LEAST_GAIN = 1.0  # in nats, as Akaike's criterion has for one more parameter


def equal_shares(count: int) -> Tensor:
    return torch.full([count], 1 / count)


class Fit(NamedTuple):
    shares: Tensor  # [K]
    cost: float  # in nats

    def beats(self, other: "Fit") -> bool:
        return self.cost + LEAST_GAIN < other.cost


def fit_shares(
    loss: Callable[[Tensor], Tensor], count: int, rows: int, left_out: Sequence[int] = ()
) -> Fit:
    """The non-negative shares that minimise `loss`, a sum over `rows` validation rows. With few
    rows they stay near equal."""

    @torch.enable_grad()
    def objective(given: Array) -> tuple[float, Array]:
        shares = torch.tensor(given, dtype=torch.float32, requires_grad=True)
        # The logarithm judges a gain against the loss that is left.
        total = rows / 2 * loss(shares).log1p() + (shares - 1 / count).square().sum()
        return total.item(), torch.autograd.grad(total, shares)[0].double().numpy()

    limits = np.where(np.isin(range(count), left_out), 0, MAX_SHARE)
    found = minimize(
        objective, limits.clip(max=1 / count), jac=True, bounds=np.c_[0 * limits, limits]
    )
    return Fit(torch.from_numpy(found.x).float(), found.fun)


def stacked(outputs: Tensor, shares: Tensor) -> Tensor:
    """[rows, K, W], [K] -> [rows, W]"""
    return (outputs * shares[:, None]).sum(1)


def with_stacked(outputs: Tensor, shares: Tensor) -> Tensor:
    """[rows, K, W], [K] -> [rows, 1 + K, W] the stacked output, and then each learner's"""
    return torch.cat([stacked(outputs, shares)[:, None], outputs], 1)


def share_remarks(spec: dict[str, Any], split: str) -> list[str]:
    if split != "valid" or "shares" not in spec:
        return []
    shares = ", ".join(f"{name} {share:.2f}" for name, share in spec["shares"].items())
    return [f"The learners' shares of the output are: {shares}."]

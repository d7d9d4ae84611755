"""The state of training, in a form that does not depend on workers or ZeRO stage."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Progress:
    step: int = 0  # finished steps, which fix the schedule and the loader's position
    best_step: int | None = None
    best_value: float | None = None


@dataclass(frozen=True)
class Snapshot:
    """Whole fp32 tensors on the CPU."""

    weights: dict[str, Tensor]  # the model's state_dict
    optimizer: dict[str, Tensor]  # "<parameter>/<key>", or "<key>" for a scalar such as the step

    def is_finite(self) -> bool:
        return all(t.isfinite().all() for t in [*self.weights.values(), *self.optimizer.values()])

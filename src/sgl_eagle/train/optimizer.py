"""The optimiser and its schedule: Muon or AdamW for the matrices, and AdamW for the norms."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sgl_eagle.train.settings import TrainSettings

# Keller Jordan's quintic Newton-Schulz iteration, which takes singular values near to 1.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def _newton_schulz(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    a, b, c = _COEFFICIENTS
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    x = x.T.contiguous() if tall else x
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal().add_(a)
        x = polynomial @ x
    return x.T.contiguous() if tall else x


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum, scaled to the RMS of AdamW's update.

    `torch.optim.Muon` always iterates in bf16, which is many times slower where bf16 is emulated.
    """

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(matrices, defaults)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["mean"] = torch.zeros_like(matrix)  # Checkpoints store this key.
            momentum_buffer = state["mean"].lerp_(matrix.grad, 1 - momentum)
            update = _newton_schulz(matrix.grad.lerp(momentum_buffer, momentum), self._dtype)
            matrix.mul_(1 - rate * group["weight_decay"])
            matrix.add_(update, alpha=-rate * 0.2 * max(matrix.shape) ** 0.5)


def make_optimizers(
    network: nn.Module, settings: TrainSettings, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    matrices = [p for p in network.parameters() if p.ndim == 2]
    norms = [p for p in network.parameters() if p.ndim == 1]
    rate, momentum, decay = settings.learning_rate, settings.momentum, settings.weight_decay
    return [
        Muon(matrices, dtype, lr=rate, momentum=momentum, weight_decay=decay)
        if settings.optimizer == "muon"
        else torch.optim.AdamW(matrices, rate, (momentum, 0.95), weight_decay=decay, fused=True),
        torch.optim.AdamW(norms, rate, betas=(0.9, 0.95), weight_decay=0),
    ]


def learning_rate(settings: TrainSettings, before: float, after: float) -> float:
    """Linear warmup and decay, for the step between two fractions of the run."""
    warmup = after / settings.warmup if settings.warmup else 1
    decay = (1 - before) / settings.cooldown if settings.cooldown else 1
    return settings.learning_rate * min(1, warmup, decay)

"""The learning rate schedule."""

import math
from dataclasses import dataclass


@dataclass
class Schedule:
    """For LambdaLR: returns the fraction of the peak rate that a step uses."""

    shape: str
    warmup: float
    steps: int

    def __call__(self, step: int) -> float:
        progress = min(1, (step + 0.5) / self.steps)
        if self.shape == "constant":
            return 1
        if progress < self.warmup:  # Adam's first moment estimates are noisy, so its first steps are small
            return progress / self.warmup
        remaining = (1 - progress) / (1 - self.warmup)  # decaying to zero lets the weights converge
        return remaining if self.shape == "linear" else math.sin(remaining * math.pi / 2) ** 2

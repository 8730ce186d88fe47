"""Temperature scaling, so that predictions of 80% confidence are correct 80% of the time."""

import math

import numpy as np

from lenet.inference.engines import compute_softmax


def fit_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    """Return the divisor of the logits that minimizes the Brier score.

    With cross-entropy, a few confident errors would make every other prediction underconfident.
    """
    targets = labels[:, None] == np.arange(logits.shape[1])

    def compute_loss(temperature: float) -> float:
        errors = np.square(compute_softmax(logits / temperature) - targets).sum(axis=1)
        return (errors * weights).sum() + 0.5 * math.log(temperature) ** 2  # a prior, for small sets

    coarse = min(np.geomspace(0.25, 4, 15), key=compute_loss)
    return float(min(coarse * np.geomspace(0.85, 1 / 0.85, 15), key=compute_loss))

"""Classification metrics, from probabilities and labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_MATRIX_CLASSES = 1000  # a larger confusion matrix is millions of zeros


@dataclass(frozen=True)
class Outcomes:
    """One value for each image."""

    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray
    ranks: np.ndarray  # of the true class; 1 is the likeliest

    def find_misclassified(self) -> np.ndarray:
        """Return their indices, the most confident first."""
        indices = np.flatnonzero(self.predictions != self.labels)
        return indices[np.argsort(-self.confidence[indices], kind="stable")]


def collect_outcomes(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Outcomes:
    """`batches` are probabilities and labels. With many classes, all of them together would be gigabytes."""
    rows = []
    for probabilities, labels in batches:
        ranks = (probabilities >= np.take_along_axis(probabilities, labels[:, None], 1)).sum(axis=1)
        rows.append((labels, probabilities.argmax(axis=1), probabilities.max(axis=1), ranks))
    return Outcomes(*(np.concatenate(column) for column in zip(*rows, strict=True)))


def is_imbalanced(counts: np.ndarray) -> bool:
    return bool(counts.max() > 1.5 * counts[counts > 0].min())


def convert_to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Invert softmax, up to each row's mean."""
    logits = np.log(probabilities.clip(1e-300))
    return logits - logits.mean(axis=1, keepdims=True)


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = 15) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy, by bin."""
    gaps = np.bincount(np.ceil(confidence * bin_count).astype(int), weights=confidence - is_correct)
    return float(np.abs(gaps).sum() / len(is_correct))


def compute_interval(accuracy: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval."""
    weight = 1.96**2 / count
    center = (accuracy + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return max(0, center - radius), min(1, center + radius)


def compute_metrics(outcomes: Outcomes, classes: Sequence[str], distinct_count: int) -> dict[str, Any]:
    """Copies of an image add no certainty, so the intervals use `distinct_count`."""
    labels = outcomes.labels
    class_count = len(classes)
    is_correct = outcomes.predictions == labels
    label_counts = np.bincount(labels, minlength=class_count)
    predicted_counts = np.bincount(outcomes.predictions, minlength=class_count)
    correct_counts = np.bincount(labels[is_correct], minlength=class_count)
    present = label_counts > 0
    balanced_accuracy = float((correct_counts[present] / label_counts[present]).mean())
    # The balanced accuracy has the variance of a plain accuracy on this many images.
    effective_count = present.sum() ** 2 / (1 / label_counts[present]).sum() * distinct_count / len(labels)
    chance = 1 / (present.sum() if present.sum() > 1 else class_count)

    def divide_by_class(numerators: np.ndarray, denominators: np.ndarray) -> dict[str, float | None]:
        return {
            name: float(a / b) if b else None
            for name, a, b in zip(classes, numerators, denominators, strict=True)
        }

    confusion = None
    if class_count <= MAX_MATRIX_CLASSES:  # rows are true classes, and columns predicted ones
        cells = np.bincount(labels * class_count + outcomes.predictions, minlength=class_count**2)
        confusion = cells.reshape(class_count, class_count).tolist()
    return {
        "accuracy": float(is_correct.mean()),
        "accuracy_interval": compute_interval(float(is_correct.mean()), distinct_count),
        "top5_accuracy": float((outcomes.ranks <= 5).mean()) if class_count >= 20 else None,
        "balanced_accuracy": balanced_accuracy,
        "guessing_accuracy": float(label_counts.max() / len(labels)),
        "beats_guessing": bool(compute_interval(balanced_accuracy, effective_count)[0] > chance),
        "calibration_error": compute_calibration_error(outcomes.confidence, is_correct),
        "test_pictures": len(labels),
        "classes": list(classes),
        "per_class_count": dict(zip(classes, label_counts.tolist(), strict=True)),
        "precision": divide_by_class(correct_counts, predicted_counts),
        "recall": divide_by_class(correct_counts, label_counts),
        "f1": divide_by_class(2 * correct_counts, label_counts + predicted_counts),
        "confusion_matrix": confusion,
    }

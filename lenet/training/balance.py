"""Training on imbalanced classes."""

import numpy as np

from lenet.data.dataset import Dataset
from lenet.errors import UserError
from lenet.text import format_list

MARGIN = 20  # logits, for a class of one image, divided by the number of classes
MAX_RARE_COUNT = 10


def check_rare_classes(data: Dataset) -> None:
    """Counts cannot tell a real rare class from a few mislabelled images, so raise UserError and ask."""
    splits = [data.train, data.test] if data.split_indices else [data.train]
    counts = np.bincount(np.concatenate([split.labels for split in splits]))
    typical_count = int(np.median(np.repeat(counts, counts)))  # of the median image's class
    rare_labels = np.flatnonzero((counts <= MAX_RARE_COUNT) & (10 * counts <= typical_count))
    notes = []
    for label in rare_labels[:20]:
        indices = [
            (split, index) for split in splits for index in np.flatnonzero(split.labels == label).tolist()
        ]
        images = (
            split.paths[index] if split.paths else f"{'train' if split is data.train else 'test'}[{index}]"
            for split, index in indices
        )
        notes.append(f"  {data.classes[label]} ({counts[label]}): {format_list(images)}")
    if notes:
        raise UserError(
            f"{len(rare_labels):,} class(es) have very few images, "
            f"where a typical one has {typical_count:,}:",
            *notes,
            "If they are mislabelled, correct them, or add --no-balance. "
            "If the classes are real, add --balance.",
        )


def compute_logit_adjustment(counts: np.ndarray, label_smoothing: float) -> np.ndarray:
    """Return the offsets for the training logits, so that the network need not learn the class priors."""
    # A class of few images overfits quickly, so it gets a further margin.
    priors = counts * np.exp(-MARGIN / len(counts) / np.sqrt(counts))
    return np.log((1 - label_smoothing) * priors / priors.sum() + label_smoothing / len(counts))

"""Measuring binary masks."""

import numpy as np


def get_border(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[1:-1, 0], pixels[1:-1, -1]])


def find_bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def measure_thickness(mask: np.ndarray) -> float:
    """Return twice the area divided by the perimeter, which for a pen stroke is its width."""
    area = np.count_nonzero(mask)
    neighbours = np.count_nonzero(mask[1:] & mask[:-1]) + np.count_nonzero(mask[:, 1:] & mask[:, :-1])
    return 2 * int(area) / max(int(4 * area - 2 * neighbours), 1)


def find_center(weights: np.ndarray, by_mass: bool) -> np.ndarray:
    """Return the row and column, measured from the image's top left corner."""
    if by_mass:
        return np.array(
            [np.average(np.arange(len(s)) + 0.5, weights=s) for s in (weights.sum(1), weights.sum(0))]
        )
    return np.array([(span.start + span.stop) / 2 for span in find_bounding_box(weights > 0)])

"""Foreground segmentation of a drawing or a photo.

Both methods return the subject's alpha (H×W, 0 to 1) and its colours (H×W×3).
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from lenet.images.geometry import find_bounding_box, get_border, measure_thickness
from lenet.images.preprocessing import LUMA


def resize_array(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(
        Image.fromarray(values.astype(np.float32)).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    )


def resize_longest_side(image: Image.Image, longest: int) -> np.ndarray:
    size = [max(4, round(side * longest / max(image.size))) for side in image.size]
    return np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR).convert("RGB"), np.float32)


def compute_center_distance(shape: tuple[int, ...]) -> np.ndarray:
    """Return 0 at the centre, and 1 half way along each edge."""
    return np.hypot(*np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"))


def segment_strokes(image: Image.Image, stroke: float) -> tuple[np.ndarray, np.ndarray]:
    """Segment dark or light pen strokes, dilated to the fraction `stroke` of their size."""
    colors = resize_longest_side(image, int(np.clip(max(image.size), 128, 480)))
    luma = ndimage.gaussian_filter(colors @ np.array(LUMA, np.float32), 0.7)
    window = max(luma.shape) // 3
    coarse = resize_array(luma, tuple(max(1, n * 36 // max(luma.shape)) for n in luma.shape))
    local_median = resize_array(ndimage.median_filter(coarse, 19, mode="mirror"), luma.shape)

    def segment_polarity(sign: int) -> tuple[float, np.ndarray]:
        # An opening removes all that is narrower than its window, and follows the edge of a shadow. The
        # median keeps the background inside a 0 from counting as a mark of the other colour.
        background = ndimage.grey_opening(sign * luma, window, mode="mirror")
        ink = np.minimum(sign * luma - background, sign * (luma - local_median)).clip(0)
        for axis in (0, 1):  # ruled lines run all the way across
            ink = ink - np.minimum(np.percentile(ink, 15, axis, keepdims=True), 0.6 * ink.max())
        score = 0.0
        mask = np.ones(ink.shape, bool)
        for level in (0.25, 0.4):  # roughly, and then by the strength of the subject's ink
            threshold = max(level * np.percentile(ink[mask], 99.99 if mask.all() else 98), 5)
            score, mask = select_main_components(ink > threshold, ink)
            if not score:
                break
        return score, mask

    mask = max(map(segment_polarity, (-1, 1)), key=lambda candidate: candidate[0])[1]
    if not mask.any():
        return mask.astype(np.float32), colors
    length = max(span.stop - span.start for span in find_bounding_box(mask))
    growth = max(0, (stroke * length - measure_thickness(mask)) / (2 - 2 * stroke))
    stroke_color = np.median(colors[mask], axis=0)
    distance = ndimage.distance_transform_edt(~np.pad(mask[find_bounding_box(mask)], int(growth) + 1))
    return (growth + 1 - distance).clip(0, 1), np.broadcast_to(stroke_color, (*distance.shape, 3))


def select_main_components(mask: np.ndarray, ink: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the score and mask of the strongest connected component and its neighbours."""
    labels, count = ndimage.label(ndimage.maximum_filter(mask, max(mask.shape) // 80 + 2))
    if not count:
        return 0, mask
    labels *= mask
    size = np.bincount(labels.ravel(), minlength=count + 1)[1:]
    strength, distance = (
        np.bincount(labels[mask], values[mask], count + 1)[1:] / size
        for values in (ink, compute_center_distance(mask.shape))
    )
    boxes = np.array([[r.start, c.start, r.stop, c.stop] for r, c in ndimage.find_objects(labels)])
    lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    at_edge = (boxes[:, :2] == 0).any(axis=1) | (boxes[:, 2:] == mask.shape).any(axis=1)
    scores = strength * np.sqrt(size) * np.exp(-(distance**2)) * np.where(at_edge, 0.15, 1)
    best = scores.argmax()
    gaps = np.maximum(boxes[:, :2] - boxes[best, 2:], boxes[best, :2] - boxes[:, 2:]).max(axis=1)
    # A lifted pen leaves a gap, as at the top of a 5.
    selected = (scores > 0.2 * scores[best]) & (gaps < 0.4 * np.maximum(lengths, lengths[best]))
    return scores[best], np.concatenate([[False], selected & (at_edge <= at_edge[best])])[labels]


def segment_object(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Segment an object by iteratively fitting colour histograms of the foreground and the border."""
    colors = resize_longest_side(image, 112)
    luma = colors @ np.array(LUMA, np.float32)
    # Shadows change brightness far more than hue, so brightness gets the coarser bins.
    axes = [luma / 27, *((colors[..., i] - luma).clip(-90, 90) / 8 + 14 for i in (0, 2))]
    shape = (11, 29, 29)
    bins = np.ravel_multi_index([axis.round().astype(int) for axis in axes], shape)

    def compute_log_likelihood(weights: np.ndarray) -> np.ndarray:
        """For each pixel, the log of how common its colour is among the weighted ones."""
        counts = np.bincount(bins.ravel(), weights.ravel(), np.prod(shape)).reshape(shape)
        return np.log(ndimage.gaussian_filter(counts / (counts.sum() + 1e-9), 0.8).ravel()[bins] + 1e-4)

    distance = compute_center_distance(luma.shape)
    border_mask = np.ones(luma.shape, bool)
    width = max(1, min(luma.shape) // 25)
    border_mask[width:-width, width:-width] = False
    border_likelihood = compute_log_likelihood(border_mask)
    inside = (border_likelihood < np.percentile(border_likelihood[border_mask], 10)) * np.exp(
        -2 * distance**2
    )
    outside = border_mask
    for _ in range(4):  # each iteration refines both histograms
        log_odds = (compute_log_likelihood(inside) - compute_log_likelihood(outside)).clip(-4, 4) + 1.5 * (
            0.45 - distance
        )
        inside = ndimage.gaussian_filter(log_odds, 0.8) > 0
        outside = border_mask | ~inside
    labels, _ = ndimage.label(ndimage.binary_opening(ndimage.binary_fill_holes(inside)))
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    return (sizes > 0.3 * sizes.max())[labels].astype(np.float32), colors


def compute_shading(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return an even intensity from 0 to 1 for the whole object, which keeps its local contrast."""
    if not alpha.any():
        return alpha
    luma = colors @ np.array(LUMA, np.float32)
    object_values = luma[alpha > 0]
    # Whether the subject is lighter or darker than the background.
    polarity = np.sign(np.median(object_values) - np.median(get_border(luma)))
    return (0.7 + 0.25 * polarity * (luma - np.median(object_values)) / (object_values.std() + 10)).clip(
        0.15, 1
    )

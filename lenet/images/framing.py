"""Framing: normalizing a subject's polarity, size and position to those of the training images.

A network trained on white digits, centred on black, misclassifies a black digit in a corner.
"""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from lenet.images.decode import ImageLike, open_image, read_pixels
from lenet.images.geometry import find_bounding_box, find_center, get_border, measure_thickness
from lenet.images.preprocessing import THUMBNAIL, Preprocessing
from lenet.logs import logger

GRID_SIZE = THUMBNAIL.size  # a frame is measured at this size, whatever the network's input size
MAX_GAIN = 1.6  # how much brighter or dimmer a background may be, and still be the same one
# In pixels. Nine in ten training images must be within these.
MAX_DEVIATION = {
    "size": 5,
    "row": 2.5,
    "column": 2.5,
}

ASPECT_BANDWIDTH = 0.25  # aspect ratios count as alike when their logs are about this close

Percentiles = list[float]  # a value's percentiles in the training set: 0, 5, ... 100


def measure_subject(pixels: np.ndarray, background: list[float], by_mass: bool) -> dict[str, float]:
    contrast = np.maximum.reduce([np.abs(pixels[..., i] - np.float32(background[i])) for i in range(3)])
    mask = contrast >= 0.2 * contrast.max()
    row, column = find_center((contrast + 1e-3) * mask, by_mass)
    height, width = (span.stop - span.start for span in find_bounding_box(mask))
    return {
        "plain": float((get_border(contrast) <= 12).mean()),  # the fraction of the border that is background
        "size": max(height, width),
        "aspect": width / height,
        "row": row,
        "column": column,
        "thickness": measure_thickness(contrast >= 0.5 * contrast.max()),
        "bulk": measure_thickness(mask),  # includes faint parts, so a striped shirt is not taken for strokes
        "contrast": float(contrast.max()),
    }


@dataclass(frozen=True)
class Frame:
    """The statistics of a training set whose subjects have one size and position, on a plain background."""

    background: list[float]  # red, green and blue
    grey: bool
    by_mass: bool  # is the subject centred by its mass, as in MNIST, or by the box around it?
    ranges: dict[str, Percentiles]  # of what `measure_subject` returns

    @staticmethod
    def estimate_from(pixels: np.ndarray) -> "Frame | None":
        thumbnails = THUMBNAIL.resize_images(pixels)
        edges = np.stack([get_border(image) for image in thumbnails]).astype(np.float32)
        background = np.median(edges, axis=(0, 1)).tolist()
        if np.percentile((np.abs(edges - background).max(axis=2) <= 12).mean(axis=1), 15) < 0.4:
            return None

        def build_candidate(by_mass: bool) -> tuple[float, Frame]:
            rows = [measure_subject(image, background, by_mass) for image in thumbnails]
            values = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
            deviations = {key: np.abs(v - np.median(v)) for key, v in values.items()}
            # Where size or position varies, it may be what tells the classes apart.
            variability = max(
                np.percentile(deviations[key], 90) / limit for key, limit in MAX_DEVIATION.items()
            )
            ranges = {key: np.percentile(v, range(0, 101, 5)).tolist() for key, v in values.items()}
            frame = Frame(background, bool((thumbnails == thumbnails[..., :1]).all()), by_mass, ranges)
            drift = deviations["row"].mean() + deviations["column"].mean()
            return (drift if variability <= 1 and frame.get_median("contrast") > 40 else np.inf), frame

        drift, frame = min(map(build_candidate, (False, True)), key=lambda pair: pair[0])
        return frame if drift < np.inf else None

    def get_median(self, key: str) -> float:
        return float(np.median(self.ranges[key]))

    def adjust_aspect(self, aspect: float) -> float:
        """Return the mean of the training set's aspect ratios that are near this one.

        A shirt laid flat is far wider than one in a catalogue, and would pass for a bag.
        """
        log_aspects = np.log(self.ranges["aspect"][1:-1])
        weights = np.exp(-0.5 * ((log_aspects - np.log(aspect)) / ASPECT_BANDWIDTH) ** 2)
        # Its own counts a little, so that a shape like none of them stays as it is.
        return float(np.exp(np.average([*log_aspects, np.log(aspect)], weights=[*weights, 0.3])))

    def accepts_image(self, pixels: np.ndarray) -> bool:
        """Return whether the image is within the training set's ranges, allowing for other lighting."""
        pixels = THUMBNAIL.resize_images(pixels[None])[0]
        return self.matches_ranges(pixels) or self.matches_ranges(self.correct_lighting(pixels))

    def correct_lighting(self, pixels: np.ndarray) -> np.ndarray:
        """Fit a linear gradient to the border, and scale it to the training set's background."""
        coordinates = np.stack([np.ones((GRID_SIZE, GRID_SIZE)), *np.indices((GRID_SIZE, GRID_SIZE))], axis=2)
        light = coordinates @ np.linalg.lstsq(get_border(coordinates), get_border(pixels))[0]
        floor = 30  # without it, the gain on a black background would be 0 / 0
        gain = (np.array(self.background) + floor) / (light.clip(0) + floor)
        return (pixels + np.float32(floor)) * gain.clip(1 / MAX_GAIN, MAX_GAIN) - floor

    def matches_ranges(self, pixels: np.ndarray) -> bool:
        measured = measure_subject(pixels, self.background, self.by_mass)
        low, high = ({key: values[end] for key, values in self.ranges.items()} for end in (0, -1))
        return (
            all(measured[key] >= 0.75 * low[key] for key in ("plain", "thickness"))
            and measured["contrast"] >= low["contrast"] / MAX_GAIN
            and measured["plain"] > 0.1
            and all(
                low[key] - MAX_DEVIATION[key] / 2 <= measured[key] <= high[key] + MAX_DEVIATION[key] / 2
                for key in MAX_DEVIATION
            )
        )

    def frame_image(self, source: ImageLike, preprocessing: Preprocessing) -> np.ndarray:
        """Segment the subject, and composite it on the training set's background, size and position."""
        from lenet.images import segmentation  # SciPy is slow to import

        stroke = self.get_median("thickness") / self.get_median("size")
        has_strokes = self.get_median("bulk") < 0.17 * self.get_median("size")
        with open_image(source, min_size=320) as image:
            alpha, colors = (
                segmentation.segment_strokes(image, stroke)
                if has_strokes
                else segmentation.segment_object(image)
            )
        background = np.array(self.background, np.float32)
        if self.grey:  # the subject stands out the way it does in training, whatever its own colour
            polarity = 1 if background[0] < 128 else -1
            shading = np.ones_like(alpha) if has_strokes else segmentation.compute_shading(colors, alpha)
            colors = background[0] + polarity * self.get_median("contrast") * shading[..., None]
        composite = background + alpha[..., None] * (colors - background)
        zoom = max(4, preprocessing.size // GRID_SIZE)
        canvas = Image.new("RGB", (zoom * GRID_SIZE, zoom * GRID_SIZE), tuple(background.round().astype(int)))
        if alpha.any():
            rows, columns = find_bounding_box(alpha > 0)
            alpha, composite = alpha[rows, columns], composite[rows, columns].clip(0, 255).astype(np.uint8)
            aspect = alpha.shape[1] / alpha.shape[0]
            sides = np.array([1, aspect if has_strokes else self.adjust_aspect(aspect)])
            scale = zoom * self.get_median("size") * sides / sides.max() / alpha.shape  # down, and across
            height, width = (max(1, round(side)) for side in scale * alpha.shape)
            center = zoom * np.array([self.get_median("row"), self.get_median("column")])
            top, left = center - scale * find_center(alpha, self.by_mass)
            canvas.paste(
                Image.fromarray(composite).resize((width, height), Image.Resampling.BILINEAR),
                (round(left), round(top)),
            )
        return preprocessing.resize_image(canvas)


@dataclass
class Framer:
    """Reads images, framing those that need it. Without a frame it only reads."""

    frame: Frame | None
    preprocessing: Preprocessing
    framed_flags: list[bool] = field(default_factory=list)  # appending is thread-safe

    def read_image(self, source: ImageLike) -> np.ndarray:
        return self.frame_if_needed(source, read_pixels(source, self.preprocessing))

    def frame_if_needed(self, source: ImageLike, pixels: np.ndarray) -> np.ndarray:
        """`pixels` are those of `source`, already resized."""
        if not self.frame:
            return pixels
        uncropped = read_pixels(source, THUMBNAIL) if self.preprocessing.crop else pixels
        needs_framing = not self.frame.accepts_image(uncropped)
        self.framed_flags.append(needs_framing)
        return self.frame.frame_image(source, self.preprocessing) if needs_framing else pixels

    def log_summary(self) -> None:
        if any(self.framed_flags):
            logger.info(
                f"Framed {sum(self.framed_flags):,} image(s) like the training set: "
                "the subject alone, centred "
                "on its plain background. --no-framing (framing=False) turns this off."
            )

"""A network's input format, and the conversion from an image to that input."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lenet.parsing import make_choice_parser, make_int_parser, parse_fraction
from lenet.text import format_list

LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in brightness (ITU-R BT.601)
SCALINGS = {  # the means, and then the standard deviations
    "demo": (0.5, 0.5),
    "unit": (0.0, 1.0),
    "mnist": (0.1307, 0.3081),
    "cifar10": (0.4914, 0.4822, 0.4465, 0.247, 0.2435, 0.2616),
    "imagenet": (0.485, 0.456, 0.406, 0.229, 0.224, 0.225),
}


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are the classic demo's: the whole image as 3×32×32 values in [-1, 1]."""

    channels: int = 3
    size: int = 32
    scaling: tuple[float, ...] = SCALINGS["demo"]
    interpolation: str = "bilinear"
    crop: float = 0.0  # the side of a centre crop, as a fraction of the shorter side; 0 means no crop

    def __str__(self) -> str:
        names = (name for name, numbers in SCALINGS.items() if numbers == self.scaling)
        scaling = next(names, ",".join(map(str, self.scaling)))
        crop = f", {self.interpolation} centre crop of {self.crop:g}" if self.crop else ""
        return f"{self.channels}×{self.size}×{self.size}, scaling {scaling}{crop}"

    @property
    def batch_size(self) -> int:
        """For inference: small enough for the activations to stay in the CPU's cache."""
        return max(8, 256_000 // self.size**2)

    def preserves_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether `resize_image` leaves an array of this shape unchanged."""
        return shape == (self.size, self.size, 3) and not self.crop

    def resize_image(self, image: Image.Image) -> np.ndarray:
        """A grayscale or RGB image -> size×size×3 uint8."""
        box = None
        if self.crop:
            side = self.crop * min(image.size)
            left = (image.width - side) / 2
            top = (image.height - side) / 2
            box = (left, top, image.width - left, image.height - top)
        if box or image.size != (self.size, self.size):
            image = image.resize((self.size, self.size), Image.Resampling[self.interpolation.upper()], box)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def resize_images(self, images: np.ndarray) -> np.ndarray:
        """N×H×W or N×H×W×3 uint8 -> N×size×size×3."""
        if self.preserves_shape(images.shape[1:]):
            return np.ascontiguousarray(images)
        resized = (self.resize_image(Image.fromarray(image)) for image in images)
        return np.fromiter(resized, np.dtype((np.uint8, (self.size, self.size, 3))), len(images))

    def make_inputs(self, pixels: np.ndarray) -> np.ndarray:
        """N×H×W×3 uint8 -> the network's input, N×C×H×W float32."""
        mean, deviation = self.get_statistics()
        return normalize_images(convert_to_float(self.select_channels(pixels)), mean, deviation)

    def select_channels(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.channels == 3 else convert_to_grayscale(pixels)[..., :1].copy()

    def get_statistics(self) -> np.ndarray:
        """Return the means and the standard deviations, each shaped to broadcast over C×H×W."""
        return np.array(self.scaling, np.float32).reshape(2, -1, 1, 1)

    def make_probe_inputs(self) -> np.ndarray:
        """Return fixed images in [-1, 1], from coarse blocks to noise. Stored logits depend on them."""
        generator = np.random.RandomState(0)  # unlike default_rng, its output is stable across releases
        images = []
        for block_count in (2, 2, 4, 4, 8, 8, 16, 32) if self.size <= 64 else (4, 32):
            indices = np.arange(self.size) * block_count // self.size
            blocks = generator.randint(0, 256, (block_count, block_count, 3), np.uint8)
            images.append(blocks[indices][:, indices, : self.channels])
        return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2) / np.float32(127.5) - 1)


THUMBNAIL = Preprocessing()


def convert_to_float(pixels: Any) -> Any:
    """N×H×W×C uint8 -> N×C×H×W in [0, 1], for an array or a tensor. In memory the channels stay last."""
    return (pixels / np.float32(255)).swapaxes(1, 3).swapaxes(2, 3)


def normalize_images(images: Any, mean: Any, deviation: Any) -> Any:
    """As torchvision's Normalize, for an array or a tensor."""
    inputs = images - mean
    inputs /= deviation
    return inputs


def convert_to_grayscale(pixels: np.ndarray) -> np.ndarray:
    return (pixels @ np.array(LUMA, np.float32) + 0.5).astype(np.uint8)[..., None].repeat(3, axis=-1)


def parse_size(value: Any) -> int:
    try:
        return make_int_parser(8, 1024)(value)
    except ValueError as error:
        raise ValueError(f"{error} (only square inputs are supported)") from None


def parse_scaling(value: Any) -> tuple[float, ...]:
    """Parse a name in SCALINGS, or means and then deviations, as text or as numbers."""
    try:
        parts = SCALINGS.get(value) or re.split("[,/ ]+", value) if isinstance(value, str) else value
        numbers = tuple(float(str(number)) for number in np.ravel(parts))
    except ValueError:
        numbers = ()
    deviations = numbers[len(numbers) // 2 :]
    if len(numbers) not in (2, 6) or not math.isfinite(sum(numbers)) or min(deviations) <= 0:
        raise ValueError(f"one of {format_list(SCALINGS)}, or means and then deviations, as in 0.5,0.25")
    return numbers


PARSERS = {
    "size": parse_size,
    "scaling": parse_scaling,
    "interpolation": make_choice_parser("nearest", "bilinear", "bicubic", "lanczos"),
    "crop": parse_fraction,
}

"""How framing does on drawn digits and on photos of clothes.

The drawings are MNIST test digits, thinned to a pen's line and rendered as people would make them.
"""

import argparse
import gzip
import io
import logging
import sys
from pathlib import Path

import numpy as np
import torch
from measure import BENCHMARK_DIRECTORY, print_header, print_row
from PIL import Image
from scipy import ndimage

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))

import lenet

TOPS = ("Coat", "Pullover", "Shirt")
CLOTHES = {"t-shirt": ("T-shirt/top",), "pants": ("Trouser",), "dress": ("Dress",)}
CLOTHES |= dict.fromkeys(("outwear", "shirt", "longsleeve"), TOPS)  # type: ignore[arg-type]


def render_ink(digit: np.ndarray, size: tuple[int, int], generator: np.random.Generator) -> np.ndarray:
    """From 0 to 1: the digit at a random size and place, with anything from a fine pen to a marker."""
    side = int(min(size) * generator.uniform(0.3, 1))
    shape = ndimage.gaussian_filter(np.asarray(Image.fromarray(digit).resize((224, 224)), float), 4) > 100
    depth = ndimage.distance_transform_edt(shape)
    ridge = shape & (depth >= ndimage.maximum_filter(depth, 5) - 1)  # the middle of each stroke
    line = ndimage.distance_transform_edt(~ridge) <= generator.uniform(0.5, 8)
    page = Image.new("L", size)
    corner = (int(generator.integers(size[0] - side + 1)), int(generator.integers(size[1] - side + 1)))
    page.paste(Image.fromarray(line).convert("L").resize((side, side)), corner)
    return np.asarray(page, np.float32)[..., None] / 255


def render_drawing(digit: np.ndarray, generator: np.random.Generator) -> Image.Image:
    alpha = render_ink(digit, (400, 300), generator)
    colours = generator.permutation([generator.uniform(0, 90, 3), generator.uniform(190, 255, 3)])
    return Image.fromarray((colours[0] + alpha * (colours[1] - colours[0])).astype(np.uint8))


def render_photo(digit: np.ndarray, generator: np.random.Generator) -> Image.Image:
    """Tinted paper in uneven light, with a shadow's edge, blur, grain and JPEG compression."""
    alpha = ndimage.gaussian_filter(render_ink(digit, (480, 640), generator), (1, 1, 0))
    paper, pen = generator.uniform(190, 250, 3), generator.uniform(20, 130, 3)
    y, x = np.mgrid[-1:1:640j, -1:1:480j]
    a, b, c, d, e = generator.uniform(-1, 1, 5)
    light = (0.8 + 0.15 * (a * x + b * y)) * (0.88 + 0.12 * np.tanh(12 * (c * x + d * y + e)))
    values = (paper + alpha * (pen - paper)) * light[..., None] + generator.normal(0, 4, (640, 480, 1))
    Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=80)
    return Image.open(file)


def print_scores(name: str, networks: list[lenet.Classifier], images: list, expected_labels: list) -> None:
    accuracies = []
    for framing in (False, True):
        predictions = (
            next(iter(prediction)) for network in networks for prediction in network.predict(images, framing)
        )
        accuracies.append(
            np.mean(
                [
                    prediction in expected
                    for prediction, expected in zip(predictions, expected_labels * len(networks), strict=True)
                ]
            )
        )
    print_row(name, f"{len(images):,}", *(f"{share:.1%}" for share in accuracies))


def train_networks(data: lenet.Dataset) -> list[lenet.Classifier]:
    networks = []
    for seed in range(5):  # on the clothes, one seed differs from the next by several points
        torch.manual_seed(seed)
        networks.append(lenet.fit(lenet.LeNet(), data, seed=seed))
    return networks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the directory with MNIST's two t10k .gz files")
    parser.add_argument("clothes", type=Path, help="the validation directory of clothing-dataset-small")
    options = parser.parse_args()
    logging.getLogger("lenet").setLevel(logging.ERROR)
    flat_pixels, y = (
        np.frombuffer(
            gzip.decompress((options.mnist / f"t10k-{name}-ubyte.gz").read_bytes())[skip:], np.uint8
        )
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    x = flat_pixels.reshape(-1, 28, 28)
    generator = np.random.default_rng(0)
    network = train_networks(lenet.Dataset.from_arrays(x[2000:], y[2000:], x[:2000], y[:2000]))
    print_header("Images", "Count", "`--no-framing`", "Default")
    expected_labels = [(str(label),) for label in y]
    print_scores("plain MNIST digits", network, [*x[:2000]], expected_labels[:2000])
    for render in (render_drawing, render_photo):
        print_scores(
            f"digits as {render.__name__.removeprefix('render_')}s",
            network,
            [render(digit, generator) for digit in x[:400]],
            expected_labels[:400],
        )
    paths = [path for name in CLOTHES for path in sorted((options.clothes / name).iterdir())]
    print_scores(
        "photos of clothes",
        train_networks(lenet.load_data("sample")),
        paths,
        [CLOTHES[p.parent.name] for p in paths],
    )


if __name__ == "__main__":
    main()

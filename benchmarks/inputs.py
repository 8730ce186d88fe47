"""Inputs for the benchmarks, made from a data set's own images: inputs.py FILE.npz DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))

from lenet.data.builtin import SOURCES, compute_source_key


def write_small_jpegs(directory: Path, pixels: np.ndarray, labels: np.ndarray) -> None:
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{number}.jpg")


def write_photos(directory: Path, pixels: np.ndarray) -> None:
    """200 files of 12 MP: ten enlarged images, with grain so that they weigh what a phone's photos do."""
    grain = np.random.default_rng(0).integers(-8, 9, (3000, 4000, 1), np.int16)
    for number, image in enumerate(pixels[:10]):
        large = np.asarray(Image.fromarray(image).resize((4000, 3000))) + grain
        first = directory / str(number % 2) / f"{number}-0.jpg"
        first.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(first, quality=90)
        for copy in range(1, 20):
            first.with_stem(f"{number}-{copy}").hardlink_to(first)


def write_cache(directory: Path, data: dict) -> None:
    """The cache that a first run on the downloaded CIFAR-10 leaves. A second run reads nothing else."""
    (directory / SOURCES["cifar10"].directory_name).mkdir(parents=True)
    np.savez(directory / "cifar10.cache.npz", stamp=compute_source_key(SOURCES["cifar10"], directory), **data)


def main(source: str, target: str) -> None:
    data, directory = dict(np.load(source)), Path(target)
    for part in ("train", "test"):
        write_small_jpegs(directory / "small" / part, data[f"x_{part}"], data[f"y_{part}"])
    write_photos(directory / "photos", data["x_test"])
    write_cache(directory / "cached", data)
    for key in ("x_train", "y_train"):
        data[key] = np.concatenate([data[key]] * 10)
    np.savez(directory / "tenfold.npz", **data)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Decoding a file, a PIL image or an array. Training and prediction share this path."""

import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from lenet.errors import UserError, describe_error
from lenet.images.color import convert_to_srgb
from lenet.images.preprocessing import Preprocessing
from lenet.text import format_shape

MIN_DRAFT_SIZE = 192  # pixels a side, when a large photo is decoded at reduced size
# The ITU-T H.273 primaries and transfer codes, in a HEIC or AVIF `nclx` box or in a PNG `cICP` chunk.
COLOR_CODES = re.compile(rb"colrnclx\x00(.)\x00(.)|\x04cICP(.)(.)", re.DOTALL)
HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
# Listing the formats excludes EPS, for which Pillow would start Ghostscript.
COMMON_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM")
OTHER_FORMATS = ("WEBP", "TIFF", "AVIF", "HEIF")

large_image_lock = threading.Lock()  # bounds memory: one image of over 30 megapixels at a time

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


class NotAnImageError(UserError):
    """The file's header matches no supported format."""


def read_pixels(source: ImageLike, preprocessing: Preprocessing) -> np.ndarray:
    """Return size×size×3 uint8."""
    with open_image(source, max(MIN_DRAFT_SIZE, preprocessing.size)) as image:
        return preprocessing.resize_image(image)


def check_pixels(values: Any, name: str = "the array") -> np.ndarray:
    """Return `values` as a uint8 array. Another type is refused, because its range is unknown."""
    array = np.asarray(values)
    if array.dtype != np.uint8:
        raise UserError(f"{name} is {array.dtype}, not uint8. Scale it to 0-255 and use .astype('uint8').")
    if array.size and array[:1].max() <= 1 and array.max() == 1:
        raise UserError(f"{name} holds only 0 and 1, which is black. Scale it to 0-255 first.")
    return array


def convert_array(values: Any) -> Image.Image:
    array = check_pixels(values)
    height, width, depth = (*array.shape, 1, 1, 1)[:3]
    if array.ndim not in (2, 3) or depth not in (1, 3, 4) or min(height, width) < 4:
        raise UserError(
            f"the array is {format_shape(array.shape)}, not an image of H×W or H×W×3. Move the channels last "
            "with x.transpose(1, 2, 0), reshape a flat image, or give several images as list(x)."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


@cache
def register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def read_header(file: BinaryIO) -> Image.Image:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=COMMON_FORMATS)
    register_heif()  # the other decoders are slow to import
    return Image.open(file, formats=OTHER_FORMATS)


def has_image_header(path: str) -> bool:
    with suppress(Exception), open(path, "rb") as file, read_header(file):
        return True
    return False


@contextmanager
def open_image(source: ImageLike, min_size: int = MIN_DRAFT_SIZE) -> Iterator[Image.Image]:
    """Yield the image as a viewer shows it. A photo may be reduced, to at least `min_size` pixels a side."""
    if not isinstance(source, str | os.PathLike):
        yield convert_to_srgb(source.copy() if isinstance(source, Image.Image) else convert_array(source))
        return
    path = os.fspath(source)
    try:
        with open(path, "rb") as file, read_header(file) as image:
            primaries = read_primaries(image, file)
            avif_limit = (Image.MAX_IMAGE_PIXELS or math.inf) / 2  # which Pillow gives to that decoder
            if image.format == "AVIF" and image.width * image.height > avif_limit:
                raise ValueError(
                    f"it is over AVIF's limit of {avif_limit // 10**6:.0f} megapixels. Shrink it."
                )
            if min(image.size) > min_size:
                image.draft(None, (min_size, min_size))  # JPEG can decode at 1/2, 1/4 or 1/8 size
            with large_image_lock if image.width * image.height > 30_000_000 else nullcontext():
                yield convert_to_srgb(image, primaries)
    except UnidentifiedImageError as error:
        cause = "not an image, or a damaged one" if os.path.getsize(path) else "the file is empty"
        raise NotAnImageError(
            f"{path}: {cause}. JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF and HEIC can be read."
        ) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UserError(f"{path}: over the limit of {limit} megapixels. Shrink it.") from error
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file. Check the path.") from error
    except Exception as error:  # on damaged files, the decoders raise many exception types
        raise UserError(f"{path}: cannot be read: {describe_error(error)}") from error


def read_primaries(image: Image.Image, file: BinaryIO) -> int:
    """Return the colour primaries code. Refuse HDR, which would decode as a dark image of low contrast."""
    if image.format not in ("HEIF", "AVIF", "PNG"):
        return 1
    offset = file.tell()
    file.seek(0)
    header = file.read(16_384)
    file.seek(offset)
    codes = [b"".join(groups) for groups in COLOR_CODES.findall(header)]
    for _, transfer in codes:
        if transfer in HDR_TRANSFERS and b"tmap" not in header:  # with a gain map, the main image is SDR
            raise ValueError(f"it is an HDR ({HDR_TRANSFERS[transfer]}) image. Export it as an SDR JPEG.")
    return codes[0][0] if codes else 1

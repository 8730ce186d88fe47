"""Converting a decoded image to upright, opaque, 8-bit sRGB or grayscale."""

import io
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps

# Linear-light RGB -> sRGB, by ITU-T H.273 colour primaries code: 9 is BT.2020, and 12 is Display P3.
GAMUT_MATRICES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}


def convert_to_srgb(image: Image.Image, primaries: int = 1) -> Image.Image:
    """`primaries` applies if the image has no ICC profile. May modify `image`."""
    rescale_transparent_color(image)
    image.load()
    if image.format != "JPEG" or "exif" in image.info or "xmp" in image.info:
        # Damaged EXIF must not block valid pixels. In place, a readable rotation survives other damage.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")

    if image.mode[0] in "IF":
        image = convert_to_uint8(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode[:-1])
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if isinstance(profile, bytes) and (transform := build_icc_transform(profile, image.mode)):
        image = transform.apply(image)
    elif primaries in GAMUT_MATRICES and image.mode == "RGB":
        image = image.filter(build_gamut_table(primaries))
    if image.mode == "CMYK":
        image = image.convert("RGB")
    return image if alpha is None else composite_alpha(image, alpha)


def composite_alpha(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite over white, or over black if the visible pixels are white."""
    histogram = image.convert("L").histogram(mask=alpha.point(lambda opacity: 255 * (opacity > 32)))
    is_white_shape = alpha.histogram()[0] and sum(histogram[216:]) > 0.99 * sum(histogram)
    image.paste("black" if is_white_shape else "white", mask=ImageOps.invert(alpha))
    return image


@lru_cache(maxsize=8)
def build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for an invalid profile, or one for another mode. Image viewers ignore those too."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


@cache
def build_gamut_table(primaries: int) -> ImageFilter.Color3DLUT:
    """Return a lookup table to sRGB, assuming sRGB's transfer function on both sides."""
    encoded = np.indices((33, 33, 33))[::-1].reshape(3, -1) / 32  # red varies fastest
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    linear = (np.array(GAMUT_MATRICES[primaries]) @ linear).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(33, encoded.T.ravel().tolist())


def rescale_transparent_color(image: Any) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not its transparent colour."""
    color = image.info.get("transparency")
    if image.format == "PNG" and image.tile and color:
        raw_mode = image.tile[0].args
        if raw_mode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in color)
        elif raw_mode in ("L;2", "L;4") and color < 16:
            image.info["transparency"] = color * (85 if raw_mode == "L;2" else 17)


def convert_to_uint8(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit and float grayscale values, which Pillow's own conversion would clip."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
    else:
        # These files state no white level. Use the first standard range that holds the values, allowing for
        # filter overshoot, or else the image's own range.
        low, high = float(values.min()), float(values.max())
        standard_ranges = ((0, 1), (-1, 1), (0, 255), (0, 65535))
        ranges = ((a, b) for a, b in standard_ranges if a - b / 4 <= low and high <= b * 1.25)
        black, white = next(ranges, (low, max(high, low + 1)))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        black, white = white, black
    transparent_mask = values == image.info["transparency"] if "transparency" in image.info else None
    values -= black
    values *= 255 / (white - black)
    if transparent_mask is not None:
        values[transparent_mask] = 255
    return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))

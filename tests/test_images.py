import io
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from lenet import UserError
from lenet.cli import startup
from lenet.images import decode
from lenet.images.preprocessing import THUMBNAIL

RAMP = np.tile(np.linspace(0, 255, 32).round(), (32, 1))
SCENE = np.stack([RAMP, RAMP.T, np.full((32, 32), 90)], axis=2).astype(np.uint8)


def read_pixels(source):
    return decode.read_pixels(source, THUMBNAIL)


def save_and_read(image, name="p.png", **how):
    image.save(name, **how)
    return read_pixels(name).astype(int)


def write_png(width, height, depth, colour_type, rows=b"", transparent=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    extra = chunk(b"tRNS", transparent) if transparent else b""
    Path("p.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + extra + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    return "p.png"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM"])
def test_format_is_detected_by_content(kind):
    assert np.abs(save_and_read(Image.fromarray(SCENE), "猫 $ 'é.TXT", format=kind) - SCENE).mean() < 5


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr", "RGBA", "LAB"])
def test_color_modes_convert(mode):
    image = Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(save_and_read(image, "p.tif", compression="tiff_lzw") - SCENE).mean() < 4


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (RAMP.astype(np.uint8), "p.png"),
        ((RAMP * 257).astype(np.uint16), "p.png"),
        ((RAMP * 257).astype(">u2"), "p.tif"),
        ((RAMP * 257).astype(np.uint16), "p.pgm"),
        ((RAMP * 257).astype(np.int32), "p.tif"),
        ((RAMP * 8e6).astype(np.int32), "p.tif"),
        ((RAMP / 255).astype(np.float32), "p.tif"),
        ((RAMP / 127.5 - 1).astype(np.float32), "p.tif"),
        (RAMP.astype(np.float32), "p.tif"),
    ],
)
def test_high_bit_depth_grayscale_is_scaled(values, name):
    assert np.abs(save_and_read(Image.fromarray(values), name) - RAMP[..., None]).max() <= 1


def test_float_overshoot_and_nan_keep_brightness():
    values = np.full((32, 32), 0.5, np.float32)
    values[0, :3] = 1.05, -0.02, np.nan
    assert save_and_read(Image.fromarray(values), "p.tif")[16, 16].tolist() == [128] * 3


@pytest.mark.parametrize(("mode", "colour", "seen"), [("RGBA", (255, 0, 0, 0), 255), ("LA", (0, 128), 127)])
def test_alpha_is_composited_over_white(mode, colour, seen):
    assert (save_and_read(Image.new(mode, (50, 40), colour)) == seen).all()


@pytest.mark.parametrize(
    ("depth", "colour_type", "pixel", "transparent"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x30", b"\0\3"),
        (16, 0, b"\1\2", b"\1\2"),
        (16, 2, b"\1\2" * 3, b"\1\2" * 3),
    ],
)
def test_transparent_color_works_at_any_depth(depth, colour_type, pixel, transparent):
    assert (read_pixels(write_png(1, 1, depth, colour_type, b"\0" + pixel, transparent)) == 255).all()


@pytest.mark.parametrize(("ink", "paper"), [(255, 0), (0, 255)])
def test_drawing_on_transparent_background_stays_visible(ink, paper):
    drawing = Image.new("RGBA", (32, 32), (ink, ink, ink, 0))
    drawing.paste((ink, ink, ink, 255), (12, 4, 20, 28))
    assert save_and_read(drawing)[16, [0, 16], 0].tolist() == [paper, ink]


def test_palette_transparency_is_composited():
    assert (save_and_read(Image.new("P", (9, 9), 0), "p.gif", transparency=0) == 255).all()


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.tif", "p.webp", "p.avif", "p.heic"])
@pytest.mark.parametrize(("tag", "stored"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_exif_rotation_is_applied(name, tag, stored):
    exif = Image.Exif()
    exif[0x0112] = tag
    sideways = Image.fromarray(SCENE).resize((96, 64)).transpose(Image.Transpose[stored])
    assert np.abs(save_and_read(sideways, name, exif=exif.tobytes()) - SCENE).mean() < 5


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish!", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_damaged_exif_is_ignored(name, exif):
    assert np.abs(save_and_read(Image.fromarray(SCENE), name, exif=exif) - SCENE).mean() < 5


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_icc_profiles_are_applied(mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    red = Image.new("RGB", (8, 8), "red").convert(mode)
    assert np.abs(save_and_read(red, icc_profile=red_is_blue) - (0, 0, 255)).max() <= 2
    assert (save_and_read(red, icc_profile=b"broken") == (255, 0, 0)).all()


def test_reduced_decoding_matches_full_decoding():
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    pixels = save_and_read(Image.fromarray(noise).resize((2400, 1800)), "p.jpg")
    assert np.abs(pixels - np.asarray(Image.open("p.jpg").resize((32, 32), Image.BILINEAR))).mean() < 1


def test_pixel_limit_is_checked_from_header(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", startup.MAX_PIXELS // 2)
    assert np.abs(save_and_read(Image.new("L", (16320, 12240), 77), "p.jpg") - 77).max() <= 1
    with pytest.raises(UserError, match="260 megapixels"):
        read_pixels(write_png(17000, 17000, 8, 2))


def test_eps_starts_no_subprocess(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a program"))
    Image.fromarray(SCENE).save("p.jpg", format="EPS")
    with pytest.raises(UserError, match="not an image"):
        read_pixels("p.jpg")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_truncated_file_is_reported(kind):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(buffer, kind)
    Path("cut").write_bytes(buffer.getvalue()[: buffer.tell() // 2])
    with pytest.raises(UserError, match=r"^cut: "):
        read_pixels("cut")


def test_hdr_is_refused():
    decode.register_heif()
    scene = Image.fromarray(SCENE)
    scene.save("p.heic", save_nclx_profile=True, color_primaries=9, transfer_characteristics=16)
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 16, 0, 1]))
    scene.save("p.png", pnginfo=chunks)
    for name in ("p.heic", "p.png"):
        with pytest.raises(UserError, match="HDR"):
            read_pixels(name)
    assert (
        np.abs(
            save_and_read(scene, "p.heic", save_nclx_profile=True, transfer_characteristics=13) - SCENE
        ).mean()
        < 5
    )


def test_hlg_is_refused_and_display_p3_is_converted():
    decode.register_heif()
    image = Image.new("RGB", (64, 64), (200, 100, 50))
    image.save("hlg.heic", save_nclx_profile=True, color_primaries=9, transfer_characteristics=18)
    with pytest.raises(UserError, match="HLG"):
        read_pixels("hlg.heic")
    pixels = save_and_read(
        image, "p3.heic", save_nclx_profile=True, color_primaries=12, transfer_characteristics=13
    )
    assert np.abs(pixels - (215, 93, 31)).max() <= 4


def test_avif_has_a_lower_pixel_limit(monkeypatch):
    Image.new("RGB", (2100, 1000)).save("p.avif", speed=10)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4_200_000)
    read_pixels("p.avif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4_000_000)
    with pytest.raises(UserError, match="AVIF's limit of 2 megapixels"):
        read_pixels("p.avif")

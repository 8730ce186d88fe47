"""The figure, fonts and layout helpers that the plots share."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from lenet import files
from lenet.text import escape_text, measure_width

BLUE, ORANGE, RED, GREY = "#2266aa", "#e08a1e", "#c0262d", "#666666"
STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a `$` in a name is just a `$`
    "legend.frameon": False,
}


class Page:
    """A figure laid out in inches from its top left corner. Automatic layout would draw it twice."""

    def __init__(self, width: float, height: float, missing: set[str]) -> None:
        self.figure = Figure(figsize=(width, height), dpi=100)
        self.width = width
        self.height = height
        self.missing = missing  # the characters that no font has

    def add_text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.figure.text(x / self.width, 1 - y / self.height, text, **style)

    def add_axes(self, x: float, y: float, width: float, height: float, title: str = "") -> Axes:
        if title:
            self.add_text(x, y - 0.12, title, size=13)
        box = (x / self.width, 1 - (y + height) / self.height, width / self.width, height / self.height)
        return self.figure.add_axes(box)

    def render_png(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, metadata={"Software": files.SIGNATURE}, pil_kwargs={"compress_level": 3})
        return buffer.getvalue()

    def add_image(
        self, x: float, y: float, width: float, height: float, pixels: np.ndarray, **style: Any
    ) -> Axes:
        axes = self.add_axes(x, y, width, height, style.pop("title", ""))
        axes.imshow(pixels, **{"interpolation": "nearest", **style})
        axes.set_anchor("NW")
        axes.set_axis_off()
        return axes

    def format_label(self, text: str, max_width: int) -> str:
        """Return a user's text, at most `max_width` columns wide, with codes for missing glyphs."""
        text = "".join(ascii(c)[1:-1] if c in self.missing else c for c in escape_text(text))
        max_length = max_width * len(text) // max(measure_width(text), 1)
        # Long names often differ at their ends, so the middle is elided.
        return (
            text
            if len(text) <= max_length
            else f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"
        )


@contextmanager
def open_page(width: float, height: float, texts: Iterable[str]) -> Iterator[Page]:
    """Draw on the page, and call `render_png`, inside the `with`. `texts` decide the fonts."""
    families, missing = find_fonts(set(escape_text("".join(texts))))
    with matplotlib.style.context(["default", {**STYLE, "font.family": families}]):
        yield Page(width, height, missing)


def find_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Add installed fonts until every character has one. Also returns the characters left without."""
    families, missing = ["DejaVu Sans"], {c for c in characters if not c.isascii()}
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.name != families[0], "Sans" not in f.name)
    )
    for font in fonts:
        if missing and font.weight == 400 and font.style == "normal" and "Last Resort" not in font.name:
            face = FT2Font(font.fname) if Path(font.fname).exists() else None
            if face and face.scalable and (covered := {c for c in missing if face.get_char_index(ord(c))}):
                families.append(font.name)
                missing -= covered
    return families, missing


def make_mosaic(tiles: np.ndarray, aspect: float) -> np.ndarray:
    """Lay N×H×W×3 tiles in [0, 1] out on white, in a grid about `aspect` times as wide as high."""
    gap = 1 + tiles.shape[1] // 32
    count, height, width = len(tiles), tiles.shape[1] + gap, tiles.shape[2] + gap
    column_count = math.ceil(count / max(round(math.sqrt(count / aspect)), 1))
    padded = np.pad(tiles, ((0, -count % column_count), (0, gap), (0, gap), (0, 0)), constant_values=1)
    grid = padded.reshape(-1, column_count, height, width, 3).swapaxes(1, 2)
    return grid.reshape(-1, column_count * width, 3)[:-gap, :-gap]

"""Formatting text for a terminal."""

import unicodedata
from collections.abc import Iterable, Sequence


def escape_text(value: object) -> str:
    """Replace control and bidirectional-override characters with their escape sequences."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or "\u202a" <= c <= "\u202e" else c
        for c in text
    )


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def format_list(values: Iterable[object], limit: int = 10) -> str:
    names = [str(value) for value in values]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def format_shape(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape))


def format_table(rows: Sequence[Sequence[str]], left_columns: int = 1, min_width: int = 0) -> list[str]:
    """Return one line for each row. The first `left_columns` are left-aligned, and the rest right-aligned."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = [escape_text(cell) for cell in column]
        width = max(min_width, *map(measure_width, cells))
        paddings = [" " * (width - measure_width(cell)) for cell in cells]
        pairs = zip(cells, paddings, strict=True)
        columns.append(
            [cell + padding if index < left_columns else padding + cell for cell, padding in pairs]
        )
    return ["  ".join(row) for row in zip(*columns, strict=True)]

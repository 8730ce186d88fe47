"""Printing predictions: as text bars, JSON lines or CSV."""

import csv
import io
import json
import sys
from collections.abc import Callable

from lenet.inference.predictor import Prediction, Predictor
from lenet.text import escape_text, format_table

BAR_WIDTH = 30  # characters for 100%


def make_printer(
    predictor: Predictor, style: str, top: int | None, confidence: bool
) -> Callable[[str, Prediction], None]:
    """Return a function that prints one image's path and prediction."""
    classes = predictor.classes
    padded_names = format_table([[name] for name in classes])

    def print_text(path: str, prediction: Prediction) -> None:
        ranked = prediction.rank_classes(top)
        best = next(iter(ranked))
        caveat = (
            ", but out of distribution: unlike any training class" if prediction.out_of_distribution else ""
        )
        # ASCII bars work in any console and any pipe.
        bars = (
            f"  {padded_names[i]} {value:6.1%} {'#' * round(value * BAR_WIDTH)}".rstrip()
            for i, value in ranked.items()
        )
        print(
            f"{escape_text(path)}: {escape_text(classes[best])} ({ranked[best]:.1%}){caveat}\n"
            + "\n".join(bars)
        )

    def print_json(path: str, prediction: Prediction) -> None:
        probabilities = {classes[i]: value for i, value in prediction.rank_classes(top).items()}
        row: dict = {"path": path, "label": next(iter(probabilities)), "probabilities": probabilities}
        if prediction.out_of_distribution is not None:
            row["out_of_distribution"] = prediction.out_of_distribution
        print(json.dumps(row))

    if style != "csv":
        return print_json if style == "json" else print_text

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Quoting all text keeps a name whole in spreadsheets that split at semicolons.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    extra_headings = ["confidence", "out_of_distribution"][
        : confidence * (1 + bool(predictor.metadata.components))
    ]
    headings = dict.fromkeys(["path", "label", *extra_headings])
    for name in map(escape_cell, classes):
        while name in headings:
            name += " (class)"  # a second column of one name would hide the first
        headings[name] = None
    writer.writerow(headings)

    def print_csv(path: str, prediction: Prediction) -> None:
        ranked = prediction.rank_classes(top)
        best = next(iter(ranked))
        extras = [round(ranked[best], 6), prediction.out_of_distribution][: len(extra_headings)]
        numbers = (round(ranked[i], 6) if i in ranked else "" for i in range(len(classes)))
        writer.writerow([escape_cell(path), escape_cell(classes[best]), *extras, *numbers])

    return print_csv


def escape_cell(cell: str) -> str:
    """An apostrophe stops a spreadsheet from running a name as a formula."""
    if sys.stdout.isatty():
        cell = escape_text(cell)
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

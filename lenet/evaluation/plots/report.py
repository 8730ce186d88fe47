"""Lenet.png: one slide with a run's results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lenet.evaluation.metrics import Outcomes
from lenet.evaluation.plots.page import BLUE, GREY, ORANGE, RED, Page, make_mosaic, open_page
from lenet.inference.predictor import Predictor, read_framed

MAX_LABELLED_CLASSES = 20  # more would not be legible


def draw_report(report: Any) -> bytes:
    """`report` is a Report."""
    title = f"{report['network'] or 'The network'} on {Path(report['settings'].get('data', 'arrays')).name}"
    with open_page(16, 9, [*report["classes"], title]) as page:
        page.add_text(0.7, 0.5, f"{page.format_label(title, 60)}: {report['accuracy']:.2%} correct", size=24)
        page.add_text(0.7, 0.8, report.format_headline(), color=GREY)
        page.add_text(0.7, 1.02, page.format_label(" ".join(report.list_caveats()), 170), color=RED)

        history = report["history"]
        if history:
            draw_curves(page, history)
        draw_confusion(page, 6.0 if history else 2.0, report.outcomes, report["classes"])
        draw_recall(page, 12.0 if history else 9.5, report["recall"])

        misclassified = report.outcomes.find_misclassified()
        grids = {
            "Test images: true class, then predicted": np.random.default_rng(0).permutation(len(report.test)),
            "Most confident mistakes" + ("" if len(misclassified) else ": none"): misclassified,
        }
        for left, (heading, indices) in zip((0.7, 6.6), grids.items(), strict=True):
            images = (read_framed(report.test[index[None]], report.framer)[0] for index in indices[:10])
            draw_examples(page, left, heading, 5, images, map(report.describe_image, indices.tolist()))
        suspects = report["suspected_labels"]
        if suspects is None:
            draw_filters(page, report.predictor)
        else:
            pixels = (
                report.result.suspected_images.read_pixels(report.framer.preprocessing) if suspects else ()
            )
            draw_examples(page, 12.5, f"Suspected training labels: {len(suspects):,}", 3, pixels, suspects)
        return page.render_png()


def draw_examples(
    page: Page, left: float, title: str, column_count: int, images: Iterable[np.ndarray], rows: Iterable[dict]
) -> None:
    """Draw two rows of images, each with its label and prediction."""
    axes = page.add_axes(left, 6.32, 1.13 * column_count, 2.6, title)
    axes.set_axis_off()
    for index, image, row in zip(range(2 * column_count), images, rows, strict=False):
        x = index % column_count * 1.13
        y = index // column_count * 1.3
        axes.imshow(
            image, extent=(x, x + 0.85, y + 0.85, y), interpolation="nearest" if len(image) < 85 else "auto"
        )
        axes.text(x, y + 1.01, page.format_label(row["label"], 14), size=9)
        prediction = f"{row['confidence']:.0%} {page.format_label(row['predicted'], 11)}"
        axes.text(x, y + 1.17, prediction, size=9, color=BLUE if row["predicted"] == row["label"] else RED)
    axes.set(xlim=(0, 1.13 * column_count), ylim=(2.6, 0))


def draw_filters(page: Page, predictor: Predictor) -> None:
    if (net := predictor.engine.get_network()) is None:
        return
    from lenet.networks.introspection import (
        copy_network,
        find_first_convolution,
        make_probe_inputs,
        trace_network,
    )

    trace = trace_network(copy_network(net).cpu(), make_probe_inputs(predictor.metadata.preprocessing)[:1])
    if layer := find_first_convolution(trace):
        tiles = layer.weight.detach().permute(0, 2, 3, 1).numpy()
        if predictor.metadata.grey or tiles.shape[3] == 1:
            tiles = tiles.sum(axis=3, keepdims=True).repeat(3, axis=3)
        # Each filter is scaled separately, with zero as mid-grey.
        tiles = 0.5 + tiles / (2 * np.abs(tiles).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
        page.add_image(12.9, 6.32, 2.5, 2.45, make_mosaic(tiles, 1), title="First layer's filters")


def draw_curves(page: Page, history: list[dict[str, float]]) -> None:
    epochs = [row["epoch"] for row in history]
    for top, title, key in ((1.5, "Loss", "loss"), (3.75, "Accuracy", "accuracy")):
        axes = page.add_axes(0.7, top, 3.7, 1.55, title)
        for split, color in (("train", BLUE), ("val" if "val_loss" in history[0] else "test", ORANGE)):
            values = [row[f"{split}_{key}"] for row in history]
            axes.plot(epochs, values, color=color, label=split, marker="o" if len(epochs) <= 20 else "", ms=4)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.locator_params(axis="y", nbins=4)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("epoch")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2)


def draw_confusion(page: Page, left: float, outcomes: Outcomes, classes: list[str]) -> None:
    side = min(len(classes), 300)  # past that, neighbouring classes share a cell
    counts = np.zeros((side, side), int)
    np.add.at(
        counts, (outcomes.labels * side // len(classes), outcomes.predictions * side // len(classes)), 1
    )
    axes = page.add_axes(left, 1.5, 3.5, 3.5, "Confusion: true (rows), predicted (columns)")
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    end = len(classes) - 0.5
    axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", extent=(-0.5, end, end, -0.5)
    )
    ticks = range(0, len(classes), -(-len(classes) // MAX_LABELLED_CLASSES))
    names = [page.format_label(classes[i], 14) for i in ticks]
    font_size = 10 if len(ticks) <= 15 else 8
    axes.set_yticks(ticks, names, size=font_size)
    axes.set_xticks(
        ticks,
        names,
        size=font_size,
        rotation=40 if font_size == 10 else 55,
        ha="right",
        rotation_mode="anchor",
    )
    if len(classes) <= 12:
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": 14 if len(classes) < 6 else 8}
        for row, column in np.argwhere(counts).tolist():
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), color=color, **style)


def draw_recall(page: Page, left: float, recall: dict[str, float | None]) -> None:
    rows = [(name, value) for name, value in recall.items() if value is not None]
    rows.sort(key=lambda row: -row[1])
    title = "Accuracy by class"
    if len(rows) > MAX_LABELLED_CLASSES:
        title += ": best and worst 10"
        rows = rows[:10] + rows[-10:]
    axes = page.add_axes(left, 1.5, 3.6, min(4.1, 0.6 * len(rows)), title)
    axes.barh(range(len(rows)), [value for _, value in rows], color=BLUE)
    for index, (name, value) in enumerate(rows):
        axes.text(-0.02, index, page.format_label(name, 20), ha="right", va="center", size=10)
        axes.text(value + 0.02, index, f"{value:.0%}", va="center", size=10)
    axes.set(xlim=(0, 1.12), ylim=(len(rows) - 0.5, -0.5))
    axes.set_axis_off()

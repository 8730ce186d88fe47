"""train.py --compare: several runs' curves together."""

from collections.abc import Mapping
from itertools import accumulate

from matplotlib.ticker import MaxNLocator, PercentFormatter

from lenet.evaluation.plots.page import open_page


def draw_comparison(histories: Mapping[str, list[dict[str, float]]], with_loss: bool) -> bytes:
    """Losses are comparable only if they are of one kind: label smoothing raises even a perfect network's."""
    splits = {"Validation" if "val_accuracy" in history[0] else "Test" for history in histories.values()}
    titles = [f"{' or '.join(sorted(splits)).capitalize()} accuracy by {unit}" for unit in ("epoch", "time")]
    titles += ["Training accuracy", "Training loss"][: 1 + with_loss]
    height = 5 + 0.25 * -(-len(histories) // 3)
    with open_page(0.6 + 4.8 * len(titles), height, histories) as page:
        panels = [page.add_axes(0.8 + 4.8 * index, 0.5, 4, 3.6, title) for index, title in enumerate(titles)]
        for index, history in enumerate(histories.values()):
            accuracy_key = "val_accuracy" if "val_accuracy" in history[0] else "test_accuracy"
            keys = ("epoch", "seconds", accuracy_key, "train_accuracy", "train_loss")
            epochs, seconds, accuracy, train_accuracy, loss = ([row[key] for row in history] for key in keys)
            style = ("-", "--", ":")[index // 10 % 3] + "o" * (len(epochs) <= 20)  # there are ten colours
            curves = (
                (epochs, accuracy),
                ([*accumulate(seconds)], accuracy),
                (epochs, train_accuracy),
                (epochs, loss),
            )
            for axes, curve in zip(panels, curves, strict=False):
                axes.plot(*curve, style, ms=4)
        for axes, unit in zip(panels, ("epoch", "seconds of training", "epoch", "epoch"), strict=False):
            axes.set_xlabel(unit)
            axes.grid(alpha=0.3)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=unit == "epoch", min_n_ticks=1))
        for axes in panels[:3]:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if with_loss and panels[3].get_ylim()[1] > 50:  # some run has diverged
            panels[3].set_yscale("log")
            panels[3].yaxis.set_major_formatter("{x:g}")
        # A legend drops a label that starts with an underscore, so each gets a space in front.
        labels = [" " + page.format_label(name, 45) for name in histories]
        page.figure.legend(panels[0].lines, labels, loc="lower center", ncols=3)
        return page.render_png()

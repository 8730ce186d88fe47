"""train.py --compare"""

import json
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from lenet import files
from lenet.errors import UserError
from lenet.images.discovery import expand_pattern
from lenet.logs import logger, result_logger
from lenet.text import format_table

OUTCOME_KEYS = ("temperature", "classes", "training data", "validation data", "test data", "weights")


def compare_runs(options: Namespace) -> None:
    plot = options.plot or Path("compare.png")
    files.check_report_path(plot, "--plot")
    rows = [["run", "network", "parameters", "seconds", "accuracy"]]
    histories = {}
    settings = {}
    for name in (name for pattern in options.compare for name in expand_pattern(pattern)):
        path = files.get_sibling_path(Path(name), ".json") if name.endswith(".pth") else Path(name)
        try:
            report = json.loads(path.read_bytes())
            history = [
                {k: math.nan if v is None else float(v) for k, v in row.items()} for row in report["history"]
            ]
            parameters = f"{report['parameters']:,}" if report.get("parameters") else "?"
            seconds = f"{sum(row['seconds'] for row in history):.1f}" if history else "?"
            accuracy = "diverged" if report["accuracy"] is None else f"{report['accuracy']:.2%}"
            rows.append([name, str(report.get("network") or "?"), parameters, seconds, accuracy])
            settings[name] = dict(report["settings"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a run's report, such as Lenet.json.") from error
        if history:
            histories[f"{name} ({rows[-1][1]})"] = history

    print_table(rows, left_columns=2)
    if keys := [key for key in find_differing_keys(list(settings.values())) if key not in OUTCOME_KEYS]:
        result_logger.info("")
        cells = [[key, *(format_value(run.get(key, "?")) for run in settings.values())] for key in keys]
        print_table([["settings that differ", *settings], *cells], left_columns=1)
    if "test data" in find_differing_keys(list(settings.values())):
        logger.warning("These runs were scored on different test images, so their accuracies do not compare.")
    if histories:
        from lenet.evaluation.plots.comparison import draw_comparison

        has_same_loss = not {"loss", "label_smoothing", "balance"} & set(keys)
        files.write_file(plot, draw_comparison(histories, has_same_loss))
        logger.info(
            f"Drew {plot}" + ("" if has_same_loss else ", without the losses, which are of different kinds")
        )


def find_differing_keys(settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for run in settings for key in run)
    return [key for key in keys if len({str(run[key]) for run in settings if key in run}) > 1]


def format_value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def print_table(rows: list[list[str]], left_columns: int) -> None:
    for line in format_table(rows, left_columns):
        result_logger.info(line)

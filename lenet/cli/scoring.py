"""train.py --test-only, and writing a report."""

import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lenet import files
from lenet.cli.prediction import load_classifier
from lenet.data import directories, sources
from lenet.errors import describe_error
from lenet.evaluation.report import Report, TrainingResult, select_unseen_images
from lenet.logs import logger, result_logger
from lenet.text import format_table
from lenet.training import distributed


def score_weights(options: Namespace) -> None:
    with distributed.join_process_group():
        distributed.run_on_rank_zero(lambda: print_scores(options))


def print_scores(options: Namespace) -> None:
    classifier = load_classifier(options, "cpu" if options.device == "auto" else options.device)
    owner = str(options.weights)
    if sources.is_directory(options.data):
        root = Path(options.data).expanduser()
        test, is_marked = directories.read_test_images(
            root, options.data_dir, options.labels, classifier.classes, owner
        )
        if not is_marked:
            test = select_unseen_images(test, options.data, classifier.metadata)
    else:
        data = sources.read_dataset(options.data, options.data_dir, options.mirror, options.labels)
        test = data.test.remap_labels(data.classes, classifier.classes, owner)
    report = Report(
        classifier, test, options.framing, TrainingResult(settings={"data": options.data, "weights": owner})
    )
    write_report(report, report.png, files.get_sibling_path(options.weights, ".test"))
    rows = [["", "recall", "precision", "F1", "images"]]
    for name, count in report["per_class_count"].items():
        if count:
            values = (report[key][name] for key in ("recall", "precision", "f1"))
            rows.append([name, *("-" if value is None else f"{value:.2%}" for value in values), f"{count:,}"])
    for line in format_table(rows):
        result_logger.info(f"  {line}")
    print_accuracy(owner, report)


def write_report(report: dict[str, Any], draw_plot: Callable[[], bytes], stem: Path) -> None:
    json_path = files.get_sibling_path(stem, ".json")
    plot_path = files.get_sibling_path(stem, ".png")
    try:
        files.check_report_path(json_path, "--out")
        files.write_file(json_path, json.dumps(report, indent=1).encode())
        files.check_report_path(plot_path, "--out")
        files.write_file(plot_path, draw_plot())
        logger.info(f"Report: {plot_path} and {json_path}")
    except Exception as error:  # the weights and their accuracy matter more
        logger.warning(f"Could not finish the report {plot_path}: {describe_error(error)}")


def print_accuracy(subject: str, report: Report) -> None:
    caveats = "".join(f". {line.rstrip('.')}" for line in report.list_caveats())
    result_logger.info(f"{subject}: {report.format_headline()}{caveats}")

"""The parts of predict.py that only its command line needs."""

from argparse import Namespace
from dataclasses import replace

from lenet import files
from lenet.cli.console import clear_progress_bar, format_command
from lenet.cli.output import make_printer
from lenet.errors import UserError
from lenet.evaluation.classifier import Classifier, load
from lenet.images.reader import ImageReader
from lenet.inference.engines import ClassifyFunction
from lenet.logs import logger
from lenet.text import format_list


def load_classifier(options: Namespace, device: str) -> Classifier:
    return load(options.weights, None, options.model, options.classes, options.size, options.scaling, device)


def export_classifier(classifier: Classifier, options: Namespace) -> int:
    classifier.save(options.export)
    logger.info(
        f"Wrote {options.export}. Next: {format_command('predict', 'image.jpg', '--weights', options.export)}"
    )
    return 0


def print_predictions(classifier: Classifier, classify: ClassifyFunction, options: Namespace) -> int:
    """Classify files and directories.

    An unreadable file is named on standard error, and makes the status 1.
    """
    if options.plot:
        files.check_report_path(options.plot, "--plot")
    classifier = replace(classifier, classify=classify)
    print_prediction = make_printer(classifier, options.style, options.top, options.confidence)
    framer = classifier.make_framer(options.framing)
    reader = ImageReader(framer.read_image)
    paths = []
    with classifier.engine.limit_threads():
        for path, prediction in classifier.predict_files(
            reader.read_files(reader.find_files(options.images))
        ):
            clear_progress_bar()
            print_prediction(path, prediction)
            paths.append(path)
    framer.log_summary()

    if not paths and not reader.error_count:
        raise UserError(f"there are no images in {format_list(options.images)}.")
    if options.plot and paths:
        from lenet.evaluation.plots.prediction import draw_predictions

        files.write_file(options.plot, draw_predictions(paths, classifier, framer))
        logger.info(f"Drew {options.plot}")
    return 1 if reader.error_count else 0

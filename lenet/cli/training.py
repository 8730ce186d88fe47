"""The parts of train.py that only its command line needs: before `fit`, and after it."""

import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lenet import files
from lenet.cli.console import format_command
from lenet.cli.options import RECIPE_OPTIONS
from lenet.cli.scoring import print_accuracy, write_report
from lenet.cli.startup import freeze_heap
from lenet.data import sources
from lenet.data.dataset import Dataset
from lenet.devices import resolve_device
from lenet.errors import UserError
from lenet.evaluation.classifier import Classifier, load
from lenet.evaluation.report import Report
from lenet.images.decode import open_image
from lenet.logs import logger, result_logger
from lenet.networks import inputs, introspection
from lenet.networks.factory import NetworkFactory, find_factory, is_builtin_model
from lenet.networks.validation import validate_network
from lenet.serialization.loading import open_weights
from lenet.serialization.weights import check_weights_path
from lenet.training import checkpoint, distributed, recipes
from lenet.training.history import DivergenceError


@dataclass(frozen=True)
class Command:
    """One training command, whose output files are locked."""

    options: Namespace
    factory: NetworkFactory
    stored: checkpoint.Checkpoint | None

    @property
    def fit_options(self) -> dict[str, Any]:
        keys = {*RECIPE_OPTIONS, "recipe", "seed", "device", "init", "resume"} - {"channels"}
        checkpoint_path = files.get_sibling_path(self.options.out, ".checkpoint")
        return {key: value for key, value in vars(self.options).items() if key in keys} | {
            "checkpoint": checkpoint_path
        }

    def load_data(self) -> Dataset:
        options = self.options
        data = distributed.run_on_rank_zero(
            lambda: sources.load_data(options.data, options.data_dir, options.mirror, options.labels)
        )
        data.check_trainable()
        return checkpoint.restore_data(self.stored, data)[1]

    def build_network(self, class_count: int) -> nn.Module:
        """Build the network of model.py or --model. A checkpoint or --init sets its widths later."""
        options = self.options
        channels = options.channels
        if not (channels or options.init or self.stored):
            channels = recipes.get_network_settings(self.factory.constructor, "recipes", options.recipe).get(
                "channels"
            )
            channels = channels or recipes.get_recipe(options.recipe, self.factory.constructor).channels
        torch.manual_seed(options.seed)  # for the initial weights
        return self.factory.build_network(class_count, channels)

    def report_results(self, trained: Classifier, data: Dataset) -> None:
        """Score the weights file as it was saved, on the training device, and write the report."""
        options = self.options
        saved = load(options.out, net=trained.net)
        device = trained.result.settings["device"]
        if device != "cpu":
            pixels = data.test.sample_images(100).read_pixels(saved.metadata.preprocessing)
            if abs(saved.compute_probabilities(pixels) - trained.compute_probabilities(pixels)).max() < 0.02:
                saved = load(options.out, net=trained.net, device=next(trained.net.parameters()).device)
            else:
                logger.warning(f"The probabilities on {device} differ from the CPU's, so scoring on the CPU.")
        report = Report(saved, data.test, True, trained.result)
        write_report(report, report.png, options.out)
        self.fit_options["checkpoint"].unlink(missing_ok=True)
        print_accuracy(f"Saved {options.out}", report)

        examples = {"cat": Path("data/cat.jpg"), "Sneaker": Path("data/sneaker.png")}
        example = next(
            (path for name, path in examples.items() if name in data.classes and path.exists()), "image.jpg"
        )
        arguments = [] if options.out == Path("Lenet.pth") else ["--weights", options.out]
        arguments += (
            ["--model", options.model] if options.model and not is_builtin_model(options.model) else []
        )
        result_logger.info(f"Next: {format_command('predict', example, *arguments)}")
        if (
            saved.metadata.preprocessing.size <= 64
            and report["accuracy"] < 0.95
            and has_few_large_photos(data)
        ):
            logger.info(
                "On so few photos of this size, a pretrained network often does far better: "
                "try --model transfer"
            )


@contextmanager
def prepare_command(options: Namespace) -> Iterator[Command]:
    """Check the options, the output files and the network before any data loads."""
    freeze_heap()
    with ExitStack() as stack:
        stack.enter_context(distributed.join_process_group())
        if distributed.get_rank() > 0:
            logger.setLevel(logging.ERROR)
        if options.device != "auto":
            resolve_device(options.device)
        name, size, stored = distributed.run_on_rank_zero(lambda: open_files(options, stack))
        factory = find_factory(name, options.recipe, download=True, size=options.size or size)
        if not (options.init or stored or is_builtin_model(name) or (options.size or 0) > 256):
            check_factory(factory, options)
        try:
            yield Command(options, factory, stored)
        except DivergenceError as error:
            if distributed.get_rank() == 0:
                report_divergence(error, factory.name, options.out)
            raise


def open_files(
    options: Namespace, stack: ExitStack
) -> tuple[str | None, int | None, checkpoint.Checkpoint | None]:
    """Lock --out.

    Return the network's name and input size, as far as they are known, and any run to resume.
    """
    check_weights_path(options.out, "--out")
    files.check_writable(files.get_backup_path(options.out), "--out")
    stack.enter_context(files.lock_path(options.out))
    for suffix in (".json", ".png"):
        files.check_report_path(files.get_sibling_path(options.out, suffix), "--out")
    name = options.model
    size = None
    if options.init and (metadata := open_weights(options.init, name).metadata):
        name = name or (metadata.network if is_builtin_model(metadata.network) else None)
        size = metadata.preprocessing.size
    path = files.get_sibling_path(options.out, ".checkpoint")
    stored = checkpoint.read_checkpoint(path, options.resume)
    if stored and options.channels:
        checkpoint.check_unchanged(path, stored["settings"], {"channels": tuple(options.channels)})
    return name, stored["settings"].get("size") if stored else size, stored


def check_factory(factory: NetworkFactory, options: Namespace) -> None:
    """Validate the network, and check that its weights alone can rebuild it."""
    with introspection.silence_network():
        net, second_net = (factory.build_network(10, options.channels) for _ in range(2))
    settings = recipes.get_network_settings(net, "recipes", options.recipe)
    overrides = inputs.collect_overrides(
        net, options.size or settings.get("size"), options.scaling or settings.get("scaling")
    )
    probe = introspection.make_probe_inputs(inputs.infer_preprocessing(net, factory.name, overrides))
    validate_network(net, factory.name, probe)
    second_net.load_state_dict(net.state_dict())
    if not introspection.reproduces_logits(second_net, probe, introspection.compute_logits(net, probe)):
        raise UserError(
            f"{factory.name} uses a random value that is not in its state_dict, "
            "so its saved weights would not work. Register it:",
            '    self.register_buffer("order", torch.randperm(200))',
        )


def has_few_large_photos(data: Dataset) -> bool:
    if not data.train.paths or len(data.train) > 5000:
        return False
    with open_image(data.train.paths[0]) as image:
        return max(image.size) >= 128


def report_divergence(error: DivergenceError, network: str, weights_path: Path) -> None:
    """Use other file names, so that the existing weights keep their report and a new run can start."""
    history = [
        {key: value if math.isfinite(value) else None for key, value in row.items()} for row in error.history
    ]
    report = {
        "made_by": files.SIGNATURE,
        "network": network,
        "accuracy": None,
        "history": history,
        "settings": error.settings,
    }

    def draw_curves() -> bytes:
        from lenet.evaluation.plots.comparison import draw_comparison

        return draw_comparison({f"{network}, diverged": error.history}, with_loss=True)

    write_report(report, draw_curves, files.get_sibling_path(weights_path, ".diverged"))
    if (path := files.get_sibling_path(weights_path, ".checkpoint")).exists():
        files.rename_file(path, kept_path := files.get_sibling_path(weights_path, ".diverged.checkpoint"))
        error.add_note(
            f"The last checkpoint before that is kept. To start from its weights, add --init {kept_path}"
        )

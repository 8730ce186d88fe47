"""The two command lines."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lenet import parsing
from lenet.cli.console import format_command
from lenet.errors import UserError
from lenet.serialization.onnx_file import is_onnx
from lenet.training.recipes import RECIPES, SETTINGS

MODEL_HELP = (
    "deep, resnet, classic, transfer[:TIMM_NAME] or FILE.py[:NAME] (default: model.py, "
    "or what the weights name)"
)
RECIPE_OPTIONS = [name for name, setting in SETTINGS.items() if setting["help"]]


def make_argument_type(parser_function: parsing.Parser) -> Callable[[str], Any]:
    def parse_argument(text: str) -> Any:
        try:
            return parser_function(text)
        except ValueError as error:
            raise ArgumentTypeError(f"{text!r} is not {error}") from None

    return parse_argument


def add_setting(add: Callable[..., object], name: str) -> None:
    option = f"--{name.replace('_', '-')}"
    parser_function = SETTINGS[name]["parser"]
    description = SETTINGS[name]["help"]
    if parser_function is parsing.parse_bool:
        add(option, action=BooleanOptionalAction, help=description)
    elif name == "channels":
        add(
            option,
            type=make_argument_type(lambda text: parser_function([text])[0]),
            nargs="+",
            metavar="N",
            help=description,
        )
    else:
        add(
            option,
            type=make_argument_type(parser_function),
            metavar=SETTINGS[name]["metavar"],
            help=description,
        )


def parse_url(text: str) -> str:
    if urlsplit(text).scheme not in ("http", "https"):
        raise ArgumentTypeError("give an address that starts with https:// or http://")
    return text


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_png_path(text: str) -> Path:
    if not text.lower().endswith(".png"):
        raise ArgumentTypeError("give the name of the .png file to write")
    return parse_path(text)


def parse_names(text: str) -> list[str]:
    if not all(names := [name.strip() for name in text.split(",")]):
        raise ArgumentTypeError("give names with commas between them, as in cat,dog")
    return names


def add_weights_options(add: Callable[..., object]) -> None:
    """The options for reading weights."""
    add("--classes", type=parse_names, metavar="A,B,...", help="class names, for weights that have none")
    add(
        "--no-framing",
        dest="framing",
        action="store_false",
        help="never centre and rescale a subject to match the training set",
    )


def parse_training_options() -> Namespace:
    parser = ArgumentParser(description="Train LeNet, and save its weights and a report.")
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        default="cifar10",
        help="cifar10 (default), fashion-mnist, mnist, sample, DIRECTORY or FILE.npz",
    )
    add("--labels", metavar="CHOICE", help="folders, names[:REGEX] or FILE[:COLUMN]")
    add(
        "--data-dir",
        type=parse_path,
        default="data",
        metavar="DIR",
        help="where downloads go (default: data)",
    )
    add(
        "--mirror",
        type=parse_url,
        action="append",
        default=[],
        metavar="URL",
        help="download from here instead",
    )
    add = parser.add_argument_group("training (the recipe supplies whatever you leave out)").add_argument
    add("--model", metavar="NETWORK", help=MODEL_HELP)
    add("--init", metavar="FILE", help="start from these weights, or from `pretrained`")
    add("--recipe", choices=RECIPES, default="fast", help="default: fast")
    for name in RECIPE_OPTIONS:
        add_setting(add, name)
    add("--seed", type=make_argument_type(parsing.parse_seed), default=0, metavar="N", help="default: 0")
    add(
        "--device",
        type=make_argument_type(parsing.parse_device),
        default="auto",
        help="auto (default), cpu, cuda[:N], xpu[:N] or mps",
    )
    add = parser.add_argument_group("files").add_argument
    add("--out", type=parse_path, default="Lenet.pth", metavar="FILE", help="default: Lenet.pth")
    add("--resume", action="store_true", help="finish an interrupted run")
    add = parser.add_argument_group("instead of training").add_argument
    add("--test-only", action="store_true", help="score saved weights, and train nothing")
    add("--weights", type=parse_path, metavar="FILE", help="what --test-only scores (default: as --out)")
    add_weights_options(add)
    add("--compare", nargs="+", metavar="RUN.json", help="set these runs' reports side by side")
    add(
        "--plot", type=parse_png_path, metavar="FILE.png", help="where --compare draws (default: compare.png)"
    )
    options = parser.parse_args()

    if options.weights and not options.test_only:
        parser.error("--weights goes with --test-only; training saves to --out")
    if (options.classes or not options.framing) and not options.test_only:
        parser.error("--classes and --no-framing go with --test-only")
    if options.plot and not options.compare:
        parser.error("--plot goes with --compare; a run draws its report beside --out")
    if sum(map(bool, (options.resume or options.init, options.test_only, options.compare))) > 1:
        parser.error("--resume or --init, --test-only and --compare do not go together")
    if options.out.suffix.lower() in (".onnx", ".npz") or not options.out.name:
        parser.error("--out names a PyTorch weights file, such as Lenet.pth")
    options.weights = options.weights or options.out
    if options.test_only:
        check_weights_exist(options.weights)
    return options


def parse_prediction_options() -> Namespace:
    parser = ArgumentParser(description="Classify images with a trained LeNet.")
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE_OR_DIRECTORY", help="directories are searched recursively")
    source = parser.add_mutually_exclusive_group().add_argument
    source(
        "--weights",
        type=parse_path,
        default="Lenet.pth",
        metavar="FILE",
        help=".pth or .onnx (default: Lenet.pth)",
    )
    source("--pretrained", action="store_true", help="use the bundled CIFAR-10 weights")
    add("--model", metavar="NETWORK", help=MODEL_HELP)
    add_weights_options(add)
    for name in ("size", "scaling"):
        add_setting(add, name)
    add(
        "--top",
        type=make_argument_type(parsing.make_int_parser(1, 10**9)),
        metavar="K",
        help="print only the K likeliest classes",
    )
    style = parser.add_mutually_exclusive_group().add_argument
    style("--json", dest="style", action="store_const", const="json", help="one line of JSON per image")
    style("--csv", dest="style", action="store_const", const="csv", help="one row per image")
    add("--confidence", action="store_true", help="with --csv, add a column for the label's probability")
    add("--device", type=make_argument_type(parsing.parse_device), default="cpu", help="default: cpu")
    add(
        "--plot",
        type=parse_png_path,
        metavar="FILE.png",
        help="also draw the network's input and a saliency map",
    )
    add(
        "--export",
        type=parse_path,
        metavar="FILE.onnx",
        help="write the network as ONNX instead of classifying",
    )
    options = parser.parse_intermixed_args()

    if options.confidence and options.style != "csv":
        parser.error("--confidence goes with --csv")
    if options.export:
        if options.images or options.plot or options.style or options.top:
            parser.error("--export takes no images; it goes with --weights or --pretrained")
        if not is_onnx(options.export) or is_onnx(options.weights):
            parser.error("--export turns PyTorch weights into a file whose name ends in .onnx")
    elif not options.images:
        parser.error("name at least one image or directory")
    if options.pretrained:
        options.weights = "pretrained"
    else:
        check_weights_exist(options.weights, ", or add --pretrained to use the bundled CIFAR-10 weights")
    return options


def check_weights_exist(weights: Path, alternative: str = "") -> None:
    if not weights.is_file():
        raise UserError(
            f"there is no weights file {weights}. "
            f"Run `{format_command('train')}` first, or name one with --weights{alternative}."
        )

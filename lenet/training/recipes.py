"""Recipes: the settings of the training loop in train.py. Importing this loads no torch."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from lenet.errors import UserError
from lenet.images.preprocessing import parse_scaling, parse_size
from lenet.parsing import (
    Parser,
    make_choice_parser,
    make_int_parser,
    make_tuple_parser,
    parse_bool,
    parse_fraction,
    parse_non_negative,
    parse_positive,
    parse_proper_fraction,
    parse_setting,
)
from lenet.text import format_list

parse_optimizer = make_choice_parser("adam", "adamw", "sgd", "rmsprop")
parse_schedule = make_choice_parser("linear", "cosine", "constant")
parse_channels = make_tuple_parser(make_int_parser(1, 1024))
parse_count = make_int_parser(1, 10**9)


def define_setting(default: Any, parser: Parser, metavar: str = "", description: str = "") -> Any:
    """`fit` and a network's `recipes` take any setting.

    One with a `description` is an option of train.py too.
    """
    return field(default=default, metadata={"parser": parser, "metavar": metavar, "help": description})


@dataclass(frozen=True)
class Recipe:
    """The defaults are the classic demo's.

    Checkpoints store these fields, so a new one must default to off.
    """

    epochs: int = define_setting(5, make_int_parser(1, 100_000), "N", "passes over the training set")
    batch_size: int = define_setting(36, parse_count, "N", "images per step")
    optimizer: str = define_setting("adam", parse_optimizer, "NAME", "adam, adamw, sgd or rmsprop")
    lr: float = define_setting(0.001, parse_positive, "X", "the peak learning rate")
    schedule: str = define_setting("constant", parse_schedule, "NAME", "linear, cosine or constant")
    weight_decay: float = define_setting(0.0, parse_non_negative, "X", "the decay of weights, not biases")
    label_smoothing: float = define_setting(0.0, parse_proper_fraction, "X", "as in CrossEntropyLoss")
    flip: bool = define_setting(False, parse_bool, "", "mirror images (default: if that keeps the label)")
    shift: int = define_setting(0, make_int_parser(0, 512), "N", "translate images by up to N pixels")
    distort: float = define_setting(0.0, parse_proper_fraction, "FRACTION", "stretch and shear images")
    balance: bool = define_setting(False, parse_bool, "", "train as if all classes were equally common")
    aids: bool = define_setting(True, parse_bool, "", "--no-aids trains the network exactly as written")
    finetune: bool = define_setting(False, parse_bool, "", "train the last layer, then the frozen backbone")
    validation: float = define_setting(0.0, parse_proper_fraction, "FRACTION", "hold out validation images")
    patience: int = define_setting(0, make_int_parser(0, 100_000), "N", "stop after N epochs without gain")
    channels: tuple[int, ...] | None = define_setting(None, parse_channels, "N", "the convolutions' widths")
    size: int | None = define_setting(None, parse_size, "N", "pixels a side (default: the network's, or 32)")
    scaling: tuple[float, ...] | None = define_setting(
        None, parse_scaling, "S", "demo, unit, mnist, cifar10, imagenet, or MEANS,DEVIATIONS"
    )

    betas: tuple[float, float] = define_setting((0.9, 0.999), make_tuple_parser(parse_proper_fraction, 2))
    warmup: float = define_setting(0.0, parse_proper_fraction)  # the fraction of steps with a rising rate
    whiten: bool = define_setting(False, parse_bool)  # aids.py explains these two
    batch_norm: bool = define_setting(False, parse_bool)
    freeze_after: float = define_setting(1.0, parse_fraction)  # of the steps; then the first layer freezes
    first_layer_every: int = define_setting(1, parse_count)  # until then, it trains on one step in this many
    freeze_module: str = define_setting("", str)  # the name of a module that freezes with the first layer
    downscale_until: float = define_setting(0.0, parse_fraction)  # of the epochs; until then, 3/4 of the size
    finetune_after: float = define_setting(0.5, parse_fraction)  # of the epochs; then the backbone trains
    backbone_lr: float = define_setting(0.0002, parse_positive)
    bfloat16: bool = define_setting(False, parse_bool)  # on devices that have it in hardware
    calibrate: bool = define_setting(False, parse_bool)
    # The fraction of the epochs after which the calibration images join training.
    calibrate_after: float = define_setting(1.0, parse_fraction)
    sprint: bool = define_setting(False, parse_bool)  # a run of one or two epochs gets smaller batches
    limit_lr: bool = define_setting(False, parse_bool)  # a larger network than LeNet gets a lower rate
    # A small set gets enough epochs to train on this many images.
    min_images: int = define_setting(0, make_int_parser(0, 10**9))
    test_every: int = define_setting(1, parse_count)  # epochs from one row and checkpoint to the next

    @property
    def calibration_epoch(self) -> int:
        return max(1, int(self.calibrate_after * self.epochs))

    @property
    def full_size_epoch(self) -> int:
        """The last epoch always has the image size that prediction uses."""
        return min(round(self.downscale_until * self.epochs), self.epochs - 1)

    @property
    def finetune_epoch(self) -> int:
        return int(self.finetune_after * self.epochs)


FAST = Recipe(
    epochs=11,
    batch_size=384,
    lr=0.03,
    schedule="linear",
    betas=(0.8, 0.95),
    weight_decay=0.25,
    warmup=0.1,
    label_smoothing=0.1,
    flip=True,
    shift=1,
    whiten=True,
    batch_norm=True,
    freeze_after=0.45,
    first_layer_every=2,
    bfloat16=True,
    balance=True,
    calibrate=True,
    sprint=True,
    limit_lr=True,
    min_images=36_000,
)
BEST = replace(
    FAST,
    epochs=66,
    lr=0.01,
    betas=(0.9, 0.99),
    warmup=0.04,
    shift=2,
    distort=0.12,
    weight_decay=0.1,
    label_smoothing=0.2,
    sprint=False,
    freeze_after=0.6,
    first_layer_every=1,
    min_images=200_000,
)
RECIPES = {
    "fast": FAST,
    "best": BEST,
    "demo": Recipe(),
    "tutorial": Recipe(epochs=2, batch_size=4, channels=(6, 16), optimizer="sgd"),
}
SETTINGS = {setting.name: setting.metadata for setting in fields(Recipe)}


def parse_settings(values: dict[str, Any]) -> dict[str, Any]:
    """None leaves a setting to the recipe."""
    if unknown := values.keys() - SETTINGS.keys():
        raise UserError(f"there is no setting {unknown.pop()!r}. There are {format_list(SETTINGS, 50)}.")
    return {
        key: parse_setting(key, value, SETTINGS[key]["parser"])
        for key, value in values.items()
        if value is not None
    }


def get_network_settings(network: object, attribute: str, recipe_name: str) -> dict[str, Any]:
    """A network's `recipes` are overrides. Its `defaults` are still adapted to the data."""
    table = getattr(network, attribute, {})
    if isinstance(table, dict) and all(key in RECIPES and isinstance(table[key], dict) for key in table):
        return parse_settings(table.get(recipe_name, {}))
    if attribute == "defaults":  # a common name, which may mean something else
        return {}
    raise UserError(f"the network's `recipes` is {table!r}, not like {{'fast': {{'epochs': 8}}}}.")


def get_recipe(name: str, network: object) -> Recipe:
    if name not in RECIPES:
        raise UserError(f"there is no recipe {name!r}. Choose from {format_list(RECIPES)}.")
    return replace(RECIPES[name], **get_network_settings(network, "defaults", name))

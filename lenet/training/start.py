"""Starting a run, and restoring the network and the process after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lenet import parsing
from lenet.data.dataset import Dataset
from lenet.errors import UserError
from lenet.images.preprocessing import Preprocessing
from lenet.logs import logger, show_logs
from lenet.networks import inputs
from lenet.networks.factory import adopt_widths, get_origin
from lenet.networks.introspection import compute_logits, copy_network, make_probe_inputs, preserve_modes
from lenet.serialization import loading
from lenet.threads import limit_threads
from lenet.training import distributed, recipes
from lenet.training.aids import TrainingAids
from lenet.training.checkpoint import Checkpoint, check_unchanged, read_checkpoint, restore_data
from lenet.training.plan import make_plan
from lenet.training.random_state import isolate_random_state
from lenet.training.run import Run


@contextmanager
def start_run(
    net: nn.Module,
    data: Dataset,
    recipe: str = "fast",
    *,
    seed: int = 0,  # decides the order of the images, their augmentation, and dropout
    device: str | torch.device = "auto",  # or "cpu", "cuda", "cuda:1", "xpu" or "mps"
    init: str | Path | None = None,  # weights to start from, or "pretrained"
    checkpoint: str | Path | None = None,  # keep the run's state in this file
    resume: bool = False,  # and continue from it
    **options: Any,  # any setting of a Recipe
) -> Iterator[Run]:
    """Move `net` to the device and add the training aids, in place.

    After an exception, `net` is as it was.
    """
    if unknown := options.keys() - (recipes.SETTINGS.keys() - {"channels"}):
        raise TypeError(f"fit() got an unexpected keyword argument {unknown.pop()!r}")
    if isinstance(data, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise UserError(
            "fit takes a lenet.Dataset. "
            "Convert torch data sets with lenet.Dataset.from_torch(train_set, test_set)."
        )
    if not isinstance(net, nn.Module) or not isinstance(data, Dataset):
        raise UserError(
            "fit takes a network and a data set: lenet.fit(lenet.LeNet(), lenet.load_data(name))."
        )
    options = recipes.parse_settings(options)
    seed = parsing.parse_setting("seed", seed, parsing.parse_seed)
    device = parsing.parse_setting("device", device, parsing.parse_device)
    data.check_trainable()
    path = Path(checkpoint) if checkpoint else None
    with show_logs(), limit_threads(), torch.enable_grad(), isolate_random_state(seed, torch.device("cpu")):
        stored = distributed.run_on_rank_zero(lambda: read_checkpoint(path, resume) if path else None)
        stored, data = restore_data(stored, data)
        settings = {
            "recipe": recipe,
            "seed": seed,
            "processes": distributed.get_world_size(),
            "classes": data.classes,
            "training data": data.train.fingerprint,
            "test data": data.test.fingerprint,
            "validation data": data.validation.fingerprint if data.validation else None,
            "init": Path(init).name if init else stored and stored["settings"].get("init"),
        }
        base_recipe = recipes.get_recipe(recipe, net)
        overrides = recipes.get_network_settings(net, "recipes", recipe) | options
        if stored:  # a run keeps its own recipe, however the named one has been retuned since
            check_unchanged(path, stored["settings"], settings | options)
            base_recipe = recipes.Recipe(
                **{key: value for key, value in stored["settings"].items() if key in recipes.SETTINGS}
            )
            overrides = options
        elif resume:
            logger.info(f"There is no {path or 'checkpoint'}, so starting at the first epoch.")

        with preserve_network(net):
            preprocessing = prepare_network(net, data, overrides, init, stored)
            plan = make_plan(net, data, preprocessing, base_recipe, overrides, device, stored, bool(init))
            settings |= {"device": plan.device.type, **asdict(plan.recipe)}
            if stored:
                check_unchanged(path, stored["settings"], {"device": plan.device.type})
            elif plan.is_pretrained:
                logger.info(f"Starting from {init or 'the weights that the network already has'}.")
            aids = TrainingAids(net)
            with aids.cleanup, isolate_random_state(seed, plan.device):
                for placement in plan.placements:
                    aids.add_aids(placement, plan.sample_inputs)
                if plan.contiguous_after:
                    aids.end_channels_last(plan.contiguous_after)
                if plan.is_pretrained:
                    aids.initialize_as_identity(plan.sample_inputs)
                net.to(plan.device).train().zero_grad()
                run = Run(aids, plan, settings, overrides, path, stored)
                try:
                    yield run
                except KeyboardInterrupt:
                    logger.warning(run.writer.describe_interruption())
                    raise
                aids.fold_aids()  # in case the loop returned without `run.finish`


def prepare_network(
    net: nn.Module,
    data: Dataset,
    overrides: dict[str, Any],
    init: str | Path | None,
    stored: Checkpoint | None,
) -> Preprocessing:
    """Give `net` the widths of any checkpoint or initial weights, and those weights.

    Return its preprocessing.
    """
    name = get_origin(net).name
    file = (
        distributed.run_on_rank_zero(lambda: loading.open_weights(init, name))
        if init and not stored
        else None
    )
    channels = loading.infer_widths(file, net) if file else stored and stored["settings"]["channels"]
    vars(net).update(vars(adopt_widths(net, channels or None, len(data.classes))))
    if file:
        return loading.load_initial_weights(
            file, net, data.classes, overrides.get("size"), overrides.get("scaling")
        )
    if stored and hasattr(net, "shared_scaling"):
        vars(net)["shared_scaling"] = stored["shared_scaling"]
    stated = (
        stored["preprocessing"]
        if stored
        else inputs.collect_overrides(net, overrides.get("size"), overrides.get("scaling"))
    )
    preprocessing = inputs.infer_preprocessing(copy_network(net), name, stated)
    if any(map(nn.parameter.is_lazy, net.parameters())):  # one pass creates a lazy layer's parameters
        compute_logits(net, make_probe_inputs(preprocessing))
    return preprocessing


@contextmanager
def preserve_network(net: nn.Module) -> Iterator[None]:
    """Restore the device and requires_grad at the end.

    After an exception, restore the weights and modes too.
    """
    attributes = dict(vars(net))
    device = next(net.parameters(), torch.empty(0)).device
    flags = {parameter: parameter.requires_grad for parameter in net.parameters()}
    state = copy_network(net.cpu()).state_dict()
    state = {key: value for key, value in state.items() if not nn.parameter.is_lazy(value)}
    try:
        with preserve_modes(net):
            yield
        net.eval()
        vars(net)["lenet_fit_count"] = getattr(net, "lenet_fit_count", 0) + 1
    except BaseException:
        vars(net).clear()
        vars(net).update(attributes)
        net.load_state_dict(state, strict=False)
        raise
    finally:
        net.to(device).zero_grad()
        for parameter in net.parameters():
            parameter.requires_grad_(flags.get(parameter, True))

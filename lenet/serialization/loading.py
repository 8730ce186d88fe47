"""Loading weights into a network, and only into one that reproduces their stored logits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lenet.data.classes import CIFAR10
from lenet.errors import UserError, describe_error
from lenet.files import ASSETS_DIRECTORY
from lenet.images.preprocessing import THUMBNAIL, Preprocessing
from lenet.logs import logger
from lenet.networks import factory, inputs, introspection
from lenet.networks.factory import NetworkFactory, find_factory, get_origin
from lenet.networks.introspection import compute_logits, copy_network, make_probe_inputs
from lenet.networks.validation import validate_inference
from lenet.serialization.metadata import ModelMetadata, assume_metadata, build_scaling_error
from lenet.serialization.weights import WeightsFile, read_weights, strip_prefixes
from lenet.text import format_list


def open_weights(path: str | Path, model: str | None) -> WeightsFile:
    if path == "pretrained":
        if model == "resnet":
            raise UserError("there are no bundled weights for resnet. Train it, or use --model deep.")
        path = ASSETS_DIRECTORY / ("deep.pth" if model == "deep" else "pretrained.pth")
    if not (path := Path(path).expanduser()).is_file():
        raise UserError(f"there is no weights file {path}.")
    return read_weights(path)


def load_network(
    path: str | Path, network: nn.Module | str | None = None, size: Any = None, scaling: Any = None
) -> tuple[nn.Module, ModelMetadata, int, tuple[str, ...]]:
    """Load weights into `network`, or else the one that they name.

    Also return the number of classes, and the names to assume if the file has none.
    """
    if isinstance(network, type):
        raise UserError(f"net= takes a network, not its class. Write {network.__name__}().")
    file = open_weights(path, get_origin(network).name if isinstance(network, nn.Module) else network)
    with introspection.silence_network():
        if isinstance(network, nn.Module) and file.metadata:
            network = factory.adopt_widths(network, infer_widths(file, network), len(file.classes))
        net = find_network(file) if network is None else load_into_network(file, network)
        preprocessing = resolve_preprocessing(file, net, size, scaling)
        is_classic = not file.metadata and is_classic_network(file, net)
    name = get_origin(net).name
    if file.logits is None:
        validate_inference(net, name, make_probe_inputs(preprocessing))
    output_count = (
        introspection.trace_network(net, make_probe_inputs(preprocessing)[:1]).modules[-1].output.shape[1]
    )
    if output_count == 1:
        logger.info(
            f"{name} has one output, so it is read as a binary classifier: sigmoid gives the second class."
        )
        net.register_forward_hook(expand_output)
    metadata = file.metadata or ModelMetadata(file.classes, preprocessing)
    if not file.metadata and not is_classic:
        metadata = assume_metadata(file.path, preprocessing, file.classes)
    parameter_count = sum(parameter.numel() for parameter in net.parameters())
    metadata = replace(metadata, preprocessing=preprocessing, network=name, parameters=parameter_count)
    return net, metadata, max(2, output_count), CIFAR10 if is_classic and output_count == len(CIFAR10) else ()


def expand_output(_module: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
    return introspection.expand_binary_logits(logits)


def resolve_preprocessing(file: WeightsFile, net: nn.Module, size: Any, scaling: Any) -> Preprocessing:
    """`size` and `scaling` override what the file records."""
    name = get_origin(net).name
    if file.metadata:
        recorded = file.metadata.preprocessing
        if size is None and scaling is None:
            return recorded
        overrides = inputs.collect_overrides(
            net, size or recorded.size, recorded.scaling if scaling is None else scaling
        )
        overrides |= {"interpolation": recorded.interpolation, "crop": recorded.crop}
        preprocessing = inputs.infer_preprocessing(net, name, overrides)
        if preprocessing != recorded:
            logger.warning(f"{file.path} was trained on {recorded}. Using {preprocessing}, as you asked.")
        return preprocessing
    overrides = inputs.collect_overrides(net, size, scaling)
    preprocessing = inputs.infer_preprocessing(net, name, overrides)
    if not is_classic_network(file, net):
        if "scaling" not in overrides:
            raise build_scaling_error(file.path)
        logger.info(f"{name} reads {preprocessing}. If it was trained at another size, add --size.")
    return preprocessing


def load_into_network(file: WeightsFile, network: nn.Module | str) -> nn.Module:
    """Return a new network with the file's weights."""
    if network == "transfer" and file.metadata and file.metadata.network.startswith("transfer:"):
        network = file.metadata.network
    try:
        if isinstance(network, str):
            size = file.metadata.preprocessing.size if file.metadata else None
            net = rebuild_network(file, find_factory(network, size=size))
        else:
            net = apply_weights(file, copy_network(network))
    except ValueError as error:
        raise build_mismatch_error(
            file, network if isinstance(network, str) else get_origin(network).name, error
        ) from error
    if file.metadata and not file.metadata.network and not is_classic_network(file, net):
        logger.warning(
            f"{file.path} does not say which network made it. {get_origin(net).name} is not the classic."
        )
    return net


def find_network(file: WeightsFile) -> nn.Module:
    """A weights file never causes an import, so only model.py and the built-in networks are tried."""
    recorded_name = file.metadata.network if file.metadata else ""
    default = factory.DEFAULT_MODEL
    if factory.is_builtin_model(recorded_name):
        return load_into_network(file, recorded_name)
    try:
        if file.logits is None and recorded_name not in ("", default):
            raise ValueError("it was saved during the training of another network")
        net = rebuild_network(file, find_factory())
    except (ValueError, UserError) as error:
        if (file.logits is not None or not recorded_name) and (classic := load_as_classic(file)):
            logger.info(
                f"{default} is not the network of {file.path.name}, so using the classic LeNet, which is."
            )
            return classic
        raise (
            error if isinstance(error, UserError) else build_mismatch_error(file, default, error)
        ) from None
    if not recorded_name and load_as_classic(file) and not is_classic_network(file, net):
        raise UserError(
            f"{file.path} does not say which network made it, and {default} has changed from the classic "
            f"LeNet. If the file is older than that change, add --model classic; if not, --model {default}."
        )
    return net


def load_as_classic(file: WeightsFile) -> nn.Module | None:
    with suppress(ValueError):
        return rebuild_network(file, find_factory("classic"))
    return None


def is_classic_network(file: WeightsFile, net: nn.Module) -> bool:
    classic = load_as_classic(file)
    probe = make_probe_inputs(THUMBNAIL)
    return classic is not None and introspection.reproduces_logits(net, probe, compute_logits(classic, probe))


def build_mismatch_error(file: WeightsFile, name: str, cause: Exception) -> UserError:
    recorded_name = file.metadata.network if file.metadata else ""
    widths = f", with channels={file.channels}" if file.channels else ""
    return UserError(
        f"{file.path} does not fit {name}: {str(cause).rstrip('.')}.",
        f"It was trained with {recorded_name or 'another network'}{widths}. Train again, "
        "or name that network "
        "as it was then, with --model FILE.py (from Python: net=). The unedited LeNet is --model classic.",
    )


def apply_weights(file: WeightsFile, net: nn.Module) -> nn.Module:
    """Load the file into `net`, and return it. ValueError describes a mismatch."""
    try:
        file.load_into(net.cpu())
        if keys := [key for key, parameter in net.named_parameters() if not parameter.isfinite().all()]:
            raise UserError(f"{file.path} has non-finite values in {keys[0]}: its training diverged.")
        if not file.metadata or file.logits is None:
            net.eval()
            return net
        logits = compute_logits(net, make_probe_inputs(file.metadata.preprocessing))
    except (ValueError, UserError):
        raise
    except Exception as error:
        raise ValueError(f"the network fails to run ({describe_error(error)})") from error
    # Keys and shapes stay the same when ReLU becomes tanh, or max-pooling becomes averaging. Logits do not.
    if not introspection.is_close(logits, file.logits):
        raise ValueError("the layers match, but the network now computes something else")
    return net


def rebuild_network(file: WeightsFile, network_factory: NetworkFactory) -> nn.Module:
    """Try the recorded arguments, and then the class counts and widths that the tensors' shapes suggest."""
    tensors = [tensor for tensor in file.tensors.values() if tensor.ndim]
    lengths = [len(tensor) for tensor in tensors[::-1]]
    class_counts = dict.fromkeys([len(file.classes), *lengths[:1]] if file.classes else lengths)
    widths = tuple(len(tensor) for tensor in tensors if tensor.ndim == 4 and network_factory.takes_channels)
    prefixes = [widths[:length] for length in range(len(widths), 0, -1)]
    channel_choices = dict.fromkeys([file.channels, None, *prefixes, widths[::2] or None])
    errors: list[Exception] = []
    for class_count, channels in islice(product(class_counts or [1], channel_choices), 30):
        try:
            with limit_parameters(2 * sum(tensor.numel() for tensor in tensors) + 30_000_000):
                net = network_factory.build_network(class_count, channels)
        except UserError as error:
            errors.append(error)
            continue
        try:
            return apply_weights(file, net)
        except ValueError as error:
            errors.append(error)
    raise ValueError(errors[0])


@contextmanager
def limit_parameters(remaining_count: int) -> Iterator[None]:
    """A small file can suggest huge widths. A parameter is registered before its memory is touched."""

    def count_parameter(_module: nn.Module, _name: str, parameter: Any) -> None:
        nonlocal remaining_count
        remaining_count -= 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if remaining_count < 0:
            raise UserError("its shapes call for a far larger network than it holds")

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield


def infer_widths(file: WeightsFile, net: nn.Module) -> tuple[int, ...] | None:
    """Return the `channels` with which a network of this class would fit the file."""
    origin = get_origin(net)
    if not file.channels and origin.constructor:
        with suppress(ValueError), introspection.silence_network():
            return get_origin(
                rebuild_network(file, NetworkFactory(origin.name, origin.constructor))
            ).arguments.get("channels")
    return file.channels


def load_initial_weights(
    file: WeightsFile, net: nn.Module, classes: tuple[str, ...], size: Any, scaling: Any
) -> Preprocessing:
    """Load the file into `net`, which keeps its own last layer if the classes differ."""
    copy = copy_network(net).cpu()
    if file.metadata:
        preprocessing = file.metadata.preprocessing
    else:
        preprocessing = inputs.infer_preprocessing(
            copy, get_origin(net).name, inputs.collect_overrides(net, size)
        )
    stored_tensors = {strip_prefixes(key): tensor for key, tensor in file.tensors.items()}
    last_layer_state = {}
    for last in introspection.trace_network(copy, make_probe_inputs(preprocessing)).layers[-1:]:
        for key, parameter in list(last.module.named_parameters(recurse=False)):
            last_layer_state[f"{last.name}.{key}"] = parameter.detach()
            # To reproduce the stored logits, the copy needs a last layer of the file's size.
            stored = stored_tensors.get(strip_prefixes(f"{last.name}.{key}"), parameter)
            setattr(last.module, key, nn.Parameter(stored.float()))
    copy = load_into_network(file, copy)
    state = copy.state_dict()
    if file.classes != classes and last_layer_state:
        state |= last_layer_state
        dropped = [name for name in file.classes if name not in classes]
        consequence = f" It will no longer predict {format_list(dropped)}." if dropped else ""
        logger.warning(
            f"The classes are not those of {file.path.name}, so the last layer is new.{consequence}"
        )
    replace(file, state=state).load_into(net)
    return resolve_preprocessing(file, copy, size, scaling)

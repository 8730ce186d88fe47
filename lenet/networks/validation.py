"""Finding the errors in a user's network before it is trained or used."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from lenet.errors import UserError, describe_error
from lenet.files import PACKAGE_DIRECTORY
from lenet.networks.introspection import Trace, copy_network, is_close, silence_network
from lenet.text import format_shape

LIBRARY_DIRECTORIES = (PACKAGE_DIRECTORY, Path(torch.__file__).resolve().parent)
RESHAPING_FUNCTIONS = ("view", "reshape", "flatten", "squeeze", "contiguous")


def locate_frames(frames: list[traceback.FrameSummary]) -> list[tuple[str, int | None, str | None]]:
    """Return the file, line number and source of each frame in the user's code."""
    return [
        (frame.filename, frame.lineno, frame.line)
        for frame in frames
        if not any(map(Path(frame.filename).resolve().is_relative_to, LIBRARY_DIRECTORIES))
        and not frame.filename.startswith("<frozen")
        and Path(frame.filename).name != "contextlib.py"
    ]


@contextmanager
def wrap_network_errors(name: str, trace: Trace | None = None) -> Iterator[None]:
    """Convert an exception in the user's code to a UserError with its file, line and tensor shape."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        locations = locate_frames(traceback.extract_tb(error.__traceback__))
        if isinstance(error, SyntaxError):
            locations.append((error.filename or name, error.lineno, error.text))
        location = "{}, line {}".format(*locations[-1]) if locations else name
        notes = [f"    {source.strip()}" for _, _, source in locations[-1:] if source]
        if (
            calls := [call for call in trace.functions if not isinstance(call.inputs[0], nn.Parameter)]
            if trace
            else []
        ):
            notes.append(
                f"The last tensor used was {format_shape(calls[-1].inputs[0].shape)}, in {calls[-1].name}. "
                f"The network was given {format_shape(calls[0].inputs[0].shape)}."
            )
        raise UserError(f"{location}: {type(error).__name__}: {describe_error(error)}", *notes) from error


def run_forward(net: nn.Module, name: str, inputs: Tensor, training: bool = False) -> tuple[Tensor, Trace]:
    """Return the logits and the trace. Raise UserError unless there is one row for each image."""
    trace = Trace()
    with wrap_network_errors(name, trace), torch.set_grad_enabled(training):
        if net.train(training) is None:
            raise UserError(f"{name} overrides train(), which must return self.")
        logits = trace.run_network(net, inputs.clone())
    if not isinstance(logits, Tensor):
        mode = (
            " in train mode, as with auxiliary logits. Build it with aux_logits=False, or return"
            if training
            else ". Return"
        )
        raise UserError(f"{name} returns a {type(logits).__name__}{mode} the main logits alone.")
    if logits.ndim != 2 or len(logits) != len(inputs):
        raise UserError(
            f"{name} turns {format_shape(inputs.shape)} into {format_shape(logits.shape)}, "
            f"not {len(inputs)}×classes. "
            "Return one row of logits for each image: x.flatten(1) keeps the batch dimension."
        )
    return logits, trace


def validate_inference(net: nn.Module, name: str, inputs: Tensor) -> int:
    """Raise UserError unless `net` computes logits from each image alone. Return the number of outputs."""
    logits, trace = run_forward(net, name, inputs)
    used_tensors = {tensor for call in trace.functions for tensor in call.inputs}
    if any(isinstance(tensor, nn.Parameter) for tensor in used_tensors - set(net.parameters())):
        raise UserError(
            f"{name} uses a layer that is not registered, so it would never be trained or saved. Create each "
            "layer in __init__, not in forward, and keep several in an nn.ModuleList, "
            "not a list or dictionary:",
            "    self.conv = nn.Conv2d(3, 16, 5)",
            "    self.convs = nn.ModuleList([nn.Conv2d(3, 16, 5), nn.Conv2d(16, 32, 5)])",
        )
    functions = [call.name for call in trace.functions if call.name not in RESHAPING_FUNCTIONS]
    is_softmax = logits.min() >= 0 and is_close(logits.sum(1), torch.ones(len(inputs)))
    if is_softmax or functions[-1:] == ["sigmoid"]:
        raise UserError(
            f"{name} ends in a {'softmax' if is_softmax else 'sigmoid'}, but the loss and predict.py apply "
            "their own. Return the logits:",
            "    return self.fc(x)  # and nothing after the last layer",
        )
    if not logits.isfinite().all():
        raise UserError(f"{name} gives logits that are not finite numbers.")
    with silence_network():
        torch.rand(1)  # each trial pass starts from the current random state
        repeated_logits = run_forward(net, name, inputs)[0]
    if not is_close(repeated_logits, logits):
        raise UserError(f"{name} is random in eval mode. Give F.dropout the argument training=self.training.")
    if not is_close(run_forward(net, name, inputs[:1])[0], logits[:1]):
        raise UserError(
            f"{name} lets the images in a batch affect each other's logits. Check each dim= and view()."
        )
    return logits.shape[1]


def validate_network(net: nn.Module, name: str, inputs: Tensor, class_count: int | None = None) -> None:
    """Raise UserError unless a copy of `net` runs in both modes and in the backward pass."""
    net = copy_network(net)
    output_count = validate_inference(net, name, inputs)
    if class_count and output_count != class_count:
        binary_advice = " Two classes need two logits, for CrossEntropyLoss." if output_count == 1 else ""
        raise UserError(
            f"{name} has {output_count} outputs, but the data has {class_count} classes. "
            "Give its constructor a "
            f"num_classes argument (from Python, pass {class_count}), "
            f"and make that the last layer's size.{binary_advice}"
        )
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise UserError(f"{name} has no trainable parameters. Leave requires_grad on for one layer at least.")
    validate_backward(net, name, inputs)


def validate_backward(net: nn.Module, name: str, inputs: Tensor) -> None:
    """Modifies the gradients and buffers of `net`."""
    # Anomaly mode stores each operation's forward stack, which locates an error in the backward pass.
    with silence_network(), torch.enable_grad():
        try:
            run_forward(net, name, inputs, training=True)[0].sum().backward()
        except UserError:
            raise
        except Exception:
            with torch.autograd.set_detect_anomaly(True, check_nan=False):
                locate_backward_error(run_forward(net, name, inputs, training=True)[0], name)


def locate_backward_error(logits: Tensor, name: str) -> None:
    """Raise UserError with the source line of the forward operation whose backward pass fails."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            logits.sum().backward()
        except Exception as error:
            stack = re.findall(
                r'File "(.+)", line (\d+)', "".join(str(warning.message) for warning in caught)
            )
            frames = [traceback.FrameSummary(path, int(line), "") for path, line in stack]
            locations = locate_frames(frames + traceback.extract_tb(error.__traceback__))
            location = "{}, line {}".format(*locations[-1]) if locations else name
            notes = [f"    {source}" for _, _, source in locations[-1:] if source]
            raise UserError(
                f"{location}: the backward pass failed: {describe_error(error)}", *notes
            ) from error

"""Exporting a network to ONNX."""

import io
import json
import logging
from contextlib import redirect_stderr
from pathlib import Path

import torch
from torch import Tensor, nn

from lenet import files
from lenet.errors import UserError, describe_error
from lenet.logs import logger
from lenet.networks import introspection
from lenet.serialization.metadata import ModelMetadata
from lenet.serialization.onnx_file import Session, require_modules


class WithFeatures(nn.Module):
    """Adds a second output, for out-of-distribution detection."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with introspection.record_features(self.net) as features:
            return self.net(x), features[0]


def export_onnx(path: Path, net: nn.Module, metadata: ModelMetadata) -> None:
    require_modules("onnx", "onnxscript", "onnxruntime")
    files.check_writable(path, "--export")
    inputs = introspection.make_probe_inputs(metadata.preprocessing)
    expected = introspection.compute_logits(net, inputs)
    logging.disable(logging.CRITICAL)
    try:
        with introspection.silence_network(), redirect_stderr(io.StringIO()):
            content = convert_network(net, inputs[:3], metadata)
        logits = torch.from_numpy(Session(content).run_graph(inputs.numpy())[0])
    except Exception as error:
        cause = describe_error(error.__cause__ or error)
        if "data-dependent" in cause:
            cause = (
                "it branches on a tensor's values, and a graph would keep one branch. "
                "Use torch.cond instead of `if`."
            )
        raise UserError(f"{metadata.network} cannot be written as ONNX: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)
    if not introspection.is_close(logits - logits.mean(dim=1, keepdim=True), expected):
        raise UserError(f"{metadata.network} gives other logits as ONNX, so {path} was not written.")
    files.write_file(path, content, backup=True)
    if metadata.frame:
        logger.warning(
            f"These weights frame images, but the graph in {path} does not. predict.py still frames for it; "
            "any other program must supply images like the training set's."
        )


def convert_network(net: nn.Module, inputs: Tensor, metadata: ModelMetadata) -> bytes:
    program = torch.onnx.export(
        WithFeatures(net).eval() if metadata.components else net,
        (inputs,),
        input_names=["input"],
        output_names=["logits", "features"] if metadata.components else ["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which would reveal this machine's paths
    model = program.model_proto
    for key, value in metadata.to_record().items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()

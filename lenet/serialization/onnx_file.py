"""Opening and running an ONNX file. This imports no torch."""

import importlib.util
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lenet.errors import UserError, describe_error
from lenet.images.preprocessing import Preprocessing, parse_scaling, parse_size
from lenet.parsing import parse_setting
from lenet.serialization.metadata import ModelMetadata, assume_metadata, build_scaling_error
from lenet.text import format_shape
from lenet.threads import get_affinity_count, get_thread_count


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def require_modules(*modules: str) -> None:
    # ONNX Runtime stores a device ID and reports its use, unless this is set before it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if not all(map(importlib.util.find_spec, modules)):
        python = (
            " It needs Python 3.14: onnxruntime has no build for 3.15." if sys.version_info >= (3, 15) else ""
        )
        raise UserError(
            f"ONNX needs three optional libraries. Run: pip install onnx onnxscript onnxruntime.{python}"
        )


@dataclass
class Session:
    content: bytes
    directory: str = "."  # of any external data

    @cached_property
    def runtime(self) -> Any:
        require_modules("onnxruntime")
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the caller imported it first
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if min(get_thread_count(), get_affinity_count()) < (os.cpu_count() or 1):
            options.intra_op_num_threads = get_thread_count()  # its default ignores affinity and quotas
        # Idle threads would otherwise spin on the cores that decode the images.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", self.directory
        )
        return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])

    def run_graph(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return the outputs. A graph with a fixed batch size of 1 runs once for each image."""
        graph_input = self.runtime.get_inputs()[0]
        batches = np.split(inputs, len(inputs)) if graph_input.shape[0] == 1 else [inputs]
        results = [self.runtime.run(None, {graph_input.name: batch}) for batch in batches]
        return [np.concatenate(outputs) for outputs in zip(*results, strict=True)]

    def __reduce__(self) -> tuple:
        return Session, (self.content, self.directory)  # an InferenceSession cannot be pickled


def load_onnx(path: Path, size: Any, scaling: Any) -> tuple[Session, ModelMetadata, int]:
    """Also return the number of classes."""
    require_modules("onnxruntime")
    try:
        session = Session(path.read_bytes(), str(path.resolve().parent))
        properties = session.runtime.get_modelmeta().custom_metadata_map
    except OSError as error:
        raise UserError(f"{path}: {describe_error(error)}.") from error
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UserError(
            f"{path} is damaged, or ONNX Runtime cannot run it: {describe_error(error)}"
        ) from error
    record = {}
    for key, text in properties.items():
        with suppress(ValueError):  # another program's property
            record[key] = json.loads(text)
    if {"classes", "grey"} <= record.keys():
        if size or scaling is not None:
            raise UserError(f"{path} records its own size and scaling. Leave out --size and --scaling.")
        metadata = ModelMetadata.from_record(record, path)
    else:
        metadata = assume_metadata(path, infer_preprocessing(session, path, size, scaling))
    inputs = metadata.preprocessing.make_probe_inputs()[:2]
    try:
        logits = session.run_graph(inputs)[0]
    except Exception as error:
        raise UserError(
            f"{path} fails on an input of {format_shape(inputs.shape)}: {describe_error(error)}"
        ) from error
    if logits.ndim != 2 or logits.dtype.kind != "f" or not np.isfinite(logits).all():
        raise UserError(
            f"{path} gives {format_shape(logits.shape)} {logits.dtype}, not finite N×classes logits."
        )
    if (
        not metadata.classes
        and logits.min() >= 0
        and logits.max() <= 1
        and (logits.shape[1] == 1 or np.allclose(logits.sum(1), 1, atol=1e-3))
    ):
        raise UserError(
            f"{path} appears to end in a softmax or sigmoid. Export it without that, so that it gives logits."
        )
    return session, metadata, max(2, logits.shape[1])


def infer_preprocessing(session: Session, path: Path, size: Any, scaling: Any) -> Preprocessing:
    """For another program's file, whose input must be float32, N×C×H×W and square."""
    graph_inputs = session.runtime.get_inputs()
    shape = graph_inputs[0].shape
    sides = {side for side in shape[2:] if isinstance(side, int)}
    is_supported = len(shape) == 4 and shape[1] in (1, 3) and len(sides) <= 1
    if not is_supported or len(graph_inputs) > 1 or graph_inputs[0].type != "tensor(float)":
        actual = " and ".join(f"{value.type} {format_shape(value.shape)}" for value in graph_inputs)
        raise UserError(
            f"{path} takes {actual}. Only one square float input of N×C×H×W, with C of 1 or 3, is supported."
        )
    if scaling is None:
        raise build_scaling_error(path)
    if not (size or sides):
        raise UserError(f"{path} takes any image size. Add the --size that it was trained at.")
    scaling = parse_setting("scaling", scaling, parse_scaling)
    if len(scaling) > 2 * shape[1]:
        raise UserError(f"{path} reads one channel, so its scaling needs one mean and one deviation.")
    return Preprocessing(shape[1], parse_setting("size", size or sides.pop(), parse_size), scaling)

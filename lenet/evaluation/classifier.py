"""The public Classifier: a trained network with its class names, whichever engine runs it."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from lenet.data.dataset import Dataset
from lenet.data.training_hashes import save_record
from lenet.errors import UserError
from lenet.evaluation.report import Report, TrainingResult
from lenet.garbage import pause_garbage_collection
from lenet.images.decode import ImageLike, check_pixels
from lenet.images.reader import ImageReader, prefetch_images
from lenet.inference.engines import OnnxEngine, TorchEngine
from lenet.inference.predictor import Prediction, Predictor
from lenet.logs import logger, show_logs
from lenet.parsing import parse_device, parse_setting
from lenet.serialization.onnx_file import is_onnx, load_onnx
from lenet.text import format_list

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False, repr=False)
class Classifier(Predictor):
    result: TrainingResult = field(default_factory=TrainingResult)  # from lenet.fit

    @property
    def history(self) -> list[dict[str, float]]:
        return self.result.history

    def __repr__(self) -> str:
        return f"<Classifier: {self.metadata.network or 'a network'} with {len(self.classes)} classes>"

    def predict(self, images: Any, framing: bool = True) -> Any:
        """Return each class's probability, likeliest first, for a path, a PIL image or a uint8 array.

        A list of those, or an N×H×W×3 array, gives a list. A directory gives a dictionary by path.
        """

        def name_classes(prediction: Prediction) -> dict[str, float]:
            return {self.classes[i]: value for i, value in prediction.rank_classes().items()}

        return self.map_predictions(name_classes, images, framing)

    def is_out_of_distribution(self, images: Any, framing: bool = True) -> Any:
        """Return whether each image is unlike the training set, or None if the weights cannot tell."""
        return self.map_predictions(lambda prediction: prediction.out_of_distribution, images, framing)

    def map_predictions(self, convert: Any, images: Any, framing: bool) -> Any:
        framer = self.make_framer(framing)
        is_directory = isinstance(images, str | os.PathLike) and os.path.isdir(images)
        if not (is_directory or isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4):
            return self.map_predictions(convert, [images], framing)[0]
        is_large = is_directory or len(images) > self.metadata.preprocessing.batch_size
        with show_logs(), self.engine.limit_threads() if is_large else nullcontext():
            if is_directory:
                reader = ImageReader(framer.read_image)
                predictions = self.predict_files(reader.read_files(reader.find_files([os.fspath(images)])))
                results: Any = {path: convert(prediction) for path, prediction in predictions}
            else:
                jobs = prefetch_images(
                    check_pixels(images) if hasattr(images, "ndim") else images, framer.read_image
                )
                results = [convert(prediction) for prediction in self.predict_pixels(job() for job in jobs)]
            framer.log_summary()
        return results

    def predict_files(self, files: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, Prediction]]:
        """Take and yield each file's path, with its pixels replaced by its prediction."""
        for_paths, for_pixels = tee(files)
        return zip(
            (path for path, _ in for_paths),
            self.predict_pixels(pixels for _, pixels in for_pixels),
            strict=True,
        )

    def plot(self, images: ImageLike | Sequence[ImageLike], framing: bool = True) -> Image.Image:
        """Draw the network's input, a saliency map and the probabilities. A notebook shows the result."""
        from lenet.evaluation.plots.prediction import draw_predictions

        sources: Any = images if isinstance(images, list | tuple) else [images]
        return Image.open(io.BytesIO(draw_predictions(sources, self, self.make_framer(framing))))

    def evaluate(self, data: Dataset, framing: bool = True) -> Report:
        """Score the test images, one pass each. Classes are matched by name."""
        result = replace(self.result, settings=self.result.settings | {"data": data.name})
        with show_logs():
            return Report(self, data.test.remap_labels(data.classes, self.classes), framing, result)

    def save(self, path: str | Path) -> None:
        """Write weights, or ONNX if the name ends in .onnx. An existing file is kept as NAME.bak."""
        if (net := self.engine.get_network()) is None:
            raise UserError("this network came from an ONNX file, and cannot be saved again. Copy that file.")
        from lenet.networks.introspection import copy_network
        from lenet.serialization.onnx_export import export_onnx
        from lenet.serialization.weights import save_weights

        path = Path(path).expanduser()
        with show_logs():
            (export_onnx if is_onnx(path) else save_weights)(path, copy_network(net).cpu(), self.metadata)
            save_record(self.metadata.run)


def load(
    path: str | Path,
    net: "nn.Module | None" = None,
    model: str | None = None,
    classes: Sequence[str] | None = None,
    size: int | None = None,
    scaling: Any = None,
    device: Any = "cpu",
) -> Classifier:
    """Open weights, an .onnx file or "pretrained". For a network of your own, give `net` or `model`."""
    engine: TorchEngine | OnnxEngine
    device = parse_setting("device", device, parse_device)
    with show_logs(), pause_garbage_collection():
        if is_onnx(path):
            if device not in ("cpu", "auto"):
                raise UserError(f"ONNX files run on the CPU. Leave out --device {device}.")
            session, metadata, class_count = load_onnx(Path(path).expanduser(), size, scaling)
            engine = OnnxEngine(session)
            default_names: tuple[str, ...] = ()
        else:
            from lenet.devices import resolve_device
            from lenet.serialization.loading import load_network

            net, metadata, class_count, default_names = load_network(
                path, model if net is None else net, size, scaling
            )
            engine = TorchEngine(net, metadata.preprocessing, resolve_device(device))
        names = metadata.classes if classes is None else tuple(map(str, classes))
        if classes is None and not names:
            names = default_names or tuple(map(str, range(class_count)))
            logger.info(
                f"{path} has no class names, so assuming {format_list(names)}. Give others with --classes."
            )
        if len(names) != class_count or len(set(names)) != class_count:
            raise UserError(
                f"{path} has {class_count} classes, so --classes needs {class_count} different names."
            )
        return Classifier(replace(metadata, classes=names), engine)

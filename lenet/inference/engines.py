"""The engines that turn inputs into probabilities: torch and ONNX Runtime. Importing this loads no torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from lenet import threads
from lenet.images.preprocessing import Preprocessing
from lenet.serialization.onnx_file import Session

ClassifyFunction = Callable[[Any, np.ndarray], np.ndarray]  # as predict.py's `classify`
Outputs = tuple[np.ndarray, np.ndarray | None]  # probabilities, and the last layer's inputs if requested


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=float)
    return exponentials / exponentials.sum(axis=1, keepdims=True)


class TorchEngine:
    def __init__(self, net: Any, preprocessing: Preprocessing, device: Any = "cpu") -> None:
        """`net` is on the CPU, and is moved to `device`."""
        from lenet.networks.introspection import copy_network, make_probe_inputs, supports_channels_last

        probe = make_probe_inputs(preprocessing)
        self.channels_last = "mps" not in str(device) and supports_channels_last(net, probe)
        self.device = device
        self.net = net.to(device).eval()
        self.fit_count = getattr(net, "lenet_fit_count", 0)
        self.snapshot = copy_network(net)

    def get_network(self) -> Any:
        """The user may modify `net`.

        But once `fit` has trained it again, it belongs to another classifier.
        """
        return self.net if getattr(self.net, "lenet_fit_count", 0) == self.fit_count else self.snapshot

    def run_batch(
        self, inputs: np.ndarray, classify: ClassifyFunction | None, with_features: bool
    ) -> Outputs:
        import torch

        from lenet.networks.introspection import record_features

        net = self.get_network()
        inputs = inputs if self.channels_last else np.ascontiguousarray(inputs)
        recorder: Any = record_features(net) if with_features else nullcontext([])
        with torch.no_grad(), recorder as features:
            if classify:
                probabilities = classify(net, inputs)
            else:
                logits = net.eval()(torch.from_numpy(inputs).to(next(net.parameters()).device))
                probabilities = compute_softmax(logits.cpu().double().numpy())
        return probabilities, features[0].cpu().numpy() if features else None

    def limit_threads(self) -> AbstractContextManager[None]:
        return threads.limit_threads()

    def get_versions(self) -> dict[str, str]:
        import torch

        return {"torch": str(torch.__version__)}


class OnnxEngine:
    net = None

    def __init__(self, session: Session) -> None:
        self.session = session

    def get_network(self) -> None:
        return None

    def run_batch(self, inputs: np.ndarray, _: ClassifyFunction | None, with_features: bool) -> Outputs:
        logits, *others = self.session.run_graph(inputs)
        # A binary classifier's first logit is 0.
        logits = np.pad(logits, ((0, 0), (int(logits.shape[1] == 1), 0)))
        return compute_softmax(logits), others[0] if with_features else None

    def limit_threads(self) -> AbstractContextManager[None]:
        return nullcontext()  # the session's options do this

    def get_versions(self) -> dict[str, str]:
        import onnxruntime

        return {"onnxruntime": onnxruntime.__version__}

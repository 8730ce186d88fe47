"""Classify images with a trained network: python predict.py image.jpg"""

if __name__ == "__main__":
    from lenet.cli.startup import configure_process

    configure_process()  # settings that must be made before torch loads

from typing import TYPE_CHECKING

import numpy as np

from lenet.cli.console import handle_errors
from lenet.cli.options import parse_prediction_options
from lenet.cli.prediction import export_classifier, load_classifier, print_predictions

if TYPE_CHECKING:  # torch takes a second to load, and ONNX files do without it
    from torch import nn


def classify(net: "nn.Module", inputs: np.ndarray) -> np.ndarray:
    """N×3×32×32 normalized images -> N×classes probabilities. This script's predictions come from here.

    An .onnx file is the exception: ONNX Runtime runs that.
    """
    import torch

    device = next(net.parameters()).device
    net.eval()  # dropout and batch norm switch to their inference behaviour
    with torch.no_grad():  # there is no backward pass, so build no graph for one
        logits = net(torch.from_numpy(inputs).to(device)).cpu()  # N×classes
        return torch.softmax(logits.double(), dim=1).numpy()  # each row sums to 1


@handle_errors()
def main() -> int:
    options = parse_prediction_options()
    # This builds the network, calls load_state_dict, and checks it against the logits that the file stores.
    classifier = load_classifier(options, options.device)
    if options.export:
        return export_classifier(classifier, options)
    return print_predictions(classifier, classify, options)


if __name__ == "__main__":
    raise SystemExit(main())

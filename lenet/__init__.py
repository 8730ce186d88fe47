"""Train a small image classifier, and use it.

    data = lenet.load_data("sample")
    trained = lenet.fit(lenet.LeNet(len(data.classes)), data)
    trained.predict("shoe.jpg")

Each name loads on first use, so importing this package is quick and needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lenet.files import VERSION
from lenet.garbage import pause_garbage_collection
from lenet.scripts import import_script

if TYPE_CHECKING:
    from lenet.data.dataset import Dataset
    from lenet.data.sources import load_data
    from lenet.errors import UserError
    from lenet.evaluation.classifier import Classifier, load
    from lenet.evaluation.report import Report
    from lenet.networks.deep import Deep
    from lenet.networks.resnet import ResNet
    from lenet.networks.transfer import Transfer
    from lenet.scripts.model import LeNet
    from lenet.scripts.train import fit

__all__ = ["Classifier", "Dataset", "Deep", "LeNet", "Report", "ResNet", "Transfer", "UserError"]
__all__ += ["fit", "load", "load_data"]
__version__ = VERSION

_IN_SCRIPTS = {"LeNet": "model", "fit": "train"}
_IN_MODULES = {
    "Classifier": "evaluation.classifier",
    "Dataset": "data.dataset",
    "Deep": "networks.deep",
    "Report": "evaluation.report",
    "ResNet": "networks.resnet",
    "Transfer": "networks.transfer",
    "UserError": "errors",
    "load": "evaluation.classifier",
    "load_data": "data.sources",
}


@pause_garbage_collection()
def __getattr__(name: str) -> Any:
    if name in _IN_SCRIPTS:
        return getattr(import_script(_IN_SCRIPTS[name]), name)
    if name in _IN_MODULES:
        return getattr(importlib.import_module(f"lenet.{_IN_MODULES[name]}"), name)
    raise AttributeError(f"module 'lenet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

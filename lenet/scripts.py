"""model.py, train.py and predict.py: beside the package in a checkout, and inside it once installed."""

import importlib
import importlib.util
from functools import cache
from pathlib import Path
from types import ModuleType

from lenet.files import PACKAGE_DIRECTORY

SCRIPT_DIRECTORY = (
    PACKAGE_DIRECTORY / "scripts"
    if (PACKAGE_DIRECTORY / "scripts/model.py").exists()
    else PACKAGE_DIRECTORY.parent
)
__path__ = [str(SCRIPT_DIRECTORY)]  # which makes them importable as lenet.scripts.model, and so on


def is_importable(path: Path) -> bool:
    """Return whether `import model` finds this model.py, and not another project's."""
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    return bool(spec and spec.origin and Path(spec.origin).resolve() == path.resolve())


@cache
def import_script(name: str) -> ModuleType:
    """Use the top-level name if possible, so that `from model import LeNet` gives the same class."""
    is_top_level = is_importable(SCRIPT_DIRECTORY / f"{name}.py")
    return importlib.import_module(name if is_top_level else f"{__name__}.{name}")

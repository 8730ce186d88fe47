"""The shape of the package: which module may import which."""

import ast
from graphlib import TopologicalSorter

from conftest import ROOT, run_python

# The single files come below these.
LAYERS = [
    "cli",
    "training",
    "evaluation",
    "inference",
    "serialization",
    "networks",
    "data",
    "images",
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("lenet/**/*.py")
}


def list_imports(name):
    """Lazy ones, and those for type checking, too."""
    actual = set()
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            actual |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            actual |= {module if module in MODULES else node.module for module in inner}
    return actual


def get_layer(name):
    directory = name.split(".")[1]
    return LAYERS.index(directory) if directory in LAYERS else len(LAYERS)


def test_import_graph_is_layered_and_acyclic():
    graph = {name: list_imports(name) for name in MODULES if name != "lenet.__init__"}
    TopologicalSorter(graph).prepare()  # raises on a cycle
    for name, imported in graph.items():
        assert not imported & {"lenet", "model", "train", "predict"}, name
        assert all(get_layer(other) >= get_layer(name) for other in imported & MODULES.keys()), name


def test_api_never_imports_predict_script():
    code = """
import sys, lenet
data = lenet.load_data("sample")
lenet.fit(lenet.LeNet(), data, epochs=1).save("w.pth")
lenet.load("w.pth").evaluate(data)
print(*sys.modules)
"""
    assert not {"predict", "lenet.scripts.predict"} & set(run_python(code).split())


def test_only_cli_parses_prints_or_exits():
    for path in (ROOT / "lenet").rglob("*.py"):
        if path.parent.name != "cli":
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            words = {
                str(getattr(node, key, "")) for node in nodes for key in ("id", "attr", "name", "module")
            }
            assert not words & {"argparse", "Namespace", "print", "exit", "SystemExit"}, path
            assert not any(word.startswith("lenet.cli") for word in words), path


def test_import_has_no_side_effects_or_heavy_dependencies():
    code = """
import gc, os, pkgutil, signal, sys, warnings, logging
import lenet, predict
assert "torch" not in sys.modules and "matplotlib" not in sys.modules
import torch, PIL.Image
def state():
    settings = gc.get_threshold(), torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS, sys.excepthook
    return settings, dict(os.environ), signal.getsignal(15), logging.root.handlers[:], warnings.filters[:]
assert gc.get_threshold()[0] < 10_000 and PIL.Image.MAX_IMAGE_PIXELS < 10**8
before = state()
import train
for name in lenet.__all__: getattr(lenet, name)
assert state() == before
lenet.load("pretrained").predict(PIL.Image.new("RGB", (9, 9)))
print(*sys.modules)
"""
    assert not {"torchvision", "matplotlib", "scipy", "requests", "onnxruntime", "timm"} & set(
        run_python(code).split()
    )

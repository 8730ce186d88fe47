"""Other people's network files, weights and ONNX files: correct, or refused with the true cause."""

import argparse
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import ROOT, make_npz, make_stripes, predict_probabilities, run_predict, run_train
from PIL import Image, ImageDraw

import lenet
from lenet.networks import hub
from lenet.networks.factory import find_factory

NETWORK = """import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 5, 4)
        self.fc = nn.Linear(196, num_classes)

    def forward(self, x):
        return self.fc(self.conv(x).relu().flatten(1))

"""
OPTIONS = ("--model", "net.py", "--scaling", "unit")
SAVE = "torch.save({}, 'Lenet.pth')"


def write_network(suffix="", *changes, class_count=3):
    """Write net.py, and return a network of its unedited class."""
    source = NETWORK
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    Path("net.py").write_text(source + suffix)
    namespace = {}
    exec(NETWORK, namespace)
    return namespace["Net"](class_count).eval()


def compute_logits(net, path):
    return net(torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)[None] / 255)[0].detach()


@pytest.mark.parametrize(
    "script",
    [
        f"net = Net()\nfor _ in range(2):\n    net(torch.rand(1, 3, 32, 32)).sum().backward()\n{SAVE}",
        f"def main():\n    {SAVE}\nmain()",
        f"class Trainer:\n    def run(self):\n        {SAVE}\n        return Net()\nmodel = Trainer().run()",
        "import argparse, not_installed\nargs = argparse.ArgumentParser().parse_args()",
        "import os\nos.remove('Lenet.pth')",
    ],
)
def test_top_level_side_effects_never_run(script, image):
    torch.save(write_network(script).state_dict(), "Lenet.pth")
    before = Path("Lenet.pth").read_bytes()
    assert "without running the statements at lines" in run_predict(image, *OPTIONS).err
    assert Path("Lenet.pth").read_bytes() == before


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("import argparse\nWIDTH = argparse.ArgumentParser().parse_args().width", 15),
        (f"def get_width():\n    {SAVE}\n    return 4\nWIDTH = get_width()", 15),
        (f"def main():\n    global WIDTH\n    WIDTH = 4\n    {SAVE}\nmain()", 17),
    ],
)
def test_network_that_depends_on_side_effect_is_refused(script, line):
    write_network(script, ("3, 4, 5", "3, WIDTH, 5"))
    assert f"net.py, line {line}" in run_train("--data", make_npz(), "--model", "net.py", status=1).err
    assert not Path("Lenet.pth").exists()


def test_imported_file_with_side_effect_is_refused():
    Path("blocks.py").write_text(f"import torch\nWIDTH = 4\n{SAVE}")
    write_network("from blocks import WIDTH", ("3, 4, 5", "3, WIDTH, 5"))
    assert "blocks.py, line 3" in run_train("--data", make_npz(), "--model", "net.py", status=1).err
    assert not Path("Lenet.pth").exists()


@pytest.mark.parametrize(
    "script",
    [
        "CONFIG = {'width': 2}\nCONFIG['width'] = 7",
        "CONFIG = {}\nCONFIG.update(width=7)",
        "CONFIG = {}\ndef configure():\n    CONFIG['width'] = 7\nconfigure()",
        "from .settings import CONFIG",
        "def get_config(pretrained=False):\n    if pretrained:\n        download()\n    return {'width': 7}\n"
        "CONFIG = get_config()",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from nowhere import "
        "Count\nCONFIG = {'width': 7}",
    ],
)
def test_statements_that_change_the_network_run(script):
    Path("settings.py").write_text("CONFIG = {'width': 7}")
    annotation = (
        "num_classes: Count = 3" if "Count" in script and sys.version_info >= (3, 14) else "num_classes=3"
    )
    write_network(script, ("3, 4, 5", "3, CONFIG['width'], 5"), ("num_classes=3", annotation))
    assert find_factory("net.py").build_network(3).conv.out_channels == 7


def test_instance_keeps_its_modifications():
    Path("net.py").write_text(
        "from torch import nn\nnet = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 9))\n"
        "for p in net.parameters():\n    p.requires_grad = False\nnet[1] = nn.Linear(2, "
        "3)\nnet(None).backward()"
    )
    net = find_factory("net.py").build_network(3)
    assert [(len(p), p.requires_grad) for p in net.parameters()] == [
        (2, False),
        (2, False),
        (3, True),
        (3, True),
    ]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazy_import_of_sibling_resolves():
    Path("lazy_settings.py").write_text("WIDTH = 7")
    write_network("lazy from lazy_settings import WIDTH", ("3, 4, 5", "3, WIDTH, 5"))
    assert find_factory("net.py").build_network(3).conv.out_channels == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            (
                "return self.fc(self.conv(x).relu().flatten(1))",
                "y = self.fc(self.conv(x).flatten(1)); return (y, y) if self.training else y",
            ),
            "aux_logits=False",
        ),
        (("196", "84"), "Only square inputs"),
        ((".relu()", ".sigmoid().add_(1)"), "net.py, line 12: the backward pass failed"),
        (("196, num_classes", "196, 1"), "two logits"),
        (
            ("    def forward", "    def train(self, mode=True): super().train(mode)\n    def forward"),
            "must return self",
        ),
    ],
)
def test_untrainable_network_is_refused_with_its_cause(change, message):
    write_network("", change)
    assert message in run_train("--data", make_npz(class_count=2), "--model", "net.py", status=1).err


def test_single_logit_is_a_binary_classifier(image):
    net = write_network(class_count=1)
    torch.save(net.state_dict(), "Lenet.pth")
    probability = float(compute_logits(net, image).sigmoid())
    expected = pytest.approx({"no": 1 - probability, "yes": probability}, abs=1e-5)
    assert predict_probabilities(image, *OPTIONS, "--classes", "no,yes") == expected
    lenet.load("Lenet.pth", model="net.py", scaling="unit", classes=["no", "yes"]).save("saved.pth")
    assert predict_probabilities(image, "--model", "net.py", "--weights", "saved.pth") == expected
    pytest.importorskip("onnxscript")
    run_predict("--model", "net.py", "--weights", "saved.pth", "--export", "net.onnx")
    assert predict_probabilities(image, "--weights", "net.onnx") == expected


def test_weights_of_network_with_softmax_are_refused(image):
    torch.save(write_network("", (".flatten(1))", ".flatten(1)).softmax(1)")).state_dict(), "Lenet.pth")
    assert "ends in a softmax" in run_predict(image, *OPTIONS, status=1).err


@pytest.mark.parametrize(
    ("extras", "expected"),
    [
        ({"args": argparse.Namespace(lr=0.1, root=Path("data"))}, "0123456789"),
        ({"class_to_idx": {name: 9 - index for index, name in enumerate("abcdefghij")}}, "jihgfedcba"),
        ({"classes": list("qrstuvwxyz")}, "qrstuvwxyz"),
    ],
)
def test_class_names_come_from_the_file_or_are_numbers(extras, expected):
    torch.save({"state_dict": write_network(class_count=10).state_dict(), **extras}, "Lenet.pth")
    assert lenet.load("Lenet.pth", model="net.py", scaling="unit").classes == tuple(expected)


def test_safetensors_file_loads(classic_weights, image):
    safetensors.torch.save_file(classic_weights, "model.safetensors")
    assert predict_probabilities(image, "--weights", "model.safetensors") == predict_probabilities(image)


def test_pre_1_6_error_gives_working_conversion(classic_weights, image):
    torch.save(classic_weights, "old.pth", _use_new_zipfile_serialization=False)
    exec(run_predict(image, "--weights", "old.pth", status=1).err.splitlines()[-1].strip())
    assert predict_probabilities(image, "--weights", "converted.pth") == predict_probabilities(image)


def test_mnist_scaling_frames_drawings():
    torch.save(write_network().state_dict(), "Lenet.pth")
    drawing = Image.new("L", (200, 200), "white")
    ImageDraw.Draw(drawing).ellipse((20, 20, 70, 100), outline="black", width=5)
    drawing.save("zero.png")
    assert "not framed or inverted" in run_predict("zero.png", *OPTIONS).err
    assert "Framed 1 " in run_predict("zero.png", "--model", "net.py", "--scaling", "mnist").err


@pytest.mark.filterwarnings("ignore")
def test_foreign_onnx_runs_with_scaling(image):
    pytest.importorskip("onnxscript")
    net = write_network()
    for module, name in ((net, "net.onnx"), (torch.nn.Sequential(net, torch.nn.Softmax(1)), "softmax.onnx")):
        torch.onnx.export(module.eval(), (torch.zeros(1, 3, 32, 32),), name, verbose=False)
    assert "--scaling" in run_predict(image, "--weights", "net.onnx", status=1).err
    expected = dict(zip("012", compute_logits(net, image).softmax(0).tolist(), strict=True))
    assert (
        lenet.load("net.onnx", scaling="unit").predict([image, image])
        == [pytest.approx(expected, abs=1e-5)] * 2
    )
    assert "softmax" in run_predict(image, "--weights", "softmax.onnx", "--scaling", "unit", status=1).err


@pytest.mark.parametrize("kind", ["color", "gray data", "gray network", "transfer"])
def test_documented_onnx_example_matches_predict(kind, monkeypatch):
    pytest.importorskip("onnxscript")
    model = "net.py"
    write_network("", *[("Conv2d(3", "Conv2d(1")] * (kind == "gray network"))
    if kind == "transfer":
        timm = pytest.importorskip("timm")
        torch.save(timm.create_model("test_resnet.r160_in1k").state_dict(), "backbone.pth")
        monkeypatch.setattr(hub, "download_weights", lambda *_: "backbone.pth")
        model = "transfer:test_resnet.r160_in1k"
    make_npz(**{"x_train": make_stripes(64, 3)[0][..., 0]} if kind == "gray data" else {})
    run_train("--data", "data.npz", "--epochs", 2, "--model", model)
    run_predict("--model", model, "--export", "lenet.onnx")
    noise = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(noise).resize((900, 600)).save("photo.jpg")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.DOTALL)[1], namespace)
    actual = dict(zip(namespace["metadata"]["classes"], namespace["probabilities"].tolist(), strict=True))
    assert actual == pytest.approx(predict_probabilities("photo.jpg", "--model", model), abs=1e-4)
    is_unknown = lenet.load("lenet.onnx").is_out_of_distribution("photo.jpg")
    assert is_unknown == lenet.load("Lenet.pth", model=model).is_out_of_distribution("photo.jpg")
    assert (is_unknown is None) == (kind != "transfer")


def test_imports_from_parent_package_resolve():
    Path("repository/models").mkdir(parents=True)
    Path("repository/widths.py").write_text("WIDTH = 7")
    write_network("from ..widths import WIDTH", ("3, 4, 5", "3, WIDTH, 5"))
    Path("net.py").rename("repository/models/net.py")
    assert find_factory("repository/models/net.py").build_network(3).conv.out_channels == 7


def test_installed_libraries_are_not_scanned():
    Path("site-packages/project").mkdir(parents=True)
    Path("site-packages/torch.py").write_text("input()")
    write_network()
    Path("net.py").rename("site-packages/project/net.py")
    assert find_factory("site-packages/project/net.py").build_network(3).fc.out_features == 3

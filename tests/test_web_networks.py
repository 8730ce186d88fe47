"""Networks and weights as people find them on the web, at any size and with any scaling."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    add_layer,
    have_same_weights,
    interrupt_training,
    make_npz,
    make_stripes,
    predict_probabilities,
    read_report,
    run_predict,
    run_train,
    write_edited_network,
)
from PIL import Image
from torch import nn

import lenet
from lenet.networks.factory import find_factory
from lenet.training import loaders
from lenet.training.checkpoint import CheckpointWriter

GREY = ("Conv2d(3,", "Conv2d(1,")
QUICK_RUN = ("--data", "data.npz", "--epochs", 4)
SMALL = "nn.Sequential(nn.Flatten(), nn.Linear(784, 9), nn.ReLU(), nn.Linear(9, 3))"


@pytest.fixture(autouse=True)
def data(scratch_directory):
    make_npz(count=96)


def write_source(text):
    Path("net.py").write_text(f"from torch import nn\n{text}\n")
    return "net.py"


@pytest.mark.parametrize(
    ("changes", "options", "shape"),
    [
        ([GREY], [], (1, 32, 32)),
        ([GREY, ("second * 25", "second * 16")], ["--scaling", "mnist"], (1, 28, 28)),
        ([("second * 25", "second * 169")], ["--size", 64, "--scaling", "imagenet"], (3, 64, 64)),
        (
            [("second * 25", "second * 81"), ("(nn.Module):", "(nn.Module):\n    reads = {'size': 48}")],
            [],
            (3, 48, 48),
        ),
    ],
)
def test_preprocessing_is_stored_with_weights(changes, options, shape, image):
    arguments = (*QUICK_RUN, "--model", write_edited_network(*changes), *options)
    assert "It reads {}×{}×{}".format(*shape) in run_train(*arguments, "--out", "whole.pth").err
    interrupt_training(CheckpointWriter, "write_checkpoint", *arguments)
    run_train(*arguments, "--resume")
    assert have_same_weights("whole.pth", "Lenet.pth")
    assert read_report()["accuracy"] == 1

    from torchvision import transforms

    mean, deviation = np.reshape(read_report()["settings"]["scaling"], (2, -1))
    steps = [transforms.Resize(shape[1:]), transforms.Grayscale() if shape[0] == 1 else lambda x: x]
    prepare = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, deviation)])
    net = find_factory("edited.py").constructor(3)
    net.load_state_dict(torch.load("Lenet.pth"))
    expected = dict(zip("012", net(prepare(Image.open(image))[None]).softmax(1)[0].tolist(), strict=True))
    assert predict_probabilities(image, "--model", "edited.py", "--plot", "why.png") == pytest.approx(
        expected, abs=2e-3
    )
    if shape[0] == 1 and options:
        pytest.importorskip("onnxscript")
        run_predict("--model", "edited.py", "--export", "net.onnx")
        assert predict_probabilities(image, "--weights", "net.onnx") == pytest.approx(expected, abs=2e-3)


def test_other_size_is_suggested_not_assumed():
    result = run_train(*QUICK_RUN, "--model", write_edited_network(("second * 25", "second * 169")), status=1)
    assert "--size 64" in result.err


@pytest.mark.parametrize("max_bytes", [2**30, 0])
def test_files_are_read_at_input_size(max_bytes, monkeypatch):
    """Stripes of one pixel, which are the same grey in any smaller copy."""
    monkeypatch.setattr(loaders, "MAX_PIXEL_BYTES", max_bytes)
    lines = np.indices((64, 64)) % 2 * 200 + np.random.default_rng(0).integers(0, 50, (20, 2, 64, 64))
    for number, label in np.ndindex(20, 2):
        Path(f"d/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(lines[number, label].astype(np.uint8)).save(f"d/{label}/{number}.png")
    torch.manual_seed(0)  # from some initial weights, all four ReLUs become inactive
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    data = lenet.load_data("d")
    assert lenet.fit(net, data, size=64, epochs=30, lr=0.05).evaluate(data)["accuracy"] == 1


def test_oversized_batch_is_refused(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 1000, raising=False)
    assert "Lower --size or --batch-size" in run_train(*QUICK_RUN, status=1).err
    run_train(*QUICK_RUN, "--size", 100_000, status=2)


@pytest.mark.parametrize(
    "text",
    [
        f"net = {SMALL}",
        f"def make(n_classes):\n    return {SMALL.replace('3)', 'n_classes)')}\ndef test():\n    make(3)",
        f"def make(**options):\n    return {SMALL.replace('3)', 'options[KEY])')}\nKEY = 'num_classes'",
        "class Block(nn.Sequential):\n    def __init__(self, inner): super().__init__(inner)\n"
        f"def make(): return Block({SMALL})",
    ],
)
def test_factory_functions_and_instances_are_found(text, image):
    run_train(*QUICK_RUN, "--model", write_source(text))
    assert read_report()["accuracy"] == 1
    assert next(iter(predict_probabilities(image, "--model", "net.py"))) == "0"


def test_ambiguous_file_lists_its_networks():
    write_source(f"def small(): return {SMALL}\ndef large(): return small()\ndef mean(x): return x")
    assert "Its networks are: small, large." in run_train(*QUICK_RUN, "--model", "net.py", status=1).err
    run_train(*QUICK_RUN, "--model", "net.py:large")


def test_imported_torchvision_network_trains():
    write_source("from torchvision.models import squeezenet1_1")
    run_train("--data", "data.npz", "--epochs", 1, "--model", "net.py")
    assert len(torch.load("Lenet.pth")["classifier.1.bias"]) == 3


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ([add_layer("[nn.Conv2d(3, 3, 1)]"), ("conv1(x)", "conv1(self.extra[0](x))")], "nn.ModuleList(["),
        ([("conv1(x)", "conv1(nn.Conv2d(3, 3, 1)(x))")], "layer in __init__"),
        ([("flatten(1))))))", "flatten(1)))))).sigmoid()")], "return self.fc(x)"),
        ([("self, num_classes", "self, width, num_classes")], "LeNet(width=..., num_classes=num_classes)"),
    ],
)
def test_network_error_includes_fix(changes, advice):
    result = run_train("--data", "missing", "--model", write_edited_network(*changes), status=1)
    assert advice in result.err


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_network_trains():
    run_train(
        *QUICK_RUN,
        "--model",
        write_edited_network(("nn.Linear(120, 84)", "nn.utils.weight_norm(nn.Linear(120, 84))")),
    )
    assert read_report()["accuracy"] == 1


def test_frozen_parameters_are_unchanged():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 5), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 5), nn.Flatten(), nn.Linear(2304, 3)
    )
    for part in (net[0], net[1], net[2].bias, net[4].bias):
        part.requires_grad_(False)
    before = {key: tensor.clone() for key, tensor in net.state_dict().items()}
    pixels, labels = make_stripes(96, 3)
    lenet.fit(net, lenet.Dataset.from_arrays(pixels[..., 0], labels), epochs=3)
    assert [key for key in before if not torch.equal(before[key], net.state_dict()[key])] == [
        "2.weight",
        "4.weight",
    ]


def test_foreign_weights_require_scaling(image):
    write_edited_network(add_layer("nn.BatchNorm2d(16)"), ("self.conv1(x)", "self.extra(self.conv1(x))"))
    net = find_factory("edited.py").constructor(3).eval()
    older = {key: tensor for key, tensor in net.state_dict().items() if "tracked" not in key}
    torch.save({"state_dict": older, "accuracy": np.float64(0.7), "losses": np.ones(3)}, "Lenet.pth")
    assert "--scaling" in run_predict(image, "--model", "edited.py", status=1).err
    assert (
        "--scaling"
        in run_train(
            *QUICK_RUN, "--model", "edited.py", "--init", "Lenet.pth", "--out", "a.pth", status=1
        ).err
    )
    inputs = torch.tensor(np.array(Image.open(image))).permute(2, 0, 1)[None] / 255
    expected = dict(zip("012", net((inputs - 0.1) / 0.05).softmax(1)[0].tolist(), strict=True))
    assert predict_probabilities(image, "--model", "edited.py", "--scaling", "0.1,0.05") == pytest.approx(
        expected, abs=1e-5
    )
    net.reads = {"scaling": (0.1, 0.05)}
    assert lenet.load("Lenet.pth", net=net).predict(image) == pytest.approx(expected, abs=1e-5)


def test_init_pretrained_adopts_widths():
    run_train(*QUICK_RUN, "--model", "deep", "--init", "pretrained")
    net, data = lenet.Deep(3), lenet.load_data("data.npz")
    trained = lenet.fit(net, data, init="pretrained", epochs=4)
    assert trained.evaluate(data)["accuracy"] == 1
    assert trained.metadata.parameters == read_report()["parameters"]
    torch.testing.assert_close(net.state_dict(), trained.net.state_dict())
    with pytest.raises(lenet.UserError, match="does not fit"):
        lenet.fit(lenet.Deep(3, (4, 4, 4, 4)), data, init="pretrained")


def test_lazy_layers_train_and_load(image):
    run_train(
        *QUICK_RUN, "--model", write_edited_network(("nn.Linear(second * 25, 120)", "nn.LazyLinear(120)"))
    )
    assert read_report()["accuracy"] == 1
    assert next(iter(predict_probabilities(image, "--model", "edited.py"))) == "0"

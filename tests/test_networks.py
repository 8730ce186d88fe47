"""Networks that users write: each trains as written, or gets a message."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    DROPOUT,
    add_layer,
    have_same_weights,
    interrupt_training,
    make_inputs,
    make_npz,
    make_stripes,
    predict_probabilities,
    read_report,
    run_predict,
    run_train,
    write_edited_network,
)
from torch import nn

import lenet
from lenet.networks import factory, introspection
from lenet.networks.factory import find_factory
from lenet.training import aids, placement
from lenet.training.checkpoint import CheckpointWriter
from lenet.training.recipes import BEST

FIRST, SECOND = (f"x = max_pool2d(relu(self.conv{n}(x)), 2)" for n in (1, 2))
LAST = "return self.fc3(relu(self.fc2(relu(self.fc1(x.flatten(1))))))"
TANH = ("import max_pool2d, relu", "import max_pool2d, tanh as relu")


BRANCHING = [(SECOND, f"{SECOND}; x = x / 2 if x.mean() > 1e4 else x")]
EDITS = {  # the changes, and the layers that then get a batch norm
    "textbook": ([], "conv1, conv2, fc1, fc2"),
    "view": ([("x.flatten(1)", "x.view(len(x), -1)")], "conv1, conv2, fc1, fc2"),
    "view by size": ([("x.flatten(1)", "x.view(x.size(0), -1)")], "conv1, conv2, fc1, fc2"),
    "in place": ([(FIRST, "x = max_pool2d(self.conv1(x).relu_(), 2)")], "conv1, conv2, fc1, fc2"),
    "not rising": ([("relu(self.conv1(x))", "self.conv1(x).abs()")], "conv1, conv2, fc1, fc2"),
    "no bias": ([("first, 5)", "first, 5, bias=False)")], "conv2, fc1, fc2"),
    "own norm": (
        [add_layer("nn.BatchNorm2d(16)"), ("self.conv1(x)", "self.extra(self.conv1(x))")],
        "conv2, fc1, fc2",
    ),
    "dropout": (DROPOUT, "conv1, conv2, fc1, fc2"),
    "called twice": (
        [add_layer("nn.Conv2d(16, 16, 1)"), (SECOND, f"x = x + self.extra(relu(self.extra(x))); {SECOND}")],
        "conv1, conv2, fc1, fc2",
    ),
    "branches": (
        [(FIRST, "y = self.conv1(x); x = max_pool2d(relu(y), 2) + y[:, :, ::2, ::2]")],
        "conv1, conv2, fc1, fc2",
    ),
    "log_softmax": ([(LAST, f"{LAST}.log_softmax(1)")], "conv1, conv2, fc1, fc2"),
    "last convolution": (
        [add_layer("nn.Conv2d(32, num_classes, 5)"), (LAST, "return self.extra(x).flatten(1)")],
        "conv1, conv2",
    ),
    "no convolution": (
        [add_layer("nn.Linear(3072, 800)"), (FIRST, "x = relu(self.extra(x.flatten(1)))"), (SECOND, "")],
        "extra, fc1, fc2",
    ),
    "untraceable": (BRANCHING, "conv1, conv2, fc1, fc2"),
}


def compute_plain_probabilities(net, pixels):
    with torch.no_grad():
        return net.eval()(make_inputs(pixels).contiguous()).softmax(1).numpy()


@pytest.mark.parametrize("name", EDITS)
def test_edited_network_trains_as_written(name):
    changes, normed = EDITS[name]
    result = run_train(
        "--data", make_npz(count=200), "--epochs", 3, "--model", write_edited_network(*changes)
    )
    assert f"batch norm ({normed})" in result.err
    net = find_factory("edited.py").constructor(3)
    net.load_state_dict(torch.load("Lenet.pth"))
    assert f"{sum(p.numel() for p in net.parameters()):,} parameters" in result.err
    pixels, labels = make_stripes(9, 3, seed=1)
    expected = compute_plain_probabilities(net, pixels)
    assert (expected.argmax(1) == labels).all()
    assert read_report()["accuracy"] == read_report()["history"][-1]["test_accuracy"] == 1
    assert read_report()["settings"]["temperature"] != 1
    assert lenet.load("Lenet.pth", model="edited.py").compute_probabilities(pixels) == pytest.approx(
        expected, abs=1e-4
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def make_random_network(generator):
    def make_activation():
        return generator.choice(
            [nn.ReLU(), nn.ReLU(inplace=True), nn.Tanh(), nn.GELU(), nn.SiLU(), nn.LeakyReLU(-0.5)]
        )

    layers, width, shared_pool = [], 3, nn.MaxPool2d(2)
    for _ in range(generator.randint(0, 3)):
        inputs, width = width, generator.randint(2, 6)
        layers.append(
            nn.Conv2d(
                inputs,
                width,
                generator.randint(1, 4),
                padding=generator.randint(1, 2),
                bias=generator.random() < 0.8,
            )
        )
        after = [
            make_activation(),
            generator.choice([shared_pool, nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1)]),
        ]
        after += generator.choice([[], [], [nn.BatchNorm2d(width)], [nn.Dropout2d(0.1)]])
        layers += generator.sample(after, len(after))
        if generator.random() < 0.3:
            layers.append(Residual(nn.Conv2d(width, width, 3, padding=1), nn.GELU()))
    net = nn.Sequential(*layers, nn.Flatten())
    width = net(torch.zeros(2, 3, 32, 32)).shape[1]
    for _ in range(generator.randint(0, 2)):
        net.extend([nn.Linear(width, 7), make_activation()])
        width = 7
    return net.append(nn.Linear(width, 3))


@pytest.mark.parametrize("seed", range(30))
def test_folding_preserves_logits_of_make_random_network(seed):
    torch.manual_seed(seed)
    net = make_random_network(random.Random(seed))
    pixels, labels = make_stripes(24, 3, seed)
    inputs = make_inputs(pixels)
    structure, parameters = repr(net), list(net.named_parameters())
    placements = placement.select_aids(net, placement.find_placements(net, inputs), BEST)
    assert len(placements) == len(introspection.trace_network(net, inputs).layers) - 1
    training_aids = aids.TrainingAids(net)
    for entry in placements:
        training_aids.add_aids(entry, inputs)
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net.train()(inputs), torch.from_numpy(labels)).backward()
        optimizer.step()
    with torch.no_grad():
        expected = net.eval()(inputs)
        training_aids.fold_aids()
        assert (net(inputs) - expected).abs().max() < 1e-3 * expected.abs().max()
    assert repr(net) == structure
    assert [(name, id(p)) for name, p in net.named_parameters()] == [(name, id(p)) for name, p in parameters]


def test_incorrect_fold_saves_nothing(monkeypatch):
    Path("Lenet.pth").write_bytes(b"earlier weights")
    fold_state_dict = aids.fold_state_dict
    monkeypatch.setattr(
        aids, "fold_state_dict", lambda state: {k: 2 * v for k, v in fold_state_dict(state).items()}
    )
    result = run_train("--data", make_npz(), "--epochs", 2, status=1)
    assert "aids: none" in result.err
    assert "nothing was saved" in result.err
    assert Path("Lenet.pth").read_bytes() == b"earlier weights"


def test_resume_refuses_changed_network():
    arguments = ("--data", make_npz(), "--epochs", 3, "--model", write_edited_network(*DROPOUT))
    run_train(*arguments, "--out", "whole.pth")
    interrupt_training(CheckpointWriter, "write_checkpoint", *arguments)
    write_edited_network(*DROPOUT, TANH)
    assert "has changed since" in run_train(*arguments, "--resume", status=1).err
    write_edited_network(add_layer("nn.Dropout(0.3)"), DROPOUT[1])
    assert "has changed since" in run_train(*arguments, "--resume", status=1).err
    write_edited_network(*DROPOUT)
    assert "init was None" in run_train(*arguments, "--resume", "--init", "whole.pth", status=1).err
    run_train(*arguments, "--resume")
    assert have_same_weights("Lenet.pth", "whole.pth")


def test_weights_are_verified_against_edited_model(classic_weights, image, monkeypatch):
    Path("Lenet.pth").rename("classic.pth")
    run_train("--data", make_npz(), "--epochs", 1)
    run_train("--data", make_npz(), "--epochs", 1, "--model", write_edited_network(TANH), "--out", "tanh.pth")
    cases = [[], ["--pretrained"], ["--weights", "classic.pth", "--model", "classic"]]
    expected = [predict_probabilities(image, *case) for case in cases]
    assert "computes something else" in run_predict(image, "--weights", "tanh.pth", status=1).err

    monkeypatch.setattr(factory, "DEFAULT_MODEL", str(Path(write_edited_network(TANH)).absolute()))
    assert [predict_probabilities(image, *case) for case in cases] == [
        pytest.approx(one, abs=1e-5) for one in expected
    ]
    assert predict_probabilities(image, "--weights", "tanh.pth") == predict_probabilities(
        image, "--weights", "tanh.pth", "--model", "edited.py"
    )
    unsure = run_predict(image, "--weights", "classic.pth", status=1)
    assert unsure.out == ("")
    assert "--model classic" in unsure.err


def test_weights_file_triggers_no_import(image):
    run_train("--data", make_npz(), "--epochs", 1, "--model", write_edited_network(TANH))
    Path("edited.py").write_text("open('imported', 'w')")
    assert "trained with edited.py" in run_predict(image, status=1).err
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("second * 25", "400"), [f"    {LAST}", "edited.py, line 18", "8×800"]),
        (("-> None:", "-> None"), ["edited.py, line 8", "SyntaxError"]),
        (("super().__init__()", "pass"), ["edited.py, line 11", "Module.__init__"]),
        ((LAST, f"{LAST}.softmax(1)"), ["ends in a softmax"]),
        ((LAST, f"{LAST}.log_softmax(0)"), ["affect each other"]),
        ((LAST, f"{LAST}, x"), ["a tuple"]),
        (("x.flatten(1)", "nn.functional.dropout(x.flatten(1))"), ["training=self.training"]),
    ],
)
def test_network_error_is_reported_before_data_loads(change, words):
    result = run_train("--data", "missing", "--model", write_edited_network(change), status=1)
    assert all(word in result.err for word in words), result.err


def test_constructor_without_arguments_is_supported():
    signature = "self, num_classes: int = 10, channels: tuple[int, int] = (16, 32)"
    write_edited_network((signature, "self"), ("= channels", "= 4, 6"), ("84, num_classes", "84, 10"))
    run_train("--data", make_npz(class_count=10), "--epochs", 1, "--model", "edited.py")
    assert (
        "num_classes argument"
        in run_train("--data", make_npz(class_count=2), "--model", "edited.py", status=1).err
    )


def test_default_widths_are_kept():
    run_train(
        "--data",
        make_npz(),
        "--epochs",
        1,
        "--model",
        write_edited_network(("(16, 32)", "(5, 7)")) + ":LeNet",
    )
    assert torch.load("Lenet.pth")["conv2.weight"].shape == (7, 5, 5, 5)


@pytest.mark.parametrize("recipe", ["fast", "best"])
@pytest.mark.parametrize(("model", "network_class"), [("deep", lenet.Deep), ("resnet", lenet.ResNet)])
def test_builtin_network_is_named_in_weights(recipe, model, network_class):
    run_train("--data", make_npz(), "--epochs", 6, "--model", model, "--recipe", recipe)
    assert read_report()["accuracy"] == 1
    assert isinstance(lenet.load("Lenet.pth").net, network_class)


def test_onnx_export_refuses_data_dependent_branch():
    pytest.importorskip("onnxscript")
    arguments = ("--model", write_edited_network((FIRST, f"x = -x if x.min() > 0.9 else x; {FIRST}")))
    run_train("--data", make_npz(), "--epochs", 1, *arguments)
    assert "torch.cond" in run_predict(*arguments, "--export", "net.onnx", status=1).err
    assert not Path("net.onnx").exists()

    branch = "x = torch.cond(x.min() > 0.9, lambda x: -x, lambda x: x.clone(), (x,))"
    write_edited_network(
        ("from torch import", "import torch; from torch import"), (FIRST, f"{branch}; {FIRST}")
    )
    run_predict(*arguments, "--export", "net.onnx")
    assert b"edited.py:" not in Path("net.onnx").read_bytes()  # no stack traces, with their paths
    for pixels in (make_stripes(2, 2)[0], np.full((1, 32, 32, 3), 255, np.uint8)):
        expected = lenet.load("Lenet.pth", model="edited.py").compute_probabilities(pixels)
        assert lenet.load("net.onnx").compute_probabilities(pixels) == pytest.approx(expected, abs=1e-4)

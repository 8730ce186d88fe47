"""Each setting does what it says, and one that is given is never replaced."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    have_same_weights,
    interrupt_training,
    make_npz,
    make_stripes,
    read_report,
    run_train,
    write_edited_network,
)

import lenet
import train
from lenet.data.classes import CIFAR10
from lenet.networks.introspection import copy_network
from lenet.training.checkpoint import CheckpointWriter


@pytest.fixture
def data():
    return lenet.Dataset.from_arrays(*make_stripes(96, 3), *make_stripes(9, 3, seed=1))


@pytest.fixture
def steps(monkeypatch):
    """For each step of the runs that follow: its inputs, rate, and the first layer's weights."""
    actual = []

    def train_step(net, criterion, optimizer, inputs, labels, original=train.train_step):
        actual.append((inputs, optimizer.param_groups[0]["lr"], net.conv1.weight.detach().clone()))
        return original(net, criterion, optimizer, inputs, labels)

    monkeypatch.setattr(train, "train_step", train_step)
    return actual


def make_any_size_network():
    net = torch.nn.Sequential()
    net.conv1 = torch.nn.Conv2d(3, 3, 3)
    net.pool = torch.nn.AdaptiveMaxPool2d(1)
    net.flatten = torch.nn.Flatten()
    return net


@pytest.mark.parametrize(("schedule", "late"), [(None, 0.25), ("cosine", 0.146), ("constant", 1)])
def test_learning_rate_follows_schedule(data, steps, schedule, late):
    lenet.fit(lenet.LeNet(3), data, epochs=20, batch_size=48, lr=0.01, schedule=schedule)
    rates = np.array([rate for _, rate, _ in steps]) / 0.01
    assert rates.max() == pytest.approx(1, abs=0.02)
    assert rates[30:32].mean() == pytest.approx(late, abs=0.01)
    assert schedule == "constant" or max(rates[0], rates[-1]) < 0.15


@pytest.mark.parametrize(("shift", "moved"), [(None, True), (0, False)])
def test_shift_translates_images(data, steps, shift, moved):
    lenet.fit(lenet.LeNet(3), data, epochs=3, shift=shift)
    originals = {image.tobytes() for image in data.train.pixels}
    shown = ((steps[0][0].permute(0, 2, 3, 1) + 1) * 127.5).round().byte().numpy()
    assert any(image.tobytes() not in originals for image in shown) == moved


@pytest.mark.parametrize(
    ("classes", "options", "expected"),
    [(None, [], 0), (None, ["--distort", 0.2], 0.2), (CIFAR10, [], 0.12), (CIFAR10, ["--distort", 0], 0)],
)
def test_distortion_defaults_to_known_datasets(steps, classes, options, expected):
    arguments = ("--recipe", "best", "--epochs", 3, "--shift", 0, "--no-flip")
    result = run_train("--data", make_npz(class_count=10, classes=classes), *arguments, *options)
    assert read_report()["settings"]["distort"] == expected
    assert not expected or f"distort {expected}," in result.err
    originals = {image.tobytes() for image in np.load("data.npz")["x_train"]}
    shown = ((steps[0][0].permute(0, 2, 3, 1) + 1) * 127.5).round().byte().numpy()
    assert any(image.tobytes() not in originals for image in shown) == bool(expected)


@pytest.mark.parametrize(("epochs", "expected"), [(1, [32]), (2, [24, 32]), (4, [24, 24, 32, 32])])
def test_progressive_resizing_ends_at_full_size(data, steps, epochs, expected):
    lenet.fit(make_any_size_network(), data, epochs=epochs, batch_size=96, downscale_until=0.55)
    assert [inputs.shape[-1] for inputs, _, _ in steps] == expected


def test_first_layer_freezes_only_with_aids(data, steps):
    for aids in (True, False):
        lenet.fit(lenet.LeNet(3), data, epochs=10, aids=aids)
        assert not torch.equal(steps[0][2], steps[2][2])
        assert torch.equal(steps[-4][2], steps[-1][2]) == aids
        steps.clear()


@pytest.mark.parametrize(("optimizer", "decay"), [("adam", None), ("sgd", 0.1), ("rmsprop", 0.1)])
def test_weight_decay_shrinks_weights(data, optimizer, decay):
    net, sizes = lenet.LeNet(3), []
    for amount in (decay, 0):
        options = {
            "optimizer": optimizer,
            "weight_decay": amount,
            "lr": 0.003,
            "batch_size": 8,
            "aids": False,
        }
        trained = lenet.fit(copy_network(net), data, epochs=4, **options)
        sizes.append(trained.net.fc1.weight.norm())
    assert trained.evaluate(data)["settings"]["optimizer"] == optimizer
    assert sizes[0] < 0.997 * sizes[1]


def test_no_aids_matches_plain_loop(data, steps):
    net = lenet.LeNet(3)
    twin = copy_network(net)
    options = {"schedule": "constant", "weight_decay": 0, "label_smoothing": 0, "shift": 0, "bfloat16": False}
    lenet.fit(
        net, data, epochs=3, batch_size=96, optimizer="sgd", lr=0.1, aids=False, calibrate=False, **options
    )
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    inputs = torch.tensor(data.train.pixels).permute(0, 3, 1, 2) / 127.5 - 1
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(inputs), torch.tensor(data.train.labels)).backward()
        optimizer.step()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("flatten", ["x.flatten(1)", "x.view(len(x), -1)"])
def test_convolutions_run_in_channels_last(flatten, monkeypatch):
    def record_layout(net, *arguments, original=train.train_step):
        with net.conv2.register_forward_pre_hook(lambda _, inputs: strides.append(inputs[0].stride(1))):
            return original(net, *arguments)

    strides = []
    monkeypatch.setattr(train, "train_step", record_layout)
    run_train("--data", make_npz(), "--epochs", 1, "--model", write_edited_network(("x.flatten(1)", flatten)))
    assert set(strides) == {1}


def test_grayscale_conversion_is_folded_into_weights():
    pixels, labels = make_stripes(64, 3)
    net = lenet.LeNet(3)
    lenet.fit(net, lenet.Dataset.from_arrays(pixels[..., 0], labels), epochs=2)
    colour = torch.rand(4, 3, 32, 32)
    grey = (colour * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    torch.testing.assert_close(net(colour), net(grey.expand_as(colour)), atol=1e-4, rtol=1e-4)


def test_options_override_network_recipes(data, capsys):
    net = lenet.LeNet(3)
    net.recipes = {"fast": {"shift": 0, "epochs": 4, "batch_size": 50, "lr": 0.02, "distort": 0.05}}
    settings = lenet.fit(net, data, epochs=3).evaluate(data)["settings"]
    assert [settings[key] for key in net.recipes["fast"]] == [0, 3, 50, 0.02, 0.05]
    assert "shift 0, distort 0.05" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "invalid",
    [{"optimizer": "lion"}, {"shift": -1}, {"epochs": 2.5}, {"label_smoothing": 1}, {"scaling": "0,0"}],
)
def test_invalid_setting_is_refused_everywhere(data, invalid):
    [(key, value)] = invalid.items()
    run_train("--data", "sample", f"--{key.replace('_', '-')}={value}", status=2)
    with pytest.raises(lenet.UserError, match=key):
        lenet.fit(net := lenet.LeNet(3), data, **invalid)
    net.recipes = {"fast": invalid}
    with pytest.raises(lenet.UserError, match=key):
        lenet.fit(net, data)


@pytest.mark.parametrize(
    ("network_class", "channels"), [(lenet.ResNet, (64, 128, 256)), (lenet.Deep, (64, 128, 192, 768))]
)
def test_builtin_network_keeps_its_rate_at_larger_widths(data, network_class, channels):
    networks = (network_class(3), network_class(3, channels))
    narrow, wide = (lenet.fit(net, data, epochs=1).result.settings["lr"] for net in networks)
    assert wide == narrow > 0.002


def test_large_network_gets_lower_rate(data):
    def get_rate(width):
        layers = [torch.nn.Linear(3072, width), torch.nn.ReLU(), torch.nn.Linear(width, 3)]
        net = torch.nn.Sequential(torch.nn.Flatten(), *layers)
        return lenet.fit(net, data, epochs=1).result.settings["lr"]

    assert get_rate(2000) == 0.001 < get_rate(20) / 4


def make_npz_with_validation(y_test=None):
    x_val, y_val = make_stripes(30, 3, seed=2)
    return make_npz(count=96, x_val=x_val, y_val=y_val, **({} if y_test is None else {"y_test": y_test}))


@pytest.mark.parametrize("arguments", [[], ["--patience", 2]])
def test_validation_set_replaces_test_set_during_training(arguments):
    result = run_train("--data", make_npz_with_validation(), "--epochs", 4, "--out", "a.pth", *arguments)
    assert "val acc" in result.out
    assert "held out" not in result.err
    assert not any("test" in key for key in read_report("a.json")["history"][0])
    assert (
        read_report("a.json")["test_pictures"],
        read_report("a.json")["settings"]["temperature"] != 1,
    ) == (9, True)
    run_train("--data", make_npz_with_validation(np.zeros(9, int)), "--epochs", 4, *arguments)
    assert have_same_weights("a.pth", "Lenet.pth")
    assert "of its own" in run_train("--data", "data.npz", "--validation", 0.2, status=1).err


def test_validation_fraction_is_not_trained_on(data, steps):
    lenet.fit(lenet.LeNet(3), data, epochs=1, validation=0.25)
    assert sum(len(inputs) for inputs, _, _ in steps) == 72


def test_early_stopping_keeps_best_epoch(monkeypatch):
    def evaluate(net, *_):
        epoch = int(net.conv1.aid_norm.num_batches_tracked) // 3
        lasts[epoch] = net.fc3.weight.detach().clone()
        return 1.0, [0.5, 0.9, 0.6, 0.7, 0.8, 1.0][epoch - 1]

    lasts, arguments = {}, ("--data", make_npz(count=96), "--patience", 3, "--schedule", "constant")
    monkeypatch.setattr(train, "evaluate", evaluate)
    result = run_train(*arguments, "--out", "whole.pth")
    assert "9 images held out to validate" in result.err
    settings = read_report("whole.json")["settings"]
    assert (len(read_report("whole.json")["history"]), settings["best_epoch"]) == (5, 2)
    torch.testing.assert_close(torch.load("whole.pth")["fc3.weight"] * settings["temperature"], lasts[2])
    for _ in range(5):
        interrupt_training(CheckpointWriter, "write_checkpoint", *arguments, "--resume")
    run_train(*arguments, "--resume")
    assert have_same_weights("whole.pth", "Lenet.pth")
    assert not Path("Lenet.checkpoint").exists()

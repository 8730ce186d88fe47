"""Edits to train.py, as a student makes them: each is what runs."""

import math
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    have_same_weights,
    interrupt_training,
    make_npz,
    make_stripes,
    read_report,
    run_script,
    run_train,
)
from torch import nn, optim
from torch.optim import lr_scheduler
from torchvision.transforms import v2

import lenet
import train
from lenet.training.checkpoint import CheckpointWriter

QUICK_RUN = ("--data", "data.npz", "--epochs", 3, "--channels", 4, 4)


@pytest.fixture(autouse=True)
def data(scratch_directory):
    make_npz(count=96)
    return lenet.Dataset.from_arrays(*make_stripes(96, 3), *make_stripes(9, 3, seed=1))


def load_edited_script(script, *changes):
    source = (ROOT / script).read_text()
    for old, new in changes:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return SimpleNamespace(**runpy.run_path("mine.py", run_name="mine"))


def resumes_exactly():
    run_train(*QUICK_RUN, "--out", "whole.pth")
    interrupt_training(CheckpointWriter, "write_checkpoint", *QUICK_RUN)
    assert "Resuming after epoch 1" in run_train(*QUICK_RUN, "--resume").err
    return have_same_weights("Lenet.pth", "whole.pth")


def test_custom_optimizer_rates_are_used_and_reported(monkeypatch):
    def make(net, _):
        groups = [{"params": net.fc3.parameters(), "lr": 0.5}, {"params": net.fc2.parameters()}]
        return optim.SGD(groups, lr=1e-9)

    monkeypatch.setattr(train, "make_optimizer", make)
    result = run_train(*QUICK_RUN, "--lr", 0.2, "--no-aids")
    assert "Optimizer sgd: rate 0.5," in result.err
    assert "lr was given as 0.2, but the code in train.py makes it 0.5" in result.err
    assert (read_report()["settings"]["optimizer"], read_report()["settings"]["lr"]) == ("sgd", 0.5)
    torch.manual_seed(0)
    before, after = lenet.LeNet(3, (4, 4)).state_dict(), torch.load("Lenet.pth")
    assert [key for key in before if not torch.allclose(before[key], after[key])] == [
        "fc3.weight",
        "fc3.bias",
    ]


def test_layer_outside_optimizer_is_unchanged(data, monkeypatch):
    monkeypatch.setattr(train, "make_optimizer", lambda net, _: optim.Adam(net.fc3.parameters()))
    net = lenet.LeNet(3)
    before = {key: tensor.clone() for key, tensor in net.state_dict().items()}
    lenet.fit(net, data, epochs=2)
    assert {key for key in before if not torch.equal(before[key], net.state_dict()[key])} == {
        "fc3.weight",
        "fc3.bias",
    }


@pytest.mark.parametrize(
    "name",
    ["NAdam", "RAdam", "Adagrad", "Adadelta", "Adamax", "ASGD", "Rprop", "RMSprop", "Adafactor", "AdamW"],
)
def test_any_optimizer_resumes_exactly(name, monkeypatch):
    monkeypatch.setattr(train, "make_optimizer", lambda net, _: getattr(optim, name)(net.parameters()))
    assert resumes_exactly()


def test_closure_optimizer_resumes_exactly(monkeypatch):
    def train_step(net, criterion, optimizer, inputs, labels):
        def closure():
            optimizer.zero_grad()
            loss = criterion(net(inputs), labels)
            loss.backward()
            return loss

        return optimizer.step(closure).item(), net(inputs)

    monkeypatch.setattr(
        train, "make_optimizer", lambda net, _: optim.LBFGS(net.parameters(), 0.1, max_iter=2)
    )
    monkeypatch.setattr(train, "train_step", train_step)
    assert resumes_exactly()


SCHEDULERS = {
    "step": lambda o, _, steps: lr_scheduler.MultiStepLR(o, [2, 5]),
    "one cycle": lambda o, _, steps: lr_scheduler.OneCycleLR(o, 0.02, steps),
    "restarts": lambda o, _, steps: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "numpy": lambda o, _, steps: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / steps)),
    "in turn": lambda o, _, steps: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_resumes_exactly(name, monkeypatch):
    monkeypatch.setattr(train, "make_scheduler", SCHEDULERS[name])
    assert resumes_exactly()
    assert read_report()["settings"]["schedule"].endswith(("LR", "Restarts"))


def test_scheduler_steps_once_per_batch(monkeypatch):
    monkeypatch.setattr(train, "make_scheduler", lambda o, _, steps: lr_scheduler.StepLR(o, steps // 3))
    run_train(*QUICK_RUN, "--lr", 0.01)
    assert [row["lr"] for row in read_report()["history"]] == pytest.approx([0.01, 0.001, 0.0001])


@pytest.mark.parametrize(
    ("function", "other", "cause"),
    [
        ("make_optimizer", lambda net, _: optim.NAdam(net.parameters()), "optimizer was adam, now nadam"),
        ("make_scheduler", SCHEDULERS["step"], "schedule was linear, now MultiStepLR"),
    ],
)
def test_resume_refuses_changed_optimizer_or_scheduler(function, other, cause, monkeypatch):
    interrupt_training(CheckpointWriter, "write_checkpoint", *QUICK_RUN)
    monkeypatch.setattr(train, function, other)
    assert cause in run_train(*QUICK_RUN, "--resume", status=1).err
    assert Path("Lenet.checkpoint").exists()


@pytest.mark.parametrize(
    "transform",
    [
        v2.ColorJitter(0.1, 0.1, 0.1, 0.02),
        v2.Compose([v2.RandomCrop(32, padding=2), v2.RandomRotation(5), v2.GaussianNoise(sigma=0.05)]),
        v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)]),
        v2.RandomErasing(scale=(0.02, 0.05)),
        lambda images, labels: (images * random.uniform(0.9, 1) * np.random.uniform(0.9, 1), labels),
    ],
)
def test_torchvision_transforms_work_in_augment(transform, monkeypatch):
    run_train(*QUICK_RUN, "--out", "plain.pth")

    def augment(images, labels):
        assert images.shape[1:] == (3, 32, 32)
        assert 0 <= images.min() < 0.1 < 0.9 < images.max() <= 1
        return transform(images, labels)

    monkeypatch.setattr(train, "augment", augment)
    assert resumes_exactly()
    assert not have_same_weights("plain.pth", "Lenet.pth")
    assert read_report()["history"][-1]["train_loss"] < read_report()["history"][0]["train_loss"]


def test_double_normalization_is_refused(monkeypatch):
    monkeypatch.setattr(train, "augment", v2.Normalize([0.5], [0.25]))
    assert "with --scaling" in run_train(*QUICK_RUN, status=1).err


def test_summed_loss_is_reported_and_not_divergence():
    mine = load_edited_script("train.py", ("label_smoothing=run.recipe.label_smoothing", 'reduction="sum"'))
    make_npz(count=640, **dict(zip(("x_test", "y_test"), make_stripes(64, 3, seed=1), strict=True)))
    run_script(mine, *QUICK_RUN, "--batch-size", 64, "--lr", 1e-9, "--no-aids")
    row = read_report()["history"][-1]
    assert [row["train_loss"], row["test_loss"]] == pytest.approx([64 * math.log(3)] * 2, rel=0.05)
    assert read_report()["settings"]["label_smoothing"] == 0


def test_break_keeps_row_and_calibration():
    mine = load_edited_script("train.py", ("if run.should_stop_early():", "if epoch == 2:"))
    result = run_script(mine, "--data", "data.npz")  # so few images would print only every twentieth row
    assert [row["epoch"] for row in read_report()["history"]] == [3]
    assert result.out.splitlines()[1].split()[0] == "3"
    assert read_report()["settings"]["temperature"] != 1


def test_edited_predict_script_uses_own_classify(classic_weights, image):
    mine = load_edited_script("predict.py", ("logits.double()", "0 * logits.double()"))
    assert run_script(mine, image).out.count("10.0%") == 11


def test_class_weights_disable_balancing():
    make_npz(count=96, y_train=np.r_[np.zeros(60, int), np.arange(36) % 3])
    assert ", classes balanced" in run_train(*QUICK_RUN).err
    mine = load_edited_script(
        "train.py", ("label_smoothing=run.recipe.label_smoothing", "torch.tensor([1.0, 6, 6])")
    )
    assert "classes not balanced" in run_script(mine, *QUICK_RUN).err
    assert read_report()["settings"]["balance"] is False


def test_keyboard_interrupt_restores_network(data, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "evaluate", stop)
    net = nn.Sequential(nn.Flatten(), nn.Linear(3072, 3))
    before = net[1].weight.clone()
    with pytest.raises(KeyboardInterrupt):
        lenet.fit(net, data)
    assert "the network is as it was" in "".join(capsys.readouterr())
    assert torch.equal(net[1].weight, before)

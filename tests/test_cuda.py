"""These tests need an NVIDIA GPU, and are skipped without one."""

import json
from pathlib import Path

import pytest
import torch
from conftest import have_same_weights, interrupt_training, make_npz, run_predict, run_train

from lenet.training.checkpoint import CheckpointWriter

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


ON_GPU = ("--device", "cuda", "--data", "data.npz", "--epochs", 5, "--batch-size", 16)


def train_on_gpu(*arguments):
    return run_train(*ON_GPU, *arguments)


@pytest.mark.parametrize("recipe", ["fast", "best", "demo", "tutorial"])
def test_every_recipe_reduces_loss(recipe):
    make_npz(count=71)  # the batches are not all of one size
    train_on_gpu("--recipe", recipe)
    history = json.loads(Path("Lenet.json").read_text())["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_resume_gives_identical_weights():
    make_npz(count=71)
    train_on_gpu("--recipe", "best", "--out", "whole.pth")
    interrupt_training(CheckpointWriter, "write_checkpoint", *ON_GPU, "--recipe", "best")
    assert "Resuming after epoch 1" in train_on_gpu("--recipe", "best", "--resume").err
    assert have_same_weights("whole.pth", "Lenet.pth")


def test_saved_file_loads_on_cpu(image):
    make_npz(count=200)
    train_on_gpu()
    assert {tensor.device.type for tensor in torch.load("Lenet.pth").values()} == {"cpu"}
    assert json.loads(Path("Lenet.json").read_text())["accuracy"] == 1
    run_predict(image)

"""Commit e21eb3f wrote the files in format1/, 7803b98 those in format2/, and f27e765 those in format3/.

The checkpoints were interrupted after the third epoch. The numbers are what those commits got from them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    interrupt_training,
    make_directory,
    make_npz,
    make_stripes,
    predict_probabilities,
    read_report,
    run_train,
    write_edited_network,
)
from PIL import Image

import lenet
from lenet.data import training_hashes
from lenet.data.split import Split
from lenet.networks import transfer
from lenet.serialization.migrations import list_legacy_splits
from lenet.training.checkpoint import CheckpointWriter

LENET, DEEP = ("--channels", 2, 3), ("--model", "deep", "--channels", 4, 4, 4, 8)
LAST_LAYER = "nn.Linear(84, num_classes)"
EXPECTED_PROBABILITIES = {
    1: {"ant": 0.9999948, "bee": 3.1498e-06, "猫": 2.1279e-06},
    2: {"ant": 0.986844, "bee": 0.0063336, "猫": 0.0068221},
    3: {"ant": 0.991693, "bee": 0.0036968, "猫": 0.0046103},
}


@pytest.fixture(autouse=True)
def data(scratch_directory):
    make_npz(count=600, classes=["ant", "bee", "猫"])


@pytest.mark.parametrize("version", EXPECTED_PROBABILITIES)
@pytest.mark.parametrize("name", ["weights.pth", "weights.onnx"])
def test_stored_weights_give_same_predictions(version, name, image):
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    shutil.copy(ROOT / f"tests/format{version}" / name, name)
    assert predict_probabilities(image, "--weights", name) == pytest.approx(
        EXPECTED_PROBABILITIES[version], rel=1e-3
    )
    assert "100.00% accuracy" in run_train("--test-only", "--weights", name, "--data", "data.npz").out
    trained_on = lenet.Dataset.from_arrays(
        *make_stripes(600, 3), *make_stripes(600, 3), classes=["ant", "bee", "猫"]
    )
    assert lenet.load(name).evaluate(trained_on)["seen_in_training"] == {1: None, 2: 600, 3: None}[version]


def test_resaving_removes_training_hashes_from_file():
    old = ROOT / "tests/format2/weights.pth"
    lenet.load(old).save("new.pth")
    assert Path("new.pth").stat().st_size < old.stat().st_size - 600 * 8
    training_hashes.memory_cache.clear()
    assert len(training_hashes.find_record(lenet.load("new.pth").metadata.run).hashes) == 600


@pytest.mark.parametrize(
    ("name", "arguments", "losses"),
    [
        ("format1/fast", LENET, [0.3073] * 3),
        ("format1/best", (*LENET, "--recipe", "best"), [0.3127] * 3),
        ("format1/demo", (*LENET, "--recipe", "demo"), [0] * 3),
        ("format2/fast", LENET, [0.3017, 0.3016, 0.2983]),
        ("format2/best", (*LENET, "--recipe", "best"), [0.5013, 0.5008, 0.4966]),
        ("format2/deep", DEEP, [0.7218, 0.6529, 0.6245]),
        ("format2/frozen", (*LENET, "--model", "frozen.py"), [0.3009, 0.3014, 0.2982]),
        ("format3/fast", LENET, [0.2988, 0.3061, 0.2993]),
        ("format3/best", (*LENET, "--recipe", "best"), [0.4976, 0.5043, 0.4972]),
        ("format3/deep", DEEP, [0.6794, 0.6193, 0.5836]),
        ("format3/patience", (*LENET, "--patience", 5), [0.3043, 0.3024, 0.2989]),
    ],
)
def test_checkpoint_resumes_with_stored_settings(name, arguments, losses):
    write_edited_network((LAST_LAYER, f"{LAST_LAYER}; self.conv1.requires_grad_(False)"), path="frozen.py")
    shutil.copy(ROOT / f"tests/{name}.checkpoint", "Lenet.checkpoint")
    saved = torch.load("Lenet.checkpoint")
    assert (
        "Resuming after epoch 3" in run_train("--data", "data.npz", "--epochs", 6, *arguments, "--resume").err
    )
    history, settings = read_report()["history"], read_report()["settings"]
    assert history[:3] == saved["history"]
    assert [row["train_loss"] for row in history[3:]] == pytest.approx(losses, abs=0.015)
    assert read_report()["accuracy"] == 1
    for key in ("lr", "batch_size", "weight_decay", "shift", "distort", "freeze_after"):
        assert settings[key] == saved["settings"][key]
    assert history[3]["lr"] == pytest.approx(settings["lr"] * (1 if "demo" in name else 0.54), rel=0.1)


def test_format_1_checkpoint_keeps_split_of_copies():
    make_directory("d", ("ant", "bee", "猫"), images_per_class=20)
    for path in sorted(Path("d/ant").iterdir()):
        shutil.copy(path, path.with_stem(f"{path.stem}-copy"))
    paths = sorted(Path("d").glob("*/*"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    images = Split(pixels, labels)
    train, test = (images[indices] for indices in list_legacy_splits(images)[1])
    saved = torch.load(ROOT / "tests/format1/fast.checkpoint")
    saved["settings"] |= {"training data": train.fingerprint, "test data": test.fingerprint}
    torch.save(saved, "Lenet.checkpoint")
    run_train("--data", "d", "--resume")
    assert read_report()["settings"]["test data"] == test.fingerprint != lenet.load_data("d").test.fingerprint


def test_format_2_checkpoint_with_frozen_backbone_resumes():
    write_edited_network(
        (LAST_LAYER, f"{LAST_LAYER}; self.requires_grad_(False); self.fc3.requires_grad_(True)")
    )
    shutil.copy(ROOT / "tests/format2/head.checkpoint", "Lenet.checkpoint")
    run_train("--data", "data.npz", *LENET, "--model", "edited.py", "--resume")
    losses = [row["train_loss"] for row in read_report()["history"][3:]]
    assert losses == pytest.approx([1.0922, 1.0911, 1.0907], abs=0.003)


def test_format_3_checkpoint_keeps_its_split_through_a_second_interruption():
    arguments = ("--data", make_directory("d", ("ant", "bee", "cow"), images_per_class=20), "--resume")
    shutil.copy(ROOT / "tests/format3/directory.checkpoint", "Lenet.checkpoint")
    interrupt_training(CheckpointWriter, "write_checkpoint", *arguments)
    assert "Resuming after epoch 4" in run_train(*arguments).err
    assert (
        read_report()["settings"]["test data"]
        == "12 pictures, CRC 0b4d89e5"
        != lenet.load_data("d").test.fingerprint
    )
    assert read_report()["seen_in_training"] == 0


def test_format_3_transfer_files_keep_their_preprocessing(image, monkeypatch):
    pytest.importorskip("timm")
    expected = {"ant": 0.988764, "bee": 0.005103, "猫": 0.0061334}
    assert predict_probabilities(image, "--weights", ROOT / "tests/format3/transfer.pth") == pytest.approx(
        expected, rel=1e-3
    )

    create_backbone = transfer.create_backbone
    monkeypatch.setattr(transfer, "create_backbone", lambda name, size, _: create_backbone(name, size, False))
    shutil.copy(ROOT / "tests/format3/transfer.checkpoint", "Lenet.checkpoint")
    make_npz(count=30, classes=["ant", "bee", "猫"])
    result = run_train("--data", "data.npz", "--model", "transfer:test_resnet.r160_in1k", "--resume")
    assert "3×224×224" in result.err
    assert "crop" not in result.err
    losses = [row["train_loss"] for row in read_report()["history"][3:]]
    assert losses == pytest.approx([0.3191, 0.3269, 0.3317], abs=0.03)

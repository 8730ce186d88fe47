"""Networks in which only the last layer learns. No test here downloads anything; .ci/run does."""

import csv
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from conftest import (
    have_same_weights,
    interrupt_training,
    make_directory,
    make_npz,
    make_stripes,
    predict_probabilities,
    read_report,
    run_predict,
    run_train,
)
from PIL import Image
from torch import nn

import lenet
import train
from lenet.inference import ood
from lenet.networks import hub
from lenet.networks.inputs import collect_overrides, infer_preprocessing
from lenet.networks.introspection import copy_network
from lenet.training.checkpoint import CheckpointWriter

TINY = "transfer:test_resnet.r160_in1k"


@pytest.fixture
def data():
    return lenet.Dataset.from_arrays(*make_stripes(90, 3), *make_stripes(9, 3, seed=1))


def make_frozen_network():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(body.requires_grad_(False), nn.Dropout(0.1), nn.Linear(196, 3), nn.LogSoftmax(1))


@pytest.mark.parametrize("flip", [False, True])
def test_backbone_runs_once_per_image_and_flip(data, flip):
    counts = {}
    for epochs in (4, 8):
        net, counts[epochs] = make_frozen_network(), []
        net[0].register_forward_hook(lambda _, x, y, seen=counts[epochs].append: seen(len(y)))
        trained = lenet.fit(net, data, epochs=epochs, flip=flip)
    assert counts[4] == counts[8]
    assert counts[8].count(16) == 5 * (1 + flip)
    assert trained.evaluate(data)["accuracy"] == 1
    torch.testing.assert_close(net[0].state_dict(), make_frozen_network()[0].state_dict())


def test_cached_features_match_uncached_training(data, monkeypatch, capsys):
    net = make_frozen_network()
    options = {"epochs": 4, "flip": True, "bfloat16": False}
    once = lenet.fit(copy_network(net), data, **options)
    assert "run for every batch" not in "".join(capsys.readouterr())
    monkeypatch.setattr(train, "augment", lambda images, labels: (images * 1, labels))
    each_time = lenet.fit(copy_network(net), data, **options)
    assert "run for every batch" in "".join(capsys.readouterr())
    torch.testing.assert_close(once.net.state_dict(), each_time.net.state_dict(), atol=1e-3, rtol=1e-3)


def test_edited_augment_disables_cache(data, monkeypatch):
    def flip_vertically(images, labels):
        images[:] = images.flip(2)
        return images, labels

    monkeypatch.setattr(train, "augment", flip_vertically)
    assert lenet.fit(make_frozen_network(), data, epochs=8).evaluate(data)["recall"] == {
        "0": 0,
        "1": 1,
        "2": 0,
    }


@pytest.fixture
def timm(monkeypatch, tmp_path):
    """With random weights in the place of the download."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    torch.save(timm.create_model(TINY.partition(":")[2]).state_dict(), tmp_path / "body.pth")
    monkeypatch.setattr(hub, "download_weights", lambda *_: str(tmp_path / "body.pth"))
    return timm


def test_transfer_resumes_and_predicts_offline(timm, image, monkeypatch):
    arguments = ("--data", make_directory("d", "abc", images_per_class=10), "--model", TINY)
    assert "3×160×160" in run_train(*arguments, "--out", "whole.pth").err
    interrupt_training(CheckpointWriter, "write_checkpoint", *arguments)
    run_train(*arguments, "--resume")
    assert have_same_weights("whole.pth", "Lenet.pth")
    assert read_report()["accuracy"] == 1
    monkeypatch.delattr(hub, "download_weights")
    assert next(iter(predict_probabilities(image))) == "a"


def test_weights_file_cannot_trigger_download(timm, image):
    run_train("--data", make_npz(count=12), "--model", TINY, "--epochs", 1)
    state = torch.load("Lenet.pth")
    state._metadata["lenet"]["network"] = "transfer:hf-hub:someone/something"
    torch.save(state, "Lenet.pth")
    assert "timm has no network" in run_predict(image, status=1).err


def test_missing_timm_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in run_train("--data", make_npz(), "--model", "transfer", status=1).err


def test_connection_error_gives_advice(monkeypatch):
    pytest.importorskip("timm")

    def refuse(*_, **__):
        raise ConnectionError("Name or service not known")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", refuse)
    result = run_train("--data", make_npz(), "--model", "transfer", status=1)
    assert "Connect to the internet" in result.err


@pytest.mark.parametrize(("size", "suggested"), [(160, True), (32, False)])
def test_low_accuracy_on_few_photos_suggests_transfer(size, suggested):
    for number, pixels in enumerate(make_stripes(40, 1, size=size)[0]):
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"d/{number % 2}/{number}.png")
    assert ("--model transfer" in run_train("--data", "d", "--epochs", 1).err) == suggested


def test_loop_cannot_modify_cached_features(data, monkeypatch):
    def train_step(net, criterion, optimizer, inputs, labels, original=train.train_step):
        return original(net, criterion, optimizer, inputs + 0.1, labels)

    monkeypatch.setattr(train, "train_step", train_step)
    with pytest.raises(lenet.UserError, match="`augment`"):
        lenet.fit(make_frozen_network(), data, epochs=1)


def test_features_beyond_float16_range_train(data):
    net = make_frozen_network()
    net[0][1].weight *= 1e7
    assert lenet.fit(net, data, epochs=8).evaluate(data)["accuracy"] == 1


@pytest.mark.parametrize("block_size", [1000, 45])
def test_planted_label_errors_are_suspected(block_size, monkeypatch):
    monkeypatch.setattr("lenet.training.label_errors.BLOCK_SIZE", block_size)
    pixels, labels = make_stripes(90, 3)
    labels[[4, 41]] = 0
    data = lenet.Dataset.from_arrays(pixels, labels, *make_stripes(9, 3, seed=1))
    suspects = lenet.fit(make_frozen_network(), data, epochs=2).evaluate(data)["suspected_labels"]
    assert sorted((row["image"], row["label"], row["predicted"]) for row in suspects) == [
        (4, "0", "1"),
        (41, "0", "2"),
    ]
    assert np.array_equal(data.train.labels, labels)


@pytest.mark.draws
def test_report_draws_suspected_labels(timm):
    make_directory("d/train", "abc", images_per_class=15)
    make_directory("d/test", "abc", seed=1)
    Path("d/train/a/0.png").rename("d/train/b/stray.png")
    result = run_train("--data", "d", "--model", TINY)
    assert "1 training image(s) may be mislabelled" in result.err
    assert "Report: Lenet.png" in result.err
    assert [Path(row["image"]).name for row in read_report()["suspected_labels"]] == ["stray.png"]


def test_detector_flags_other_domain_and_few_held_out_images():
    generator = np.random.default_rng(0)
    centers = generator.normal(size=(4, 500))
    features = centers[np.arange(600) % 3] + generator.normal(size=(600, 500))
    components, threshold = ood.fit_detector(features[:300])
    for samples, expected in ((features[300:], 0.01), (centers[3] + generator.normal(size=(300, 500)), 1)):
        flags = ood.compute_similarities(samples, ood.decode_components(components)) < threshold
        assert flags.mean() == pytest.approx(expected, abs=0.02)


def test_out_of_distribution_reaches_every_output(timm, image):
    run_train("--data", make_npz(count=30), "--model", TINY, "--epochs", 2)
    Image.fromarray(make_stripes(1, 3)[0][0]).save(image)
    assert json.loads(run_predict(image, "--json").out)["out_of_distribution"] is False
    state = torch.load("Lenet.pth")
    state._metadata["lenet"]["min_similarity"] = 1.1
    torch.save(state, "Lenet.pth")
    assert "out of distribution" in run_predict(image).out
    assert lenet.load("Lenet.pth").is_out_of_distribution([image]) == [True]
    [row] = csv.DictReader(run_predict(image, "--csv", "--confidence").out.splitlines())
    assert (row["confidence"], row["out_of_distribution"]) == (row[row["label"]], "True")
    assert "out_of_distribution" not in run_predict(image, "--json", "--pretrained").out


def test_finetune_trains_backbone_after_head_and_resumes(timm):
    arguments = ("--data", make_npz(count=30), "--model", TINY, "--finetune", "--epochs", 4, "--size", 64)
    run_train(*arguments, "--out", "whole.pth")
    initial = torch.load("body.pth")["conv1.0.weight"]
    for epoch in (1, 2, 3):
        interrupt_training(CheckpointWriter, "write_checkpoint", *arguments, "--resume")
        assert torch.equal(torch.load("Lenet.checkpoint")["net"]["bodies.0.conv1.0.weight"], initial) == (
            epoch <= 2
        )
    run_train(*arguments, "--resume")
    assert have_same_weights("whole.pth", "Lenet.pth")
    assert read_report()["settings"]["label_smoothing"] == 0
    assert read_report()["settings"]["distort"] == 0
    assert "needs a frozen backbone" in run_train("--data", "data.npz", "--finetune", status=1).err


def test_preprocessing_matches_timm_for_each_backbone(timm):
    names = ["test_efficientnet.r160_in1k", "test_resnet.r160_in1k"]
    net = lenet.Transfer(3, "+".join(names), pretrained=False).eval()
    assert net.scalings[0] != net.scalings[1]
    inputs = []
    for backbone in net.bodies:
        next(backbone.children()).register_forward_pre_hook(
            lambda _, arguments: inputs.append(arguments[0][0])
        )
    photo = Image.fromarray(make_stripes(1, 3, size=6)[0][0]).resize((420, 300))
    preprocessing = infer_preprocessing(net, "net", collect_overrides(net))
    net(torch.from_numpy(preprocessing.make_inputs(preprocessing.resize_image(photo)[None])))
    for backbone, actual in zip(net.bodies, inputs[-2:], strict=True):
        expected = timm.data.create_transform(**timm.data.resolve_data_config(backbone.pretrained_cfg))(photo)
        assert (actual - expected).abs().mean() < 0.02


def test_gated_repository_is_named(monkeypatch):
    pytest.importorskip("timm")
    from huggingface_hub.errors import GatedRepoError

    def refuse(*_, retry_on_errors):
        assert retry_on_errors
        raise GatedRepoError("401", response=MagicMock())

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", refuse)
    assert "gated repository" in run_train("--data", make_npz(), "--model", "transfer", status=1).err

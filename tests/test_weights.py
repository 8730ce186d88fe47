import os
import random
from pathlib import Path

import classic_model
import pytest
import torch
from conftest import predict_probabilities, run_predict

import lenet
from lenet import UserError
from lenet.data.classes import CIFAR10
from lenet.serialization import loading
from model import LeNet

PATH = Path("Lenet.pth")


def test_model_matches_classic_network():
    ours, classic = LeNet(), classic_model.LeNet()
    classic.load_state_dict(ours.state_dict())
    x = torch.randn(4, 3, 32, 32)
    assert torch.equal(ours(x), classic(x))
    assert sum(p.numel() for p in ours.parameters()) == 121_182


@pytest.mark.parametrize("channels", [(6, 16), (16, 32)])
@pytest.mark.parametrize("how", ["plain", "parallel", "gpu"])
def test_classic_files_load(channels, how, monkeypatch):
    classic = classic_model.LeNet(10, channels)
    state = (torch.nn.ModuleDict({"module": classic}) if how == "parallel" else classic).state_dict()
    if how == "gpu":
        monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    torch.save(state, PATH)
    loaded = lenet.load(PATH)
    assert loaded.classes == CIFAR10
    assert torch.equal(loaded.net.conv2.weight, classic.conv2.weight)


def test_later_format_is_refused():
    state = LeNet(2).state_dict()
    state._metadata = {"lenet": {"format": 99}}
    torch.save(state, PATH)
    with pytest.raises(UserError, match="later release"):
        loading.load_network(PATH)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "model.", "module._orig_mod.model."])
@pytest.mark.parametrize("key", [None, "state_dict", "model_state_dict", "mine"])
def test_nested_and_prefixed_state_dicts_load(classic_weights, image, prefix, key):
    state = {prefix + name: tensor for name, tensor in classic_weights.items()}
    optimizer = torch.optim.Adam(LeNet().parameters()).state_dict()
    torch.save({"epoch": 3, key: state, "optimizer": optimizer} if key else state, "theirs.tar")
    assert predict_probabilities(image, "--weights", "theirs.tar") == predict_probabilities(image)


def test_assumed_class_names_are_logged_once(classic_weights, image):
    assert run_predict(image, image).err.count("assuming plane, car") == 1
    named = predict_probabilities(image, "--classes", "a,b,c,d,e,f,g,h,i,j")
    assert named["d"] == predict_probabilities(image)["cat"]
    assert "needs 10 different names" in run_predict(image, "--classes", "a,b", status=1).err


class MakesDirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda _: PATH.write_bytes(b""), "empty"),
        (lambda _: PATH.write_bytes(PATH.read_bytes()[:200_000]), "truncated"),
        (lambda _: PATH.write_bytes(b'\x08\0\0\0\0\0\0\0{"a": 1}'), "safetensors"),
        (lambda s: torch.save(s, PATH, _use_new_zipfile_serialization=False), "before 1.6"),
        (lambda s: torch.save({"a": s, "b": s}, PATH), "several state_dicts"),
        (lambda s: torch.save(s | {"fc3.weight": torch.zeros(1).expand(10**9, 84)}, PATH), "fewer values"),
        (lambda s: torch.save(s | {"conv1.weight": torch.zeros(10**6, 1, 1, 1)}, PATH), "does not fit"),
        (lambda _: PATH.write_text("<html>"), "not a PyTorch weights file"),
        (lambda _: torch.save(LeNet(), PATH), "whole module"),
        (lambda _: torch.save(MakesDirectory(), PATH), "could run code"),
        (lambda _: torch.save(torch.zeros(3), PATH), "not a state_dict"),
        (lambda _: torch.save(torch.nn.Linear(2, 2).state_dict(), PATH), "keys are weight, bias"),
        (lambda s: torch.save(s | {"fc2.bias": 3}, PATH), "no state_dict of tensors"),
        (lambda s: torch.save(s | {"conv1.weight": torch.zeros(16, 1, 5, 5)}, PATH), "16×1×5×5"),
        (lambda s: torch.save(s | {"fc2.bias": s["fc2.bias"] / 0}, PATH), "non-finite values in fc2.bias"),
    ],
)
def test_invalid_files_report_their_cause(classic_weights, corrupt, cause):
    corrupt(classic_weights)
    with pytest.raises(UserError, match=rf"Lenet\.pth.*{cause}") as caught:
        loading.load_network(PATH)
    assert "weights_only" not in str(caught.value)
    assert not Path("ran").exists()


def test_bit_flips_never_load_wrong_weights(classic_weights):
    good, generator, refused = PATH.read_bytes(), random.Random(0), 0
    for trial in range(150):
        content = bytearray(good)
        # Most of the file is numbers, so aim two flips in three at the headers at its two ends.
        content[generator.randrange(-1500, 1500) if trial % 3 else generator.randrange(len(good))] ^= (
            1 << generator.randrange(8)
        )
        PATH.write_bytes(content)
        try:
            loaded = loading.load_network(PATH)[0].state_dict()
        except UserError:
            refused += 1
        else:
            assert all(torch.equal(loaded[key], classic_weights[key]) for key in loaded)
    assert refused >= 50

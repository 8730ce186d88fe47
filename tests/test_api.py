import gc
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    have_same_weights,
    make_npz,
    make_stripes,
    predict_probabilities,
    run_python,
    run_train,
)
from PIL import Image
from torch import nn

import lenet
import model
from lenet.data import training_hashes


@pytest.fixture
def data():
    return lenet.Dataset.from_arrays(*make_stripes(64, 3), *make_stripes(9, 3, seed=1))


def test_fit_matches_command_line_without_side_effects(data):
    torch.manual_seed(0)
    net = lenet.LeNet(3)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    trained = lenet.fit(net, data, epochs=4, device="cpu")
    assert os.listdir() == []
    assert np.array_equal(data.train.pixels, make_stripes(64, 3)[0])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    torch.testing.assert_close(net.state_dict(), trained.net.state_dict())

    trained.save("api.pth")
    run_train("--data", make_npz(), "--epochs", 4)
    assert have_same_weights("api.pth", "Lenet.pth")


def test_fit_and_predict_accept_any_module_and_image_type(data, image):
    def make():
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.ReLU(), nn.Linear(8, 3))

    torch.manual_seed(0)
    trained = lenet.fit(make(), data, epochs=5)
    assert trained.evaluate(data)["accuracy"] == 1
    trained.save("mine.pth")
    with pytest.raises(lenet.UserError, match="net="):
        lenet.load("mine.pth")
    loaded, pixels = lenet.load("mine.pth", net=make()), np.asarray(Image.open(image))
    expected = pytest.approx(trained.predict(image), abs=1e-6)
    assert loaded.predict([image, Image.open(image), pixels]) == [expected] * 3
    assert loaded.predict(pixels[None]) == [expected]
    assert loaded.predict([]) == []


def test_pretrained_api_matches_command_line():
    cat = ROOT / "data/cat.jpg"
    ours, theirs = lenet.load("pretrained").predict(cat), predict_probabilities(cat, "--pretrained")
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, abs=1e-12)


def test_second_fit_continues_from_trained_weights(data):
    net = lenet.LeNet(3)
    lenet.fit(net, data, epochs=6)
    assert lenet.fit(net, data, epochs=1, lr=1e-9).evaluate(data)["accuracy"] == 1


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda x: x / 255, "not uint8"),
        (lambda x: torch.tensor(x) / 127.5 - 1, "not uint8"),
        (lambda x: x // 128, "only 0 and 1"),
        (lambda x: x.transpose(0, 3, 1, 2), "channels last"),
        (lambda x: x.reshape(len(x), -1), "not .*H×W"),
    ],
)
def test_arrays_with_invalid_range_or_layout_are_refused(corrupt, cause):
    pixels, labels = make_stripes(6, 3)
    with pytest.raises(lenet.UserError, match=cause):
        lenet.Dataset.from_arrays(corrupt(pixels), labels)
    with pytest.raises(lenet.UserError, match=cause):
        lenet.load("pretrained").predict(corrupt(pixels)[0])


def test_notebook_shows_progress_and_plots(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert any("test acc" in output.get("text", "") for output in outputs)


def test_training_and_prediction_open_no_socket():
    code = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import train, predict
sys.argv[1:] = "--data data.npz --epochs 1".split(); train.main()
sys.argv[1:] = "Lenet.png --plot why.png".split(); predict.main()
"""
    make_npz()
    assert "Lenet.png: " in run_python(code)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_load_pauses_and_restores_garbage_collection(is_enabled, monkeypatch):
    states = []

    def load_network(*_):
        states.append(gc.isenabled())
        raise lenet.UserError("unreadable")

    monkeypatch.setattr("lenet.serialization.loading.load_network", load_network)
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(lenet.UserError):
            lenet.load("pretrained")
        assert [*states, gc.isenabled()] == [False, is_enabled]
    finally:
        gc.enable()


def test_model_class_is_unique_and_classifier_pickles(data, image):
    assert lenet.LeNet is model.LeNet is type(lenet.load("pretrained").net)
    trained = lenet.fit(lenet.LeNet(3), data, epochs=1)
    Path("m.pickle").write_bytes(pickle.dumps(trained))
    code = f"import pickle; print(pickle.load(open('m.pickle', 'rb')).predict({image!r})['0'])"
    assert float(run_python(code)) == pytest.approx(trained.predict(image)["0"])


def test_save_writes_the_network_used_for_prediction(data, image):
    first = lenet.fit(lenet.LeNet(3), data, epochs=2)
    first.net.fc3.bias.data[2] += 50
    assert next(iter(first.predict(image))) == "2"
    first.save("edited.pth")
    assert lenet.load("edited.pth").predict(image) == first.predict(image)

    first = lenet.fit(lenet.LeNet(3), data, epochs=2)
    before, (pixels, labels) = first.predict(image), make_stripes(64, 3)
    lenet.fit(first.net, lenet.Dataset.from_arrays(pixels, 2 - labels, classes=list("xyz")), epochs=4)
    first.save("first.pth")
    assert lenet.load("first.pth").predict(image) == first.predict(image) == before


def test_training_hashes_stay_local_and_survive_second_fit(data, monkeypatch):
    net, other = lenet.LeNet(3), lenet.Dataset.from_arrays(*make_stripes(64, 3, seed=2), *make_stripes(64, 3))
    lenet.fit(net, data, epochs=2).save("first.pth")
    assert lenet.fit(net, other, epochs=1).evaluate(other)["seen_in_training"] == 64
    training_hashes.memory_cache.clear()
    os.rename("first.pth", "moved.pth")
    assert lenet.load("moved.pth").evaluate(other)["seen_in_training"] == 64
    renamed = lenet.Dataset.from_arrays(
        *make_stripes(64, 3, seed=2), *make_stripes(64, 3), classes=list("xyz")
    )
    assert (
        lenet.fit(lenet.LeNet(3), renamed, init="moved.pth", epochs=1).evaluate(renamed)["seen_in_training"]
        == 64
    )

    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("elsewhere"))
    assert lenet.load("moved.pth").evaluate(other)["seen_in_training"] is None
    lenet.fit(lenet.LeNet(3), lenet.Dataset.from_arrays(*make_stripes(900, 3)), epochs=1).save("large.pth")
    assert abs(os.path.getsize("large.pth") - os.path.getsize("moved.pth")) < 200

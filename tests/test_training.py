import json
from dataclasses import replace

import classic_model
import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    have_same_weights,
    make_directory,
    make_inputs,
    make_npz,
    make_stripes,
    read_report,
    run_predict,
    run_train,
)
from PIL import Image

import lenet
from lenet.data.split import Split
from lenet.evaluation import metrics
from lenet.images.preprocessing import Preprocessing
from lenet.training import calibration, loaders
from lenet.training.recipes import RECIPES


def test_sample_reaches_80_percent_and_ignores_color():
    result = run_train("--data", "sample")
    assert read_report()["accuracy"] >= 0.8
    assert f"{read_report()['accuracy']:.2%}" in result.out.splitlines()[-2]
    assert len({len(line) for line in result.out.splitlines()[:-2]}) == 1  # the table is aligned
    assert "sneaker.png: Sneaker" in run_predict(ROOT / "data/sneaker.png").out

    Image.open(ROOT / "data/cat.jpg").convert("L").save("grey.png")
    lines = run_predict(ROOT / "data/cat.jpg", "grey.png", "--json", "--no-framing").out.splitlines()
    colour, grey = (json.loads(line)["probabilities"] for line in lines)
    assert colour == pytest.approx(grey, abs=0.03)


@pytest.mark.parametrize("name", RECIPES)
def test_plain_pytorch_reproduces_reported_accuracy(name):
    run_train("--data", make_npz(class_count=10), "--recipe", name, "--epochs", 2)
    net = classic_model.LeNet(10, RECIPES[name].channels or (16, 32))
    state = torch.load("Lenet.pth")
    net.load_state_dict(state)
    assert all(t.dtype == torch.float32 and t.is_contiguous() for t in state.values())
    data = np.load("data.npz")
    predictions = net(make_inputs(data["x_test"])).argmax(1).numpy()
    assert read_report()["accuracy"] == (predictions == data["y_test"]).mean()


def test_seed_determines_weights():
    for out, seed in (("a.pth", 1), ("b.pth", 1), ("c.pth", 2)):
        run_train("--data", make_npz(), "--epochs", 2, "--seed", seed, "--out", out)
    assert have_same_weights("a.pth", "b.pth")
    assert not have_same_weights("a.pth", "c.pth")


def test_small_directory_converges_and_keeps_class_names():
    run_train("--data", make_directory("d", ("one", "two", "猫"), images_per_class=30), "--epochs", 10)
    assert read_report()["accuracy"] == 1
    assert run_predict("d/猫/2.png").out.splitlines()[0].split()[1] == "猫"


@pytest.mark.parametrize(("count", "batch"), [(2, 1), (2, 500), (17, 16), (17, 1), (17, 2), (33, 8)])
def test_any_image_count_works_with_any_batch_size(count, batch):
    run_train("--data", make_npz(count=count, class_count=2), "--batch-size", batch, "--epochs", 6)
    assert count == 2 or read_report()["accuracy"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_short_run_saves_trained_weights(seed):
    run_train("--data", make_npz(), "--epochs", 4, "--batch-size", 16, "--seed", seed)
    assert read_report()["accuracy"] == 1


def test_epoch_yields_each_image_once_and_alternates_flips():
    pixels = make_stripes(21, 3)[0]
    recipe = replace(RECIPES["demo"], batch_size=4, flip=True)
    table = loaders.make_augmentation_table(recipe, Preprocessing())
    store = loaders.ImageStore(Split(pixels, np.arange(21)), Preprocessing(), torch.device("cpu"), table)
    loader = loaders.TrainLoader(store, recipe, 0, np.zeros(21, bool))
    seen = [(int(i), x) for _ in range(2) for xs, ids in loader for x, i in zip(xs, ids, strict=True)]
    assert sorted(i for i, _ in seen[:21]) == list(range(21))
    for i, original in enumerate(torch.tensor(pixels).permute(0, 3, 1, 2) / 255):
        first, second = (x for j, x in seen if j == i)
        assert torch.equal(first, second.flip(2))
        assert torch.equal(first, original) or torch.equal(second, original)


def test_augmentation_table_holds_every_shift():
    views = (
        loaders.make_augmentation_table(replace(RECIPES["demo"], shift=2), Preprocessing())
        .chunk(2)[0]
        .view(-1, 32, 32, 3)
    )
    original = torch.arange(3072).view(32, 32, 3)
    assert torch.equal(views[0], original)
    shifts = {str(original[y : y + 28, x : x + 28].tolist()) for y in range(5) for x in range(5)}
    assert sorted(str(view[2:30, 2:30].tolist()) for view in views) == sorted(shifts)


def test_test_labels_do_not_affect_weights():
    run_train("--data", make_npz(count=600), "--epochs", 1, "--out", "a.pth")
    run_train("--data", make_npz(count=600, y_test=np.zeros(9, int)), "--epochs", 1, "--out", "b.pth")
    assert read_report("a.json")["settings"]["temperature"] != 1
    assert have_same_weights("a.pth", "b.pth")


@pytest.mark.parametrize(
    "arguments",
    [["--epochs", 0], ["--lr", "nan"], ["--batch-size", -1], ["--weights", "w.pth"], ["--out", "data.npz"]],
)
def test_invalid_arguments_exit_with_status_2(arguments):
    run_train("--data", "sample", *arguments, status=2)


def test_temperature_is_folded_into_saved_weights(monkeypatch):
    logits = []
    for temperature in (1.0, 3.0):
        monkeypatch.setattr(calibration, "fit_temperature", lambda *_, t=temperature: t)
        run_train("--data", make_npz(), "--epochs", 3)
        logits.append(
            metrics.convert_to_logits(lenet.load("Lenet.pth").compute_probabilities(make_stripes(5, 3)[0]))
        )
    assert logits[0] == pytest.approx(3 * logits[1], abs=1e-4)


@pytest.mark.parametrize("count", [100, 3000])
def test_calibration_images_are_held_out(count, monkeypatch):
    learned, calibrated = set(), []

    def load_images(self, indices, augmentations, original=loaders.ImageStore.load_images):
        if augmentations is not None:
            learned.update(indices.tolist())
        elif len(self) == count:
            calibrated.extend(index in learned for index in indices.tolist())
        return original(self, indices, augmentations)

    monkeypatch.setattr(loaders.ImageStore, "load_images", load_images)
    run_train("--data", make_npz(count=count), "--epochs", 40 if count == 100 else 2, "--channels", 2, 2)
    assert len(calibrated) >= count // 11
    assert not any(calibrated)
    assert len(learned) == (count if count == 100 else count - len(calibrated))  # a small set needs them all


def test_balancing_improves_rare_class_recall():
    sample = lenet.load_data("sample")
    coats, pullovers = (np.flatnonzero(sample.train.labels == label) for label in (4, 2))
    train, test = sample.train[np.r_[coats, pullovers[:12]]], sample.test[np.isin(sample.test.labels, (2, 4))]
    make_npz(x_train=train.pixels, y_train=train.labels, x_test=test.pixels, y_test=test.labels)
    recalls = []
    for option in ("--balance", "--no-balance"):
        run_train("--data", "data.npz", "--epochs", 10, option)
        recalls.append(read_report()["recall"]["2"])
    assert recalls[0] >= max(0.5, recalls[1] + 0.15)


@pytest.mark.parametrize("classes", [["a", "b", "c"], ["x", "y"]])
def test_init_replaces_last_layer_for_new_classes(classes):
    run_train("--data", make_npz(classes=list("abc")), "--epochs", 3, "--channels", 4, 5, "--out", "old.pth")
    make_npz(class_count=len(classes), classes=classes)
    run_train("--data", "data.npz", "--init", "old.pth", "--epochs", 1, "--lr", 1e-9)
    old, new = torch.load("old.pth"), torch.load("Lenet.pth")
    alike = {
        key: torch.cosine_similarity(old[key][0].flatten(), new[key][0].flatten(), 0) > 0.99 for key in old
    }
    assert all(alike[f"{layer}.weight"] for layer in ("conv1", "conv2", "fc1", "fc2"))
    assert alike["fc3.weight"] == (len(classes) == 3)


def test_only_last_epoch_scores_whole_test_set(monkeypatch):
    monkeypatch.setattr("lenet.training.run.MAX_PREVIEW_IMAGES", 4)
    labels = make_stripes(9, 3)[1]
    labels[0] = 1
    assert "estimate from 4" in run_train("--data", make_npz(y_test=labels), "--epochs", 8).err
    *_, before, last = (row["test_accuracy"] for row in read_report()["history"])
    assert before in (3 / 4, 1)
    assert last == read_report()["accuracy"] == 8 / 9


def test_rare_class_stops_run_until_balance_is_chosen():
    pixels, labels = make_stripes(300, 3)
    labels[0] = 3
    arguments = ("--data", make_npz(x_train=pixels, y_train=labels), "--epochs", 4)
    result = run_train(*arguments, status=1)
    assert "3 (1): train[0]" in result.err
    assert "--no-balance" in result.err
    assert "classes balanced" in run_train(*arguments, "--balance").err
    run_train(*arguments, "--no-balance")
    assert read_report()["accuracy"] == 1

"""Lines from PyTorch tutorials, pasted into train.py's loop, behave as they do in plain PyTorch."""

import copy
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    add_layer,
    make_npz,
    make_stripes,
    read_report,
    run_predict,
    run_train,
    write_edited_network,
)
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import lenet
import train

BEFORE_LOOP = "        for epoch in range(first_epoch"
AFTER_STEP = "                scheduler.step()"
AFTER_EPOCH = "            if run.should_stop_early"
BEFORE_FINISH = "        return run.finish()"


@pytest.fixture
def data():
    return lenet.Dataset.from_arrays(*make_stripes(96, 3), *make_stripes(30, 3, seed=1), classes=list("abc"))


def fit_with_lines(data, insertions, net=None, **options):
    """Insert each piece of code before its anchor line. Return the classifier and the code's `log` list."""
    source = (ROOT / "train.py").read_text()
    for anchor, code in insertions.items():
        assert source.count(anchor) == 1
        indentation = anchor[: len(anchor) - len(anchor.lstrip())]
        source = source.replace(anchor, textwrap.indent(code, indentation) + "\n" + anchor)
    Path("mine.py").write_text(source)
    script = runpy.run_path("mine.py", {"log": [], "copy": copy})
    torch.manual_seed(0)
    return script["fit"](net or lenet.LeNet(3), data, **{"epochs": 4, "device": "cpu"} | options), script[
        "log"
    ]


def test_state_dict_saved_in_loop_scores_its_row(data):
    trained, _ = fit_with_lines(data, {AFTER_EPOCH: "torch.save(net.state_dict(), f'{epoch}.pth')"}, lr=0.001)
    for epoch, row in enumerate(trained.history):
        classifier = lenet.load(f"{epoch}.pth")
        assert classifier.classes == ("a", "b", "c")
        assert classifier.evaluate(data)["accuracy"] == row["test_accuracy"]
        probabilities = torch.tensor(classifier.compute_probabilities(data.test.pixels))
        loss = nn.functional.cross_entropy(
            probabilities.log(), torch.tensor(data.test.labels), label_smoothing=0.1
        )
        assert loss == pytest.approx(row["test_loss"], rel=1e-4)


def test_best_state_dict_loads_back(data):
    keep = "log.append(({k: v.clone() for k, v in net.state_dict().items()}, net(torch.ones(1, 3, 32, 32))))"
    trained, log = fit_with_lines(
        data, {AFTER_EPOCH: keep, BEFORE_FINISH: "net.load_state_dict(log[0][0])"}, calibrate=False
    )
    torch.testing.assert_close(trained.net(torch.ones(1, 3, 32, 32)), log[0][1], atol=1e-4, rtol=1e-3)


def test_ema_copy_is_independent_and_outlives_the_aids(data):
    insertions = {
        BEFORE_LOOP: "ema = torch.optim.swa_utils.AveragedModel(net, use_buffers=True); log.append(ema)",
        AFTER_STEP: "ema.update_parameters(net)",
        BEFORE_FINISH: "net.load_state_dict(ema.module.state_dict())",
    }
    trained, [ema] = fit_with_lines(data, insertions, calibrate=False)
    inputs = torch.rand(4, 3, 32, 32)
    torch.testing.assert_close(trained.net(inputs), ema.eval()(inputs), atol=1e-4, rtol=1e-3)


def test_hooks_see_the_layers_own_shapes(data):
    hooks = (
        "net.conv1.register_forward_hook(lambda _, x, y: log.append(('output', *y.shape[1:])))\n"
        "net.conv1.weight.register_hook(lambda gradient: log.append(('gradient', *gradient.shape)))\n"
        "log.append(repr(net))"
    )
    trained, (description, *shapes) = fit_with_lines(data, {BEFORE_LOOP: hooks})
    assert set(shapes) == {("output", 16, 28, 28), ("gradient", 16, 3, 5, 5)}
    assert "Whitening" in description
    assert "after=pool1" in description
    assert repr(trained.net) == repr(lenet.LeNet(3))


def test_hook_from_before_fit_runs(data):
    net = lenet.LeNet(3)
    net.fc3.bias.register_hook(torch.zeros_like)
    before = net.fc3.bias.clone()
    lenet.fit(net, data, epochs=2, calibrate=False)
    assert torch.equal(net.fc3.bias, before)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradient_accumulation_trains_first_layer_until_it_freezes(data, monkeypatch, set_to_none):
    def train_step(net, criterion, optimizer, inputs, labels):
        logits = net(inputs)
        loss = criterion(logits, labels)
        loss.backward()
        weights.append(net.conv1.weight.detach().clone())
        if len(weights) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return loss, logits

    weights = []
    monkeypatch.setattr(train, "train_step", train_step)
    lenet.fit(lenet.LeNet(3), data, epochs=8)
    assert not torch.equal(weights[0], weights[2])
    assert torch.equal(weights[-6], weights[-1])


def test_own_data_loader_gets_the_whole_schedule(data, monkeypatch):
    monkeypatch.setattr(
        train, "make_loaders", lambda run: (DataLoader(run.train_set, 4, True), DataLoader(run.eval_set, 7))
    )
    trained = lenet.fit(lenet.LeNet(3), data, epochs=4, lr=0.01)
    assert [row["lr"] for row in trained.history[1:]] == pytest.approx([0.0083, 0.0055, 0.0027], abs=2e-4)
    assert trained.evaluate(data)["accuracy"] == 1
    assert trained.result.settings["temperature"] != 1


def test_loader_over_other_data_never_calibrates_or_validates_on_it(data, monkeypatch):
    dataset = TensorDataset(
        torch.tensor(data.train.pixels).permute(0, 3, 1, 2) / 255, torch.tensor(data.train.labels)
    )
    monkeypatch.setattr(train, "make_loaders", lambda run: (DataLoader(dataset, 16, True), run.eval_loader))
    assert lenet.fit(lenet.LeNet(3), data, epochs=2).result.settings["temperature"] == 1
    with pytest.raises(lenet.UserError, match="validation images"):
        lenet.fit(lenet.LeNet(3), data, validation=0.2)


def test_own_autocast_applies(data):
    code = "with torch.autocast('cpu'): log.append(net(run.normalize(images)).dtype)"
    assert set(fit_with_lines(data, {AFTER_STEP: code}, epochs=1)[1]) == {torch.bfloat16}


def test_tensorboard_writes_scalars_and_graph(data):
    pytest.importorskip("tensorboard")
    setup = (
        "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('runs')\n"
        "writer.add_graph(net, run.normalize(next(iter(train_loader))[0]))"
    )
    insertions = {
        BEFORE_LOOP: setup,
        AFTER_STEP: "writer.add_scalar('my_loss', loss, run.step)",
        BEFORE_FINISH: "writer.close()",
    }
    assert fit_with_lines(data, insertions)[0].evaluate(data)["accuracy"] == 1
    [events] = Path("runs").iterdir()
    assert b"my_loss" in events.read_bytes()
    assert b"conv2" in events.read_bytes()


def test_activation_checkpointing_trains():
    change = ("self.conv2(x)", "checkpoint(self.conv2, x, use_reentrant=False)")
    imports = ("from torch import", "from torch.utils.checkpoint import checkpoint; from torch import")
    result = run_train("--data", make_npz(), "--epochs", 6, "--model", write_edited_network(change, imports))
    assert "batch norm (conv1, conv2" in result.err
    assert read_report()["accuracy"] == 1


def test_print_in_forward_is_silent_until_training():
    network = write_edited_network(("        return self.fc3", "        print(x.shape); return self.fc3"))
    lines = run_train("--data", make_npz(), "--epochs", 1, "--model", network).out.splitlines()
    assert lines[0].split()[0] == "epoch"
    assert lines[1] == "torch.Size([26, 32, 5, 5])"


def test_exception_restores_the_network(data):
    net = lenet.LeNet(3)
    before = copy.deepcopy(net)
    with pytest.raises(ZeroDivisionError):
        fit_with_lines(data, {BEFORE_FINISH: "1 / 0"}, net)
    assert repr(net) == repr(before)
    assert net.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in net.parameters())
    inputs = torch.rand(2, 3, 32, 32)
    assert torch.equal(net(inputs), before(inputs))


def test_layer_frozen_inside_fit_is_unchanged(data):
    net = lenet.LeNet(3)
    before = copy.deepcopy(net.conv1.state_dict())
    fit_with_lines(data, {"        optimizer = make_optimizer": "net.conv1.requires_grad_(False)"}, net)
    torch.testing.assert_close(net.conv1.state_dict(), before)


@pytest.mark.parametrize("function", ["make_loaders", "augment", "make_optimizer", "make_scheduler"])
def test_hint_runs_as_pasted(data, function):
    source = (ROOT / "train.py").read_text()
    pattern = rf'(def {function}\(.*?Try: ([^\n]*?)\s*"""\n)'
    Path("mine.py").write_text(re.sub(pattern, r"\1    \2\n", source, count=1, flags=re.DOTALL))
    assert Path("mine.py").read_text() != source
    history = runpy.run_path("mine.py")["fit"](lenet.LeNet(3), data, epochs=4).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_successful_process_prints_only_its_own_lines():
    command = [
        sys.executable,
        ROOT / "train.py",
        "--data",
        make_npz(),
        "--epochs",
        "1",
        "--optimizer",
        "adamw",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    starts = [
        "data.npz:",
        "3",
        "model.py:",
        "Training",
        "Recipe",
        "Optimizer",
        "docs/how-it-works.md",
        "Report:",
    ]
    assert [line.split()[0] for line in lines] == starts
    assert "adamw" in lines[5]
    assert "decoupled" in lines[5]


def test_no_aids_saves_weights_as_trained(data):
    trained, [state] = fit_with_lines(
        data, {BEFORE_FINISH: "log.append(copy.deepcopy(net.state_dict()))"}, aids=False
    )
    torch.testing.assert_close(trained.net.state_dict(), state, atol=0, rtol=0)


def test_patience_waits_for_the_rate_to_halve(data, monkeypatch):
    monkeypatch.setattr(train, "evaluate", lambda *_: (1.0, 0.5))
    assert len(lenet.fit(lenet.LeNet(3), data, epochs=20, patience=1).history) == 12
    assert len(lenet.fit(lenet.LeNet(3), data, epochs=20, patience=1, schedule="constant").history) == 2


def test_divergence_keeps_last_checkpoint(monkeypatch):
    losses = iter([1.0, 1.0, float("nan")])
    with monkeypatch.context() as patch:
        patch.setattr(train, "evaluate", lambda *_: (next(losses), 0.5))
        assert (
            "--init Lenet.diverged.checkpoint" in run_train("--data", make_npz(), "--epochs", 5, status=1).err
        )
    assert len(torch.load("Lenet.diverged.checkpoint")["history"]) == 2
    run_train("--data", "data.npz", "--epochs", 1, "--init", "Lenet.diverged.checkpoint")
    assert read_report()["accuracy"] == 1


def test_output_never_replaces_another_kind_of_file():
    Path("photos.csv").write_text("user data")
    assert "not a weights file" in run_train("--data", make_npz(), "--out", "photos.csv", status=1).err
    assert Path("photos.csv").read_text() == "user data"
    for _ in range(2):
        run_train("--data", "data.npz", "--epochs", 1, "--out", "model.bin")


def test_unregistered_random_tensor_is_refused():
    network = write_edited_network(
        add_layer("__import__('torch').randperm(800)"), ("x.flatten(1)", "x.flatten(1)[:, self.extra]")
    )
    assert "register_buffer" in run_train("--data", make_npz(), "--model", network, status=1).err


def test_init_names_dropped_classes(image):
    run_train("--data", make_npz(classes=["ant", "bee", "cow"]), "--epochs", 1, "--out", "old.pth")
    result = run_train(
        "--data", make_npz(class_count=2, classes=["ant", "cow"]), "--epochs", 1, "--init", "old.pth"
    )
    assert "no longer predict bee." in result.err
    assert "bee" not in run_predict(image).out


class StripeDataset(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.pixels, self.labels = make_stripes(30, 3, size=40)
        self.classes = ["x", "y", "z"]
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = Image.fromarray(self.pixels[index])
        return self.transform(image) if self.transform else image, self.labels[index]


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor()])
def test_from_torch_matches_from_arrays(transform):
    data = lenet.Dataset.from_torch(StripeDataset(transform))
    expected = lenet.Dataset.from_arrays(*make_stripes(30, 3, size=40))
    assert (data.classes, data.train.fingerprint) == (("x", "y", "z"), expected.train.fingerprint)
    assert lenet.fit(lenet.LeNet(3), data, epochs=10).evaluate(data)["accuracy"] == 1


@pytest.mark.parametrize(
    ("transform", "advice"),
    [
        (transforms.RandomHorizontalFlip(0.01), "`augment`"),
        (lambda image: torch.rand(3, 8, 8), "`augment`"),
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0, 2)]), "scaling="),
        (lambda image: transforms.ToTensor()(image) - 0.5, "scaling="),
    ],
)
def test_from_torch_refuses_random_or_normalizing_transforms(transform, advice):
    with pytest.raises(lenet.UserError, match=advice):
        lenet.Dataset.from_torch(StripeDataset(transform))


def test_fit_points_torch_data_to_from_torch():
    for data in (StripeDataset(), DataLoader(StripeDataset())):
        with pytest.raises(lenet.UserError, match="from_torch"):
            lenet.fit(lenet.LeNet(3), data)


def test_epoch_reads_no_tensor_value_on_the_host(data):
    """On a GPU, each of these calls would wait for the device."""

    class CountReads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in (
                "item",
                "tolist",
                "cpu",
                "numpy",
                "__bool__",
                "__float__",
                "__int__",
            ):
                reads.append(func)
            return func(*args, **(kwargs or {}))

    counts = []
    for batch_size in (8, 32):
        reads = []
        with CountReads():
            lenet.fit(lenet.LeNet(3), data, epochs=2, batch_size=batch_size)
        counts.append(len(reads))
    assert counts[0] == counts[1]

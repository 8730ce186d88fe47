import io
import json
import os
import subprocess
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import classic_model
import numpy as np
import pytest
import torch
from PIL import Image

import predict
import train
from lenet import Classifier
from lenet.data import training_hashes
from lenet.images.preprocessing import Preprocessing
from lenet.serialization.metadata import ModelMetadata

ROOT = Path(__file__).parent.parent
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX file names, links, pipes or signals")


def run_script(script, *arguments, status=0):
    """Run a script's command line in this process, which has torch loaded, and check its status."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "argv", [f"{script.__name__}.py", *map(str, arguments)])
        try:
            actual_status = script.main() or 0
        except SystemExit as stop:
            actual_status = stop.code
    assert actual_status == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def run_train(*arguments, status=0):
    return run_script(train, "--device", "cpu", *arguments, status=status)


def run_predict(*arguments, status=0):
    return run_script(predict, *arguments, status=status)


def run_python(code, **environment):
    """Run code in a fresh process, and return what it prints."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_report(name="Lenet.json"):
    return json.loads(Path(name).read_text())


def predict_probabilities(*arguments):
    """The probabilities that predict.py gives for one image."""
    result = run_predict(*arguments, "--json")
    return json.loads(result.out)["probabilities"]


def interrupt_training(owner, name, *arguments):
    """Train, with Ctrl-C arriving just after the first call of owner.name."""
    original = getattr(owner, name)

    def call_and_interrupt(*args, **kwargs):
        original(*args, **kwargs)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call_and_interrupt)
        run_train(*arguments, status=130)


def write_edited_network(*changes, path="edited.py"):
    """A copy of the classic LeNet's source, with each (old, new) pair replaced."""
    source = (ROOT / "benchmarks/classic_model.py").read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    Path(path).write_text(source)
    return path


def add_layer(layer):
    return "super().__init__()", f"super().__init__(); self.extra = {layer}"


DROPOUT = [add_layer("nn.Dropout(0.2)"), ("x.flatten(1)", "self.extra(x.flatten(1))")]


def make_stripes(count, classes, seed=0, size=32):
    """Noisy images that are easy to tell apart: each class has its own bright band."""
    labels = np.arange(count) % classes
    pixels = np.random.default_rng(seed).integers(0, 100, (count, size, size, 3), np.uint8)
    for pixels_of_one, label in zip(pixels, labels, strict=True):
        top = label * size // classes
        pixels_of_one[top : top + max(size // classes, 1)] += 150
    return pixels, labels


def make_npz(path="data.npz", count=64, class_count=3, **changes):
    (x_train, y_train), (x_test, y_test) = (
        make_stripes(count, class_count),
        make_stripes(3 * class_count, class_count, seed=1),
    )
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test} | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return path


def make_directory(directory, names, images_per_class=5, seed=0, only=None):
    for number, (pixels, label) in enumerate(
        zip(*make_stripes(images_per_class * len(names), len(names), seed), strict=True)
    ):
        if only is None or names[label] in only:
            path = Path(directory, names[label], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return directory


def make_inputs(pixels):
    return torch.from_numpy(Preprocessing().make_inputs(pixels))


def make_stub_classifier(classes, probabilities):
    """A classifier whose probabilities come from a function of its inputs."""
    engine = SimpleNamespace(
        run_batch=lambda x, *_: (probabilities(x), None), limit_threads=nullcontext, get_versions=dict
    )
    return Classifier(ModelMetadata(tuple(classes)), engine)


def have_same_weights(first, second):
    a, b = (torch.load(path, weights_only=True) for path in (first, second))
    return list(a) == list(b) and all(torch.equal(a[key], b[key]) for key in a)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(training_hashes, "memory_cache", {})


@pytest.fixture(autouse=True)
def no_report_drawing(request, monkeypatch):
    """Drawing takes longer than these tests' training, so only the tests that ask for it generator."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("lenet.evaluation.report.Report.png", lambda _: b"")


@pytest.fixture
def classic_weights():
    """Lenet.pth as the classic script saves it, scaled so that the probabilities differ clearly."""
    torch.manual_seed(0)
    state = classic_model.LeNet().state_dict()
    for tensor in state.values():
        tensor *= 3
    torch.save(state, "Lenet.pth")
    return state


@pytest.fixture
def image():
    Image.fromarray(make_stripes(1, 4)[0][0]).save("image.png")
    return "image.png"


@pytest.fixture(autouse=True)
def seed_torch():
    """Initial weights must not depend on which tests ran before."""
    torch.manual_seed(0)

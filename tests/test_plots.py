import json
from pathlib import Path

import numpy as np
import pytest
from conftest import make_directory, make_npz, make_stub_classifier, run_predict, run_train
from PIL import Image

from lenet.evaluation.plots import page, prediction
from lenet.inference.engines import compute_softmax


def is_drawn(path):
    return np.asarray(Image.open(path).convert("L")).std() > 20


@pytest.mark.draws
@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize(
    "names", [[r"$\bad{$", "猫 кот\U0010fffd\n"], [f"{'long ' * 20}{i}" for i in range(100)]]
)
def test_report_renders_unusual_class_names(names):
    result = run_train("--data", make_npz(count=200, class_count=len(names), classes=names), "--epochs", 1)
    assert "Report: Lenet.png" in result.err
    assert is_drawn("Lenet.png")
    report = json.loads(Path("Lenet.json").read_text())
    assert list(report["recall"]) == names
    assert np.sum(report["confusion_matrix"]) == 3 * len(names)


def test_plot_failure_keeps_weights(monkeypatch):
    monkeypatch.setattr("lenet.evaluation.report.Report.png", lambda *_: 1 / 0)
    result = run_train("--data", make_npz(), "--epochs", 1)
    assert "Could not finish the report" in result.err
    assert Path("Lenet.pth").exists()


def test_plot_renders_single_image_and_contact_sheet(classic_weights, image):
    for source in (image, make_directory("d", ("$a$", "b"), images_per_class=2)):
        run_predict(source, "--plot", "plot.png")
        assert is_drawn("plot.png")


@pytest.mark.parametrize("size", [(2400, 3), (1, 900)])
def test_plot_renders_extreme_aspect_ratio(classic_weights, size):
    Image.new("RGB", size, "red").save("sliver.png")
    run_predict("sliver.png", "--plot", "plot.png")
    assert is_drawn("plot.png")


def test_compare_prints_table_and_plot():
    run_train("--data", make_npz(), "--epochs", 2, "--out", "a.pth")
    run_train("--data", "data.npz", "--epochs", 3, "--model", "deep", "--out", "_b.pth")
    result = run_train("--compare", "a.json", "_b.json")
    for line, name in zip(result.out.splitlines()[1:3], ("a.json", "_b.json"), strict=True):
        run = json.loads(Path(name).read_text())
        seconds = sum(row["seconds"] for row in run["history"])
        expected = f"{name} {run['network']} {run['parameters']:,} {seconds:.1f} {run['accuracy']:.2%}"
        assert line.split() == expected.split()
    assert is_drawn("compare.png")
    assert ["epochs", "2", "3"] in [line.split() for line in result.out.splitlines()]
    assert "seed" not in result.out
    assert "without the losses" in result.err  # deep smooths its labels more

    run_train("--data", make_npz(class_count=4), "--epochs", 1)
    assert "different test images" in run_train("--compare", "*.json").err
    assert "not a run's report" in run_train("--compare", "data.npz", status=1).err


def test_plot_never_overwrites_photo(classic_weights, image):
    before = Path(image).read_bytes()
    run_predict(image, "--plot", image, status=1)
    assert Path(image).read_bytes() == before


def test_saliency_map_locates_input_region():
    def compute_logits(x):
        """It likes the square, and dislikes ink anywhere else, as a network of digits does."""
        square = x[:, :, 4:12, 20:28].mean(axis=(1, 2, 3))
        return np.stack([square - 20 * (x[:, :, 16:] + 1).max(axis=(1, 2, 3)), np.zeros(len(x))], axis=1)

    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[4:12, 20:28] = 255
    heat = prediction.compute_saliency(
        pixels, 0, make_stub_classifier("ab", lambda x: compute_softmax(compute_logits(x)))
    )
    assert heat[8, 24] == 1
    assert not heat[20:].any()


def test_long_labels_are_elided_in_middle():
    assert page.Page(1, 1, set()).format_label("a very long name, number 17", 11) == "a ver…er 17"

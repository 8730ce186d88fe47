import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import make_directory, make_npz, make_stripes, make_stub_classifier, read_report, run_train

from lenet import Report
from lenet.data.split import Split
from lenet.evaluation import metrics
from lenet.evaluation.report import TrainingResult
from lenet.training.calibration import fit_temperature


def build_report(labels, predictions, classes):
    """The report on a network that gives these predictions, and is sure of them."""
    pixels, answers = make_stripes(len(labels), 2)[0], iter(predictions)

    def compute_probabilities(batch):
        return np.array([np.arange(len(classes)) == next(answers) for _ in batch], float)

    return Report(
        make_stub_classifier(classes, compute_probabilities),
        Split(pixels, np.array(labels)),
        True,
        TrainingResult(),
    )


def test_metrics_match_known_outcome():
    actual = build_report([0, 0, 0, 0, 1, 1], [0, 1, 1, 2, 1, 1], "abc")
    assert actual["confusion_matrix"] == [[1, 2, 1], [0, 2, 0], [0, 0, 0]]
    assert actual["recall"] == {"a": 0.25, "b": 1, "c": None}
    assert actual["precision"] == {"a": 1, "b": 0.5, "c": 0}
    assert actual["f1"] == pytest.approx({"a": 0.4, "b": 2 / 3, "c": 0})
    assert (actual["accuracy"], actual["balanced_accuracy"]) == (0.5, 0.625)
    assert [(m["image"], m["label"], m["predicted"]) for m in actual["mistakes"]] == [
        (1, "a", "b"),
        (2, "a", "b"),
        (3, "a", "c"),
    ]
    assert actual["top5_accuracy"] is None
    assert actual["accuracy_interval"] == pytest.approx((0.188, 0.812), abs=1e-3)


def test_majority_class_predictor_gets_caveats():
    output = repr(build_report([0] * 95 + [1] * 5, [0] * 100, ("cat", "dog")))
    for words in (
        "balanced accuracy 50.00%",
        "scores 95.00%",
        "Never predicted correctly: dog",
        "no better than guessing",
    ):
        assert words in output
    assert "guessing" not in repr(build_report([0, 1] * 20, [0, 1] * 20, ("cat", "dog")))


def test_memory_is_not_quadratic_in_class_count():
    tracemalloc.start()
    actual = build_report(range(2000), range(2000), [str(i) for i in range(10_000)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual["accuracy"] == 1
    assert peak < 10_000**2


def test_calibration_recovers_known_temperature():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)  # a generator from the softmax
    assert fit_temperature(logits * 2, labels) == pytest.approx(2, rel=0.06)
    error = metrics.compute_calibration_error(np.array([0.9, 0.9, 0.7, 0.7]), np.array([1, 0, 1, 1]))
    assert error == pytest.approx((0.4 + 0.3) / 2)


def test_train_test_overlap_is_counted():
    (x_train, y_train), (x_new, y_new) = make_stripes(64, 3), make_stripes(6, 3, seed=1)
    make_npz(x_test=np.r_[x_train[:6], x_new], y_test=np.r_[y_train[:6], (y_new + 1) % 3])
    output = run_train("--data", "data.npz", "--epochs", 6).out
    assert "50.00% accuracy" in output
    assert "6 of the test images are also training images. Without them the accuracy is 0.00%" in output


def test_test_only_matches_classes_by_name():
    run_train("--data", make_npz(classes=["c", "a", "b"]), "--epochs", 6)
    before = {name: Path(name).read_bytes() for name in ("Lenet.pth", "Lenet.json")}
    result = run_train("--test-only", "--data", make_directory("d", ("c", "a", "b"), seed=5, only=("b", "c")))
    assert "100.00% accuracy on 10 " in result.out
    assert read_report("Lenet.test.json")["recall"] == {"c": 1, "a": None, "b": 1}
    assert all(Path(name).read_bytes() == content for name, content in before.items())
    assert "lacks: z" in run_train("--test-only", "--data", make_directory("e", ("a", "z")), status=1).err


def test_test_only_excludes_renamed_training_images():
    run_train("--data", make_directory("d", ("a", "b"), images_per_class=10), "--epochs", 1, "--seed", 3)
    shutil.move("d/a/0.png", "d/a/zzz.png")
    assert "Left out the 16 images" in run_train("--test-only", "--data", "d").err
    assert read_report("Lenet.test.json")["confusion_matrix"] == read_report()["confusion_matrix"]


def test_top_5_accuracy_needs_twenty_classes():
    falling = make_stub_classifier(
        map(str, range(20)), lambda x: np.tile(np.arange(20, 0, -1) / 210, (len(x), 1))
    )
    actual = Report(falling, Split(*make_stripes(20, 20)), True, TrainingResult())
    assert (actual["accuracy"], actual["top5_accuracy"]) == (0.05, 0.25)
    assert "top-5 accuracy 25.00%" in repr(actual)


def test_report_lists_misclassified_files():
    make_directory("d/train", ("a", "b"), images_per_class=20)
    make_directory("d/test", ("a", "b"), seed=1)
    shutil.move("d/test/a/0.png", "d/test/b/stray.png")
    run_train("--data", "d", "--epochs", 8)
    assert [(Path(m["image"]).name, m["predicted"]) for m in read_report()["mistakes"]] == [
        ("stray.png", "a")
    ]


def test_test_only_excludes_training_images_without_record(monkeypatch):
    run_train("--data", make_directory("d", ("a", "b"), images_per_class=20), "--epochs", 1)
    monkeypatch.setattr("lenet.evaluation.report.find_record", lambda _: None)
    assert "on 8 test images" in run_train("--test-only", "--data", "d").out
    Path("d/a/0.png").unlink()
    assert "no record" in run_train("--test-only", "--data", "d", status=1).err

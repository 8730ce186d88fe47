import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, make_stripes, run_predict

import lenet
from lenet.serialization import onnx_file


def test_export_matches_torch_and_runs_without_it(classic_weights, image):
    pytest.importorskip("onnxscript")
    lenet.load("Lenet.pth", classes=list("猫bcdefghij")).save("Lenet.pth")
    before = set(Path().iterdir())
    run_predict("--export", "net.onnx")
    assert set(Path().iterdir()) - before == {Path("net.onnx")}
    assert str(ROOT).encode() not in Path("net.onnx").read_bytes()

    ours, exported = lenet.load("Lenet.pth"), lenet.load("net.onnx")
    exported = pickle.loads(pickle.dumps(exported))
    assert exported.metadata == ours.metadata
    for count in (1, 2, 37):
        pixels = make_stripes(count, 4)[0]
        assert (
            np.abs(exported.compute_probabilities(pixels) - ours.compute_probabilities(pixels)).max() < 1e-4
        )

    arguments = [image, "--weights", "net.onnx", "--json"]
    Path("home").mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "XDG_"))}
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "predict.py", *arguments],
        env=environment | {"HOME": str(Path("home").absolute())},
        capture_output=True,
        text=True,
    )
    assert not os.listdir("home")  # where the telemetry would keep its device ID
    assert json.loads(result.stdout)["label"] == json.loads(run_predict(image, "--json").out)["label"]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported


def test_telemetry_is_disabled_before_import(monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    onnx_file.require_modules("onnxruntime")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_damaged_file_is_refused(image):
    pytest.importorskip("onnxruntime")
    Path("net.onnx").write_text("rubbish")
    result = run_predict(image, "--weights", "net.onnx", status=1)
    assert "net.onnx is damaged" in result.err


@pytest.mark.parametrize("arguments", [["--export", "new.onnx"], ["image.png", "--weights", "net.onnx"]])
def test_missing_libraries_error_gives_install_command(classic_weights, monkeypatch, arguments):
    Path("net.onnx").touch()
    for name in ("onnx", "onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)
    result = run_predict(*arguments, status=1)
    assert "pip install onnx" in result.err
    assert ("Python 3.14" in result.err) == (sys.version_info >= (3, 15))

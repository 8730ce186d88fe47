import csv
import errno
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import classic_predict
import numpy as np
import pytest
from conftest import ROOT, make_directory, posix_only, run_predict
from PIL import Image

import lenet
from lenet.cli import console
from lenet.data.classes import CIFAR10

pytestmark = pytest.mark.usefixtures("classic_weights")


def parse_rows(result):
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.mark.parametrize("size", [(32, 32), (200, 120)])
def test_probabilities_match_classic_script(image, capsys, size):
    Image.open(image).resize(size).save(image)
    classic_predict.main("Lenet.pth", image)
    expected = json.loads(capsys.readouterr().out)
    [row] = parse_rows(run_predict(image, "--json"))
    assert [row["probabilities"][name] for name in CIFAR10] == pytest.approx(expected, abs=1e-5)
    assert row["label"] == CIFAR10[np.argmax(expected)]


def test_text_output_is_sorted_ascii(image):
    head, *lines = run_predict(image).out.splitlines()
    percentages = [float(line.split()[1].rstrip("%")) for line in lines]
    assert percentages == sorted(percentages, reverse=True)
    assert sum(percentages) == pytest.approx(100, abs=0.5)
    assert head.startswith(f"image.png: {lines[0].split()[0]} ")
    assert len(lines) == 10
    assert "#" in lines[0]
    assert "".join(lines).isascii()
    assert run_predict(image, "--top", 3).out.splitlines() == [head, *lines[:3]]


def test_unreadable_file_is_reported_and_order_is_kept(image):
    make_directory("d", ("b", "a/deep"), images_per_class=2)
    Path("d/a/bad.JPG").write_text("no")
    Path("d/notes.txt").write_text("no")
    shutil.copy(image, "d/no-extension")
    result = run_predict(image, "missing.png", "--json", "d", status=1)
    expected = [image, "d/a/deep/1.png", "d/a/deep/3.png", "d/b/0.png", "d/b/2.png", "d/no-extension"]
    assert [Path(row["path"]).as_posix() for row in parse_rows(result)] == expected
    assert result.err.count("error: ") == 2
    assert "bad.JPG" in result.err
    assert "missing.png: no such file" in result.err


def test_batching_keeps_predictions_with_their_images(monkeypatch):
    monkeypatch.setattr("lenet.images.preprocessing.Preprocessing.batch_size", 3)
    random = np.random.default_rng(0)
    names = [f"{i}.bmp" for i in range(8)]
    for i, name in enumerate(names):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((20 + i % 2 * 200,) * 2).save(
            name
        )
    for name, row in zip(names, parse_rows(run_predict(*names, "--json")), strict=True):
        [alone] = parse_rows(run_predict(name, "--json"))
        assert row["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)


@posix_only
def test_symlink_loops_and_fifos_do_not_block():
    make_directory("d", ("a",), images_per_class=1)
    os.symlink("..", "d/a/up")
    os.mkfifo("d/pipe.jpg")
    result = run_predict("d", "--json")
    assert len(parse_rows(result)) == (1)


def test_csv_escapes_formulas(image):
    lenet.load("Lenet.pth", classes=[f"@{name}" for name in CIFAR10]).save("Lenet.pth")
    shutil.copy(image, "=1+1,é.png")
    header, row = csv.reader(io.StringIO(run_predict("=1+1,é.png", "--csv").out))
    assert header == ["path", "label", *(f"'@{name}" for name in CIFAR10)]
    assert row[:2] == ["'=1+1,é.png", header[2 + np.argmax([float(cell) for cell in row[2:]])]]


@posix_only
def test_control_characters_are_escaped(image):
    shutil.copy(image, "a\x1b[2J\n.png")
    result = run_predict("a\x1b[2J\n.png", "b\x1b[2J.png", status=1)
    assert "\x1b" not in result.out + result.err
    assert r"a\x1b[2J\n.png" in result.out


@posix_only
def test_narrow_encoding_and_closed_pipe_print_no_error(image):
    shutil.copy(image, "猫.png")
    command = [sys.executable, ROOT / "predict.py", *["猫.png"] * 2000]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, **pipes) as process:
        assert process.stdout.readline().startswith(rb"\u732b.png: ")
        process.stdout.close()
        assert b"rror" not in process.stderr.read()


def test_missing_weights_are_an_error(image):
    os.remove("Lenet.pth")
    result = run_predict(image, status=1)
    assert result.out == ("")
    assert "train.py" in result.err
    assert "--pretrained" in result.err


def test_empty_directory_is_an_error():
    os.mkdir("d")
    result = run_predict("d", status=1)
    assert "no images in d" in result.err


@pytest.mark.parametrize(
    "arguments",
    [[], ["p", "--top", 0], ["p", "--json", "--csv"], ["p", "--plot", "p.jpg"], ["--export", "Lenet.pth"]],
)
def test_invalid_arguments_exit_with_status_2(arguments):
    run_predict(*arguments, status=2)


@pytest.mark.parametrize("model", [[], ["--model", "deep"]])
def test_bundled_weights_classify_cat(model):
    assert (
        parse_rows(run_predict(ROOT / "data/cat.jpg", "--pretrained", "--json", *model))[0]["label"] == "cat"
    )


def test_csv_headings_are_unique(image):
    names = ["label", "path", "label (class)", *"abcdefg"]
    header, _ = csv.reader(io.StringIO(run_predict(image, "--csv", "--classes", ",".join(names)).out))
    assert header[:2] == ["path", "label"]
    assert len(set(header)) == 12


def test_wildcards_are_expanded(image):
    for name in ("a[1].png", "b.png", "b.jpg"):
        shutil.copy(image, name)
    assert [
        row["path"] for row in parse_rows(run_predict("[ab]*.png", "a[1]*", "?.png", "--json", status=1))
    ] == [
        "a[1].png",
        "b.png",
    ]


def test_excessive_nesting_is_refused():
    os.makedirs("d/" * 60)
    result = run_predict("d", status=1)
    assert "more than 50 deep" in result.err


def test_windows_closed_pipe_is_detected(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert console.is_closed_pipe(OSError(errno.EINVAL, "Invalid argument"))
    assert not console.is_closed_pipe(OSError(errno.EINVAL, "Invalid argument", "a?.png"))


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_out_of_memory_is_reported(image, error, monkeypatch):
    monkeypatch.setattr("lenet.evaluation.classifier.Classifier.predict_pixels", Mock(side_effect=error))
    result = run_predict(image, status=1)
    assert "out of memory" in result.err

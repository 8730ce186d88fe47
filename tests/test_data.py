import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import make_directory, make_npz, make_stripes, posix_only, read_report, run_train
from PIL import Image

from lenet import UserError, load_data
from lenet.data import directories
from lenet.data.classes import CIFAR10

NAMES = ("ant", "bee", "cow")


def test_directory_is_split_by_class_without_system_files(capsys):
    make_directory("d", NAMES, images_per_class=10)
    make_directory("d", (".ipynb_checkpoints", "__MACOSX"))
    for name in (
        "ant/.DS_Store",
        "ant/._0.png",
        "bee/Thumbs.db",
        "bee/notes.txt",
        "README.md",
        "cow/bad.jpg",
    ):
        Path("d", name).write_text("not pixels")
    data = load_data(Path("d"))
    assert data.classes == NAMES
    assert np.bincount(data.train.labels).tolist() == [8] * 3
    assert np.bincount(data.test.labels).tolist() == [2] * 3
    assert not {p.tobytes() for p in data.train.pixels} & {p.tobytes() for p in data.test.pixels}
    assert load_data(Path("d")).test.fingerprint == data.test.fingerprint
    err = "".join(capsys.readouterr())
    assert "bad.jpg" in err
    assert "1 excluded (unreadable)" in err


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "VAL"), ("TRAIN", "valid")])
def test_labels_are_matched_by_name(train, test):
    make_directory(f"d/{train}", ("ant", "bee", "caf\u00e9"))
    make_directory(f"d/{test}", ("ant", "Bee", "cafe\u0301"), images_per_class=1, only=("Bee", "cafe\u0301"))
    assert load_data(Path("d")).test.labels.tolist() == [1, 2]


def test_train_can_be_class_name():
    assert load_data(Path(make_directory("d", ("bus", "train")))).classes == ("bus", "train")


def test_unlabelled_test_directory_falls_back_to_val():
    make_directory("d/train", NAMES)
    make_directory("d/val", NAMES, images_per_class=2)
    make_directory("d", ("test",))
    assert len(load_data(Path("d")).test) == 6


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: (make_directory("d", NAMES), os.mkdir("d/void")), "void has no readable images"),
        (lambda: (make_directory("d/train", NAMES), make_directory("d/test", ("ant", "yak"))), "lacks: yak"),
        (
            lambda: (make_directory("d/train", NAMES), make_directory("d/check", NAMES)),
            "no test, val or valid",
        ),
        (lambda: make_directory("d", ("ant",)), "two or more"),
        (lambda: make_directory("d", NAMES, images_per_class=1), "none to test on"),
        (lambda: make_directory(".", ("d",)), "no labels were found"),
        (lambda: (os.mkdir("d"), Path("d/all.zip").touch()), "an archive. Unpack it"),
        (lambda: None, "no such directory"),
        (lambda: Path("d").write_text("a,b"), "not an .npz"),
    ],
)
def test_invalid_directories_are_refused(build, cause):
    build()
    result = run_train("--data", "d", status=1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_train": np.zeros((64, 32, 32, 3))}, "float64, not uint8"),
        ({"x_train": np.zeros((64, 3, 32, 32), np.uint8)}, "channels last"),
        ({"x_train": np.zeros((64, 784), np.uint8)}, "(64, 784)"),
        ({"x_test": np.zeros((0, 32, 32), np.uint8)}, "N above 0"),
        ({"y_train": np.zeros(63)}, "each of 64"),
        ({"y_train": np.zeros((64, 3))}, "(64, 3)"),
        ({"y_train": np.full(64, 0.5)}, "integers"),
        ({"y_train": np.full(64, "cat")}, "integers"),
        ({"y_train": np.full(64, -1)}, "from -1"),
        ({"y_train": np.full(64, 10**12)}, "outside"),
        ({"y_test": np.full(9, 7)}, "no training images of the class(es) 7"),
        ({"classes": np.array(["a", "b"])}, "only names 0 to 1"),
        ({"classes": np.array(["a", "b", "a"])}, "twice"),
        ({"classes": np.array(NAMES, object)}, "Python objects"),
    ],
)
def test_invalid_arrays_are_refused(changes, cause):
    result = run_train("--data", make_npz(**changes), status=1)
    assert "data.npz" in result.err
    assert cause in result.err


def test_keras_arrays_with_offset_labels_load():
    pixels, labels = make_stripes(6, 3, size=28)
    x, y = pixels[..., 0], labels[:, None].astype(np.uint8) + 1
    data = load_data(Path(make_npz(x_train=x, y_train=y, x_test=x[..., None], y_test=y.astype(float))))
    assert data.classes == ("1", "2", "3")
    assert data.train.labels.tolist() == data.test.labels.tolist() == labels.tolist()
    assert data.train.pixels.shape == (6, 32, 32, 3)
    assert data.train.is_grayscale()


@pytest.mark.parametrize(
    ("classes", "options", "flips"),
    [(None, [], False), (None, ["--flip"], True), (CIFAR10, [], True), (CIFAR10, ["--no-flip"], False)],
)
def test_flip_defaults_to_known_datasets(classes, options, flips):
    run_train("--data", make_npz(class_count=10, classes=classes), "--epochs", 1, *options)
    assert read_report()["settings"]["flip"] is flips


def write_images(pattern, images_per_class=5, seed=0, names=("cat", "dog")):
    """Write images to the paths that `pattern` gives. Returns (number, label) pairs."""
    pixels, labels = make_stripes(images_per_class * len(names), len(names), seed)
    for number, label in enumerate(labels):
        path = Path(pattern.format(label=names[label], number=number))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(path, format="PNG")
    return [(number, names[label]) for number, label in enumerate(labels)]


def assert_cats_and_dogs(data, sizes):
    assert (data.classes, len(data.train), len(data.test)) == (("cat", "dog"), *sizes)
    for split in (data.train, data.test):  # a dog's bright band is the lower one
        assert np.array_equal(split.labels, split.pixels[:, 16:].mean(axis=(1, 2, 3)) > 125)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{label}/{number}", "test_set/{label}/{number}"),
        ("seg_train/seg_train/{label}/{number}", "seg_test/seg_test/{label}/{number}"),
        ("archive/pets/TrainData/{label}/{number}", "archive/pets/Validation Images/{label}/{number}"),
        ("train/{label}.{number}", "val/{label}.{number}"),
        ("PetImages/{label}/{number}", None),
        ("{label}.{number}", None),
        ("images/{number}_{label}", None),
        ("train/{label}_{number}", "test1/{number}"),
    ],
)
def test_downloaded_layouts_load(train, test, capsys):
    write_images(f"d/{train}.jpg")
    if test:
        write_images(f"d/{test}.jpg", images_per_class=2, seed=1)
    own_test = test and "label" in test
    assert_cats_and_dogs(load_data("d"), (10, 4) if own_test else (8, 2))
    output = "".join(capsys.readouterr())
    assert ("cat 5, dog 5" if own_test else "cat 4, dog 4") in output
    assert ("marked by" if own_test else "held out") in output


@pytest.mark.parametrize(
    "patterns", [["IMG_{number:04}", "DSC{number:05}"], ["{number}"], ["photo ({number})"]]
)
def test_camera_filenames_are_not_label_source(patterns):
    for pattern in patterns:
        write_images(f"d/{pattern}.jpg")
    with pytest.raises(UserError, match="no labels were found"):
        load_data("d")


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("id,label\n", "{0:03},{1}\n"),
        ("", "{0:03}.jpg,{1}\n"),
        ("\ufefflabel;file\r\n", "{1};{0:03}.jpg\r\n"),
        ("My pets\n\nid\tspecies\n", "{0}\t{1}\n\t\n"),
        ("sep=;\n;weight;class;path\n", "{0};1,{0};{1};images\\{0:03}.jpg\n"),
        ('"id","label"\n', '"{0}.0", "{1} "\n'),
    ],
)
def test_spreadsheet_tables_load(head, row):
    pairs = write_images("d/images/{number:03}.jpg")
    Path("d/labels.csv").write_bytes((head + "".join(row.format(*pair) for pair in pairs[::-1])).encode())
    assert_cats_and_dogs(load_data("d"), (8, 2))


@pytest.mark.parametrize(
    ("head", "row", "encoding", "cause"),
    [
        ("id,label,split\n", "{0},{1},{0}\n", "utf-8", "Use train, val and test"),
        ("id,label\n0,dog\n", "{0},{1}\n", "utf-8", "both dog and cat"),
        ("id,label\n", "x{0},{1}\n", "utf-8", "labels.csv, no column matches"),
        ("id,label\n", "{0},{1}\n", "utf-16", "CSV UTF-8"),
    ],
)
def test_invalid_tables_are_refused(head, row, encoding, cause):
    pairs = write_images("d/{number}.jpg")
    Path("d/labels.csv").write_text(head + "".join(row.format(*pair) for pair in pairs), encoding)
    with pytest.raises(UserError, match=cause):
        load_data("d")


def test_no_break_space_creates_no_class():
    rows = "".join(f"{n},{name}\n" for n, name in write_images("d/{number}.jpg", names=("big cat", "dog")))
    Path("d/labels.csv").write_text("id,label\n" + rows.replace(" ", "\xa0", 2), "utf-8")
    assert [name.split() for name in load_data("d").classes] == [["big", "cat"], ["dog"]]


@posix_only
def test_symlink_to_parent_changes_no_label():
    write_images("d/{label}/{number}.jpg")
    os.symlink("..", "d/cat/up")
    assert_cats_and_dogs(load_data("d"), (8, 2))


@pytest.mark.parametrize(
    ("name", "kind"), [("a.zip", "Unpack"), ("a.csv", "from_arrays"), ("a.parquet", "parquet")]
)
def test_unsupported_file_types_are_named(name, kind):
    Path(name).write_text("label,pixel0")
    assert kind in run_train("--data", name, status=1).err


def test_copies_stay_in_one_split(capsys):
    write_images("d/{label}/{number}.jpg", images_per_class=20)
    write_images("d/{label}/{number} copy.jpg", images_per_class=20)
    data = load_data("d")
    assert not {p.tobytes() for p in data.train.pixels} & {p.tobytes() for p in data.test.pixels}
    assert len(data.test) == 16
    assert "40 images are copies" in "".join(capsys.readouterr())


def test_thumbnail_cache_is_invalidated_by_edit(monkeypatch):
    monkeypatch.setattr(directories, "MIN_CACHED_SECONDS", 0)
    write_images("d/{label}/{number}.jpg")
    first = load_data("d").train.fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(directories, "ImageReader")
        assert load_data("d").train.fingerprint == first
    write_images("d/{label}/{number}.jpg", seed=1)
    edited = load_data("d").train.fingerprint
    shutil.rmtree("data")
    assert first != edited == load_data("d").train.fingerprint

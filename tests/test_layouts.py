"""One labelled set, written in many layouts: each gives the same data, or a refusal with its cause."""

import gzip
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from conftest import make_stripes, posix_only, read_report, run_predict, run_train
from PIL import Image

from lenet import UserError, load_data
from lenet.data import directories

NAMES = ("ant", "bee", "cow")
PIXELS, LABELS = make_stripes(36, 3)
SPLITS = ["train"] * 24 + ["val"] * 6 + ["test"] * 6


def write_layout(image_path, *tables, names=NAMES):
    """`image_path` and each table's row are formats or functions of the number, label and split."""

    def format_pattern(pattern, n):
        values = {"n": n, "label": names[LABELS[n]], "split": SPLITS[n], "index": LABELS[n]}
        return pattern(**values) if callable(pattern) else pattern.format(**values)

    for n, pixels in enumerate(PIXELS):
        (path := Path("d", format_pattern(image_path, n))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, format="PNG")
        for name, heading, row in tables:
            (path := Path("d", format_pattern(name, n))).parent.mkdir(parents=True, exist_ok=True)
            earlier = path.read_text("utf-8") if path.exists() else heading and heading + "\n"
            path.write_text(earlier + format_pattern(row, n) + "\n", "utf-8")


def list_examples(data):
    """For each image's number, its label and its split."""
    numbers = {pixels.tobytes(): n for n, pixels in enumerate(PIXELS)}
    parts = {"train": data.train, "val": data.validation, "test": data.test}
    return sorted(
        (numbers[pixels.tobytes()], data.classes[label], name)
        for name, part in parts.items()
        for pixels, label in (zip(part.pixels, part.labels, strict=True) if part else ())
    )


def assert_examples(data, marked=True, names=NAMES):
    actual = list_examples(data)
    assert [row[:2] for row in actual] == [(n, names[label]) for n, label in enumerate(LABELS)]
    assert not marked or [row[2] for row in actual] == SPLITS


@pytest.mark.parametrize("seed", range(150))
def test_random_layout_loads_or_asks(seed):
    generator = random.Random(seed)
    labelled_by = generator.choice(["folders", "names", "column", "one-hot"])
    in_table = labelled_by in ("column", "one-hot")
    split_by = generator.choice(["above", "below", "column", "table's name", None])
    spelling = generator.choice(
        [
            ("train", "val", "test"),
            ("Training", "Validation", "Testing"),
            ("seg_train", "seg_dev", "seg_test"),
        ]
    )
    spelled = dict(zip(("train", "val", "test"), spelling, strict=True))
    wrapper, holder = generator.choice(["", "archive/pets/"]), generator.choice(["", "images/"])
    days = in_table and split_by != "below" and generator.random() < 0.3
    restarts = split_by == "above" and generator.random() < 0.5
    separator, with_extension = generator.choice(",;\t"), generator.choice(["", ".png"])

    def get_stem(n, label, split):
        number = n - SPLITS.index(split) if restarts else n
        return f"{label}_{number}" if labelled_by == "names" else f"{number:03}"

    def get_path(n, label, split, **_):
        middle = f"{label}/" if labelled_by == "folders" else f"{('mon', 'tue')[n % 2]}/" if days else ""
        above, below = (f"{spelled[split]}/" * (split_by == where) for where in ("above", "below"))
        return f"{wrapper}{above}{holder}{middle}{below}{get_stem(n, label, split)}.png"

    columns = {"id": lambda n, label, split: get_stem(n, label, split) + with_extension}
    if labelled_by == "column":
        columns[generator.choice(["label", "Class", "animal"])] = lambda n, label, split: label
    if labelled_by == "one-hot":
        columns |= {name: lambda n, label, split, name=name: str(int(label == name)) for name in NAMES}
    if split_by == "column":
        columns[generator.choice(["split", "Usage"])] = lambda n, label, split: spelled[split]
    if generator.random() < 0.5:
        columns |= {"": lambda n, *_: str(n + 1), "width": lambda n, *_: str(30 + n)}
    order = generator.sample([*columns], len(columns))
    separate = split_by == "table's name" or restarts
    table = (
        lambda split, **_: wrapper + (f"{spelled[split]}.csv" if separate else "about.csv"),
        separator.join(order),
        lambda n, label, split, **_: separator.join(columns[key](n, label, split) for key in order),
    )
    write_layout(get_path, *[table] * (in_table or split_by in ("column", "table's name")))
    if generator.random() < 0.3:
        for image in [*Path("d").rglob("*.png")]:
            image.with_suffix(".txt").write_text("a caption")
    try:
        data = load_data("d")
    except UserError as error:
        assert days, error
        data = load_data("d", labels=error.__notes__[1].split()[1].strip("'"))
    else:
        assert not days
    assert_examples(data, marked=split_by is not None)


@pytest.mark.parametrize(
    "layout",
    [
        ["{split}/{n}.png", ("{split}/_classes.csv", "filename, label", "{n}.png, {label}")],
        [
            "images/{n}.png",
            (
                "labels.csv",
                "id,filename,label,split",
                lambda n, label, split, **_: f"{n + 1},{n}.png,{label},{split}",
            ),
        ],
        ["images/{label}/{n}.png", ("meta/{split}.txt", "", "{label}/{n}")],
        [  # as Tiny-ImageNet
            lambda n, label, split, **_: (
                f"train/{label}/images/{n}.png" if split == "train" else f"{split}/images/{n}.png"
            ),
            (
                lambda label, split, **_: (
                    f"train/{label}/{label}_boxes.txt"
                    if split == "train"
                    else f"{split}/{split}_annotations.txt"
                ),
                "",
                lambda n, label, split, **_: (
                    f"{n}.png\t" + f"{label}\t" * (split != "train") + f"{n % 2}\t{n % 4}\t30\t31"
                ),
            ),
        ],
        [  # the folders name what the tables number
            lambda n, label, split, **_: f"Train/{label}/{n}.png" if split == "train" else f"{split}/{n}.png",
            ("{split}.csv", "Width,ClassId,Path", "{n},{index},{n}.png"),
        ],
    ],
)
def test_well_known_layouts_load(layout):
    write_layout(*layout)
    assert_examples(load_data("d"))
    run_train("--data", "d", "--epochs", 1)
    run_train("--data", "d", "--test-only")
    assert read_report("Lenet.test.json")["confusion_matrix"] == read_report()["confusion_matrix"]


@pytest.mark.parametrize(
    ("image_path", "names"),
    [
        ("{label}/{split}-{n}.png", ("part_1", "part_2", "part_3")),
        (lambda n, label, **_: f"{label}/{label}{n % 2}/{n}.png", ("boots", "sandals", "training shoes")),
        ("{label}/{n}.png", ("bus", "freight train", "test tube")),
        ("{label}/{n}.png", ("forged", "invalid", "valid")),
        ("{label}_{n:03}.png", ("0", "1", "2")),
        ("{label}_{n}.png", ("G", "P", "p")),
    ],
)
def test_marker_like_names_are_classes(image_path, names):
    write_layout(image_path, names=names)
    assert_examples(load_data("d"), False, names)


@pytest.mark.parametrize("extra", ["mini_test/ant", "annotations/trimaps", "copy/train/ant copy/test/ant"])
def test_directories_beside_splits_are_excluded(extra, capsys):
    write_layout("{split}/{label}/{n}.png")
    for directory in extra.split():
        Path("d", directory).mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(Path("d", directory, "ant_0.png"))
    assert_examples(load_data("d"))
    assert str(Path("d", extra.split("/")[0])) in "".join(capsys.readouterr()).partition(" excluded (")[2]


@pytest.mark.parametrize(
    ("layout", "choice"),
    [
        (
            [
                "{label}.{n}.png",
                ("credits.csv", "file,licence", lambda n, label, **_: f"{label}.{n}.png,CC{n % 2}"),
            ],
            "names",
        ),
        ([lambda n, label, **_: f"day{n % 2}/{label}/{n}.png"], "folders:2"),
        (
            ["{n}.png", ("t.csv", "id,kind,sex", lambda n, label, **_: f"{n},{label},{'FM'[n % 2]}")],
            f"{Path('d/t.csv')}:kind",
        ),
        (
            ["{label}/{n}.png", ("t.csv", "id,label", lambda n, index, **_: f"{n},{NAMES[index - 1]}")],
            "folders",
        ),
    ],
)
def test_conflicting_sources_require_labels_option(layout, choice):
    write_layout(*layout)
    result = run_train("--data", "d", status=1)
    assert "3 classes: ant 12, bee 12, cow 12" in result.err.split(f"--labels {choice} ")[1].splitlines()[0]
    assert_examples(load_data("d", labels=choice), marked=False)


def test_reserved_class_name_requires_labels_option():
    write_layout("{label}/{n}.png", names=(names := ("ant", "bee", "examples")))
    with pytest.raises(UserError, match="examples is not a usual class name"):
        load_data("d")
    assert_examples(load_data("d", labels="folders"), False, names)


@pytest.mark.parametrize("name", ["labels.csv", "labels.xlsx", "labels.json"])
def test_unreadable_table_stops_run(name):
    write_layout("{label}_{n}.png")
    Path("d", name).write_bytes("id;label\n0;é".encode("cp1252"))
    with pytest.raises(UserError, match=f"{name} may hold"):
        load_data("d")
    assert_examples(load_data("d", labels="names"), marked=False)


def test_spellings_merge_and_missing_labels_are_counted(capsys):
    cells = ["1", "1.0", "A", "a", "Cat", "cat", "NA", "", "1,0"]
    write_layout("{n}.png", ("t.csv", "id,label", lambda n, **_: f"{n}.png,{cells[n % 9]}"))
    data = load_data("d")
    assert data.classes == ("1", "A", "Cat", "a")
    output = "".join(capsys.readouterr())
    assert "Cat and cat count as one class" in output
    assert "8 unlabelled" in output


def test_table_beside_image_directory_is_read():
    write_layout("images/{n}.png", ("labels.csv", "id,label", "{n},{label}"))
    assert_examples(load_data("d/images"), marked=False)


def test_prediction_csv_is_not_label_source():
    write_layout(
        "{split}/{n}.png", ("train.csv", "id,label", lambda n, label, **_: f"{n},{label}" * (n < 24))
    )
    run_train("--data", "d", "--epochs", 1)
    before = read_report()["settings"]["test data"]
    Path("d/answers.csv").write_text(run_predict("d/test", "--csv").out)
    assert load_data("d").test.fingerprint == before
    run_train("--data", "d", "--test-only")
    assert read_report("Lenet.test.json")["confusion_matrix"] == read_report()["confusion_matrix"]


def test_idx_files_load():
    os.mkdir("d")
    for part, rows in (("train", slice(30)), ("t10k", slice(30, 36))):
        images, labels = PIXELS[rows, ..., 0], LABELS[rows].astype(np.uint8)
        content = struct.pack(">4I", 0x803, *images.shape) + images.tobytes()
        Path(f"d/{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        Path(f"d/{part}-labels.idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, len(labels)) + labels.tobytes()
        )
    data = load_data("d")
    assert np.array_equal(data.test.pixels[..., 0], PIXELS[30:, ..., 0])
    assert np.array_equal(data.train.labels, LABELS[:30])


@posix_only
def test_broken_link_in_cached_directory_changes_no_label(monkeypatch):
    monkeypatch.setattr(directories, "MIN_CACHED_SECONDS", 0)
    write_layout("{label}/{n}.png")
    load_data("d")
    os.symlink("nowhere", "d/ant/0-broken.png")
    for _ in range(2):
        assert_examples(load_data("d"), marked=False)

"""The rules of docs/your-data.md: what is written is what is read, and every file is accounted for."""

import csv
import gzip
import os
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from conftest import make_directory, make_npz, make_stripes, read_report, run_train
from PIL import Image

import lenet
from lenet import UserError, load_data
from lenet.data import cache, directories, tables, training_hashes

ALPHABETS = ["abcdefgh", "XYZ", "0123456789", "+-&#!@,;'()", "лунадом", "猫犬鳥", "लड़कीा", "éüñ", "سلام"]
LAYOUTS = ["directories", "names", "table", "one-hot"]


def write_image(path, seed):
    path = Path("d", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path, "PNG")
    return str(path)


def write_table(name, rows, encoding="utf-8", **dialect):
    with Path("d", name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


def draw_class_names(generator):
    """Return names that share a prefix, and so differ only in digits, punctuation or marks."""
    prefix = generator.choice(["k", "grade", "Я", "鳥"])
    suffixes = (
        "".join(generator.choices(generator.choice(ALPHABETS), k=generator.randint(1, 3))) for _ in range(5)
    )
    return sorted({prefix + suffix for suffix in suffixes} | {f"{prefix}1", f"{prefix}2"})


def write_examples(layout, labels, seed):
    """Return the label of each path. Tables are written as spreadsheets on several systems save them."""
    generator = random.Random(seed)
    patterns = {"directories": "{label}/{index}.png", "names": "{label}_{index:03}.png"}
    pattern = patterns.get(layout, "images/IMG_{index:04}.png")
    paths = [
        write_image(pattern.format(label=label, index=index), index) for index, label in enumerate(labels)
    ]
    classes = sorted(set(labels))
    names = [Path(path).name for path in paths]
    dialect = {
        "encoding": generator.choice(["utf-8", "utf-8-sig"]),
        "delimiter": generator.choice(",;\t"),
        "lineterminator": generator.choice(["\n", "\r\n"]),
        "quoting": generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
    if layout == "table":
        write_table("notes.csv", [("file", "label"), *zip(names, labels, strict=True)], **dialect)
    if layout == "one-hot":
        rows = [
            [name, *(int(label == other) for other in classes)]
            for name, label in zip(names, labels, strict=True)
        ]
        write_table("classes.csv", [["file", *classes], *rows], **dialect)
    return dict(zip(paths, labels, strict=True))


def read_labels(data):
    splits = [split for split in (data.train, data.validation, data.test) if split]
    return {
        path: data.classes[label]
        for split in splits
        for path, label in zip(split.paths, split.labels, strict=True)
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(15))
def test_written_labels_are_read_verbatim(layout, seed):
    labels = draw_class_names(random.Random(seed)) * 6
    expected = write_examples(layout, labels, seed)
    assert read_labels(load_data("d")) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(8))
def test_added_files_change_no_label_and_move_few_images(layout, seed, capsys):
    generator = random.Random(seed)
    classes = draw_class_names(generator)
    write_examples(layout, classes * 12, seed)
    before = load_data("d")
    added_count = generator.randint(1, 6)
    expected = write_examples(layout, classes * 12 + generator.choices(classes, k=added_count), seed)
    write_table("test.csv", [("PassengerId", "Name"), *((i, f"Mr {i}") for i in range(30, 300))])
    Path("d/README.txt").write_text("My photos")
    write_image("logo.png", 999)
    first_path = Path(next(iter(expected)))
    write_image(first_path.relative_to("d").with_stem(f"{first_path.stem}_mask"), 998)
    capsys.readouterr()
    after = load_data("d")
    assert read_labels(after) == expected
    assert len((set(before.test.paths) ^ set(after.test.paths)) & set(read_labels(before))) <= added_count
    output = "".join(capsys.readouterr())
    total, used = map(int, re.search(r"has (\d+) image files: (\d+) used", output).groups())
    skipped = sum(map(int, re.findall(r"^  (\d+) ", output, re.MULTILINE)))
    assert (total, used, skipped) == (len(expected) + 2, len(expected), 2)
    assert "test.csv" in output.partition("Unused tables")[2]


@pytest.mark.parametrize(
    "labels", [["1", "1,000", "10,000", "1.000"], ["plane", "airplane", "01", "1"], ["A+", "A-", "NB"]]
)
def test_similar_names_stay_distinct(labels):
    write_examples("table", labels * 4, 0)
    assert load_data("d").classes == tuple(sorted(labels))


def test_names_regex_selects_a_group():
    for index in range(12):
        write_image(f"site{index}-{'ab'[index % 2]}-final.png", index)
    with pytest.raises(UserError, match="no labels were found"):
        load_data("d")
    assert load_data("d", labels=r"names:-(\w)-").classes == ("a", "b")
    with pytest.raises(UserError, match="one group"):
        load_data("d", labels="names:a")


@pytest.mark.parametrize(("heading", "test_count"), [("pcr_test", 4), ("is_test", 14), ("test", 14)])
def test_only_exact_heading_marks_a_split(heading, test_count):
    rows = [(Path(write_image(f"{i}.png", i)).name, "ab"[i % 2], int(i < 14)) for i in range(20)]
    write_table("labels.csv", [("file", "label", heading), *rows])
    assert len(load_data("d").test) == test_count


def test_row_of_deleted_image_matches_no_other_directory():
    expected = {write_image(f"tuesday/{i}.png", i): "ab"[i % 2] for i in range(10)}
    rows = [(f"monday/{i}.png", "c") for i in range(12)] + [
        (f"tuesday/{i}.png", "ab"[i % 2]) for i in range(10)
    ]
    write_image("tuesday/11.png", 11)
    write_table("labels.csv", [("file", "label"), *rows])
    assert read_labels(load_data("d")) == expected


def test_file_names_beat_task_numbers():
    expected = {write_image(f"{i}.png", i): "ab"[i < 6] for i in range(12)}
    rows = [(11 - i, f"/data/upload/1/0123abc{i % 10}-{i}.png", "ab"[i < 6]) for i in range(12)]
    write_table("export.csv", [("id", "image", "choice"), *rows])
    assert read_labels(load_data("d")) == expected


def test_sample_submission_labels_nothing():
    expected = {write_image(f"train/t{i}.png", i): "01"[i % 2] for i in range(12)}
    write_table("train.csv", [("id", "label"), *((f"t{i}", i % 2) for i in range(12))])
    write_table(
        "sample_submission.csv",
        [("id", "label"), *((Path(write_image(f"test/u{i}.png", 99 + i)).stem, i % 2) for i in range(6))],
    )
    assert read_labels(load_data("d")) == expected


def test_unpaired_quote_loses_no_row():
    expected = {write_image(f"{i}.png", i): "ab"[i % 2] for i in range(12)}
    Path("d/t.tsv").write_text(
        "file\tlabel\tnote\n" + "".join(f"{i}.png\t{'ab'[i % 2]}\t{chr(34) * (i == 3)}x\n" for i in range(12))
    )
    assert read_labels(load_data("d")) == expected


def test_unrelated_table_is_read_only_in_part(monkeypatch):
    make_directory("d", "ab")
    Path("d/log.csv").write_bytes(b"0.5,0.25\n" * 50_000 + b"\xff")
    assert load_data("d").classes == ("a", "b")
    monkeypatch.setattr(tables, "PREVIEW_CHARACTERS", -1)
    with pytest.raises(UserError, match="not UTF-8"):
        load_data("d")


def test_augmented_variants_stay_in_one_split():
    for index in range(90):
        write_image(f"{'ab'[index % 2]}/p{index % 30}_jpg.rf.{index:032x}.png", index)
    data = load_data("d")
    train_stems, test_stems = (
        {path.partition(".rf.")[0] for path in split.paths} for split in (data.train, data.test)
    )
    assert (len(train_stems), len(test_stems), train_stems & test_stems) == (24, 6, set())


def test_emnist_is_transposed_and_medmnist_keys_load():
    pixels, labels = make_stripes(30, 3)
    os.mkdir("d")
    images = struct.pack(">4I", 0x803, 30, 32, 32) + pixels[..., 0].transpose(0, 2, 1).tobytes()
    Path("d/emnist-digits-train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    Path("d/emnist-digits-train-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I", 0x801, 30) + bytes(labels.tolist())
    )
    assert np.array_equal(load_data("d").merge_splits().pixels[..., 0], pixels[..., 0])

    arrays = {
        f"{split}_{kind}": values
        for split in ("train", "val", "test")
        for kind, values in (("images", pixels), ("labels", labels[:, None]))
    }
    np.savez("medical.npz", **arrays)
    assert np.array_equal(load_data("medical.npz").validation.labels, labels)


def test_missing_record_is_reported_and_gives_null(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("file"))
    assert (
        "Could not write the record" in run_train("--data", make_npz(), "--epochs", 1, "--out", "a.pth").err
    )
    training_hashes.memory_cache.clear()
    run_train("--data", make_npz(x_train=make_stripes(64, 3, seed=7)[0]), "--epochs", 1, "--init", "a.pth")
    assert read_report()["seen_in_training"] is None


@pytest.mark.parametrize(
    ("test_labels", "caveat"), [([0] * 9, "only one class"), ([0] * 8 + [1], "balanced accuracy")]
)
def test_closing_line_qualifies_uneven_test_set(test_labels, caveat):
    assert caveat in run_train("--data", make_npz(y_test=test_labels), "--epochs", 1).out


def test_caches_evict_least_recently_used(monkeypatch):
    monkeypatch.setattr(directories, "MIN_CACHED_SECONDS", 0)
    monkeypatch.setattr(directories, "MAX_CACHE_BYTES", 70_000)
    monkeypatch.setattr(cache, "MAX_FILE_COUNT", 3)
    for index in range(5):
        load_data(make_directory(f"d{index}", "ab"))
        training_hashes.add_record(f"{index}", training_hashes.Record(np.zeros(1, "<u8")))
        training_hashes.save_record(f"{index}")
    assert len(os.listdir("data")) == 2
    assert len(os.listdir(training_hashes.get_record_path("0").parent)) == 3


def test_predict_takes_a_directory():
    data = load_data(make_directory("d", "ab"))
    Path("d/notes.txt").write_text("no image")
    classifier = lenet.load("pretrained")
    by_path = classifier.predict("d")
    assert sorted(by_path) == sorted(data.train.paths + data.test.paths)
    assert by_path[data.test.paths[0]] == pytest.approx(classifier.predict(data.test.paths)[0], abs=1e-5)


def test_row_of_deleted_training_image_labels_no_test_image():
    expected = {write_image(f"train/{i}.png", i): "ab"[i % 2] for i in range(2, 14)}
    for index in range(6):
        write_image(f"test/{index}.png", 99 + index)
    write_table("labels.csv", [("file", "label"), *((f"{i}.png", "ab"[i % 2]) for i in range(14))])
    assert read_labels(load_data("d")) == expected

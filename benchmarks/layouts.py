"""Seconds for lenet.load_data to read a directory for the first time, in each kind of layout."""

import io
import logging
import sys
import tempfile
import time
from pathlib import Path

from measure import BENCHMARK_DIRECTORY, print_header, print_row
from PIL import Image

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))

import lenet

COUNTS = (5000, 50_000)
ONE_HOT = ",".join(f"class{i}" for i in range(10))
LAYOUTS = {  # where an image goes; and a text file, its heading, and its line for that image
    "class directories": ("{split}/{name}/{n}.jpg", "", "", ""),
    "classes, then splits": ("{name}/{split}/{n}.jpg", "", "", ""),
    "file names, with a caption each": ("{name}.{n}.jpg", "{name}.{n}.txt", "", "a photo"),
    "a table with a split column": ("images/{n}.jpg", "all.csv", "id,label,split", "{n},{name},{split}"),
    "one-hot tables": ("{split}/{n}.jpg", "{split}/_classes.csv", f"filename,{ONE_HOT}", "{n}.jpg,{flags}"),
    "a directory for each image": (
        "{split}/{n}/view.jpg",
        "all.csv",
        "path,label",
        "{split}/{n}/view.jpg,{name}",
    ),
    "a table of boxes in each class": ("{name}/{n}.jpg", "{name}/boxes.txt", "", "{n}.jpg 0 1 {n} 9"),
}


def write_layout(directory: Path, count: int, image: str, text: str, heading: str, line: str) -> None:
    texts: dict[str, list[str]] = {}
    for n in range(count):
        flags = ",".join(str(int(i == n % 10)) for i in range(10))
        values = {
            "n": n,
            "name": "abcdefghij"[n % 10] * 3,
            "split": "train" if n % 7 else "test",
            "flags": flags,
        }
        Image.new("RGB", (32, 32), n * 331).save(content := io.BytesIO(), "JPEG")
        (path := directory / image.format(**values)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getvalue())
        if text:
            texts.setdefault(text.format(**values), [heading]).append(line.format(**values))
    for name, lines in texts.items():
        (directory / name).write_text("\n".join(lines))


def main() -> None:
    logging.getLogger("lenet").setLevel(logging.ERROR)
    print_header("Seconds for a first read", *(f"{count:,} images" for count in COUNTS))
    for name, layout in LAYOUTS.items():
        labels = "all.csv" if name == "a directory for each image" else None  # or they could be the classes
        times = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as scratch:
                write_layout(Path(scratch, "set"), count, *layout)
                started = time.perf_counter()
                assert len(lenet.load_data(Path(scratch, "set"), scratch, labels=labels).classes) == 10
                times.append(f"{time.perf_counter() - started:.1f}")
        print_row(name, *times)


if __name__ == "__main__":
    main()

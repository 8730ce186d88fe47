"""Step 1 of reading a directory: list its images, with the split that a parent directory marks."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lenet.data import markers
from lenet.errors import UserError
from lenet.files import has_signature
from lenet.images.decode import has_image_header
from lenet.images.discovery import has_image_extension, walk_directory
from lenet.logs import logger

# There may be one such file for each image, so they are never opened as images.
TEXT_EXTENSIONS = (
    ".txt",
    ".csv",
    ".xml",
    ".json",
    ".md",
)
MASK_STEM = re.compile(r"(.+)[_-](mask|seg|segmentation)(_\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class ImageFile:
    path: str
    stem: str
    split: str | None
    parents: tuple[str, ...]  # the directory names below the root, without the split markers


@dataclass
class DatasetScan:
    root: Path
    images: list[ImageFile] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    empty_directories: list[str] = field(default_factory=list)
    excluded: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # paths, by reason
    split_origins: dict[str, str] = field(default_factory=dict)  # a directory or table that marks each split


def scan_directory(root: Path) -> DatasetScan:
    scan = DatasetScan(root)
    directories = []
    images: dict[str, list[str]] = defaultdict(list)
    for path in walk_directory(str(root), logger.warning):
        directory, name = os.path.split(path)
        if not name:
            directories.append(directory)
        elif has_image_extension(name) or (
            not name.lower().endswith(TEXT_EXTENSIONS) and has_image_header(path)
        ):
            images[directory].append(path)
        else:
            scan.other_files.append(path)
    children: dict[str, dict[str, str]] = defaultdict(dict)  # only those with images at some depth
    for directory in directories[:0:-1]:
        if images[directory] or children[directory]:
            children[os.path.dirname(directory) or directories[0]][os.path.basename(directory)] = directory
        else:
            scan.empty_directories.append(directory)
    other_files = set(scan.other_files)

    def visit_directory(directory: str, split: str | None, parents: tuple[str, ...], reason: str) -> None:
        stems = {path: os.path.splitext(os.path.basename(path))[0] for path in images[directory]}
        known_stems = set(stems.values())
        for path, stem in stems.items():
            if reason:
                scan.excluded[reason].append(path)
            elif (mask := MASK_STEM.fullmatch(stem)) and mask[1] in known_stems:
                scan.excluded["masks of other images"].append(path)
            elif path.removesuffix(".png") + ".json" in other_files and has_signature(path):
                scan.excluded["reports of earlier runs"].append(path)
            else:
                scan.images.append(ImageFile(path, stem, split, parents))
        contents = {name: set(children[child]) for name, child in children[directory].items()}
        splits, reasons = ({}, {}) if reason else classify_siblings(directory, contents, bool(stems))
        for name, child in children[directory].items():
            if name in splits:
                scan.split_origins[splits[name]] = name
                visit_directory(child, split if split == "test" else splits[name], parents, reason)
            else:
                visit_directory(child, split, (*parents, name), reasons.get(name, reason))

    visit_directory(directories[0], None, (), "")
    scan.images.sort(key=lambda image: image.path.split(os.sep))
    return scan


def classify_siblings(
    directory: str, contents: dict[str, set[str]], has_images: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the split of each marker in `directory`, and the reason for each excluded subdirectory.

    `contents` maps each subdirectory's name to the names of its own subdirectories.
    """
    splits = markers.find_markers(contents)
    auxiliary = set(filter(markers.is_auxiliary, contents))
    ordinary = {name for name in contents.keys() - splits.keys() if not markers.is_reserved(name)}
    if ordinary and len(set(splits.values())) == 1:  # beside `bus`, `train` is a class
        name = min(splits)
        if splits[name] == "train" and len(contents[name]) > 1:
            train_path = os.path.join(directory, name)
            raise UserError(
                f"{min(ordinary)} stands beside {train_path}, but no test, val or valid does. "
                "Rename it after "
                f"its split, or use --data {train_path}. If trains are a class, call that directory `trains`."
            )
        splits = {
            name: split for name, split in splits.items() if contents[name] and contents[name] <= ordinary
        }
    reasons = {}
    for name in contents.keys() - splits.keys():
        is_nested_copy = len(contents[name]) == len(contents) - 1 > 1 and not name.isdecimal()
        if name in auxiliary and not ordinary and (has_images or len(auxiliary) < len(contents)):
            reasons[name] = f"in a directory named {name}"
        elif "train" in splits.values():
            reasons[name] = "outside the train, val and test directories"
        elif is_nested_copy and contents[name] | {name} == contents.keys():
            reasons[name] = "in a nested copy of the data"
    return splits, reasons

"""Data sets from directories: scan, select the labels, decode the images, and account for every file."""

import hashlib
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lenet.data import arrays, cache, markers
from lenet.data.classes import match_classes
from lenet.data.dataset import Dataset
from lenet.data.label_sources import LabelSource
from lenet.data.labels import DirectoryLabels, merge_spellings
from lenet.data.scan import DatasetScan, scan_directory
from lenet.data.split import Split
from lenet.errors import UserError
from lenet.images.decode import read_pixels
from lenet.images.preprocessing import THUMBNAIL
from lenet.images.reader import ImageReader
from lenet.logs import logger
from lenet.text import format_list

MIN_CACHED_SECONDS = 1.5  # a faster read is not cached
MAX_CACHE_BYTES = 2 * 10**9  # of thumbnails, in one --data-dir


def read_directory(root: Path, cache_directory: Path, option: str | None) -> Dataset:
    scan = scan_directory(root)
    if not scan.images:
        return read_idx_directory(scan)
    labels = DirectoryLabels(scan, option)
    if not labels.paths["train"]:  # as when the only table is test.csv
        labels.paths = {"train": [image.path for image in scan.images]}
    source = labels.select_training_source(labels.paths["train"])
    logger.info(f"Labels: from {source.describe_origin()}")
    classes = merge_spellings(list(source.count_labels(labels.paths["train"])))
    if source.option == "folders":
        check_empty_classes(scan, classes)
    sources = {"train": source}
    for split in filter(labels.paths.get, ("val", "test")):
        sources[split] = labels.select_holdout_source(split, classes, source)
        names = list(sources[split].count_labels(labels.paths[split]))
        match_classes(names, classes, str(root))  # an unknown class stops the run before the slow decoding
    splits = read_splits(labels, sources, classes, str(root), cache_directory)
    counts = np.bincount(splits["train"].labels, minlength=len(classes))
    if not counts.all():
        raise UserError(
            f"in {root}, the class {classes[counts.argmin()]} has no readable images. Fill or remove it."
        )
    data = Dataset.from_splits(splits, classes)
    if data.split_indices:
        return data
    return replace(data, test_origin=f"marked by {scan.split_origins[list(splits)[-1]]}")


def read_test_images(
    root: Path, cache_directory: Path, option: str | None, classes: tuple[str, ...], owner: str
) -> tuple[Split, bool]:
    """Return the images to score, with labels that index `classes`, and whether they are held out."""
    scan = scan_directory(root)
    if not scan.images:
        data = read_idx_directory(scan)
        images = data.merge_splits() if data.split_indices else data.test
        return images.remap_labels(data.classes, classes, owner), not data.split_indices
    labels = DirectoryLabels(scan, option)
    for split in ("test", "val", "train"):
        source = labels.select_holdout_source(split, classes, None)
        if source.count_labels(labels.paths[split]):
            break
    else:  # matching these labels to `classes` reports the difference
        source = labels.select_training_source(labels.paths[split])
    return read_splits(labels, {split: source}, classes, owner, cache_directory)[split], split != "train"


def read_idx_directory(scan: DatasetScan) -> Dataset:
    paths = [Path(path) for path in scan.other_files]
    if idx_paths := [path for path in paths if arrays.IDX_NAME.fullmatch(path.name)]:
        return Dataset.from_splits(*arrays.read_idx(idx_paths))
    for path in paths:
        arrays.check_file_type(path)
    raise UserError(f"{scan.root} has no images.")


def check_empty_classes(scan: DatasetScan, classes: tuple[str, ...]) -> None:
    for path in map(Path, scan.empty_directories):
        is_training = markers.get_marker(path.parent.name) in (None, "train")
        is_beside_classes = all((path.parent / name).is_dir() for name in classes)
        is_empty = not any(path.glob("[!.]*"))
        if is_training and is_beside_classes and is_empty and not markers.is_reserved(path.name):
            raise UserError(f"the class {path} has no readable images. Fill or remove it.")


def read_splits(
    labels: DirectoryLabels,
    sources: dict[str, LabelSource],
    classes: tuple[str, ...],
    owner: str,
    cache_directory: Path,
) -> dict[str, Split]:
    """Decode the labelled images of each split in `sources`, and log what became of the other files."""
    scan = labels.scan
    file_count = len(scan.images) + sum(map(len, scan.excluded.values()))
    skipped = {f"excluded ({reason})": paths for reason, paths in scan.excluded.items()}
    splits = {}
    for split, split_paths in labels.paths.items():
        names = sources[split].labels if split in sources else {}
        category = "unlabelled" if split in sources else "in other splits"
        skipped.setdefault(category, []).extend(path for path in split_paths if path not in names)
        if paths := [path for path in split_paths if path in names]:
            targets = np.array(match_classes([names[path] for path in paths], classes, owner), np.int64)
            pixels, indices = read_thumbnails(paths, scan.root, split, cache_directory)
            originals = np.array(paths, object)
            splits[split] = Split(pixels, targets[indices], originals[indices])
            skipped.setdefault("excluded (unreadable)", []).extend(np.delete(originals, indices))
    logger.info(f"{scan.root} has {file_count:,} image files: {sum(map(len, splits.values())):,} used")
    for category, paths in skipped.items():
        if paths:
            logger.warning(f"  {len(paths):,} {category}: {format_list(paths, 3)}")
    unused_tables = {*labels.unused_tables, *(path for source in labels.columns for path in source.tables)}
    unused_tables -= {*labels.marked_tables, *map(Path, scan.split_origins.values())}
    unused_tables -= {path for source in sources.values() for path in source.tables}
    if unused_tables:
        logger.info(f"Unused tables: {format_list(sorted(unused_tables), 5)}")
    return splits


def read_thumbnails(
    paths: list[str], root: Path, split: str, cache_directory: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnails of the readable images, and their indices in `paths`."""
    digest = hashlib.sha256(os.fsencode(root.resolve() / split)).hexdigest()[:12]
    cache_path = cache_directory / f"folder-{digest}.cache.npz"
    cache_key = cache.compute_cache_key(paths)
    if cached := cache.read_cache(cache_path, cache_key):
        return cached["pixels"], cached["indices"]
    start_time = time.monotonic()
    path_indices = {path: index for index, path in enumerate(paths)}
    pixels = np.empty((len(paths), THUMBNAIL.size, THUMBNAIL.size, 3), np.uint8)
    indices: list[int] = []
    for path, image in ImageReader(partial(read_pixels, preprocessing=THUMBNAIL)).read_files(paths):
        pixels[len(indices)] = image
        indices.append(path_indices[path])
    if not indices:
        raise UserError(f"{root} has no readable {split} images.")
    pixels = pixels[: len(indices)]
    is_inside_data = root.resolve() in cache_directory.resolve().parents  # it would be taken for a class
    if time.monotonic() - start_time > MIN_CACHED_SECONDS and not is_inside_data:
        cache.write_cache(cache_path, cache_key, "the thumbnail cache", pixels=pixels, indices=indices)
        cache.evict_files(cache_directory, "folder-*.cache.npz", MAX_CACHE_BYTES)
    return pixels, np.array(indices)

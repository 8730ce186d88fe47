"""Step 4 of reading a directory: assign the splits, and select one label source or stop and ask."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from lenet.data import label_sources, markers, tables
from lenet.data.classes import casefold_label, get_matching_key
from lenet.data.label_sources import LabelSource
from lenet.data.scan import DatasetScan, ImageFile
from lenet.errors import UserError
from lenet.logs import logger
from lenet.text import format_list

NOTES_FILE = re.compile(r"(readme|licen[cs]e|citation|notes)\b.*", re.IGNORECASE)
UNSUPPORTED_LABEL_FILE = re.compile(
    r".*(label|annotation|metadata).*\.(jsonl?|mat|parquet|xml)", re.IGNORECASE
)
LABELS_ADVICE = "--labels folders, names, names:REGEX or FILE[:COLUMN] says where the labels are."


@dataclass(frozen=True)
class LabelSelector:
    """The value of --labels."""

    text: str = ""
    pattern: str | None = None
    table: Path | None = None
    column: str | None = None

    def matches_source(self, source: LabelSource) -> bool:
        if not self.table:
            return source.option == self.text
        headings = {tables.normalize_heading(name) for name in (self.column or source.column, source.column)}
        return self.table in source.tables and len(headings) == 1


def parse_selector(text: str, root: Path) -> LabelSelector:
    if text in ("", "folders", "folders:2", "names"):
        return LabelSelector(text)
    if text.startswith("names:"):
        try:
            if re.compile(pattern := text.removeprefix("names:")).groups == 1:
                return LabelSelector(text, pattern)
        except re.error as error:
            raise UserError(f"--labels {text}: {error}.") from None
        raise UserError(f"--labels {text}: REGEX needs exactly one group, as in 'names:^([a-z]+)_'.")
    if parts := re.fullmatch(r"(.+?\.(?:csv|tsv|txt|xlsx?|ods))(?::(.+))?", text, re.IGNORECASE):
        for path in (root / parts[1], Path(parts[1]).expanduser()):
            if path.is_file():
                return LabelSelector(text, table=path, column=parts[2])
    raise UserError(f"--labels {text}: no such FILE.csv[:COLUMN], and not folders, names or names:REGEX.")


class DirectoryLabels:
    """The images of each split in `paths`, and every source of labels for them."""

    def __init__(self, scan: DatasetScan, option: str | None) -> None:
        self.scan = scan
        self.selector = parse_selector(option or "", scan.root)
        self.unused_tables: list[Path] = []
        self.directory_splits = {image.split for image in scan.images}
        stem_splits = {(image.stem, image.split) for image in scan.images}
        self.names_repeat = len(stem_splits) > len(dict(stem_splits))  # as train/1.jpg and test/1.jpg

        splits = {image.path: image.split or "train" for image in scan.images}
        columns = []
        found_tables = self.read_tables()
        table_splits = markers.find_markers({table.path.stem for table in found_tables}, markers.TABLE_WORDS)
        self.marked_tables = {table.path for table in found_tables if table.path.stem in table_splits}
        for table in found_tables:
            row_splits = label_sources.pop_split_column(table, self.selector.column)
            row_splits = row_splits or [table_splits.get(table.path.stem)] * len(table.matches)
            # If names repeat between splits, a table of bare names is about the training images by default.
            default_split = markers.get_marker(table.path.parent.name)
            if not default_split and any(len(images) > 1 for images in table.matches):
                default_split = "train"
            rows = zip(table.matches, row_splits, strict=True)
            paths = [self.resolve_row(table.path, images, split or default_split) for images, split in rows]
            for path, split in zip(paths, row_splits, strict=True):
                if path and split and markers.SPLITS.index(split) > markers.SPLITS.index(splits[path]):
                    splits[path] = split  # where markers differ, the image is held out
                    scan.split_origins[split] = str(table.path)
            columns += label_sources.read_table_labels(table, paths, self.selector.column)
            if table.path == self.selector.table and not any(map(self.selector.matches_source, columns)):
                raise UserError(
                    f"{table.path} has no column {self.selector.column}. It has {format_list(table.columns)}."
                )
        self.paths = {
            name: [path for path, split in splits.items() if split == name] for name in markers.SPLITS
        }
        self.columns = label_sources.merge_table_sources(columns)
        self.names = label_sources.read_name_labels(scan.images, self.selector.pattern)

    def read_tables(self) -> list[tables.Table]:
        """An unreadable table stops the run, unless the labels are known to be elsewhere."""
        explicit = self.selector.table
        paths = tables.list_table_paths(self.scan)
        if explicit:
            paths = [explicit, *(path for path in paths if not explicit.samefile(path))]
        index = tables.ImageIndex(self.scan if paths else DatasetScan(self.scan.root))
        found_tables = []
        for path in paths:
            try:
                table = tables.read_table(path, index, path == explicit)
            except UserError as error:
                is_outside = not path.resolve().is_relative_to(self.scan.root.resolve())
                has_directories = is_outside and len({image.parents[:1] for image in self.scan.images}) > 1
                is_optional = self.selector.text or has_directories or NOTES_FILE.fullmatch(path.name)
                marks_holdout = markers.get_marker(path.stem, markers.TABLE_WORDS) in ("val", "test")
                if path == explicit or marks_holdout or not is_optional:
                    raise UserError(str(error), LABELS_ADVICE) from error
                table = None
            if table:
                found_tables.append(table)
            elif path == explicit:
                raise UserError(f"no column of {path} matches the images' names.")
            else:
                self.unused_tables.append(path)
        return found_tables

    def resolve_row(self, table: Path, images: list[ImageFile], split: str | None) -> str | None:
        """Return the one image of a row. A row of train.csv never names test/1.jpg."""
        if self.names_repeat and split:
            expected_splits = (None, split if split in self.directory_splits else "train")
            images = [image for image in images if image.split in expected_splits]
        if len(images) > 1:
            images = [image for image in images if image.path.startswith(f"{table.parent}{os.sep}")] or images
        if len(images) > 1:
            paths = format_list((image.path for image in images), 3)
            raise UserError(f"{table}: a row could be any of {paths}. Give its directory and extension.")
        return images[0].path if images else None

    def list_sources(self, classes: tuple[str, ...] = ()) -> list[LabelSource]:
        known_keys = set(map(get_matching_key, classes))
        return [*label_sources.read_directory_labels(self.scan.images, known_keys), *self.columns, self.names]

    def select_training_source(self, paths: list[str]) -> LabelSource:
        sources = [source for source in self.list_sources() if len(source.count_labels(paths)) > 1]
        if self.selector.text:
            sources = list(filter(self.selector.matches_source, sources))
        candidates = [source for source in sources if is_candidate(source, paths)]
        candidates = candidates or (sources if self.selector.text else [])
        if not candidates:
            notes = [f"In {path}, no column matches the images' names." for path in self.unused_tables[:1]]
            raise UserError(
                f"no labels were found for the images in {self.scan.root}.",
                *notes,
                "Training needs two or more classes: as subdirectories (cat/1.jpg), "
                "in file names (cat.1.jpg), "
                f"or in a CSV table with the columns file and label. {LABELS_ADVICE}",
            )
        source = self.select_source(candidates, paths)
        if not self.selector.text and not source.tables:
            if reserved := sorted(filter(markers.is_reserved, source.count_labels(paths))):
                raise self.build_question(f"{reserved[0]} is not a usual class name", candidates, paths)
            names = map(os.path.basename, self.scan.other_files if source is self.names else ())
            if name := next(filter(UNSUPPORTED_LABEL_FILE.fullmatch, names), None):
                raise self.build_question(
                    f"{name} may hold labels too, and is not a CSV table", candidates, paths
                )
        return source

    def select_holdout_source(
        self, split: str, classes: tuple[str, ...], training: LabelSource | None
    ) -> LabelSource:
        """Select labels for images whose classes are known. `training` is the training images' source."""
        paths = self.paths[split]
        known_keys = set(map(get_matching_key, classes))
        sources = self.list_sources(classes)
        matching = (source for source in sources if has_known_class(source, self.paths["train"], known_keys))
        reference = training or next(matching, None)
        candidates: list[LabelSource] = []
        preferred = []
        for source in sources:
            names = map_class_names(source, reference, self.paths["train"]) if reference else {}
            if names:  # a table may number the classes that the directories name
                labels = {path: names.get(casefold_label(name), name) for path, name in source.labels.items()}
                source = replace(source, labels=labels)
            if not has_known_class(source, paths, known_keys):
                continue
            # sample_submission.csv has no marker, and shares no image with the training labels.
            is_marked = not source.tables or not self.marked_tables.isdisjoint(source.tables)
            if self.selector.matches_source(source):
                preferred.append(source)
            elif names or (names is not None and (is_marked or split == "train")):
                (preferred if training and source.option == training.option else candidates).append(source)
        if preferred or candidates:
            return self.select_source(preferred or candidates, paths)
        # Directories of other classes are an error for the caller to report, not missing labels.
        has_other_classes = len(sources[0].count_labels(paths)) > 1 and not (training and training.tables)
        return sources[0] if has_other_classes else LabelSource("", {})

    def select_source(self, candidates: list[LabelSource], paths: list[str]) -> LabelSource:
        has_reserved_name = any(map(markers.is_reserved, candidates[0].count_labels(paths)))
        if candidates[0].option == "folders" and not has_reserved_name:  # directories beat file names
            candidates = [source for source in candidates if source.option != "names"]
        best = max(candidates, key=lambda source: source.count_labels(paths).total())
        if not all(map_class_names(source, best, paths) for source in candidates):
            raise self.build_question("these label sources disagree", candidates, paths)
        if best.conflict:
            raise UserError(best.conflict)
        return best

    def build_question(self, cause: str, candidates: list[LabelSource], paths: list[str]) -> UserError:
        notes = []
        for source in candidates:
            counts = [f"{name} {count:,}" for name, count in sorted(source.count_labels(paths).items())]
            option = shlex.quote(source.option.replace("\\", "/"))
            notes.append(f"  --labels {option}  ({len(counts):,} classes: {format_list(counts, 6)})")
        return UserError(
            f"cannot tell how {self.scan.root} is labelled: {cause}. Add the correct option:", *notes
        )


def is_candidate(source: LabelSource, paths: list[str]) -> bool:
    """A source must label most images, with three a class on average. A label heading needs neither."""
    if source.is_declared is not None:
        return source.is_declared
    counts = source.count_labels(paths)
    repeats = source.option == "folders" or counts.total() >= 3 * len(counts)
    return repeats and counts.total() > (0.9 if source.option == "names" else 0.5) * len(paths)


def has_known_class(source: LabelSource, paths: list[str], known_keys: set[str]) -> bool:
    return not known_keys.isdisjoint(map(get_matching_key, source.count_labels(paths)))


def map_class_names(source: LabelSource, target: LabelSource, paths: list[str]) -> dict[str, str] | None:
    """Return `target`'s name for each class of `source`, or None if they disagree on `paths`."""
    shared_paths = (path for path in paths if path in source.labels and path in target.labels)
    pairs = {
        (casefold_label(source.labels[path]), casefold_label(target.labels[path])) for path in shared_paths
    }
    names = dict(pairs)
    target_names = {name for _, name in pairs}
    is_permuted = any(name != other and name in target_names for name, other in pairs)
    return names if len(pairs) == len(names) == len(target_names) and not is_permuted else None


def merge_spellings(labels: list[str]) -> tuple[str, ...]:
    """Return the sorted classes, with the shortest of each one's spellings."""
    spellings: dict[str, list[str]] = {}
    for name in labels:
        spellings.setdefault(casefold_label(name), []).append(name)
    for names in spellings.values():
        if len(names) > 1:
            logger.info(f"{' and '.join(names)} count as one class.")
    return tuple(sorted(min(names, key=len) for names in spellings.values()))

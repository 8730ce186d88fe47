"""Step 3 of reading a directory: list the label sources in directories, file names and table columns."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lenet.data import markers
from lenet.data.classes import casefold_label, get_matching_key
from lenet.data.scan import ImageFile
from lenet.data.tables import LABEL_HEADING, Table, normalize_heading, normalize_name
from lenet.errors import UserError
from lenet.text import format_list

MISSING_CELLS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "?"}
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
INDEXED_STEM = re.compile(r"(.*?)(?: - |[ ._-])?(?:\d+|\(\d+\))|\d+(?: - |[ ._-])(.+)", re.DOTALL)
CAMERA_PREFIX = re.compile(
    r"(?i:_?(img|image|photo|pic|picture|dsc[a-z]?|dji|gopr|pxl|mvimg|cimg|fb_img|mg|untitled|download)s?"
    r"|screen ?shot.*|whatsapp image.*)([\W\d_].*)?|(SAM|WIN|PICT|PANO|VID)([\W\d_].*)?"
)


@dataclass
class LabelSource:
    option: str  # the --labels value that selects it
    labels: dict[str, str]  # by image path
    is_declared: bool | None = None  # whether it is a candidate; None leaves that to its counts
    conflict: str = ""  # why it cannot be used
    tables: list[Path] = field(default_factory=list)
    column: str = ""

    def count_labels(self, paths: list[str]) -> Counter[str]:
        return Counter(self.labels[path] for path in paths if path in self.labels)

    def describe_origin(self) -> str:
        column = f"the column {self.column} of " if self.column else ""
        return column + format_list(self.tables, 3) if self.tables else self.option


def read_directory_labels(images: list[ImageFile], known_keys: set[str]) -> list[LabelSource]:
    """Return the first directory level at which paths differ or a known class occurs, and the level below."""
    first = LabelSource("folders", {})
    second = LabelSource("folders:2", {}, is_declared=False)
    for split in {image.split for image in images}:
        group = [image for image in images if image.split == split]
        depth = 0
        while names := {image.parents[depth] for image in group if len(image.parents) > depth}:
            differs = len(names) > 1 and not all(map(markers.is_container, names))
            if differs or known_keys.intersection(map(get_matching_key, names)):
                break
            depth += 1
        for level, source in enumerate((first, second), depth):
            source.labels |= {
                image.path: image.parents[level] for image in group if len(image.parents) > level
            }
        if split in (None, "train"):
            # In monday/cat and tuesday/cat, either level may be the classes.
            subdirectories: dict[tuple, set[str]] = defaultdict(set)
            for image in group:
                subdirectories[image.parents[depth : depth + 1]].update(image.parents[depth + 1 : depth + 2])
            second.is_declared = len(set(map(frozenset, subdirectories.values()))) == 1
    return [first, second]


def read_name_labels(images: list[ImageFile], pattern: str | None) -> LabelSource:
    """A label is the group of `pattern`, or else the stem without its trailing, or else leading, index."""
    labels = {}
    for image in images:
        if pattern:
            match = re.search(pattern, image.stem)
            labels[image.path] = match[1] if match else ""
        elif not CAMERA_PREFIX.fullmatch(image.stem) and (match := INDEXED_STEM.fullmatch(image.stem)):
            labels[image.path] = match[1] or match[2]
    option = f"names:{pattern}" if pattern else "names"
    return LabelSource(option, {path: label for path, label in labels.items() if label})


def parse_flags(cells: list[str]) -> list[bool] | None:
    """Return None unless every non-empty cell is 1 or 0, yes or no, true or false."""
    flags = {
        cell: FLAGS.get(normalize_name(re.sub(r"\.0+([eE][+-]0+)?$", "", cell))) for cell in set(cells) - {""}
    }
    return None if not flags or None in flags.values() else [bool(flags.get(cell)) for cell in cells]


def find_one_hot_labels(columns: dict[str, list[str]]) -> list[str] | None:
    """Return each row's class, if there are flag columns of which nearly every row sets exactly one."""
    flags = {heading: values for heading, cells in columns.items() if (values := parse_flags(cells))}
    rows = [
        [name for name, flag in zip(flags, row, strict=True) if flag]
        for row in zip(*flags.values(), strict=True)
    ]
    if len(flags) < 2 or sum(len(names) == 1 for names in rows) <= 0.8 * len(rows):
        return None
    return [names[0] if len(names) == 1 and names[0] != "Unlabeled" else "" for names in rows]


def pop_split_column(table: Table, label_column: str | None) -> list[str | None] | None:
    """Remove the column that marks the splits, and return each row's split."""
    one_hot_labels = find_one_hot_labels(table.columns) or []
    has_class_columns = len(set(one_hot_labels) - markers.SPLIT_WORDS.keys() - {""}) > 0
    for heading, cells in table.columns.items():
        if heading == label_column or LABEL_HEADING.fullmatch(normalize_heading(heading)):
            continue
        flag_split = markers.get_marker(heading, markers.TABLE_WORDS)
        flags = parse_flags(cells) if flag_split else None
        values = set(cells) - MISSING_CELLS
        splits = {value: min(words) for value in values if len(words := markers.parse_name(value)[0]) == 1}
        is_class_column = has_class_columns and heading in one_hot_labels  # as `train` is beside `bus`
        if flags and not is_class_column:
            del table.columns[heading]
            return [flag_split if flag else "test" if flag_split == "train" else "train" for flag in flags]
        has_split_values = len(splits) == len(values) and len(set(splits.values())) > 1
        if has_split_values or normalize_heading(heading) in ("split", "subset", "partition"):
            if invalid := sorted(values - splits.keys()):
                raise UserError(
                    f"{table.path}: {heading} holds {format_list(invalid, 4)}. Use train, val and test."
                )
            del table.columns[heading]
            return [splits.get(cell) for cell in cells]
    return None


def read_table_labels(table: Table, paths: list[str | None], column: str | None) -> list[LabelSource]:
    """Return the first of: `column`, columns with a label heading, one-hot columns, and every column."""
    keys = {heading: normalize_heading(heading) for heading in table.columns}
    headings = [heading for heading, key in keys.items() if key == normalize_heading(column or "label")]
    headings = headings or [heading for heading, key in keys.items() if LABEL_HEADING.fullmatch(key)]
    columns = {heading: table.columns[heading] for heading in headings}
    if not columns and (one_hot_labels := find_one_hot_labels(table.columns)):
        columns = {"": one_hot_labels}
    sources = []
    for heading, cells in (columns or table.columns).items():
        option = f"{table.path}:{heading}" if heading else str(table.path)
        source = LabelSource(option, {}, bool(columns) or None, tables=[table.path], column=heading)
        for path, cell in zip(paths, cells, strict=True):
            if path and cell not in MISSING_CELLS:
                first = source.labels.setdefault(path, cell)
                if casefold_label(first) != casefold_label(cell):
                    source.conflict = f"{table.path} labels {path} as both {first} and {cell}. Keep one."
        sources.append(source)
    return sources


def merge_table_sources(sources: list[LabelSource]) -> list[LabelSource]:
    """Merge a column across tables whose names differ only in split words and digits."""
    merged: dict[tuple, LabelSource] = {}
    for source in sources:
        key: tuple = (markers.parse_name(source.tables[0].stem)[1], normalize_heading(source.column))
        earlier = merged[key].labels if key in merged else {}
        if any(earlier.get(path, label) != label for path, label in source.labels.items()):
            key = (*key, source.option)  # a contradicting table stays a separate source
        target = merged.setdefault(key, source)
        if target is not source:
            target.labels |= source.labels
            target.tables += source.tables
            target.conflict = target.conflict or source.conflict
    return list(merged.values())

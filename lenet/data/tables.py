"""Step 2 of reading a directory: find the tables that name its images, and match each row to an image."""

import csv
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from lenet.data import markers
from lenet.data.classes import normalize_label
from lenet.data.scan import DatasetScan, ImageFile
from lenet.errors import UserError
from lenet.images.discovery import has_image_extension
from lenet.text import format_list

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
LABEL_HEADING = re.compile(r"(label|class|category|target|species|breed)(s|es|name|id)?")
FILE_HEADING = re.compile(r"(file|image|img|photo|picture)(s|id|name|path|file)?|path")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to each file name
PREVIEW_CHARACTERS = 50_000
MAX_COLUMNS = 500  # a wider table holds pixels
Rows = list[list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    matches: list[list[ImageFile]]  # for each row, the images that its cell could name
    columns: dict[str, list[str]]  # the other columns, by heading or else by number


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def normalize_name(name: str) -> str:
    name = normalize_label(name).casefold()
    return name.lstrip("0") or "0" if name.isdecimal() else name


def is_number(cell: str) -> bool:
    return normalize_name(cell).isdecimal()


class ImageIndex:
    """Finds images by any suffix of their paths, with or without the extension."""

    def __init__(self, scan: DatasetScan) -> None:
        self.by_suffix: dict[str, list[ImageFile]] = defaultdict(list)
        self.by_relative_path: dict[str, list[ImageFile]] = defaultdict(list)
        root = scan.root.resolve().name

        @cache
        def list_prefixes(directory: str) -> list[str]:
            parts = [
                normalize_name(part) + "/" for part in (root, *Path(directory).relative_to(scan.root).parts)
            ]
            return ["".join(parts[start:]) for start in range(len(parts) + 1)]

        for image in scan.images:
            directory, name = os.path.split(image.path)
            prefixes = list_prefixes(directory)
            for ending in {normalize_name(name), normalize_name(image.stem)}:
                self.by_relative_path[prefixes[1] + ending].append(image)
                for prefix in prefixes:
                    self.by_suffix[prefix + ending].append(image)

    def find_by_path(self, cell: str) -> list[ImageFile]:
        """Match a suffix of an image's path, or a longer path that ends in its relative path."""
        parts = [normalize_name(part) for part in re.split(r"[/\\]", cell) if part not in ("", ".")]
        suffixes = ["/".join(parts[start:]) for start in range(len(parts))] or [""]
        longer_matches = filter(None, map(self.by_relative_path.get, suffixes))
        return self.by_suffix.get(suffixes[0]) or next(longer_matches, [])

    def find_by_name(self, cell: str) -> list[ImageFile]:
        name = re.split(r"[/\\]", cell)[-1]
        return self.find_by_path(name) or self.find_by_path(UPLOAD_PREFIX.sub("", name))

    def match_column(self, cells: list[str]) -> list[list[ImageFile]]:
        """Return each cell's images. Base names are tried only if no path in the column matches."""
        cells = ["" if FILE_HEADING.fullmatch(normalize_heading(cell)) else cell for cell in cells]
        matches = {cell: self.find_by_path(cell) for cell in set(cells)}
        if not any(matches.values()):
            matches = {cell: self.find_by_name(cell) for cell in matches}
        return [matches[cell] for cell in cells]


def read_table(path: Path, index: ImageIndex, is_explicit: bool) -> Table | None:
    """Return None, after reading only the first rows, if no column names the images."""
    preview = read_lines(path, -1 if is_explicit else PREVIEW_CHARACTERS)

    def score_separator(separator: str) -> tuple[int, bool]:
        columns = list(zip(*parse_rows(preview[:200], separator), strict=True))
        counts = [sum(map(bool, index.match_column([*set(cells)]))) for cells in columns]
        name_counts = [
            sum(has_image_extension(cell) and " " not in cell for cell in cells) for cells in columns
        ]
        return max(counts, default=0) or max(name_counts, default=0), len(columns) > 1

    separator = max("\t;|, ", key=score_separator)  # the first wins a tie, so those rarest in a cell lead
    rows = parse_rows(preview, separator)
    if not (
        any(map(has_image_extension, chain(*rows[:20]))) or find_image_column(path, rows, index, is_explicit)
    ):
        return None
    rows = parse_rows(read_lines(path), separator)
    if not (image_column := find_image_column(path, rows, index, is_explicit)):
        return None
    column_index, headings, matches = image_column
    rows = [row for row, images in zip(rows, matches, strict=True) if images]
    columns = {
        heading if heading and headings.count(heading) == 1 else str(i + 1): [row[i] for row in rows]
        for i, heading in enumerate(headings)
        if i != column_index
    }
    if headings[:2] == ["path", "label"] and set(columns.get("label", ())) <= set(headings[2:]):
        return None  # predictions from predict.py --csv
    return Table(path, [images for images in matches if images], columns)


def read_lines(path: Path, character_limit: int = -1) -> list[str]:
    if path.suffix.lower() not in TEXT_SUFFIXES:
        raise UserError(f"{path} may hold the labels, but is not a text table. Save it as CSV UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readlines(character_limit)
    except UnicodeError as error:
        raise UserError(f"{path} may hold the labels, but is not UTF-8. Save it as CSV UTF-8.") from error


def parse_rows(lines: list[str], separator: str) -> Rows:
    previous_limit = csv.field_size_limit(2**31 - 1)  # a cell may hold an encoded mask
    try:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:  # an unpaired quotation mark must not extend past its own line
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    finally:
        csv.field_size_limit(previous_limit)
    width = max(map(len, rows), default=0)
    if width > MAX_COLUMNS:
        return []
    return [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows if any(row)]


def find_image_column(
    path: Path, rows: Rows, index: ImageIndex, is_explicit: bool
) -> tuple[int, list[str], list[list[ImageFile]]] | None:
    """Return the index of the column that names the images, the headings, and each row's matches."""
    columns = [list(cells) for cells in zip(*rows, strict=True)]
    has_file_names = any(2 * sum(map(has_image_extension, cells)) > len(cells) for cells in columns)
    candidates = []
    for i, cells in enumerate(columns):
        matches = index.match_column(cells)
        matched_cells = {cell for cell, images in zip(cells, matches, strict=True) if images}
        if not matched_cells:
            continue
        first_row = next(row for row, images in enumerate(matches) if images)
        headings = find_headings(rows[:first_row], len(columns))
        heading = normalize_heading(headings[i])
        is_file_column = bool(FILE_HEADING.fullmatch(heading))
        is_numeric = all(map(is_number, matched_cells))
        # Any column of numbers matches numbered files, so bare numbers need further evidence.
        is_supported = is_explicit or 2 * len(matched_cells) > len(rows)
        if not is_numeric or is_file_column or (is_supported and not has_file_names):
            rank = (is_numeric, not is_file_column, heading != "id")
            candidates.append((rank, len(matched_cells), (i, headings, matches)))
    largest_count = max((count for _, count, _ in candidates), default=0)
    ranked = [(rank, column) for rank, count, column in candidates if 2 * count > largest_count]
    best = [column for rank, column in ranked if rank == min(rank for rank, _ in ranked)]
    if any(matches != best[0][2] for _, _, matches in best):
        names = format_list(headings[i] or f"column {i + 1}" for i, headings, _ in best)
        raise UserError(f"{path}: cannot tell which of {names} names the images. Head that one `file`.")
    return best[0] if best else None


def find_headings(rows: Rows, width: int) -> list[str]:
    """Of the rows above the first image: the last with a label heading, or else the first of the fullest."""
    rows = [row for row in rows if sum(map(bool, row)) > 1 or width == 1]
    standard = (
        row for row in rows[::-1] if any(LABEL_HEADING.fullmatch(normalize_heading(cell)) for cell in row)
    )
    return next(standard, max(rows, key=lambda row: sum(map(bool, row)), default=[""] * width))


def list_table_paths(scan: DatasetScan) -> list[Path]:
    """Return the text tables and workbooks in the directory, and beside one named `images` or `train`."""
    paths = [Path(path) for path in scan.other_files]
    root = scan.root.resolve()
    root_split = markers.get_marker(root.name)
    if root_split or markers.is_container(root.name):
        for path in sorted(Path(os.path.relpath(root.parent)).glob("[!.]*.*")):
            if not root_split or markers.get_marker(path.stem, markers.TABLE_WORDS) in (None, root_split):
                paths.append(path)
    tables = [path for path in paths if path.suffix.lower() in TEXT_SUFFIXES]
    exported = {path.with_suffix("") for path in tables}
    workbooks = [path for path in paths if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers")]
    tables += [path for path in workbooks if path.with_suffix("") not in exported and path.name[:2] != "~$"]
    stems = {image.stem for image in scan.images} - markers.SPLIT_WORDS.keys()
    captions = {
        path for path in tables if path.suffix == ".txt" and {path.stem, Path(path.stem).stem} & stems
    }
    return [path for path in tables if path not in captions and path.is_file()]

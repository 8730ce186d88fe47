"""Finding the image files in directories."""

import glob
import os
from collections.abc import Callable, Iterator

from lenet.errors import UserError, describe_error

MAX_DEPTH = 50
SYSTEM_FILES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "@eadir", "#recycle", "lost+entries", "__pycache__"),
}
# Content decides what a file is. The extension only tells an unreadable image, which is an
# error, from a notes.txt in the same directory, which is not.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".heic"),
    *(".heif", ".ppm", ".pgm", ".jxl", ".jp2", ".svg", ".eps", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
)


def has_image_extension(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def expand_pattern(pattern: str) -> list[str]:
    """Expand *.jpg and ~, which no Windows shell does. A file that really has that name comes first."""
    if os.path.lexists(pattern):
        return [pattern]
    return sorted(glob.glob(os.path.expanduser(pattern).replace("[", "[[]"))) or [pattern]


def walk_directory(
    directory: str, on_error: Callable[[str], None], ancestors: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield the visible files below `directory`, sorted. A directory's own path ends in a separator."""
    real_path = os.path.join(os.path.realpath(directory), "")
    if any(ancestor.startswith(real_path) for ancestor in ancestors):  # a symbolic link to an ancestor
        return
    if len(ancestors) > MAX_DEPTH:
        raise UserError(
            f"{ancestors[0]} has directories nested more than {MAX_DEPTH} deep. Move the images up."
        )
    yield os.path.join(directory, "")
    try:
        with os.scandir(directory) as entries:
            visible = [
                e for e in entries if not e.name.startswith(".") and e.name.lower() not in SYSTEM_FILES
            ]
    except OSError as error:
        on_error(f"{directory}: {describe_error(error)}")
        return
    for entry in sorted(visible, key=lambda entry: entry.name):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk_directory(entry.path, on_error, (*ancestors, real_path))
        elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry):
            yield entry.path  # a broken link too, to be reported; a pipe or a device would block

"""Class names: which spellings are one class, and matching one list of names to another."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from lenet.errors import UserError
from lenet.text import format_list

CIFAR10 = ("plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
OFFICIAL_NAMES = {"airplane": "plane", "automobile": "car"}  # CIFAR-10's own names for two classes
INTEGER_AS_FLOAT = re.compile(r"(\d+)[.,]00?")  # 7.0 or 7,00, but not 1,000


def normalize_label(text: str) -> str:
    """Normalize whitespace and Unicode composition, and remove an integer's zero fraction."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    number = INTEGER_AS_FLOAT.fullmatch(text)
    return number[1] if number else text


@lru_cache(maxsize=100_000)
def casefold_label(name: str) -> str:
    """Names with one key are one class: Cat and cat, but not the single letters A and a."""
    name = normalize_label(name)
    return name.casefold() if len(name) > 1 else name


def get_matching_key(name: str) -> str:
    """A looser key, for matching test labels to known classes: 007 matches 7, and airplane matches plane."""
    name = casefold_label(name)
    return name.lstrip("0") or "0" if name.isdecimal() else OFFICIAL_NAMES.get(name, name)


def is_cifar10(names: Sequence[str]) -> bool:
    return sorted(map(get_matching_key, names)) == sorted(CIFAR10)


def match_classes(names: Sequence[str], known: Sequence[str], owner: str) -> list[int]:
    """Return the index of each of `names` in `known`, the classes of `owner`. The strictest match wins."""
    indices: dict[str, int] = {}
    for get_key in (get_matching_key, casefold_label, str):
        known_indices = defaultdict(list)
        for index, name in enumerate(known):
            known_indices[get_key(name)].append(index)
        for name in set(names):
            if len(matches := known_indices[get_key(name)]) == 1:
                indices[name] = matches[0]
    if missing := sorted(set(names) - indices.keys()):
        raise UserError(
            f"the test data has classes that {owner} lacks: {format_list(missing)}. Classes are matched by "
            f"name, so rename or remove them; the known ones are {format_list(known)}."
        )
    return [indices[name] for name in names]

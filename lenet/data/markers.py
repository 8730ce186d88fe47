"""The reserved names: split markers, image containers and auxiliary directories."""

import re
from collections.abc import Iterable
from functools import lru_cache

SPLITS = ("train", "val", "test")
SPLIT_WORDS = dict.fromkeys(("train", "training", "trainval"), "train")
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "val")
SPLIT_WORDS |= dict.fromkeys(("test", "testing"), "test")
CONTAINER = re.compile(r"(jpeg|data)?(images?|imgs?|photos?|pic(ture)?s?|sets?)|data|files|jpe?g|png")
AUXILIARY = re.compile(
    r"(mask|annotation|label|trimap|segmentation|example|sample|output|thumbnail|preview)s?"
    r"|pred(ict(ions?)?)?|inference|unlabell?ed"
)
TABLE_WORDS = {"label", "labels", "annotations", "list", "metadata", "split", "is"}


@lru_cache(maxsize=10_000)
def parse_name(name: str) -> tuple[frozenset[str], tuple[str, ...]]:
    """Return the splits that `name` mentions, and its other words. Digits and container words are dropped."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(train|val|test|ing)(set|data|dataset|images|imgs|labels)\b", r"\1 \2", spaced)
    words = [word for word in re.findall(r"[^\W\d_]+", spaced) if not CONTAINER.fullmatch(word)]
    splits = frozenset(SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS)
    return splits, tuple(word for word in words if word not in SPLIT_WORDS)


def find_markers(names: Iterable[str], ignored_words: Iterable[str] = ()) -> dict[str, str]:
    """Return the split of each marker: a split word alone, or a pair such as seg_train and seg_test."""
    groups: dict[frozenset[str], dict[str, str]] = {}
    for name in names:
        splits, words = parse_name(name)
        if len(splits) == 1:
            groups.setdefault(frozenset(words).difference(ignored_words), {})[name] = min(splits)
    markers = groups.pop(frozenset(), {})
    for qualifier in sorted(groups, key=len):
        splits = frozenset(groups[qualifier].values())
        if "train" in splits and len(splits) > 1 and "train" not in markers.values():
            markers |= groups[qualifier]
    return markers


def get_marker(name: str, ignored_words: Iterable[str] = ()) -> str | None:
    return find_markers([name], ignored_words).get(name)


def is_container(name: str) -> bool:
    return parse_name(name) == (frozenset(), ()) and any(map(str.isalpha, name))


def is_auxiliary(name: str) -> bool:
    words = parse_name(name)[1]
    return bool(words) and all(map(AUXILIARY.fullmatch, words))


def is_reserved(name: str) -> bool:
    """`train` and `valid` are not reserved, because they are common class names."""
    return (
        is_container(name) or is_auxiliary(name) or name.lower() in ("test", "testing", "val", "validation")
    )

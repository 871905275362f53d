"""What a file's path says: its split, its eye and its name."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from retlab.data.photographs import SUFFIXES

Spelling = tuple[str, ...]

SPLIT_WORDS = {
    "train": ("train", "training", "trainset"),
    "val": ("val", "valid", "validation", "evaluation", "dev", "valset"),
    "test": ("test", "testing", "testset"),
}
SPLITS = {word: split for split, spellings in SPLIT_WORDS.items() for word in spellings}
NNUNET_FOLDERS = {"imagesTr": "train", "labelsTr": "train", "imagesTs": "test", "labelsTs": "test"}
EYES = dict.fromkeys(("left", "l", "os", "le"), "left") | dict.fromkeys(("right", "r", "od", "re"), "right")
# What may stand beside a split's name in a folder's name. Any other word, as in `stress_test`, makes it no split.
FILLER_WORDS = {"set", "sets", "split", "data", "dataset", "images", "image", "imgs", "photos", "refuge", "resized"}


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def spelling_of(text: str) -> Spelling:
    """The words and numbers of an ID or a name, without case, punctuation or leading zeros."""
    return tuple(re.findall(r"[1-9]\d*|0(?!\d)|[^\W\d_]+", text.casefold()))


def split_in_name(name: str) -> str | None:
    """The split that a table's or a sheet's name mentions."""
    found = {SPLITS[word] for word in words(name) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def split_of_path(path: str) -> str | None:
    """The split that the nearest folder is named for."""
    for folder in reversed(path.split("/")[:-1]):
        if folder in NNUNET_FOLDERS:
            return NNUNET_FOLDERS[folder]
        telling = [word for word in words(folder) if len(word) > 1 and word not in FILLER_WORDS]
        if len(telling) == 1 and telling[0] in SPLITS:
            return SPLITS[telling[0]]
    return None


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and f".{suffix.lower()}" in SUFFIXES else name


def whole_number(text: str) -> str:
    """An ID that a spreadsheet turned into `12.0`, as it was."""
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text)


def without_leading_zeros(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def nearest(candidates: Sequence[str], other: str) -> list[str]:
    """The paths whose folders have most in common with another path."""
    context = set(words(other)) | set(other.casefold().split("/"))

    def shared(path: str) -> int:
        folder = path.rpartition("/")[0]
        return len(context & (set(words(folder)) | set(folder.casefold().split("/"))))

    best = max(map(shared, candidates), default=0)
    return [path for path in candidates if shared(path) == best]


def shared_length(*sequences: Sequence[object]) -> int:
    """For how many items they all begin alike."""
    return len(list(itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))

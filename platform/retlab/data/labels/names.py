"""What a file's path says, and which photograph a table's cell means."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from retlab.data.photographs import SUFFIXES

SPLIT_WORDS = {
    "train": ("train", "training", "trainset"),
    "val": ("val", "valid", "validation", "evaluation", "dev", "valset"),
    "test": ("test", "testing", "testset"),
}
SPLITS = {word: split for split, spellings in SPLIT_WORDS.items() for word in spellings}
EYES = dict.fromkeys(("left", "l", "os", "le"), "left") | dict.fromkeys(("right", "r", "od", "re"), "right")
# What may stand beside a split's name in a folder's name. Any other word, as in `stress_test`, makes it no split.
FILLER_WORDS = {"set", "sets", "split", "data", "dataset", "images", "image", "imgs", "photos", "refuge", "resized"}


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


def split_in_name(name: str) -> str | None:
    """The split that a table's or a sheet's name mentions."""
    found = {SPLITS[word] for word in words(name) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def split_of_path(path: str) -> str | None:
    """The split that the nearest folder is named for."""
    for folder in reversed(path.split("/")[:-1]):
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


class PhotographIndex:
    def __init__(self, paths: Sequence[str]) -> None:
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in paths:
            self._by_key[_key(_parts(path)[-1])].append(path)
            self._by_folder[_folder_and_key(path)].append(path)

    def named(self, cell: str) -> list[str]:
        """Every photograph that a cell could mean, whatever its folders, case, extension and leading zeros."""
        name = _parts(cell)[-1]
        return self._by_key.get(_key(name)) or self._by_key.get(_key(unquote(name))) or []

    def in_its_folder(self, cell: str) -> list[str] | None:
        """Those of `named(cell)` that lie in a folder of the name that the cell gives. None if it gives none."""
        folder, key = _folder_and_key(cell)
        return self._by_folder.get((folder, key), []) if folder else None

    def at_the_top(self, cell: str) -> list[str]:
        return self._by_folder.get(("", _folder_and_key(cell)[1]), [])

    def best(self, cell: str, candidates: Sequence[str]) -> list[str]:
        """Those of `named(cell)` that agree most with the cell: in folders, then in name, then in extension."""
        wanted = _parts(cell)

        def agreement(path: str) -> tuple[int, bool, bool, bool]:
            parts = _parts(path)
            same = [a.casefold() == b.casefold() for a, b in zip(parts[-2::-1], wanted[-2::-1], strict=False)]
            name, asked = parts[-1], wanted[-1]
            stems_agree = without_suffix(name).casefold() == without_suffix(asked).casefold()
            return [*same, False].index(False), stems_agree, name.casefold() == asked.casefold(), name == asked

        top = max(map(agreement, candidates), default=None)
        return [path for path in candidates if agreement(path) == top]


def _parts(path: str) -> list[str]:
    return re.split(r"[\\/]+", " ".join(unicodedata.normalize("NFKC", path).split()))


def _folder_and_key(path: str) -> tuple[str, str]:
    *_, folder, name = "", *_parts(path)
    return folder.strip(".").casefold(), _key(name)


def _key(name: str) -> str:
    return without_leading_zeros(whole_number(without_suffix(without_suffix(name)).strip())).casefold()

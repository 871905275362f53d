"""Which photograph a table's cell means. A cell never means one whose path contradicts it."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from retlab.data.labels.names import whole_number, without_leading_zeros, without_suffix

Folders = tuple[str, ...]
QUOTES = " '\"‘’“”`"  # that a script left around a name
OUTSIDE = re.compile(r"|~|\.\.|\w+:")  # the first folder of a path that starts outside the source


class PhotographIndex:
    """The photographs in the source folder `home`, by their names and folders."""

    def __init__(self, paths: Sequence[str], home: str = "") -> None:
        self.paths, self.home = paths, home
        self._folders = {path: folders_of(f"{home}/{path}") for path in paths}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in paths:
            self._by_name[key := _key(_parts(path)[-1])].append(path)
            for folder in set(self._folders[path]):
                self._by_folder[key, folder].append(path)

    def named(self, cell: str, within: Folders = ()) -> list[str]:
        """The photographs of a cell's name, whatever its case, extension and leading zeros, below these folders."""
        name = _parts(cell)[-1]
        key = _key(name) if _key(name) in self._by_name else _key(unquote(name))
        if not within:
            return self._by_name.get(key, [])
        fewest = min((self._by_folder.get((key, folder), []) for folder in within), key=len)
        return [path for path in fewest if _in_order(within, self._folders[path])]

    def agrees(self, cell: str, path: str) -> bool:
        """One of the two has all the other's folders."""
        said, own = folders_of(cell), self._folders[path]
        return _in_order(said, own) or _in_order(own[1:], said)

    def locate(self, cells: Iterable[str]) -> dict[str, list[str]]:
        """The photographs that each cell could mean.

        A cell's root is the folders that must be dropped from its front before it fits a photograph. Where one cell
        fits without `D:/clinic`, another that fits only without `D:/clinic/ann` has found a namesake of Ann's file.
        """
        cells = {cell for cell in cells if cell and self.named(cell)}
        roots = {cell: self._root(cell) for cell in cells if folders_of(cell)}
        known = set(roots.values())
        here = {folder for folders in self._folders.values() for folder in folders}
        one_to_one = len(set(filter(_is_outside, known))) == 1 or len({f[:2] for f in self._folders.values()}) == 1
        found = {}
        for cell, root in roots.items():
            if not any(root[:length] in known for length in range(_is_outside(root), len(root))):
                was_renamed = _is_outside(root) and one_to_one and root[-1] not in here  # as on another computer
                paths = self.named(cell, folders_of(cell)[len(root) :])
                found[cell] = [path for path in paths if self.agrees(cell, path)] or (paths if was_renamed else [])
        taken = {path for paths in found.values() if len(paths) == 1 for path in paths}
        for cell in cells - roots.keys():  # among whole paths, a bare name is that of a file at the top
            paths = self.named(cell)
            at_the_top = [path for path in paths if "/" not in path] if roots else []
            found[cell] = at_the_top or ([] if taken.issuperset(paths) else paths)
        return found

    def _root(self, cell: str) -> Folders:
        folders = folders_of(cell)
        return next(folders[:length] for length in range(len(folders) + 1) if self.named(cell, folders[length:]))


def closest(cell: str, candidates: Sequence[str]) -> list[str]:
    """The paths that agree most with a cell: in folders, then in name, then in extension."""
    said, asked = folders_of(cell), _parts(cell)[-1]

    def agreement(path: str) -> tuple[int | bool, ...]:
        own, name = folders_of(path), _parts(path)[-1]
        same = [a == b for a, b in zip(own[::-1], said[::-1], strict=False)]
        stems_agree = without_suffix(name).casefold() == without_suffix(asked).casefold()
        is_whole = bool(said) and own == said
        return [*same, False].index(False), is_whole, stems_agree, name.casefold() == asked.casefold(), name == asked

    top = max(map(agreement, candidates), default=None)
    return [path for path in candidates if agreement(path) == top]


def folders_of(path: str) -> Folders:
    return tuple(folder.casefold() for folder in _parts(path)[:-1] if folder != ".")


def _is_outside(folders: Folders) -> bool:
    return bool(folders and OUTSIDE.fullmatch(folders[0]))


def _in_order(some: Folders, among: Folders) -> bool:
    remaining = iter(among)
    return all(folder in remaining for folder in some)


@functools.lru_cache(2**16)
def _parts(path: str) -> list[str]:
    return re.split(r" ?[\\/]+ ?", " ".join(unicodedata.normalize("NFKC", path).split()))


def _key(name: str) -> str:
    stem = without_suffix(without_suffix(name.strip(QUOTES))).strip(QUOTES)
    return without_leading_zeros(whole_number(stem)).casefold()

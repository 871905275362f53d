"""Giving each row of the tables to its photograph, and gathering each photograph's fields."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from retlab.data.labels.matching import PhotographIndex, closest, folders_of
from retlab.data.labels.names import nearest, split_of_path
from retlab.data.labels.sheets import Sheet
from retlab.data.labels.values import Column
from retlab.data.problems import Problem
from retlab.errors import UserError, some_of

LargestCopy = Callable[[Sequence[str]], str | None]  # of files that show one photograph; None if they don't
MAX_COPIES, COPIES_SAMPLED, MIN_SHARE_OF_COPIES = 6, 10, 0.7


@dataclass(frozen=True)
class Entry:
    """One row's claims about one photograph."""

    path: str  # as the row gives it, until it is matched
    place: str
    fields: Mapping[str, str]
    priority: int = 0  # where entries give the same field, only the lowest number counts
    decimal_comma: bool = False


@dataclass(frozen=True)
class Listing:
    """A sheet's rows as entries, before they are matched."""

    sheet: Sheet
    column: int  # that names the photographs
    entries: list[Entry]
    split: str | None  # that the sheet is named for
    published: bool

    @classmethod
    def of(
        cls,
        sheet: Sheet,
        column: int,
        read: Callable[[list[str]], tuple[str, dict[str, str]]],  # a row's photograph and fields
        split: str | None,
        published: bool = False,
        priority: int = 0,
    ) -> Listing:
        rows = ((f"{sheet.name}, row {number}", *read(row)) for number, row in sheet.rows)
        entries = [Entry(cell, place, fields, priority, sheet.grid.separator == ";") for place, cell, fields in rows]
        return cls(sheet, column, entries, split, published)


@dataclass
class Entries:
    """All that the tables and the file names say of the photographs."""

    index: PhotographIndex
    largest_copy: LargestCopy
    missing: Sequence[str] = ()
    found: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.paths = self.index.paths
        self.folder_splits = {path: split_of_path(path) for path in self.paths}
        self._split_folders = set(self.folder_splits.values())

    def add(self, listings: Sequence[Listing]) -> None:
        """The tables are matched together, since one may show that another's photographs are absent."""
        rows = [(listing, entry) for listing in listings for entry in listing.entries]
        located = self.index.locate(entry.path for _, entry in rows)
        candidates = [
            self._narrowed(listing, entry, paths)
            for listing in listings
            for entry, paths in zip(listing.entries, self._beside_the_table(listing, located), strict=True)
        ]
        self._choose_among_copies([entry for _, entry in rows], candidates)
        self._drop_namesakes_in_other_splits(rows, candidates)
        in_turn = iter(candidates)
        for listing in listings:
            self._record(listing, [next(in_turn) for _ in listing.entries])

    def _beside_the_table(self, listing: Listing, located: Mapping[str, list[str]]) -> list[list[str]]:
        """Each row's candidates. Where other folders repeat its names, a table speaks only of its own folder."""
        candidates = [located.get(entry.path, []) for entry in listing.entries]
        folders = listing.sheet.grid.folders
        homes = ("/".join(folders[:depth]) + "/" for depth in range(len(folders), 0, -1))
        home = next((home for home in homes if any(path.startswith(home) for path in self.paths)), "")
        at_home = [[path for path in paths if path.startswith(home)] for paths in candidates]
        names_repeat = any(0 < len(own) < len(paths) for own, paths in zip(at_home, candidates, strict=True))
        splits = {entry.fields.get("split") for entry in listing.entries}
        names_other_folders = any(
            paths and not own and folders_of(entry.path)[:1] == folders_of(paths[0])[:1] != ()
            for entry, own, paths in zip(listing.entries, at_home, candidates, strict=True)
        )
        is_local = names_repeat and len(splits) == 1 and not names_other_folders and not listing.published
        return at_home if is_local else candidates

    def _narrowed(self, listing: Listing, entry: Entry, paths: list[str]) -> list[str]:
        if listing.split and listing.split in self._split_folders:
            paths = [path for path in paths if self.folder_splits[path] == listing.split]
        if len(paths) > 1:
            paths = closest(entry.path, paths)
        if len(paths) > 1 and (split := entry.fields.get("split")):
            paths = [path for path in paths if self.folder_splits[path] == split] or paths
        if len(paths) > 1 and listing.published:
            paths = nearest(paths, listing.sheet.grid.path)
        if len(paths) > MAX_COPIES:
            raise _ambiguous(entry, paths)
        return paths

    def _choose_among_copies(self, entries: list[Entry], candidates: list[list[str]]) -> None:
        """Where a sample shows that folders repeat the same photographs, one of them gets the labels."""
        alike = defaultdict(list)
        for row, paths in enumerate(candidates):
            if len(paths) > 1:
                alike[tuple(map(folders_of, paths))].append(row)
        for rows in alike.values():
            sample = rows[:: -(-len(rows) // COPIES_SAMPLED)]
            largest = {row: self.largest_copy(candidates[row]) for row in sample}
            votes = Counter(candidates[row].index(path) for row, path in largest.items() if path)
            if votes.total() < MIN_SHARE_OF_COPIES * len(sample):
                unlike = next(row for row in sample if not largest[row])
                raise _ambiguous(entries[unlike], candidates[unlike])
            for row in rows:
                candidates[row] = [candidates[row][votes.most_common(1)[0][0]]]
        if alike:
            self.notes.append(
                f"Photographs are repeated under the same name. Only the largest copy, such as {candidates[row][0]}, "
                "has the labels. To choose another, give its folder in the table."
            )

    def _drop_namesakes_in_other_splits(self, rows: list[tuple[Listing, Entry]], candidates: list[list[str]]) -> None:
        """A table may move a photograph to another split, but not where names start again in each split."""
        at_home, astray = set(), []
        for (listing, entry), paths in zip(rows, candidates, strict=True):
            if paths and (split := entry.fields.get("split") or listing.split) and self.folder_splits[paths[0]]:
                if split == self.folder_splits[paths[0]]:
                    at_home.add(paths[0])
                elif not folders_of(entry.path):
                    astray.append((split, paths))
        names_restart = any(
            len({self.folder_splits[p] for p in self.index.named(path)} - {None}) > 1 for path in at_home
        )
        mostly_taken = 2 * sum(paths[0] in at_home for _, paths in astray) >= len(astray)
        for split, paths in astray:
            if mostly_taken or (names_restart and split in self._split_folders):
                paths.clear()

    def _record(self, listing: Listing, candidates: list[list[str]]) -> None:
        sheet, matched, moved = listing.sheet, 0, ""
        for entry, paths in zip(listing.entries, candidates, strict=True):
            if paths:
                self.found.append(replace(entry, path=paths[0]))
                matched += 1
                if not self.index.agrees(entry.path, paths[0]):
                    moved = f" Its folders are taken for another computer's: {entry.path} is {paths[0]}."
            elif entry.path or any(entry.fields.values()):
                others = self.index.named(entry.path)
                namesake = f". {others[0]} has its name, but is in another folder or split" if others else ""
                self.problems.append(Problem(entry.path, "no-image", f"{entry.place} has no photograph{namesake}"))
        override = "" if listing.published else " (--image-column names another)"
        self.notes += [
            f"In {sheet.name}, the column '{sheet.header[listing.column]}'{override} matches {matched} of "
            f"{len(candidates)} rows to photographs.{moved}",
            *sheet.notes,
        ]
        if sheet.grid.guessed_encoding and not listing.published:
            self.notes.append(
                f"{sheet.name} was read as {sheet.grid.guessed_encoding}. If letters look wrong, save it as UTF-8."
            )

    def field_names(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.found for name in entry.fields))

    def values(self, name: str, read: Callable[[Column], Sequence[object]]) -> list:
        """A field's value for each photograph. Where its rows disagree, it has none, and that is a problem."""
        entries = [entry for entry in self.found if entry.fields.get(name)]
        column = Column(
            name.removeprefix("label:"),
            [entry.fields[name] for entry in entries],
            lambda index: entries[index].place,
            any(entry.decimal_comma for entry in entries),
            self.missing,
            self.notes,
        )
        claims = defaultdict(list)
        for entry, value in zip(entries, read(column), strict=True):
            if value is not None:
                claims[entry.path].append((entry, value))
        settled = {}
        for path, claimed in claims.items():
            first = min(entry.priority for entry, _ in claimed)
            values = Counter(value for entry, value in claimed if entry.priority == first)
            if len(values) == 1:
                settled[path] = next(iter(values))
            else:
                said = "; ".join(f"'{entry.fields[name]}' in {entry.place}" for entry, _ in claimed)
                self.problems.append(
                    Problem(path, "conflicting-labels", f"'{column.name}' is left empty: it is {said}")
                )
        return [settled.get(path) for path in self.paths]


def _ambiguous(entry: Entry, paths: Sequence[str]) -> UserError:
    return UserError(
        f"{entry.place}: '{entry.path}' could be any of {some_of(paths)}. "
        "Give the folder and the extension in that cell, or add a column named split, patient or folder."
    )

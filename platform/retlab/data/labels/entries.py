"""Matching a table's rows to photographs, and gathering each photograph's fields."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from retlab.data.labels.names import PhotographIndex, nearest, split_of_path
from retlab.data.labels.sheets import Sheet
from retlab.data.labels.values import Column
from retlab.data.problems import Problem
from retlab.errors import UserError, some_of


@dataclass(frozen=True)
class Entry:
    """One row's claims about one photograph."""

    path: str
    place: str
    fields: Mapping[str, str]
    priority: int = 0  # where entries give the same field, only the lowest number counts
    decimal_comma: bool = False


@dataclass
class Entries:
    paths: Sequence[str]
    found: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.index = PhotographIndex(self.paths)
        self.folder_splits = {path: split_of_path(path) for path in self.paths}
        self._split_folders = set(self.folder_splits.values())

    def add_sheet(
        self,
        sheet: Sheet,
        image_column: int,
        fields_of: Callable[[list[str]], dict[str, str]],
        table_split: str | None = None,
        published: bool = False,
        file_name: Callable[[str], str] = str,
        priority: int = 0,
    ) -> None:
        """A table of one split speaks only of that split's folder, where there is one: names often restart in each."""
        if sheet.grid.guessed_encoding and not published:
            self.notes.append(f"{sheet.name} isn't UTF-8. It was read as {sheet.grid.guessed_encoding}.")
        scoped = table_split is not None and table_split in self._split_folders
        # Folders that match none here are from another computer. Otherwise they count: `ann/left` isn't `bob/left`.
        folders_count = any(map(self.index.in_its_folder, sheet.cells(image_column)))
        for number, row in sheet.rows:
            cell, place, fields = file_name(row[image_column]), f"{sheet.name}, row {number}", fields_of(row)
            named = self.index.named(cell) if cell else []
            if folders_count and (in_folder := self.index.in_its_folder(cell)) is not None:
                named = in_folder or self.index.at_the_top(cell)
            candidates = [path for path in named if self.folder_splits[path] == table_split] if scoped else named
            if len(candidates) > 1:
                candidates = self.index.best(cell, candidates)
            if len(candidates) > 1 and fields.get("split"):
                candidates = [p for p in candidates if self.folder_splits[p] == fields["split"]] or candidates
            if len(candidates) > 1 and published:
                candidates = nearest(candidates, "/".join([*sheet.grid.folders, sheet.grid.file.name]))
            if len(candidates) > 1:
                raise UserError(
                    f"{place}: '{cell}' could be any of {some_of(candidates)}. "
                    "Give the folder and the extension in that cell, or add a split column."
                )
            if candidates:
                self.found.append(Entry(candidates[0], place, fields, priority, sheet.grid.separator == ";"))
            elif cell or any(fields.values()):
                where = f" in the {table_split} split" if scoped else ""
                self.problems.append(Problem(cell, "no-image", f"{place} has no photograph{where}"))

    def field_names(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.found for name in entry.fields))

    def values(self, name: str, read: Callable[[Column], Sequence[object]]) -> list:
        """A field's value for each photograph. Where its rows disagree, it has none, and that is a problem."""
        entries = [entry for entry in self.found if entry.fields.get(name)]
        column = Column(
            name,
            [entry.fields[name] for entry in entries],
            lambda index: entries[index].place,
            any(entry.decimal_comma for entry in entries),
        )
        claims = defaultdict(list)
        for entry, value in zip(entries, read(column), strict=True):
            if value is not None:
                claims[entry.path].append((entry, value))
        self.notes += column.notes
        settled = {}
        for path, claimed in claims.items():
            first = min(entry.priority for entry, _ in claimed)
            values = Counter(value for entry, value in claimed if entry.priority == first)
            if len(values) == 1:
                settled[path] = next(iter(values))
            else:
                said = "; ".join(f"'{entry.fields[name]}' in {entry.place}" for entry, _ in claimed)
                self.problems.append(Problem(path, "conflicting-labels", f"'{name}' is left empty: it is {said}"))
        return [settled.get(path) for path in self.paths]

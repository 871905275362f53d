"""Giving each row of the tables to its photograph, and gathering each photograph's fields."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from retlab.data.labels.matching import PhotographIndex, closest, folders_of
from retlab.data.labels.names import Spelling, nearest, spelling_of, split_of_path, whole_number
from retlab.data.labels.patients import Sitter, find_sitters
from retlab.data.labels.sheets import Sheet
from retlab.data.labels.values import Column, commonest_spellings
from retlab.data.labels.visits import read_visits, visits_in
from retlab.data.problems import Problem
from retlab.errors import UserError, some_of

LargestCopy = Callable[[Sequence[str]], str | None]  # of files that show one photograph; None if they don't
ColumnReader = Callable[[Column], Sequence[Any]]  # gives a value, or None, for each cell
LABEL = "label:"  # before the name of a field that is a label or a kept column
UNNAMED_GRADER = "(unnamed)"
MOST_USUAL_VISITS = 30  # which are recognised in the paths of patients who have no row for them
MAX_COPIES, COPIES_SAMPLED, MIN_SHARE_OF_COPIES = 6, 10, 0.7


@dataclass
class Entry:
    """One row's claims about one photograph."""

    path: str  # as the row gives it, until it is matched
    place: str
    fields: dict[str, str]
    priority: int = 0  # where entries give the same field, only the lowest number counts
    decimal_comma: bool = False

    @classmethod
    def in_row(cls, sheet: Sheet, number: int, path: str, fields: dict[str, str], priority: int = 0) -> Entry:
        return cls(path, f"{sheet.name}, row {number}", fields, priority, sheet.grid.separator == ";")

    @property
    def patient(self) -> Spelling:
        return spelling_of(whole_number(self.fields.get("patient", "")))

    @property
    def has_labels(self) -> bool:
        return any(cell for name, cell in self.fields.items() if name.startswith(LABEL))


@dataclass(frozen=True)
class Listing:
    """A sheet's rows as entries, before they are matched."""

    sheet: Sheet
    column: int | None  # that names the photographs. Without one, they are matched by patient and eye
    entries: list[Entry]
    split: str | None  # that the sheet is named for
    published: bool = False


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

    def add(self, listings: Sequence[Listing], patient_pattern: str | None) -> None:
        """Match the tables' rows to photographs. The tables go together, since one may show what another lacks."""
        rows = [entry for listing in listings for entry in listing.entries]
        self._respell(rows, "visit", lambda column: read_visits(column, self.paths))
        self._respell(rows, "grader", _one_spelling)
        _refuse_blank_repeats(rows)
        self._add_by_file_name([listing for listing in listings if listing.column is not None])
        self._add_by_patient([listing for listing in listings if listing.column is None], patient_pattern)
        for listing in listings:
            sheet = listing.sheet
            self.notes += sheet.notes
            if sheet.grid.guessed_encoding and not listing.published:
                self.notes.append(
                    f"{sheet.name} was read as {sheet.grid.guessed_encoding}. If letters look wrong, save it as UTF-8."
                )

    def field_names(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.found for name in entry.fields))

    def values(self, name: str, read: ColumnReader) -> list[Any]:
        """A field's value for each photograph."""
        return self._agreed(name, self._claims(self.found, name, read))

    def values_by_grader(self, name: str, read: ColumnReader) -> dict[str, list[Any]]:
        """Each grader's own `values`."""
        claims = defaultdict(list)
        for entry, value in self._claims(self.found, name, read):
            claims[entry.fields.get("grader") or UNNAMED_GRADER].append((entry, value))
        return {grader: self._agreed(name, claims[grader]) for grader in sorted(claims)}

    def _claims(self, entries: Iterable[Entry], name: str, read: ColumnReader) -> list[tuple[Entry, Any]]:
        """The entries that give a field a value, with that value. All its cells are read together, as one column."""
        filled = [entry for entry in entries if entry.fields.get(name)]
        column = Column(
            name.removeprefix(LABEL),
            [entry.fields[name] for entry in filled],
            lambda index: filled[index].place,
            any(entry.decimal_comma for entry in filled),
            self.missing,
            self.notes,
        )
        return [(entry, value) for entry, value in zip(filled, read(column), strict=True) if value is not None]

    def _agreed(self, name: str, claims: Iterable[tuple[Entry, Any]]) -> list[Any]:
        """Where the rows for a photograph disagree, it has no value, and that is a problem."""
        by_path = defaultdict(list)
        for entry, value in claims:
            by_path[entry.path].append((entry, value))
        settled = {}
        for path, claimed in by_path.items():
            first = min(entry.priority for entry, _ in claimed)
            values = {value for entry, value in claimed if entry.priority == first}
            if len(values) == 1:
                settled[path] = values.pop()
            else:
                said = "; ".join(f"'{entry.fields[name]}' in {entry.place}" for entry, _ in claimed)
                detail = f"'{name.removeprefix(LABEL)}' is left empty: it is {said}"
                self.problems.append(Problem(path, "conflicting-labels", detail))
        return [settled.get(path) for path in self.paths]

    def _respell(self, entries: Sequence[Entry], name: str, read: ColumnReader) -> None:
        """Write a field as `read` gives it, so that equal values are equal text."""
        claims = self._claims(entries, name, read)
        for entry in entries:
            entry.fields.pop(name, None)
        for entry, value in claims:
            entry.fields[name] = value

    def _add_by_patient(self, listings: Sequence[Listing], pattern: str | None) -> None:
        """A row is for all the photographs whose paths name its patient, its eye and its visit."""
        if not listings:
            return
        by_patient = defaultdict(list)
        for entry in (entry for listing in listings for entry in listing.entries):
            by_patient[entry.patient].append(entry)
        visits = Counter(
            entry.fields["visit"] for rows in by_patient.values() for entry in rows if "visit" in entry.fields
        )
        usual_visits = {visit for visit, _ in visits.most_common(MOST_USUAL_VISITS)}
        matched: set[int] = set()  # the rows, by `id`
        labelled: list[Entry] = []
        for path, sitter in find_sitters(self.paths, by_patient.keys() - {()}, pattern).items():
            own = by_patient[sitter.patient]
            at_visit = _at_visit(path, sitter, own, usual_visits) if visits else own
            rows = [entry for entry in at_visit if entry.fields["eye"] == sitter.eye]
            matched.update(map(id, rows))
            labelled += [replace(entry, path=path) for entry in rows]
            if not rows:  # it is still this patient's, and must stay on their side of a split
                known = {"patient": own[0].fields["patient"], "eye": sitter.eye or ""}
                self.found.append(Entry(path, "its name", known))
        if not labelled:
            raise _no_patient_fits(listings[0].entries[0], self.paths)
        self.found += labelled

        for entry in (entry for rows in by_patient.values() for entry in rows if id(entry) not in matched):
            if entry.has_labels:
                self.problems.append(Problem("", "no-image", f"{entry.place} has no photograph of {_sitting(entry)}"))
        self.notes.append(
            f"{len({entry.path for entry in labelled})} of {len(self.paths)} photographs were matched to rows by "
            f"their paths: {labelled[0].path} is of {_sitting(labelled[0])}."
        )

    def _add_by_file_name(self, listings: Sequence[Listing]) -> None:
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
        if len(paths) > 1 and (visit := entry.fields.get("visit")):
            named = {path: visits_in(path.rpartition("/")[0], [visit]) for path in paths}
            paths = [path for path in paths if named[path]] or [path for path in paths if named[path] is None]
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
        self.notes.append(
            f"In {sheet.name}, the column '{sheet.header[listing.column or 0]}'{override} matches {matched} of "
            f"{len(candidates)} rows to photographs.{moved}"
        )


def _one_spelling(column: Column) -> list[str]:
    """`Dr. Lee` and `dr lee` are one grader."""
    usual = commonest_spellings(Counter(column.cells), lambda cell: spelling_of(whole_number(cell)))
    return [usual[cell] for cell in column.cells]


def _refuse_blank_repeats(rows: Sequence[Entry]) -> None:
    """Some write a file, a patient or a visit only in its first row. The rows below would lose their votes."""
    with_visits = {entry.patient for entry in rows if "visit" in entry.fields}
    for entry in rows:
        if entry.path or not entry.has_labels or entry.fields.keys().isdisjoint({"grader", "visit"}):
            continue
        if not entry.patient:
            raise UserError(f"{entry.place} has labels, but no photograph or patient. Write that in every row.")
        if "visit" not in entry.fields and entry.patient in with_visits:
            raise UserError(f"{entry.place} has no visit, as its patient's other rows have. Write it in every row.")


def _at_visit(path: str, sitter: Sitter, rows: Sequence[Entry], usual_visits: set[str]) -> list[Entry]:
    """Of a patient's rows, those of a photograph's visit. Its path needn't name the visit if there was only one."""
    own = {entry.fields.get("visit", "") for entry in rows}
    named = visits_in(sitter.rest, own - {""} | usual_visits)
    possible = own if named is None or own == {""} else own & named
    if len(possible) > 1:
        listed = some_of(sorted(visit or "(none)" for visit in possible))
        raise UserError(
            f"{path} could be of any of its patient's visits: {listed}. "
            "Put the visit in each photograph's name or folder, as in 007_2021-03-04_OD.jpg or 007_V2_OD.jpg."
        )
    return [entry for entry in rows if entry.fields.get("visit", "") in possible]


def _sitting(entry: Entry) -> str:
    visit = f", at visit {entry.fields['visit']}" if "visit" in entry.fields else ""
    return f"the {entry.fields['eye']} eye of patient '{entry.fields['patient']}'{visit}"


def _no_patient_fits(entry: Entry, paths: Sequence[str]) -> UserError:
    return UserError(
        f"No row fits a photograph. {entry.place} is for {_sitting(entry)}, and the photographs are such as "
        f"{some_of(paths, 3)}. Each path must hold the patient's ID, the eye (OD or OS, R or L, right or left) and "
        "any visit. --patient-pattern can say where the ID stands."
    )


def _ambiguous(entry: Entry, paths: Sequence[str]) -> UserError:
    return UserError(
        f"{entry.place}: '{entry.path}' could be any of {some_of(paths)}. "
        "Give the folder and the extension in that cell, or add a column named split, patient or folder."
    )

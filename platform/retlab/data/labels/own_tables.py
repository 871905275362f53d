"""A user's own tables: which columns name the photograph, the patient, the visit, the grader and the labels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from retlab.data.labels.entries import LABEL, Entry, Listing
from retlab.data.labels.image_column import find_image_column, no_image_column
from retlab.data.labels.matching import PhotographIndex, folders_of
from retlab.data.labels.names import SPLITS, split_in_name, words
from retlab.data.labels.patients import eye_in
from retlab.data.labels.sheets import Sheet, fill_down, loose, no_such_column, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.value_map import ValueMap
from retlab.data.labels.values import LIST
from retlab.data.tasks import KINDS, Kind
from retlab.errors import UserError, some_of

USUAL_IMAGE_NAMES = ("id", "image", "image id", "image name", "file", "file name", "path")
USUAL_NAMES = {
    "patient": tuple(
        f"{person} {suffix}".strip()
        for person in ("patient", "subject", "participant", "person")
        for suffix in ("", "id", "number", "no", "code")
    ),
    "split": ("split", "subset", "partition"),
    "eye": ("eye", "laterality", "exam eye"),
    "folder": ("folder", "subfolder", "directory"),
}
# Ditto marks only among patients. In a label, `same` or an arrow may be a class.
SAME_PATIENT = re.compile(r"(?i)same( patient| pt\.?)?|do|id\.|above|fellow( eye)?|[\^↑=']+")
NOT_LABEL_WORDS = {"name", "surname", "date", "dob", "birth", "id", "mrn", "notes", "note", "comment", "comments"}
MAX_CLASSES_UNASKED = 12
BARE_PATIENT_NAMES = ("id", "mrn", "pid", "study id", "hospital number")  # in a table that names no files
TELLING_TITLES = {"grader": {"grader", "reader", "rater", "observer"}, "visit": {"visit", "timepoint"}}
Labels = dict[str, Kind | None]  # each label's name, and the kind of task that was asked for


@dataclass(frozen=True)
class LabelOptions:
    """`prepare`'s options about labels."""

    tables: tuple[str | Grid, ...] = ()
    labels: tuple[str, ...] = ()  # COLUMN or COLUMN:KIND. The first ones name the pairs of columns below
    right_labels: tuple[str, ...] = ()
    left_labels: tuple[str, ...] = ()
    patient: str | None = None
    image_column: str | None = None
    split_column: str | None = None
    grader: str | None = None
    visit: str | None = None
    keep: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    maps: tuple[str | Grid, ...] = ()
    layout: str | None = None
    positive: tuple[str, ...] = ()  # CLASS or TASK=CLASS
    patient_pattern: str | None = None

    def __post_init__(self) -> None:
        if len(self.right_labels) != len(self.left_labels):
            raise UserError("Each --right-label needs a --left-label: together they are one label's two columns.")
        if set(map(loose, self.right_labels)) & set(map(loose, self.left_labels)):
            raise UserError("--right-label and --left-label name the same column. Give each eye's own.")
        if self.right_labels and self.image_column:
            raise UserError("With --right-label, photographs are found by patient and eye. Drop --image-column.")
        if len(self.eye_columns) < len(self.right_labels):
            raise UserError("Two pairs of --right-label and --left-label have one name. Name each with --label.")

    @property
    def label_kinds(self) -> Labels:
        pairs = list(zip(self.right_labels, self.left_labels, strict=True))
        kinds: Labels = {}
        for label in (*self.labels, *(_shared_title(*pair) for pair in pairs[len(self.labels) :])):
            name, _, suffix = label.rpartition(":")
            kind = next((kind for kind in KINDS if kind == suffix and name), None)
            kinds[name if kind else label] = kind
        return kinds

    @property
    def eye_columns(self) -> dict[str, dict[str, str]]:
        """The labels that have a column for each eye, with those columns."""
        named = zip(self.label_kinds, self.right_labels, self.left_labels, strict=False)
        return {name: {"right": right, "left": left} for name, right, left in named}

    @property
    def role_columns(self) -> dict[str, str]:
        given = {"patient": self.patient, "split": self.split_column, "grader": self.grader, "visit": self.visit}
        return {role: column for role, column in given.items() if column}

    @property
    def required_columns(self) -> dict[str, str]:
        """The columns that a table must have, each with the option that names it."""
        return {
            **{name: "--label" for name in self.label_kinds if name not in self.eye_columns},
            **dict.fromkeys(self.right_labels, "--right-label"),
            **dict.fromkeys(self.left_labels, "--left-label"),
            **dict.fromkeys(self.keep, "--keep"),
            **{name: "--split-column" if role == "split" else f"--{role}" for role, name in self.role_columns.items()},
        }

    @property
    def named_columns(self) -> list[str]:
        return [name for name in (self.image_column, *self.required_columns) if name]


@dataclass(frozen=True)
class LabelSheet:
    """A sheet that speaks of the photographs."""

    sheet: Sheet
    image: int | None  # the column of file names. Without one, its rows go to photographs by patient and eye
    roles: dict[str, int]  # the columns of the patient, split, eye, folder, grader and visit

    @property
    def split(self) -> str | None:
        """That which the sheet or its file is named for."""
        return split_in_name(self.sheet.grid.sheet) or split_in_name(self.sheet.grid.file.name)


def read_own_tables(
    index: PhotographIndex,
    grids: Sequence[Grid],
    options: LabelOptions,
    value_map: ValueMap,
    notes: list[str],
    find_labels: bool,
) -> tuple[list[Listing], Labels]:
    """The tables' rows, and their labels. Without `--label`, those are found only if `find_labels`."""
    sheets = [to_sheet(grid, [*options.named_columns, *USUAL_IMAGE_NAMES]) for grid in grids]
    used = []
    for file in dict.fromkeys(sheet.grid.file for sheet in sheets):
        used += _label_sheets([sheet for sheet in sheets if sheet.grid.file == file], index, options, notes)
    for name, option in options.required_columns.items():
        if all(table.sheet.find([name]) is None for table in used):
            raise UserError(no_such_column(name, option, [table.sheet for table in used]))

    labels = options.label_kinds or dict.fromkeys(_likely_labels(used, index, options, notes) if find_labels else ())
    tables_are_splits = len({table.split for table in used} - {None}) > 1
    listings = []
    for table in used:
        if "patient" in table.roles and (count := fill_down(table.sheet.rows, table.roles["patient"], SAME_PATIENT)):
            notes.append(f"In {table.sheet.name}, {count} patients such as 'same' were read as the patient above.")
        notes += _describe_columns(table, options)
        entries = [
            entry
            for eye in (("right", "left") if options.eye_columns else ("",))
            for entry in _entries(table, eye, labels, options, value_map, table.split if tables_are_splits else None)
        ]
        if table.image is not None:
            _put_in_folders(entries, table, index)
        listings.append(Listing(table.sheet, table.image, entries, None if "split" in table.roles else table.split))
    return listings, labels


def _shared_title(right: str, left: str) -> str:
    """`DR grade`, of `DR grade (OD)` and `DR grade (OS)`."""
    left_words = re.findall(r"[^\W_]+", left.casefold())
    shared = [word for word in re.findall(r"[^\W_]+", right) if word.casefold() in left_words]
    return " ".join(word for word in shared if word.casefold() != "eye") or "label"


def _label_sheets(
    sheets: Sequence[Sheet], index: PhotographIndex, options: LabelOptions, notes: list[str]
) -> list[LabelSheet]:
    """Of one file's sheets, those that name photographs. If none does, those that name patients and eyes."""
    filled = [sheet for sheet in sheets if sheet.rows]
    if not filled:
        raise UserError(f"{sheets[0].grid.file.name} has no rows of labels.")
    taken = [name for name in (*options.label_kinds, *options.keep, options.grader, options.visit) if name]
    used = []
    for sheet in () if options.eye_columns else filled:
        if (image := find_image_column(sheet, index, options.image_column, taken)) is not None:
            used.append(LabelSheet(sheet, image, _role_columns(sheet, options)))
    if not used and not options.image_column:
        used = list(_sheets_by_patient(filled, options))
    if not used:
        raise no_image_column(filled, index, options.image_column)
    passed_over = [sheet for sheet in filled if all(sheet is not table.sheet for table in used)]
    notes += [f"{sheet.name} was passed over, since none of its columns names a photograph." for sheet in passed_over]
    return used


def _sheets_by_patient(sheets: Sequence[Sheet], options: LabelOptions) -> Iterator[LabelSheet]:
    """Those with a row for each patient and a column for each eye, or with a row for each patient's eye."""
    eye_columns = [*options.right_labels, *options.left_labels]
    with_eye_columns = [sheet for sheet in sheets if sheet.find(eye_columns) is not None]
    if eye_columns and not with_eye_columns:
        raise UserError(no_such_column(eye_columns[0], "--right-label", sheets))
    for sheet in with_eye_columns or sheets:
        roles = _role_columns(sheet, options)
        if eye_columns:
            patient = sheet.find([options.patient] if options.patient else USUAL_NAMES["patient"] + BARE_PATIENT_NAMES)
            if patient is None:
                fault = no_such_column(options.patient or "patient", "--patient", [sheet])
                raise UserError(f"{fault} A table without file names needs the patients' IDs.")
            yield LabelSheet(sheet, None, roles | {"patient": patient})
        elif "patient" in roles and "eye" in roles:
            yield LabelSheet(sheet, None, roles)


def _role_columns(sheet: Sheet, options: LabelOptions) -> dict[str, int]:
    names = USUAL_NAMES | {role: (column,) for role, column in options.role_columns.items()}
    found = {role: sheet.find(titles) for role, titles in names.items()}
    return {role: column for role, column in found.items() if column is not None}


def _describe_columns(table: LabelSheet, options: LabelOptions) -> Iterator[str]:
    sheet = table.sheet
    for role in ("patient", "split", "grader", "visit"):
        if role in table.roles:
            yield f"In {sheet.name}, the column '{sheet.header[table.roles[role]]}' gives the {role}."
        elif titles := [title for title in sheet.header if TELLING_TITLES.get(role, set()) & set(words(title))]:
            yield f"If '{titles[0]}' in {sheet.name} tells the {role}s apart, add --{role} '{titles[0]}'."
    for name in options.required_columns:
        if sheet.find([name]) is None:
            yield f"{sheet.name} has no column '{name}'."


def _entries(
    table: LabelSheet, eye: str, labels: Labels, options: LabelOptions, value_map: ValueMap, table_split: str | None
) -> Iterator[Entry]:
    """An entry for each row. Where a row speaks of both eyes, it is for the given `eye`."""
    sheet = table.sheet
    titles = {name: name for name in (*labels, *options.keep)}
    titles |= {name: columns[eye] for name, columns in options.eye_columns.items()}
    columns = {name: column for name, title in titles.items() if (column := sheet.find([title])) is not None}
    for number, row in sheet.rows:
        is_first_of_row = eye != "left"  # so that a cell that both eyes share is counted once
        fields = {
            role: value_map.translate(sheet.header[column], row[column], listed=role == "grader" and is_first_of_row)
            for role, column in table.roles.items()
        }
        for name, column in columns.items():
            listed = is_first_of_row or name in options.eye_columns
            fields[LABEL + name] = value_map.translate(name, row[column], sheet.header[column], listed)
        split = fields.get("split") or table_split or ""
        fields["split"] = SPLITS.get(split.casefold()) or split_in_name(split) or split
        if table.image is None:
            fields["eye"] = eye or eye_in(fields["eye"]) or fields["eye"]
        yield Entry.in_row(sheet, number, "" if table.image is None else row[table.image], fields)


def _put_in_folders(entries: Sequence[Entry], table: LabelSheet, index: PhotographIndex) -> None:
    """Where a column of patients or folders mostly names the photographs' folders, each must lie in its row's."""

    def names_folders(role: str) -> bool:
        cells = [
            (entry.path, entry.fields[role]) for entry in entries if entry.fields[role] and index.named(entry.path)
        ]
        return 2 * sum(bool(index.named(name, folders_of(f"{folder}/"))) for name, folder in cells) > len(cells)

    roles = [role for role in ("patient", "folder") if role in table.roles and names_folders(role)]
    for entry in entries:
        for folder in filter(None, (entry.fields[role] for role in roles)):
            if not set(folders_of(f"{folder}/")) <= set(folders_of(entry.path)):
                entry.path = f"{folder}/{entry.path}"


def _likely_labels(
    used: Sequence[LabelSheet], index: PhotographIndex, options: LabelOptions, notes: list[str]
) -> list[str]:
    """With no --label: the one column left over, or those with a few repeated values. Names and notes stay behind."""
    cells: dict[str, tuple[str, list[str]]] = {}
    for table in used:
        sheet, image = table.sheet, table.image
        taken = {image, *table.roles.values(), *(sheet.find([name]) for name in options.keep)}
        rows = [row for _, row in sheet.rows if image is None or index.named(row[image])]
        for column, title in enumerate(sheet.header):
            if title and column not in taken and (filled := [row[column].casefold() for row in rows if row[column]]):
                cells.setdefault(loose(title), (title, []))[1].extend(filled)
    possible = {title: filled for title, filled in cells.values() if not NOT_LABEL_WORDS & set(words(title))}
    chosen = [
        title
        for title, filled in possible.items()
        if len(possible) == 1
        or LIST.fullmatch(filled[0])
        or 1 < len(set(filled)) <= min(MAX_CLASSES_UNASKED, len(filled) - 1)
    ]
    if left := [title for title, _ in cells.values() if title not in chosen]:
        notes.append(f"These columns were left out: {some_of(left)}. Take one with --label or --keep.")
    return chosen

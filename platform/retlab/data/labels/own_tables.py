"""A user's own tables: which columns name the photograph, the patient, the split and the labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from retlab.data.labels.entries import Listing
from retlab.data.labels.matching import PhotographIndex, folders_of
from retlab.data.labels.names import SPLITS, split_in_name, whole_number, without_suffix, words
from retlab.data.labels.sheets import Sheet, fill_down, loose, no_such_column, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.values import LIST
from retlab.data.tasks import KINDS, Kind
from retlab.errors import UserError, some_of

IMAGE_WORDS = {"image", "images", "img", "file", "filename", "filepath", "path", "photo", "photograph", "fundus"}
NAME_WORDS = IMAGE_WORDS | {"id", "name", "no", "nr", "number", "code", "imageid", "imagename", "imgname"}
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


@dataclass(frozen=True)
class LabelOptions:
    """`prepare`'s options about labels."""

    tables: tuple[str | Grid, ...] = ()
    labels: tuple[str, ...] = ()  # COLUMN or COLUMN:KIND
    patient: str | None = None
    image_column: str | None = None
    split_column: str | None = None
    keep: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    layout: str | None = None
    positive: tuple[str, ...] = ()  # CLASS or TASK=CLASS
    patient_pattern: str | None = None

    @property
    def label_kinds(self) -> dict[str, Kind | None]:
        kinds: dict[str, Kind | None] = {}
        for label in self.labels:
            name, _, suffix = label.rpartition(":")
            kind = next((kind for kind in KINDS if kind == suffix and name), None)
            kinds[name if kind else label] = kind
        return kinds

    @property
    def named_columns(self) -> list[str]:
        return [
            name for name in (self.image_column, self.patient, self.split_column, *self.label_kinds, *self.keep) if name
        ]


def read_own_tables(
    index: PhotographIndex, grids: Sequence[Grid], options: LabelOptions, notes: list[str], find_labels: bool
) -> tuple[list[Listing], dict[str, Kind | None]]:
    """The tables' rows, and the label columns. Those are fields named `label:COLUMN`."""
    used = []
    sheets = [to_sheet(grid, [*options.named_columns, *USUAL_IMAGE_NAMES]) for grid in grids]
    for sheet in sheets:
        if (column := _image_column(sheet, index, options)) is not None:
            _refuse_rows_above_the_header(sheet, column, index)
            used.append((sheet, column))
        elif sheet.rows:
            notes.append(f"{sheet.name} was passed over, since none of its columns names a photograph.")
    for file in dict.fromkeys(sheet.grid.file for sheet in sheets):
        if not any(sheet.rows for sheet in sheets if sheet.grid.file == file):
            raise UserError(f"{file.name} has no rows of labels.")
        if not any(sheet.grid.file == file for sheet, _ in used):
            raise _names_no_photograph([sheet for sheet in sheets if sheet.grid.file == file], index, options)
    for option, names in (
        ("--label", options.label_kinds),
        ("--keep", options.keep),
        ("--patient", [options.patient]),
        ("--split-column", [options.split_column]),
    ):
        for name in filter(None, names):
            if all(sheet.find([name]) is None for sheet, _ in used):
                raise UserError(no_such_column(name, option, [sheet for sheet, _ in used]))

    labels = options.label_kinds or dict.fromkeys(_likely_labels(used, index, options, notes) if find_labels else ())
    table_splits = [split_in_name(sheet.grid.sheet) or split_in_name(sheet.grid.file.name) for sheet, _ in used]
    listings = []
    for (sheet, image), table_split in zip(used, table_splits, strict=True):
        columns = _role_columns(sheet, options)
        for role in ("patient", "split"):
            if role in columns:
                notes.append(f"In {sheet.name}, the column '{sheet.header[columns[role]]}' gives the {role}.")
        if "patient" in columns and (count := fill_down(sheet.rows, columns["patient"], SAME_PATIENT)):
            notes.append(f"In {sheet.name}, {count} patients such as 'same' were read as the patient above.")
        for name in filter(None, (*labels, *options.keep, options.patient, options.split_column)):
            if (column := sheet.find([name])) is None:
                notes.append(f"{sheet.name} has no column '{name}'.")
            elif name in labels or name in options.keep:
                columns[f"label:{name}"] = column
        listings.append(_listing(index, sheet, image, columns, table_split, len(set(table_splits) - {None}) > 1))
    return listings, labels


def _names_no_photograph(sheets: Sequence[Sheet], index: PhotographIndex, options: LabelOptions) -> UserError:
    """Quotes the table beside the folder, so that the user sees how their names differ."""
    sheets = [sheet for sheet in sheets if sheet.rows]
    photographs = f"a photograph in the folder, such as {some_of(index.paths, 3)}"
    for sheet in sheets:
        if options.image_column and (column := sheet.find([options.image_column])) is not None:
            cell = next(filter(None, sheet.cells(column)), "")
            return UserError(
                f"In {sheet.name}, the column '{sheet.header[column]}' has cells such as \"{cell}\", and none names "
                f"{photographs}. Check the folder, or make the cells match the file names."
            )
    number, row = sheets[0].rows[0]
    cells = some_of(f'"{cell[:60]}"' for cell in row if cell)
    return UserError(
        f"No column of {sheets[0].grid.file.name} names {photographs}. Its row {number} has {cells}. "
        "Check the folder and the table, or name the column with --image-column."
    )


def _listing(
    index: PhotographIndex, sheet: Sheet, image: int, columns: dict[str, int], split: str | None, splits_by_table: bool
) -> Listing:
    def names_folders(column: int) -> bool:
        rows = [row for _, row in sheet.rows if row[column] and index.named(row[image])]
        return 2 * sum(bool(index.named(row[image], folders_of(f"{row[column]}/"))) for row in rows) > len(rows)

    folder_columns = [
        columns[role] for role in ("patient", "folder") if role in columns and names_folders(columns[role])
    ]

    def read(row: list[str]) -> tuple[str, dict[str, str]]:
        cell, fields = row[image], {name: row[column] for name, column in columns.items()}
        for folder in (row[column] for column in folder_columns):  # each photograph must lie in its row's folder
            if folder and not set(folders_of(f"{folder}/")) <= set(folders_of(cell)):
                cell = f"{folder}/{cell}"
        said = fields.get("split") or (split if splits_by_table else None) or ""
        return cell, fields | {"split": SPLITS.get(said.casefold()) or split_in_name(said) or said}

    return Listing.of(sheet, image, read, None if "split" in columns else split)


def _role_columns(sheet: Sheet, options: LabelOptions) -> dict[str, int]:
    given = {"patient": options.patient, "split": options.split_column}
    found = {role: sheet.find([name] if (name := given.get(role)) else usual) for role, usual in USUAL_NAMES.items()}
    return {role: column for role, column in found.items() if column is not None}


def _image_column(sheet: Sheet, index: PhotographIndex, options: LabelOptions) -> int | None:
    """The column that names most photographs, or None for a sheet that is about something else."""

    def matches(column: int) -> set[str]:
        return {named[0] for cell in set(sheet.cells(column)) if cell and (named := index.named(cell))}

    if options.image_column:
        if sheet.grid.sheet and sheet.find([options.image_column]) is None:
            return None
        column = sheet.require(options.image_column, "--image-column")
        return column if matches(column) else None
    spoken_for = {sheet.find([name]) for name in (*options.label_kinds, *options.keep)}
    columns = [column for column in range(len(sheet.header)) if column not in spoken_for]
    titled = [column for column in columns if _is_titled_as_images(sheet, column)]
    found = {column: hits for column in columns if (hits := matches(column))}
    # Where photographs are numbered, ages, scores and row numbers match some of them by chance.
    if file_names := [column for column in columns if _holds_file_names(sheet.cells(column))]:
        found = {column: hits for column, hits in found.items() if column in file_names}
    found = {c: hits for c, hits in found.items() if c in titled or not _matches_by_chance(sheet, c, index, titled)}
    if not found:
        return None
    most = max(map(len, found.values()))
    rivals = [column for column, hits in found.items() if 2 * len(hits) > most]
    if any(len(found[column]) == most for column in rivals if column in titled):
        rivals = [column for column in rivals if column in titled]
    rivals = [c for c in rivals if sheet.header[c]] or rivals
    first = [index.named(cell) for cell in sheet.cells(rivals[0])]
    if any([index.named(cell) for cell in sheet.cells(column)] != first for column in rivals[1:]):
        raise UserError(
            f"In {sheet.name}, the columns {some_of(repr(sheet.header[column]) for column in rivals)} all name "
            "photographs. Choose one with --image-column. The table needs one row for each photograph."
        )
    return rivals[0]


def _refuse_rows_above_the_header(sheet: Sheet, column: int, index: PhotographIndex) -> None:
    top = [row[column] for number, row in sheet.grid.rows if number < sheet.rows[0][0] and len(row) > column]
    for cell in top:
        if _holds_file_names([cell]) or index.named(cell) or (cell == sheet.header[column] and cell.isdecimal()):
            raise UserError(
                f"{sheet.name} has no header: it starts with a photograph, '{cell}'. Add a row of column names."
            )


def _is_titled_as_images(sheet: Sheet, column: int) -> bool:
    """As `image id` is, and `image quality` isn't. A few values over and over count a patient's shots instead."""
    title, cells = set(words(sheet.header[column])), sheet.cells(column)
    return title <= NAME_WORDS and bool(title & IMAGE_WORDS) and 3 * len(set(cells)) > len(cells)


def _matches_by_chance(sheet: Sheet, column: int, index: PhotographIndex, titled: list[int]) -> bool:
    """Numbers name photographs only if no column is titled so, and they are all different or titled as an ID."""
    cells, title = list(filter(None, sheet.cells(column))), set(words(sheet.header[column]))
    if not all(whole_number(cell).isdecimal() for cell in cells if index.named(cell)):
        return False
    is_an_id = bool(title & {"id"}) or (bool(title) and title <= NAME_WORDS)
    is_outdone = any(len(set(sheet.cells(other))) >= len(set(cells)) for other in titled)
    return is_outdone or not (is_an_id or (bool(sheet.header[column]) and len(set(cells)) == len(cells)))


def _holds_file_names(cells: list[str]) -> bool:
    return 2 * sum(without_suffix(cell) != cell for cell in cells) > len(cells)


def _likely_labels(
    used: Sequence[tuple[Sheet, int]], index: PhotographIndex, options: LabelOptions, notes: list[str]
) -> list[str]:
    """With no --label: the one column left over, or those with a few repeated values. Names and notes stay behind."""
    cells: dict[str, tuple[str, list[str]]] = {}
    for sheet, image in used:
        taken = {image, *_role_columns(sheet, options).values(), *(sheet.find([name]) for name in options.keep)}
        rows = [row for _, row in sheet.rows if index.named(row[image])]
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

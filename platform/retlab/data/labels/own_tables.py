"""A user's own tables: which columns name the photograph, the patient, the split and the labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from retlab.data.labels.entries import Entries
from retlab.data.labels.names import SPLITS, split_in_name, without_suffix, words
from retlab.data.labels.sheets import Sheet, loose, no_such_column, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.values import LIST
from retlab.data.tasks import KINDS, Kind
from retlab.errors import UserError, some_of

IMAGE_WORDS = {"image", "images", "img", "file", "filename", "filepath", "path", "photo", "photograph", "fundus"}
USUAL_IMAGE_NAMES = ("id", "image", "image id", "image name", "file", "file name", "path")
USUAL_NAMES = {
    "patient": ("patient", "patient id", "patient number", "patient no", "subject", "subject id", "participant id"),
    "split": ("split", "subset", "partition"),
    "eye": ("eye", "laterality", "exam eye"),
}
NOT_LABEL_WORDS = {"name", "surname", "date", "dob", "birth", "id", "mrn", "notes", "note", "comment", "comments"}
MAX_CLASSES_UNASKED = 12


@dataclass(frozen=True)
class LabelOptions:
    """`prepare`'s options about labels."""

    tables: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # COLUMN or COLUMN:KIND
    patient: str | None = None
    image_column: str | None = None
    split_column: str | None = None
    keep: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    layout: str | None = None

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


def read_own_tables(entries: Entries, grids: Sequence[Grid], options: LabelOptions) -> dict[str, Kind | None]:
    """Add the tables' rows to `entries`, and return the label columns. Those are fields named `label:COLUMN`."""
    sheets = [to_sheet(grid, [*options.named_columns, *USUAL_IMAGE_NAMES]) for grid in grids]
    used = [(sheet, column) for sheet in sheets if (column := _image_column(sheet, entries, options)) is not None]
    for file in dict.fromkeys(sheet.grid.file for sheet in sheets):
        if not any(sheet.rows for sheet in sheets if sheet.grid.file == file):
            raise UserError(f"{file} has no rows of labels.")
        if not any(sheet.grid.file == file for sheet, _ in used):
            raise UserError(
                f"No column of {file.name} names a photograph in the folder, such as {some_of(entries.paths, 3)}. "
                "Check the folder and the table, or name the column with --image-column."
            )
    for option, names in (
        ("--label", options.label_kinds),
        ("--keep", options.keep),
        ("--patient", [options.patient]),
        ("--split-column", [options.split_column]),
    ):
        for name in filter(None, names):
            if all(sheet.find([name]) is None for sheet, _ in used):
                raise UserError(no_such_column(name, option, [sheet for sheet, _ in used]))

    labels = options.label_kinds or dict.fromkeys(_likely_labels(used, entries, options))
    table_splits = [split_in_name(sheet.grid.sheet) or split_in_name(sheet.grid.file.name) for sheet, _ in used]
    for (sheet, image), table_split in zip(used, table_splits, strict=True):
        columns = _role_columns(sheet, options)
        for name in (*labels, *options.keep):
            if (index := sheet.find([name])) is not None:
                columns[f"label:{name}"] = index
            elif table_split:
                entries.notes.append(f"{sheet.name} has no column '{name}', so its photographs have no such label.")
        _add(entries, sheet, image, columns, table_split, splits_by_table=len(set(table_splits) - {None}) > 1)
    return labels


def _add(
    entries: Entries, sheet: Sheet, image: int, columns: dict[str, int], split: str | None, splits_by_table: bool
) -> None:
    def fields_of(row: list[str]) -> dict[str, str]:
        fields = {name: row[index] for name, index in columns.items()}
        said = fields.get("split") or (split if splits_by_table else None) or ""
        return fields | {"split": SPLITS.get(said.casefold()) or split_in_name(said) or said}

    entries.add_sheet(sheet, image, fields_of, None if "split" in columns else split)


def _role_columns(sheet: Sheet, options: LabelOptions) -> dict[str, int]:
    given = {"patient": options.patient, "split": options.split_column}
    found = {role: sheet.find([name] if (name := given.get(role)) else usual) for role, usual in USUAL_NAMES.items()}
    return {role: index for role, index in found.items() if index is not None}


def _image_column(sheet: Sheet, entries: Entries, options: LabelOptions) -> int | None:
    """The column that names most photographs, or None for a sheet that is about something else."""

    def matches(column: int) -> set[str]:
        return {named[0] for cell in set(sheet.cells(column)) if cell and (named := entries.index.named(cell))}

    if options.image_column:
        if sheet.grid.sheet and sheet.find([options.image_column]) is None:
            return None
        column = sheet.require(options.image_column, "--image-column")
        return column if matches(column) else None
    spoken_for = {sheet.find([name]) for name in (*options.label_kinds, *options.keep)}
    found = {
        column: hits for column in range(len(sheet.header)) if column not in spoken_for and (hits := matches(column))
    }
    # Where photographs are numbered, ages and row numbers match some of them by chance. File names come first.
    if file_names := [c for c in range(len(sheet.header)) if _holds_file_names(sheet.cells(c))]:
        found = {column: hits for column, hits in found.items() if column in file_names}
    if not found:
        return None
    most = max(map(len, found.values()))
    rivals = [column for column, hits in found.items() if 2 * len(hits) > most]
    titled = [column for column in found if IMAGE_WORDS & set(words(sheet.header[column]))]
    rivals = (
        [column for column in titled if column in rivals] or titled or [c for c in rivals if sheet.header[c]] or rivals
    )
    first = [entries.index.named(cell) for cell in sheet.cells(rivals[0])]
    if any([entries.index.named(cell) for cell in sheet.cells(column)] != first for column in rivals[1:]):
        raise UserError(
            f"In {sheet.name}, the columns {some_of(repr(sheet.header[column]) for column in rivals)} all name "
            "photographs. Choose one with --image-column. The table needs one row for each photograph."
        )
    if entries.index.named(sheet.header[rivals[0]]):
        raise UserError(
            f"{sheet.name} starts with a photograph, '{sheet.header[rivals[0]]}'. Add a row of column names."
        )
    return rivals[0]


def _holds_file_names(cells: list[str]) -> bool:
    return 2 * sum(without_suffix(cell) != cell for cell in cells) > len(cells)


def _likely_labels(used: Sequence[tuple[Sheet, int]], entries: Entries, options: LabelOptions) -> list[str]:
    """With no --label: the one column left over, or those with a few repeated values. Names and notes stay behind."""
    cells: dict[str, tuple[str, list[str]]] = {}
    for sheet, image in used:
        taken = {image, *_role_columns(sheet, options).values(), *(sheet.find([name]) for name in options.keep)}
        rows = [row for _, row in sheet.rows if entries.index.named(row[image])]
        for index, title in enumerate(sheet.header):
            if title and index not in taken and (filled := [row[index].casefold() for row in rows if row[index]]):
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
        entries.notes.append(f"These columns were left out: {some_of(left)}. Take one with --label or --keep.")
    return chosen

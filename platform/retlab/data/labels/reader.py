"""The one reader behind every layout and table: from paths and options to manifest columns and tasks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.data.labels.entries import Entries, Entry
from retlab.data.labels.layouts import LAYOUTS, FromNames, FromTable, Layout, Rule, sample_classes
from retlab.data.labels.names import (
    EYES,
    SPLIT_WORDS,
    split_in_name,
    whole_number,
    without_leading_zeros,
)
from retlab.data.labels.own_tables import LabelOptions, read_own_tables
from retlab.data.labels.recognition import FOLDERS, PLAIN, class_folder, recognise, tables_of
from retlab.data.labels.sheets import loose, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.values import Column, commonest_spellings, read_values, to_task
from retlab.data.problems import Problem
from retlab.data.tasks import Kind, Task
from retlab.errors import UserError

RESERVED = {"id", "path", "split", "patient", "eye", "group", "shard", "row", "width", "height", "border", "blank"}
RESERVED |= {"fingerprint", "file_fingerprint", "signature", "has_mask", "features"}
ALL_LABELS = "all_labels"


@dataclass
class Labelling:
    layout: str
    paths: list[str]  # the photographs
    masks: list[str]  # those that the layout brings
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value or None for each path
    tasks: list[Task] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_labels(images: Sequence[str], grids: Sequence[Grid], options: LabelOptions) -> Labelling:
    """`grids` are the tables of `options`, or else those that lie among the images."""
    name = recognise(images, grids, options)
    layout = LAYOUTS.get(name, Layout(name, ()))
    masks = [path for path in images if layout.masks and re.search(layout.masks, path, re.IGNORECASE)]
    left_out = {*masks, *(path for path in images if layout.ignore and re.search(layout.ignore, path, re.IGNORECASE))}
    result = Labelling(name, [path for path in images if path not in left_out], masks)
    entries = Entries(result.paths)
    _read_layout(entries, layout, grids)
    own = name not in LAYOUTS or options.labels
    labels = read_own_tables(entries, grids, options) if options.tables and own else {}

    result.columns["split"] = [
        said or entries.folder_splits[path]
        for path, said in zip(result.paths, entries.values("split", _splits), strict=True)
    ]
    result.columns["patient"] = entries.values("patient", _patients)
    result.columns["eye"] = entries.values("eye", _eyes)
    for task_name, rule in layout.tasks.items():
        _add_rule(result, entries, task_name, rule)
    for kept in layout.keep:
        result.columns[kept] = entries.values(kept, _numbers_or_text)
    if name == FOLDERS:
        folders = Column("label", [class_folder(path) or "" for path in result.paths], result.paths.__getitem__)
        _add_task(result, *to_task("label", _numbers_or_text(folders)))
    _add_label_columns(result, entries, labels, options, published=name in LAYOUTS and not options.labels)
    entries.notes += [f"A table was passed over. {grid.fault}" for grid in grids if grid.fault]
    if name == PLAIN and not options.tables and (unused := [grid.file.name for grid in grids if grid.rows]):
        entries.notes.append(f"No labels were read. To use {unused[0]}, give it to `retlab prepare --labels`.")
    result.problems, result.notes = list(dict.fromkeys(entries.problems)), list(dict.fromkeys(entries.notes))
    return result


def _read_layout(entries: Entries, layout: Layout, grids: Sequence[Grid]) -> None:
    for priority, source in enumerate(layout.sources):
        if isinstance(source, FromNames):
            for path in entries.paths:
                if match := re.search(source.pattern, path, re.IGNORECASE):
                    entries.found.append(Entry(path, "its name", match.groupdict(), priority))
        else:
            for grid in tables_of(source, grids):
                _read_published_table(entries, source, grid, priority)


def _read_published_table(entries: Entries, source: FromTable, grid: Grid, priority: int) -> None:
    sheet = to_sheet(grid, [source.image, *source.fields.values()])
    image = sheet.require(source.image, "--layout")
    columns = {name: sheet.require(title, "--layout") for name, title in source.fields.items()}
    if source.other_columns_are_labels:
        taken = {image, *columns.values()}
        columns |= {f"label:{title}": index for index, title in enumerate(sheet.header) if title and index not in taken}
    split = next(filter(None, map(split_in_name, [grid.file.name, *reversed(grid.folders)])), None)

    def fields_of(row: list[str]) -> dict[str, str]:
        return {"split": split or ""} | {name: row[index] for name, index in columns.items()}

    entries.add_sheet(sheet, image, fields_of, split, published=True, file_name=source.file_name, priority=priority)


def _add_rule(result: Labelling, entries: Entries, name: str, rule: Rule) -> None:
    def read(column: Column) -> list[int | None]:
        values = column.cells if rule.text else read_values(column)
        classes = []
        for cell, value in zip(column.cells, values, strict=True):
            is_known = value is None or rule.text or isinstance(value, int)
            derived = rule.derive(value) if is_known and value is not None else None
            if not is_known or (derived is not None and not 0 <= derived < len(rule.classes)):
                raise column.refusal(cell, f"isn't a value that the layout '{result.layout}' has. Try --label.")
            classes.append(derived)
        return classes

    source = rule.field if rule.field in entries.field_names() else f"label:{rule.field}"
    classes = entries.values(source, read)
    present = sorted(set(classes) - {None})
    if rule.sample_per_class:
        if len(present) < len(rule.classes):
            entries.notes.append(f"There is no task '{name}': the photographs lack one of its classes.")
            return
        classes = sample_classes(classes, rule.sample_per_class)
    if rule.kind == "multiclass":  # the column holds the names, and the task only the classes that occur
        names = tuple(rule.classes[index] for index in present)
        task = Task(name, "binary" if len(names) == 2 else rule.kind, (name,), names, names)
        classes = [None if index is None else rule.classes[index] for index in classes]
    else:
        task = Task(name, rule.kind, (name,), tuple(range(len(rule.classes))), rule.classes)
    _add_task(result, task, {name: classes})


def _add_label_columns(
    result: Labelling, entries: Entries, labels: dict[str, Kind | None], options: LabelOptions, published: bool
) -> None:
    """Columns of 0 and 1 also make one multi-label task. In a published layout they make only that."""
    if published:
        labels = {name.removeprefix("label:"): None for name in entries.field_names() if name.startswith("label:")}
    flags = []
    for name, kind in labels.items():
        as_text = kind in ("multiclass", "multilabel")
        values = entries.values(f"label:{name}", lambda column, as_text=as_text: _read(column, options, as_text))  # type: ignore[misc]
        if all(value is None for value in values):
            entries.notes.append(f"The column '{name}' is empty for every photograph, so it makes no task.")
            continue
        task, columns = to_task(_free_name(name, result), values, kind)
        flags += [task.name] if task.values == (0, 1) else []
        if published:
            result.columns |= columns
        else:
            _add_task(result, task, columns)
    if len(flags) > 1:
        result.tasks.append(Task(ALL_LABELS, "multilabel", tuple(flags), classes=tuple(flags)))
    for name in options.keep:
        if f"label:{name}" not in entries.field_names() and published:
            raise UserError(f"--keep {name}: with a known layout, it needs --labels and --label too.")
        if name not in labels and loose(name) not in ("eye", "split", "patient"):
            result.columns[_free_name(name, result)] = entries.values(f"label:{name}", _numbers_or_text)


def _read(column: Column, options: LabelOptions, as_text: bool) -> list[Any]:
    column.name = column.name.removeprefix("label:")
    return read_values(column, options.missing, as_text)


def _free_name(name: str, result: Labelling) -> str:
    return f"{name}_label" if name in RESERVED or name in result.columns else name


def _add_task(result: Labelling, task: Task, columns: dict[str, list[Any]]) -> None:
    result.tasks.append(task)
    result.columns |= columns


def _numbers_or_text(column: Column) -> list[Any]:
    column.name = column.name.removeprefix("label:")
    try:
        return [", ".join(value) if isinstance(value, tuple) else value for value in read_values(column)]
    except UserError:
        return [cell or None for cell in column.cells]


def _splits(column: Column) -> list[str]:
    if unknown := next((cell for cell in column.cells if cell not in SPLIT_WORDS), None):
        raise column.refusal(unknown, "isn't train, val or test. Correct it, or rename the column.")
    return column.cells


def _patients(column: Column) -> list[str | None]:
    """IDs that differ only in case or leading zeros are one patient, which can never let one leak across a split."""
    cells = [whole_number(cell) for cell in column.cells]
    if rounded := next((cell for cell in cells if re.fullmatch(r"\d[.,]\d{1,6}E\+\d+", cell)), None):
        raise column.refusal(rounded, "has lost digits to a spreadsheet. Export that column as text.")
    usual = commonest_spellings(Counter(cells), lambda cell: without_leading_zeros(cell).casefold())
    return [
        None if cell.casefold() in ("na", "n/a", "#n/a", "nan", "null", "?", "-") else usual[cell] for cell in cells
    ]


def _eyes(column: Column) -> list[str | None]:
    eyes = [EYES.get(re.sub(r"\W|eye", "", cell.casefold())) for cell in column.cells]
    if None in eyes:
        column.notes.append(
            f"An eye given as '{column.cells[eyes.index(None)]}' isn't left or right, and is left empty."
        )
    return eyes

"""The one reader behind every layout and table: from paths and options to manifest columns and tasks."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.data.labels.entries import Entries, Entry, LargestCopy, Listing
from retlab.data.labels.layouts import LAYOUTS, FromNames, FromTable, Layout, Rule, sample_classes
from retlab.data.labels.matching import PhotographIndex
from retlab.data.labels.names import EYES, SPLIT_WORDS, split_in_name
from retlab.data.labels.own_tables import LabelOptions, read_own_tables
from retlab.data.labels.patients import patients_in_names, read_patients
from retlab.data.labels.positive import settle_positives
from retlab.data.labels.recognition import (
    FOLDERS,
    PLAIN,
    class_folders,
    has_wrapped_classes,
    recognise,
    stray_tables,
    tables_of,
)
from retlab.data.labels.sheets import loose, to_sheet
from retlab.data.labels.tables import Grid
from retlab.data.labels.values import Column, read_values, to_task, two_scales
from retlab.data.problems import Problem
from retlab.data.tasks import Kind, Task
from retlab.errors import UserError

RESERVED = {"id", "path", "split", "patient", "eye", "group", "shard", "row", "width", "height", "border", "blank"}
RESERVED |= {"fingerprint", "file_fingerprint", "signature", "has_mask", "features"}
ALL_LABELS = "all_labels"


@dataclass
class Labelling:
    """A folder's photographs with their manifest columns and tasks, and what was guessed or found wrong."""

    layout: str
    paths: list[str]  # the photographs
    masks: list[str]  # those that the layout brings
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value or None for each path
    tasks: list[Task] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_labels(
    images: PhotographIndex, grids: Sequence[Grid], options: LabelOptions, largest_copy: LargestCopy
) -> Labelling:
    """`grids` are the tables of `options`, or else those that lie among the images."""
    strays = [] if options.tables else stray_tables(grids)
    grids = [grid for grid in grids if grid not in strays]
    name = recognise(images, grids, options)
    layout = LAYOUTS.get(name, Layout(name, ()))
    masks = _matching(layout.masks, images.paths)
    left_out = {*masks, *_matching(layout.ignore, images.paths)}
    result = Labelling(name, [path for path in images.paths if path not in left_out], masks)
    entries = Entries(PhotographIndex(result.paths, images.home), largest_copy, options.missing)
    flags, labels = _read_rows(entries, layout, grids, options)

    result.columns["split"] = [
        said or entries.folder_splits[path]
        for path, said in zip(result.paths, entries.values("split", _splits), strict=True)
    ]
    result.columns["patient"] = entries.values("patient", read_patients)
    result.columns["eye"] = entries.values("eye", _eyes)
    for task_name, rule in layout.tasks.items():
        _add_rule(result, entries, task_name, rule)
    for kept in layout.keep:
        result.columns[kept] = entries.values(kept, _numbers_or_text)
    if name == FOLDERS:
        cells = [folder or "" for folder in class_folders(result.paths)]
        folders = Column("label", cells, result.paths.__getitem__, missing=options.missing)
        _add_task(result, *to_task("label", _numbers_or_text(folders)))
        entries.notes.append("Each folder is taken for a class. With --layout plain, none is.")
    elif not options.layout and not options.tables and name == PLAIN and has_wrapped_classes(result.paths):
        entries.notes.append("The photographs have no labels. If their folders are classes, add --layout folders.")
    _add_label_columns(result, entries, labels or flags, as_tasks=bool(labels))
    for kept in options.keep:
        if kept not in labels and kept not in layout.keep and loose(kept) not in ("eye", "split", "patient"):
            result.columns[_free_name(kept, result)] = entries.values(f"label:{kept}", _numbers_or_text)

    must_know = [label for label in labels if options.labels or len(labels) == 1]
    result.tasks, doubts = settle_positives(result.tasks, options.positive, must_know, skip=layout.tasks)
    entries.notes += [doubt.detail for doubt in doubts]
    entries.notes += [f"A table was passed over. {grid.fault}" for grid in grids if grid.fault]
    entries.notes += [f"{grid.path} seems not to hold true labels. To use it, give it as --labels." for grid in strays]
    if name not in LAYOUTS and not options.tables and (unused := [grid.path for grid in grids if grid.rows]):
        entries.notes.append(f"No table was read. To use {unused[0]}, give it to `retlab prepare --labels`.")
    result.problems, result.notes = list(dict.fromkeys(entries.problems + doubts)), list(dict.fromkeys(entries.notes))
    return result


def _matching(pattern: str | None, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if pattern and re.search(pattern, path, re.IGNORECASE)]


def _read_rows(
    entries: Entries, layout: Layout, grids: Sequence[Grid], options: LabelOptions
) -> tuple[dict[str, Kind | None], dict[str, Kind | None]]:
    """Fill `entries`. Returns the label columns of the publisher's tables, and those of the user's own."""
    published = list(_read_layout(entries, layout, grids))
    fields = [name for listing in published for entry in listing.entries[:1] for name in entry.fields]
    flags = dict.fromkeys(name.removeprefix("label:") for name in fields if name.startswith("label:"))
    own: list[Listing] = []
    labels: dict[str, Kind | None] = {}
    if options.tables and (options.named_columns or not published):
        own, labels = read_own_tables(entries.index, grids, options, entries.notes, find_labels=not published)
    elif options.tables:
        unused = [grid for grid in grids if grid.rows and all(grid is not listing.sheet.grid for listing in published)]
        entries.notes += [
            f"{grid.name} isn't one of {layout.title}'s tables. To read it, add --label." for grid in unused
        ]
    entries.add(published + own)
    if options.tables and not entries.found and entries.problems:
        first = entries.problems[0]
        raise UserError(
            f"No row fits a photograph. '{first.path}' in {first.detail}. "
            "Check the folder, or take the folders out of the table's file names."
        )
    if options.patient_pattern or (own and options.patient_pattern is None and "patient" not in entries.field_names()):
        entries.found += patients_in_names(entries.paths, options.patient_pattern, entries.notes)
    return flags, labels


def _read_layout(entries: Entries, layout: Layout, grids: Sequence[Grid]) -> Iterator[Listing]:
    for priority, source in enumerate(layout.sources):
        if isinstance(source, FromNames):
            for path in entries.paths:
                if match := re.search(source.pattern, path, re.IGNORECASE):
                    entries.found.append(Entry(path, "its name", match.groupdict(), priority))
        else:
            yield from (_published_table(source, grid, priority) for grid in tables_of(source, grids))


def _published_table(source: FromTable, grid: Grid, priority: int) -> Listing:
    sheet = to_sheet(grid, [source.image, *source.fields.values()])
    image = sheet.require(source.image, "--layout")
    columns = {name: sheet.require(title, "--layout") for name, title in source.fields.items()}
    if source.other_columns_are_labels:
        taken = {image, *columns.values()}
        columns |= {f"label:{title}": index for index, title in enumerate(sheet.header) if title and index not in taken}
    split = next(filter(None, map(split_in_name, [grid.file.name, *reversed(grid.folders)])), None)

    def read(row: list[str]) -> tuple[str, dict[str, str]]:
        return source.file_name(row[image]), {"split": split or ""} | {name: row[at] for name, at in columns.items()}

    return Listing.of(sheet, image, read, split, published=True, priority=priority)


def _add_rule(result: Labelling, entries: Entries, name: str, rule: Rule) -> None:
    def read(column: Column) -> list[int | None]:
        present = column.present()
        values = [cell if cell in present else None for cell in column.cells] if rule.text else read_values(column)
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


def _add_label_columns(result: Labelling, entries: Entries, labels: dict[str, Kind | None], as_tasks: bool) -> None:
    """Columns of 0 and 1 also make one multi-label task. In a published layout they make only that."""
    flags = []
    for name, kind in labels.items():
        as_text = kind in ("multiclass", "multilabel")
        values = entries.values(f"label:{name}", functools.partial(read_values, as_text=as_text))
        if all(value in (None, ()) for value in values):
            entries.notes.append(f"The column '{name}' is empty for every photograph, so it makes no task.")
            continue
        task, columns = to_task(_free_name(name, result), values, kind)
        if task.kind == "regression" and (gap := two_scales(values)):
            detail = (
                f"'{name}' has no value between {gap[0]:g} and {gap[1]:g}. Are some cells in another unit, or in %?"
            )
            entries.problems.append(Problem("", "two-scales", detail))
        flags += [task.name] if task.values == (0, 1) else []
        result.tasks += [task] if as_tasks else []
        result.columns |= columns
    if len(flags) > 1:
        result.tasks.append(Task(ALL_LABELS, "multilabel", tuple(flags), classes=tuple(flags)))


def _free_name(name: str, result: Labelling) -> str:
    return f"{name}_label" if name in RESERVED or name in result.columns else name


def _add_task(result: Labelling, task: Task, columns: dict[str, list[Any]]) -> None:
    result.tasks.append(task)
    result.columns |= columns


def _numbers_or_text(column: Column) -> list[Any]:
    try:
        return [", ".join(value) if isinstance(value, tuple) else value for value in read_values(column)]
    except UserError as error:
        column.notes.append(f"'{column.name}' is kept as text. {error}")
        present = column.present()
        return [cell if cell in present else None for cell in column.cells]


def _splits(column: Column) -> list[str]:
    if unknown := next((cell for cell in column.cells if cell not in SPLIT_WORDS), None):
        raise column.refusal(unknown, "isn't train, val or test. Correct it, or rename the column.")
    return column.cells


def _eyes(column: Column) -> list[str | None]:
    eyes = [EYES.get(re.sub(r"\W|eye", "", cell.casefold())) for cell in column.cells]
    if None in eyes:
        column.notes.append(
            f"An eye given as '{column.cells[eyes.index(None)]}' isn't left or right, and is left empty."
        )
    return eyes

"""The one reader behind every layout and table: from paths and options to manifest columns and tasks."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.data.labels.entries import LABEL, Entries, Entry, LargestCopy, Listing
from retlab.data.labels.graders import TIES, majority_labels
from retlab.data.labels.layouts import LAYOUTS, FromNames, FromTable, Layout, Rule, sample_classes
from retlab.data.labels.matching import PhotographIndex
from retlab.data.labels.names import EYES, SPLIT_WORDS, split_in_name
from retlab.data.labels.own_tables import LabelOptions, Labels, read_own_tables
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
from retlab.data.labels.value_map import UnreadableValues, Value, ValueMap, alike_classes
from retlab.data.labels.values import Column, read_values, to_task, two_scales
from retlab.data.problems import Problem
from retlab.data.tasks import Kind, Task
from retlab.errors import UserError, some_of

RESERVED = {"id", "path", "split", "patient", "eye", "group", "shard", "row", "width", "height", "border", "blank"}
RESERVED |= {"fingerprint", "file_fingerprint", "signature", "has_mask", "features"}
ALL_LABELS = "all_labels"
NAME_PRIORITY = 9  # what a pattern finds in a file's name counts after any table
Columns = dict[str, list[Any]]  # a value or None for each photograph


@dataclass
class Labelling:
    """A folder's photographs with their manifest columns and tasks, and what was guessed or found wrong."""

    layout: str
    paths: list[str]  # the photographs
    masks: list[str]  # those that the layout brings
    columns: Columns = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)
    graders: dict[str, Columns] = field(default_factory=dict)  # each one's own labels
    values: list[Value] = field(default_factory=list)  # as the tables spell them
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_labels(
    images: PhotographIndex,
    grids: Sequence[Grid],
    options: LabelOptions,
    value_map: ValueMap,
    largest_copy: LargestCopy,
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
    flags, labels = _read_rows(entries, layout, grids, options, value_map)

    _add_identity(result, entries, has_visits=bool(options.visit))
    for task_name, rule in layout.tasks.items():
        _add_rule(result, entries, task_name, rule)
    for kept in layout.keep:
        result.columns[kept] = entries.values(kept, _numbers_or_text)
    if name == FOLDERS:
        _add_class_folders(result, entries, value_map)
    elif not options.layout and not options.tables and name == PLAIN and has_wrapped_classes(result.paths):
        entries.notes.append("The photographs have no labels. If their folders are classes, add --layout folders.")
    entries.notes += value_map.check(grids if options.tables else ())
    result.values = value_map.values()
    try:
        _add_label_columns(result, entries, labels or flags, as_tasks=bool(labels), by_vote=bool(options.grader))
    except UserError as error:
        raise UnreadableValues(str(error), result.values) from error
    for kept in options.keep:
        if kept not in labels and kept not in layout.keep and loose(kept) not in ("eye", "split", "patient"):
            result.columns[_free_name(kept, result)] = entries.values(LABEL + kept, _numbers_or_text)

    must_know = [label for label in labels if options.labels or options.eye_columns or len(labels) == 1]
    result.tasks, doubts = settle_positives(result.tasks, options.positive, must_know, skip=layout.tasks)
    doubts += _doubtful_spellings([task for task in result.tasks if task.name not in layout.tasks])
    entries.notes += [doubt.detail for doubt in doubts]
    entries.notes += [f"A table was passed over. {grid.fault}" for grid in grids if grid.fault]
    entries.notes += [f"{grid.path} seems not to hold true labels. To use it, give it as --labels." for grid in strays]
    if name not in LAYOUTS and not options.tables and (unused := [grid.path for grid in grids if grid.rows]):
        entries.notes.append(f"No table was read. To use {unused[0]}, give it to `retlab prepare --labels`.")
    result.problems = list(dict.fromkeys(entries.problems + doubts))
    result.notes = list(dict.fromkeys(entries.notes))
    return result


def _matching(pattern: str | None, paths: Sequence[str]) -> list[str]:
    return [path for path in paths if pattern and re.search(pattern, path, re.IGNORECASE)]


def _read_rows(
    entries: Entries, layout: Layout, grids: Sequence[Grid], options: LabelOptions, value_map: ValueMap
) -> tuple[Labels, Labels]:
    """Fill `entries`. Returns the label columns of the publisher's tables, and those of the user's own."""
    published = list(_read_layout(entries, layout, grids))
    fields = [name for listing in published for entry in listing.entries[:1] for name in entry.fields]
    flags = dict.fromkeys(name.removeprefix(LABEL) for name in fields if name.startswith(LABEL))
    own: list[Listing] = []
    labels: Labels = {}
    if options.tables and (options.named_columns or not published):
        own, labels = read_own_tables(entries.index, grids, options, value_map, entries.notes, not published)
    elif options.maps and published:
        raise UserError(f"--map doesn't apply to the tasks of {layout.title}. Name a column with --labels and --label.")
    elif options.tables:
        unused = [grid for grid in grids if grid.rows and all(grid is not listing.sheet.grid for listing in published)]
        entries.notes += [
            f"{grid.name} isn't one of {layout.title}'s tables. To read it, add --label." for grid in unused
        ]
    entries.add(published + own, options.patient_pattern)
    if options.tables and not entries.found and entries.problems:
        first = entries.problems[0]
        raise UserError(
            f"No row fits a photograph. '{first.path}' in {first.detail}. "
            "Check the folder, or take the folders out of the table's file names."
        )
    if options.patient_pattern or (own and options.patient_pattern is None and "patient" not in entries.field_names()):
        named = patients_in_names(entries.paths, options.patient_pattern, entries.notes)
        entries.found += [Entry(path, "its name", said, NAME_PRIORITY) for path, said in named.items()]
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
        columns |= {LABEL + title: index for index, title in enumerate(sheet.header) if title and index not in taken}
    split = next(filter(None, map(split_in_name, [grid.file.name, *reversed(grid.folders)])), None)
    entries = []
    for number, row in sheet.rows:
        fields = {"split": split or ""} | {name: row[column] for name, column in columns.items()}
        entries.append(Entry.in_row(sheet, number, source.file_name(row[image]), fields, priority))
    return Listing(sheet, image, entries, split, published=True)


def _add_identity(result: Labelling, entries: Entries, has_visits: bool) -> None:
    """The columns that every manifest starts with. `Dataset.label_columns` are those from the eye on."""
    stated = zip(result.paths, entries.values("split", _splits), strict=True)
    result.columns["split"] = [split or entries.folder_splits[path] for path, split in stated]
    result.columns["patient"] = entries.values("patient", read_patients)
    if has_visits:
        result.columns["visit"] = entries.values("visit", lambda column: column.cells)
    result.columns["eye"] = entries.values("eye", _eyes)


def _add_class_folders(result: Labelling, entries: Entries, value_map: ValueMap) -> None:
    cells = [value_map.translate("label", folder or "") for folder in class_folders(result.paths)]
    folders = Column("label", cells, result.paths.__getitem__, missing=entries.missing)
    _add_task(result, *to_task("label", _numbers_or_text(folders)))
    entries.notes.append("Each folder is taken for a class. With --layout plain, none is.")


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

    source = rule.field if rule.field in entries.field_names() else LABEL + rule.field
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


def _add_label_columns(result: Labelling, entries: Entries, labels: Labels, as_tasks: bool, by_vote: bool) -> None:
    """Columns of 0 and 1 also make one multi-label task. In a published layout they make only that."""
    flags = []
    for name, kind in labels.items():
        read = functools.partial(read_values, as_text=kind in ("multiclass", "multilabel"))
        by_grader = entries.values_by_grader(LABEL + name, read)  # without --grader, all rows are one grader's
        values = [value for own in by_grader.values() for value in own]
        if all(value in (None, ()) for value in values):
            entries.notes.append(f"The column '{name}' is empty for every photograph, so it makes no task.")
            continue
        task, columns = to_task(_free_name(name, result), values, kind)
        if by_vote:
            task, columns = _voted(result, entries, list(by_grader), task, columns, kind)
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


def _voted(
    result: Labelling, entries: Entries, graders: Sequence[str], task: Task, columns: Columns, kind: Kind | None
) -> tuple[Task, Columns]:
    """The majority's task and columns, from `columns` that hold each grader's labels in turn. Those are kept."""
    count, voted = len(result.paths), {}
    for name, labels in columns.items():
        gradings = [labels[start : start + count] for start in range(0, len(labels), count)]
        for grader, own in zip(graders, gradings, strict=True):
            result.graders.setdefault(grader, {})[name] = own
        voted[name], undecided = majority_labels(gradings)
        for row in undecided:
            votes = some_of(
                f"{grader}: {own[row]}" for grader, own in zip(graders, gradings, strict=True) if own[row] is not None
            )
            entries.problems.append(
                Problem(result.paths[row], "no-majority", f"'{name}' is {voted[name][row]} ({votes})")
            )
    entries.notes.append(f"Each photograph has its graders' majority label. {TIES}")
    if task.kind == "multilabel":
        return task, voted
    keeps_kind = kind is not None or task.kind == "regression"
    return to_task(task.name, voted[task.name], task.kind if keeps_kind else None)


def _doubtful_spellings(tasks: Sequence[Task]) -> Iterator[Problem]:
    for task in tasks:
        if pairs := alike_classes(task.classes) if task.name != ALL_LABELS else ():
            alike = some_of((f"'{first}' and '{second}'" for first, second in pairs), 4)
            detail = f"'{task.name}' has {len(task.classes)} classes, and {alike} seem to mean the same."
            yield Problem("", "spellings", detail)


def _free_name(name: str, result: Labelling) -> str:
    return f"{name}_label" if name in RESERVED or name in result.columns else name


def _add_task(result: Labelling, task: Task, columns: Columns) -> None:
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

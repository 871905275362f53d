"""Which layout a folder has, and which of the tables in it hold its labels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from retlab.data.labels.layouts import LAYOUTS, FromNames, FromTable, Layout
from retlab.data.labels.matching import PhotographIndex
from retlab.data.labels.names import split_of_path, words
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.labels.sheets import has_columns, to_sheet
from retlab.data.labels.tables import Grid
from retlab.errors import UserError

FOLDERS, PLAIN = "folders", "plain"
ONLY_MASKS = ("idrid-lesions", "drive", "hrf", "stare")  # recognised by their masks, where no other layout is
LAYOUT_NAMES = (*LAYOUTS, FOLDERS, PLAIN)
# Without split folders, more folders than this, or smaller ones, are patients or visits rather than classes.
MAX_CLASS_FOLDERS, MIN_PER_CLASS_FOLDER = 50, 3
NOT_A_CLASS = re.compile(r"(?i)(p|pt|pat|patient|subject|sub|participant|id|case|visit|batch|site)[-_ ]?\d+|\d{4,}")
MIN_SHARE_WITH_SIGN = 0.9
NOT_TRUTH = re.compile(r"\b(submi(t|ssions?)|pred(s|ict\w*)?|oof|pseudo\w*|template|dummy)\b")
TRUTH = re.compile(r"train|val|test|label|annot|solution|truth|grad|decision|\bdata\b|full")


def recognise(index: PhotographIndex, grids: Sequence[Grid], options: LabelOptions) -> str:
    images = index.paths
    if options.named_columns and not options.tables:
        raise UserError(f"The column '{options.named_columns[0]}' needs a table: add --labels TABLE.")
    if options.layout is not None:
        _check_choice(options.layout, images, grids)
        return options.layout
    if options.named_columns:
        return PLAIN
    found = [name for name, layout in LAYOUTS.items() if _fits(layout, index, grids)]
    if "messidor" in found and "idrid" in found:  # Messidor's tables have IDRiD's columns too
        found.remove("idrid")
    found = [name for name in found if name not in ONLY_MASKS] or [name for name in found if _has_masks(name, images)]
    if options.tables:
        found = [name for name in found if any(isinstance(source, FromTable) for source in LAYOUTS[name].sources)]
    if len(found) > 1:
        raise UserError(
            f"The folder holds several data sets: {', '.join(found)}. Give each one's own folder, "
            f"or prepare it with --layout {PLAIN} to take the photographs without labels."
        )
    return found[0] if found else FOLDERS if not options.tables and _has_class_folders(images) else PLAIN


def tables_of(source: FromTable, grids: Sequence[Grid]) -> list[Grid]:
    columns = [source.image, *source.fields.values(), *source.also]
    return [
        grid
        for grid in grids
        if has_columns(grid, columns) and re.search(source.named, f"{grid.file.parent.name}/{grid.path}", re.IGNORECASE)
    ]


def stray_tables(grids: Sequence[Grid]) -> list[Grid]:
    """Of the tables that lie in a folder, those with a layout's columns that seem not to hold its true labels.

    Such a table is named like a model's output or, beside one that is named like labels, is all zeros or is not.
    """
    strays = []
    for source in (source for layout in LAYOUTS.values() for source in layout.sources if isinstance(source, FromTable)):
        names = [(grid, " ".join(words(grid.path))) for grid in tables_of(source, grids)]
        strays += [grid for grid, name in names if NOT_TRUTH.search(name)]
        trusted = [grid for grid, name in names if TRUTH.search(name) and grid not in strays]
        trusted = [grid for grid in trusted if not _is_all_zeros(source, grid)]
        strays += [grid for grid, _ in names if trusted and grid not in trusted]
    return strays


def _is_all_zeros(source: FromTable, grid: Grid) -> bool:
    sheet = to_sheet(grid, [source.image, *source.fields.values()])
    cells = [cell for title in source.fields.values() for cell in sheet.cells(sheet.require(title, "--layout"))]
    return len(sheet.rows) > 2 and set(cells) == {"0"} and not source.other_columns_are_labels


def class_folders(images: Sequence[str]) -> list[str | None]:
    """Each one's first folder below its split's, and below any that only wraps them all, as an archive's does."""
    below = list(map(_folders_below_split, images))
    while len({folders[0] for folders in below if folders}) == 1:
        inner = [folders[1] for folders in below if len(folders) > 1]
        if 2 * len(inner) <= len(images) or all(map(NOT_A_CLASS.fullmatch, inner)):
            break
        below = [folders[1:] for folders in below]
    return [folders[0] if folders else None for folders in below]


def has_wrapped_classes(images: Sequence[str]) -> bool:
    """Whether the folders would be taken for classes, were it not for one around them all."""
    wrappers, inner = zip(*(path.partition("/")[::2] for path in images), strict=True)
    return len(set(wrappers)) == 1 and all(inner) and _has_class_folders(inner)


def _folders_below_split(path: str) -> list[str]:
    folders = path.split("/")[:-1]
    splits = [place for place, folder in enumerate(folders) if split_of_path(f"{folder}/")]
    return folders[splits[-1] + 1 :] if splits else folders


def _has_masks(name: str, images: Sequence[str]) -> bool:
    return any(re.search(str(LAYOUTS[name].masks), path, re.IGNORECASE) for path in images)


def _fits(layout: Layout, index: PhotographIndex, grids: Sequence[Grid]) -> bool:
    """The layout's labels are here, and the photographs that they speak of are named as its publisher names them."""
    covered = set()
    for source in _label_sources(layout, index.paths, grids):
        if isinstance(source, FromNames):
            folders = {p.rpartition("/")[0] for p in index.paths if re.search(source.pattern, p, re.IGNORECASE)}
            covered |= {path for path in index.paths if path.rpartition("/")[0] in folders}
        else:
            for sheet in (to_sheet(grid, [source.image, *source.fields.values()]) for grid in tables_of(source, grids)):
                cells = set(sheet.cells(sheet.require(source.image, "--layout")))
                covered |= {path for cell in cells for path in index.named(source.file_name(cell))}
    others = "|".join(filter(None, [layout.masks, layout.ignore])) or "^$"
    covered = {path for path in covered if not re.search(others, path, re.IGNORECASE)}
    signed = sum(bool(re.search(layout.sign, f"{index.home}/{path}", re.IGNORECASE)) for path in covered)
    return signed > MIN_SHARE_WITH_SIGN * len(covered)


def _label_sources(layout: Layout, images: Sequence[str], grids: Sequence[Grid]) -> Iterator[FromTable | FromNames]:
    """Those that are here. Names that give only the patient and the eye don't make a layout that has tasks."""
    needed = {rule.field for rule in layout.tasks.values()}
    for source in layout.sources:
        if isinstance(source, FromNames):
            pattern = re.compile(source.pattern, re.IGNORECASE)
            if needed <= pattern.groupindex.keys() and any(map(pattern.search, images)):
                yield source
        elif tables_of(source, grids):
            yield source


def _has_class_folders(images: Sequence[str]) -> bool:
    classes = Counter(next(iter(_folders_below_split(path)), None) for path in images)
    if None in classes or len(classes) < 2 or all(NOT_A_CLASS.fullmatch(str(name)) for name in classes):
        return False
    if all(map(split_of_path, images)):
        return True
    flat = all(path.count("/") == 1 for path in images)
    return flat and len(classes) <= min(MAX_CLASS_FOLDERS, len(images) / MIN_PER_CLASS_FOLDER)


def _check_choice(name: str, images: Sequence[str], grids: Sequence[Grid]) -> None:
    if name not in LAYOUT_NAMES:
        raise UserError(f"There is no layout '{name}'. The layouts are: {', '.join(LAYOUT_NAMES)}.")
    if name == FOLDERS and not any(class_folders(images)):
        raise UserError("The layout 'folders' needs a folder for each class, and there are none.")
    if name in LAYOUTS and not any(_label_sources(LAYOUTS[name], images, grids)):
        source = LAYOUTS[name].sources[0]
        if isinstance(source, FromNames):
            raise UserError(f"The layout '{name}' needs paths like {source.pattern}")
        columns = ", ".join([source.image, *source.fields.values()])
        raise UserError(f"The layout '{name}' needs a table with the columns {columns}: in the folder, or as --labels.")

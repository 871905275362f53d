"""Which layout a folder has."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from retlab.data.labels.layouts import LAYOUTS, FromNames, FromTable, Layout
from retlab.data.labels.names import split_of_path
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.labels.sheets import has_columns
from retlab.data.labels.tables import Grid
from retlab.errors import UserError

FOLDERS, PLAIN = "folders", "plain"
LAYOUT_NAMES = (*LAYOUTS, FOLDERS, PLAIN)
# Without split folders, more folders than this, or smaller ones, are patients or visits rather than classes.
MAX_CLASS_FOLDERS, MIN_PER_CLASS_FOLDER = 50, 3


def recognise(images: Sequence[str], grids: Sequence[Grid], options: LabelOptions) -> str:
    if options.named_columns and not options.tables:
        raise UserError(f"The column '{options.named_columns[0]}' needs a table: add --labels TABLE.")
    if options.layout is not None:
        _check_choice(options.layout, images, grids)
        return options.layout
    if options.named_columns:
        return PLAIN
    found = [name for name, layout in LAYOUTS.items() if _fits(layout, images, grids)]
    if "messidor" in found and "idrid" in found:  # Messidor's tables have IDRiD's columns too
        found.remove("idrid")
    if options.tables:
        found = [name for name in found if any(isinstance(source, FromTable) for source in LAYOUTS[name].sources)]
    if len(found) > 1:
        raise UserError(
            f"The folder holds several data sets: {', '.join(found)}. Give each one's own folder, "
            f"or prepare it with --layout {PLAIN} to take the photographs without labels."
        )
    return found[0] if found else FOLDERS if not options.tables and _has_class_folders(images) else PLAIN


def tables_of(source: FromTable, grids: Sequence[Grid]) -> list[Grid]:
    return [grid for grid in grids if has_columns(grid, [source.image, *source.fields.values(), *source.also])]


def class_folder(path: str) -> str | None:
    """The folder at the top, or just below a split's folder."""
    folders = path.split("/")[:-1]
    splits = [place for place, folder in enumerate(folders) if split_of_path(f"{folder}/")]
    below = folders[splits[-1] + 1 :] if splits else folders
    return below[0] if below else None


def _fits(layout: Layout, images: Sequence[str], grids: Sequence[Grid]) -> bool:
    return any(re.search(layout.sign, path, re.IGNORECASE) for path in images) and _has_labels(layout, images, grids)


def _has_labels(layout: Layout, images: Sequence[str], grids: Sequence[Grid]) -> bool:
    """Names that give only the patient and the eye don't make a layout that has tasks."""
    needed = {rule.field for rule in layout.tasks.values()}
    for source in layout.sources:
        if isinstance(source, FromNames):
            pattern = re.compile(source.pattern, re.IGNORECASE)
            if needed <= pattern.groupindex.keys() and any(map(pattern.search, images)):
                return True
        elif tables_of(source, grids):
            return True
    return False


def _has_class_folders(images: Sequence[str]) -> bool:
    classes = Counter(map(class_folder, images))
    if None in classes or len(classes) < 2:
        return False
    if all(map(split_of_path, images)):
        return True
    flat = all(path.count("/") == 1 for path in images)
    return flat and len(classes) <= min(MAX_CLASS_FOLDERS, len(images) / MIN_PER_CLASS_FOLDER)


def _check_choice(name: str, images: Sequence[str], grids: Sequence[Grid]) -> None:
    if name not in LAYOUT_NAMES:
        raise UserError(f"There is no layout '{name}'. The layouts are: {', '.join(LAYOUT_NAMES)}.")
    if name == FOLDERS and not any(map(class_folder, images)):
        raise UserError("The layout 'folders' needs a folder for each class, and there are none.")
    if name in LAYOUTS and not _has_labels(LAYOUTS[name], images, grids):
        source = LAYOUTS[name].sources[0]
        if isinstance(source, FromNames):
            raise UserError(f"The layout '{name}' needs paths like {source.pattern}")
        columns = ", ".join([source.image, *source.fields.values()])
        raise UserError(f"The layout '{name}' needs a table with the columns {columns}: in the folder, or as --labels.")

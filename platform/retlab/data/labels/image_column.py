"""Which column of a user's table holds the photographs' file names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retlab.data.labels.matching import PhotographIndex
from retlab.data.labels.names import whole_number, without_suffix, words
from retlab.data.labels.sheets import Sheet
from retlab.errors import UserError, some_of

IMAGE_WORDS = {"image", "images", "img", "file", "filename", "filepath", "path", "photo", "photograph", "fundus"}
NAME_WORDS = IMAGE_WORDS | {"id", "name", "no", "nr", "number", "code", "imageid", "imagename", "imgname"}


def find_image_column(sheet: Sheet, index: PhotographIndex, title: str | None, taken: Iterable[str]) -> int | None:
    """The column with this title, or else that which names most photographs and isn't `taken` for something else.

    None for a sheet that is about other things.
    """
    if not title:
        column = _likeliest_column(sheet, index, {sheet.find([name]) for name in taken})
    elif sheet.grid.sheet and sheet.find([title]) is None:
        column = None
    else:
        column = sheet.require(title, "--image-column")
    if column is None or not _named_photographs(sheet, column, index):
        return None
    _refuse_rows_above_the_header(sheet, column, index)
    return column


def no_image_column(sheets: Sequence[Sheet], index: PhotographIndex, title: str | None) -> UserError:
    """Quotes the table beside the folder, so that the user sees how their names differ."""
    photographs = f"a photograph in the folder, such as {some_of(index.paths, 3)}"
    for sheet in sheets:
        if title and (column := sheet.find([title])) is not None:
            cell = next(filter(None, sheet.cells(column)), "")
            return UserError(
                f"In {sheet.name}, the column '{sheet.header[column]}' has cells such as \"{cell}\", and none names "
                f"{photographs}. Check the folder, or make the cells match the file names."
            )
    number, row = sheets[0].rows[0]
    cells = some_of(f'"{cell[:60]}"' for cell in row if cell)
    return UserError(
        f"No column of {sheets[0].grid.file.name} names {photographs}. Its row {number} has {cells}. "
        "Check the folder and the table, or name the column with --image-column. "
        "If it has a row for each patient, give --right-label and --left-label."
    )


def _named_photographs(sheet: Sheet, column: int, index: PhotographIndex) -> int:
    return len({named[0] for cell in set(sheet.cells(column)) if cell and (named := index.named(cell))})


def _likeliest_column(sheet: Sheet, index: PhotographIndex, taken: set[int | None]) -> int | None:
    columns = [column for column in range(len(sheet.header)) if column not in taken]
    titled = [column for column in columns if _is_titled_as_images(sheet, column)]
    # Where photographs are numbered, ages, scores and row numbers match some of them by chance.
    columns = [column for column in columns if _holds_file_names(sheet.cells(column))] or columns
    counts = {}
    for column in columns:
        count = _named_photographs(sheet, column, index)
        if count and (column in titled or not _matches_by_chance(sheet, column, index, titled)):
            counts[column] = count
    if not counts:
        return None

    most = max(counts.values())
    rivals = [column for column, count in counts.items() if 2 * count > most]
    if any(counts[column] == most for column in rivals if column in titled):
        rivals = [column for column in rivals if column in titled]
    rivals = [column for column in rivals if sheet.header[column]] or rivals
    first, *others = ([index.named(cell) for cell in sheet.cells(column)] for column in rivals)
    if any(other != first for other in others):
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

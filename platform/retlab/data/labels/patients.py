"""Whose photograph each one is, by a table's column or by its file name. An unknown patient stays None."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from retlab.data.labels.codes import NOT_AVAILABLE
from retlab.data.labels.entries import Entry
from retlab.data.labels.names import split_of_path, whole_number
from retlab.data.labels.values import Column, commonest_spellings
from retlab.errors import UserError

NOBODY = re.compile(
    r"(?i)\W*|none|nil|unk(nown)?|missing|anon(ymous|ymi[sz]ed)?|tb[cd]|x{2,}|no id|not [a-z]+|-\d+"
    r"|unbekannt|inconnue?|desconocid[oa]|未知|不明"
)
# `10_left`, `P001-OD` or `RET002OS`: one ID, and then the eye. A DICOM file's header knows better.
ID_AND_EYE = r"(^|/)(?P<patient>[a-z]*[-_ ]?\d+)[-_ ]?(?P<eye>left|right|os|od|le|re|l|r)([-_ ]?\d)?\.(?!dcm|dic)\w+$"


def spelling_of(patient_id: str) -> tuple[str, ...]:
    """Its words and numbers, without case, punctuation or leading zeros."""
    return tuple(re.findall(r"[1-9]\d*|0(?!\d)|[^\W\d_]+", patient_id.casefold()))


def read_patients(column: Column) -> list[str | None]:
    """IDs that differ only in case, punctuation or leading zeros are one patient, which can never let one leak."""
    cells = [whole_number(cell) for cell in column.cells]
    if rounded := next((cell for cell in cells if re.fullmatch(r"\d[.,]\d{1,6}E\+\d+", cell)), None):
        raise column.refusal(rounded, "has lost digits to a spreadsheet. Export that column as text.")
    absent = NOT_AVAILABLE | {text.casefold() for text in column.missing if not text.isdecimal()}  # 9 may be a patient
    known = Counter(cell for cell in cells if cell.casefold() not in absent and not NOBODY.fullmatch(cell))
    usual = commonest_spellings(known, spelling_of)
    if other := next((cell for cell in usual if usual[cell] != cell), None):
        column.notes.append(f"IDs that are spelt as alike as '{other}' and '{usual[other]}' count as one patient.")
    return [usual.get(cell) for cell in cells]


def patients_in_names(paths: Sequence[str], pattern: str | None, notes: list[str]) -> list[Entry]:
    """Without a pattern, only where every name is an ID and an eye, and no folder could be the patient instead."""
    try:
        compiled = re.compile(pattern or ID_AND_EYE, re.IGNORECASE)
    except re.error as error:
        raise UserError(f"--patient-pattern {pattern} isn't a regular expression: {error}.") from error
    found = {path: match for path in paths if (match := compiled.search(path))}
    if pattern and not found:
        raise UserError(f"--patient-pattern {pattern} fits no photograph's path, such as {paths[0]}.")
    if pattern is None:
        eyes = Counter(patient for patient, _ in {(match["patient"], match["eye"]) for match in found.values()})
        folders = {tuple(name for name in path.split("/")[:-1] if not split_of_path(f"{name}/")) for path in paths}
        if len(found) < len(paths) or len(folders) > 1 or max(eyes.values()) < 2:
            return []
    fields = {path: match.groupdict("") or {"patient": match[bool(compiled.groups)]} for path, match in found.items()}
    path = next(iter(fields))
    notes.append(
        f"Patients come from the file names: {path} is of patient '{fields[path].get('patient')}'. "
        "--patient names a column instead, and --patient-pattern another part of the name."
    )
    return [Entry(path, "its name", said, priority=9) for path, said in fields.items()]

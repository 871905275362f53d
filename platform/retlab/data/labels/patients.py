"""Whose photograph each one is, by a table's column or by its path. An unknown patient stays None."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from retlab.data.labels.codes import NOT_AVAILABLE
from retlab.data.labels.names import (
    EYES,
    Spelling,
    spelling_of,
    split_of_path,
    whole_number,
    without_leading_zeros,
    without_suffix,
)
from retlab.data.labels.values import Column, commonest_spellings
from retlab.data.labels.visits import DATE, NUMBERED_VISIT, Readings
from retlab.errors import UserError

NOBODY = re.compile(
    r"(?i)\W*|none|nil|unk(nown)?|missing|anon(ymous|ymi[sz]ed)?|tb[cd]|x{2,}|no id|not [a-z]+|-\d+"
    r"|unbekannt|inconnue?|desconocid[oa]|未知|不明"
)
# `10_left`, `P001-OD` or `RET002OS`: one ID, and then the eye. A DICOM file's header knows better.
ID_AND_EYE = r"(^|/)(?P<patient>[a-z]*[-_ ]?\d+)[-_ ]?(?P<eye>left|right|os|od|le|re|l|r)([-_ ]?\d)?\.(?!dcm|dic)\w+$"

TOKEN = re.compile(r"\d+|[^\W\d_]+")
# The surest spellings come first: a lone letter may be an initial, and `re` may begin `re-take`.
EYE_SPELLINGS = ("right|left|od|os", "re|le|rt|lt|oi|oe|og", "r|l")
EYE_WORDS = [re.compile(rf"(?<![^\W\d_])(?:eye)?({spellings})(?:eye)?(?![^\W\d_])") for spellings in EYE_SPELLINGS]
OTHER_EYES = {"rt": "right"} | dict.fromkeys(("lt", "oi", "oe", "og"), "left")
PATIENT_WORD = re.compile(r"|patient(id)?|pat|pt|subject|subj?|participant|case|id|mrn|no|nr")
BATCH = re.compile(r"(?<![a-z])(batch|site|clinic|cent(er|re)|camera|part|year|month|week)[-_ ]?\d+")
CAMERA_NAME = re.compile(r"(^|/)(img|image|dsc[nf]?)[-_ ]?\d+[^/]*$", re.IGNORECASE)
NEARLY_AS_GOOD = 0.9


class Sitter(NamedTuple):
    """Whom a photograph's path names."""

    patient: Spelling
    eye: str | None
    rest: str  # the path without the patient's ID, which may still name a visit


class Position(NamedTuple):
    """Where in a path an ID stands."""

    in_file_name: bool  # counted from the start of the file's name, and not of the whole path
    numbers_before: int  # apart from dates, visits, months and batches
    prefix: str  # letters before it that the table's IDs lack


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


def patients_in_names(paths: Sequence[str], pattern: str | None, notes: list[str]) -> dict[str, dict[str, str]]:
    """By path, the patient and any other field that the pattern names.

    Without a pattern, only where every name is an ID and an eye, and no folder could be the patient instead.
    """
    found = _fields_by_pattern(paths, pattern or ID_AND_EYE)
    if pattern and not found:
        raise UserError(f"--patient-pattern {pattern} fits no photograph's path, such as {paths[0]}.")
    if pattern is None:
        eyes = Counter(patient for patient, _ in {(fields["patient"], fields["eye"]) for fields in found.values()})
        folders = {tuple(name for name in path.split("/")[:-1] if not split_of_path(f"{name}/")) for path in paths}
        if len(found) < len(paths) or len(folders) > 1 or max(eyes.values()) < 2:
            return {}
    example = next(iter(found))
    notes.append(
        f"Patients come from the file names: {example} is of patient '{found[example].get('patient')}'. "
        "--patient names a column instead, and --patient-pattern another part of the name."
    )
    return found


def find_sitters(paths: Sequence[str], patients: Collection[Spelling], pattern: str | None) -> dict[str, Sitter]:
    """The photographs whose paths name one of a table's `patients`.

    A path may hold several numbers, as `2/007_OD_1.jpg` does. The ID's position is the one that, over all paths,
    gives the most eyes. So a photograph of a patient who isn't in the table never goes to patient 1 or 2.
    """
    if pattern:
        return _sitters_by_pattern(paths, patients, pattern)
    ids = _with_and_without_prefix(patients)
    by_position: dict[Position, dict[str, Sitter]] = defaultdict(dict)
    for path in paths:
        for position, sitter in _mentions(without_suffix(path).casefold(), ids):
            by_position[position].setdefault(path, sitter)
    readings = sorted((by_position[position] for position in sorted(by_position)), key=_eye_count, reverse=True)
    best, *others = readings or [{}]
    for other in others:
        differing = [path for path, sitter in other.items() if path not in best or best[path].patient != sitter.patient]
        if 2 * len(differing) >= len(other) and _eye_count(other) >= NEARLY_AS_GOOD * _eye_count(best) > 0:
            raise _unclear_id(differing[0])
    has_no_pair = _eye_count(best) == len({sitter.patient for sitter in best.values()})
    if best and has_no_pair and all(map(CAMERA_NAME.search, best)) and not any("/" in path for path in best):
        raise _unclear_id(next(iter(best)))  # the numbers seem to be the camera's own
    return best


def eye_in(text: str) -> str | None:
    """The eye that a cell or a path names. None if it names neither, or both."""
    for words in EYE_WORDS:
        by_part = [{(EYES | OTHER_EYES)[word] for word in words.findall(part)} for part in text.casefold().split("/")]
        eyes = {eye for named in by_part if len(named) == 1 for eye in named}  # a folder `OD and OS` tells nothing
        if eyes:
            return eyes.pop() if len(eyes) == 1 else None
    return None


def _fields_by_pattern(paths: Sequence[str], pattern: str) -> dict[str, dict[str, str]]:
    """Its named groups. Without any, the patient is its first group, or all that it matches."""
    try:
        compiled = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise UserError(f"--patient-pattern {pattern} isn't a regular expression: {error}.") from error
    matches = {path: match for path in paths if (match := compiled.search(path))}
    return {path: match.groupdict("") or {"patient": match[bool(compiled.groups)]} for path, match in matches.items()}


def _sitters_by_pattern(paths: Sequence[str], patients: Collection[Spelling], pattern: str) -> dict[str, Sitter]:
    ids, sitters = _with_and_without_prefix(patients), {}
    for path, fields in _fields_by_pattern(paths, pattern).items():
        if patient := ids.get(spelling_of(fields.get("patient") or "")):
            rest = without_suffix(path).replace(fields["patient"], " ", 1)
            sitters[path] = Sitter(patient, eye_in(fields.get("eye") or rest), fields.get("visit") or rest)
    return sitters


def _with_and_without_prefix(patients: Collection[Spelling]) -> dict[Spelling, Spelling]:
    """Each way to write an ID. Where all begin with the same letters, as P007 and P008 do, a path may omit those."""
    ids = {patient: patient for patient in patients}
    share_a_prefix = len({patient[0] for patient in ids}) == 1 and all(id_[0].isalpha() and id_[1:] for id_ in ids)
    return ids | {patient[1:]: patient for patient in patients if share_a_prefix}


def _mentions(path: str, ids: Mapping[Spelling, Spelling]) -> Iterator[tuple[Position, Sitter]]:
    """Each run of a path's words and numbers that is an ID. Of those that start together, the longest is first."""
    dates = [found for found in DATE.finditer(path) if Readings.of(found[0]).dates]
    asides = [*dates, *NUMBERED_VISIT.finditer(path), *BATCH.finditer(path)]
    aside_spans = [range(*found.span()) for found in asides if spelling_of(found[0]) not in ids]
    tokens = list(TOKEN.finditer(path))
    words = tuple(without_leading_zeros(token[0]) for token in tokens)
    is_aside = [any(token.start() in span for span in aside_spans) for token in tokens]
    numbers = [
        token.start() for token, aside in zip(tokens, is_aside, strict=True) if token[0].isdecimal() and not aside
    ]
    name_start = path.rfind("/") + 1

    for first in range(len(tokens)):
        for last in reversed(range(first, len(tokens))):
            patient = ids.get(words[first : last + 1])
            if patient is None or all(is_aside[first : last + 1]):
                continue
            start, end = tokens[first].start(), tokens[last].end()
            before, after = path[:start], path[end:]
            prefix = _prefix(before, is_whole_id=patient == words[first : last + 1])
            runs_on = after[:1].isalnum() and not is_aside[last + 1] and not eye_in(words[last + 1])  # as 7b does
            if prefix is None or runs_on:
                continue
            sitter = Sitter(patient, eye_in(f"{before} {after}"), f"{before} {after}")
            yield Position(False, sum(number < start for number in numbers), prefix), sitter
            if start >= name_start:
                yield Position(True, sum(name_start <= number < start for number in numbers), prefix), sitter


def _prefix(before: str, is_whole_id: bool) -> str | None:
    """The letters before an ID that may be part of another. None where they are: `C-7` isn't the table's `P7`."""
    letters = re.findall(r"([^\W\d_]*)$" if is_whole_id else r"([^\W\d_]*)[-_ ]?$", before)[0]
    if PATIENT_WORD.fullmatch(letters) or eye_in(letters) or (is_whole_id and letters == "p"):
        return ""
    return letters if is_whole_id else None


def _eye_count(sitters: Mapping[str, Sitter]) -> int:
    return len({(sitter.patient, sitter.eye) for sitter in sitters.values() if sitter.eye})


def _unclear_id(path: str) -> UserError:
    return UserError(
        f"It isn't clear which part of {path} is the patient's ID. Say so with --patient-pattern: "
        "'^([^/]+)/' takes the top folder, and '(\\d+)_[^/]*$' the first number of the file's name."
    )

"""One study's labels twice: as a clean table, and as a clinic would type them."""

import csv
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl

SPELLINGS = {
    "none": ["No DR", "Normal", "nil", "no dr "],
    "mild": ["Mild", "mild NPDR"],
    "moderate": ["Mod NPDR", "Moderate NPDR"],
    "severe": ["Severe", "Sev. NPDR", "sévère"],
}
UNGRADED = "poor view"
GRADERS = [["Dr. Lee", "dr lee"], ["Okafor", "OKAFOR"], ["Müller"]]
NAMINGS = ["P{patient:04}_{day:%Y%m%d}_{OD}", "{patient}/{day:%Y-%m-%d}/{right} eye", "{day:%d-%m-%Y} {patient:03}{R}"]
EYE_NAMES = {"right": {"OD": "OD", "right": "Right", "R": "RE"}, "left": {"OD": "os", "right": "left", "R": "L"}}
DATE_FORMATS = ["%d/%m/%Y", "%Y-%m-%d", "%d %b %Y", "%d.%m.%y"]
TYPED_OPTIONS = {"right_label": "DR (OD)", "left_label": "DR (OS)", "grader": "Graded by", "visit": "Seen on"}
TYPED_OPTIONS |= {"patient": "Hosp. no", "label": "diagnosis", "keep": "age"}
CLEAN_OPTIONS = {"label": "diagnosis", "visit": "visit", "keep": "age"}
RULE = "diagnosis in moderate,severe"


@dataclass(frozen=True)
class Visit:
    patient: int
    day: date
    age: int
    diagnoses: dict[str, str]  # by eye

    def path(self, eye):
        return NAMINGS[self.patient % 3].format(patient=self.patient, day=self.day, **EYE_NAMES[eye]) + ".jpg"


def write_clean(file, visits):
    rows = [
        [visit.path(eye), visit.patient, eye, visit.day, visit.age, diagnosis]
        for visit in visits
        for eye, diagnosis in visit.diagnoses.items()
    ]
    with open(file, "w", newline="") as stream:
        csv.writer(stream).writerows([["image", "patient", "eye", "visit", "age", "diagnosis"], *rows])
    return file


def write_typed(file, visits):
    """A row for each visit and grader, in no order. At most one of the three graders errs on an eye."""
    random, rows = np.random.default_rng(0), []

    def typed(diagnosis, errs):
        if errs:
            return random.choice([UNGRADED, *(spellings[0] for spellings in SPELLINGS.values())]).item()
        return random.choice(SPELLINGS[diagnosis]).item()

    for visit in visits:
        erring = {eye: random.integers(5) for eye in EYE_NAMES}
        for place, names in enumerate(GRADERS):
            day = visit.day.strftime(random.choice(DATE_FORMATS)) if place else visit.day
            eyes = [typed(visit.diagnoses[eye], erring[eye] == place) for eye in EYE_NAMES]
            rows.append([visit.patient, day, f"{visit.age} yrs", random.choice(names).item(), *eyes, "seen, ok"])
    rows = [rows[place] for place in random.permutation(len(rows))]
    header = ["Hosp. no", "Seen on", "Age", "Graded by", "DR (OD)", "DR (OS)", "Notes"]
    _save(file, [["Retinopathy screening audit"], [], header, *rows[:9], [], *rows[9:]])
    return file


def complete_map(values, file):
    """As a user does with `values.csv`, in a spreadsheet."""
    classes = {spelling.strip(): name for name, spellings in SPELLINGS.items() for spelling in spellings}
    header, *rows = csv.reader(Path(values).read_text(encoding="utf-8").splitlines())
    for row in rows:
        row[2] = classes.get(row[1], "") if row[0] == "diagnosis" else row[2]
    _save(file, [header, *rows])
    return file


def _save(file, rows):
    if file.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    else:
        with open(file, "w", newline="", encoding="utf-8-sig") as stream:
            csv.writer(stream, delimiter=";").writerows(rows)

"""A study's Table 1: who is in each cohort. It lists no measurement of one patient, and no count of a few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from retlab.clinical.cohorts import CROSS_VALIDATION, ScoredCohort, describing_columns
from retlab.clinical.findings import StudyFindings
from retlab.clinical.outcomes import class_titles
from retlab.evaluation.subgroups import SMALLEST_CELL, UNKNOWN, is_quantity, subgroups
from retlab.reports.formats import percent

Line = tuple[str, str]  # a row's name, and its cell for one cohort
FEW = f"fewer than {SMALLEST_CELL} patients"


def cohort_table(findings: StudyFindings) -> list[list[str]]:
    """A header, and a column for each cohort. Each cell says whether it counts patients or photographs."""
    cohorts = [assessment.cohort for assessment in findings.tests]
    if findings.development and cohorts[0].role != CROSS_VALIDATION:
        cohorts.insert(0, findings.development)
    columns = [dict(_outcome_lines(cohort)) for cohort in cohorts]

    described = [name for cohort in cohorts for name in describing_columns(cohort.dataset, cohort.task)]
    for name in dict.fromkeys([*described, *(findings.settings.report.subgroups or ())]):
        for cohort, column in zip(cohorts, columns, strict=True):
            column.update(_column_lines(cohort, name) if name in cohort.dataset.label_columns else ())

    names = list(dict.fromkeys(name for column in columns for name in column))
    topics = [_topic(name) for name in names]
    names.sort(key=lambda name: topics.index(_topic(name)))  # a site that only a later cohort has joins the others
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    return [["", *(cohort.title for cohort in cohorts)], *rows]


def _outcome_lines(cohort: ScoredCohort) -> Iterator[Line]:
    task, truth, headcount = cohort.task, cohort.truth, cohort.headcount
    yield "Photographs", str(headcount.photographs)
    yield "Patients", str(headcount.patients or UNKNOWN)
    if headcount.visits:
        yield "Visits", str(headcount.visits)
    if headcount.patients and headcount.without_patient:
        yield "Photographs with no patient ID", str(headcount.without_patient)
    if task.kind == "regression":
        yield f"{task.name}, median (quartiles)", _spread(truth[:, 0].tolist(), "photographs", len(set(cohort.units)))
    for index, title in enumerate(class_titles(task)):
        labels, wanted = (truth[:, index], 1) if task.kind == "multilabel" else (truth[:, 0], index)
        yield title, _share(np.sum(labels == wanted), np.sum(~np.isnan(labels)), "photographs")
    patients = cohort.dataset.manifest["patient"].to_pylist()
    for outcome in cohort.outcomes if task.kind != "regression" else ():
        if len(merged := outcome.merged(patients, worst=True)):
            yield f"{outcome.name}, in any photograph", _share(merged.truth.sum(), len(merged), "patients")
    yield "Flagged as ungradable", _share(cohort.ungradable.sum(), headcount.photographs, "photographs")


def _column_lines(cohort: ScoredCohort, column: str) -> Iterator[Line]:
    """What is the same in all of a patient's photographs, such as the sex, is counted once for each patient."""
    manifest, rows = cohort.dataset.manifest, cohort.rows.tolist()
    if is_numeric := is_quantity(cohort.dataset, column):
        by_row = dict(enumerate(manifest[column].to_pylist()))
    else:
        groups = subgroups(cohort.dataset, [column]).items()
        by_row = {int(row): name for (_, name), members in groups if name != UNKNOWN for row in np.flatnonzero(members)}
    # A photograph with no patient ID stands for a patient of its own.
    patients = [patient or row for row, patient in zip(rows, manifest["patient"].take(rows).to_pylist(), strict=True)]
    pairs = [(patient, by_row.get(row)) for patient, row in zip(patients, rows, strict=True)]

    known = {(patient, value) for patient, value in pairs if value is not None}
    of_patient = dict(known)
    unit = "patients" if cohort.headcount.patients and len(of_patient) == len(known) else "photographs"
    if unit == "patients":
        pairs = [(patient, of_patient.get(patient)) for patient in dict.fromkeys(patients)]
    counts = Counter(value for _, value in pairs)
    people = Counter(value for _, value in set(pairs))

    if is_numeric:
        measured = [value for _, value in pairs if value is not None]
        yield f"{column}, median (quartiles)", _spread(measured, unit, len(of_patient))
    for name in () if is_numeric else dict.fromkeys(by_row.values()):
        if counts[name]:
            yield f"{column}: {name}", _share(counts[name], len(pairs), unit) if people[name] >= SMALLEST_CELL else FEW
    if counts[None]:
        yield f"{column}: {UNKNOWN}", _share(counts[None], len(pairs), unit)


def _share(count: Any, total: Any, unit: str) -> str:
    return f"{count:.0f} ({percent(count / total)} of {total} {unit})" if total else "not labelled"


def _spread(values: Sequence[float], unit: str, patients: int) -> str:
    if patients < SMALLEST_CELL:
        return FEW
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.4g} ({low:.4g} to {high:.4g}), of {len(values)} {unit}"


def _topic(name: str) -> str:
    return name.partition(": ")[0].removesuffix(", median (quartiles)")

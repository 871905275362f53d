"""What a reader must know beside the scores: who was scored, exposure in pre-training, the audit, and few cases."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from retlab.data.dataset import Dataset
from retlab.data.provenance import Provenance
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.encoders.origin import Origin
from retlab.errors import some_of
from retlab.evaluation.cohorts import Cohort, CohortPlan
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.scoring import Scores, predictions_by_fit
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.small_samples import CaseCounts

PATHS_READ = 1000
AUDIT_FINDINGS = ("duplicate", "conflicting-labels", "split-leak", "patient-leak", "blank", "unreadable")


@dataclass(frozen=True)
class Headcount:
    """Some photographs, and as many of their patients as the manifest names."""

    photographs: int
    patients: int | None  # None where it names none
    without_patient: int
    visits: int | None = None  # of those patients, where the dataset has visits

    @classmethod
    def of(cls, dataset: Dataset, rows: Indices) -> Headcount:
        patients, visits = dataset.manifest["patient"].to_pylist(), dataset.visits
        named = [row for row in rows if patients[row]]
        patient_count = len({patients[row] for row in named})
        visit_count = len({(patients[row], visits[row]) for row in named}) if dataset.has_visits else 0
        return cls(len(rows), patient_count or None, len(rows) - len(named), visit_count or None)

    def __str__(self) -> str:
        if not self.patients:
            return f"{self.photographs} photographs with no patient ID"
        people = f"{self.patients} patients at {self.visits} visits" if self.visits else f"{self.patients} patients"
        if not self.without_patient:
            return f"{self.photographs} photographs of {people}"
        named = f"{self.photographs - self.without_patient} of {people}"
        return f"{self.photographs} photographs: {named}, and {self.without_patient} with no patient ID"


def exposure_warnings(plan: CohortPlan, encoder: str, origin: Origin) -> Iterator[str]:
    return provenance_warnings(plan, f"'{encoder}'", origin.provenance, plan.settings.separate_patient_ids)


def provenance_warnings(
    plan: CohortPlan, who: str, provenance: Provenance, separate_patient_ids: bool
) -> Iterator[str]:
    """What an encoder or a model may have seen of the photographs that are scored, and what can't be checked."""
    for name, dataset in plan.datasets.items():
        tested = plan.rows(name, tested_only=True)
        if not len(tested):
            continue
        if dataset.layout in provenance.public_sets:
            yield f"The pre-training of {who} included {name}, so its scores there may be too high."
        elif public := _suggested(dataset, provenance.public_sets):
            yield (
                f"The pre-training of {who} included {public}. If {name} comes from it, as its layout or names "
                "suggest, the scores there may be too high."
            )
        if seen := provenance.seen_in(dataset, separate_patient_ids)[tested].sum():
            yield (
                f"The pre-training of {who} saw {seen} of the {len(tested)} scored photographs of {name}, "
                "or another of the same patient, without labels."
            )
    for gap in provenance.unchecked(list(plan.datasets.values()), separate_patient_ids):
        yield f"Not checked: {who} {gap}. If any are scored here, the scores may be too high."


def _suggested(dataset: Dataset, public: Sequence[str]) -> str | None:
    """The first public set that the layout, the dataset's name or a path spells, as `my_ODIR-5K` and `IDRiD_01` do."""
    paths = dataset.manifest["path"].to_pylist()
    texts = [dataset.layout, dataset.name, *paths[:: 1 + len(paths) // PATHS_READ]]
    plain = unicodedata.normalize("NFKD", "\n".join(texts)).encode("ascii", "ignore").decode()
    for name in public:
        spelt = "[-_ ]?".join(re.findall(r"[^\W_]", name))
        word = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{spelt})(?![a-z])"  # a short name must stand alone
        if re.search(word if len(name) < 5 else f"(?i){spelt}", plain):
            return name
    return None


def audit_warnings(plan: CohortPlan) -> Iterator[str]:
    """What `prepare` found in each dataset that bears on the scores."""
    for name, dataset in plan.datasets.items():
        shortcuts, problems = dataset.record.details["shortcuts"], dataset.record.details["problems"]
        tasks = [cohort.task for cohort in plan.cohorts if name in cohort.scored_on]
        labels = {label for task in tasks for label in (task.name, *task.columns)}
        for label, finding in shortcuts.items():
            if label in labels:
                yield f"{name} has a camera shortcut: {finding}."
        if findings := [f"{problems[kind]} {kind}" for kind in AUDIT_FINDINGS if kind in problems]:
            yield f"The audit of {name} found: {', '.join(findings)}."

        used = Headcount.of(dataset, plan.rows(name))
        risk = "If two of them show one person, scores may be too high and intervals too narrow."
        if used.without_patient and not used.patients:
            yield f"{name} has no patient IDs, so each photograph is taken for a person. {risk}"
        elif used.without_patient:
            yield f"{name} has no patient ID for {used.without_patient} of its {used.photographs} photographs. {risk}"

    scored = {
        name: set(dataset.manifest["fingerprint"].take(plan.rows(name, tested_only=True)).to_pylist())
        for name, dataset in plan.datasets.items()
    }
    for first, second in itertools.combinations(scored, 2):
        if shared := len(scored[first] & scored[second]):
            yield f"{shared} photographs are scored in both {first} and {second}, so those results aren't independent."


def small_sample_warnings(
    plan: Plan, scores: Mapping[Cell, Scores], predictions: Mapping[Cell, pa.Table]
) -> Iterator[str]:
    """Each kind of warning comes once for a dataset, and names the tasks that it is about."""
    for name in plan.datasets:
        cells = [cell for cell in scores if cell.dataset == name]
        cases = {plan.cohort_of(cell).task: scores[cell].cases for cell in cells}
        rare = {task.name: _rare_classes(task, counts) for task, counts in cases.items()}
        if listed := [f"in {task} only {some_of(classes)}" for task, classes in rare.items() if classes]:
            yield f"{name}: few cases are scored, so chance weighs heavily: {'; '.join(listed)}."

        calibrated = [cell for cell in cells if not cell.is_external and plan.cohort_of(cell).task.kind != "regression"]
        fits = [(cell.task, fit) for cell in calibrated for fit in predictions_by_fit(predictions[cell])]
        if unscaled := [task for task, fit in fits if fit.temperature == 1]:
            yield (
                f"{name}, {some_of(dict.fromkeys(unscaled))}: {len(unscaled)} of {len(fits)} fits have no fitted "
                "temperature, so their probabilities are not calibrated. Their validation photographs held one class, "
                "or no mistake."
            )

        binary = [cohort for cohort in plan.cohorts if cohort.dataset == name and cohort.task.kind == "binary"]
        if unsure := [cohort for cohort in binary if _fewest_negatives(cohort) < LEAST_CASES]:
            yield (
                f"{name}, {some_of(cohort.task.name for cohort in unsure)}: a validation part has only "
                f"{min(map(_fewest_negatives, unsure))} negative photographs, so the threshold may miss its "
                f"{100 * unsure[0].specificity:g}% specificity by far."
            )


def _rare_classes(task: Task, cases: CaseCounts) -> list[str]:
    counts = [*cases.negative, *cases.positive] if task.kind == "binary" else cases.positive
    by_class = zip(task.classes, counts, strict=False)  # a regression has no classes
    return [f"{round(count)} of '{name}'" for name, count in by_class if 0 < count < LEAST_CASES]


def _fewest_negatives(cohort: Cohort) -> int:
    return min(int((cohort.targets[fold.val] == 0).sum()) for fold in cohort.splits.folds)

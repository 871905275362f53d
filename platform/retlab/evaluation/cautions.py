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
from retlab.encoders.origin import Origin
from retlab.errors import some_of
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.scoring import Scores, predictions_by_fit
from retlab.stats.bootstrap import LEAST_CASES

PATHS_READ = 1000
AUDIT_FINDINGS = ("duplicate", "conflicting-labels", "split-leak", "patient-leak", "blank", "unreadable")


@dataclass(frozen=True)
class Headcount:
    """Some photographs, and as many of their patients as the manifest names."""

    photographs: int
    patients: int | None  # None where it names none
    without_patient: int

    @classmethod
    def of(cls, dataset: Dataset, rows: Indices) -> Headcount:
        named = [patient for patient in dataset.manifest["patient"].take(rows).to_pylist() if patient]
        return cls(len(rows), len(set(named)) or None, len(rows) - len(named))

    def __str__(self) -> str:
        if not self.patients:
            return f"{self.photographs} photographs with no patient ID"
        if not self.without_patient:
            return f"{self.photographs} photographs of {self.patients} patients"
        named = f"{self.photographs - self.without_patient} of {self.patients} patients"
        return f"{self.photographs} photographs: {named}, and {self.without_patient} with no patient ID"


def exposure_warnings(plan: Plan, encoder: str, origin: Origin) -> Iterator[str]:
    return provenance_warnings(plan, f"'{encoder}'", origin.provenance, plan.settings.separate_patient_ids)


def provenance_warnings(plan: Plan, who: str, provenance: Provenance, separate_patient_ids: bool) -> Iterator[str]:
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


def audit_warnings(plan: Plan) -> Iterator[str]:
    for name, dataset in plan.datasets.items():
        details = dataset.record.details
        asked = [cohort.task for cohort in plan.cohorts if name in cohort.scored_on]
        for task, finding in details["shortcuts"].items():
            if any(task in (other.name, *other.columns) for other in asked):
                yield f"{name} has a camera shortcut: {finding}."
        if found := [f"{details['problems'][kind]} {kind}" for kind in AUDIT_FINDINGS if kind in details["problems"]]:
            yield f"The audit of {name} found: {', '.join(found)}."
        used = Headcount.of(dataset, plan.rows(name))
        risk = "If two of them show one person, scores may be too high and intervals too narrow."
        if used.without_patient and not used.patients:
            yield f"{name} has no patient IDs, so each photograph is taken for a person. {risk}"
        elif used.without_patient:
            yield f"{name} has no patient ID for {used.without_patient} of its {used.photographs} photographs. {risk}"
    scored = {name: one.manifest["fingerprint"].take(plan.rows(name, True)) for name, one in plan.datasets.items()}
    for first, second in itertools.combinations(scored, 2):
        if shared := len(set(scored[first].to_pylist()) & set(scored[second].to_pylist())):
            yield f"{shared} photographs are scored in both {first} and {second}, so those results aren't independent."


def small_sample_warnings(
    plan: Plan, scores: Mapping[Cell, Scores], predictions: Mapping[Cell, pa.Table]
) -> Iterator[str]:
    for cohort in plan.cohorts:
        task, cells = cohort.task, [cell for cell in scores if plan.cohort_of(cell) is cohort]
        for dataset, cases in {cell.dataset: scores[cell].cases for cell in cells}.items():
            counts = [*cases.negative, *cases.positive] if task.kind == "binary" else cases.positive
            by_class = zip(task.classes, counts, strict=False)
            if rare := [f"{round(count)} of '{name}'" for name, count in by_class if 0 < count < LEAST_CASES]:
                yield f"{dataset}, {task.name}: few cases are scored, only {some_of(rare)}, so chance weighs heavily."
        if task.kind == "regression":
            continue
        fits = [fit for cell in cells if not cell.is_external for fit in predictions_by_fit(predictions[cell])]
        if unscaled := sum(fit.temperature == 1 for fit in fits):
            yield (
                f"{cohort.dataset}, {task.name}: {unscaled} of {len(fits)} fits have no fitted temperature, so their "
                "probabilities are not calibrated. Their validation photographs held one class, or no mistake."
            )
        negatives = min(int((cohort.targets[fold.val] == 0).sum()) for fold in cohort.splits.folds)
        if task.kind == "binary" and negatives < LEAST_CASES:
            yield (
                f"{cohort.dataset}, {task.name}: a validation part has only {negatives} negative photographs, so the "
                f"threshold may miss its {100 * cohort.specificity:g}% specificity by far."
            )

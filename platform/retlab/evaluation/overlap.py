"""Keeping whoever was trained on out of the scores: by an encoder's provenance, and between datasets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from retlab.config.evaluation import OverlapSettings
from retlab.data.dataset import Dataset
from retlab.data.provenance import Provenance, describe_photographs
from retlab.data.read_plan import Indices
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cohorts import Cohort, CohortPlan
from retlab.io.migrations import keeps_its_photographs
from retlab.io.records import Record, fingerprint

SAME_IDS = "If the sources number their patients apart, add --set separate_patient_ids=true."
WITHOUT_LABELS = "To score those that it saw without labels all the same, add --set allow_pretraining_overlap=true."


class Overlap:
    """Finds the photographs that mustn't be scored, and keeps count of them for the report."""

    def __init__(self, settings: OverlapSettings, earlier: Record | None) -> None:
        """`earlier` is the record of the job that is being resumed, if there is one."""
        is_settled = keeps_its_photographs(earlier)
        self.separate_patient_ids = settings.separate_patient_ids or is_settled
        self.allow_pretraining_overlap = settings.allow_pretraining_overlap or is_settled
        self.warnings: list[str] = []

    def unseen(self, name: str, dataset: Dataset, rows: Indices, trained: Mapping[str, Provenance]) -> Indices:
        """Those of the `rows` whose patients none of the `trained` has seen. Its keys name them in messages."""
        for who, whole in trained.items():
            provenance = whole.with_labels() if self.allow_pretraining_overlap else whole
            is_seen = provenance.seen_in(dataset, self.separate_patient_ids)[rows]
            if not is_seen.any():
                continue
            remedies = " ".join(self._remedies(provenance, dataset, rows[is_seen]))
            if is_seen.all():
                raise UserError(
                    f"{who[0].upper()}{who[1:]} was trained or fitted on the patients of all {len(rows)} photographs "
                    f"of {name} that could test it. Test on other patients, or keep a test split out of its training. "
                    f"{remedies}".strip()
                )
            self.warnings.append(
                f"{is_seen.sum()} photographs of {name} are left out of the scores, since {who} was trained or fitted "
                f"on them or on their patient. {remedies}".strip()
            )
            rows = rows[~is_seen]
        return rows

    def _remedies(self, provenance: Provenance, dataset: Dataset, seen: Indices) -> Iterator[str]:
        if not provenance.with_labels().seen_in(dataset, self.separate_patient_ids)[seen].all():
            yield WITHOUT_LABELS
        if not self.separate_patient_ids and not provenance.seen_in(dataset, True)[seen].all():
            yield SAME_IDS


def scored_identity(plan: CohortPlan) -> dict[str, str]:
    """For a job's inputs, since equal weights with another provenance are scored on other photographs."""
    scored = {name: plan.rows(name, tested_only=True).tolist() for name in plan.datasets}
    return {name: f"{len(rows)} photographs ({fingerprint(rows)[:8]})" for name, rows in scored.items()}


def leave_out_seen(plan: CohortPlan, encoders: Sequence[Encoder], earlier: Record | None) -> None:
    """Changes the plan so that it scores nobody whom an encoder saw, nor an external patient who trains a classifier.

    All the encoders lose the same photographs, so that they are still compared on one set.
    """
    pretrained: dict[str, Provenance] = {}
    for encoder in encoders:
        who = f"the encoder '{encoder.name}'"
        pretrained[who] = pretrained.get(who, Provenance()) | encoder.provenance
    overlap, unseen = Overlap(plan.settings, earlier), {}
    for name, dataset in plan.datasets.items():
        sources = dict.fromkeys(cohort.dataset for cohort in plan.cohorts if name in cohort.external)
        fitted = {f"the classifier of {source}": _fitted_on(plan, source) for source in sources}
        unseen[name] = overlap.unseen(name, dataset, plan.rows(name, tested_only=True), fitted | pretrained)
    plan.cohorts = [_tested_on(cohort, unseen) for cohort in plan.cohorts]
    plan.warnings += overlap.warnings


def _fitted_on(plan: CohortPlan, dataset: str) -> Provenance:
    described = describe_photographs(plan.datasets[dataset])
    return Provenance.of(described.take(plan.fitted_rows(dataset)), labelled=True)


def _tested_on(cohort: Cohort, unseen: Mapping[str, Indices]) -> Cohort:
    """The same folds, each tested on its share of the `unseen` rows. The others may still be trained on."""
    folds = [replace(fold, test=fold.test[np.isin(fold.test, unseen[cohort.dataset])]) for fold in cohort.splits.folds]
    splits = replace(cohort.splits, folds=[fold for fold in folds if len(fold.test)])
    if not splits.folds:
        raise UserError(
            f"An encoder was trained on all the patients of {cohort.dataset} who could test {cohort.task.name}. "
            f"Choose other tasks with --task. {WITHOUT_LABELS}"
        )
    external = {}
    for name, targets in cohort.external.items():
        is_scored = np.isin(np.arange(len(targets)), unseen[name]) & ~np.isnan(targets).all(1)
        if is_scored.any():
            external[name] = np.where(is_scored[:, None], targets, np.nan)
    return replace(cohort, splits=splits, external=external)

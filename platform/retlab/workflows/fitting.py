"""`fit`'s work: features, development, the model's folder, and its test."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from retlab import tracking
from retlab.clinical.assessment import assess, subgroup_warnings
from retlab.clinical.candidates import Candidate
from retlab.clinical.cohorts import CROSS_VALIDATION, DEVELOPMENT, TEST, Answered
from retlab.clinical.development import Developed, develop
from retlab.clinical.findings import Findings
from retlab.clinical.profile import profile_of
from retlab.cluster.connection import Cluster
from retlab.config.evaluation import SplitSettings
from retlab.config.fit import FitSettings
from retlab.data.copies import copy_pairs
from retlab.data.corpus import Corpus
from retlab.data.provenance import Provenance, describe_photographs, record_training
from retlab.data.read_plan import Indices
from retlab.data.selection import Selection, rows_in, select_without
from retlab.data.tasks import Task
from retlab.encoders.joined import JoinedNetwork
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, provenance_warnings
from retlab.evaluation.overlap import Overlap, tested_only_on
from retlab.evaluation.plan import Plan
from retlab.evaluation.splits import CannotSplit, Splits, make_splits
from retlab.io.records import provenance
from retlab.io.storage import Location
from retlab.models.familiarity import Familiarity
from retlab.models.model import ABOUT, ENCODER, FORMAT_VERSION, load_model
from retlab.models.writing import describe_encoder, write_head
from retlab.reports.study_report import study_card
from retlab.reports.terminal import progress_bar
from retlab.stats.bootstrap import LEAST_CASES, Floats
from retlab.workflows.features import Features, features_of
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.quality import quality_of
from retlab.workflows.study import MODEL, NewCohort, answer, as_plan, publish


@dataclass(frozen=True)
class Design:
    """Who develops the model and who tests it, settled before any feature is computed."""

    task: Task
    own: NewCohort
    splits: Splits
    external: list[NewCohort]
    warnings: tuple[str, ...] = ()  # of those who are left out

    @classmethod
    def of(cls, task: Task, own: NewCohort, external: list[NewCohort], settings: FitSettings) -> Design:
        dataset, elsewhere = own.dataset, np.zeros(len(own.targets), bool)
        for other in external:
            elsewhere[[row for row, _ in copy_pairs(dataset.signatures(), other.dataset.signatures())]] = True
        split, how = dataset.manifest["split"].to_pylist(), SplitSettings(folds=settings.choose.folds)
        try:
            splits = make_splits(task.kind, own.targets, split, dataset.units, how, settings.seed, elsewhere)
        except CannotSplit as reason:
            raise UserError(f"No model can be fitted for {task.name} on {own.name}: {reason}.") from None
        return cls(task, own, splits, external)

    def without_seen(self, encoders: Mapping[str, Provenance], overlap: Overlap) -> Design:
        """Nobody is tested whom an encoder saw, nor an external patient on whom the model is developed."""
        tested = overlap.unseen(self.own.name, self.own.dataset, self.tested, encoders)
        design = replace(self, splits=tested_only_on(self.splits, tested))
        trained = {"the model": Provenance.of(design.described(), labelled=True), **encoders} if self.external else {}
        external = [
            replace(cohort, rows=overlap.unseen(cohort.name, cohort.dataset, cohort.rows, trained))
            for cohort in self.external
        ]
        return replace(design, external=external, warnings=tuple(overlap.warnings))

    def untested(self, settings: FitSettings) -> Selection:
        """The photographs from which views may be learnt: those of no patient in a test split or an external cohort."""
        held_out = [rows_in(self.own.dataset, "test"), *((cohort.dataset, cohort.rows) for cohort in self.external)]
        return select_without([self.own.dataset], held_out, settings.separate_patient_ids)

    def described(self) -> pa.Table:
        """The development photographs, for the model's provenance."""
        return describe_photographs(self.own.dataset).take(self.development)

    def as_plan(self) -> Plan:
        return as_plan(self.task, self.external, (self.own, self.splits))

    @property
    def development(self) -> Indices:
        return np.unique(np.concatenate([part for fold in self.splits.folds for part in (fold.train, fold.val)]))

    @property
    def tested(self) -> Indices:
        return np.unique(np.concatenate([fold.test for fold in self.splits.folds]))


def fit_model(
    cluster: Cluster, job: Job, design: Design, candidates: list[Candidate], settings: FitSettings
) -> Summary:
    task, own, rows, tested = design.task, design.own, design.development, design.tested
    used = np.union1d(rows, tested)
    corpus, how = Corpus.of([own.dataset]).take(used), settings.features
    sources = dict.fromkeys(one.source for one in candidates)
    computed = {source: features_of(cluster, source, corpus, how.device, how.precision) for source in sources}
    quality = dict(zip(used.tolist(), quality_of(cluster, corpus), strict=True))

    def features(candidate: Candidate, some: Indices) -> Features:
        return computed[candidate.source][np.ix_(np.searchsorted(used, some), candidate.columns)]

    def answered(role: str, some: Indices, logits: Floats, thresholds: Floats, overlap: float = 0) -> Answered:
        measured = [quality[row] for row in some]
        cohort = own.name, role, own.dataset, task, own.label, own.targets
        return Answered(*cohort, some, logits, thresholds, measured, overlap=overlap)

    outer = [] if design.splits.official else design.splits.folds
    parts = [rows, *(np.union1d(fold.train, fold.val) for fold in outer)]
    final, *inner = _develop_each(design, parts, candidates, features, settings)
    chosen = candidates[final.chosen]
    if outer:
        order = np.argsort(np.concatenate([fold.test for fold in outer]))
        pairs = [(one, fold.test) for one, fold in zip(inner, outer, strict=True)]
        logits = np.concatenate([one.head.logits(features(candidates[one.chosen], held)) for one, held in pairs])
        thresholds = np.concatenate([np.tile(one.thresholds, (len(held), 1)) for one, held in pairs])
        internal = answered(CROSS_VALIDATION, tested, logits[order], thresholds[order], overlap=1)
    else:
        internal = answered(TEST, tested, final.head.logits(features(chosen, tested)), final.thresholds)
    development = answered(DEVELOPMENT, rows, final.out_of_fold, final.thresholds)

    folder = job.folder / MODEL
    inherited = chosen.encoder.provenance
    record_training(job.folder, design.described(), inherited, labelled=True).write(folder)
    _write_model(folder, development, final, chosen, features(chosen, rows), settings)
    model = load_model(folder, None if isinstance(chosen.encoder, TimmEncoder) else chosen.encoder)
    cohorts = [internal, *(answer(cluster, model, cohort, settings) for cohort in design.external)]
    plan = design.as_plan()
    exposure = provenance_warnings(plan, f"'{chosen.source.name}'", inherited, settings.separate_patient_ids)
    warnings = [*design.warnings, *exposure, *audit_warnings(plan)]
    if design.splits.dropped:
        warnings.append(
            f"{design.splits.dropped} photographs were not developed on, since a copy or their patient is tested."
        )
    choices = [
        {"features": one.name, "c": trial.c, "score": abs(trial.merit[0]), "chosen": one is chosen}
        for one, trial in zip(candidates, final.trials, strict=True)
    ]
    assessments = [assess(cohort, settings) for cohort in cohorts]
    warnings += [*_few_cases(development), *subgroup_warnings(assessments, settings.report.draws)]
    findings = Findings(model.about, task, assessments, settings, warnings, development, choices)
    (folder / "README.md").write_text(study_card(findings))
    return publish(job, findings, folder, chosen.source.origin.run)


def _develop_each(
    design: Design,
    parts: list[Indices],
    candidates: Sequence[Candidate],
    features: Callable[[Candidate, Indices], Features],
    settings: FitSettings,
) -> list[Developed]:
    found, done, own = [], itertools.count(1), design.own
    with progress_bar("Choosing by cross-validation", len(parts) * len(candidates)) as advance:
        for rows in parts:
            offered = ((features(one, rows), one.shares) for one in candidates)
            known = own.targets[rows], own.dataset.units[rows]
            try:
                found.append(develop(design.task, offered, *known, settings, lambda: advance(next(done), "")))
            except CannotSplit as reason:
                raise UserError(f"No model can be fitted for {design.task.name} on {own.name}: {reason}.") from None
    return found


def _few_cases(development: Answered) -> list[str]:
    found = []
    for outcome in development.outcomes if development.task.kind != "regression" else ():
        cases = min(len(np.unique(outcome.units[outcome.truth == side])) for side in (0, 1))
        if cases < LEAST_CASES:
            found.append(
                f"For {outcome.name}, development scored only {cases} cases on the rarer side, so its calibration and "
                "calls rest on little."
            )
    return found


def _write_model(
    folder: Location,
    development: Answered,
    final: Developed,
    chosen: Candidate,
    features: Features,
    settings: FitSettings,
) -> None:
    encoder, task, dataset, network = chosen.encoder, development.task, development.dataset, chosen.encoder.model
    if isinstance(encoder, TimmEncoder):
        encoder.save(folder / ENCODER)
    fitted, held = final.folds[0]
    write_head(folder, final.head, Familiarity.fit(features[fitted], features[held]), encoder, projected=False)
    (folder / "MLmodel").write_text(tracking.pyfunc_description())
    thresholds, joined = final.thresholds.tolist(), isinstance(network, JoinedNetwork)
    metric, aim = settings.threshold.aim
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "dataset": development.name,
        "synthetic": dataset.synthetic,
        "task": asdict(task),
        "protocol": "fit",
        "train_labels": len(development.rows),
        "prepare": dataset.record.inputs["settings"],
        "encoder": describe_encoder(
            encoder, encoder.name, isinstance(encoder, TimmEncoder), settings.features.precision
        ),
        "choice": {
            "name": chosen.name,
            "candidates": len(final.trials),
            "folds": len(final.folds),
            "disc": joined and network.disc,
            "lesions": joined and network.lesions is not None,
            "textures": joined and bool(network.textured),
        },
        "c": final.head.c,
        "temperature": 1,  # the head's own logits are calibrated
        "threshold": thresholds[0] if task.kind == "binary" else thresholds or None,
        **({metric: aim} if thresholds else {}),
        "development": profile_of(development),
        "provenance": provenance(),
    }
    (folder / ABOUT).write_json(about)

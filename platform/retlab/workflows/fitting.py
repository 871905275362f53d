"""`fit`'s work: features, development, the model's folder, and its test."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from retlab.clinical.assessment import assess, subgroup_warnings
from retlab.clinical.candidates import Candidate
from retlab.clinical.cohorts import CROSS_VALIDATION, DEVELOPMENT, TEST, ScoredCohort
from retlab.clinical.covariates import covariate_features
from retlab.clinical.cross_validation import usual_repeats
from retlab.clinical.development import PHOTOGRAPH, Classifier, FeatureSet, Procedure
from retlab.clinical.findings import StudyFindings
from retlab.clinical.outcomes import as_reported
from retlab.clinical.profile import profile_of
from retlab.cluster.connection import Cluster
from retlab.config.fit import FitSettings
from retlab.config.section import FeaturePrecision
from retlab.data.corpus import Corpus
from retlab.data.provenance import describe_photographs, record_training
from retlab.data.read_plan import Indices
from retlab.encoders.joined import JoinedNetwork
from retlab.models.familiarity import Familiarity
from retlab.models.manifest import ClassifierManifest, EncoderEntry
from retlab.models.model import Model
from retlab.models.writing import write_model
from retlab.reports.terminal import progress_bar
from retlab.stats.bootstrap import LEAST_CASES, Floats
from retlab.workflows.feature_precision import quickest_precision
from retlab.workflows.features import features_of
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.study import MODEL, StudyPlan, publish, quality_of, score_external


def fit_model(
    cluster: Cluster,
    job: Job,
    plan: StudyPlan,
    candidates: list[Candidate],
    settings: FitSettings,
    covariates: Sequence[str],
    name: str | None,
) -> Summary:
    """`name` is the user's for the outcome."""
    (cohort,) = plan.cohorts
    dataset, used = plan.datasets[cohort.dataset], plan.rows(cohort.dataset)
    corpus, how = Corpus.of([dataset]).take(used), settings.features
    sources = dict.fromkeys(candidate.source for candidate in candidates)
    precisions = {source: quickest_precision(cluster, source, how.device, how.precision) for source in sources}
    features = {source: features_of(cluster, source, corpus, how.device, precisions[source]) for source in sources}
    quality = quality_of(cluster, corpus)

    # From here on, a row is a place among the `used` photographs.
    procedure = Procedure(
        task=cohort.task,
        targets=cohort.targets[used],
        units=dataset.units[used],
        feature_sets=[FeatureSet(features[each.source][:, each.columns], each.shares) for each in candidates],
        settings=settings,
        covariates=covariate_features(dataset, cohort.task, covariates, used) if covariates else None,
    )
    developed = np.searchsorted(used, cohort.fitted_rows)
    tested = np.searchsorted(used, cohort.tested_rows(cohort.dataset))
    repeats = settings.choose.repeats or usual_repeats(len(developed))
    final, logits, thresholds = _develop(procedure, developed, repeats, has_test_split=cohort.splits.official)

    def scored(role: str, rows: Indices, logits: dict[str, Floats], thresholds: Floats) -> ScoredCohort:
        return ScoredCohort(
            name=cohort.dataset,
            role=role,
            dataset=dataset,
            task=as_reported(cohort.task, name),
            labels=plan.labels[cohort.dataset],
            rows=used[rows],
            logits=logits[PHOTOGRAPH][rows],
            thresholds=thresholds,
            quality=[quality[row] for row in rows],
            rivals={rival: values[rows] for rival, values in logits.items() if rival != PHOTOGRAPH},
        )

    internal = scored(TEST if cohort.splits.official else CROSS_VALIDATION, tested, logits, thresholds[tested])
    development = scored(DEVELOPMENT, developed, {PHOTOGRAPH: final.logits}, final.thresholds)
    chosen = candidates[final.chosen]
    model = _as_model(procedure, final, chosen, precisions[chosen.source], development, name, repeats)
    inherited, described = chosen.encoder.provenance, describe_photographs(dataset).take(development.rows)
    write_model(job.folder / MODEL, model, record_training(job.folder, described, inherited, labelled=True))

    external = [score_external(cluster, model, plan, other) for other in cohort.external]
    assessments = [assess(each, settings) for each in (internal, *external)]
    warnings = plan.cautions(f"'{chosen.source.name}'", inherited)
    warnings += [*_few_cases(development), *subgroup_warnings(assessments, settings.report.draws)]
    choices = [
        {"features": candidate.name, "c": choice.c, "score": choice.score, "chosen": candidate is chosen}
        for candidate, choice in zip(candidates, final.choices, strict=True)
    ]
    findings = StudyFindings(model.manifest, assessments, settings, warnings, development, choices, list(covariates))
    return publish(job, findings, job.folder / MODEL, chosen.source.origin.run)


def _develop(
    procedure: Procedure, rows: Indices, repeats: int, has_test_split: bool
) -> tuple[Classifier, dict[str, Floats], Floats]:
    """The final classifier, and for every row the logits and thresholds of models that never saw it."""
    outer = [] if has_test_split else procedure.divide(np.arange(len(procedure.targets)), repeats)
    with progress_bar("Cross-validating", 1 + sum(map(len, outer))) as advance:
        done = itertools.count(1)
        final = procedure.develop(rows, repeats)
        advance(next(done), "")
        if outer:
            return final[PHOTOGRAPH], *procedure.cross_validate(final, outer, lambda: advance(next(done), ""))
    logits = {name: classifier.logits for name, classifier in final.items()}
    return final[PHOTOGRAPH], logits, np.broadcast_to(final[PHOTOGRAPH].thresholds, logits[PHOTOGRAPH].shape)


def _as_model(
    procedure: Procedure,
    final: Classifier,
    chosen: Candidate,
    precision: FeaturePrecision,
    cohort: ScoredCohort,
    name: str | None,
    repeats: int,
) -> Model:
    task, settings, network = procedure.task, procedure.settings, chosen.encoder.model
    divisions, is_joined = procedure.divide(final.rows, 1)[0], isinstance(network, JoinedNetwork)
    threshold: dict[str, Any] = {}
    if task.kind in ("binary", "multilabel"):
        metric, aim = settings.threshold.aim
        threshold = {
            metric: aim,
            "threshold": (final.thresholds[0] if task.kind == "binary" else final.thresholds).tolist(),
        }
    manifest = ClassifierManifest(
        protocol="fit",
        dataset=cohort.name,
        synthetic=cohort.dataset.synthetic,
        train_labels=len(cohort.rows),
        prepare=cohort.dataset.record.inputs["settings"],
        encoder=EncoderEntry.of(chosen.encoder, precision, keep_weights=True),
        task=task,
        outcome=name,
        c=final.head.c,
        choice={
            "name": chosen.name,
            "candidates": len(final.choices),
            "folds": len(divisions),
            "repeats": repeats,
            "disc": is_joined and network.disc,
            "lesions": is_joined and network.lesions is not None,
            "textures": is_joined and bool(network.textured),
        },
        development=profile_of(cohort),
        **threshold,
    )
    features, (fitted, held_out) = procedure.feature_sets[final.chosen].values, divisions[0]
    return Model(manifest, chosen.encoder, final.head, Familiarity.fit(features[fitted], features[held_out]))


def _few_cases(development: ScoredCohort) -> Iterator[str]:
    for outcome in development.outcomes if development.task.kind != "regression" else ():
        if outcome.rarer_cases < LEAST_CASES:
            yield (
                f"For {outcome.name}, development scored only {outcome.rarer_cases} cases on the rarer side, so its "
                "calibration and calls rest on little."
            )

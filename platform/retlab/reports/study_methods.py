"""A study's methods paragraph, and the items of TRIPOD+AI (Collins et al., BMJ 2024) that retlab can answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from retlab.clinical.cohorts import CROSS_VALIDATION, EXTERNAL
from retlab.clinical.findings import StudyFindings
from retlab.data.labels.graders import TIES
from retlab.evaluation.subgroups import is_cluster
from retlab.models.manifest import ClassifierManifest
from retlab.reports.formats import number, p_value
from retlab.reports.study_text import TITLES, on_whom, what_it_does
from retlab.stats.metrics import is_one_of_many

LEFT_TO_AUTHORS = (
    "1 to 4 (title, abstract, background, objectives), 5b and 6 (dates, setting, eligibility, treatment), 8 (how the "
    "outcome was defined and graded), 10 (sample size), 17 to 19 (ethics, open science, patient involvement), and 25 "
    "to 27 (interpretation, limitations, use in care)"
)


def methods(findings: StudyFindings) -> dict[str, str]:
    """Its sentences, by topic and in order."""
    model = findings.model
    cropped = "cropped to the field of view and " if model.prepare.crop_to_field else ""
    return {
        "output": what_it_does(findings),
        "preparation": f"Photographs were {cropped}reduced to at most {model.prepare.long_side} pixels.",
        "missing": "Photographs without a label were left out, and no label was imputed.",
        **_development(model),
        "testing": " ".join(_testing(findings)),
        "quality": "Fixed rules on exposure, sharpness, field and colour flagged ungradable photographs, which were "
        "kept; results are also given without them.",
        "measures": " ".join(_measures(findings)),
        "clusters": _clusters(findings),
        "software": f"The model was made with retlab {model.provenance['versions']['retlab']}.",
    }


def tripod_items(findings: StudyFindings) -> list[list[str]]:
    said, columns = methods(findings), _subgroup_columns(findings)
    has_external = any(assessment.cohort.role == EXTERNAL for assessment in findings.assessments)
    updating = "None: nothing was refitted or recalibrated on any test cohort."
    if findings.site_model:
        updating = "A copy got the new cohort's calibration and threshold. Its classifier was not refitted."
    imbalance = "Not applicable." if findings.task.kind == "regression" else "The classifier weighted classes equally."
    fairness = f"Results are broken down by {', '.join(columns)}." if columns else "No subgroups were examined."
    items = {
        ("5a, 12a", "Data, and how it was divided"): said["testing"],
        ("7", "Data preparation"): f"{said['preparation']} {said['quality']}",
        ("9", "Predictors"): f"One colour fundus photograph. {said['features']}",
        ("11", "Missing data"): said["missing"],
        ("12b", "Handling of predictors"): said["scaling"],
        ("12c", "Model, tuning and internal validation"): said["classifier"],
        ("12d", "Clusters"): said["clusters"],
        ("12e", "Measures"): said["measures"],
        ("12f, 24", "Model updating"): updating,
        ("13", "Class imbalance"): said.get("calibration", imbalance),
        ("14", "Fairness"): fairness,
        ("15", "Model output and threshold"): said["output"],
        ("16, 20c", "Development against evaluation data"): "See the cohort table"
        + (", and how the photographs differ." if has_external else ". No external cohort was tested."),
        ("20a, 20b", "Participants"): "See the flow chart and the cohort table.",
        ("21", "Numbers in development"): "See the cohort table." if findings.development else said["output"],
        ("12g, 22", "Model specification"): "The model's folder holds all that a prediction needs. `retlab predict` "
        "runs it, and `retlab export` writes it as ONNX.",
        ("23a", "Performance"): "See each cohort's results and subgroups.",
        ("23b", "Performance across clusters"): " ".join(_across_clusters(findings))
        or "Not examined: there is one cohort, and its results aren't broken down by site.",
    }
    return [["Item", "Topic", "This study"], *([*item, text] for item, text in items.items())]


def _development(model: ClassifierManifest) -> dict[str, str]:
    encoder, choice, kind = model.encoder, model.choice, model.task.kind
    scaling = (
        f"The encoder took each photograph at {encoder.preprocessing.size} pixels. Each feature was "
        "standardised by its mean and standard deviation in the development data, and entered the model linearly."
    )
    if not choice:  # a model from `evaluate`
        how = "fine-tuned with" if encoder.tuned else "frozen under"
        classifier = f"It was {how} a linear classifier, which was tuned and calibrated on a validation part."
        return {"features": f"The encoder was {encoder.name}.", "scaling": scaling, "classifier": classifier}
    if views := " ".join(_views(choice)):
        scaling += " Before that, each view's features were given a fixed share of the variance."
    sets = choice["candidates"]
    chosen = f"features (one of {sets} sets) and the penalty were" if sets > 1 else "penalty was"
    repeated = f", repeated {choice['repeats']} times," if choice.get("repeats", 1) > 1 else ""
    regression = "a ridge" if kind == "regression" else "an L2-penalised logistic"
    calibration = "A slope and an intercept were fitted to the out-of-fold predictions."
    if kind != "regression":
        method = "one temperature and an intercept for each class" if is_one_of_many(kind) else "Platt scaling"
        calibration = (
            f"Classes were weighted equally in fitting. Probabilities were then calibrated with {method} on "
            f"the out-of-fold predictions{', which also set the threshold' if model.aim else ''}."
        )
    return {
        "features": f"Features came from a frozen encoder ({choice['name']}). {views}".strip(),
        "scaling": scaling,
        "classifier": f"The model is {regression} regression on the features' principal components. "
        f"The {chosen} chosen by {choice['folds']}-fold cross-validation{repeated} "
        "inside the development data, which never divided a patient or copies of a photograph. The model was then "
        "refitted on all the development data.",
        "calibration": calibration,
    }


def _views(choice: Mapping[str, Any]) -> Iterator[str]:
    if choice.get("textures"):
        crops = "crops around the optic disc and the macula" if choice["disc"] else "a crop around the macula"
        yield f"It read the whole photograph and {crops}, each pooled by the covariance of its patch tokens."
    elif choice["disc"]:
        yield "It read the whole photograph and a crop around the optic disc."
    if choice["lesions"]:
        yield (
            "Further features came from a small network that learnt to find synthetic lesions in unlabelled "
            "photographs."
        )


def _testing(findings: StudyFindings) -> Iterator[str]:
    for assessment in findings.assessments:
        yield on_whom(findings, assessment)
        if assessment.cohort.role == CROSS_VALIDATION and findings.task.kind != "regression":
            yield "Before pooling, each fold's log-odds were given the final model's mean and standard deviation."
    if findings.covariates:
        yield (
            f"The same procedure was run on {' and '.join(findings.covariates)} alone, and on these with the "
            "photograph's out-of-fold score, and the two were compared on paired bootstrap draws. A missing number "
            "took the mean, with an indicator, and a missing category was a category."
        )
    if any(assessment.graders for assessment in findings.assessments):
        yield f"The reference label was the graders' majority. {TIES}"
        yield "Each grader, and the model beside them, was also judged against every other grader in turn."


def _measures(findings: StudyFindings) -> Iterator[str]:
    report, is_regression = findings.settings.report, findings.task.kind == "regression"
    headcounts = [assessment.cohort.headcount for assessment in findings.assessments]
    if is_regression:
        yield "We report mean absolute error and R²."
    else:
        yield (
            "We report AUROC, sensitivity, specificity, predictive values, calibration slope and intercept, "
            "and net benefit."
        )
    if has_patients := any(headcount.patients for headcount in headcounts):
        merged = "highest risk" if report.patient_score == "worst" and not is_regression else "mean score"
        when = " at each visit" if any(headcount.visits for headcount in headcounts) else ""
        yield f"An eye or a patient was given the {merged} of its photographs{when}."
    unit = "patients" if has_patients else "photographs, since no patients were known"
    yield f"95% intervals come from {report.draws} bootstrap draws of {unit}."
    if not is_regression:
        yield "Those of proportions are Clopper-Pearson intervals that allow for clustering."
    draws = max((part.draws for assessment in findings.assessments for part in assessment.breakdowns), default=0)
    more_draws = f", on up to {draws} draws" if draws > report.draws else ""
    yield f"Subgroups were compared in pairs, with Holm's correction{more_draws}."


def _subgroup_columns(findings: StudyFindings) -> list[str]:
    return list(dict.fromkeys(part.column for assessment in findings.assessments for part in assessment.breakdowns))


def _clusters(findings: StudyFindings) -> str:
    """How sites and cohorts were handled."""
    text = "One model served all sites, with no term for any."
    if sites := list(filter(is_cluster, _subgroup_columns(findings))):
        text += f" Heterogeneity was examined by giving its results for each {' and '.join(sites)}, and comparing them."
    if len(findings.tests) > 1:
        text += " Each cohort's results are given apart, and none were pooled."
    elif not sites:
        text += " Heterogeneity between sites was not examined."
    return text


def _across_clusters(findings: StudyFindings) -> Iterator[str]:
    """A sentence on the range of the results over each cohort's sites, and one on that over the cohorts."""
    metric = "r2" if findings.task.kind == "regression" else "auroc"
    for assessment in findings.tests:
        for part in (part for part in assessment.breakdowns if is_cluster(part.column)):
            values = {name: result.statistics[metric].value for name, result in part.groups.items()}
            yield f"In {assessment.cohort.name}, {TITLES[metric]} for {part.outcome} by {part.column} {_range(values)}."
            p = part.p_values[metric]
            yield "There are too few cases for a test." if math.isnan(p) else f"For a difference, p = {p_value(p)}."
    if len(findings.tests) > 1:
        values = {assessment.cohort.title: assessment.headline[metric].value for assessment in findings.tests}
        yield f"Over the cohorts, {TITLES[metric]} {_range(values)}."


def _range(values: Mapping[str, float]) -> str:
    defined = sorted((value, name) for name, value in values.items() if not math.isnan(value))
    if not defined:
        return "is undefined in all"
    lowest, highest = (f"{number(value)} ({name})" for value, name in (defined[0], defined[-1]))
    undefined = len(values) - len(defined)
    ending = f", and is undefined in {undefined} of {len(values)}" if undefined else ""
    return f"runs from {lowest} to {highest}{ending}"

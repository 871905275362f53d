"""A study's methods paragraph, and the items of TRIPOD+AI (Collins et al., BMJ 2024) that retlab can answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from retlab.clinical.cohorts import EXTERNAL
from retlab.clinical.findings import Findings
from retlab.evaluation.subgroups import is_cluster
from retlab.reports.study_text import on_whom, what_it_does
from retlab.stats.metrics import is_one_of_many

LEFT_TO_AUTHORS = (
    "1 to 4 (title, abstract, background, objectives), 5b and 6 (dates, setting, eligibility, treatment), 8 (how the "
    "outcome was defined and graded), 10 (sample size), 17 to 19 (ethics, open science, patient involvement), and 25 "
    "to 27 (interpretation, limitations, use in care)"
)


def methods(findings: Findings) -> dict[str, str]:
    """Its sentences, by topic and in order."""
    about, kind, report = findings.about, findings.task.kind, findings.settings.report
    prepare, versions = about["prepare"], about["provenance"]
    cropped = "cropped to the field of view and " * prepare["crop_to_field"]
    measures = (
        "mean absolute error and R²"
        if kind == "regression"
        else "AUROC, sensitivity, specificity, predictive values, calibration slope and intercept, and net benefit"
    )
    merged = "highest risk" if report.patient_score == "worst" and kind != "regression" else "mean score"
    has_patients = any(one.cohort.headcount.patients for one in findings.assessments)
    unit = "patients" if has_patients else "photographs, since no patients were known"
    most_draws = max((part.draws for one in findings.assessments for part in one.breakdowns), default=0)
    return {
        "output": what_it_does(findings),
        "preparation": f"Photographs were {cropped}reduced to at most {prepare['long_side']} pixels.",
        "missing": "Photographs without a label were left out, and nothing was imputed.",
        **_development(about, kind),
        "testing": " ".join(on_whom(findings, one) for one in findings.assessments),
        "quality": "Fixed rules on exposure, sharpness, field and colour flagged ungradable photographs, which were "
        "kept; results are also given without them.",
        "measures": f"We report {measures}."
        + f" An eye or a patient was given the {merged} of its photographs." * has_patients,
        "intervals": f"95% intervals come from {report.draws} bootstrap draws of {unit}"
        + "; those of proportions are Clopper-Pearson intervals that allow for clustering" * (kind != "regression")
        + ". Subgroups were compared in pairs, with Holm's correction"
        + f", on up to {most_draws} draws" * (most_draws > report.draws)
        + ".",
        "clusters": _clusters(findings),
        "software": f"The model was made with retlab {versions['versions']['retlab']}.",
    }


def tripod_items(findings: Findings) -> list[list[str]]:
    said, fitted = methods(findings), findings.development is not None
    columns = dict.fromkeys(part.column for one in findings.assessments for part in one.breakdowns)
    external = any(one.cohort.role == EXTERNAL for one in findings.assessments)
    items = {
        ("5a, 12a", "Data, and how it was divided"): said["testing"],
        ("7", "Data preparation"): f"{said['preparation']} {said['quality']}",
        ("9", "Predictors"): f"One colour fundus photograph. {said['features']}",
        ("11", "Missing data"): said["missing"],
        ("12b", "Handling of predictors"): said["scaling"],
        ("12c", "Model, tuning and internal validation"): said["classifier"],
        ("12d", "Clusters"): said["clusters"],
        ("12e", "Measures"): f"{said['measures']} {said['intervals']}",
        ("12f, 24", "Model updating"): "None: nothing was refitted or recalibrated on any test cohort.",
        ("13", "Class imbalance"): said.get(
            "calibration", "The classifier weighted skewed classes equally." * (findings.task.kind != "regression")
        )
        or "Not applicable.",
        ("14", "Fairness"): f"Results are broken down by {', '.join(columns)}."
        if columns
        else "No subgroups were examined.",
        ("15", "Model output and threshold"): said["output"],
        ("16, 20c", "Development against evaluation data"): "See the cohort table"
        + (", and how the photographs differ." if external else ". No external cohort was tested."),
        ("20a, 20b", "Participants"): "See the flow chart and the cohort table.",
        ("21", "Numbers in development"): "See the cohort table." if fitted else said["output"],
        ("12g, 22", "Model specification"): "The model's folder holds all that a prediction needs. `retlab predict` "
        "runs it, and `retlab export` writes it as ONNX.",
        ("23a", "Performance"): "See each cohort's results and subgroups.",
        ("23b", "Performance across clusters"): " ".join(_across_clusters(findings))
        or "Not examined: there is one cohort, and its results aren't broken down by site.",
    }
    return [["Item", "Topic", "This study"], *([*item, text] for item, text in items.items())]


def _clusters(findings: Findings) -> str:
    """How sites and cohorts were handled."""
    columns = dict.fromkeys(part.column for one in findings.assessments for part in one.breakdowns)
    text = "One model served all sites, with no term for any."
    if sites := list(filter(is_cluster, columns)):
        text += f" Heterogeneity was examined by giving its results for each {' and '.join(sites)}, and comparing them."
    if len(findings.assessments) > 1:
        text += " Each cohort's results are given apart, and none were pooled."
    elif not sites:
        text += " Heterogeneity between sites was not examined."
    return text


def _across_clusters(findings: Findings) -> Iterator[str]:
    """A sentence on the range of the results over each cohort's sites, and one on that over the cohorts."""
    metric, title = ("r2", "R²") if findings.task.kind == "regression" else ("auroc", "AUROC")
    for assessment in findings.assessments:
        for part in (part for part in assessment.breakdowns if is_cluster(part.column)):
            values = {name: figures[metric].value for name, (_, figures) in part.groups.items()}
            p_value = part.p_values[metric]
            test = (
                "There are too few cases for a test."
                if math.isnan(p_value)
                else f"For a difference, p = {p_value:.2g}."
            )
            yield f"In {assessment.cohort.name}, {title} for {part.outcome} by {part.column} {_range(values)}. {test}"
    if len(findings.assessments) > 1:
        values = {assessment.cohort.title: assessment.headline[metric].value for assessment in findings.assessments}
        yield f"Over the cohorts, {title} {_range(values)}."


def _range(values: Mapping[str, float]) -> str:
    defined = sorted((value, name) for name, value in values.items() if not math.isnan(value))
    if not defined:
        return "is undefined in all"
    lowest, highest = (f"{value:.3f} ({name})" for value, name in (defined[0], defined[-1]))
    undefined = len(values) - len(defined)
    return f"runs from {lowest} to {highest}" + f", and is undefined in {undefined} of {len(values)}" * bool(undefined)


def _development(about: Mapping[str, Any], kind: Any) -> dict[str, str]:
    encoder, choice = about["encoder"], about.get("choice")
    standardised = (
        f"The encoder took each photograph at {encoder['preprocessing']['size']} pixels. Each feature was "
        "standardised by its mean and standard deviation in the development data, and entered the model linearly"
    )
    if not choice:
        how = "fine-tuned with" if encoder["tuned"] else "frozen under"
        return {
            "features": f"The encoder was {encoder['name']}.",
            "scaling": f"{standardised}.",
            "classifier": f"It was {how} a linear classifier, which was tuned and calibrated on a validation part.",
        }
    features = f"Features came from a frozen encoder ({choice['name']})."
    if choice.get("textures"):
        crops = "crops around the optic disc and the macula" if choice["disc"] else "a crop around the macula"
        features += f" It read the whole photograph and {crops}, each pooled by the covariance of its patch tokens."
    elif choice["disc"]:
        features += " It read the whole photograph and a crop around the optic disc."
    if choice["lesions"]:
        features += (
            " Further features came from a small network that learnt to find synthetic lesions in unlabelled "
            "photographs."
        )
    chosen = f"features (one of {choice['candidates']} sets) and the penalty were"
    chosen = chosen if choice["candidates"] > 1 else "penalty was"
    regression = "a ridge" if kind == "regression" else "an L2-penalised logistic"
    scaling = "one temperature and an intercept for each class" if is_one_of_many(kind) else "Platt scaling"
    return {
        "features": features,
        "scaling": f"{standardised}, after each view's features were given a fixed share of the variance."
        if choice["disc"] or choice["lesions"] or choice.get("textures")
        else f"{standardised}.",
        "classifier": f"The model is {regression} regression on the features' principal components. "
        f"The {chosen} chosen by {choice['folds']}-fold cross-validation "
        "inside the development data, which never divided a patient or copies of a photograph. The model was then "
        "refitted on all the development data.",
        "calibration": "A slope and an intercept were fitted to the out-of-fold predictions."
        if kind == "regression"
        else f"Skewed classes were weighted equally in fitting. Probabilities were then calibrated with {scaling} on "
        f"the out-of-fold predictions{', which also set the threshold' * (about['threshold'] is not None)}.",
    }

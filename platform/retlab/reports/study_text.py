"""A study's results in plain sentences, for the report's first screen, the terminal and the model card."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from retlab.clinical.assessment import Assessment, Figures
from retlab.clinical.cohorts import CROSS_VALIDATION, TEST
from retlab.clinical.findings import AGREES, FAILED, HELD, UNKNOWN, Findings
from retlab.clinical.outcomes import Outcome, outcome_names
from retlab.clinical.performance import Figure
from retlab.clinical.profile import differences
from retlab.evaluation.cautions import Headcount

UNDEFINED = "undefined"


def percent(value: float) -> str:
    return UNDEFINED if math.isnan(value) else f"{100 * value:.1f}%"


def number(figure: Figure, digits: str = ".3f") -> str:
    """With its interval, where it has one."""
    if math.isnan(figure.value):
        return UNDEFINED
    interval = f"{figure.low:{digits}} to {figure.high:{digits}}" if figure.has_interval else "no interval"
    return f"{figure.value:{digits}} ({interval})"


def proportion(figure: Figure) -> str:
    return percent(figure.value) + f" ({100 * figure.low:.1f} to {percent(figure.high)})" * figure.has_interval


def counted(figure: Figure) -> str:
    return f"{figure.count} of {figure.of}"


def what_it_does(findings: Findings) -> str:
    task, about = findings.task, findings.about
    names = ", ".join(outcome_names(task) if task.kind in ("binary", "multilabel") else task.classes)
    does = {
        "binary": f"gives the risk of “{names}”",
        "multilabel": f"gives the risk of each of these: {names}",
        "regression": f"estimates “{task.name}”",
    }.get(task.kind, f"gives the probability of each class of “{task.name}” ({names}), and calls the likeliest")
    text = f"From one fundus photograph, the model {does}."
    if findings.aim:
        metric, aim = findings.aim
        goal = f"find {100 * aim:g}% of positive" if metric == "sensitivity" else f"clear {100 * aim:g}% of negative"
        if task.kind == "binary":
            risk = _stated_threshold(findings, about["threshold"] / about["temperature"], outcome_names(task)[0])
            text += f" It calls a photograph positive above a risk of {risk}, which was set to {goal} photographs."
        else:
            text += f" Each has its own threshold, which was set to {goal} photographs."
    elif task.kind in ("binary", "multilabel"):
        text += " No threshold was set for it, so it calls a photograph positive above a risk of 50%."
    profile = findings.profile
    people = Headcount(*(profile[key] for key in ("photographs", "patients", "without_patient"))) if profile else None
    made_on = people or f"{about['train_labels']} photographs"
    return f"{text} It was developed on {made_on} from {about['dataset']}{', all synthetic' * about['synthetic']}."


def on_whom(findings: Findings, assessment: Assessment) -> str:
    cohort = assessment.cohort
    who = f"{cohort.headcount}{', all synthetic' * cohort.dataset.synthetic}"
    if cohort.role == TEST:
        return f"It was tested on the test split of {cohort.name}: {who}. No choice in making it saw them."
    if cohort.role == CROSS_VALIDATION:
        return (
            f"{cohort.name} has no test split, so the whole procedure was cross-validated on its {who}. "
            "Each was scored by a model that was chosen, fitted and calibrated without it"
            + ", and called at that model's own threshold" * bool(findings.aim)
            + "."
        )
    label = f" There, the label is {cohort.label}." * (cohort.label != findings.task.name)
    return f"It was tested unchanged on {cohort.name}: {who}.{label}"


def how_well(findings: Findings, assessment: Assessment) -> str:
    figures, kind = assessment.headline, findings.task.kind
    if kind == "regression":
        return f"Its mean absolute error is {number(figures['mae'], '.3g')}, and R² is {number(figures['r2'])}."
    auroc = figures["auroc"]
    ranks = f"{'AUROC' if kind == 'binary' else 'Mean AUROC'} is {number(auroc)}, where 0.5 is chance and 1 is perfect."
    if kind == "multilabel":
        return ranks
    if kind != "binary":
        right = assessment.cohort.logits.argmax(1) == assessment.cohort.targets[assessment.cohort.rows, 0]
        kappa = f" Quadratic kappa is {number(figures['quadratic_kappa'])}." if kind == "ordinal" else ""
        return f"It gave the right class for {right.sum()} of {len(right)} photographs.{kappa} {ranks}"
    text = f"{ranks} {_operating_point(figures, 'photographs')}"
    if figures["ppv"].of:
        text += f" Of the {figures['ppv'].of} that it called positive, {figures['ppv'].count} were."
    patients = next(iter(assessment.results.values())).get("patients")
    if patients and patients[0] < len(assessment.cohort.rows):
        text += f" {_operating_point(patients[1], 'patients')}"
    if assessment.cohort.role == CROSS_VALIDATION:
        text += f" {how_called(findings, assessment, assessment.cohort.outcomes[0])}"
    return text


def how_called(findings: Findings, assessment: Assessment, outcome: Outcome) -> str:
    """The threshold behind an outcome's counts. Empty where the likeliest class is called."""
    if outcome.thresholds is None:
        return ""
    if assessment.cohort.role == CROSS_VALIDATION:
        low, high = (percent(expit(end)) for end in (outcome.thresholds.min(), outcome.thresholds.max()))
        return (
            f"These counts are at the folds' thresholds, from {low} to {high}, and not at the final model's: "
            "predictions.csv gives each photograph's."
        )
    return f"These counts are at a threshold of {_stated_threshold(findings, outcome.thresholds[0], outcome.name)}."


def _stated_threshold(findings: Findings, threshold: float, outcome: str) -> str:
    """As a risk, with as many digits as a reader needs to get the report's counts from predictions.csv."""
    cohorts = [assessment.cohort for assessment in findings.assessments if assessment.cohort.role != CROSS_VALIDATION]
    scores = np.array(
        [odds for cohort in cohorts for own in cohort.outcomes if own.name == outcome for odds in own.log_odds]
    )
    for digits in range(1, 16):
        stated = f"{100 * expit(threshold):.{digits}f}"
        if 0 < float(stated) < 100 and np.array_equal(expit(scores) > float(stated) / 100, scores > threshold):
            break
    return f"{stated}%"


def what_held(findings: Findings, assessment: Assessment) -> Iterator[tuple[str, bool]]:
    """Each sentence, and whether it is a caution."""
    score, chance = (
        (assessment.headline["r2"], 0) if "r2" in assessment.headline else (assessment.headline["auroc"], 0.5)
    )
    if not score.has_interval:
        yield "There are too few cases to say whether the model is better than chance.", True
    elif score.low <= chance:
        yield "The model is no better than chance, as far as these photographs can show.", True
    if len(assessment.results) == 1:
        yield from held_of(findings, assessment, next(iter(assessment.results)))
    else:
        grouped = defaultdict(list)
        for outcome in assessment.results:
            for question, verdict in findings.verdicts(assessment, outcome).items():
                grouped[question, verdict].append(outcome)
        for (question, verdict), outcomes in sorted(grouped.items()):
            yield f"{question.capitalize()}, {verdict}: {', '.join(outcomes)}.", verdict in (FAILED, UNKNOWN)
    if unscored := [outcome.name for outcome in assessment.cohort.outcomes if not len(outcome)]:
        yield f"Not scored, for lack of labels here or of cases to learn from: {', '.join(unscored)}.", True
    if in_sample := _set_in_sample(findings):
        yield (
            f"Cross-validation couldn't score the few cases of {', '.join(in_sample)}. There the threshold rests "
            "on photographs that the model was fitted on, so expect it to miss its aim.",
            True,
        )
    flagged = assessment.flagged["all"]
    yield (
        f"The results include {flagged.count} flagged as ungradable, of {flagged.of} photographs.",
        flagged.value > 0.1,
    )
    if assessment.cohort.role not in (TEST, CROSS_VALIDATION):
        yield _how_they_differ(findings, assessment)


def held_of(findings: Findings, assessment: Assessment, outcome: str) -> Iterator[tuple[str, bool]]:
    verdicts, figures = findings.verdicts(assessment, outcome), assessment.of_photographs(outcome)
    if findings.aim:
        metric, aim = findings.aim
        promised, found = f"The promised {metric} of {100 * aim:g}%", proportion(figures[metric])
        yield (
            {
                HELD: f"{promised} held: it is {found}.",
                AGREES: f"{promised} agrees with the result within its interval, though the result is lower: {found}.",
                FAILED: f"{promised} did not hold: it is {found}.",
                UNKNOWN: f"{promised} can't be judged on so few cases: it is {found}.",
            }[verdicts[metric]],
            verdicts[metric] in (FAILED, UNKNOWN),
        )
        other = "specificity" if metric == "sensitivity" else "sensitivity"
        before, now = findings.expected(outcome, other), figures[other]
        if before and (now.high < before.low or now.low > before.high):
            change = "fell" if now.value < before.value else "rose"
            yield f"{other.capitalize()} {change}, from {percent(before.value)} to {proportion(now)}.", change == "fell"
    if verdicts:
        yield _calibration(verdicts["calibration"], figures), verdicts["calibration"] != HELD


def _set_in_sample(findings: Findings) -> list[str]:
    """The labels whose cases of one side have no out-of-fold score."""
    if not findings.development or findings.task.kind != "multilabel":
        return []
    return [outcome.name for outcome in findings.development.outcomes if len(np.unique(outcome.truth)) == 1]


def _operating_point(figures: Figures, who: str) -> str:
    found, cleared = figures["sensitivity"], figures["specificity"]
    return (
        f"It found {counted(found)} positive {who}, a sensitivity of {proportion(found)}, "
        f"and cleared {counted(cleared)} negative ones, a specificity of {proportion(cleared)}."
    )


def _calibration(verdict: str, figures: Figures) -> str:
    slope, intercept = figures["calibration_slope"], figures["calibration_intercept"]
    faults = {
        "too low": intercept.low > 0,
        "too high": intercept.high < 0,
        "too extreme": slope.high < 1,
        "too cautious": slope.low > 1,
    }
    opening = {
        HELD: "Calibration held",
        FAILED: f"Calibration did not hold. The risks are {' and '.join(name for name in faults if faults[name])}",
        UNKNOWN: "Calibration can't be judged from these photographs",
    }[verdict]
    risk, observed = percent(figures["mean_risk"].value), percent(figures["prevalence"].value)
    return f"{opening}: the mean risk is {risk}, and {observed} were positive. The slope is {number(slope, '.2f')}."


def _how_they_differ(findings: Findings, assessment: Assessment) -> tuple[str, bool]:
    cohort = assessment.cohort
    assert cohort.distances is not None
    words = [one.word for one in differences(cohort, findings.profile) if one.word] if findings.profile else []
    unfamiliar = int(np.sum(cohort.distances > 1))
    text = f"Many are {' and '.join(words)} than the development photographs. " * bool(words)
    text += f"The model finds {unfamiliar} of {len(cohort.rows)} unfamiliar."
    return text, bool(words) or unfamiliar > 0.1 * len(cohort.rows)


def summary_lines(findings: Findings) -> list[str]:
    lines = [what_it_does(findings)]
    for one in findings.assessments:
        lines += ["", on_whom(findings, one), how_well(findings, one), *(text for text, _ in what_held(findings, one))]
    return lines

"""A study's results in plain sentences, for the report's first screen, the terminal and the model card."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from retlab.clinical.assessment import DIFFERENCE, Assessment
from retlab.clinical.cohorts import CROSS_VALIDATION, EXTERNAL, PATIENTS, RECALIBRATED, TEST, ScoredCohort
from retlab.clinical.development import COMBINED, COVARIATES
from retlab.clinical.findings import AGREES, FAILED, HELD, UNKNOWN, StudyFindings, Verdict
from retlab.clinical.outcomes import Outcome, outcome_names
from retlab.clinical.performance import Statistic, Statistics
from retlab.clinical.profile import differences, notable_words
from retlab.evaluation.cautions import Headcount
from retlab.reports.formats import p_value, percent, percent_with_interval, with_interval
from retlab.stats.bootstrap import LEAST_CASES

TITLES = {"auroc": "AUROC", "mae": "Mean absolute error", "r2": "R²"}
CHANCE = {"auroc": 0.5, "r2": 0}
RECALIBRATE = "`retlab validate --recalibrate` writes a model for this site."


class Remark(NamedTuple):
    """A sentence or two on what held."""

    text: str
    is_caution: bool


def estimate(statistic: Statistic, spec: str = ".3f") -> str:
    return with_interval(statistic.value, statistic.low, statistic.high, spec)


def proportion(statistic: Statistic) -> str:
    return percent_with_interval(statistic.value, statistic.low, statistic.high)


def level_title(cohort: ScoredCohort, level: str) -> str:
    by_visit = {"eyes": "eye visits", "patients": "patient visits"}
    return by_visit.get(level, level) if cohort.dataset.has_visits else level


def summary_lines(findings: StudyFindings) -> list[str]:
    lines = [what_it_does(findings)]
    for assessment in findings.assessments:
        lines += ["", on_whom(findings, assessment), how_well(findings, assessment)]
        lines += [remark.text for remark in what_held(findings, assessment)]
    return lines


def what_it_does(findings: StudyFindings) -> str:
    task, model = findings.task, findings.model
    names = ", ".join(outcome_names(task) if task.kind in ("binary", "multilabel") else task.classes)
    defined_as = f" ({model.task.name})" if model.outcome else ""
    does = {
        "binary": f"gives the risk of “{names}”{defined_as}",
        "multilabel": f"gives the risk of each of these: {names}",
        "regression": f"estimates “{task.name}”{defined_as}",
    }.get(task.kind, f"gives the probability of each class of “{task.name}” ({names}), and calls the likeliest")
    sentences = [f"From one fundus photograph, the model {does}."]
    if model.aim:
        metric, aim = model.aim
        goal = ("find {} of positive" if metric == "sensitivity" else "clear {} of negative").format(percent(aim, "g"))
        calls = "Each has its own threshold"
        if isinstance(model.threshold, float):
            risk = _stated_threshold(findings, model.threshold / model.temperature, names)
            calls = f"It calls a photograph positive above a risk of {risk}"
        sentences.append(f"{calls}, which was set to {goal} photographs.")
    elif task.kind in ("binary", "multilabel"):
        sentences.append("No threshold was set for it, so it calls a photograph positive above a risk of 50%.")
    people: Headcount | str = f"{model.train_labels} photographs"
    if profile := model.development:
        people = Headcount(profile["photographs"], profile["patients"], profile["without_patient"])
    sentences.append(f"It was developed on {people} from {model.dataset}{_if_synthetic(model.synthetic)}.")
    if model.recalibrated_on:
        sentences.append(f"It was recalibrated on {model.recalibrated_on}.")
    return " ".join(sentences)


def on_whom(findings: StudyFindings, assessment: Assessment) -> str:
    cohort = assessment.cohort
    who = f"{cohort.headcount}{_if_synthetic(cohort.dataset.synthetic)}"
    if cohort.role == TEST:
        return f"It was tested on the test split of {cohort.name}: {who}. No choice in making it saw them."
    if cohort.role == CROSS_VALIDATION:
        repeats = (findings.model.choice or {})["repeats"]
        scored_by = f"has the mean score of {repeats} models that were" if repeats > 1 else "was scored by a model"
        return (
            f"{cohort.name} has no test split, so the whole procedure was cross-validated on its {who}. "
            f"Each {scored_by} chosen and fitted without its patient."
        )
    if cohort.role == RECALIBRATED:
        site_model, threshold = findings.site_model, ""
        if site_model and isinstance(site_model.threshold, float):
            threshold = f" It calls a photograph positive above a risk of {percent(expit(site_model.threshold))}."
        return (
            f"A copy of the model was recalibrated on {cohort.name}, and is in the folder “model”.{threshold} "
            "Here each photograph is scored out of fold, by recalibrations that didn't see its patient."
        )
    label = f" There, the label is {cohort.labels.name}." if cohort.labels.name != findings.model.task.name else ""
    return f"It was tested unchanged on {cohort.name}: {who}.{label}"


def how_well(findings: StudyFindings, assessment: Assessment) -> str:
    cohort, found, kind = assessment.cohort, assessment.headline, findings.task.kind
    if kind == "regression":
        return f"Its mean absolute error is {estimate(found['mae'], '.3g')}, and R² is {estimate(found['r2'])}."
    title = "AUROC" if kind == "binary" else "Mean AUROC"
    ranks = f"{title} is {estimate(found['auroc'])}, where 0.5 is chance and 1 is perfect."
    if kind == "multilabel":
        return ranks
    if kind != "binary":
        is_right = cohort.logits.argmax(1) == cohort.truth[:, 0]
        kappa = f" Quadratic kappa is {estimate(found['quadratic_kappa'])}." if kind == "ordinal" else ""
        return f"It gave the right class for {is_right.sum()} of {len(is_right)} photographs.{kappa} {ranks}"
    (outcome,) = assessment.outcomes
    sentences = [ranks, _operating_point(found, "photographs")]
    if found["ppv"].of:
        sentences.append(f"Of the {found['ppv'].of} that it called positive, {found['ppv'].count} were.")
    patients = assessment.results[outcome.name].get(PATIENTS)
    if patients and patients.size != len(cohort.rows):
        sentences.append(_operating_point(patients.statistics, level_title(cohort, PATIENTS)))
    if cohort.is_out_of_fold:
        sentences.append(how_called(findings, assessment, outcome))
    return " ".join(sentences)


def how_called(findings: StudyFindings, assessment: Assessment, outcome: Outcome) -> str:
    """The threshold behind an outcome's counts. Empty where the likeliest class is called."""
    if outcome.thresholds is None:
        return ""
    if assessment.cohort.is_out_of_fold:
        low, high = percent(expit(outcome.thresholds.min())), percent(expit(outcome.thresholds.max()))
        return (
            f"These counts are at the folds' thresholds, from {low} to {high}, and not at the final model's: "
            "predictions.csv gives each photograph's."
        )
    return f"These counts are at a threshold of {_stated_threshold(findings, outcome.thresholds[0], outcome.name)}."


def what_held(findings: StudyFindings, assessment: Assessment) -> Iterator[Remark]:
    cohort = assessment.cohort
    if cohort.role != RECALIBRATED:
        yield from _against_chance(assessment)
    if len(assessment.outcomes) == 1:
        yield from held_of(findings, assessment, assessment.outcomes[0])
    else:
        yield from _held_of_several(findings, assessment)
    if cohort.role == RECALIBRATED:  # the rest is about the photographs, and has been said
        return
    if unscored := [outcome.name for outcome in cohort.outcomes if not len(outcome)]:
        yield Remark(f"Not scored, for lack of labels here or of cases to learn from: {', '.join(unscored)}.", True)
    if in_sample := _set_in_sample(findings):
        yield Remark(
            f"Cross-validation couldn't score the few cases of {', '.join(in_sample)}. There the threshold rests "
            "on photographs that the model was fitted on, so expect it to miss its aim.",
            True,
        )
    flagged = assessment.flagged["all"]
    included = f"The results include {flagged.count} flagged as ungradable, of {flagged.of} photographs."
    yield Remark(included, flagged.value > 0.1)
    if cohort.role == EXTERNAL:
        yield _how_they_differ(findings, cohort)


def held_of(findings: StudyFindings, assessment: Assessment, outcome: Outcome) -> Iterator[Remark]:
    verdicts, found = findings.verdicts(assessment, outcome), assessment.of_photographs(outcome.name)
    if findings.model.aim:
        metric, aim = findings.model.aim
        yield _promise(metric, aim, verdicts[metric], found[metric], assessment.cohort)
        other = "specificity" if metric == "sensitivity" else "sensitivity"
        before, now = findings.expected(outcome.name, other), found[other]
        if before and (now.high < before.low or now.low > before.high):
            change = "fell" if now.value < before.value else "rose"
            text = f"{other.capitalize()} {change}, from {percent(before.value)} to {proportion(now)}."
            yield Remark(text, change == "fell")
    if verdicts:
        yield _calibration(findings, verdicts["calibration"], found, assessment.cohort)
    if outcome.name in assessment.added:
        yield _what_it_adds(findings, assessment, outcome)
    if comparison := assessment.graders.get(outcome.name):
        agreement, kappa = proportion(comparison.agreement["agreement"]), estimate(comparison.agreement["kappa"], ".2f")
        yield Remark(f"Two graders of one photograph agree in {agreement}, with a kappa of {kappa}.", False)


def _against_chance(assessment: Assessment) -> Iterator[Remark]:
    metric = "r2" if "r2" in assessment.headline else "auroc"
    score = assessment.headline[metric]
    if not score.has_interval:
        cases = min(outcome.cases() if metric == "r2" else outcome.rarer_cases for outcome in assessment.outcomes)
        side = "" if metric == "r2" else " of the rarest class"
        more = f" That takes about {LEAST_CASES - cases} more cases{side}." if cases < LEAST_CASES else ""
        yield Remark(f"There are too few cases to say whether the model is better than chance.{more}", True)
    elif score.low <= CHANCE[metric]:
        yield Remark("The model is no better than chance, as far as these photographs can show.", True)


def _held_of_several(findings: StudyFindings, assessment: Assessment) -> Iterator[Remark]:
    """A line for each question and verdict, which lists the outcomes."""
    grouped = defaultdict(list)
    for outcome in assessment.outcomes:
        for question, (word, more_cases) in findings.verdicts(assessment, outcome).items():
            more = f" (about {more_cases} more cases would)" if more_cases else ""
            grouped[question, word].append(outcome.name + more)
    for (question, word), outcomes in sorted(grouped.items()):
        remedy = f" {RECALIBRATE}" if word == FAILED and _could_recalibrate(findings, assessment.cohort) else ""
        yield Remark(f"{question.capitalize()}, {word}: {', '.join(outcomes)}.{remedy}", word in (FAILED, UNKNOWN))


def _promise(metric: str, aim: float, verdict: Verdict, found: Statistic, cohort: ScoredCohort) -> Remark:
    ending = {
        HELD: "held: it is",
        AGREES: "agrees with the result within its interval, though the result is lower:",
        FAILED: "did not hold: it is",
        UNKNOWN: "can't be judged on so few cases: it is",
    }[verdict.word]
    more = _would_tell(verdict, cohort, "positive " if metric == "sensitivity" else "negative ")
    text = f"The promised {metric} of {percent(aim, 'g')} {ending} {proportion(found)}.{more}"
    return Remark(text, verdict.word in (FAILED, UNKNOWN))


def _calibration(findings: StudyFindings, verdict: Verdict, found: Statistics, cohort: ScoredCohort) -> Remark:
    slope, intercept = found["calibration_slope"], found["calibration_intercept"]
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
    }[verdict.word]
    risk, observed = percent(found["mean_risk"].value), percent(found["prevalence"].value)
    text = f"{opening}: the mean risk is {risk}, and {observed} were positive. The slope is {estimate(slope, '.2f')}."
    text += _would_tell(verdict, cohort)
    if verdict == Verdict(UNKNOWN):
        text += " No slope fits where the classes' risks don't overlap."
    if verdict.word == HELD and cohort.role == CROSS_VALIDATION:
        text += " The risks' scale was fitted on these patients, so only another cohort really tests it."
    if verdict.word == FAILED and _could_recalibrate(findings, cohort):
        text += f" {RECALIBRATE}"
    return Remark(text, verdict.word != HELD)


def _what_it_adds(findings: StudyFindings, assessment: Assessment, outcome: Outcome) -> Remark:
    metric, models, p = assessment.added[outcome.name]
    # Out of fold, covariates that tell nothing can score below chance. To beat that is no gain.
    adds = models[DIFFERENCE].low > 0 and models[COMBINED].low > CHANCE[metric]
    covariates = " and ".join(findings.covariates)
    opening = f"The photograph adds to {covariates}" if adds else f"The photograph isn't shown to add to {covariates}"
    return Remark(
        f"{opening}: {TITLES[metric]} is {estimate(models[COVARIATES])} without it and {estimate(models[COMBINED])} "
        f"with it. The difference is {estimate(models[DIFFERENCE], '+.3f')}, and p is {p_value(p, 'undefined')}.",
        not adds,
    )


def _how_they_differ(findings: StudyFindings, cohort: ScoredCohort) -> Remark:
    assert cohort.distances is not None
    words = notable_words(differences(cohort, findings.model.development))
    unfamiliar = int(np.sum(cohort.distances > 1))
    text = f"The model finds {unfamiliar} of {len(cohort.rows)} unfamiliar."
    if words:
        text = f"Many are {' and '.join(words)} than the development photographs. {text}"
    return Remark(text, bool(words) or unfamiliar > 0.1 * len(cohort.rows))


def _operating_point(found: Statistics, who: str) -> str:
    hits, passes = found["sensitivity"], found["specificity"]
    return (
        f"It found {hits.count} of {hits.of} positive {who}, a sensitivity of {proportion(hits)}, "
        f"and cleared {passes.count} of {passes.of} negative ones, a specificity of {proportion(passes)}."
    )


def _stated_threshold(findings: StudyFindings, threshold: float, outcome: str) -> str:
    """As a risk, with as many digits as a reader needs to get the report's counts from predictions.csv."""
    called = [assessment for assessment in findings.assessments if not assessment.cohort.is_out_of_fold]
    scores = np.array(
        [odds for each in called for own in each.outcomes if own.name == outcome for odds in own.log_odds]
    )
    for digits in range(1, 16):
        stated = f"{100 * expit(threshold):.{digits}f}"
        if 0 < float(stated) < 100 and np.array_equal(expit(scores) > float(stated) / 100, scores > threshold):
            break
    return f"{stated}%"


def _set_in_sample(findings: StudyFindings) -> list[str]:
    """The labels whose cases of one side have no out-of-fold score."""
    if not findings.development or findings.task.kind != "multilabel":
        return []
    return [outcome.name for outcome in findings.development.outcomes if len(np.unique(outcome.truth)) == 1]


def _would_tell(verdict: Verdict, cohort: ScoredCohort, side: str = "") -> str:
    if not verdict.more_cases:
        return ""
    case = "patient" if cohort.headcount.patients else "photograph"
    return f" About {verdict.more_cases} more {side}{case}{'s' if verdict.more_cases > 1 else ''} would tell."


def _could_recalibrate(findings: StudyFindings, cohort: ScoredCohort) -> bool:
    return cohort.role == EXTERNAL and findings.site_model is None


def _if_synthetic(is_synthetic: bool) -> str:
    return ", all synthetic" if is_synthetic else ""

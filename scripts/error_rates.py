"""How often intervals miss and false winners are named, in simulated studies that retlab's own code scores.

    python scripts/error_rates.py

prints the first table of docs/statistics.md, and the power. With the argument `metrics`, it prints the second table.
"""

import functools
import itertools
import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from retlab.config.evaluation import SplitSettings
from retlab.data.tasks import Task
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.comparison import PrimaryScore, clear_winner, compare, rankings
from retlab.evaluation.fitting import Fit, prediction_table
from retlab.evaluation.plan import Cell
from retlab.evaluation.scoring import (
    FitPredictions,
    estimate_metrics,
    operating_point,
    point_values,
    predictions_by_fit,
    primary_metric,
)
from retlab.evaluation.splits import make_splits
from retlab.stats.metrics import PRIMARY

NEGATIVES, FEATURES, DRAWS = 100, 16, 500


@dataclass
class Rates:
    """Shares of the studies. `covered` is of those with an interval."""

    withheld: float
    covered: float
    width: float
    winner: float

    @classmethod
    def of(cls, truths, intervals, winners=(np.nan,)):
        low, high = np.transpose(intervals)
        given = ~np.isnan(low)
        if not given.any():
            return cls(1, np.nan, np.nan, np.mean(winners))
        covered = (low <= truths) & (truths <= high)
        return cls(1 - given.mean(), covered[given].mean(), (high - low)[given].mean(), np.mean(winners))


def separation(auroc):
    return 2**0.5 * ndtri(auroc)


def names_a_winner(kind, estimates):
    scores = {
        Cell("data", "task", name, "probe", "1", "data"): PrimaryScore(PRIMARY[kind], found)
        for name, found in zip("ab", estimates, strict=True)
    }
    (ranked,) = rankings(scores).values()
    return clear_winner(ranked, compare(scores)) is not None


def paired_noise(random, *shape):
    """For two encoders, which share half of it."""
    return (random.normal(size=shape) + random.normal(size=(2, *shape))) / 2**0.5


def one_test_set(positives, auroc, studies, eyes=1, rival=None):
    """Normal scores. A patient's eyes share their label and 80% of their noise."""
    random, patients = np.random.default_rng([positives, round(100 * auroc)]), positives + NEGATIVES
    units = np.arange(patients).repeat(eyes)
    truth, intervals, winners = (units < positives)[:, None] * 1.0, [], []
    shifts = separation(np.array([auroc, rival or auroc]))[:, None, None] * truth
    for study in range(studies):
        noise = 0.8**0.5 * paired_noise(random, patients, 1)[:, units] + 0.2**0.5 * paired_noise(random, len(units), 1)
        fits = (FitPredictions(0, 0, np.arange(len(units)), truth, scores) for scores in shifts + noise)
        found = [estimate_metrics("binary", [fit], units, DRAWS, study, primary_metric)["auroc"] for fit in fits]
        intervals.append((found[0] - found[1] if rival else found[0]).interval())
        winners.append(names_a_winner("binary", found))
    return Rates.of(auroc - (rival or 0), intervals, winners)


def five_folds(positives, auroc, studies):
    """Each fold fits the difference of the class means, as a strongly penalised probe does, to normal features.

    `auroc` is the best that a head could reach. The truth is the fitted heads' mean AUROC, which has a closed form.
    """
    random, units = np.random.default_rng([positives, round(100 * auroc)]), np.arange(positives + NEGATIVES)
    truth = (units < positives)[:, None] * 1.0
    splits = make_splits("binary", truth, [None] * len(units), units, SplitSettings(), 0)
    cohort = Cohort("data", Task("task", "binary", ("task",)), truth, splits, 0.9, {})
    signal, truths, intervals, winners = separation(auroc) * np.eye(FEATURES)[0], [], [], []
    for study in range(studies):
        found = []
        for features in truth * signal + paired_noise(random, len(units), FEATURES):
            heads = [features[fold.train].T @ (truth[fold.train] - truth[fold.train].mean()) for fold in splits.folds]
            fits = [
                Fit(number, 0, None, 1, 0.0, len(fold.train), len(fold.val), {"data": features[fold.test] @ head})
                for number, (fold, head) in enumerate(zip(splits.folds, heads, strict=True))
            ]
            saved = predictions_by_fit(prediction_table(cohort, fits))
            found.append(estimate_metrics("binary", saved, units, DRAWS, study, primary_metric)["auroc"])
        truths.append(np.mean([ndtr(signal @ head / np.linalg.norm(head) / 2**0.5) for head in heads]))
        intervals.append(found[-1].interval())
        winners.append(names_a_winner("binary", found))
    return Rates.of(np.array(truths), intervals, winners)


def predictions(kind, rare, auroc, random, times=1):
    """Two encoders' predictions. Beside the rare class there are 100 cases, of one or two other classes."""
    sizes = {"binary": [NEGATIVES, rare], "regression": [rare]}.get(kind, [NEGATIVES // 2, NEGATIVES // 2, rare])
    classes = np.arange(len(sizes)).repeat(np.multiply(sizes, times))[:, None] * 1.0
    shift, members = separation(auroc), (classes == np.arange(len(sizes))) * 1.0
    if kind == "regression":
        signal = shift * random.normal(size=classes.shape)
        truth, logits = signal + random.normal(size=classes.shape), signal + paired_noise(random, *classes.shape)
    else:
        has = members[:, 1:] if kind == "binary" else members
        truth, logits = has if kind == "multilabel" else classes, shift * (has - 0.5) + paired_noise(random, *has.shape)
    return [FitPredictions(0, 0, np.arange(len(truth)), truth, own, threshold=1 - shift / 2) for own in logits]


def every_metric(kind, rare, auroc, studies):
    """By metric. The truth is that of a sample 3,000 times as large."""
    random = np.random.default_rng([rare, round(100 * auroc)])
    population = predictions(kind, rare, auroc, random, 3000)[:1]
    truths, intervals, winners = point_values(kind, population), [], []
    if kind == "binary":
        truths |= {name: found[0] for name, found in operating_point(population, population[0].rows)}
    for study in range(studies):
        first, second = predictions(kind, rare, auroc, random)
        found = estimate_metrics(kind, [first], first.rows, DRAWS, study)
        intervals.append({name: found[name].interval() for name in truths.keys() & found.keys()})
        if kind == "binary":
            intervals[-1] |= {name: rate[1:] for name, rate in operating_point([first], first.rows)}
        rival = estimate_metrics(kind, [second], first.rows, DRAWS, study, primary_metric)[PRIMARY[kind]]
        winners.append(names_a_winner(kind, [found[PRIMARY[kind]], rival]))
    return {name: Rates.of(truth, [study[name] for study in intervals], winners) for name, truth in truths.items()}


def _print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def _auroc_rows():
    two_eyes = functools.partial(one_test_set, eyes=2)
    designs = [
        ("One test set", one_test_set, 2000, [(10, 0.5), (10, 0.95), (30, 0.5), (30, 0.95)]),
        ("Two eyes each", two_eyes, 1000, [(30, 0.5), (30, 0.95)]),
        ("Five folds", five_folds, 500, [(10, 0.5), (30, 0.5), (30, 0.95)]),
    ]
    for title, simulate, studies, settings in designs:
        for positives, auroc in settings:
            rates = simulate(positives, auroc, studies)
            yield [title, positives, auroc, f"{rates.covered:.1%}", f"{rates.width:.2f}", f"{rates.winner:.1%}"]


def _metric_rows():
    for kind in ("binary", "ordinal", "multilabel", "regression"):
        sizes = (10, 30) if kind == "regression" else (1, 3, 10, 30)
        found = [every_metric(kind, rare, auroc, 300) for rare in sizes for auroc in (0.5, 0.95)]
        covered = min(rates.covered for by_metric in found for rates in by_metric.values() if rates.withheld < 0.5)
        winners = max(by_metric[PRIMARY[kind]].winner for by_metric in found)
        yield [kind, f"{covered:.1%}", f"{winners:.1%}"]


if __name__ == "__main__" and sys.argv[1:] == ["metrics"]:
    _print_table(["Task", "Least covered", "Most false winners"], _metric_rows())
elif __name__ == "__main__":
    _print_table(["Design", "Positives", "AUROC", "Covered", "Width", "False winner"], _auroc_rows())
    powers = ([count, f"{one_test_set(count, 0.9, 1000, rival=0.75).winner:.0%}"] for count in (10, 30))
    _print_table(["Positives", "0.9 is found to beat 0.75"], powers)

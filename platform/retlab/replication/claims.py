"""The RetMAE paper's claims that a small study can check, each as one difference with its interval."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from retlab.analysis.tracing import FULL, HIGH, LOW
from retlab.data.read_plan import Indices
from retlab.replication.gains import ALL_LABELS_MACRO, GOAL, Gains, Row
from retlab.stats.bootstrap import Estimate, Floats, bootstrap, mean_of_repeats, ratio
from retlab.stats.significance import ALPHA

ANALYSED = ("mae", "retmae")


def mark(low: float, high: float, p_value: float = 0) -> str:
    """`not seen` needs evidence too: an interval that rules out an effect of 0.02. With no interval, neither holds."""
    if low > 0 and p_value < ALPHA:
        return "seen"
    return "not seen" if high < GOAL else "undecided"


def probe_claims(gains: Gains) -> Iterator[Row]:
    arms = gains.by_seed
    if {"mae", "retmae"} <= arms.keys():
        change = gains.of("retmae") - gains.of("mae")
        yield _claim("HighFreqMI helps", "Macro AUROC, RetMAE minus MAE", 0.779 - 0.685, change)
    if {"retmae", "retmae-weak", "retmae-strong"} <= arms.keys():
        others = mean_of_repeats([gains.of("retmae-weak"), gains.of("retmae-strong")])
        change = arms["retmae"][0][ALL_LABELS_MACRO] - others
        measure = "Macro AUROC at 0.1, minus the mean at 0.01 and 1, with one seed"
        yield _claim("Its best weight is near 0.1", measure, 0.779 - (0.732 + 0.738) / 2, change)


def analysis_claims(
    tables: Mapping[str, Sequence[Row]], r2: Mapping[str, Floats], patients: Indices, draws: int
) -> Iterator[Row]:
    """`tables` are `analyze`'s, with encoders named as their arms. `r2` is each arm's for each scored photograph."""

    def of_mae(table: str, columns: Sequence[str] = ("value", "ci_low", "ci_high"), **wanted: str) -> Floats:
        rows = [row for row in tables[table] if (wanted | {"encoder": "mae"}).items() <= row.items()]
        return np.array([rows[-1][column] for column in columns], float)  # the mean over tasks is last

    low, high = (of_mae("token_subsets", metric="cka", subset=subset) for subset in (LOW, HIGH))
    measure = "MAE's CKA to the full input, low-frequency minus high-frequency tokens"
    yield _claim("MAE leans on low frequencies", measure, 0.990 - 0.164, low - high[[0, 2, 1]])  # at its widest

    found = of_mae("subset_comparisons", ("value", "ci_low", "ci_high", "p_holm"), subset=HIGH, minus=FULL)
    measure = "MAE's AUROC, high-frequency tokens minus all"
    yield _claim("High-frequency tokens alone do better", measure, 0.727 - 0.685, found)

    known = ~np.isnan(each := r2["retmae"] - r2["mae"])
    units = np.unique(patients[known], return_inverse=True)[1]
    sums, sizes = np.bincount(units, each[known]), np.bincount(units)
    change = bootstrap(lambda counts: {"mean": ratio(sums @ counts, sizes @ counts)}, len(sums), draws, 0)["mean"]
    measure = "Mean R² of token scores from the last block, RetMAE minus MAE (the paper: minus UrFound)"
    claim = "RetMAE's tokens decode high frequencies better"
    yield _claim(claim, measure, 0.9896 - 0.8185, replace(change, cases=len(sums)))


def _claim(claim: str, measure: str, published: float, found: Estimate | Floats) -> Row:
    """`found` may be a value, its interval and, if it has one, its p-value."""
    if isinstance(found, Estimate):
        found = np.array([found.value, *found.interval(), found.p_value()])
    value, low, high, *p_value = found.tolist()
    figures = {"published": round(published, 3), "value": value, "ci_low": low, "ci_high": high}
    return {"claim": claim, "measure": measure} | figures | {"mark": mark(low, high, *p_value)}

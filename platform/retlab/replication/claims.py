"""The RetMAE paper's claims that a small study can check, each as one difference with its interval."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from retlab.analysis.tracing import FULL, HIGH, LOW
from retlab.replication.gains import ALL_LABELS_MACRO, GOAL, Gains, Row
from retlab.stats.bootstrap import Estimate, Floats, bootstrap, mean_of

ANALYSED = ("mae", "retmae")


def mark(low: float, high: float) -> str:
    """`not seen` needs evidence too: an interval that rules out an effect of 0.02."""
    return "seen" if low > 0 else "not seen" if high < GOAL else "undecided"


def probe_claims(gains: Gains) -> Iterator[Row]:
    arms = gains.by_seed
    if {"mae", "retmae"} <= arms.keys():
        change = gains.of("retmae") - gains.of("mae")
        yield _claim("HighFreqMI helps", "Macro AUROC, RetMAE minus MAE", 0.779 - 0.685, change)
    if {"retmae", "retmae-weak", "retmae-strong"} <= arms.keys():
        change = arms["retmae"][0][ALL_LABELS_MACRO] - mean_of([gains.of("retmae-weak"), gains.of("retmae-strong")])
        measure = "Macro AUROC at 0.1, minus the mean at 0.01 and 1, with one seed"
        yield _claim("Its best weight is near 0.1", measure, 0.779 - (0.732 + 0.738) / 2, change)


def analysis_claims(tables: Mapping[str, Sequence[Row]], r2: Mapping[str, Floats], draws: int) -> Iterator[Row]:
    """`tables` are `analyze`'s, with encoders named as their arms. `r2` is each arm's for each photograph."""
    cka = {row["subset"]: row for row in tables["token_subsets"] if row["encoder"] == "mae" and row["metric"] == "cka"}
    low, high = cka[LOW], cka[HIGH]
    widest = low["value"] - high["value"], low["ci_low"] - high["ci_high"], low["ci_high"] - high["ci_low"]
    measure = "MAE's CKA to the full input, low-frequency minus high-frequency tokens"
    yield _claim("MAE leans on low frequencies", measure, 0.990 - 0.164, widest)

    contrasts = [
        r for r in tables["subset_comparisons"] if (r["encoder"], r["subset"], r["minus"]) == ("mae", HIGH, FULL)
    ]
    found = tuple(contrasts[-1][name] for name in ("value", "ci_low", "ci_high"))  # the mean over tasks is last
    measure = "MAE's AUROC, high-frequency tokens minus all"
    yield _claim("High-frequency tokens alone do better", measure, 0.727 - 0.685, found)

    each = r2["retmae"] - r2["mae"]
    each = each[~np.isnan(each)]
    change = bootstrap(lambda counts: {"mean": each @ counts / counts.sum(0)}, len(each), draws, 0)["mean"]
    measure = "Mean R² of token scores from the last block, RetMAE minus MAE (the paper: minus UrFound)"
    yield _claim("RetMAE's tokens decode high frequencies better", measure, 0.9896 - 0.8185, change)


def _claim(claim: str, measure: str, published: float, found: Estimate | tuple[float, ...]) -> Row:
    value, low, high = (found.value, *found.interval()) if isinstance(found, Estimate) else found
    figures = {"published": round(published, 3), "value": value, "ci_low": low, "ci_high": high}
    return {"claim": claim, "measure": measure} | figures | {"mark": mark(low, high)}

"""An analysis's answers and its `report.html`. It shows photographs, but no file name or patient ID."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from retlab.analysis.encoder_analysis import Row
from retlab.analysis.tracing import FEW, HIGH
from retlab.data.dataset import Dataset
from retlab.evaluation.cautions import Headcount
from retlab.reports import analysis_figures as figures
from retlab.reports.formats import p_value, with_interval
from retlab.reports.pages import render
from retlab.stats.bootstrap import Floats
from retlab.stats.significance import ALPHA

Tables = Mapping[str, list[Row]]


class AnalysisResults(NamedTuple):
    """All that an analysis found."""

    dataset: Dataset
    tables: Tables
    parts: Mapping[str, Mapping[str, Any]]  # by encoder: its `picture` and `per_image_r2`
    shares: Mapping[str, Floats]  # by dataset: each image's share of high-frequency pixels
    warnings: Sequence[str]


def answers(tables: Tables) -> list[str]:
    """A sentence or two for each encoder, and one for the comparison with a reference."""
    encoders = dict.fromkeys(row["encoder"] for row in tables["token_subsets"])
    found = [_cka_answer(tables, encoder) + _auroc_answer(tables, encoder) for encoder in encoders]
    if shares := tables.get("high_frequency_share"):
        data, reference = shares
        found.append(
            f"The median image has {data['median_share']:.1%} high-frequency pixels in {data['data']}, and "
            f"{reference['median_share']:.1%} in {reference['data']} (Mann-Whitney p = {data['mann_whitney_p']:.2g})."
        )
    return found


def _cka_answer(tables: Tables, encoder: str) -> str:
    rows = [row for row in tables["token_subsets"] if row["encoder"] == encoder and row["metric"] == "cka"]
    cka = {row["subset"]: row["value"] for row in rows}
    return (
        f"{encoder}: CKA to the full input is {cka[HIGH]:.2f} for high-frequency tokens, "
        f"and {cka[FEW]:.2f} for as many random ones."
    )


def _auroc_answer(tables: Tables, encoder: str) -> str:
    rows = [row for row in tables.get("subset_comparisons", ()) if row["encoder"] == encoder and row["minus"] == FEW]
    if not rows or math.isnan(rows[-1]["value"]):
        return ""
    row = rows[-1]  # the mean over tasks, where there are several
    if math.isnan(row["p_holm"]):
        verdict = "which can't be tested"
    else:
        side = "clearly ahead" if row["value"] > 0 else "clearly behind"
        verdict = f"Holm p = {p_value(row['p_holm'])}: {side if row['p_holm'] < ALPHA else 'no clear difference'}"
    return f" In AUROC ({row['task']}), high-frequency minus random is {_interval(row)}, {verdict}."


def analysis_report(results: AnalysisResults, pictures: bool) -> str:
    tables, parts = results.tables, results.parts
    encoders, subsets, decoded = list(parts), tables["token_subsets"], tables["decodability"]
    tasks = list(dict.fromkeys(row["task"] for row in subsets if row["task"]))
    titles = {row["subset"]: figures.subset_title(row) for row in subsets}
    per_image_r2 = {name: part["per_image_r2"] for name, part in parts.items()}
    return render(
        "analysis.html",
        title=f"Inside {encoders[0] if len(encoders) == 1 else 'the encoders'}, on {results.dataset.name}",
        answers=answers(tables),
        warnings=results.warnings,
        synthetic=results.dataset.synthetic,
        headcount=Headcount.of(results.dataset, np.arange(len(results.dataset.manifest))),
        counts=decoded[0],
        subsets=_subsets_table(subsets, tasks, titles),
        subsets_figure=figures.subsets_figure(subsets, encoders, tasks[-1] if tasks else None),
        contrasts=_contrasts_table(tables.get("subset_comparisons", ()), titles),
        layers_figure=figures.layers_figure(tables["layer_cka"], encoders),
        decodability=_decodability_table(decoded),
        decodability_figure=figures.decodability_figure(decoded, per_image_r2),
        pictures={name: part["picture"] for name, part in parts.items() if part["picture"] and pictures},
        shares_figure=figures.shares_figure(results.shares) if results.shares else None,
    )


def _subsets_table(rows: Sequence[Row], tasks: Sequence[str], titles: Mapping[str, str]) -> list[list[str]]:
    lines: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        line = lines.setdefault((row["encoder"], row["subset"]), [row["encoder"], titles[row["subset"]]])
        line.append(_interval(row))
    return [["Encoder", "Tokens", "CKA", *(f"AUROC, {task}" for task in tasks)], *lines.values()]


def _contrasts_table(rows: Sequence[Row], titles: Mapping[str, str]) -> list[list[str]]:
    lines = [["Encoder", "Task", "Subsets", "Difference in AUROC", "Holm p"]]
    for row in rows:
        subsets = f"{titles[row['subset']]} − {titles[row['minus']]}"
        lines.append([row["encoder"], row["task"], subsets, _interval(row), p_value(row["p_holm"])])
    return lines


def _decodability_table(rows: Sequence[Row]) -> list[list[str]]:
    lines = [["Encoder", "From", "Block", "Pooled R²", "Per image: median (quartiles)"]]
    for row in rows:
        quartiles = with_interval(row["per_image_median"], row["per_image_q1"], row["per_image_q3"])
        block = f"{row['block']} ({row['depth']})"
        lines.append([row["encoder"], row["source"], block, _interval(row, "pooled_r2"), quartiles])
    return lines


def _interval(row: Row, name: str = "value") -> str:
    return with_interval(row[name], row["ci_low"], row["ci_high"])

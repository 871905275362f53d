"""Each arm's AUROC and its gain over the start, from the evaluations' saved predictions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.analysis.encoder_analysis import Row, auroc_of
from retlab.data.dataset import Dataset
from retlab.evaluation.comparison import ALL_DATASETS, MACRO_AVERAGE
from retlab.evaluation.scoring import number_units
from retlab.io.records import fingerprint
from retlab.replication.arms import START
from retlab.stats.bootstrap import Estimate, mean_of, mean_of_repeats
from retlab.stats.significance import ALPHA

Key = tuple[str, str, str]  # budget, dataset and task
Aurocs = dict[Key, Estimate]
ALL_LABELS_MACRO: Key = ("1", ALL_DATASETS, MACRO_AVERAGE)
GOAL = 0.02
COLUMNS: tuple[str, ...] = ("arm", "budget", "dataset", "task", "seeds", "auroc", "ci_low", "ci_high", "seed_sd")
COLUMNS += ("gain", "gain_low", "gain_high", "p_value")


def aurocs(predictions: pa.Table, datasets: Mapping[str, Dataset], draws: int) -> Aurocs:
    """Of one encoder. The draws follow from the dataset's name alone, so any two encoders' are paired."""
    found: Aurocs = {}
    cells = predictions.group_by(["budget", "dataset", "task"], use_threads=False).aggregate([]).to_pylist()
    for budget in dict.fromkeys(cell["budget"] for cell in cells):
        own = {}
        for name, task in ((cell["dataset"], cell["task"]) for cell in cells if cell["budget"] == budget):
            dataset, scored = datasets[name], predictions.filter(pc.field("dataset") == name)
            rows = pc.index_in(scored["id"], dataset.manifest["id"]).to_numpy()
            is_own = (pc.field("budget") == budget) & (pc.field("task") == task)
            table = scored.append_column("row", [rows]).filter(is_own)
            units, seed = number_units(dataset.units, rows), int(fingerprint(name), 16)
            own[budget, name, task] = auroc_of(dataset.tasks[task].kind, table, units, draws, seed)
        defined = [estimate for estimate in own.values() if not np.isnan(estimate.value)]
        found |= own | ({(budget, ALL_DATASETS, MACRO_AVERAGE): mean_of(defined)} if defined else {})
    return found


@dataclass(frozen=True)
class Gains:
    """The AUROCs of the start and of each arm's seeds, on the same draws of patients."""

    by_seed: Mapping[str, list[Aurocs]]  # by arm

    def of(self, arm: str, key: Key = ALL_LABELS_MACRO) -> Estimate:
        return mean_of_repeats([seed[key] for seed in self.by_seed[arm]])

    def rows(self) -> Iterator[Row]:
        for arm, seeds in self.by_seed.items():
            for key in seeds[0]:
                own, gain = self.of(arm, key), self.of(arm, key) - self.of(START, key)
                spread = float(np.std([seed[key].value for seed in seeds], ddof=1)) if len(seeds) > 1 else None
                change = (None,) * 4 if arm == START else (gain.value, *gain.interval(), gain.p_value())
                values = arm, *key, len(seeds), own.value, *own.interval(), spread, *change
                yield dict(zip(COLUMNS, values, strict=True))


def goal_reached(rows: list[Row]) -> tuple[bool | None, str]:
    """By the probe on all labels: a clear gain of 0.02, and no task's interval below zero. None if it can't be told."""
    own = [row for row in rows if row["arm"] == "default" and row["budget"] == ALL_LABELS_MACRO[0]]
    macro = next((row for row in own if row["task"] == MACRO_AVERAGE), None)
    if macro is None or any(math.isnan(row["gain_high"]) for row in own):
        return None, f"The goal of +{GOAL} macro AUROC can't be judged: a task has too few test cases for an interval."
    worse = [f"{row['dataset']} {row['task']}" for row in own if row is not macro and row["gain_high"] < 0]
    reached = bool(macro["gain"] >= GOAL and macro["gain_low"] > 0 and macro["p_value"] < ALPHA and not worse)
    losses = f"seems worse on {', '.join(worse)}" if worse else "is clearly worse on no task"
    return reached, (
        f"The tuned ViT recipe changes macro AUROC by {macro['gain']:+.3f} ({macro['gain_low']:+.3f} to "
        f"{macro['gain_high']:+.3f}), and {losses}. The goal of +{GOAL} is {'reached' if reached else 'not reached'}."
    )

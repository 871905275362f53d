"""The table of runs on which `retlab ui` opens. MLflow's own shows no score or setting, and folds child runs away."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from retlab.tracking.store import Store

VIEW, NAME_COLUMN = "retlab", "attributes.`Run Name`"
SCORES = ("primary", "primary_ci_low", "primary_ci_high", "validation/primary", "validation/macro_auroc", "dice")
SUBJECTS = ("recipe", "encoder", "dataset", "task", "protocol", "budget")
NEWEST_RUNS, MOST_SETTINGS = 500, 6


def save_overview(store: Store) -> str:
    """Saves the view in each experiment that has retlab's runs. Returns the address of the latest one, from the `#`."""
    client, latest = store.client, (0, "")
    for experiment in client.search_experiments():
        number = experiment.experiment_id
        if runs := client.search_runs([number], "tags.`retlab.kind` != ''", max_results=NEWEST_RUNS):
            client.set_experiment_tag(number, f"mlflow.sharedViewState.{VIEW}", json.dumps(_view(runs)))
            address = f"#/experiments/{number}/runs?workflowType=machine_learning&viewStateShareKey={VIEW}"
            latest = max(latest, (runs[0].info.start_time, address))
    return latest[1]


def _view(runs: Sequence[Any]) -> dict[str, Any]:
    scores = [name for name in SCORES if any(name in run.data.metrics for run in runs)]
    subjects = [name for name in SUBJECTS if any(name in run.data.params for run in runs)]
    columns = [f"metrics.`{name}`" for name in scores]
    columns += [f"params.`{name}`" for name in (*_varied_settings(runs), *subjects)]
    return {
        "selectedColumns": columns,
        "columnOrder": [NAME_COLUMN, *columns],
        "columnWidths": {NAME_COLUMN: 420},
        "orderByKey": "attributes.`created`",  # the usual order, under a name for which MLflow unfolds the children
    }


def _varied_settings(runs: Sequence[Any]) -> list[str]:
    """Those that differ among pre-training runs, trials or the encoders that were scored, the loss's first."""
    values = defaultdict(set)
    for run in runs:
        is_training = run.data.tags["retlab.kind"] in ("pretrain", "trial")
        for name, value in run.data.params.items():
            if is_training or name.startswith("loss.") or name == "pretraining_seed":
                values[name].add(value)
    varied = (name for name, found in values.items() if len(found) > 1 and name not in ("trial", *SUBJECTS))
    return sorted(varied, key=lambda name: (not name.startswith("loss."), name))[:MOST_SETTINGS]

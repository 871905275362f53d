"""Measuring what the papers' tables hold, as far as the user's data sets and weights go."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from retlab.cluster.connection import Cluster
from retlab.cluster.devices import open_device
from retlab.cluster.placement import own_device
from retlab.commands.analyze import analyze
from retlab.commands.evaluate import evaluate
from retlab.commands.replicate_study import prepared, pretrained
from retlab.config.common import PrepareSettings
from retlab.config.replication import ReplicateSettings
from retlab.encoders.loading import load_encoder
from retlab.evaluation.protocols import BUILT_IN
from retlab.evaluation.task_rules import find_task
from retlab.io.records import fingerprint
from retlab.io.storage import Location, PathLike
from retlab.replication.arms import PAPER_ARMS
from retlab.replication.overhead import MODEL, measure_overhead
from retlab.replication.published import DATA_SETS, ENCODERS, OVERHEAD, Measurement, Row, measurements_of, side_by_side
from retlab.reports.spreadsheet import read_csv
from retlab.reports.terminal import say

CORPUS, AUXILIARY = "pretraining", "ret-clip"
EXTERNAL, EXTERNAL_SOURCE = "aptos", "idrid"  # the first is only tested, with the second's heads
Folders = Mapping[str, Location]  # by data set


def fill_tables(
    cluster: Cluster, folder: Location, present: Folders, encoders: Mapping[str, str], settings: ReplicateSettings
) -> tuple[list[Row], list[str]]:
    """Each published figure beside retlab's, and what those without one need."""
    missing = [f"{name}: there is no such folder." for name in DATA_SETS if name not in present]
    missing += [f"{name}: give --encoder {name}, or {name}@PATH." for name in ENCODERS if name not in encoders]
    if CORPUS not in present:
        missing.append(f"{', '.join(PAPER_ARMS)}: there is no folder '{CORPUS}' of photographs to pre-train them on.")
    elif AUXILIARY not in encoders:
        missing.append(f"{', '.join(name for name in PAPER_ARMS if 'aux' in name)}: their teacher is {AUXILIARY}.")
    arms = PAPER_ARMS if CORPUS in present else {}
    wanted = [measurement for name in (*encoders, *arms) for measurement in measurements_of(name)]
    datasets = {}
    for name, tasks in _tasks_by_dataset(wanted, present).items():
        dataset = prepared(cluster, present[name], folder, PrepareSettings())
        if lacking := [task for task in tasks if find_task(dataset, task) is None]:
            missing.append(f"{name}: this copy lacks the task {', '.join(sorted(lacking))}.")
        else:
            datasets[name] = dataset.folder

    measured = {name: _measure(folder, name, source, datasets, settings) for name, source in encoders.items()}
    teacher = {"loss.aux_encoder": encoders[AUXILIARY]} if AUXILIARY in encoders else {}
    for name, arm in arms.items():
        recipe = arm.settings(teacher | settings.pretrain, settings.study.seeds[0])
        if recipe.loss.aux_encoder != AUXILIARY:  # which can't be downloaded
            run = pretrained(folder, name, recipe, [present[CORPUS]])
            measured[name] = _measure(folder, name, run, datasets, settings)
            measured[name] |= _analyse(folder, name, run, datasets, settings)
    measured[OVERHEAD] = _overhead(folder, settings)
    return list(side_by_side(measured)), missing


def _tasks_by_dataset(wanted: Iterable[Measurement], datasets: Folders) -> dict[str, list[str]]:
    """Of those among the `datasets` that are wanted. CKA needs a dataset, but no task."""
    tasks: dict[str, list[str]] = {}
    for dataset, task in dict.fromkeys((measurement.dataset, measurement.task) for measurement in wanted):
        if dataset in datasets:
            tasks.setdefault(dataset, []).extend([task] if task else [])
    return tasks


def _measure(
    folder: Location, name: str, source: PathLike, datasets: Folders, settings: ReplicateSettings
) -> dict[Measurement, float]:
    """The figures that `evaluate` gives."""
    wanted = [each for each in measurements_of(name) if each.protocol in BUILT_IN and each.dataset != EXTERNAL]
    if not (by_dataset := _tasks_by_dataset(wanted, datasets)):
        return {}
    encoder, rows = load_encoder(source), []
    for dataset, tasks in by_dataset.items():
        say(f"Scoring {name} on {dataset}.", "bold")
        external = [EXTERNAL] if dataset == EXTERNAL_SOURCE and EXTERNAL in datasets else []
        out = folder / f"evaluations/{'.'.join([name, dataset, *external])}"
        evaluate(
            encoder,
            datasets[dataset],
            out,
            task=tasks,
            external=[datasets[other] for other in external],
            protocol=list(dict.fromkeys(each.protocol for each in wanted if each.dataset == dataset)),
            overrides={"probe.specificity": 0.9} | settings.evaluate,
        )
        fitted = (row for row in read_csv(out / "results.csv") if row["protocol"] != "zero-shot")
        rows += [row for row in fitted if row["calibrated"] == "False"]
        if (out / "prompts.csv").is_file():
            rows += [row for row in read_csv(out / "prompts.csv") if row["prompt"] == "mean"]
    return {Measurement._make(map(row.get, Measurement._fields)): float(row["value"]) for row in rows if row["value"]}


def _analyse(
    folder: Location, name: str, source: PathLike, datasets: Folders, settings: ReplicateSettings
) -> dict[Measurement, float]:
    """The token subsets of tables 1 and 11. An analysis has no external set, so APTOS is probed on its own folds."""
    wanted = [each for each in measurements_of(name) if each.protocol not in BUILT_IN]
    shared = {key: value for key, value in settings.evaluate.items() if key.partition(".")[0] in ("seed", "splits")}
    measured = {}
    for dataset, tasks in _tasks_by_dataset(wanted, datasets).items():
        found = analyze(source, datasets[dataset], folder / f"analyses/{name}.{dataset}", task=tasks, overrides=shared)
        for row in (row for row in found.tables["token_subsets"] if row["value"] is not None):
            measured[Measurement(dataset, row["task"], row["subset"], row["metric"], "1")] = row["value"]
    return measured


def _overhead(folder: Location, settings: ReplicateSettings) -> dict[Measurement, float]:
    """Measured once, in this process."""
    model = {key: value for key, value in settings.pretrain.items() if key.startswith("model.")}
    if not (file := folder / f"overhead-{fingerprint(model)[:8]}.json").is_file():
        device = open_device(own_device("auto"))
        say(f"Timing a forward pass on the device {device.type}, for table 12.")
        file.write_json(measure_overhead(PAPER_ARMS["retmae"].settings(MODEL | model, 0), device))
    costs = file.read_json()
    return {Measurement("", "", part, unit, "1"): value for part in costs for unit, value in costs[part].items()}

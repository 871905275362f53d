"""The study: pre-train each arm, score each encoder once on the test sets, and analyse MAE and RetMAE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from retlab.analysis.encoder_analysis import patient_groups
from retlab.analysis.tracing import DEPTHS, SOURCES
from retlab.cluster.connection import Cluster
from retlab.commands.analyze import analyze
from retlab.commands.evaluate import evaluate
from retlab.commands.pretrain import pretrain
from retlab.config.common import PrepareSettings
from retlab.config.evaluation import AnalyzeSettings
from retlab.config.loading import to_yaml
from retlab.config.replication import ReplicateSettings
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.data.inventory import take_inventory
from retlab.data.labels.own_tables import LabelOptions
from retlab.encoders.loading import load_encoder
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.replication.arms import ARMS, START
from retlab.replication.claims import ANALYSED, analysis_claims, probe_claims
from retlab.replication.gains import Aurocs, Gains, Row, aurocs
from retlab.replication.study_data import STUDY_SETS
from retlab.reports.spreadsheet import read_csv
from retlab.reports.terminal import say
from retlab.workflows.datasets import prepare_inventory

# The study draws its own intervals from the predictions, so each evaluation's can be rough.
EVALUATION = {"few_shot.fractions": [0.1], "report.draws": 500}
Runs = Mapping[str, list[Location]]  # by arm, one for each seed


def planned_runs(settings: ReplicateSettings) -> dict[str, list[PretrainSettings]]:
    """By arm, one for each seed."""
    arms, seeds = settings.study.arms or tuple(ARMS), tuple(dict.fromkeys(settings.study.seeds))
    if unknown := [arm for arm in arms if arm not in ARMS]:
        raise UserError(f"There is no arm '{unknown[0]}'. The arms are: {', '.join(ARMS)}.")
    return {
        name: [arm.settings(settings.pretrain, seed) for seed in (seeds[:1] if arm.one_seed else seeds)]
        for name, arm in ARMS.items()
        if name in arms
    }


def prepared(
    cluster: Cluster, source: Location, folder: Location, settings: PrepareSettings, for_study: bool = False
) -> Dataset:
    """With its publisher's splits and tasks, or with the study's."""
    inventory = take_inventory(source, LabelOptions(layout=source.name))
    if for_study:
        inventory = inventory.relabelled(STUDY_SETS[source.name](inventory.labelling))
    return prepare_inventory(cluster, inventory, folder / f"datasets/{source.name}", settings)


def pretrained(folder: Location, name: str, settings: PretrainSettings, data: list[Location]) -> Location:
    """A finished run in `folder`."""
    say(f"Pre-training {name}.", "bold")
    (recipe := folder / f"recipes/{name}.yaml").write_text(to_yaml(settings))
    return Location.of(pretrain(recipe, data, folder / f"runs/{name}").out)


def run_study(
    folder: Location, datasets: Mapping[str, Dataset], settings: ReplicateSettings
) -> tuple[list[Row], list[Row]]:
    """The scores and the claims."""
    data = [dataset.folder for dataset in datasets.values()]

    def scored(encoder: Location) -> Aurocs:
        say(f"Scoring {encoder.name}.", "bold")
        out = folder / f"evaluations/{encoder.name}"
        evaluate(encoder, data, out, protocol=["probe", "few-shot"], overrides=EVALUATION | settings.evaluate)
        return aurocs((out / "predictions.parquet").read_table(), datasets, settings.study.draws)

    runs = {
        arm: [pretrained(folder, f"{arm}-{recipe.seed}", recipe, data) for recipe in recipes]
        for arm, recipes in planned_runs(settings).items()
    }
    encoders = {START: [next(iter(runs.values()))[0] / "start"]} | runs
    gains = Gains({arm: list(map(scored, seeds)) for arm, seeds in encoders.items()})
    analysed = _analysed(runs, next(iter(datasets.values())), folder / "analysis", settings)
    return list(gains.rows()), [*probe_claims(gains), *analysed]


def _analysed(runs: Runs, dataset: Dataset, out: Location, settings: ReplicateSettings) -> list[Row]:
    """The claims about MAE's and RetMAE's insides, from their first seed."""
    if not set(ANALYSED) <= runs.keys():
        return []
    encoders, draws = [replace(load_encoder(runs[arm][0]), name=arm) for arm in ANALYSED], settings.study.draws
    shared = {key: value for key, value in settings.evaluate.items() if key.startswith("features.")}
    found = analyze(encoders, dataset.folder, out, overrides=shared | {"analysis.draws": draws})
    each, column = read_csv(out / "decodability_per_image.csv"), f"{SOURCES[0]}, {DEPTHS[-1]}"
    r2 = {arm: np.array([float(row[column] or "nan") for row in each if row["encoder"] == arm]) for arm in ANALYSED}
    patients = dataset.units[patient_groups(dataset, AnalyzeSettings().seed) % 2 == 1]  # of the scored half
    return list(analysis_claims(found.tables, r2, patients, draws))

"""Trials that each pre-train on Ray Train, and are then probed on validation data."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import ResourcesNeverCame
from retlab.cluster.resources import Capacity, WorkerPlan, plan_trials
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.data.selection import Selection, select_for_pretraining, select_without, selection_of_run
from retlab.data.tasks import Kind
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import encoders_in_files, load_encoder
from retlab.errors import RetlabError, StorageError, UserError, first_line
from retlab.evaluation.cautions import exposure_warnings
from retlab.evaluation.fitting import prediction_table, probe_fit
from retlab.evaluation.plan import Plan
from retlab.evaluation.scoring import FitPredictions, estimate_metrics, predictions_by_fit
from retlab.evaluation.splits import Budget
from retlab.io.storage import Location
from retlab.pipeline.trials import Trainable, send_report, training_trials
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.pretraining.sample import check_objectives
from retlab.pretraining.start import starting_encoder
from retlab.reports.search_findings import SearchFindings, training_findings
from retlab.reports.search_report import shown_candidates
from retlab.reports.terminal import progress_bar, say, warn
from retlab.search.journal import Report, Trial
from retlab.search.ranking import PairedScores, RankedCandidate
from retlab.search.space import Space
from retlab.stats.bootstrap import Estimate, mean_of
from retlab.stats.metrics import Metrics, Weights, ranking
from retlab.workflows.datasets import run_inputs
from retlab.workflows.evaluation_grid import by_dataset, resampling_of
from retlab.workflows.features import Features
from retlab.workflows.jobs import run_job
from retlab.workflows.pretraining import PretrainingSession
from retlab.workflows.run_sources import encoder_names
from retlab.workflows.validation import MACRO_AUROC, Validation

DRAWS = 2000


@dataclass(frozen=True)
class _TrialInputs:
    """What every trial is sent."""

    space: Space
    folder: Location
    datasets: list[Dataset]
    selection: Selection
    validation: Validation
    capacity: Capacity
    resources: WorkerPlan
    midway: float | None


class TrainingSearch:
    """A search for the settings whose pre-training gives the best validation AUROC."""

    metric = MACRO_AUROC

    def __init__(
        self,
        cluster: Cluster,
        space: Space,
        datasets: Sequence[Dataset],
        labelled: Sequence[Dataset],
        folder: Location,
        holds_out: bool,
    ) -> None:
        """With `holds_out`, no trial pre-trains on the patients that it is scored on."""
        self.cluster, self.space, self.folder = cluster, space, folder
        if not (labelled := labelled or [dataset for dataset in datasets if dataset.tasks]):
            raise UserError("Trials are ranked by probes, and no --data has labels. Add --eval DATASET.")
        base, capacity = space.base, cluster.capacity_for(space.base.train.device)
        self.at_once, resources = plan_trials(base.train, capacity, min(space.options.concurrency, space.trials))
        self.workers = replace(resources, workers=self.at_once * resources.workers)  # of all the trials
        _check_corners(space)
        holds_out = holds_out and space.options.score_on == "validation"
        self.validation = validation = Validation(labelled, base, space.options.tasks, space.options.score_on)
        if holds_out:  # one set of patients for all candidates and seeds
            validation.hold_out(encoders_in_files(encoder_names(space.corner_settings())), None)
        selection, seen = _selection(space, datasets, validation, holds_out)
        if len(selection.corpus) < 2:
            raise UserError(f"There are {len(selection.corpus)} photographs to train on. Add data.")
        start = starting_encoder(base)
        self.cautions = [*validation.plan.warnings, *exposure_warnings(validation.plan, start.name, start.origin)]
        if seen:
            self.cautions.append(
                f"The trials pre-train, without labels, on {seen} photographs of patients that they are scored on, "
                "so scores may be too high. A new search with search.score_on=validation holds those out."
            )
        for caution in self.cautions:
            warn(caution)
        self.start = validation.measure(validation.features(self.cluster, start))
        if MACRO_AUROC not in self.start:
            raise UserError("Trials are ranked by AUROC, and no task has two classes in its validation photographs.")
        say(
            f"The starting encoder's validation AUROC is {self.start[MACRO_AUROC]:.3f}. "
            f"Trials at once: {self.at_once}, each on {resources}."
        )
        midway = midway_share(space) if space.options.early_stopping else None
        self.shared = _TrialInputs(
            space, folder / "trials", list(datasets), selection, validation, capacity, resources, midway
        )

    def trainable(self) -> Trainable:
        self._cache_teachers()
        return training_trials(functools.partial(_trial, self.shared), self.at_once)

    def findings(self, candidates: Sequence[RankedCandidate]) -> SearchFindings:
        sentences = [
            f"Each trial is a pre-training run, probed on {self.validation.describe()}.",
            "The score is the mean AUROC. No test label was scored.",
            *(self.cautions or ["No trial was trained on the scored photographs, or on their patients."]),
        ]
        trials = [trial for candidate in shown_candidates(self.space, candidates) for trial in candidate.trials]
        paired = self._paired_scores(trials)
        return training_findings(self.space, candidates, self.start, self.metric, paired, " ".join(sentences))

    def _cache_teachers(self) -> None:
        """The first trial's. Trials that begin together would each compute them, unseen and on one worker."""
        space, shared = self.space, self.shared
        settings = space.settings(space.rows[0] if space.rows else {}, space.seeds[0])
        selection = shared.selection.share(settings.train.data_fraction, settings.seed)
        has_teachers = settings.loss.start_views_weight or settings.loss.aux_weight or settings.loss.teachers
        if not has_teachers or len(selection.corpus) < settings.train.batch_size:
            return
        scratch = self.folder / "teachers"
        session = PretrainingSession(self.cluster, scratch, settings, space.options.recipe, _Relay(), shared.resources)
        session.selection = selection
        session.cache_teachers()
        scratch.remove()

    def _paired_scores(self, trials: Sequence[Trial]) -> PairedScores:
        start, scores = self._score("start", lambda: starting_encoder(self.space.base)), {}
        with progress_bar("Bootstrapping", len(trials)) as advance:
            for done, trial in enumerate(trials, 1):
                encoder = self.folder / f"trials/{trial.name}/encoder"
                if encoder.is_dir() or self._predictions(trial.name).is_file():
                    scores[trial.number] = self._score(trial.name, functools.partial(load_encoder, encoder))
                advance(done, "")
        return PairedScores(start, scores)

    def _score(self, name: str, load: Callable[[], Encoder]) -> Estimate:
        """A trial's last probe left its features in the cache, so only the probes are fitted again."""
        file, plan = self._predictions(name), self.validation.plan
        if not file.is_file():
            file.write_table(_validation_predictions(plan, self.validation.features(self.cluster, load())))
        return _macro_auroc(plan, file.read_table())

    def _predictions(self, name: str) -> Location:
        return self.folder / f"predictions/{name}.parquet"


def _selection(
    space: Space, datasets: Sequence[Dataset], validation: Validation, holds_out: bool
) -> tuple[Selection, int]:
    """What the trials pre-train on, and how many of those photographs show a patient who is scored."""
    use_held_out, separate_ids = space.base.train.use_held_out, space.base.separate_patient_ids
    probed, scored = list(validation.plan.datasets.values()), validation.scored_rows()
    if use_held_out:  # even so, a search keeps the patients that it scores apart
        unseen = select_without(datasets, scored, separate_ids)
    else:
        unseen = select_for_pretraining(datasets, False, probed, separate_ids, scored)
    selection = unseen if holds_out else select_for_pretraining(datasets, use_held_out, probed, separate_ids)
    return selection, len(selection.corpus) - len(unseen.corpus)


def _check_corners(space: Space) -> None:
    """A teacher that can't be loaded, or a faulty objective, would otherwise fail one trial after another."""
    tried: set[frozenset[str]] = {frozenset()}
    for settings in space.corner_settings():
        named: dict[str, Any] = {**settings.loss.custom, **settings.loss.teachers}
        if (terms := frozenset(name for name, term in named.items() if term.weight)) not in tried:
            tried.add(terms)
            start = starting_encoder(settings)
            check_objectives(settings, start, load_teachers(settings, start))


def midway_share(space: Space) -> float:
    """Halfway through the latest HighFreqMI phase of the space, with the encoder thawed. All are judged there."""
    all_on = max(max(corner.loss.last_start(), corner.optimizer.freeze_encoder) for corner in space.corner_settings())
    return (1 + all_on) / 2


def fitting_batch(settings: PretrainSettings, photographs: int, workers: int) -> int:
    """A subset that is smaller than a batch is one batch."""
    multiple = workers * settings.train.accumulation
    return min(settings.train.batch_size, max(multiple, photographs - photographs % multiple))


def _trial(shared: _TrialInputs, trial: Trial) -> Report:
    torch.set_num_threads(1)
    try:
        return _pretrain(trial, shared)
    except (StorageError, ResourcesNeverCame) as error:
        return Report(outage=str(error))
    except RetlabError as error:  # a diverged run among them. Tune repeats a trial that crashes in another way
        return Report(end="failed", note=first_line(error))


def _pretrain(trial: Trial, shared: _TrialInputs) -> Report:
    settings = shared.space.settings(trial.values, trial.seed)
    folder, relay = shared.folder / trial.name, _Relay(trial.mlflow_run_id)
    begun_with = selection_of_run(folder, shared.datasets)
    selection = begun_with or shared.selection.share(settings.train.data_fraction, trial.seed)
    count, note = len(selection.corpus), ""
    if (batch := fitting_batch(settings, count, shared.resources.workers)) > count:
        raise UserError(f"{count} photographs are too few for one batch.")
    if batch < settings.train.batch_size:
        settings = shared.space.settings(trial.values | {"train.batch_size": batch}, trial.seed)
        note = f"The batch is {batch}, since there are {count} photographs."
    with Cluster(shared.capacity, settings=settings.cluster) as cluster:
        session = PretrainingSession(cluster, folder, settings, shared.space.options.recipe, relay, shared.resources)
        session.datasets, session.selection, session.validation = shared.datasets, selection, shared.validation
        schedule = session.schedule().probing_at(shared.midway)
        relay.midway_step = next((step for step in schedule.probe_steps or () if step < schedule.steps), None)
        inputs, train = run_inputs(settings, shared.datasets, []), functools.partial(session.train, schedule=schedule)
        run_job(folder, "run", inputs, train, tracker=relay, has_more_to_do=True, wait=True)
    metrics = relay.scores | {"photographs": count, "steps": schedule.steps}
    return Report(metrics, schedule.steps, end="finished", note=note)


class _Relay:
    """A trial's stand-in for MLflow. It sends metrics to the search's driver, and leaves pictures in the folder."""

    def __init__(self, mlflow_run_id: str | None = None) -> None:
        self.id = mlflow_run_id or ""
        self.midway_step: int | None = None
        self.scores: dict[str, float] = {}  # the newest, which Tune's last result must hold too

    @contextlib.contextmanager
    def run(self, *_: Any) -> Iterator[_Relay]:
        yield self

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        self.scores = dict(metrics) if MACRO_AUROC in metrics else self.scores
        send_report(Report(dict(metrics), step, MACRO_AUROC in metrics and step == self.midway_step))

    def log_file(self, path: str, content: bytes) -> None:
        """Nothing is sent."""


def _validation_predictions(plan: Plan, features: Features) -> pa.Table:
    """A row for each task and scored photograph. `features` are those of the plan's needed photographs."""
    spread, tables = by_dataset(plan, features), []
    for cohort in plan.cohorts:
        folds = range(len(cohort.splits.folds))
        table = prediction_table(
            cohort, [probe_fit(cohort, spread, Budget(), fold, 0, plan.settings) for fold in folds]
        )
        table = table.append_column("task", pa.repeat(cohort.task.name, len(table)))
        tables.append(table.append_column("unit", [plan.datasets[cohort.dataset].units[table["row"].to_numpy()]]))
    return pa.concat_tables(tables)


def _macro_auroc(plan: Plan, predictions: pa.Table) -> Estimate:
    """The mean over the tasks that have an AUROC. One plan always gives the same draws of patients."""
    cohorts, aurocs = [], []
    for cohort in (cohort for cohort in plan.cohorts if cohort.task.kind != "regression"):
        own = predictions.filter((pc.field("dataset") == cohort.dataset) & (pc.field("task") == cohort.task.name))
        patients = resampling_of(plan, cohort.dataset)
        found = estimate_metrics(
            cohort.task.kind, predictions_by_fit(own), patients.units, DRAWS, patients.seed, _auroc
        )
        if not math.isnan(found["auroc"].value):
            cohorts.append(cohort)
            aurocs.append(found["auroc"])
    return mean_of(aurocs, plan.weights(cohorts))


def _auroc(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
    return {"auroc": ranking(kind, fit.truth, fit.logits, weights)["auroc"]}

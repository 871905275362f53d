"""`retlab tune`: check the space, run its trials, and write the table, the best recipe and the report."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import yaml

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import wait_for
from retlab.cluster.resources import plan_trials
from retlab.cluster.shared_storage import require_shared
from retlab.config.loading import Overrides, changes_from_defaults, nested, parse_overrides
from retlab.data.dataset import Dataset
from retlab.errors import RetlabError, UserError
from retlab.io import workspace
from retlab.io.records import existing_record, flatten, read_record
from retlab.io.storage import Location, PathLike
from retlab.reports.spreadsheet import write_csv, write_rows
from retlab.reports.terminal import progress_bar, say
from retlab.search.journal import Journal, Trial
from retlab.search.space import Space, as_earlier_releases_loaded, load_space
from retlab.workflows.datasets import open_data
from retlab.workflows.jobs import Job, Summary, run_job

if TYPE_CHECKING:
    from ray.tune import ResultGrid

    from retlab.reports.search_findings import Findings
    from retlab.search.ranking import Candidate
    from retlab.workflows.filter_search import FilterSearch
    from retlab.workflows.training_search import TrainingSearch

HOLDS_OUT = "holds_out_patients"  # in the record's details


@dataclass(frozen=True)
class TuneResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    trials: int
    states: dict[str, int]  # how many finished, were stopped early, or failed
    metric: str
    best: dict[str, Any]  # the searched settings
    best_score: float  # its mean over seeds
    reference_score: float  # of the starting encoder, or of the recipe's own filter
    held_out: list[dict[str, Any]]  # a filter search's Dice on held-out patients, by dataset and view
    answer: str
    mlflow_run_id: str
    won: bool = False  # the best candidate clearly beat the reference

    @property
    def recipe(self) -> str:
        return f"{self.out}/best.yaml"

    def result_grid(self) -> ResultGrid:
        """The trials as Ray Tune gives them. This reads Tune's pickles, so use it only on a search that you trust."""
        from retlab.pipeline.tune import result_grid

        return result_grid(Location.of(self.out) / "ray-tune", self.metric)

    def __str__(self) -> str:
        states = ", ".join(f"{count} {state}" for state, count in self.states.items())
        lines = [f"{self.trials} trials: {states}.", self.answer, f"Report: {self.out}/report.html"]
        if self.won:
            lines.append(f"Use it: retlab pretrain --recipe {self.recipe} --data ...")
        return "\n".join(lines)


def tune(
    space: PathLike,
    data: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    eval: Sequence[PathLike] | PathLike = (),
    trials: int | None = None,
    recipe: PathLike | None = None,
    dashboard: bool = False,
    overrides: Overrides = None,
) -> TuneResult:
    """Search a space of settings. The same call again resumes it, and a larger `trials` extends it."""
    flags = {"search.trials": trials, "search.recipe": recipe and str(recipe)}
    changes = parse_overrides(overrides) | {key: value for key, value in flags.items() if value is not None}
    found = _as_it_began(workspace.output(out), space, changes)
    sources, labelled = workspace.sources(data), workspace.sources(eval)
    if not sources:
        raise UserError("A search needs photographs: add --data FOLDER.")
    if labelled and found.options.objective == "dice":
        raise UserError("A filter search holds out patients of its --data, and takes no --eval.")
    folder, inputs = workspace.output(out, outside=sources + labelled), found.decisive()
    earlier = existing_record(folder, "search", inputs)
    with Cluster(dashboard=dashboard, settings=found.base.cluster) as cluster:
        if found.options.objective == "auroc":
            plan_trials(found.base.train, cluster.capacity(), 1)
        require_shared(cluster, writes=[folder])
        opened = {
            source: open_data(cluster, source, found.base.prepare, earlier)
            for source in dict.fromkeys(sources + labelled)
        }
        datasets, probed = [opened[source] for source in sources], [opened[source] for source in labelled]
        inputs |= {"data": [one.fingerprint for one in datasets], "eval": [one.fingerprint for one in probed]}
        if found.options.objective == "auroc" and (not earlier or "weights" in earlier.inputs):
            inputs |= _weights_in_files(found)
        earlier = existing_record(folder, "search", inputs)
        unfinished = not (earlier and earlier.complete) or len(Journal(folder / "journal").trials) < found.trials
        # A search that began before patients were held out goes on as it began, so that its trials stay comparable.
        holds_out = not Journal(folder / "journal").trials or bool(earlier and earlier.details.get(HOLDS_OUT))
        objective = _objective(cluster, found, datasets, probed, folder, holds_out) if unfinished else None
        work = functools.partial(_search, cluster, found, objective, datasets, holds_out)
        experiment = found.base.tracking.experiment
        summary = run_job(folder, "search", inputs, work, tracker=experiment, has_more_to_do=unfinished)
    summary.setdefault("won", summary["best_score"] > summary["reference_score"])  # older searches have no intervals
    return TuneResult(str(folder), **summary)


def _as_it_began(folder: Location, space: PathLike, overrides: dict[str, Any]) -> Space:
    """Today's space, unless the folder holds a search that an earlier release began with the same request."""
    today, record = load_space(space, overrides), read_record(folder)
    if record is None or not record.is_from_earlier_release:
        return today
    former = as_earlier_releases_loaded(space, overrides)
    return next((found for found in former if found.base.decisive() == record.inputs.get("settings")), today)


def _weights_in_files(space: Space) -> dict[str, list[str]]:
    """A start or a teacher that is given by its path may come to hold other weights. One that has gone can't."""
    from retlab.encoders.loading import encoders_in_files  # imports torch

    try:
        return {"weights": [encoder.fingerprint for encoder in encoders_in_files(space.encoder_names())]}
    except UserError:
        return {}


def _objective(
    cluster: Cluster, space: Space, datasets: list[Dataset], probed: list[Dataset], folder: Location, holds_out: bool
) -> FilterSearch | TrainingSearch:
    from retlab.workflows.filter_search import FilterSearch  # these import torch
    from retlab.workflows.training_search import TrainingSearch

    if space.options.objective == "dice":
        return FilterSearch(cluster, space, datasets)
    if not (probed := probed or [dataset for dataset in datasets if dataset.tasks]):
        raise UserError("Trials are ranked by probes, and no --data has labels. Add --eval DATASET.")
    return TrainingSearch(cluster, space, datasets, probed, folder, holds_out)


def _search(
    cluster: Cluster,
    space: Space,
    objective: FilterSearch | TrainingSearch | None,
    datasets: list[Dataset],
    holds_out: bool,
    job: Job,
) -> Summary:
    from retlab.pipeline.tune import run_trials
    from retlab.search.ranking import rank
    from retlab.workflows.search_progress import SearchProgress

    assert objective
    folder, tracker = job.folder, job.tracker
    job.record.details[HOLDS_OUT] = holds_out
    journal = Journal(folder / "journal")
    if all(trial.state == "failed" for trial in journal.trials):  # the cause was outside the space, and may be gone
        for trial in journal.trials:
            trial.state = "running"
    synthetic = all(one.synthetic for one in datasets)
    parameters = _fixed_settings(space) | {"space": space.name, "data": ", ".join(data.name for data in datasets)}
    tags = tracking.job_tags("search", folder, synthetic)
    with job.tracked(parameters, tags) as parent:
        wait_for(cluster, objective.workers)
        say(f"Watch the trials with `retlab ui`, or `tensorboard --logdir {folder}/tensorboard`.")
        with (
            progress_bar("Searching", max(space.trials, len(journal.trials))) as advance,
            contextlib.ExitStack() as end,
        ):
            progress = SearchProgress(space, objective.metric, journal, folder, tracker, parent, advance)
            end.callback(_write_trials, folder / "trials.csv", space, journal.trials)
            end.callback(progress.close)
            run_trials(objective.trainable(), progress, folder / "ray-tune")
        if not (candidates := rank(journal.trials)):
            raise RetlabError(
                f"No trial finished. {folder}/trials.csv has the reasons. The first: {journal.trials[0].note}"
            )
        best, findings = candidates[0], objective.findings(candidates)
        parent.log_metrics({"best": best.mean, "reference": findings.reference}, len(journal.trials))
        files = _write_findings(folder, space, journal.trials, candidates, findings, synthetic)
        if findings.overlays and not tracking.takes_pictures(space.base.tracking.pictures, synthetic):
            files.remove("report.html")
        for name in ("trials.csv", *files):
            parent.log_file(name, (folder / name).read_bytes())
    return {
        "trials": len(journal.trials),
        "states": Counter(trial.state for trial in journal.trials),
        "metric": objective.metric,
        "best": best.values,
        "best_score": best.mean,
        "reference_score": findings.reference,
        "held_out": findings.held_out,
        "answer": findings.answer,
        "mlflow_run_id": parent.id,
        "won": findings.won,
    }


def _fixed_settings(space: Space) -> dict[str, Any]:
    """Those that every trial shares and uses."""
    if space.options.objective == "dice":
        used = flatten({"frequency": space.base.frequency.model_dump(mode="json")})
    else:
        used = tracking.pretraining_parameters(space.base, space.options.recipe)
    return {key: value for key, value in used.items() if key not in (*space.keys, "seed", "loss_terms")}


def _write_findings(
    folder: Location,
    space: Space,
    trials: Sequence[Trial],
    candidates: Sequence[Candidate],
    findings: Findings,
    synthetic: bool,
) -> list[str]:
    """Returns the files' paths."""
    from retlab.reports.search_report import candidate_rows, search_report  # imports matplotlib

    page, figures = search_report(space, trials, candidates, findings, synthetic)
    _write_best(folder / "best.yaml", space, candidates[0].values)
    (folder / "report.html").write_text(page)
    for name, content in figures.items():
        (folder / name).write_bytes(content)
    files = ["best.yaml", "report.html", *figures]
    if findings.paired:
        write_rows(folder / "candidates.csv", candidate_rows(space, candidates, findings.paired))
        files.append("candidates.csv")
    return files


def _write_trials(file: Location, space: Space, trials: Sequence[Trial]) -> None:
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    rows = [
        [t.number, t.state, t.seed, *map(t.values.get, space.keys), t.score, round(t.seconds, 3), t.note]
        + [t.metrics.get(name) for name in metrics]
        for t in trials
    ]
    write_csv(file, ["trial", "state", "seed", *space.keys, "score", "seconds", "note", *metrics], rows)


def _write_best(file: Location, space: Space, values: dict[str, Any]) -> None:
    recipe = nested(values) | {"extends": changes_from_defaults(space.base)}
    file.write_text(
        "# Alone, this repeats the search's best candidate. After another --recipe, `extends` is left out.\n"
        + yaml.safe_dump(recipe, sort_keys=False)
    )

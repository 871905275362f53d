"""The driver's side of a search: run its trials, then write the table, the best recipe and the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import yaml

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import wait_for
from retlab.config.loading import changes_from_defaults, nested
from retlab.data.dataset import Dataset
from retlab.errors import RetlabError
from retlab.io.records import flatten
from retlab.io.storage import Location
from retlab.pipeline.tune import run_trials
from retlab.reports.search_findings import SearchFindings
from retlab.reports.search_report import candidate_rows, search_report
from retlab.reports.spreadsheet import write_csv, write_rows
from retlab.reports.terminal import progress_bar, say
from retlab.search.journal import Journal, Trial
from retlab.search.ranking import RankedCandidate, rank
from retlab.search.space import Space
from retlab.workflows.filter_search import FilterSearch
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.search_progress import SearchProgress
from retlab.workflows.training_search import TrainingSearch

BEST_YAML_NOTE = "# Alone, this repeats the search's best candidate. After another --recipe, `extends` is left out.\n"


class SearchSession:
    """One attempt to take a search from its journal to its end."""

    def __init__(
        self,
        cluster: Cluster,
        folder: Location,
        space: Space,
        datasets: list[Dataset],
        labelled: list[Dataset],
        holds_out: bool,
    ) -> None:
        """Refuses what it can before the folder is written to. With `holds_out`, no trial sees a scored patient."""
        self.cluster, self.folder, self.space, self.datasets = cluster, folder, space, datasets
        self.holds_out = holds_out
        self.synthetic = all(dataset.synthetic for dataset in datasets)
        self.objective: FilterSearch | TrainingSearch
        if space.options.objective == "dice":
            self.objective = FilterSearch(cluster, space, datasets)
        else:
            self.objective = TrainingSearch(cluster, space, datasets, labelled, folder, holds_out)

    def run(self, job: Job) -> Summary:
        job.record.details["holds_out_patients"] = self.holds_out
        with job.tracked(self._shared_parameters(), tracking.job_tags("search", self.folder, self.synthetic)) as parent:
            trials = self._run_trials(job.tracker, parent)
            if not (candidates := rank(trials)):
                reasons = f"{self.folder}/trials.csv has the reasons. The first: {trials[0].note}"
                raise RetlabError(f"No trial finished. {reasons}")
            best, findings = candidates[0], self.objective.findings(candidates)
            parent.log_metrics({"best": best.mean, "reference": findings.reference}, len(trials))
            files = self._write_findings(trials, candidates, findings)
            if findings.overlays and not tracking.takes_pictures(self.space.base.tracking.pictures, self.synthetic):
                files.remove("report.html")
            for name in ("trials.csv", *files):
                parent.log_file(name, (self.folder / name).read_bytes())
        return {
            "trials": len(trials),
            "states": Counter(trial.state for trial in trials),
            "metric": self.objective.metric,
            "best": best.values,
            "best_score": best.mean,
            "reference_score": findings.reference,
            "held_out": findings.held_out,
            "answer": findings.answer,
            "mlflow_run_id": parent.id,
            "won": findings.won,
        }

    def _shared_parameters(self) -> dict[str, Any]:
        """For MLflow: the settings that every trial shares and uses."""
        space = self.space
        if space.options.objective == "dice":
            used = flatten({"frequency": space.base.frequency.model_dump(mode="json")})
        else:
            used = tracking.pretraining_parameters(space.base, space.options.recipe)
        shared = {key: value for key, value in used.items() if key not in (*space.keys, "seed", "loss_terms")}
        return shared | {"space": space.name, "data": ", ".join(dataset.name for dataset in self.datasets)}

    def _run_trials(self, tracker: tracking.Tracker, parent: tracking.TrackedRun) -> list[Trial]:
        folder, objective = self.folder, self.objective
        journal = Journal(folder / "journal")
        if all(trial.state == "failed" for trial in journal.trials):  # the cause was outside the space, and may be gone
            for trial in journal.trials:
                trial.state = "running"
        wait_for(self.cluster, objective.workers)
        say(f"Watch the trials with `retlab ui`, or `tensorboard --logdir {folder}/tensorboard`.")
        with progress_bar("Searching", max(self.space.trials, len(journal.trials))) as advance:
            progress = SearchProgress(self.space, objective.metric, journal, folder, tracker, parent, advance)
            try:
                if progress.remaining:  # making the trainable computes the teachers' features
                    run_trials(objective.trainable(), progress, folder / "ray-tune")
            finally:
                progress.close()
                self._write_trials(journal.trials)
        return journal.trials

    def _write_trials(self, trials: Sequence[Trial]) -> None:
        keys = self.space.keys
        metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
        rows = []
        for trial in trials:
            asked = [trial.number, trial.state, trial.seed, *map(trial.values.get, keys)]
            rows.append([*asked, trial.score, round(trial.seconds, 3), trial.note, *map(trial.metrics.get, metrics)])
        header = ["trial", "state", "seed", *keys, "score", "seconds", "note", *metrics]
        write_csv(self.folder / "trials.csv", header, rows)

    def _write_findings(
        self, trials: Sequence[Trial], candidates: Sequence[RankedCandidate], findings: SearchFindings
    ) -> list[str]:
        """Returns the files' paths in the folder."""
        page, figures = search_report(self.space, trials, candidates, findings, self.synthetic)
        recipe = nested(candidates[0].values) | {"extends": changes_from_defaults(self.space.base)}
        (self.folder / "best.yaml").write_text(BEST_YAML_NOTE + yaml.safe_dump(recipe, sort_keys=False))
        (self.folder / "report.html").write_text(page)
        for name, content in figures.items():
            (self.folder / name).write_bytes(content)
        files = ["best.yaml", "report.html", *figures]
        if findings.paired:
            write_rows(self.folder / "candidates.csv", candidate_rows(self.space, candidates, findings.paired))
            files.append("candidates.csv")
        return files

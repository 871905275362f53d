"""`retlab tune`: check the space, gather the data, and hand over to a search session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retlab.cluster.connection import Cluster
from retlab.cluster.resources import plan_trials
from retlab.cluster.shared_storage import require_shared
from retlab.config.loading import Overrides, parse_overrides
from retlab.errors import UserError
from retlab.io import migrations, workspace
from retlab.io.records import existing_record, read_record
from retlab.io.storage import Location, PathLike
from retlab.reports.formats import count_of
from retlab.search.journal import Journal
from retlab.search.space import Space, as_earlier_releases_loaded, load_space
from retlab.workflows.jobs import run_job
from retlab.workflows.run_sources import open_sources, weights_in_files

if TYPE_CHECKING:
    from ray.tune import ResultGrid


@dataclass(frozen=True)
class TuneResult:
    """What a search found. Its `summary.json` holds the same, apart from `out`."""

    out: str
    trials: int
    states: dict[str, int]  # how many finished, were stopped early, or failed
    metric: str
    best: dict[str, Any]  # the searched settings
    best_score: float  # its mean over seeds
    reference_score: float  # of the starting encoder, or of the recipe's own filter
    held_out: list[dict[str, Any]]  # a filter search's Dice on held-out patients, by dataset and copy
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
        lines = [f"{count_of(self.trials, 'trial')}: {states}.", self.answer, f"Report: {self.out}/report.html"]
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
    pretrains = found.options.objective == "auroc"
    if not sources:
        raise UserError("A search needs photographs: add --data FOLDER.")
    if labelled and not pretrains:
        raise UserError("A filter search holds out patients of its --data, and takes no --eval.")
    folder, inputs = workspace.output(out, outside=sources + labelled), found.decisive()
    earlier = existing_record(folder, "search", inputs)

    with Cluster(dashboard=dashboard, settings=found.base.cluster) as cluster:
        if pretrains:
            plan_trials(found.base.train, cluster.capacity(), 1)  # refuses a trial that could never start
        require_shared(cluster, writes=[folder])
        datasets, probed = open_sources(cluster, sources, labelled, found.base, earlier)
        inputs["data"] = [dataset.fingerprint for dataset in datasets]
        inputs["eval"] = [dataset.fingerprint for dataset in probed]
        if pretrains:
            inputs |= weights_in_files(found.corner_settings())
        earlier = existing_record(folder, "search", inputs)
        trials_begun = len(Journal(folder / "journal").trials)
        if earlier and earlier.complete and trials_begun >= found.trials:
            summary = run_job(folder, "search", inputs, lambda _: None)
        else:
            from retlab.workflows.search import SearchSession  # imports torch

            holds_out = migrations.holds_out_patients(earlier, has_trials=trials_begun > 0)
            session = SearchSession(cluster, folder, found, datasets, probed, holds_out)
            experiment = found.base.tracking.experiment
            summary = run_job(folder, "search", inputs, session.run, tracker=experiment, has_more_to_do=True)
    return TuneResult(str(folder), **summary)


def _as_it_began(folder: Location, space: PathLike, overrides: dict[str, Any]) -> Space:
    """Today's space, unless the folder holds a search that an earlier release began with the same request."""
    today, record = load_space(space, overrides), read_record(folder)
    if record is None or not record.is_from_earlier_release:
        return today
    former = as_earlier_releases_loaded(space, overrides)
    return next((found for found in former if not record.changes({"settings": found.base.decisive()})), today)

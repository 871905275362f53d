"""`retlab replicate`: from a folder of data sets to the study, and to the papers' tables beside retlab's figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from retlab.cluster.connection import Cluster
from retlab.commands.replicate_study import planned_runs, prepared, run_study
from retlab.commands.replicate_tables import CORPUS, fill_tables
from retlab.config.loading import Overrides
from retlab.config.replication import ReplicateSettings
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import PathLike
from retlab.replication.arms import ARMS
from retlab.replication.gains import Row, goal_reached
from retlab.replication.published import DATA_SETS, ENCODERS
from retlab.replication.study_data import STUDY_SETS
from retlab.reports.replication_report import replication_report, replication_text
from retlab.reports.spreadsheet import without_nan, write_rows
from retlab.workflows.jobs import Job, Summary, run_job

PARTS = ("data", "study", "tables")


@dataclass(frozen=True)
class ReplicateResult:
    """`summary.json` holds the same, apart from `out`. Each list is also a CSV file of its name."""

    out: str
    datasets: list[str] = field(default_factory=list)  # the study's, in `out/datasets`
    study: list[Row] = field(default_factory=list)
    claims: list[Row] = field(default_factory=list)
    published: list[Row] = field(default_factory=list)
    goal_reached: bool | None = None
    answer: str = ""
    missing: list[str] = field(default_factory=list)  # why some of `published` has no figure of retlab's

    def __str__(self) -> str:
        return f"{replication_text(vars(self))}\nDatasets: {self.out}/datasets\nReport:   {self.out}/report.html"


def replicate(
    data: PathLike,
    out: PathLike,
    *,
    part: Sequence[str] | str = (),
    encoder: Sequence[str] | str = (),
    overrides: Overrides = None,
) -> ReplicateResult:
    """Every step is an ordinary job in a folder of `out`, so the same call again goes on where it stopped."""
    settings, parts = ReplicateSettings.of(overrides), workspace.several(part) or PARTS
    if unknown := [name for name in parts if name not in PARTS]:
        raise UserError(f"There is no part '{unknown[0]}'. The parts are: {', '.join(PARTS)}.")
    runs = planned_runs(settings)
    encoders = {given.partition("@")[0]: given for given in workspace.several(encoder)}
    if unknown := [name for name in encoders if name not in ENCODERS]:
        raise UserError(f"No table has a row for '{unknown[0]}'. Give NAME or NAME@PATH, of: {', '.join(ENCODERS)}.")
    (source,) = workspace.sources(data)
    present = {name: source / name for name in (*DATA_SETS, CORPUS) if (source / name).is_dir()}
    needed = DATA_SETS if parts == ("tables",) else STUDY_SETS
    if not present.keys() & needed:
        raise UserError(f"{source} needs a folder for one data set or more, named {', '.join(needed)}.")
    folder = workspace.output(out, outside=[source])

    def work(job: Job) -> Summary:
        summary: Summary = (folder / "summary.json").read_json() if (folder / "summary.json").is_file() else {}
        cluster.connect()  # one Ray for all the steps
        if {"data", "study"} & set(parts):
            common = ARMS["default"].settings(settings.pretrain, 0).prepare
            summary["datasets"] = names = [name for name in STUDY_SETS if name in present]
            datasets = {name: prepared(cluster, present[name], folder, common, for_study=True) for name in names}
        if "study" in parts:
            scores, claims = run_study(folder, datasets, settings)
            summary["study"], summary["claims"] = without_nan(scores), without_nan(claims)
            summary["goal_reached"], summary["answer"] = goal_reached(scores) if "default" in runs else (None, "")
        if "tables" in parts:
            filled = fill_tables(cluster, folder / "tables", present, encoders, settings)
            summary["published"], summary["missing"] = filled
        for name in filter(summary.get, ("study", "claims", "published")):
            write_rows(folder / f"{name}.csv", summary[name])
        (folder / "report.html").write_text(replication_report(vars(ReplicateResult(str(folder), **summary))))
        return summary

    with Cluster() as cluster:
        return ReplicateResult(str(folder), **run_job(folder, "replication", {}, work, has_more_to_do=True))

"""`retlab prepare`: Ray Data turns a folder of photographs into shards and a manifest."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from retlab import workspace
from retlab.config.loading import Overrides, resolve
from retlab.config.settings import PrepareSettings
from retlab.data.dataset import MANIFEST, Dataset
from retlab.data.photographs import find_photographs
from retlab.data.problems import Problem
from retlab.data.shards import ShardJob, deal_into_shards, describe_shard, shard_file, write_shard
from retlab.errors import UserError
from retlab.records import FORMAT_VERSIONS, claim, fingerprint, read_record
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import progress_bar, warn
from retlab.stages.cluster import Cluster, explained_failures
from retlab.storage import Location, PathLike


@dataclass(frozen=True)
class PrepareResult:
    out: str
    photographs: int
    problems: dict[str, int]  # rows of problems.csv, by kind

    def __str__(self) -> str:
        return f"Prepared {self.photographs} photographs in {self.out}"


def prepare(photos: PathLike, out: PathLike, *, overrides: Overrides = None) -> PrepareResult:
    """Write the photographs under `photos` as a dataset in `out`."""
    settings = resolve(PrepareSettings, overrides)
    with Cluster() as cluster:
        dataset = _prepare(cluster, workspace.source(photos), workspace.output(out), settings)
    return PrepareResult(str(dataset.folder), len(dataset.manifest), dataset.record.details["problems"])


def open_data(cluster: Cluster, data: PathLike, settings: PrepareSettings) -> Dataset:
    """A prepared dataset as it is, or a folder of photographs prepared into the cache."""
    source = workspace.source(data)
    return Dataset.open(source) if read_record(source) else _prepare(cluster, source, None, settings)


def _prepare(cluster: Cluster, source: Location, out: Location | None, settings: PrepareSettings) -> Dataset:
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the folder that holds the photographs.")
    files = find_photographs(source.files())
    if not files:
        raise UserError(f"There are no photographs in {source}.")
    inputs = {
        "source": str(source),
        "files": fingerprint([(file.path, file.size, file.modified_ns) for file in files]),
        "settings": settings.model_dump(mode="json"),
    }
    name = out.name if out else source.name
    out = out or workspace.cache_folder() / f"datasets/{fingerprint([inputs, FORMAT_VERSIONS['dataset']])}"
    workspace.output(out, outside=[source])
    record = claim(out, "dataset", inputs)
    if record.complete:
        return Dataset(out, record)

    dealt = deal_into_shards([file.path for file in files])
    jobs = [ShardJob(source, out, number, paths, settings) for number, paths in enumerate(dealt)]
    _write_shards(cluster, jobs)
    tables, found = zip(*map(describe_shard, jobs), strict=True)
    manifest, problems = pa.concat_tables(tables).sort_by("path"), sorted(sum(found, []))
    if not len(manifest):
        out.remove()
        raise UserError(
            f"None of the {len(files)} files in {source} can be read. {problems[0].path}: {problems[0].detail}."
        )
    for column in ("split", "patient", "eye"):
        manifest = manifest.append_column(column, pa.nulls(len(manifest), pa.string()))
    (out / MANIFEST).write_table(manifest)
    write_csv(out / "problems.csv", Problem._fields, problems)
    if problems:
        warn(f"{len(problems)} files can't be read. See {out / 'problems.csv'}")
    record.details = {
        "name": name,
        "synthetic": (source / "synthetic.csv").is_file(),
        "fingerprint": fingerprint(manifest["fingerprint"].to_pylist()),
        "problems": {"unreadable": len(problems)} if problems else {},
    }
    record.complete = True
    record.write(out)
    return Dataset(out, record)


def _write_shards(cluster: Cluster, jobs: list[ShardJob]) -> None:
    remaining = [job for job in jobs if not shard_file(job.dataset, job.number).is_file()]
    if not remaining:
        return
    total = sum(len(job.paths) for job in jobs)
    done = total - sum(len(job.paths) for job in remaining)
    with progress_bar("Preparing", total) as advance, explained_failures():
        advance(done, "")
        cluster.connect()
        import ray.data

        def write(row: dict[str, Any]) -> dict[str, int]:
            job = pickle.loads(row["job"])
            write_shard(job)
            return {"files": len(job.paths)}

        work = ray.data.from_items(
            [{"job": pickle.dumps(job)} for job in remaining], override_num_blocks=len(remaining)
        )
        pool = ray.data.TaskPoolStrategy(size=cluster.capacity().cores)
        for batch in work.map(write, compute=pool).iter_batches(batch_size=None, prefetch_batches=0):
            done += int(batch["files"].sum())
            advance(done, "")

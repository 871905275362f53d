"""`retlab prepare`: Ray Data turns a folder of photographs into shards, a manifest and an audit."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from retlab import workspace
from retlab.config.loading import Overrides, resolve
from retlab.config.settings import PrepareSettings
from retlab.data.audit import audit
from retlab.data.dataset import MANIFEST, Dataset
from retlab.data.inventory import Inventory, take_inventory
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.manifest import build_manifest
from retlab.data.problems import MEANINGS, Problem
from retlab.data.shards import ShardJob, deal_into_shards, describe_shard, for_each_shard, shard_file, write_shard
from retlab.errors import UserError
from retlab.records import FORMAT_VERSIONS, Record, claimed, existing_record, fingerprint, read_record
from retlab.reports.dataset_report import dataset_report
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import progress_bar, say, warn
from retlab.stages.cluster import Cluster, explained_failures
from retlab.stages.shared_storage import require_shared
from retlab.storage import Location, PathLike


@dataclass(frozen=True)
class PrepareResult:
    out: str
    photographs: int
    layout: str
    splits: dict[str, int]
    tasks: list[str]
    problems: dict[str, int]  # rows of problems.csv, by kind

    def __str__(self) -> str:
        splits = ", ".join(f"{count} {split}" for split, count in self.splits.items() if split != "none")
        lines = [f"Prepared {self.photographs} photographs{f' ({splits})' if splits else ''}, layout {self.layout}."]
        lines += [f"  {count:>6} {kind}: {MEANINGS[kind]}" for kind, count in self.problems.items()]
        return "\n".join([*lines, f"Dataset: {self.out}", f"Audit:   {self.out}/report.html"])


def prepare(
    photos: PathLike,
    out: PathLike,
    *,
    labels: Sequence[PathLike] | PathLike = (),
    label: Sequence[str] | str = (),
    patient: str | None = None,
    image_column: str | None = None,
    split_column: str | None = None,
    keep: Sequence[str] | str = (),
    missing: Sequence[str] | str = (),
    masks: PathLike | None = None,
    layout: str | None = None,
    overrides: Overrides = None,
) -> PrepareResult:
    """Write the photographs under `photos` as a dataset in `out`. The arguments are those of `retlab prepare`."""
    settings = resolve(PrepareSettings, overrides)
    source, mask_folder = workspace.source(photos), workspace.source(masks) if masks else None
    folder = workspace.output(out, outside=[source, *filter(None, [mask_folder])])
    tables = tuple(str(workspace.source(table)) for table in workspace.several(labels))
    label, keep, missing = map(workspace.several, (label, keep, missing))
    options = LabelOptions(tables, label, patient, image_column, split_column, keep, missing, layout)
    with Cluster() as cluster:
        dataset = prepare_inventory(cluster, take_inventory(source, options, mask_folder), folder, settings)
    details, layout = dataset.record.details, dataset.layout
    return PrepareResult(
        str(folder), len(dataset.manifest), layout, details["splits"], list(dataset.tasks), details["problems"]
    )


def open_data(
    cluster: Cluster, source: Location, settings: PrepareSettings, options: LabelOptions | None = None
) -> Dataset:
    """A prepared dataset as it is, or a folder of photographs prepared into the cache."""
    if read_record(source):
        require_shared(cluster, [source])
        return Dataset.open(source)
    dataset = prepare_inventory(cluster, take_inventory(source, options or LabelOptions()), None, settings)
    if problems := dataset.record.details["problems"]:
        found = ", ".join(f"{count} {kind}" for kind, count in problems.items())
        warn(f"The audit of {dataset.name} found {found}. See {dataset.folder / 'report.html'}")
    return dataset


def prepare_inventory(
    cluster: Cluster, inventory: Inventory, out: Location | None, settings: PrepareSettings
) -> Dataset:
    inputs = inventory.inputs | {"settings": settings.model_dump(mode="json")}
    name = (out or inventory.source).name
    is_cached = out is None
    if out is None:
        cached = workspace.cache_folder() / f"datasets/{fingerprint([inputs, FORMAT_VERSIONS['dataset']])}"
        out = workspace.output(cached, outside=[inventory.source])
    record = existing_record(out, "dataset", inputs)
    if record and record.complete:
        require_shared(cluster, [out] if is_cached else [])
        return Dataset(out, record)
    a_mask = [mask.parent for masks in list(inventory.masks.values())[:1] for mask in masks]
    require_shared(cluster, [inventory.source, *a_mask], [out])
    with claimed(out, "dataset", inputs, wait=is_cached) as record:
        if record.complete:
            return Dataset(out, record)
        _say_what_was_recognised(inventory)
        jobs = [
            ShardJob(
                inventory.source,
                out,
                number,
                paths,
                settings,
                {path: inventory.masks[path] for path in paths if path in inventory.masks},
                inventory.pseudonym_key,
            )
            for number, paths in enumerate(deal_into_shards(inventory.labelling.paths))
        ]
        _write_shards(cluster, jobs)
        _finish(inventory, jobs, record, name)
    return Dataset(out, record)


def _say_what_was_recognised(inventory: Inventory) -> None:
    labelling = inventory.labelling
    title = f" ({LAYOUTS[labelling.layout].title})" if labelling.layout in LAYOUTS else ""
    masks = f", {len(inventory.masks)} with masks" if inventory.masks else ""
    say(f"Found {len(labelling.paths)} photographs{masks}. Layout: {labelling.layout}{title}.")
    for task in labelling.tasks:
        say(f"  Task: {task}")
    for note in labelling.notes:
        say(f"  Note: {note}")


def _write_shards(cluster: Cluster, jobs: list[ShardJob]) -> None:
    written = set(shard_file(jobs[0].dataset, 0).parent.names())
    remaining = [job for job in jobs if shard_file(job.dataset, job.number).name not in written]
    if not remaining:
        return
    total = sum(len(job.paths) for job in jobs)
    done = total - sum(len(job.paths) for job in remaining)
    if done:
        say(f"Going on from {done} photographs that are already stored.")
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
        pool = ray.data.TaskPoolStrategy(size=min(len(remaining), cluster.capacity().cores))
        for batch in work.map(write, compute=pool).iter_batches(batch_size=None, prefetch_batches=0):
            done += int(batch["files"].sum())
            advance(done, "")


def _finish(inventory: Inventory, jobs: list[ShardJob], record: Record, name: str) -> None:
    out, labelling = jobs[0].dataset, inventory.labelling
    tables, by_shard = zip(*for_each_shard(describe_shard, jobs, out.is_local), strict=True)
    described, unreadable = pa.concat_tables(tables), sorted(problem for found in by_shard for problem in found)
    if not len(described):
        out.remove()
        path, _, reason = unreadable[0]
        raise UserError(f"None of the {len(unreadable)} files in {inventory.source} can be read. {path}: {reason}.")
    manifest = build_manifest(described, labelling)
    found = audit(manifest, labelling.tasks, [*unreadable, *labelling.problems])
    (out / MANIFEST).write_table(manifest)
    write_csv(out / "problems.csv", Problem._fields, found.problems)
    record.details = {
        "name": name,
        "synthetic": (inventory.source / "synthetic.csv").is_file(),
        "fingerprint": fingerprint(manifest.select(["fingerprint", *labelling.columns]).to_pydict()),
        "splits": found.splits,
        "tasks": [asdict(task) for task in labelling.tasks],
        "notes": labelling.notes,
        "problems": found.problem_counts,
        "shortcuts": {shortcut.task: str(shortcut) for shortcut in found.shortcuts if shortcut.is_strong},
    }
    (out / "report.html").write_text(dataset_report(Dataset(out, record), found))
    record.complete = True
    record.write(out)

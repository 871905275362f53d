"""Opening a dataset, or preparing one: workers write the shards, and the driver the manifest and the audit."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import pyarrow as pa

from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.cluster.tasks import map_items
from retlab.config.common import PrepareSettings
from retlab.config.settings import PretrainSettings
from retlab.data.audit import audit
from retlab.data.corpus import Corpus
from retlab.data.dataset import MANIFEST, Dataset
from retlab.data.inventory import Inventory, take_inventory
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.manifest import build_manifest
from retlab.data.problems import Problem
from retlab.data.rewritten import masks_digest, rewritten
from retlab.data.shards import ShardJob, deal_into_shards, describe_shard, for_each_shard, shard_file, write_shard
from retlab.errors import UserError, some_of
from retlab.io import workspace
from retlab.io.records import FORMAT_VERSIONS, Record, existing_record, fingerprint, read_record
from retlab.io.storage import Location
from retlab.reports.dataset_report import dataset_report
from retlab.reports.spreadsheet import write_csv, write_rows
from retlab.reports.terminal import progress_bar, say, warn
from retlab.workflows.jobs import Job, run_job
from retlab.workflows.masks import mask_legends
from retlab.workflows.quality import quality_of

WITHOUT_RAY = 2000  # photographs, which threads reduce sooner than Ray would start


def open_data(cluster: Cluster, source: Location, settings: PrepareSettings, earlier: Record | None = None) -> Dataset:
    """A prepared dataset as it is, or a folder of photographs prepared into the cache. `earlier` is its job's."""
    if read_record(source):
        dataset = Dataset.open(source)
        _check_prepared_as_asked(dataset, settings, resuming=earlier is not None)
        require_shared(cluster, [source])
        return dataset
    inventory = take_inventory(source, LabelOptions())
    dataset = _as_first_read(inventory, earlier) or prepare_inventory(cluster, inventory, None, settings)
    if problems := dataset.record.details["problems"]:
        found = ", ".join(f"{count} {kind}" for kind, count in problems.items())
        warn(f"The audit of {dataset.name} found {found}. See {dataset.folder / 'report.html'}")
    return dataset


def _as_first_read(inventory: Inventory, earlier: Record | None) -> Dataset | None:
    """A job goes on with the dataset that it began with, though a newer retlab may read the same files otherwise."""
    cache, known = workspace.cache_folder() / "datasets", str(earlier)
    for folder in (cache / name for name in (cache.names() if earlier else ())):
        record = read_record(folder)
        same_files = record and all(record.inputs[key] == inventory.inputs[key] for key in ("source", "files"))
        if record and same_files and record.complete and record.details["fingerprint"] in known:
            has_same_labels = record.inputs["labels"] == inventory.inputs["labels"]
            is_first_release = "without_patient" not in record.details
            if (has_same_labels or is_first_release) and not rewritten(inventory, Dataset(folder, record)):
                return Dataset(folder, record)
    return None


def _check_prepared_as_asked(dataset: Dataset, settings: PrepareSettings, resuming: bool) -> None:
    """Only a warning for a job that has begun, or for a default, which every saved `config.yaml` spells out."""
    stored = PrepareSettings(**dataset.record.inputs["settings"])
    for name in sorted(settings.model_fields_set):
        asked, done = getattr(settings, name), getattr(stored, name)
        if asked != done:
            fault = f"prepare.{name}={asked} can't change {dataset.folder}, which was prepared with {done}."
            if not resuming and asked != getattr(PrepareSettings(), name):
                raise UserError(f"{fault} Drop the setting, or prepare the source again with --set {name}={asked}.")
            warn(fault)


def prepare_inventory(
    cluster: Cluster, inventory: Inventory, out: Location | None, settings: PrepareSettings
) -> Dataset:
    inputs = inventory.inputs | {"settings": settings.model_dump(mode="json")}
    name = (out or inventory.source).name
    is_cached = out is None
    if out is None:
        cached = workspace.cache_folder() / f"datasets/{fingerprint([inputs, FORMAT_VERSIONS['dataset']])}"
        out = workspace.output(cached, outside=[inventory.source])
    earlier = existing_record(out, "dataset", inputs)
    if earlier and earlier.complete and (changed := rewritten(inventory, Dataset(out, earlier))):
        if not is_cached:
            raise UserError(f"{out} was made differently: {some_of(changed)} changed since. Choose another --out.")
        out.remove()
        earlier = None
    if earlier and earlier.complete:
        require_shared(cluster, [out] if is_cached else [])
    else:
        a_mask = [mask.parent for masks in list(inventory.masks.values())[:1] for mask in masks]
        require_shared(cluster, [inventory.source, *a_mask], [out])
    legends = {} if earlier and earlier.complete else mask_legends(cluster, inventory)

    def work(job: Job) -> None:
        _say_what_was_recognised(inventory)
        if is_cached:
            say(f"Reduced copies of the photographs are kept in {out}. Deleting them costs only time.")
        shards = [
            ShardJob(
                inventory.source,
                out,
                number,
                paths,
                settings,
                {path: legends[path] for path in paths if path in legends},
                inventory.pseudonym_key,
            )
            for number, paths in enumerate(deal_into_shards(inventory.labelling.paths))
        ]
        _write_shards(cluster, shards)
        _finish(cluster, inventory, shards, job.record, name)

    run_job(out, "dataset", inputs, work, wait=is_cached)
    return Dataset.open(out)


def run_inputs(settings: PretrainSettings, datasets: list[Dataset], labelled: list[Dataset]) -> dict[str, Any]:
    return {
        "settings": settings.decisive(),
        "eval": [dataset.fingerprint for dataset in labelled],
        "data": {
            "photographs": sum(len(dataset.manifest) for dataset in datasets),
            "fingerprint": fingerprint([dataset.contents for dataset in datasets]),
        },
    }


def _say_what_was_recognised(inventory: Inventory) -> None:
    labelling = inventory.labelling
    title = f" ({LAYOUTS[labelling.layout].title}; --layout chooses another)" if labelling.layout in LAYOUTS else ""
    masks = f", {len(inventory.masks)} with masks" if inventory.masks else ""
    say(f"Found {len(labelling.paths)} photographs{masks}. Layout: {labelling.layout}{title}.")
    for task in labelling.tasks:
        say(f"  Task: {task}{'. --positive chooses the other class.' if task.kind == 'binary' else ''}")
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
    with progress_bar("Preparing", total) as advance:
        advance(done, "")
        for number in map_items(cluster, write_shard, remaining, total - done <= WITHOUT_RAY):
            advance(done := done + len(remaining[number].paths), "")


def _finish(cluster: Cluster, inventory: Inventory, jobs: list[ShardJob], record: Record, name: str) -> None:
    out, labelling = jobs[0].dataset, inventory.labelling
    tables, by_shard = zip(*for_each_shard(describe_shard, jobs, out.is_local), strict=True)
    described, unreadable = pa.concat_tables(tables), sorted(problem for found in by_shard for problem in found)
    if not len(described):
        out.remove()
        path, _, reason = unreadable[0]
        raise UserError(f"None of the {len(unreadable)} files in {inventory.source} can be read. {path}: {reason}.")
    manifest = build_manifest(described, labelling)
    (out / MANIFEST).write_table(manifest)
    quality = quality_of(cluster, Corpus.of([Dataset(out, record)]))
    found = audit(manifest, labelling.tasks, [*unreadable, *labelling.problems], quality)
    paths = manifest["path"].to_pylist()
    write_rows(out / "quality.csv", [{"path": path} | one.cells() for path, one in zip(paths, quality, strict=True)])
    write_csv(out / "problems.csv", Problem._fields, found.problems)
    record.details = {
        "name": name,
        "synthetic": (inventory.source / "synthetic.csv").is_file(),
        "fingerprint": fingerprint(manifest.select(["fingerprint", *labelling.columns]).to_pydict()),
        "mask_files": masks_digest(inventory),
        "splits": found.splits,
        "without_patient": manifest["patient"].null_count,
        "tasks": [asdict(task) for task in labelling.tasks],
        "notes": labelling.notes,
        "problems": found.problem_counts,
        "shortcuts": {shortcut.task: str(shortcut) for shortcut in found.shortcuts if shortcut.is_strong},
    }
    (out / "report.html").write_text(dataset_report(Dataset(out, record), found))

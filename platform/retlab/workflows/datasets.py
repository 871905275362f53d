"""Opening a dataset, or preparing one: workers write the shards, and the driver the manifest and the audit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from retlab.cluster.connection import Cluster
from retlab.cluster.mapping import map_calls
from retlab.cluster.placement import Workload
from retlab.cluster.shared_storage import require_shared
from retlab.config.common import PrepareSettings
from retlab.config.settings import PretrainSettings
from retlab.data.audit import audit
from retlab.data.dataset import GRADERS, MANIFEST, VALUES, Dataset
from retlab.data.inventory import Inventory, take_inventory
from retlab.data.labels.graders import Agreement, agreements
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.labels.value_map import Value
from retlab.data.manifest import build_gradings, build_manifest
from retlab.data.masks.reading import Legends, Surveyed, legends_of, survey_masks
from retlab.data.problems import Problem
from retlab.data.shards import ShardJob, deal_into_shards, describe_shard, for_each_shard, shard_file, write_shard
from retlab.errors import UserError, some_of
from retlab.io import migrations, workspace
from retlab.io.records import FORMAT_VERSIONS, Record, existing_record, fingerprint, read_record
from retlab.io.storage import Location
from retlab.reports.dataset_report import dataset_report
from retlab.reports.formats import number, percent
from retlab.reports.spreadsheet import write_csv, write_rows
from retlab.reports.terminal import progress_bar, say, warn
from retlab.workflows.jobs import Job, run_job

MOST_SAID = 12  # values of a column, or pairs of graders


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
    """A job goes on with the cached dataset that it began with, even if the same files would now be read otherwise."""
    cache = workspace.cache_folder() / "datasets"
    for name in cache.names() if earlier else ():
        record = read_record(cache / name)
        if record is None or not record.complete or record.details["fingerprint"] not in str(earlier):
            continue
        dataset = Dataset(cache / name, record)
        has_same_files = all(record.inputs[key] == inventory.inputs[key] for key in ("source", "files"))
        has_same_labels = migrations.may_have_labels(record, inventory.inputs["labels"])
        if has_same_files and has_same_labels and not inventory.rewritten_since(dataset):
            return dataset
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
    """Write the dataset, or finish it. Without `out`, it goes into the cache."""
    inputs = inventory.inputs | {"settings": settings.recorded()}
    name = (out or inventory.source).name
    is_cached = out is None
    if out is None:
        cached = workspace.cache_folder() / f"datasets/{fingerprint([inputs, FORMAT_VERSIONS['dataset']])}"
        out = workspace.output(cached, outside=[inventory.source])
    earlier = existing_record(out, "dataset", inputs)
    is_finished = earlier is not None and earlier.complete
    if earlier and is_finished and (changed := inventory.rewritten_since(Dataset(out, earlier))):
        if not is_cached:
            raise UserError(f"{out} was made differently: {some_of(changed)} changed since. Choose another --out.")
        out.remove()
        is_finished = False
    if is_finished:
        require_shared(cluster, [out] if is_cached else [])
    else:
        mask_folders = [mask.parent for mask in next(iter(inventory.masks.values()), {})]
        require_shared(cluster, [inventory.source, *mask_folders], [out])
    legends = {} if is_finished else _mask_legends(cluster, inventory)

    def work(job: Job) -> None:
        _say_what_was_recognised(inventory)
        if is_cached:
            say(f"Reduced copies of the photographs are kept in {out}. Deleting them costs only time.")
        shards = []
        for place, paths in enumerate(deal_into_shards(inventory.labelling.paths)):
            masks = {path: legends[path] for path in paths if path in legends}
            shards.append(ShardJob(inventory.source, out, place, paths, settings, masks, inventory.pseudonym_key))
        _write_shards(cluster, shards)
        _finish(inventory, shards, job.record, name)

    run_job(out, "dataset", inputs, work, wait=is_cached)
    return Dataset.open(out)


def write_values(file: Location, values: Sequence[Value]) -> None:
    write_csv(file, ("column", "value", "becomes", "count"), values)


def run_inputs(settings: PretrainSettings, datasets: list[Dataset], labelled: list[Dataset]) -> dict[str, Any]:
    return {
        "settings": settings.decisive(),
        "eval": [dataset.fingerprint for dataset in labelled],
        "data": {
            "photographs": sum(len(dataset.manifest) for dataset in datasets),
            "fingerprint": fingerprint([dataset.contents for dataset in datasets]),
        },
    }


def _mask_legends(cluster: Cluster, inventory: Inventory) -> Legends:
    """For each photograph, how to read each of its masks. What was decided is added to the inventory's notes."""
    if not inventory.masks:
        return {}
    calls = [(inventory.source / path, list(files)) for path, files in inventory.masks.items()]
    surveyed: Surveyed = {}
    with progress_bar("Surveying masks", len(calls)) as advance:
        for done, found in enumerate(map_calls(cluster, survey_masks, calls, Workload("files", len(calls))), 1):
            surveyed |= found
            advance(done, "")
    legends, notes = legends_of(inventory.masks, surveyed, inventory.mask_options)
    inventory.labelling.notes += notes
    return legends


def _say_what_was_recognised(inventory: Inventory) -> None:
    labelling = inventory.labelling
    title = f" ({LAYOUTS[labelling.layout].title}; --layout chooses another)" if labelling.layout in LAYOUTS else ""
    masks = f", {len(inventory.masks)} with masks" if inventory.masks else ""
    say(f"Found {len(labelling.paths)} photographs{masks}. Layout: {labelling.layout}{title}.")
    for task in labelling.tasks:
        say(f"  Task: {task}{'. --positive chooses the other class.' if task.kind == 'binary' else ''}")
        if task.kind == "multiclass":
            labels = labelling.columns[task.columns[0]]
            say(f"    {some_of((f'{value} ({labels.count(value)})' for value in task.values), MOST_SAID)}")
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
        stored = map_calls(cluster, write_shard, zip(remaining), Workload("files", total - done))
        for job, _ in zip(remaining, stored, strict=True):
            done += len(job.paths)
            advance(done, "")


def _finish(inventory: Inventory, jobs: list[ShardJob], record: Record, name: str) -> None:
    """Write the manifest, the audit, the record's details and the report."""
    out, labelling = jobs[0].dataset, inventory.labelling
    shards = for_each_shard(describe_shard, jobs, out.is_local)
    described = pa.concat_tables(shard.rows for shard in shards)
    file_problems = sorted(problem for shard in shards for problem in shard.problems)
    if not len(described):
        out.remove()
        path, _, reason = file_problems[0]
        raise UserError(f"None of the {len(file_problems)} files in {inventory.source} can be read. {path}: {reason}.")
    manifest = build_manifest(described, labelling)
    (out / MANIFEST).write_table(manifest)
    if labelling.graders:
        (out / GRADERS).write_table(build_gradings(labelling))
    if labelling.values:
        write_values(out / VALUES, labelling.values)

    quality_by_id = {id_: measured for shard in shards for id_, measured in shard.quality.items()}
    quality = {row["path"]: quality_by_id[row["id"]] for row in manifest.select(["path", "id"]).to_pylist()}
    found = audit(manifest, labelling.tasks, [*file_problems, *labelling.problems], list(quality.values()))
    write_rows(out / "quality.csv", [{"path": path} | measured.cells() for path, measured in quality.items()])
    write_csv(out / "problems.csv", Problem._fields, found.problems)
    record.details = {
        "name": name,
        "synthetic": (inventory.source / "synthetic.csv").is_file(),
        "fingerprint": fingerprint(manifest.select(["fingerprint", *labelling.columns]).to_pydict()),
        "mask_files": inventory.masks_digest(),
        "splits": found.splits,
        "without_patient": manifest["patient"].null_count,
        "tasks": [asdict(task) for task in labelling.tasks],
        "graders": list(labelling.graders),
        "notes": labelling.notes,
        "problems": found.problem_counts,
        "shortcuts": {shortcut.task: str(shortcut) for shortcut in found.shortcuts if shortcut.is_strong},
    }
    dataset = Dataset(out, record)
    (out / "report.html").write_text(dataset_report(dataset, found, labelling.values, _write_agreement(dataset)))


def _write_agreement(dataset: Dataset) -> list[Agreement]:
    pairs = list(agreements(dataset.graders, list(dataset.tasks.values())))
    if pairs:
        write_csv(dataset.folder / "agreement.csv", Agreement._fields, pairs)
    for pair in pairs[:MOST_SAID]:
        say(
            f"{pair.grader} and {pair.other_grader} agree on '{pair.label}' in {percent(pair.same)} of "
            f"{pair.photographs} photographs (kappa {number(pair.kappa, '.2f')})."
        )
    return pairs

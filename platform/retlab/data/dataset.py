"""A prepared dataset, opened for reading."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from retlab.data.copies import Signatures, as_signatures, independent_units
from retlab.data.read_plan import Indices
from retlab.data.shards import for_each_shard, shard_file
from retlab.data.tasks import Task
from retlab.errors import UserError
from retlab.io.records import Record, fingerprint, read_record, refined
from retlab.io.storage import Location

MANIFEST = "manifest.parquet"
GRADERS = "graders.parquet"  # a row for each photograph and grader: `path`, `grader` and the label columns
VALUES = "values.csv"  # each distinct value of the tables, in the form that `--map` takes


@dataclass(frozen=True)
class Dataset:
    """The folder that `prepare` writes: shards, a manifest and a record."""

    folder: Location
    record: Record

    @classmethod
    def open(cls, folder: Location) -> Dataset:
        record = read_record(folder)
        if record is None or record.kind != "dataset":
            raise UserError(f"{folder} is not a prepared dataset or a folder of photographs.")
        if not record.complete:
            raise UserError(f"The dataset {folder} is unfinished. Repeat its `retlab prepare` command to resume it.")
        return cls(folder, record)

    @property
    def name(self) -> str:
        return str(self.record.details["name"])

    @property
    def layout(self) -> str:
        return str(self.record.inputs["layout"])

    @property
    def synthetic(self) -> bool:
        return bool(self.record.details["synthetic"])

    @property
    def contents(self) -> str:
        """A digest of the stored photographs, their splits, patients and labels."""
        return str(self.record.details["fingerprint"])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Its identity: the contents, the tasks with their positive classes, the masks, file names and graders."""
        tasks = [[task.name, task.kind, task.columns, task.values, task.classes] for task in self.tasks.values()]
        stored_as = self.record.inputs["settings"]
        paths = self.manifest["path"].to_pylist()
        graders = [[name, labels.to_pydict()] for name, labels in self.graders.items()]
        return refined(self.contents, [tasks, self._mask_digests(), paths, self.layout, stored_as, *graders])

    @functools.cached_property
    def manifest(self) -> pa.Table:
        return (self.folder / MANIFEST).read_table()

    @property
    def tasks(self) -> dict[str, Task]:
        return {stored["name"]: Task.from_json(stored) for stored in self.record.details["tasks"]}

    @property
    def label_columns(self) -> list[str]:
        """The manifest has them between the photograph's identity and its group."""
        names: list[str] = self.manifest.column_names
        return names[names.index("eye") : names.index("group")]

    @property
    def has_visits(self) -> bool:
        """Whether it was prepared with `--visit`. A label or a kept column that is named `visit` doesn't count."""
        return "visit" in self.manifest.column_names and "visit" not in self.label_columns

    @property
    def visits(self) -> list[str | None]:
        """Each photograph's visit: a date as 2021-03-04, a number or a name. None where it isn't known."""
        return self.manifest["visit"].to_pylist() if self.has_visits else [None] * len(self.manifest)

    @functools.cached_property
    def graders(self) -> dict[str, pa.Table]:
        """Each grader's own label columns, in the manifest's order. The manifest has the majority's."""
        if not self.record.details.get("graders"):
            return {}
        gradings = (self.folder / GRADERS).read_table()
        tables = {}
        for grader in self.record.details["graders"]:
            own = gradings.filter(pc.field("grader") == grader)
            rows = pc.index_in(self.manifest["path"], own["path"])  # null for what they didn't grade
            tables[grader] = own.drop_columns(["path", "grader"]).take(rows)
        return tables

    @functools.cached_property
    def units(self) -> Indices:
        """A number that each photograph shares with its copies and its patient's others, over all visits."""
        return independent_units(self.manifest["group"].to_pylist(), self.manifest["patient"].to_pylist())

    def signatures(self) -> Signatures:
        """In the manifest's order."""
        shards, rows = self.manifest["shard"].to_pylist(), self.manifest["row"].to_pylist()
        files = {number: shard_file(self.folder, number) for number in shards}
        tables = for_each_shard(lambda file: file.read_table(["signature"]), files.values(), self.folder.is_local)
        stored = {number: table["signature"].to_pylist() for number, table in zip(files, tables, strict=True)}
        return as_signatures([stored[shard][row] for shard, row in zip(shards, rows, strict=True)])

    def _mask_digests(self) -> list[str]:
        def digest(shard: int) -> str:
            masks = shard_file(self.folder, shard).read_table(["mask", "class_masks"])
            return fingerprint(str(masks.to_pylist()).encode())

        with_masks = self.manifest.filter(self.manifest["has_mask"])["shard"]
        return for_each_shard(digest, sorted(set(with_masks.to_pylist())), self.folder.is_local)
